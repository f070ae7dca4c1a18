import functools
import resource
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from modelgen import tiny


@pytest.fixture
def colours(tmp_path):
    """The arguments that classify a green image, with labels packed in the model."""
    (tmp_path / "m.tflite").write_bytes(tiny.mean_colour())
    with zipfile.ZipFile(tmp_path / "m.tflite", "a") as archive:
        archive.writestr("labels.txt", "red\ngreen\nblue\n")
    Image.new("RGB", (30, 20), (0, 192, 64)).save(tmp_path / "green.png")
    return "run", "m.tflite", "green.png"


def test_classes_are_named_from_the_model(cli, on, colours):
    (output,) = cli.json(*colours, on, "--top", 2)["outputs"]
    assert (output["name"], output["shape"], output["dtype"]) == ("scores", [1, 3], "uint8")
    assert output["top"] == [
        {"index": 1, "label": "green", "score": 0.75},
        {"index": 2, "label": "blue", "score": 0.25},
    ]


def test_a_label_file_wins_and_its_text_stays_text(cli, on, colours):
    Path("mine.txt").write_text("0 r\n1 [bold]:cat:[/x]\n2 \x1b[2Jb\n")
    lines = cli(*colours, on, "--labels", "mine.txt").out.splitlines()
    assert "30x20 image resized to 8x8, pixels unchanged" in lines[1]
    assert [line.split() for line in lines[7:9]] == [
        ["0.7500", "1", "[bold]:cat:[/x]"],
        ["0.2500", "2", r"\x1b[2Jb"],
    ]


def test_mean_and_std_reach_the_model(cli, on, colours):
    Path("m.tflite").write_bytes(tiny.identity((1, 1, 1, 3)))
    (output,) = cli.json(*colours, on, "--mean", "0,64,0", "--std", 64)["outputs"]
    assert output["values"] == [0, 2, 1]


def test_a_doubtful_mean_and_std_are_a_warning(cli, on, colours):
    for command in "run", "bench":
        printed = cli(command, *colours[1:], on, "--mean=0.5", "--std=0.5")
        assert "Warning: --mean and --std are for pixels from 0 to 255" in printed.err


@pytest.mark.filterwarnings("default")
def test_pillows_warnings_are_one_line(cli, on, colours, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 400)
    (line,) = cli(*colours, on).err.splitlines()
    assert line.startswith("Warning: Image size (600 pixels)")


def test_detections_are_a_table_of_boxes(cli, on):
    Path("m.tflite").write_bytes(tiny.detector(anchors=2))
    scores = np.array([[[0, 0.3, 0], [0, 0, 0.9]]], np.float32)
    np.savez("in.npz", encodings=np.zeros((1, 2, 4), np.float32), scores=scores)
    Path("pets.txt").write_text("cat\ndog\n")
    run = "run", "m.tflite", "in.npz", on, "--labels=pets.txt"
    out = cli(*run).out
    assert "0.9000 1 0.500 0.000 1.000 1.000 dog Boxes are in fractions" in " ".join(out.split())
    assert "The best scores 0.900" in cli(*run, "--min-score=0.95").out
    found = cli.json(*run, "--min-score=0.1")["detections"]["objects"]
    assert [each["label"] for each in found] == ["dog", "cat"]
    assert found[1]["box"] == {"left": 0, "top": 0, "right": 0.5, "bottom": 1}


def test_a_large_output_is_summarised(cli, on):
    Path("m.tflite").write_bytes(tiny.affine((10, 10)))
    np.save("x.npy", np.arange(100, dtype=np.float32).reshape(10, 10))
    assert "min 1, max 199, mean 100\n" in cli("run", "m.tflite", "x.npy", on).out


def test_several_inputs_and_saved_outputs(cli, on):
    Path("m.tflite").write_bytes(tiny.sum_and_difference())
    a, b = np.arange(12, dtype=np.float32).reshape(2, 2, 3)
    np.savez("in.npz", b=b, a=a)
    assert "6 8 10 12 14 16" in cli("run", "m.tflite", "in.npz", on, "--output", "out.npz").out
    with np.load("out.npz") as saved:
        np.testing.assert_array_equal([saved["sum"], saved["difference"]], [a + b, a - b])


def test_json_is_valid_with_nan_outputs(cli, on):
    Path("m.tflite").write_bytes(tiny.identity())
    np.save("x.npy", np.array([[np.nan, np.inf, 1, 2]], np.float32))
    (output,) = cli.json("run", "m.tflite", "x.npy", on)["outputs"]
    assert (output["values"], output["not_finite"]) == ([None, None, 1, 2], 2)


@pytest.mark.parametrize(
    ("model", "image", "index", "label", "least"),
    [
        ("mobilenet_v2_1.0_224_quant", "cat.bmp", 286, "Egyptian cat", 0.7),
        (
            "mobilenet_v2_1.0_224_inat_bird_quant",
            "parrot.jpg",
            923,
            "Ara macao (Scarlet Macaw)",
            0.7,
        ),
        ("tf2_mobilenet_v2_1.0_224_ptq", "cat.bmp", 286, "Egyptian cat", 0.6),
        ("keras_lstm_mnist_ptq", "mnist_nine.bmp", 9, None, 0.9),
    ],
)
def test_real_models(cli, on, real_models, model, image, index, label, least):
    result = cli.json("run", real_models / f"{model}.tflite", real_models / image, on)
    best = result["outputs"][0]["top"][0]
    assert (best["index"], best["label"]) == (index, label)
    assert best["score"] > least


def test_a_failed_save_says_why_and_keeps_the_old_one(spawn, tmp_path, on):
    (tmp_path / "m.tflite").write_bytes(tiny.affine((100, 100)))
    (tmp_path / "old.npz").write_text("old")
    np.save(tmp_path / "x.npy", np.zeros((100, 100), np.float32))
    limit = functools.partial(resource.setrlimit, resource.RLIMIT_FSIZE, (9999, 9999))
    process = spawn("run", "m.tflite", "x.npy", on, "--output=old.npz", "--force", preexec_fn=limit)
    assert "File too large" in process.communicate()[1]
    assert (tmp_path / "old.npz").read_text() == "old"
    assert len(list(tmp_path.iterdir())) == 3
