"""What a run is taken to mean: classes, detections, and the labels and metadata behind them."""

import io
import random
import zipfile

import numpy as np
import pytest
from flatbuffers import flexbuffers
from PIL import ExifTags, Image

from modelgen import tiny
from modelgen._builder import Builder
from packcall._data._labels import Labels, PackedLabels
from packcall._run import describe
from packcall.results._run import Box
from packcall.runtime.tflite._metadata import read_metadata
from support.jobs import in_tmp_path, load  # noqa: F401
from support.metadata import with_metadata

pytestmark = pytest.mark.usefixtures("in_tmp_path")

ROW = np.array([[1, 5, 2]], np.float32)


def run(content, *inputs, labels=None, **options):
    loaded = load(content, *inputs)
    arrays = loaded.model(*(each.array for each in loaded.inputs))
    given = labels and Labels("mine.txt", io.BytesIO(labels.encode()))
    return describe(loaded, arrays, given, **options)[0]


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


def test_labels_go_to_the_output_that_they_fit():
    result = run(two_heads(), np.ones((1, 4), np.float32), ROW, labels="cat\ndog\nfox")
    assert (best_labels(result), result.warnings) == ([None, "dog"], [])


def test_labels_that_do_not_fit_are_used_only_if_asked_for_and_with_a_warning():
    content = packed(tiny.identity((1, 3)), labels="cat\ndog")
    assert best_labels(run(content, ROW)) == [None]
    result = run(content, ROW, labels="cat\ndog")
    assert best_labels(result) == ["dog"]
    (warning,) = result.warnings
    assert "mine.txt has 2 labels for 3 classes" in warning
    assert "background" in warning


def test_options_that_had_no_effect_are_reported():
    result = run(tiny.identity((2, 2)), np.eye(2, dtype=np.float32), labels="cat", top=1)
    assert "--labels and --top had no effect" in result.warnings[0]


def test_top_and_min_score_limit_the_classes():
    for options, expected in ({"top": 1}, [1]), ({"min_score": 2}, [1, 2]):
        (output,) = run(tiny.identity((1, 3)), ROW, **options).outputs
        assert [each.index for each in output.top] == expected


def test_a_packed_file_called_labels_is_preferred():
    content = packed(tiny.identity((1, 3)), vocab="a\nb\nc", notes=b"\xff", labels="x\ny\nz")
    assert best_labels(run(content, ROW)) == ["y"]


def test_metadata_ties_each_output_to_its_own_labels():
    content = with_metadata(tiny.sum_and_difference((1, 3)), label_files=["two.txt", "one.txt"])
    result = run(packed(content, one="a\nb\nc", two="x\ny\nz"), ROW, 0 * ROW)
    assert best_labels(result) == ["y", "b"]


def test_a_float_model_gets_the_image_that_its_metadata_asks_for():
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


def test_boxes_are_found_however_the_outputs_are_named_and_ordered():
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
