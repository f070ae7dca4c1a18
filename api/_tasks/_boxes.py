"""Detection: the outputs of an operator that has decoded its boxes, or a raw YOLO head."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from packcall._data._preparation import Frame
from packcall._tasks import _task
from packcall._tasks._coco import Coco, overlaps
from packcall._tasks._task import Agreement, Disagreement, Evidence, Task
from packcall.results._run import Box, Detection, Detections, Run
from packcall.runtime._model._metadata import Detector

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from PIL.Image import Image

    from packcall._tasks._task import Arrays

MIN_SCORE = 0.4

_NMS_OVERLAP = 0.7  # These four are what Ultralytics validates with.
_LEAST_SCORE = 0.001
_MAX_CANDIDATES = 30_000
_MAX_BOXES = 300
_MASK_COEFFICIENTS = 32
_SAME_BOX = 0.5
_SCORE_SLACK = 0.1  # A box that only just misses MIN_SCORE on one side is no disagreement.


class Found(NamedTuple):
    """The best first. A box is left, top, right and bottom, in fractions of the original."""

    boxes: NDArray[Any]
    classes: NDArray[Any]
    scores: NDArray[Any]


class Boxes(Task):
    name = "detection"
    scorer = Coco
    measure = f"of the boxes have one of their class that overlaps by {_SAME_BOX:g}"

    @classmethod
    def recognise(cls, evidence: Evidence) -> Task | None:
        names = [each.name for each in evidence.infos]
        for detector in evidence.metadata.detectors:
            if set(names).issuperset(detector[:4]):
                return _Decoded(evidence, detector)
        head = YoloHead.find(evidence)
        return _Yolo(evidence, head) if head else None

    def decode(self, arrays: Arrays, frame: Frame | None) -> Found:
        boxes, classes, scores = self._in_input(self.real(arrays))
        if frame and frame[2:] != (0, 0, frame.width, frame.height):
            boxes = frame.to_original(boxes.reshape(-1, 2)).reshape(-1, 4)
        order = np.argsort(-scores, kind="stable")
        return Found(boxes[order], np.rint(classes[order]).astype(int), scores[order])

    def describe(
        self, run: Run, arrays: Arrays, frame: Frame | None, top: int | None, floor: float | None
    ) -> None:
        found, floor = self.decode(arrays, frame), MIN_SCORE if floor is None else floor
        objects = []
        for edges, index, score in zip(
            *(each[found.scores >= floor][:top].tolist() for each in found)
        ):
            box = Box(*edges)
            box_px = box.in_pixels(frame.width, frame.height) if frame else None
            objects.append(Detection(index, self.names.get(index), score, box, box_px))
        best = float(found.scores[0]) if len(found.scores) else None
        sources, labels = self._sources(), self.naming.source if self.naming else None
        run.detections = Detections(sources, floor, best, objects, labels)

    def draw(self, image: Image, prediction: Any, floor: float | None = None) -> Image:
        from PIL import ImageDraw

        shown = prediction.scores >= (MIN_SCORE if floor is None else floor)
        for edges, index, score in zip(*(each[shown][::-1].tolist() for each in prediction)):
            box = Box(*edges).in_pixels(*image.size)
            corners = [*sorted([box.left, box.right]), *sorted([box.top, box.bottom])]
            left, right, top, bottom = corners
            outline, width = _task.colour(index), _task.pen_width(image)
            ImageDraw.Draw(image).rectangle((left, top, right, bottom), None, outline, width)
            _task.write_on(image, left, top, f"{self.called(index)} {score:.2f}", index)
        return image

    def compare(self, a: Any, b: Any) -> Agreement:
        a, b = (
            Found(*(x[each.scores >= MIN_SCORE - _SCORE_SLACK] for x in each)) for each in (a, b)
        )
        ious = overlaps(a.boxes, b.boxes) * (a.classes[:, None] == b.classes)
        pairs = {}
        for i in range(len(a.boxes)) if len(b.boxes) else ():
            j = int(ious[i].argmax())
            if ious[i, j] >= _SAME_BOX:
                pairs[i], ious[:, j] = j, 0
        same = sum(max(a.scores[i], b.scores[j]) >= MIN_SCORE for i, j in pairs.items())
        found = [Disagreement("box only in A", x, "") for x in self._others(a, list(pairs))]
        found += [Disagreement("box only in B", "", x) for x in self._others(b, [*pairs.values()])]
        return Agreement(float(2 * same), float(2 * same + len(found)), found)

    def _others(self, found: Found, matched: Sequence[int]) -> list[str]:
        return [
            f"{self.called(index)} {score:.2f} at {' '.join(f'{edge:.3f}' for edge in box)}"
            for i, (box, index, score) in enumerate(zip(*(each.tolist() for each in found)))
            if i not in matched and score >= MIN_SCORE
        ]

    def _sources(self) -> list[str]:
        return [self.evidence.infos[each].name for each in self.outputs]

    def _in_input(self, real: Arrays) -> Found:
        raise NotImplementedError


class _Decoded(Boxes):
    def __init__(self, evidence: Evidence, detector: Detector) -> None:
        names = [each.name for each in evidence.infos]
        wanted = detector.classes, detector.boxes, detector.scores, detector.found
        super().__init__(evidence, list(map(names.index, wanted)), detector.class_count)
        self._detector = detector

    def _sources(self) -> list[str]:
        return list(self._detector[:4])

    def _in_input(self, real: Arrays) -> Found:
        classes, boxes, scores, count = real
        per_box, boxes = self._detector.rows_per_box, boxes.reshape(-1, 4)
        # No row is written beyond the count, nor for more classes of a box than there are.
        rows = np.arange(min(round(count.item()) * per_box, len(boxes)))
        rows = rows[rows % per_box < self.class_count]
        return Found(boxes[rows][:, [1, 0, 3, 2]], classes.ravel()[rows], scores.ravel()[rows])


class YoloHead(NamedTuple):
    """An output with a row for each cell of YOLO's grids, beginning with a box."""

    output: int
    kind: str  # "v8" and later, "v5" with its objectness, or "sorted" if NMS is in the model.
    transposed: bool
    columns: int  # Without any coefficients of masks.
    image: tuple[int, int]

    @classmethod
    def find(cls, evidence: Evidence) -> YoloHead | None:
        if not (image := evidence.image):
            return None
        cells = [-(-image[0] // stride) * -(-image[1] // stride) for stride in (8, 16, 32, 64)]
        counts = {
            sum(cells[:levels]) * k: "v5" if k > 1 else "v8" for levels in (3, 4) for k in (1, 3)
        }
        masks = any(x.ndim == 4 and _MASK_COEFFICIENTS in x.shape[1::2] for x in evidence.arrays)
        for position, array in enumerate(evidence.arrays):
            if array.ndim != 3 or array.shape[0] != 1:
                continue
            for transposed, (rows, columns) in enumerate([array.shape[1:], array.shape[:0:-1]]):
                columns -= _MASK_COEFFICIENTS * masks
                kind = "sorted" if (rows, columns) == (_MAX_BOXES, 6) else counts.get(rows)
                if kind and columns >= 5 + (kind == "v5"):
                    return cls(position, kind, bool(transposed), columns, image)
        return None

    def rows(self, array: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return each row, and its corners in fractions. Some exports give pixels instead."""
        rows = (array[0].T if self.transposed else array[0])[:, : self.columns].astype(np.float32)
        boxes = rows[:, :4] / np.tile(self.unit(rows), 2)
        if self.kind != "sorted":
            boxes = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
        return rows, boxes

    def unit(self, rows: NDArray[Any]) -> NDArray[Any]:
        return np.array(self.image if np.nan_to_num(rows[:, :4]).max() > 4 else (1, 1))


class _Yolo(Boxes):
    def __init__(self, evidence: Evidence, head: YoloHead) -> None:
        count = head.columns - 4 - (head.kind == "v5")
        if head.kind == "sorted":
            count = next(map(len, evidence.label_files(head.output)), 80)
        super().__init__(evidence, [head.output], count)
        self._head = head

    def _in_input(self, real: Arrays) -> Found:
        rows, boxes = self._head.rows(real[0])
        if self._head.kind == "sorted":
            return Found(boxes, rows[:, 5], rows[:, 4])
        scores = rows[:, 5:] * rows[:, 4:5] if self._head.kind == "v5" else rows[:, 4:]
        classes, best = scores.argmax(axis=1), scores.max(axis=1)
        kept = suppress(boxes, classes, best)
        return Found(boxes[kept], classes[kept], best[kept])


def suppress(boxes: NDArray[Any], classes: NDArray[Any], scores: NDArray[Any]) -> list[int]:
    """Non-maximum suppression within each class. Return the rows that remain, the best first."""
    (waiting,) = (scores >= _LEAST_SCORE).nonzero()
    waiting = waiting[np.argsort(-scores[waiting], kind="stable")][:_MAX_CANDIDATES]
    kept: list[int] = []
    while len(waiting) and len(kept) < _MAX_BOXES:
        best, waiting = waiting[0], waiting[1:]
        kept.append(int(best))
        close = overlaps(boxes[best : best + 1], boxes[waiting])[0] > _NMS_OVERLAP
        waiting = waiting[~close | (classes[waiting] != classes[best])]
    return kept
