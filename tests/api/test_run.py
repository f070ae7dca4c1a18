"""What a run is taken to mean: classes, detections, and the labels and metadata behind them."""

import io
import random
import zipfile
from pathlib import Path

import numpy as np
import pytest
from flatbuffers import flexbuffers
from PIL import ExifTags, Image

import packcall
from modelgen import tiny
from modelgen._builder import Builder
from packcall._data._labels import PackedLabels
from packcall.results._findings import Box
from packcall.runtime.tflite._metadata import read_metadata
from support.metadata import with_metadata

pytestmark = pytest.mark.usefixtures("here")

ROW = np.array([[1, 5, 2]], np.float32)


@pytest.fixture
def run(on):
    def run(content, *inputs, labels=None, **options):
        Path("mine.txt").write_text(labels or "")
        return packcall.run(content, *inputs, labels=labels and "mine.txt", on=on, **options)

    return run


def best_labels(result):
    return [output.top[0].label for output in result.outputs]


def packed(content, **files):
    stream = io.BytesIO(content)
    with zipfile.ZipFile(stream, "a") as archive:
        for name, text in files.items():
            archive.writestr(f"{name}.txt", text)
    return stream.getvalue()


def two_heads():
    model = Builder()
    graph = model.graph()
    for name, size in ("box", 4), ("pet", 3):
        graph.op("ABS", [graph.input(f"{name}_in", (1, size))], [graph.output(name, (1, size))])
    return model.build()


def test_labels_go_to_the_output_that_they_fit(run):
    result = run(two_heads(), np.float32([[4, 3, 2, 1]]), ROW, labels="cat\ndog\nfox")
    assert (best_labels(result), result.warnings) == ([None, "dog"], [])


def test_labels_that_do_not_fit_are_never_used(run):
    content = packed(tiny.identity((1, 3)), labels="cat\ndog")
    assert best_labels(run(content, ROW)) == [None]
    with pytest.raises(ValueError, match=r"mine.txt has 2 labels for 3 classes.*background"):
        run(content, ROW, labels="cat\ndog")


def test_options_that_had_no_effect_are_reported(run):
    result = run(tiny.identity((2, 2)), np.eye(2, dtype=np.float32), labels="cat", top=1)
    assert "--labels and --top had no effect" in result.warnings[0]


def test_top_and_min_score_limit_the_classes(run):
    for options, expected in ({"top": 1}, [1]), ({"min_score": 2}, [1, 2]):
        (output,) = run(tiny.identity((1, 3)), ROW, **options).outputs
        assert [each.index for each in output.top] == expected


def test_a_packed_file_called_labels_is_preferred(run):
    content = packed(tiny.identity((1, 3)), vocab="a\nb\nc", notes=b"\xff", labels="x\ny\nz")
    assert best_labels(run(content, ROW)) == ["y"]


def test_metadata_ties_each_output_to_its_own_labels(run):
    content = with_metadata(tiny.sum_and_difference((1, 3)), label_files=["two.txt", "one.txt"])
    result = run(packed(content, one="a\nb\nc", two="x\ny\nz"), ROW, 0 * ROW)
    assert best_labels(result) == ["y", "b"]


def test_a_float_model_gets_the_image_that_its_metadata_asks_for(run):
    Image.new("RGB", (4, 4), (10, 20, 30)).save("x.png")
    result = run(with_metadata(tiny.identity((1, 1, 1, 3)), mean=10, std=5), "x.png")
    assert result.outputs[0].values == [0, 2, 4]


@pytest.mark.slow
def test_damaged_extras_never_stop_a_model():
    plain = tiny.identity((1, 3))
    whole = packed(with_metadata(plain, label_files=["one.txt"]), one="a\nb\nc")
    rng, spoiled = random.Random(0), 0
    for _ in range(2000):
        content = bytearray(whole)
        content[rng.randrange(len(content))] = rng.randrange(256)
        metadata = read_metadata(bytes(content))
        spoiled += not (PackedLabels(metadata).files and metadata.normalizations)
    assert spoiled > 100


