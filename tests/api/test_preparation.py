"""Preprocessing, folders of inputs, fed-back state, and stored outputs."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import packcall
from modelgen import tiny

pytestmark = [pytest.mark.one_binding, pytest.mark.usefixtures("here")]

ORANGE = Image.new("RGB", (8, 4), (250, 100, 0))


def fed(on, image, shape=(1, 4, 4, 3), **options):
    return packcall.run(tiny.identity(shape), image, on=on, **options).arrays[0][0]


def test_channels_are_swapped_and_then_normalised_in_either_layout(on):
    options = {"bgr": True, "mean": (0, 50, 50), "std": (1, 10, 100)}
    assert fed(on, ORANGE, **options)[0, 0].tolist() == [0, 5, 2]
    assert fed(on, ORANGE, (1, 3, 8, 8), **options)[:, 0, 0].tolist() == [0, 5, 2]


def test_a_crop_keeps_the_middle_and_a_letterbox_adds_bars(on):
    image = Image.new("RGB", (8, 4))
    image.paste(ORANGE.crop((0, 0, 4, 4)), (2, 0))
    assert fed(on, image, resize="crop", mean=0, std=1)[..., 0].min() > 200
    boxed = fed(on, ORANGE, resize="letterbox", mean=0, std=1)
    assert boxed[:, 0, 0].tolist() == [114, 250, 250, 114]


def test_what_was_applied_is_recorded(on):
    found = packcall.run(tiny.mean_colour(), ORANGE, resize="crop", bgr=True, on=on)
    assert "crop" in found.inputs[0].source
    assert "BGR" in found.inputs[0].source


def test_a_float_model_borrows_its_twins_preparation(on):
    Path("twin.tflite").write_bytes(tiny.identity((1, 4, 4, 3), "uint8", 1 / 128, 128))
    assert fed(on, ORANGE, like="twin.tflite")[0, 0] * 128 == pytest.approx([122, -28, -128])


def test_each_side_of_a_comparison_has_its_own(on):
    model = tiny.mean_colour()
    assert packcall.compare_outputs(model, model, ORANGE, bgr=True, on=on)
    assert not packcall.compare_outputs(model, model, ORANGE, bgr=True, bgr_b=False, on=on)


@pytest.fixture
def frames(here):
    Path("frames").mkdir()
    for number in 1, 2, 10:
        np.save(f"frames/{number}.npy", np.float32([[number, 0]]))


@pytest.mark.usefixtures("frames")
def test_a_folder_is_run_in_order_and_an_output_may_be_fed_back(on):
    model = tiny.sum_and_difference((1, 2))
    packcall.run(model, "frames", "b=zeros", output="y.npz", on=on)
    assert np.load("y.npz")["sum"][:, 0, 0].tolist() == [1, 2, 10]
    found = packcall.run(model, "frames", "b=output:sum", output="y.npz", on=on)
    assert np.load("y.npz")["sum"][:, 0, 0].tolist() == [1, 3, 13]
    assert found.names == np.load("y.npz")["samples"].tolist()


@pytest.mark.usefixtures("frames")
def test_either_side_may_be_stored_outputs(on):
    model = tiny.affine((1, 2))
    packcall.run(model, "frames", output="ours.npz", on=on)
    np.savez("theirs.npz", np.float32([[3, 1], [5, 1], [21, 1]]))
    np.savez("wrong.npz", np.float32([[3, 1], [5, 1], [25, 1]]))
    np.savez("short.npz", np.float32([[3, 1], [5, 1]]))
    assert packcall.compare_outputs("ours.npz", model, "frames", on=on).inputs == 3
    assert packcall.compare_outputs(model, "theirs.npz", "frames", on=on)
    assert packcall.compare_outputs("ours.npz", "theirs.npz")
    assert (
        packcall.compare_outputs("ours.npz", "wrong.npz").outputs[0].worst[0].input
        == "frames/10.npy"
    )
    with pytest.raises(ValueError, match="not a row for each of 3 inputs"):
        packcall.compare_outputs(model, "short.npz", "frames", on=on)


def test_stored_outputs_keep_their_scale(on):
    packcall.run(tiny.mean_colour(), ORANGE, output="y.npz", on=on)
    np.savez("real.npz", np.float32([[250, 100, 0]]) / 256)
    assert packcall.compare_outputs("real.npz", "y.npz", tolerance=1e-6)


def test_no_picture_is_drawn_over():
    ORANGE.save("a.png")
    for place in "a.png", ".":
        with pytest.raises(ValueError, match="would overwrite"):
            packcall.run(tiny.mean_colour(), "a.png", draw=place)


@pytest.mark.usefixtures("frames")
def test_stored_outputs_take_no_options_and_know_their_inputs(on):
    model = tiny.affine((1, 2))
    packcall.run(model, "frames", output="y.npz", on=on)
    with pytest.raises(ValueError, match="--threads-b applies only to a model"):
        packcall.compare_outputs(model, "y.npz", "frames", threads_b=2, on=on)
    assert packcall.compare_outputs("y.npz", model, "frames", threads_b=2, on=on).warnings == []
    Path("frames/10.npy").rename("frames/11.npy")
    found = packcall.compare_outputs("y.npz", model, "frames", on=on)
    assert found.warnings == ["y.npz was made from other files: 10.npy, not 11.npy."]
