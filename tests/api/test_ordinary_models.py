"""Small models and files of the kinds that people have, and the right result for each."""

import io
import zipfile
from pathlib import Path

import numpy as np
import pytest
from flatbuffers import flexbuffers
from PIL import Image

import packcall
from modelgen import tiny
from modelgen._builder import Builder
from support.metadata import with_metadata

pytestmark = pytest.mark.one_binding

ORANGE = Image.new("RGB", (8, 8), (250, 100, 0))
DEPTH = np.array([[1000, 1100], [1120, 4000]], np.uint16)


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def one_op(name, inputs, output, *options):
    """Each tensor is a name, a shape and a type."""
    model = Builder()
    graph = model.graph()
    graph.op(name, [graph.input(*each) for each in inputs], [graph.output(*output)], *options)
    return model.build()


def best_label(found):
    return found.outputs[0].top[0].label


@pytest.mark.parametrize(("classes_a_box", "regular"), [(2, False), (3, False), (2, True)])
def test_no_detection_is_dropped_when_a_box_has_several_classes(on, classes_a_box, regular):
    model = Builder()
    graph = model.graph()
    anchors = np.float32([[0.5, (i + 0.5) / 3, 1, 1 / 3] for i in range(3)])
    inputs = [graph.constant(np.zeros((1, 3, 4), "float32")), graph.input("scores", (1, 3, 3))]
    options = {
        "max_detections": 3,
        "max_classes_per_detection": classes_a_box,
        "use_regular_nms": regular,
        "num_classes": 2,
        "nms_score_threshold": 0.0,
        "nms_iou_threshold": 0.5,
        **{f"{axis}_scale": 1.0 for axis in "yxhw"},
    }
    outputs = [graph.output(name, ()) for name in ("boxes", "classes", "confidences", "count")]
    inputs.append(graph.constant(anchors))
    graph.custom_op("TFLite_Detection_PostProcess", inputs, outputs, flexbuffers.Dumps(options))
    scores = np.float32([[[0, 0.9, 0.1], [0, 0.1, 0.8], [0, 0.7, 0.1]]])
    found = packcall.run(model.build(), scores, on=on).detections.objects
    assert [(each.index, round(each.score, 3)) for each in found] == [(0, 0.9), (1, 0.8), (0, 0.7)]


@pytest.mark.parametrize(
    ("quantisation", "mean", "std", "seen", "how"),
    [
        (("float32",), 0, 255, [0, 0.25, 1], "/ 255 (from the model)"),
        (("int8", 1 / 127, 0), 0, 255, [0, 0.25, 1], "/ 255 (from the model)"),
        (("uint8", 1 / 128, 128), 127.5, 127.5, [-1, -0.5, 0.99], "pixels unchanged"),
        (("uint8", 1 / 255, 0), 127.5, 127.5, [0, 0.25, 1], "was set aside"),
    ],
)
def test_an_8_bit_input_follows_the_metadata(on, quantisation, mean, std, seen, how):
    model = with_metadata(tiny.identity((1, 1, 1, 3), *quantisation), mean, std)
    found = packcall.run(model, Image.new("RGB", (1, 1), (0, 64, 255)), on=on)
    assert found.outputs[0].values == pytest.approx(seen, abs=0.01)
    assert how in str(found)


def test_16_bit_pixels_reach_a_16_bit_input_whole_and_are_otherwise_said_to_be_scaled(on):
    Image.fromarray(DEPTH).save("depth.png")
    whole = packcall.run(tiny.identity((1, 2, 2, 1), "uint16"), "depth.png", on=on)
    assert (whole.outputs[0].values, whole.warnings) == (DEPTH.ravel().tolist(), [])
    scaled = packcall.run(tiny.identity((1, 2, 2, 1), "uint8"), "depth.png", on=on)
    assert "16 bits scaled to 8" in scaled.inputs[0].source
    assert "nearly black" in scaled.warnings[0]


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (tiny.identity((1,), "int32"), "If one is a length or a count"),
        (
            tiny.identity((-1, 2)),
            "size of 1. If it is a length and not a batch, set it with",
        ),
        (tiny.identity((-1, 8, 8, 3)), None),
    ],
    ids=["length", "waveform", "batch"],
)
def test_random_inputs_that_may_time_no_work_are_named(on, model, words):
    warnings = packcall.bench(model, on=on, runs=1).warnings
    assert [words in text for text in warnings if "nput" in text] == [True] * bool(words)


def test_a_run_that_fails_on_random_inputs_says_that_they_were(on):
    ints = (4,), "int32"
    model = one_op("FLOOR_DIV", [("x", *ints), ("d", *ints)], ("y", *ints))
    with pytest.raises(packcall.ModelError, match=r"(?s)Division by 0.*inputs were random"):
        packcall.bench(model, on=on)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("data.yaml", "train: ../train/images\nnc: 3\nnames: ['red', 'green', 'blue']\n"),
        ("data.yaml", "# Mine\r\nnames:\r\n  0: red\r\n  1: no\r\n  2: 'on'\r\ndownload: |\r\n  x"),
        ("data.txt", "path: .\nnames:\n- red\n- green\n- blue\n"),
        ("labels.json", '["red", "green", "blue"]'),
        ("labels.json", '{"2": "blue", "0": "red", "1": "green"}'),
        ("class_indices.json", '{"blue": 2, "red": 0, "green": 1}'),
        ("config.json", '{"layers": 2, "id2label": {"0": "red", "1": "green", "2": "blue"}}'),
        ("index.json", '{"0": ["n01", "red"], "1": ["n02", "green"], "2": ["n03", "blue"]}'),
        ("coco.json", '{"categories": [{"id": 1, "name": "red"}, {"id": 3, "name": "blue"}]}'),
        ("labels.txt", "['red', 'green', 'blue']\n"),
        (
            "map.pbtxt",
            "".join(
                f"item {{\n id: {i}\n name: '{n}'\n}}\n"
                for i, n in [(1, "red"), (2, "g"), (3, "b")]
            ),
        ),
    ],
)
def test_class_names_as_training_tools_write_them(on, name, text):
    Path(name).write_bytes(text.encode("utf-8-sig"))
    found = packcall.run(tiny.mean_colour(), ORANGE, labels=name, on=on)
    assert (best_label(found), found.warnings) == ("red", [])