def test_boxes_are_found_however_the_outputs_are_named_and_ordered(run):
    model = Builder()
    graph = model.graph()
    graph.also_output(graph.input("image", (1, 2, 2, 3), "uint8"))
    boxes, classes, scores, count = (graph.tensor(()) for _ in range(4))
    inputs = [
        [[[0] * 4] * 2],
        [[[0, 0.5, 0], [0, 0, 0.75]]],
        [[0.5, 0.25, 1, 0.5], [0.5, 1, 0.5, 1]],
    ]
    options = {
        "max_detections": 5,
        "max_classes_per_detection": 1,
        "num_classes": 2,
        "nms_score_threshold": 0.1,
        "nms_iou_threshold": 0.5,
        **{f"{axis}_scale": 1.0 for axis in "yxhw"},
    }
    graph.custom_op(
        "TFLite_Detection_PostProcess",
        [graph.constant(np.float32(each)) for each in inputs],
        [boxes, classes, scores, count],
        flexbuffers.Dumps(options),
    )
    graph.op("QUANTIZE", [scores], [graph.output("classes", (), "uint8", scale=1 / 256)])
    for tensor in boxes, count, classes:
        graph.also_output(tensor)

    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (100, 200)).save("turned.png", exif=exif)
    found = run(model.build(), "turned.png", labels="???\ncat\ndog").detections.objects
    assert [(each.label, each.score, each.box, each.box_px) for each in found] == [
        ("dog", 0.75, Box(0.5, 0.25, 1.5, 0.75), Box(100, 25, 200, 75)),
        ("cat", 0.5, Box(0, 0, 0.5, 1), Box(0, 0, 100, 100)),
    ]


@pytest.mark.parametrize(
    "values",
    [
        pytest.param(np.sin(np.arange(16000) / 9), id="a waveform"),
        pytest.param(np.linspace(-20, 220, 63), id="landmarks in pixels"),
        pytest.param(np.linspace(-0.1, 0.1, 63), id="landmarks in metres"),
        pytest.param([0.1, 0.2, 0.6, 0.9], id="a box"),
        pytest.param([[1, 2], [3, 4]], id="a matrix"),
    ],
)
def test_other_numbers_are_not_shown_as_classes(run, values):
    array = np.float32([values])
    found = run(tiny.identity(array.shape), array)
    assert (found.task, found.outputs[0].top) == (None, None)


@pytest.mark.parametrize(
    "values", [np.linspace(-9, 12, 100), np.arange(100) / 4950, [0.3, -1, 2, 0]]
)
def test_logits_and_probabilities_are(run, values):
    array = np.float32([values])
    assert run(tiny.identity(array.shape), array).outputs[0].top[0].index == np.argmax(values)


def test_scores_are_dequantised_and_ties_keep_their_order(run):
    model = tiny.identity((1, 4), "int8", 1 / 256, -128)
    (output,) = run(model, np.int8([[-128, 127, 0, 0]]), top=3).outputs
    assert [(each.index, each.score) for each in output.top] == [(1, 255 / 256), (2, 0.5), (3, 0.5)]


def test_nan_is_counted_and_never_the_best_class(run):
    (output,) = run(tiny.identity((1, 3)), np.float32([[np.nan, 1, 3]])).outputs
    assert [each.index for each in output.top] == [2, 1, 0]
    assert (output.not_finite, output.min, output.max, output.mean) == (1, 1, 3, 2)


@pytest.mark.parametrize(
    ("names", "keys"), [(["file", "a/b:0"], ["file", "a/b:0"]), (["y", "y"], ["arr_0", "arr_1"])]
)
def test_every_output_is_saved(run, names, keys):
    model = Builder()
    graph = model.graph()
    x = graph.input("x", (1,))
    for name, operator in zip(names, ("ABS", "NEG")):
        graph.op(operator, [x], [graph.output(name, (1,))])
    run(model.build(), np.float32([2]), output="out.npz")
    with np.load("out.npz") as saved:
        assert {key: saved[key].item() for key in saved} == dict(zip(keys, [2, -2]))
