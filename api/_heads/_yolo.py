"""YOLO's heads: a row for each cell of its grids, or for each box that it has already chosen.

A row begins with a box and its scores. It may end with an angle, with keypoints, or with the
weights of a mask's prototypes.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from packcall._data._images import Frame
from packcall._data._objects import Objects, Patch, lazy_masks
from packcall._heads._boxes import (
    Detector,
    are_pixels,
    best_first,
    from_centres,
    oriented_overlap,
    suppress,
    turned_corners,
)
from packcall._heads._head import KEYPOINTS, Detail, Evidence, Head
from packcall._heads._poses import COCO_KEYPOINTS
from packcall.runtime._steps import Step

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from packcall._heads._head import Arrays

_STRIDES = (8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (4, 8, 16, 32, 64), (16, 32)
_PROTOTYPES = 32
_MOST_OFFSET = 16  # Of YOLOX's offsets and logarithms. Pixels go beyond it.


class _Tail(NamedTuple):
    """The columns that end each row."""

    width: int = 0
    prototypes: int | None = None  # The output that has those of masks.
    keypoint_values: int = 0  # Each keypoint has an x and a y, and perhaps a score.


class Yolo(Detector):
    """What all of these heads share. `kind` is Ultralytics' name for the task."""

    kind: ClassVar[str] = "detect"

    def __init__(
        self, evidence: Evidence, output: int, is_transposed: bool, class_count: int, tail: _Tail
    ) -> None:
        outputs = [output] if tail.prototypes is None else [output, tail.prototypes]
        super().__init__(evidence, outputs, class_count)
        self._is_transposed, self._tail = is_transposed, tail

    @classmethod
    def fit(cls, evidence: Evidence) -> Head | None:
        stated = evidence.stated.get("task")
        if not evidence.picture or not (evidence.head or stated in (None, cls.kind)):
            return None
        for output, array in enumerate(evidence.arrays):
            for is_transposed in (False, True) if array.ndim == 3 and len(array) == 1 else ():
                rows = evidence.real(output)[0].T if is_transposed else evidence.real(output)[0]
                head = cls._fit_rows(evidence, output, is_transposed, np.nan_to_num(rows))
                if head:
                    return head
        return None

    @classmethod
    def _fit_rows(
        cls, evidence: Evidence, output: int, is_transposed: bool, rows: NDArray[Any]
    ) -> Head | None:
        raise NotImplementedError

    @classmethod
    def _fit_tail(cls, evidence: Evidence, rows: NDArray[Any], room: int) -> _Tail | None:
        """Find the columns that end a row. `room` is the most that there may be."""
        is_told = bool(evidence.head or evidence.stated.get("task"))
        grids = (
            i for i, x in enumerate(evidence.arrays) if x.ndim == 4 and _PROTOTYPES in x.shape[1::2]
        )
        prototypes = next(grids, None)
        if cls.kind == "segment":
            return None if prototypes is None else _Tail(_PROTOTYPES, prototypes)
        if cls.kind == "obb":
            return _Tail(1) if is_told or not _are_scores(rows[:, -1]) else None
        if cls.kind != "pose":
            return _Tail() if prototypes is None else None
        if len(shape := re.findall(r"\d+", evidence.stated.get("kpt_shape", ""))) == 2:
            return _Tail(int(shape[0]) * int(shape[1]), keypoint_values=int(shape[1]))
        values = next((each for each in (3, 2) if room > 0 and room % each == 0), 0)
        is_likely = is_told or evidence.task == KEYPOINTS or room == 3 * COCO_KEYPOINTS
        return _Tail(room, keypoint_values=values) if values and is_likely else None

    def _found(
        self,
        arrays: Arrays,
        frame: Frame | None,
        boxes: NDArray[Any],
        classes: NDArray[Any],
        scores: NDArray[Any],
        tails: NDArray[Any],
    ) -> Objects:
        """Make a prediction of boxes in the input's pixels: corners or, if oriented, centres."""
        if self.kind == "obb":
            corners = turned_corners(boxes, tails[:, 0])
            around = np.hstack([corners.min(axis=1), corners.max(axis=1)])
            found = self.objects(frame, around, classes, scores)
            return found._replace(corners=self.to_original(corners, frame))
        found = self.objects(frame, boxes, classes, scores)
        if values := self._tail.keypoint_values:
            points = np.ones((len(boxes), self._tail.width // values, 3))
            points[..., :values] = tails.reshape(*points.shape[:2], values)
            points[..., :2] = self.to_original(self.in_pixels(points[..., :2]), frame)
            return found._replace(keypoints=points)
        if self._tail.prototypes is not None:
            grid = self.real(arrays, self._tail.prototypes)[0]
            is_first = grid.shape[0] == _PROTOTYPES and (
                grid.shape[2] != _PROTOTYPES or self._is_nchw
            )
            prototypes = np.moveaxis(grid, 0, 2) if is_first else grid
            make = functools.partial(_mask, prototypes, frame or Frame.whole(self.size))
            return found._replace(masks=lazy_masks(make, list(zip(found.boxes, tails))))
        return found

    @property
    def _is_nchw(self) -> bool:
        return bool(self.evidence.picture and self.evidence.picture.channels_first)


def _mask(
    prototypes: NDArray[Any], frame: Frame, found: tuple[NDArray[Any], NDArray[Any]]
) -> Patch:
    """Weigh the prototypes, enlarge their sum to the original picture, and cut it to the box."""
    from PIL import Image

    box, weights = found
    edges = np.rint(np.nan_to_num(box).reshape(2, 2).clip(0, frame.size)).astype(int)
    (left, top), size = edges[0].tolist(), tuple((edges[1] - edges[0]).tolist())
    if min(size) <= 0:
        return Patch(0, 0, np.zeros((0, 0), bool))
    start, end = np.reshape(frame.window, (2, 2))
    cells = (edges - start) / (end - start) * prototypes.shape[1::-1]
    logits = Image.fromarray((prototypes @ weights).astype(np.float32))
    part = logits.transform(
        size, Image.Transform.EXTENT, cells.ravel().tolist(), Image.Resampling.BILINEAR
    )
    return Patch(left, top, np.asarray(part) > 0)


def _are_scores(values: NDArray[Any]) -> bool:
    """A quantised score may be a step beyond 0 or 1."""
    return bool(values.size and values.min() > -0.02 and values.max() < 1.02)


def strides_of(evidence: Evidence, cells: float) -> tuple[int, ...] | None:
    """Return the strides of the grids that have so many cells in all, at the input's size."""
    assert evidence.picture
    height, width = evidence.picture[:2]
    sizes = ((x, sum(math.ceil(width / i) * math.ceil(height / i) for i in x)) for x in _STRIDES)
    return next((strides for strides, size in sizes if size == cells), None)


class Dense(Yolo):
    """A row for each anchor of each cell: a centre, a size, any objectness, and the scores."""

    anchors: ClassVar[int] = 1
    has_objectness: ClassVar[bool] = False

    @classmethod
    def _fit_rows(
        cls, evidence: Evidence, output: int, is_transposed: bool, rows: NDArray[Any]
    ) -> Head | None:
        first, is_asked = 4 + cls.has_objectness, bool(evidence.head)
        is_grid = strides_of(evidence, len(rows) / cls.anchors) or (
            is_asked and len(rows) > rows.shape[1]
        )
        if not is_grid or (evidence.stated.get("end2end", "").lower() == "true" and not is_asked):
            return None
        room = rows.shape[1] - first - (evidence.class_count(output) or 1)
        if not (rows.shape[1] > first and (tail := cls._fit_tail(evidence, rows, room))):
            return None
        count = rows.shape[1] - first - tail.width
        is_told = is_asked or evidence.stated.get("names")
        if not evidence.allows(output, count) or not (
            is_told or _are_scores(rows[:, 4 : first + count])
        ):
            return None
        if is_asked or cls._is_likely(evidence, is_transposed, rows):
            return cls(evidence, output, is_transposed, count, tail)
        return None

    @classmethod
    def _is_likely(cls, evidence: Evidence, is_transposed: bool, rows: NDArray[Any]) -> bool:
        """Return whether the values suit this head, among those of the same shape."""
        return True

    def step(self, frame: Frame | None, detail: Detail) -> Step:
        first = 4 + self.has_objectness
        return self.candidates(
            detail, self.outputs[0], first, self._is_transposed, self.has_objectness
        )

    def read(self, arrays: Arrays, frame: Frame | None, detail: Detail) -> Objects:
        cells, classes, scores, others = arrays[-4:]
        boxes, tails = self._centres(others[:, :4], cells), others[:, 4 + self.has_objectness :]
        if self.kind == "obb":
            kept = suppress(turned_corners(boxes, tails[:, 0]), classes, oriented_overlap)
        else:
            kept = suppress(boxes := from_centres(boxes), classes)
        return self._found(arrays, frame, boxes[kept], classes[kept], scores[kept], tails[kept])

    def _centres(self, boxes: NDArray[Any], cells: NDArray[Any]) -> NDArray[Any]:
        return self.in_pixels(boxes)


class YoloV8(Dense):
    """Ultralytics' YOLOv8 and later."""

    name = "yolov8"

    @classmethod
    def _is_likely(cls, evidence: Evidence, is_transposed: bool, rows: NDArray[Any]) -> bool:
        """No class scores 1 in every cell, but the objectness of YOLOv6 does."""
        return not (rows[:, 4] == 1).all()


class YoloV8Oriented(YoloV8):
    name, kind, shapes = "yolov8-obb", "obb", frozenset({"corners"})


class YoloV8Pose(YoloV8):
    name, kind, shapes, task = "yolov8-pose", "pose", frozenset({"keypoints"}), KEYPOINTS


class YoloV8Masks(YoloV8):
    name, kind, shapes = "yolov8-seg", "segment", frozenset({"masks"})


class YoloV5(Dense):
    """YOLOv5 and YOLOv7."""

    name, anchors, has_objectness = "yolov5", 3, True


class YoloV5Masks(YoloV5):
    name, kind, shapes = "yolov5-seg", "segment", frozenset({"masks"})


class YoloV6(Dense):
    """YOLOv6, and YOLOX if it decodes its own boxes."""

    name, has_objectness = "yolov6", True

    @classmethod
    def _is_likely(cls, evidence: Evidence, is_transposed: bool, rows: NDArray[Any]) -> bool:
        is_decoded = rows[:, :4].max() > _MOST_OFFSET or not are_pixels(np.abs(rows[:, :4]))
        return bool(is_decoded and not is_transposed and "task" not in evidence.stated)


class YoloX(YoloV6):
    """YOLOX's usual export, whose box is an offset from its cell and the logarithm of a size."""

    name = "yolox"

    @classmethod
    def _fit_rows(
        cls, evidence: Evidence, output: int, is_transposed: bool, rows: NDArray[Any]
    ) -> Head | None:
        strides = strides_of(evidence, len(rows))
        head = super()._fit_rows(evidence, output, is_transposed, rows) if strides else None
        if isinstance(head, YoloX) and strides:
            head._cells = np.concatenate([_cells(head.size, each) for each in strides])
        return head

    @classmethod
    def _is_likely(cls, evidence: Evidence, is_transposed: bool, rows: NDArray[Any]) -> bool:
        is_raw = np.abs(rows[:, :4]).max() < _MOST_OFFSET
        return bool(is_raw and not is_transposed and "task" not in evidence.stated)

    def _centres(self, boxes: NDArray[Any], cells: NDArray[Any]) -> NDArray[Any]:
        places, sizes = self._cells[cells], np.exp(boxes[:, 2:].clip(max=20))
        return np.hstack([boxes[:, :2] + places[:, :2], sizes]) * places[:, 2:]  # type: ignore[no-any-return]

    _cells: NDArray[Any]


def _cells(size: tuple[int, int], stride: int) -> NDArray[Any]:
    """Return the column, the row and the stride of each cell of a grid."""
    columns, rows = np.meshgrid(*(np.arange(math.ceil(each / stride)) for each in size))
    return np.stack([columns.ravel(), rows.ravel(), np.full(rows.size, stride)], axis=1)


class EndToEnd(Yolo):
    """A row for each box that the model chose: its corners, its score and its class."""

    name = "end2end"

    @classmethod
    def _fit_rows(
        cls, evidence: Evidence, output: int, is_transposed: bool, rows: NDArray[Any]
    ) -> Head | None:
        tail = cls._fit_tail(evidence, rows, rows.shape[1] - 6) if rows.shape[1] >= 6 else None
        if is_transposed or not tail or rows.shape[1] != 6 + tail.width:
            return None
        found = rows[rows[:, 4] > 0]
        has_corners = cls.kind == "obb" or (found[:, 2:4] >= found[:, :2]).all()
        is_stated = evidence.stated.get("end2end", "").lower() == "true"
        is_likely = (
            is_score_and_class(evidence, output, rows)
            and (has_corners or are_pixels(rows[:, :4]))
            and (is_stated or not strides_of(evidence, len(rows)) or rows[:, 5].max() > 1)
            and not names_rt_detr(evidence.stated)
        )
        count = evidence.class_count(output)
        return cls(evidence, output, False, count, tail) if evidence.head or is_likely else None

    def read(self, arrays: Arrays, frame: Frame | None, detail: Detail) -> Objects:
        rows = self.real(arrays, self.outputs[0])[0]
        rows = rows[best_first(rows[:, 4], detail.least)]
        return self._found(
            arrays, frame, self.in_pixels(rows[:, :4]), rows[:, 5], rows[:, 4], rows[:, 6:]
        )


class EndToEndOriented(EndToEnd):
    name, kind, shapes = "end2end-obb", "obb", frozenset({"corners"})


class EndToEndPose(EndToEnd):
    name, kind, shapes, task = "end2end-pose", "pose", frozenset({"keypoints"}), KEYPOINTS


class EndToEndMasks(EndToEnd):
    name, kind, shapes = "end2end-seg", "segment", frozenset({"masks"})


def is_score_and_class(evidence: Evidence, output: int, rows: NDArray[Any]) -> bool:
    """Return whether the columns after a box are a score, and a whole number."""
    error = np.abs(rows[:, 5] - np.rint(rows[:, 5])).max(initial=0)
    return _are_scores(rows[:, 4]) and bool(error <= evidence.infos[output].scale / 2 + 1e-6)


def names_rt_detr(stated: Mapping[str, str]) -> bool:
    said = stated.get("head", "") + stated.get("description", "")
    return "rtdetr" in said.lower().replace("-", "")


HEADS = (
    *(YoloV8, YoloV8Oriented, YoloV8Pose, YoloV8Masks, YoloV5, YoloV5Masks, YoloV6, YoloX),
    *(EndToEnd, EndToEndOriented, EndToEndPose, EndToEndMasks),
)
