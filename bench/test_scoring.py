"""Scoring boxes and masks, and a detector's whole evaluation, against the usual ways."""

import contextlib
import io
import json

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import packcall
from packcall._heads._mask import RunLengthMask
from packcall._tasks._segmentation import _joint_counts
from packcall.runtime._steps import class_runs, runs
from support import detections

pytestmark = pytest.mark.timeout(900)


def by_pycocotools(truth, found):
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO()
        coco.dataset = {"info": {}, **truth}
        coco.createIndex()
        scorer = COCOeval(coco, coco.loadRes([dict(each) for each in found]), "bbox")
        scorer.evaluate()
        scorer.accumulate()
        scorer.summarize()
    return scorer.stats[0]


def listed(picture, boxes, classes, scores):
    """Return objects in COCO's form."""
    sized = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).tolist()
    return [
        {"image_id": picture, "category_id": int(index), "bbox": box, "score": float(score)}
        for box, index, score in zip(sized, classes, scores)
    ]


def test_scoring_boxes(ratio, quick):
    pictures, found, objects = detections.pictures(10 if quick else 500), [], []
    for number, (said, truth) in enumerate(pictures):
        found += listed(number, said.boxes.clip(0, 2 * [*said.size]), said.classes, said.scores)
        objects += listed(number, truth.boxes, truth.classes, truth.scores)
    truth = {
        "images": [{"id": each} for each in range(len(pictures))],
        "categories": [{"id": each} for each in range(80)],
        "annotations": [x | {"id": n, "area": 1, "iscrowd": 0} for n, x in enumerate(objects, 1)],
    }

    def ours():
        tally = detections.tally_of(pictures)
        rounds = np.nanmean(tally.by_class()[1], axis=0).mean(axis=0)
        return rounds[0], tally.interval(rounds)

    def peer():
        return by_pycocotools(truth, found)

    assert ours()[0] == pytest.approx(peer())
    name = "scoring 500 pictures' boxes, with intervals"
    ratio(name, ours, peer, peer_name="pycocotools without", at_most=0.1)


def test_scoring_a_mask(ratio):
    """Both count the pixels of each pair of 19 classes, once the model's grid is enlarged."""
    rng, size = np.random.default_rng(0), (2048, 1024)

    def regions(*size):
        coarse = Image.fromarray(rng.normal(9, 2, (8, 16)).astype("f4"))
        return np.asarray(coarse.resize(size, Image.Resampling.BICUBIC)).clip(0, 18).astype("u1")

    truth, said, whole = regions(*size), regions(512, 256), (0, 0, *size)

    def ours():
        values, ends = class_runs(said[None], axis=2, threshold=None, size=size, window=whole)
        return _joint_counts(RunLengthMask(*runs(truth), size), RunLengthMask(values, ends, size))

    def peer():
        enlarged = np.asarray(Image.fromarray(said).resize(size, Image.Resampling.NEAREST))
        is_known = truth != 255
        return np.bincount(19 * truth[is_known].astype(int) + enlarged[is_known])

    assert ours() == {divmod(code, 19): n for code, n in enumerate(peer().tolist()) if n}
    ratio("scoring a mask of 2048 x 1024", ours, peer, peer_name="np.bincount", at_most=0.5)


def detect(interpreter, path):
    """YOLOv8's usual steps in NumPy: a letterbox, every class that scores, and suppression."""
    image = Image.open(path).convert("RGB")
    scale = 224 / max(image.size)
    small = image.resize([round(scale * each) for each in image.size], Image.Resampling.BILINEAR)
    canvas = Image.new("RGB", (224, 224), (114, 114, 114))
    canvas.paste(small, corner := ((224 - small.width) // 2, (224 - small.height) // 2))
    (given,), (output,) = interpreter.get_input_details(), interpreter.get_output_details()
    interpreter.set_tensor(given["index"], np.asarray(canvas, np.float32)[None] / 255)
    interpreter.invoke()
    rows = interpreter.get_tensor(output["index"])[0].T
    cells, classes = (rows[:, 4:] > 0.001).nonzero()
    centres, sizes, scores = rows[cells, :2], rows[cells, 2:4], rows[cells, 4 + classes]
    boxes = (224 * np.hstack([centres - sizes / 2, centres + sizes / 2]) - 2 * corner) / scale
    apart, rest, kept = boxes + 1e4 * classes[:, None], np.argsort(-scores), []
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    while len(rest) and len(kept) < 300:
        best, rest = rest[0], rest[1:]
        kept.append(best)
        starts = np.maximum(apart[best, :2], apart[rest, :2])
        shared = (np.minimum(apart[best, 2:], apart[rest, 2:]) - starts).clip(0).prod(axis=1)
        rest = rest[shared <= 0.7 * (areas[best] + areas[rest] - shared)]
    return boxes[kept], classes[kept], scores[kept]


def test_a_detector_against_a_plain_loop(ratio, quick, tmp_path, real_models):
    real, copies = real_models.parent / "real", 1 if quick else 10
    model, truth = real / "yolov8n_int8_224.tflite", (real / "coco48/instances.json").read_text()
    truth, step = json.loads(truth), 10**7
    for each in truth["images"]:
        each["file_name"] = str(real / "coco48/images" / each["file_name"].rpartition("/")[2])
    truth["images"] = [
        x | {"id": x["id"] + n * step} for n in range(copies) for x in truth["images"]
    ]
    objects = [(n, x) for n in range(copies) for x in truth["annotations"]]
    truth["annotations"] = [
        x | {"id": i, "image_id": x["image_id"] + n * step} for i, (n, x) in enumerate(objects, 1)
    ]
    (tmp_path / "set.json").write_text(json.dumps(truth))
    ids, maps = np.sort([each["id"] for each in truth["categories"]]), {}

    def plain():
        interpreter, found = Interpreter(str(model), num_threads=1), []
        interpreter.allocate_tensors()
        for each in truth["images"]:
            boxes, classes, scores = detect(interpreter, each["file_name"])
            found += listed(each["id"], boxes, ids[classes], scores)
        maps["plain"] = by_pycocotools(truth, found)

    def ours():
        maps["ours"] = packcall.evaluate(model, tmp_path / "set.json").metrics["map"]

    name = "eval of YOLOv8n on 480 pictures"
    ratio(name, ours, plain, peer_name="a loop with pycocotools", at_most=0.5)
    assert maps["ours"] == pytest.approx(maps["plain"], abs=0.03)  # Their filters differ.
