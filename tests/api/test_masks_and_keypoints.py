from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import packcall
from modelgen import tiny
from packcall.runtime._steps import class_runs

pytestmark = [pytest.mark.one_binding, pytest.mark.usefixtures("here")]

STRONGEST = tiny.identity((1, 16, 16, 3), "uint8")  # A pixel's class is its strongest channel.
NAMES = ["red", "green", "blue"]
WIDE = Image.new("RGB", (200, 100))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_class_that_is_ruled_out_never_wins_at_a_border(dtype):
    scores = np.tile(np.array([[-np.inf, 1, 0], [-np.inf, 0, 1]], dtype), (1, 2, 1, 1))
    classes, _ = class_runs(scores, axis=2, threshold=None, size=(4, 2), window=(0, 0, 4, 2))
    assert classes.tolist() == [1, 2, 1, 2]


def test_miou_is_that_of_a_plain_computation(on):
    rng = np.random.default_rng(0)
    pixels = rng.integers(256, size=(5, 16, 16, 3), dtype=np.uint8)
    said = pixels.argmax(axis=3)
    truth = np.where(rng.random(said.shape) < 0.7, said, rng.choice([0, 1, 2, 255], said.shape))
    for folder, arrays in ("images", pixels), ("masks", truth):
        Path("set", folder).mkdir(parents=True)
        for n, array in enumerate(arrays):
            Image.fromarray(array.astype(np.uint8)).save(f"set/{folder}/{n}.png")
    WIDE.save("set/images/lone.png")
    found = packcall.evaluate(STRONGEST, "set", labels=NAMES, on=on)
    said, truth = said[truth != 255], truth[truth != 255]
    ious = [
        ((said == i) & (truth == i)).sum() / ((said == i) | (truth == i)).sum() for i in (0, 1, 2)
    ]
    assert found.metrics == pytest.approx(
        {"miou": np.mean(ious), "pixel_accuracy": np.mean(said == truth)}
    )
    assert [each.score for each in found.classes] == pytest.approx(ious)
    assert found.skipped == ["set/images/lone.png: it has no mask in set/masks"]


def test_a_run_gives_the_class_of_each_pixel_of_the_original(on):
    picture = Image.new("RGB", (32, 16), "blue")
    picture.paste("lime", (0, 0, 16, 16))
    found = packcall.run(STRONGEST, picture, resize="crop", task="segmentation", on=on)
    assert found.classes_by_pixel.tolist() == [[-1] * 8 + [1] * 8 + [2] * 8 + [-1] * 8] * 16


def test_a_real_segmenter(on, real_models):
    photo = real_models / "segmentation_input.jpg"
    found = packcall.run(real_models / "deeplabv3.tflite", photo, draw="out.jpg", on=on)
    shares = {each.label: each.share for each in found.mask.classes[:3]}
    assert shares == pytest.approx(dict.fromkeys(["background", "horse", "person"], 1 / 3), abs=0.1)
    assert Image.open("out.jpg").size == Image.open(photo).size


def test_masks_are_compared_by_iou(on):
    def split_at(column, confidence):
        scores = np.zeros((1, 32, 32, 2))
        scores[..., :column, 0] = scores[..., column:, 1] = confidence
        return tiny.fixed_outputs(scores)

    assert packcall.compare_outputs(split_at(16, 1), split_at(16, 9), WIDE, on=on)
    found = packcall.compare_outputs(split_at(16, 1), split_at(8, 1), WIDE, on=on)
    assert not found
    assert 1 / 2 < found.found.agreement < 2 / 3


def pose(nose_x):
    points = np.zeros((1, 1, 17, 3))
    points[0, 0, :2] = (0.5, nose_x, 0.9), (0.4, 0.75, 0.8)
    return tiny.fixed_outputs(points)


def test_keypoints_are_given_and_drawn_in_the_originals_pixels(on):
    found = packcall.run(pose(0.25), WIDE, resize="letterbox", draw="out.png", on=on)
    points = [(x.label, x.x_px, x.y_px) for x in found.poses.people[0].keypoints]
    assert points == [("nose", 50, 50), ("left eye", 150, 30)]
    assert any(Image.open("out.png").getpixel((150, 30)))


def test_keypoints_are_compared_by_distance(on):
    assert packcall.compare_outputs(pose(0.25), pose(0.27), WIDE, on=on)
    assert packcall.compare_outputs(pose(0.25), pose(0.35), WIDE, on=on).found.agreement == 0.5


def two_classes(on, *fills):
    """Score masks whose right halves are filled so, against a model that sees class 1 there."""
    right = np.tile(np.arange(32) >= 16, (32, 1))
    model = tiny.fixed_outputs(np.float32(np.stack([~right, right], 2)[None]))
    samples = [(Image.new("RGB", (32, 32)), right * np.uint8(each)) for each in fills]
    return packcall.evaluate(model, samples, on=on)


def test_255_is_white_only_in_a_set_without_indices(on):
    assert [each.count for each in two_classes(on, 255, 255).classes] == [2, 2]
    found = two_classes(on, 1, 255)
    assert ([each.count for each in found.classes], found.warnings) == ([2, 1], [])
    assert two_classes(on, 255, 1).classes == found.classes


def test_mask_values_that_are_no_class_are_named(on):
    with pytest.raises(ValueError, match="classes 0 to 1, and the data has the label 254"):
        two_classes(on, 254)


@pytest.mark.parametrize(("count", "said"), [(1, True), (20, False)])
def test_an_interval_from_few_samples_is_not_offered_as_sure(on, count, said):
    assert any("too narrow" in each for each in two_classes(on, *[1] * count).notes) == said
