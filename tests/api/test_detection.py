"""Boxes: decoded, put in the original's frame, scored as COCO does, and compared."""

import contextlib
import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import packcall
from modelgen import tiny
from packcall._data._labels import COCO_IDS

pytestmark = [pytest.mark.one_binding, pytest.mark.usefixtures("here")]

CELLS = 4 * 4 + 2 * 2 + 1  # Of a 32 by 32 picture.
WIDE = Image.new("RGB", (200, 100))


@pytest.fixture
def pycocotools():
    pytest.importorskip("pycocotools", reason="needs the eval extra")


def yolo(*objects, classes=3, version=8, unit=1):
    """Each object is a class, a score, and a box's centre and size."""
    rows = np.zeros((CELLS * (3 if version == 5 else 1), 4 + (version == 5) + classes))
    for row, (index, score, *box) in zip(rows, objects):
        row[:4], row[4], row[index - classes] = np.multiply(box, unit), version == 5, score
    return tiny.fixed_outputs(rows[None] if version == 5 else rows.T[None])


def corners(run):
    return [
        (x.index, x.box_px.left, x.box_px.top, x.box_px.right, x.box_px.bottom)
        for x in run.detections.objects
    ]


def coco_map(annotations, detections):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    keys = "image_id", "category_id", "bbox", "score"
    detections = [dict(zip(keys, each)) for each in detections]
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = {"info": {}, **annotations}
        truth.createIndex()
        scorer = COCOeval(truth, truth.loadRes(detections), "bbox")
        scorer.evaluate()
        scorer.accumulate()
        scorer.summarize()
    return pytest.approx(dict(zip(("map", "map50", "map75"), scorer.stats)), abs=1e-6)


def annotations(files, objects, names):
    """Each object is a picture's position, a class, COCO's box, and whether it is a crowd."""
    return {
        "images": [{"id": i, "file_name": file} for i, file in enumerate(files)],
        "categories": [{"id": id_, "name": name} for id_, name in names.items()],
        "annotations": [
            {"id": n, "image_id": i, "category_id": id_, "bbox": box, "area": 1, "iscrowd": crowd}
            for n, (i, id_, box, crowd) in enumerate(objects, 1)
        ],
    }


@pytest.mark.parametrize(("version", "unit"), [(8, 1), (8, 32), (5, 1)])
def test_a_yolo_head_is_decoded_and_suppressed_within_each_class(on, version, unit):
    box = 0.5, 0.5, 0.5, 0.25
    objects = (1, 0.9, *box), (1, 0.8, 0.51, *box[1:]), (2, 0.7, *box), (0, 0.2, *box)
    found = packcall.run(yolo(*objects, version=version, unit=unit), WIDE, on=on)
    assert [each[:2] for each in corners(found)] == [(1, 50), (2, 50)]


@pytest.mark.parametrize(
    ("resize", "box"),
    [("stretch", (50, 40, 150, 60)), ("crop", (75, 40, 125, 60)), ("letterbox", (50, 30, 150, 70))],
)
def test_boxes_are_given_and_drawn_in_the_originals_pixels(on, resize, box):
    model = yolo((1, 0.9, 0.5, 0.5, 0.5, 0.2))
    found = packcall.run(model, WIDE, resize=resize, draw="out.png", on=on)
    assert corners(found) == [(1, *box)]
    drawn = Image.open("out.png")
    assert any(drawn.getpixel(box[2:]))
    assert drawn.getbbox()[:2] == pytest.approx(box[:2], abs=1)
    assert WIDE.getbbox() is None


@pytest.mark.usefixtures("pycocotools")
def test_a_real_detector_on_cocos_json(on, real_models):
    model = real_models / "coco_ssd_mobilenet_v1_quant.tflite"
    photo = str(real_models / "cats_and_dogs.jpg")
    found = packcall.run(model, photo, min_score=0, on=on).detections.objects
    assert found[0].label == "cat"
    objects = [(0, 17, [54, 396, 393, 196], 0), (0, 17, [602, 157, 394, 447], 0)]
    objects += [(0, 18, [389, 197, 276, 409], 0), (0, 18, [0, 0, 50, 50], 0)]
    truth = annotations([photo], objects, {17: "cat", 18: "dog"})
    Path("set.json").write_text(json.dumps(truth))
    size, detections = np.tile(Image.open(photo).size, 2), []
    for each in found:
        edges = each.box.left, each.box.top, each.box.right, each.box.bottom
        x, y, right, bottom = np.clip(edges, 0, 1) * size
        box = [x, y, right - x, bottom - y]
        detections.append((0, each.index + 1, box, each.score))
    result = packcall.evaluate(model, "set.json", on=on)
    assert result.metrics == coco_map(truth, detections)
    assert 0.5 < result.metrics["map50"] < 1