@pytest.mark.parametrize("text", ["train: images\nval: images\nnc: 3\n", "names: ['red', 'gr"])
def test_a_settings_file_is_never_taken_for_names(text):
    Path("data.yaml").write_text(text)
    with pytest.raises(ValueError, match=r"found no class names|malformed YAML at line 1"):
        packcall.run(tiny.mean_colour(), ORANGE, labels="data.yaml")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("temp_meta.txt", "{'task': 'classify', 'names': {0: 'red', 1: 'green', 2: 'blue'}}"),
        ("metadata.json", '{"stride": 32, "names": {"0": "red", "1": "green", "2": "blue"}}'),
    ],
)
def test_names_packed_as_ultralytics_does(on, name, text):
    stream = io.BytesIO(tiny.mean_colour())
    with zipfile.ZipFile(stream, "a") as archive:
        archive.writestr(name, text)
    assert best_label(packcall.run(stream.getvalue(), ORANGE, on=on)) == "red"


def test_a_single_sigmoid_is_two_classes(on):
    sigmoid = one_op("LOGISTIC", [("x", (1, 1))], ("p", (1, 1)))
    xs = [np.float32([[2]]), np.float32([[-2]])]
    found = [packcall.run(sigmoid, x, labels=["cat", "dog"], on=on) for x in xs]
    assert list(map(best_label, found)) == ["dog", "cat"]
    assert packcall.compare_outputs(sigmoid, sigmoid, xs, min_top1=1, on=on)
    assert packcall.run(tiny.identity((1, 1)), np.float32([[0.9]]), on=on).outputs[0].top is None


def test_one_unreadable_picture_is_named_and_the_others_are_compared(on):
    Path("photos").mkdir()
    for name in "abc":
        Image.effect_noise((64, 64), 50).save(f"photos/{name}.jpg")
    Path("photos/a.jpg").write_bytes(Path("photos/a.jpg").read_bytes()[:-500])
    found = packcall.compare_outputs(tiny.mean_colour(), tiny.mean_colour(), "photos", on=on)
    assert (found.passed, found.inputs) == (False, 2)
    assert "1 of 3 inputs could not be used. photos/a.jpg: the image cannot" in found.failures[0]


def test_compare_says_what_it_fed_and_how_run_can_feed_the_same(on):
    shape = 1, 8, 8, 3
    real, quantised = tiny.identity(shape), tiny.identity(shape, "uint8", 1 / 255)
    found = packcall.compare_outputs(real, quantised, ORANGE, tolerance=0, on=on)
    assert found.passed
    assert found.b.fed[0].source == "8x8 image, pixels unchanged"
    assert found.a.fed[0].source == "8x8 image, as (pixel - 0) / 255"
    Path("twin.tflite").write_bytes(quantised)
    fed = packcall.run(real, ORANGE, like="twin.tflite", on=on).arrays[0]
    np.testing.assert_allclose(fed[0], np.asarray(ORANGE) / 255, rtol=1e-6)


def test_compare_names_the_classes_that_differ(on):
    negated = one_op("NEG", [("x", (1, 2))], ("y", (1, 2)))
    x = np.float32([[1, 2]])
    found = packcall.compare_outputs(tiny.identity((1, 2)), negated, x, labels=["a", "b"], on=on)
    assert "1 b -> 0 a" in str(found)


def test_strings_go_in_and_come_out(on):
    model = Builder()
    graph = model.graph()
    operands = [graph.input("text", (1,), "string"), graph.constant(np.int32([0]))]
    graph.op("GATHER", operands, [graph.output("y", (1,), "string")], "GatherOptions")
    echo = model.build()
    assert packcall.bench(echo, on=on, runs=1).inputs[0].dtype == "string"
    Path("line.txt").write_text("café", "utf-8")
    np.save("line.npy", ["café"])
    for given in "line.txt", "line.npy", np.array(["café"]):
        assert packcall.run(echo, given, on=on, output="y.npz").outputs[0].values == ["café"]
    assert np.load("y.npz")["y"].tolist() == ["café".encode()]


def test_an_input_may_have_no_rows(on):
    inputs = [("past", (1, -1, 4)), ("x", (1, 1, 4))]
    model = Builder()
    graph = model.graph()
    ports = [graph.input(*each) for each in inputs], [graph.output("y", (1, -1, 4))]
    graph.op("CONCATENATION", *ports, "ConcatenationOptions", axis=1)
    np.savez("in.npz", np.ones((1, 0, 4), "float32"), np.ones((1, 1, 4), "float32"))
    assert packcall.run(model.build(), "in.npz", on=on).arrays[0].tolist() == [[[1] * 4]]


# These are FlexBuffers: null, and a map whose keys claim to number 2**64 - 1.
@pytest.mark.parametrize(
    "options", [b"\0\0\1", b"a\0" + b"\xff" * 8 + b"\x0a" + bytes(7) + b"\x08\x08\1\1\4\2\x24\1"]
)
def test_a_detector_whose_options_are_damaged_can_be_inspected(options, monkeypatch):
    monkeypatch.setattr(flexbuffers, "Dumps", lambda _: options)
    assert len(packcall.inspect(tiny.detector()).outputs) == 4
