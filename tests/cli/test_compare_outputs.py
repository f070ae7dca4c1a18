"""`packcall compare` on two models."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from modelgen import tiny
from modelgen._builder import Builder
from packcall._options._kinds import PERCENTAGE
from support.lab import ENVIRONMENT, Lab

pytestmark = pytest.mark.one_binding


def scaled(factors):
    """y = x * factors"""
    model, shape = Builder(), (1, len(factors))
    graph = model.graph()
    operands = [graph.input("x", shape), graph.constant(np.array([factors], np.float32))]
    graph.op("MUL", operands, [graph.output("y", shape)], "MulOptions")
    return model.build()


@pytest.fixture
def compare(cli, on):
    """Compare two models, given as bytes, on the shared server, and return the JSON."""

    def run(a, b, *options, status=0):
        Path("a.tflite").write_bytes(a)
        Path("b.tflite").write_bytes(b)
        out, err = cli("compare", "a.tflite", "b.tflite", *options, on, "--json", status=status)
        return json.loads(out, parse_constant=pytest.fail) if out else err

    return run


def test_the_figures_are_numpys(compare, cli, on):
    xs = np.array([[[4, 3, 0]], [[1, 0, 0]], [[0, 1, 0]]], np.float32)
    Path("in/more").mkdir(parents=True)
    for name, x in zip(["in/0.npy", "in/1.npy", "in/more/2.npy"], xs):
        np.save(name, x)
    Path("in/.DS_Store").touch()
    Path("in/notes.txt").touch()
    found = compare(scaled([1, 1, 1]), scaled([1, 2, 1]), "in", status=1)
    (y,) = found["outputs"]
    assert (found["inputs"], y["max_diff"], y["mean_diff"]) == (3, 3, pytest.approx(4 / 9))
    assert y["min_cosine"] == pytest.approx(34 / 5 / np.hypot(4, 6))
    assert y["top1_agreement"] == pytest.approx(2 / 3)
    worst = [(each["input"], each["top1"]) for each in y["worst"]]
    assert worst == [("in/0.npy", [0, 1]), ("in/more/2.npy", [1, 1])]
    out, err = cli("compare", "a.tflite", "b.tflite", "in", on, status=1)
    assert "0 -> 1" in out
    assert "differs by up to 3, and the default --tolerance allows 0.04" in err


def test_a_folder_may_hold_a_video_a_keras_model_and_a_link_to_itself(compare):
    Path("in/more").mkdir(parents=True)
    np.save("in/x.npy", np.ones((1, 2), np.float32))
    for name in "in/clip.mpg", "in/model.h5":
        Path(name).write_text("not an image")
    Path("in/more/up").symlink_to("..")
    found = compare(scaled([1, 1]), scaled([1, 1]), "in", status=1)
    assert (found["inputs"], "2 of 3 inputs" in found["failures"][0]) == (1, True)
    assert compare(scaled([1, 1]), scaled([1, 1]), "in", "--allow-skipped")["warnings"]


@pytest.mark.parametrize(
    ("option", "status"),
    [
        ("--tolerance=3", 0),
        ("--tolerance=2.9", 1),
        ("--tolerance=75%", 0),
        ("--tolerance=74%", 1),
        ("--min-cosine=0.9", 0),
        ("--min-cosine=0.99", 1),
        ("--min-top1=1%", 1),
    ],
)
def test_limits(compare, option, status):
    np.save("x.npy", np.array([[4, 3]], np.float32))
    found = compare(scaled([1, 1]), scaled([1, 2]), "x.npy", option, status=status)
    assert found["passed"] == (status == 0)


def test_a_percentage_is_met_by_exactly_that_share():
    assert [PERCENTAGE.parse(f"{n / 10}%") for n in range(1001)] == [n / 1000 for n in range(1001)]


def test_top1_says_when_it_tests_little(compare):
    np.save("1.npy", np.array([[4, 3]], np.float32))
    np.save("2.npy", np.array([[2, 1]], np.float32))
    models = scaled([1, 1]), scaled([9, 1])
    (warning,) = compare(*models, "1.npy", "2.npy", "--min-top1=100%")["warnings"]
    assert "is 0 for every input" in warning


def test_an_output_that_no_limit_covers_is_named(compare):
    def two_outputs(factor):
        model = Builder()
        graph = model.graph()
        x = graph.input("x", (1, 2))
        for name, by in ("scores", np.ones((1, 2))), ("boxes", np.full((2, 2), factor)):
            operands = [x, graph.constant(by.astype(np.float32))]
            graph.op("MUL", operands, [graph.output(name, by.shape)], "MulOptions")
        return model.build()

    command = two_outputs(1), two_outputs(50), "--min-top1=100%"
    assert "No limit applies to output 'boxes'" in compare(*command)["warnings"][-1]
    assert "No limit" not in str(compare(*command, "--tolerance=1", status=1)["warnings"])


@pytest.mark.parametrize(("a", "b"), [(1, np.nan), (np.nan, np.nan), (1, np.inf)])
def test_nan_never_passes(compare, a, b):
    found = compare(scaled([1, a]), scaled([1, b]), "--tolerance=1e30", status=1)
    assert found["outputs"][0]["faults"] == 10


INT8, UINT8 = ("int8", 0.05, -3), ("uint8", 0.05, 125)


@pytest.mark.parametrize(("a", "b"), [((), INT8), (UINT8, ()), (INT8, UINT8), ((), ("int32",))])
def test_random_values_mean_the_same_to_both(compare, a, b):
    compare(tiny.identity((1, 64), *a), tiny.identity((1, 64), *b), "--tolerance=0")


def test_random_values_stay_within_both_ranges(compare):
    narrow = tiny.identity((1, 64), "int8", 0.01)
    assert not compare(tiny.identity((1, 64), *INT8), narrow, "--tolerance=1e-6")["warnings"]


def test_the_seed_decides_the_values(compare):
    def outputs(seed):
        options = "--random=2", f"--seed={seed}"
        return compare(scaled([1, 1]), scaled([1, 2]), *options, status=1)["outputs"]

    assert outputs(1) == outputs(1) != outputs(5)


def test_an_array_of_either_type_feeds_both(compare):
    models = tiny.identity((1, 2)), tiny.identity((1, 2), *INT8)
    np.save("real.npy", np.array([[0.52, -1]], np.float32))
    np.save("stored.npy", np.array([[7, -9]], np.int8))
    (y,) = compare(*models, "real.npy", "stored.npy")["outputs"]
    assert y["max_diff"] == pytest.approx(0.02, abs=1e-6)
    np.save("big.npy", np.array([[100, 0]], np.float32))
    assert "clipped" in compare(*models, "big.npy", status=1)["warnings"][0]


def test_an_image_suits_each_model(compare):
    Image.new("RGB", (9, 9), (200, 10, 30)).save("red.png")
    shape = 1, 2, 2, 3
    quantised = tiny.identity(shape, "uint8", 1 / 255)
    compare(tiny.identity(shape), quantised, "red.png", "--tolerance=0")
    compare(tiny.mean_colour(8, 8), tiny.mean_colour(4, 4), "red.png", "--min-top1=100%")


def test_ports_are_paired_by_name(compare):
    models = tiny.sum_and_difference(), tiny.sum_and_difference(signature=True)
    assert not compare(*models, "--tolerance=0")["warnings"]
    ones = np.ones((2, 3), np.float32)
    np.save("1.npy", ones)
    np.save("2.npy", 2 * ones)
    np.savez("both.npz", a=ones, b=3 * ones)
    assert compare(*models, "b=1.npy", "a=2.npy")["inputs"] == 1
    assert compare(*models, "both.npz", "both.npz")["inputs"] == 2


def test_state_is_reset_between_inputs(compare):
    compare(tiny.running_total(2), tiny.identity((1, 2)), "--tolerance=1e-6")


def test_sizes_come_from_the_files_or_the_option(compare):
    model = tiny.affine((1, -1))
    np.save("x.npy", np.ones((1, 7), np.float32))
    compare(model, model, "x.npy")
    compare(model, model, "--shape=1,5")


@pytest.mark.parametrize(
    ("other", "options", "message"),
    [
        (tiny.sum_and_difference(), (), "they have 1 and 2 inputs"),
        (tiny.affine((1, 5)), (), "A gives 'y' (float32 [1, 4]), and B gives"),
        (tiny.affine(), ("missing.png",), "missing.png: No such file"),
        (tiny.affine(), ("empty",), "the folder empty has no images"),
        (b"not a model", (), "b.tflite"),
    ],
    ids=range(5),
)
def test_what_cannot_be_compared(compare, other, options, message):
    Path("empty").mkdir()
    assert message in compare(tiny.affine(), other, *options, status=1)


def test_inputs_of_different_shapes_need_images(compare):
    assert "Only images" in compare(tiny.mean_colour(8, 8), tiny.mean_colour(4, 4), status=1)


@pytest.mark.parametrize(
    "option", ["--allow-unmatched", "--tolerance=nan", "--min-top1=0.9", "--board-b=x"]
)
def test_bad_usage(compare, option):
    assert option.partition("=")[0] in compare(tiny.affine(), tiny.affine(), option, status=2)


@pytest.mark.slow
def test_one_board_serves_both_sides(cli, tmp_path, monkeypatch):
    for name in ENVIRONMENT:
        monkeypatch.delenv(name, raising=False)
    Path("m.tflite").write_bytes(tiny.affine())
    with Lab(tmp_path, "--grace=0") as lab:
        port = lab.add_board("only").port
        command = "compare", "m.tflite", "m.tflite", f"--tracker={lab.address}", "--max-wait=20"
        for options in [
            ("--on=coral", "--engine-b=interpreter"),
            ("--on=coral", "--board-b=only"),
            (f"--on=127.0.0.1:{port}", "--on-b=coral"),
        ]:
            assert cli.json(*command, *options)["b"]["board"] == "only"


@pytest.mark.slow
def test_two_real_classifiers_agree_on_the_class(cli, real_models):
    Path("photos").mkdir()
    for name in "cat.bmp", "parrot.jpg":
        shutil.copy(real_models / name, "photos")
    names = "mobilenet_v2_1.0_224_quant.tflite", "tf2_mobilenet_v2_1.0_224_ptq.tflite"
    found = cli.json("compare", *(real_models / n for n in names), "photos", "--min-top1=100%")
    assert found["outputs"][0]["min_cosine"] > 0.99