def yolo_set(index):
    for folder in "images", "labels":
        Path(f"set/valid/{folder}").mkdir(parents=True)
    WIDE.save("set/valid/images/a.jpg")
    Path("set/valid/labels/a.txt").write_text(f"{index} 0.5 0.5 0.5 0.2\r\n\r\n")


@pytest.mark.parametrize("data", ["set", "set/data.yaml", "set/valid"])
def test_a_yolo_set(on, data):
    yolo_set(1)
    Path("set/data.yaml").write_text("val: ../valid/images\nnames: [ant, bee, cow]\n")
    found = packcall.evaluate(yolo((1, 0.9, 0.5, 0.5, 0.5, 0.2)), data, on=on)
    assert (found.metrics["map"], found.warnings) == (1, [])


def test_cocos_91_ids_are_matched_to_80_classes_or_named(on):
    WIDE.save("a.png")
    truth = annotations(["a.png"], [(0, 18, [50, 40, 100, 20], 0)], dict.fromkeys(COCO_IDS))
    Path("set.json").write_text(json.dumps(truth))
    model = yolo((16, 0.9, 0.5, 0.5, 0.5, 0.2), (15, 0.9, 0.5, 0.2, 0.1, 0.1), classes=80)
    found = packcall.evaluate(model, "set.json", on=on)
    assert (found.metrics["map"], "91 ids" in found.notes[0]) == (1, True)
    yolo_set("17 0.5 0.2 0.1 0.1\n18")  # Nothing here says which ids these are.
    with pytest.raises(ValueError, match="in COCO's other numbering"):
        packcall.evaluate(model, "set/valid", on=on)


def test_detections_are_compared_by_overlap_and_not_by_row(on):
    ant, bee = (0, 0.9, 0.3, 0.3, 0.2, 0.2), (1, 0.8, 0.7, 0.7, 0.2, 0.2)
    assert packcall.compare_outputs(yolo(ant, bee), yolo(bee, ant), WIDE, on=on)
    found = packcall.compare_outputs(yolo(ant, bee), yolo(ant), WIDE, disagreements="d.csv", on=on)
    assert (found.passed, found.found.agreement) == (False, pytest.approx(2 / 3))
    with open("d.csv", encoding="utf-8-sig") as file:
        (row,) = csv.DictReader(file)
    assert (row["differs"], row["a"]) == (
        "box only in A",
        "class 1 0.80 at 0.600 0.600 0.800 0.800",
    )
    assert packcall.compare_outputs(yolo(ant, bee), yolo(ant), WIDE, min_agreement="60%", on=on)


def test_a_yolo_picture_may_be_called_images(on):
    yolo_set(1)
    WIDE.save("set/valid/images/images (1).jpg")
    Path("set/valid/labels/images (1).txt").write_text("1 0.5 0.5 0.5 0.2")
    found = packcall.evaluate(yolo((1, 0.9, 0.5, 0.5, 0.5, 0.2)), "set/valid", on=on)
    assert [(each.count, each.score) for each in found.classes] == [(2, 1)]


@pytest.mark.parametrize(("names", "index"), [("[bee, yak]", 0), ("[ant, Biene, cow]", 1)])
def test_names_pair_the_classes_and_ids_serve_where_none_contradicts_them(on, names, index):
    yolo_set(index)
    Path("set/data.yaml").write_text(f"val: valid/images\nnames: {names}\n")
    model = yolo((1, 0.9, 0.5, 0.5, 0.5, 0.2))
    found = packcall.evaluate(model, "set", labels=["ant", "bee", "cow"], on=on)
    assert (found.metrics["map"], found.warnings) == (1, [])


def test_names_that_match_no_label_are_paired_by_number_only_if_asked(on):
    yolo_set(1)
    Path("set/data.yaml").write_text("val: valid/images\nnames: [Ameise, Biene, Kuh]\n")
    model, options = yolo((1, 0.9, 0.5, 0.5, 0.5, 0.2)), {"labels": ["ant", "bee", "cow"], "on": on}
    with pytest.raises(ValueError, match=r"such as 'Ameise'.*--label-offset 0"):
        packcall.evaluate(model, "set", **options)
    assert packcall.evaluate(model, "set", label_offset=0, **options).metrics["map"] == 1
