"""COCO's mean average precision.

pycocotools matches each picture's boxes. Only its verdicts are kept, 14 bytes a box, and they are
summed here as it would sum them, but with a weight for each picture: that is what gives intervals.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import TYPE_CHECKING, Any

import numpy as np

from packcall._arguments import extra
from packcall._data._labels import COCO_IDS
from packcall._data._preparation import Frame
from packcall._tasks import _task
from packcall._tasks._classes import offset_warnings
from packcall._tasks._task import Scorer, Scores, Task
from packcall.results._evaluation import ClassScore, Confusion

if TYPE_CHECKING:
    from numpy.typing import NDArray


_MAX_BOXES = 100
_ANY_AREA = [0, 1e10]
_SURE = 0.4
_VERDICT = np.dtype([("score", "f4"), ("picture", "i4"), ("hits", "u2"), ("ignored", "u2")])


class Coco(Scorer):
    """A truth has a row for each object: its class, its corners in pixels, and whether a crowd."""

    metrics = "map", "map50", "map75"

    @staticmethod
    def check_installed() -> Any:
        return extra("pycocotools.cocoeval", "Scoring boxes", "eval")

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._matcher = self.check_installed().COCOeval(iouType="bbox")
        self._bits = 1 << np.arange(len(self._matcher.params.iouThrs), dtype=np.uint16)
        self._verdicts: dict[int, bytearray] = defaultdict(bytearray)  # By class.
        self._objects: dict[int, list[int]] = defaultdict(list)  # The picture of each.
        self._pairs: Counter[tuple[int, int]] = Counter()  # A truth, and a sure box upon it.
        self._pictures = 0

    def add(self, prediction: Any, truth: Any, frame: Frame | None) -> tuple[float, str]:
        if frame is None:
            raise ValueError("boxes can be scored only on an image")
        boxes = np.clip(prediction.boxes, 0, 1) * np.tile([frame.width, frame.height], 2)
        classes, scores = prediction.classes, prediction.scores
        missed = false = 0
        for index in {*classes.tolist(), *truth[:, 0].astype(int).tolist()}:
            ours = classes == index
            found = self._match(index, boxes[ours], scores[ours], truth[truth[:, 0] == index])
            sure, hit = np.array(found["dtScores"]) >= _SURE, found["dtMatches"][0] > 0
            objects = int((found["gtIgnore"] == 0).sum())
            missed += objects - (sure & hit & ~found["dtIgnore"][0].astype(bool)).sum()
            false += (sure & ~hit).sum()
            verdicts = np.zeros(len(sure), _VERDICT)
            verdicts["score"], verdicts["picture"] = found["dtScores"], self._pictures
            verdicts["hits"] = self._bits @ (found["dtMatches"] > 0)
            verdicts["ignored"] = self._bits @ found["dtIgnore"].astype(bool)
            self._verdicts[index] += verdicts.tobytes()
            self._objects[index] += [self._pictures] * objects
        self._pictures += 1
        for said, ious in zip(
            classes[scores >= _SURE], overlaps(boxes[scores >= _SURE], truth[:, 1:5])
        ):
            if ious.max(initial=0) >= 0.5:
                self._pairs[int(truth[ious.argmax(), 0]), int(said)] += 1
        return float(
            missed + false
        ), f"{missed} missed and {false} false, scoring {_SURE:g} or more"

    def _match(
        self, index: int, boxes: NDArray[Any], scores: NDArray[Any], truth: NDArray[Any]
    ) -> dict[str, Any]:
        def annotation(number: int, box: NDArray[Any], **fields: Any) -> dict[str, Any]:
            left, top, right, bottom = box.tolist()
            bbox = [left, top, right - left, bottom - top]
            return {"id": number + 1, "bbox": bbox, "area": abs(bbox[2] * bbox[3]), **fields}

        matcher, key = self._matcher, (0, index)
        matcher._dts = {
            key: [annotation(i, x, score=float(scores[i])) for i, x in enumerate(boxes)]
        }
        matcher._gts = {
            key: [
                annotation(i, x[1:5], iscrowd=int(x[5]), ignore=x[5]) for i, x in enumerate(truth)
            ]
        }
        matcher.ious = {key: matcher.computeIoU(*key)}
        found: dict[str, Any] = matcher.evaluateImg(*key, _ANY_AREA, _MAX_BOXES)
        return found

    def scores(self) -> Scores:
        ranked = {}
        for index in sorted(each for each, objects in self._objects.items() if objects):
            verdicts = np.frombuffer(self._verdicts[index], _VERDICT)
            ranked[index] = verdicts[np.argsort(-verdicts["score"], kind="stable")]
        if not ranked:
            raise ValueError("the data set has no object to find")

        def by_class(weights: NDArray[np.intp]) -> dict[int, NDArray[Any]]:
            objects = {index: weights[self._objects[index]].sum() for index in ranked}
            return {i: self._precisions(ranked[i], weights, n) for i, n in objects.items() if n}

        def overall(weights: NDArray[np.intp]) -> dict[str, float]:
            if not (found := list(by_class(weights).values())):
                return {}
            means = np.mean(found, axis=0)
            return {"map": means.mean(), "map50": means[0], "map75": means[5]}

        metrics, intervals = _task.bootstrap(self._pictures, overall, times=100)
        called = self.task.called
        classes = [
            ClassScore(index, called(index), len(self._objects[index]), float(each.mean()))
            for index, each in by_class(np.ones(self._pictures, np.intp)).items()
        ]
        confusions = [
            Confusion(called(truth), called(said), times)
            for (truth, said), times in self._pairs.most_common()
            if truth != said
        ]
        warnings = _id_warnings(self._pairs) or offset_warnings(self._pairs)
        if not warnings and metrics["map50"] < 0.05:
            warnings.append(_task.near_chance("mAP50", metrics["map50"]))
        return Scores(metrics, intervals, classes, confusions, warnings)

    def _precisions(
        self, ranked: NDArray[Any], weights: NDArray[np.intp], objects: int
    ) -> NDArray[np.float64]:
        """A class's average precision at each threshold of overlap."""
        steps, found = self._matcher.params.recThrs, []
        counts = weights[ranked["picture"]]
        for bit in self._bits:
            counted = counts * (ranked["ignored"] & bit == 0)
            (hits,) = (counted * (ranked["hits"] & bit)).nonzero()  # Precision peaks only at a hit.
            true = counted[hits].cumsum()
            best = np.maximum.accumulate((true / counted.cumsum()[hits])[::-1])[::-1]
            found.append(np.append(best, 0)[np.searchsorted(true / objects, steps)].mean())
        return np.array(found)


