"""The heads of detectors other than those with YOLO's rows."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from packcall._data._images import Frame
from packcall._data._objects import Objects
from packcall._heads._boxes import Detector, are_pixels, best_first, from_centres, suppress
from packcall._heads._classes import are_probabilities, sigmoid
from packcall._heads._head import Detail, Evidence, Head
from packcall._heads._yolo import is_score_and_class, names_rt_detr, strides_of
from packcall.runtime._model import _metadata
from packcall.runtime._steps import Step

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from packcall._heads._head import Arrays

_MAX_BOXES = 300


class Ssd(Detector):
    """The four outputs of TFLite_Detection_PostProcess, as in SSD and EfficientDet."""

    name = "ssd"

    def __init__(self, evidence: Evidence, operator: _metadata.Detector) -> None:
        names = [each.name for each in evidence.infos]
        wanted = operator.classes, operator.boxes, operator.scores, operator.found
        super().__init__(evidence, list(map(names.index, wanted)), operator.class_count)
        self._operator = operator

    @classmethod
    def fit(cls, evidence: Evidence) -> Head | None:
        names = [each.name for each in evidence.infos]
        for each in evidence.metadata.detectors:
            if {*each[:4]} <= {*names} and evidence.allows(
                names.index(each.classes), each.class_count
            ):
                return cls(evidence, each)
        return None

    def read(self, arrays: Arrays, frame: Frame | None, detail: Detail) -> Objects:
        classes, boxes, scores, count = (self.real(arrays, each) for each in self.outputs)
        per_box, boxes = self._operator.rows_per_box, boxes.reshape(-1, 4)
        # No row is written beyond the count, nor for more classes of a box than there are.
        rows = np.arange(min(round(np.nan_to_num(count.item())) * per_box, len(boxes)))
        rows = rows[rows % per_box < self.class_count]
        classes, scores = np.rint(classes.ravel()[rows]), scores.ravel()[rows]
        if calibration := self.evidence.metadata.score_calibrations.get(self._operator.scores):
            scores = calibration.apply(scores, classes)
        order = best_first(scores, -np.inf)
        corners = boxes[rows[order]][:, [1, 0, 3, 2]].astype(float) * np.tile(self.size, 2)
        return self.objects(frame, corners, classes[order], scores[order])


def _boxes_and_scores(evidence: Evidence) -> Iterator[tuple[int, int, NDArray[Any], NDArray[Any]]]:
    """Yield two outputs, with their values, that have the boxes and the scores of the same rows."""
    tables = [i for i, each in enumerate(evidence.arrays) if each.ndim == 3 and len(each) == 1]
    for boxes, scores in itertools.permutations(tables if evidence.picture else (), 2):
        ours, theirs = (np.nan_to_num(evidence.real(each)[0]) for each in (boxes, scores))
        if ours.shape == (len(theirs), 4) and len(ours):
            yield boxes, scores, ours, theirs


class Detr(Detector):
    """Logits whose last class is "nothing", and each box's centre and size in fractions."""

    name = "detr"
    nothing = 1  # How many of the columns are no class.

    @classmethod
    def fit(cls, evidence: Evidence) -> Head | None:
        for boxes, scores, centres, logits in _boxes_and_scores(evidence):
            count = logits.shape[1] - cls.nothing
            is_mostly_nothing = (logits.argmax(axis=1) == logits.shape[1] - 1).mean() > 0.5
            is_likely = (
                evidence.head
                or evidence.naming(scores, count)
                or (is_mostly_nothing == bool(cls.nothing) and not evidence.label_files(scores))
            )
            has_logits = are_probabilities(centres) and not are_probabilities(logits)
            if has_logits and is_likely and evidence.allows(scores, count):
                return cls(evidence, [scores, boxes], count)
        return None

    def read(self, arrays: Arrays, frame: Frame | None, detail: Detail) -> Objects:
        logits, centres = (self.real(arrays, each)[0].astype(float) for each in self.outputs)
        scores = self._scores(logits)
        # Each of DETR's queries is one object. Those that use a sigmoid are judged class by class.
        if self.nothing or not detail.every_class:
            scores = np.where(scores == scores.max(axis=1, keepdims=True), scores, 0)
        kept = best_first(scores.ravel(), max(detail.least, 1e-12))[:_MAX_BOXES]
        rows, classes = np.divmod(kept, scores.shape[1])
        boxes = from_centres(centres[rows]) * np.tile(self.size, 2)
        return self.objects(frame, boxes, classes, scores.ravel()[kept])

    def _scores(self, logits: NDArray[Any]) -> NDArray[Any]:
        powers = np.exp(logits - logits.max(axis=1, keepdims=True))
        return powers[:, :-1] / powers.sum(axis=1, keepdims=True)  # type: ignore[no-any-return]


