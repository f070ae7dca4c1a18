"""Each layout of outputs, holding one object of class 1 in a picture of 32 by 32."""

import math

import numpy as np
import pytest
from PIL import Image

import packcall
from modelgen import tiny

pytestmark = [pytest.mark.one_binding, pytest.mark.usefixtures("here")]

CELLS = 4 * 4 + 2 * 2 + 1
CENTRE, CORNERS, FRACTIONS = [16, 12, 16, 8], [8, 8, 24, 16], [0.5, 0.375, 0.5, 0.25]
SCORES = [0, 0.9, 0]
PICTURE = Image.new("RGB", (32, 32))
LABELS = ["ant", "bee", "cow"]


def rows(first, count, rest=0.0):
    table = np.zeros((1, count, len(first))) + rest
    table[0, 0] = first
    return table


def columns(first, count=CELLS):
    return rows(first, count).transpose(0, 2, 1)


LAYOUTS = {
    "yolov8": [columns([*CENTRE, *SCORES])],
    "yolov8, with a grid of stride 4": [columns([*CENTRE, *SCORES], CELLS + 64)],
    "yolov8-obb": [columns([16, 12, 8, 16, *SCORES, math.pi / 2])],
    "yolov8-pose": [columns([*CENTRE, *SCORES, *[10, 12, 1] * 17])],
    "yolov8-seg": [columns([*CENTRE, *SCORES, *[1] * 32]), np.ones((1, 8, 8, 32))],
    "yolov5": [rows([*CENTRE, 0.9, 0, 1, 0], 3 * CELLS)],
    "yolov6": [rows([*CENTRE, 1, *SCORES], CELLS, [20, 20, 4, 4, 1, 0, 0, 0])],
    "yolox": [rows([2, 1.5, math.log(2), 0, 0.9, 0, 1, 0], CELLS, [0.5, 0.5, 3, 3, 0, 0, 0, 0])],
    "end2end": [rows([*CORNERS, 0.9, 1], 100)],
    "end2end-obb": [rows([16, 12, 8, 16, 0.9, 1, math.pi / 2], 100)],
    "rtdetr": [rows([*FRACTIONS, *SCORES], 300)],
    "rtdetr, with a score and a class": [rows([*FRACTIONS, 0.9, 1], 300)],
    "detr": [rows([-9, 5, -9, 0], 100, [-9, -9, -9, 9]), rows(FRACTIONS, 100, 0.1)],
    "detr-sigmoid": [rows([-9, 5, -9], 100, -9), rows(FRACTIONS, 100, 0.1)],
    "yolo-nas": [rows(CORNERS, CELLS), rows(SCORES, CELLS)],
}


def run(layout, on, **options):
    return packcall.run(tiny.fixed_outputs(*LAYOUTS[layout]), PICTURE, on=on, **options)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_head_is_known_by_its_shape_and_its_classes(on, layout):
    found = run(layout, on, labels=LABELS, draw="out.png")
    (one,) = found.detections.objects
    assert (found.recipe.head, one.label) == (layout.partition(",")[0], "bee")
    box = one.box_px
    assert [box.left, box.top, box.right, box.bottom] == CORNERS
    assert Image.open("out.png").getbbox()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_compare_sees_two_classes_swapped(on, layout):
    outputs = LAYOUTS[layout]
    swapped = [each.copy() for each in outputs]
    if layout.startswith(("end2end", "rtdetr,")):
        swapped[0][0, 0, 5] = 2
    else:
        table = swapped[layout == "yolo-nas"][0]
        table = table.T if layout.startswith("yolov8") else table
        at = 1 if len(table[0]) < 5 else 6 if layout in ("yolov5", "yolov6", "yolox") else 5
        table[0, [at, at + 1]] = table[0, [at + 1, at]]
    a, b = tiny.fixed_outputs(*outputs), tiny.fixed_outputs(*swapped)
    assert packcall.compare_outputs(a, a, PICTURE, labels=LABELS, on=on)
    assert packcall.compare_outputs(a, b, PICTURE, labels=LABELS, on=on).found.agreement == 0


def test_masks_corners_and_keypoints_come_with_their_boxes(on):
    assert run("yolov8-seg", on).masks.sum() == 16 * 8
    corners = np.multiply(run("yolov8-obb", on).detections.objects[0].corners, 32)
    assert sorted(np.rint(corners).tolist()) == [
        [8, 8],
        [8, 16],
        [24, 8],
        [24, 16],
    ]
    nose = run("yolov8-pose", on, labels=LABELS).poses.people[0].keypoints[0]
    assert (nose.label, nose.x_px, nose.y_px) == ("nose", 10, 12)


def test_a_head_whose_columns_do_not_fit_the_classes_is_never_used(on):
    with pytest.raises(ValueError, match=r"2 .*3 classes"):
        run("yolov8", on, labels=LABELS[:2])
    with pytest.raises(ValueError, match="no form that is known for mask"):
        run("yolov8", on, head="mask")


@pytest.mark.parametrize(
    "values", [np.sin(np.arange(16_000) / 20) / 2, np.linspace(3, 250, 63)], ids=["wave", "points"]
)
def test_other_numbers_are_not_shown_as_classes(on, values):
    assert not packcall.run(tiny.fixed_outputs(values[None]), PICTURE, on=on).outputs[0].top


def test_logits_are_enlarged_before_the_argmax(on):
    logits = np.zeros((1, 8, 8, 2))
    logits[0, :, :4, 0], logits[0, :, 4:, 1] = 7, 1  # They are equal 1.5 pixels past the cell.
    found = packcall.run(tiny.fixed_outputs(logits), PICTURE, head="mask", on=on).classes_by_pixel
    assert found[0].argmax() in (17, 18)


@pytest.mark.parametrize(("column", "value"), [(2, 6), (9, 0)], ids=["box", "visibility"])
def test_compare_sees_a_pose_models_boxes_and_hidden_keypoints(on, column, value):
    (ours,) = LAYOUTS["yolov8-pose"]
    theirs = ours.copy()
    theirs[0, column if value else slice(column, None, 3), 0] = value
    a, b = map(tiny.fixed_outputs, (ours, theirs))
    assert not packcall.compare_outputs(a, b, PICTURE, labels=LABELS, on=on)