def overlaps(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
    """The intersection over union of each box of `a` with each of `b`."""
    sides = np.minimum(a[:, None, 2:], b[:, 2:]) - np.maximum(a[:, None, :2], b[:, :2])
    shared = sides.clip(0).prod(axis=2)
    ours, theirs = ((each[:, 2:] - each[:, :2]).clip(0).prod(axis=1) for each in (a, b))
    ious: NDArray[Any] = shared / np.maximum(ours[:, None] + theirs - shared, 1e-12)
    return ious


def _id_warnings(pairs: Counter[tuple[int, int]]) -> list[str]:
    """The two ways of counting agree on the first 11 classes, so only later ones tell."""
    later = {pair: times for pair, times in pairs.items() if max(pair) > 12}
    spaced = {(i, id_ - first) for i, id_ in enumerate(COCO_IDS) for first in (0, 1)}
    for side, wrong in ("the model", spaced), ("the data", {pair[::-1] for pair in spaced}):
        fitting = sum(
            times for pair, times in later.items() if pair in wrong and pair[0] != pair[1]
        )
        if 2 * fitting > sum(later.values()):
            return [
                f"Boxes are found but given the wrong class: {side} seems to use COCO's 91 ids, "
                "and the other its 80 classes. Give the model's names with --labels, so that "
                "classes are matched by name."
            ]
    return []
