"""Average precision is that of pycocotools, and its interval holds the whole set's value."""

import contextlib
import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import packcall
from modelgen import tiny
from support import detections

pytestmark = [pytest.mark.one_binding, pytest.mark.usefixtures("here")]

SIDE = 64


def by_pycocotools(truth, found, kind):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO()
        coco.dataset = truth
        coco.createIndex()
        scorer = COCOeval(coco, coco.loadRes(found), kind)
        scorer.evaluate()
        scorer.accumulate()
        scorer.summarize()
    return scorer.stats[:3]


def shapes_in(rng, box):
    """Return an ellipse that fills a box, and 17 points in it."""
    centre, radii = (box[:2] + box[2:]) / 2, (box[2:] - box[:2]) / 2
    y, x = np.mgrid[:SIDE, :SIDE]
    mask = np.hypot((x - centre[0]) / radii[0], (y - centre[1]) / radii[1]) < 1
    turns = np.arange(17) + rng.normal(0, 0.1, 17)
    return mask, centre + radii * np.column_stack([np.cos(turns), np.sin(turns)])


def random_set(seed):
    """Return COCO's document, and for each picture what a detector of every shape finds."""
    from pycocotools.mask import encode

    def in_cocos_form(picture, index, box, mask, points, marks):
        runs = encode(np.asfortranarray(mask, np.uint8))
        return {
            "image_id": picture,
            "category_id": int(index),
            "bbox": [*box[:2], *(box[2:] - box[:2])],
            "segmentation": {**runs, "counts": runs["counts"].decode()},
            "keypoints": np.column_stack([points, marks]).ravel().tolist(),
        }

    rng, images, objects, said, listed = np.random.default_rng(seed), [], [], [], []
    for picture in range(30):
        Image.new("RGB", (SIDE, SIDE)).save(f"{picture}.png")
        images.append({"id": picture, "file_name": f"{picture}.png", "width": SIDE, "height": SIDE})
        rows = []
        for _ in range(rng.integers(6)):
            start, index, is_crowd = rng.uniform(4, 25, 2), rng.integers(4), rng.random() < 0.15
            box = np.append(start, start + rng.uniform(15, 30, 2))
            mask, points = shapes_in(rng, box)
            marks = 2 * (rng.random(17) < rng.choice([0, 0.7], p=[0.1, 0.9])) * (not is_crowd)
            more = {"area": int(mask.sum()), "iscrowd": int(is_crowd)}
            more |= {"id": len(objects) + 1, "num_keypoints": int(marks.sum() // 2)}
            objects.append(in_cocos_form(picture, index, box, mask, points, marks) | more)
            for near in box + rng.uniform(-3, 3, (2, 4)):
                score = rng.integers(1, 32) / 32  # With ties, as when they are quantised.
                rows.append((rng.choice([index, 3]), near, *shapes_in(rng, near), score))
        listed += [in_cocos_form(picture, *x[:4], np.ones(17)) | {"score": x[4]} for x in rows]
        keys = "classes", "boxes", "masks", "keypoints", "scores"
        said.append({key: [each[i] for each in rows] for i, key in enumerate(keys)})
    categories = [{"id": each} for each in range(4)]
    truth = {"info": {}, "images": images, "annotations": objects, "categories": categories}
    return truth, said, listed


@pytest.mark.parametrize("seed", range(3))
def test_boxes_masks_and_keypoints_from_a_decode_score_as_in_pycocotools(on, seed):
    pytest.importorskip("pycocotools", reason="needs the eval extra")
    truth, said, listed = random_set(seed)
    Path("set.json").write_text(json.dumps(truth))
    for number in range(len(said)):  # The model tells `decode` which picture it has.
        Image.new("RGB", (SIDE, SIDE), (number,) * 3).save(f"{number}.png")
    found = packcall.evaluate(
        tiny.mean_colour(SIDE, SIDE),
        "set.json",
        decode=lambda outputs: said[outputs[0].item(0)],
        resize="stretch",
        bgr=False,
        on=on,
    ).metrics
    for kind, key, names in [
        ("bbox", "bbox", ["map", "map50", "map75"]),
        ("segm", "segmentation", ["mask_map", "mask_map50"]),
        ("keypoints", "keypoints", ["keypoint_map", "keypoint_map50"]),
    ]:
        keys = "image_id", "category_id", "score", key
        expected = by_pycocotools(truth, [{x: each[x] for x in keys} for each in listed], kind)
        assert 0.05 < expected[0] < 0.95
        assert [found[each] for each in names] == pytest.approx(expected[: len(names)], abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("classes", "skill"), [(80, 1), (80, 0.4), (3, 1)])
def test_the_interval_holds_the_whole_sets_value_in_90_of_100_subsets(classes, skill):
    def rounds(tally, times):
        return np.nanmean(tally.by_class(times)[1], axis=0).mean(axis=0)

    pictures, rng = detections.pictures(2000, classes, skill, seed=7), np.random.default_rng(7)
    (whole,) = rounds(detections.tally_of(pictures), 0)
    intervals = []
    for _ in range(100):
        tally = detections.tally_of(pictures[i] for i in rng.choice(2000, 100, replace=False))
        intervals.append(tally.interval(rounds(tally, 100)))
    assert sum(low <= whole <= high for low, high in intervals) >= 90
    assert np.diff(intervals).mean() < 0.2