class SigmoidDetr(Detr):
    """The same with a sigmoid for each class, as in Deformable DETR and Hugging Face's RT-DETR."""

    name, nothing = "detr-sigmoid", 0

    def _scores(self, logits: NDArray[Any]) -> NDArray[Any]:
        return sigmoid(logits)


class RtDetr(Detector):
    """Ultralytics' RT-DETR: a centre and size in fractions, then a score and class, or scores."""

    name = "rtdetr"

    def __init__(self, evidence: Evidence, output: int, count: int, has_every_score: bool) -> None:
        super().__init__(evidence, [output], count)
        self._has_every_score = has_every_score

    @classmethod
    def fit(cls, evidence: Evidence) -> Head | None:
        is_told = evidence.head or names_rt_detr(evidence.stated)
        if not evidence.picture or evidence.stated.get("task", "detect") != "detect":
            return None
        for output, array in enumerate(evidence.arrays):
            if not (array.ndim == 3 and len(array) == 1 and array.shape[1] and array.shape[2] > 4):
                continue
            rows = np.nan_to_num(evidence.real(output)[0])
            if are_pixels(rows[:, :4]) or (strides_of(evidence, len(rows)) and not is_told):
                continue
            if rows.shape[1] == 6 and is_score_and_class(evidence, output, rows):
                if is_told or (rows[:, 2:4] < rows[:, :2]).any():  # They cannot be corners.
                    return cls(evidence, output, evidence.class_count(output), False)
            elif (is_told or len(rows) == _MAX_BOXES) and are_probabilities(rows[:, 4:]):
                count = rows.shape[1] - 4
                return (
                    cls(evidence, output, count, True) if evidence.allows(output, count) else None
                )
        return None

    def read(self, arrays: Arrays, frame: Frame | None, detail: Detail) -> Objects:
        rows = self.real(arrays, self.outputs[0])[0]
        if self._has_every_score:
            scores, classes = rows[:, 4:].max(axis=1), rows[:, 4:].argmax(axis=1)
        else:
            scores, classes = rows[:, 4], rows[:, 5]
        kept = best_first(scores, detail.least)
        boxes = from_centres(rows[kept, :4]) * np.tile(self.size, 2)
        return self.objects(frame, boxes, classes[kept], scores[kept])


class YoloNas(Detector):
    """Corners in pixels, and a score for each class, as two outputs."""

    name = "yolo-nas"

    @classmethod
    def fit(cls, evidence: Evidence) -> Head | None:
        for boxes, output, corners, scores in _boxes_and_scores(evidence):
            is_likely = evidence.head or are_pixels(corners)
            if is_likely and are_probabilities(scores) and evidence.allows(output, scores.shape[1]):
                return cls(evidence, [output, boxes], scores.shape[1])
        return None

    def step(self, frame: Frame | None, detail: Detail) -> Step:
        return self.candidates(detail, self.outputs[0], 0)

    def read(self, arrays: Arrays, frame: Frame | None, detail: Detail) -> Objects:
        cells, classes, scores, _ = arrays[-4:]
        boxes = self.in_pixels(self.real(arrays, self.outputs[1])[0][cells])
        kept = suppress(boxes, classes)
        return self.objects(frame, boxes[kept], classes[kept], scores[kept])


class YoloV7Nms(Detector):
    """YOLOv7 with suppression inside: rows of a place in the batch, corners, class and score."""

    name = "yolov7-nms"

    @classmethod
    def fit(cls, evidence: Evidence) -> Head | None:
        for output, (info, rows) in enumerate(zip(evidence.infos, evidence.arrays)):
            if evidence.picture and rows.shape[1:] == (7,) and rows.dtype.kind == "f":
                is_dynamic = evidence.head or info.shape[:1] != (1,)
                if is_dynamic and not rows[:, 0].any() and not (rows[:, 5] % 1).any():
                    return cls(evidence, [output], evidence.class_count(output))
        return None

    def read(self, arrays: Arrays, frame: Frame | None, detail: Detail) -> Objects:
        rows = arrays[self.outputs[0]]
        rows = rows[best_first(rows[:, 6], detail.least)]
        return self.objects(frame, rows[:, 1:5], rows[:, 5], rows[:, 6])
