"""COCO's mean average precision, of boxes, masks, keypoints and oriented boxes.

The matching and the sums are those of pycocotools, which the tests hold them against. They are
done here because an interval needs the sums again with a weight for each picture, and pycocotools
keeps no more than the totals. Only a verdict on each detection is kept, in 16 bytes.
"""

from __future__ import annotations

import bisect
from typing import TYPE_CHECKING, Any

import numpy as np

from packcall._data._objects import Objects
from packcall._heads._boxes import box_overlap, oriented_overlap
from packcall._tasks._task import resamplings
from packcall.results._findings import Threshold

if TYPE_CHECKING:
    from numpy.typing import NDArray

_OVERLAPS = np.linspace(0.5, 0.95, 10).tolist()
_RECALLS = np.linspace(0, 1, 101)
_BITS = 1 << np.arange(len(_OVERLAPS), dtype=np.uint16)
_VERDICT = np.dtype(
    [("score", "f4"), ("picture", "i4"), ("class", "i4"), ("hits", "u2"), ("ignored", "u2")]
)
_ROUNDS = 100
_MOST_VALUES = 1 << 21  # In one array of the bootstrap's.
#: How far people's marks of each of COCO's 17 keypoints scatter, as a share of the person's size.
_SIGMAS = np.array([26, 25, 25, 35, 35, 79, 79, 72, 72, 62, 62, 107, 107, 87, 87, 89, 89]) / 1000


def box_overlaps(found: Objects, truth: Objects) -> NDArray[Any]:
    """Return the overlap of each detection with each object. So do the others of this kind."""
    if found.corners is not None and truth.corners is not None:
        return oriented_overlap(found.corners[:, None], truth.corners[None])
    boxes = found.boxes.clip(0, np.tile(found.size, 2))
    return box_overlap(
        boxes[:, None], truth.boxes, False if truth.is_crowd is None else truth.is_crowd
    )


def mask_overlaps(found: Objects, truth: Objects) -> NDArray[Any]:
    """A mask is made only if its box meets that of an object of its class."""
    assert found.masks is not None
    assert truth.masks is not None
    overlaps = box_overlap(found.boxes[:, None], truth.boxes) * (
        found.classes[:, None] == truth.classes
    )
    for i, j in zip(*overlaps.nonzero()):
        ours, theirs = found.masks[i](), truth.masks[j]()
        shared = ours.shared_area(theirs)
        is_crowd = truth.is_crowd is not None and truth.is_crowd[j]
        overlaps[i, j] = shared and shared / (
            ours.area if is_crowd else ours.area + theirs.area - shared
        )
    return overlaps  # type: ignore[no-any-return]


def keypoint_overlaps(found: Objects, truth: Objects) -> NDArray[Any]:
    """Return the object keypoint similarity. Keypoints other than COCO's all scatter alike."""
    assert found.keypoints is not None
    assert truth.keypoints is not None
    assert truth.areas is not None
    points, count = found.keypoints[:, None, :, :2], found.keypoints.shape[1]
    if not (len(found.boxes) and len(truth.boxes)):
        return np.zeros((len(found.boxes), len(truth.boxes)))
    marks = truth.keypoints if truth.keypoints.size else np.zeros((len(truth.boxes), count, 3))
    if marks.shape[1] != count:
        raise ValueError(f"its objects have {marks.shape[1]} keypoints, and the model's {count}")
    is_visible = marks[..., 2] > 0
    is_unmarked = is_visible.sum(axis=1, keepdims=True) == 0
    # With no marks, any place within a box's size of the box is as good as another.
    starts, ends = truth.boxes[:, None, :2], truth.boxes[:, None, 2:]
    outside = np.maximum(2 * starts - ends - points, 0) + np.maximum(points - 2 * ends + starts, 0)
    gaps = np.where(is_unmarked[..., None], outside, points - marks[..., :2])
    sigmas = _SIGMAS if count == len(_SIGMAS) else np.full(count, 1 / count)
    errors = (gaps**2).sum(axis=3) / (2 * sigmas) ** 2 / (truth.areas[:, None] + np.spacing(1)) / 2
    counts = is_visible | is_unmarked
    return (np.exp(-errors) * counts).sum(axis=2) / counts.sum(axis=1)  # type: ignore[no-any-return]


class AveragePrecision:
    """The verdicts on one kind of shape, over all pictures."""

    def __init__(self, most: int) -> None:
        self._most = most  # Of a class's detections in one picture.
        self._verdicts, self._objects = bytearray(), bytearray()
        self._pictures = 0

    def add(
        self, found: Objects, truth: Objects, overlaps: NDArray[Any], is_ignored: NDArray[np.bool_]
    ) -> NDArray[Any]:
        """Match one picture's detections, which have the best first. Return their verdicts."""
        assert truth.is_crowd is not None
        verdicts = np.zeros(len(found.scores), _VERDICT)
        verdicts["score"], verdicts["class"] = found.scores, found.classes
        verdicts["picture"] = self._pictures
        is_kept = _ranks_in_class(found.classes) < self._most
        can_match = (overlaps >= _OVERLAPS[0]) & (found.classes[:, None] == truth.classes)
        choices: dict[int, list[tuple[bool, float, int]]] = {}
        for i, j in zip(*(each.tolist() for each in (can_match & is_kept[:, None]).nonzero())):
            choices.setdefault(i, []).append((not is_ignored[j], overlaps[i, j], j))
        taken = [0] * len(truth.classes)  # Like a verdict, each has a bit for each overlap.
        for i, objects in choices.items():
            hits = ignored = 0
            for counts, overlap, j in sorted(objects, reverse=True):
                bits = _reached(overlap) & ~(hits | ignored | taken[j])
                taken[j] |= 0 if truth.is_crowd[j] else bits
                hits, ignored = (hits | bits, ignored) if counts else (hits, ignored | bits)
            verdicts["hits"][i], verdicts["ignored"][i] = hits, ignored
        self._verdicts += verdicts[is_kept].tobytes()
        counted = truth.classes[~is_ignored]
        self._objects += (
            np.stack([counted, np.full(len(counted), self._pictures)], 1).astype("i4").tobytes()
        )
        self._pictures += 1
        return verdicts

    @property
    def objects(self) -> NDArray[np.int32]:
        """The class and the picture of each object that is to be found."""
        return np.frombuffer(bytes(self._objects), np.int32).reshape(-1, 2)

    def by_class(self, rounds: int = _ROUNDS) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return the classes, and their AP by class, overlap and round, or NaN with no object.

        The first round has each picture once, and the others are those of a bootstrap.
        """
        weights = [np.ones(self._pictures), *resamplings(self._pictures, rounds)]
        return self.weighted(np.array(weights, np.float32))

    def weighted(self, weights: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return what `by_class` does, with a round for each row of the pictures' weights."""
        objects, verdicts = self.objects, np.frombuffer(bytes(self._verdicts), _VERDICT)
        verdicts = verdicts[np.lexsort((-verdicts["score"], verdicts["class"]))]
        classes = np.unique(objects[:, 0])
        found = np.empty((len(classes), len(_OVERLAPS), len(weights)))
        starts, ends = (np.searchsorted(verdicts["class"], classes, x) for x in ("left", "right"))
        for row, index, start, end in zip(found, classes, starts, ends):
            totals = weights[:, objects[objects[:, 0] == index, 1]].sum(axis=1, dtype=float)
            step = max(_MOST_VALUES // (end - start + 1), 1)
            for i in range(0, len(weights), step):
                some = slice(i, i + step)
                row[:, some] = _average_precisions(verdicts[start:end], weights[some], totals[some])
        return classes, found

    def interval(self, rounds: NDArray[Any]) -> tuple[float, float]:
        """Return a 95% interval for the mAP of all the pictures that these were drawn from.

        `rounds` has the mAP of the pictures, and then that of each resampling. A class with few
        objects scores too high on average, as few false detections come before them. A resampling
        has fewer still, and so shows which way the value leans: the interval reaches further that
        way. A class in one picture is the same in every resampling, so rare classes widen it.
        """
        value, drawn = float(rounds[0]), rounds[1:][np.isfinite(rounds[1:])]
        if len(drawn) < 2:
            return 0, 1
        _, pictures = np.unique(np.unique(self.objects, axis=0)[:, 0], return_counts=True)
        reach = 2 * (1 + float(np.mean(1 / pictures)))
        # No resampling varies a perfect score, which two more objects, or a step of recall, would.
        margin = max(reach * float(drawn.std(ddof=1)) + 2 / len(self.objects), 1 / len(_RECALLS))
        lean = reach * float(drawn.mean() - value)
        return max(value - margin - max(lean, 0), 0), min(value + margin - min(lean, 0), 1)

    def thresholds(self) -> list[Threshold]:
        verdicts = np.frombuffer(bytes(self._verdicts), _VERDICT)
        verdicts, objects = verdicts[verdicts["ignored"] & 1 == 0], len(self.objects)
        found = []
        for score in np.arange(5, 100, 5) / 100:
            if len(kept := verdicts["hits"][verdicts["score"] >= score]):
                hits = np.count_nonzero(kept & 1)
                found.append(
                    Threshold(float(score), float(hits / len(kept)), float(hits / objects))
                )
        return found


def _reached(overlap: float) -> int:
    """Return a bit for each of the thresholds that an overlap reaches."""
    return (1 << bisect.bisect_right(_OVERLAPS, overlap)) - 1


def _ranks_in_class(classes: NDArray[Any]) -> NDArray[np.intp]:
    order = np.argsort(classes, kind="stable")
    ranks = np.empty(len(classes), np.intp)
    ranks[order] = np.arange(len(classes)) - np.searchsorted(classes[order], classes[order])
    return ranks


def _average_precisions(
    ranked: NDArray[Any], weights: NDArray[Any], objects: NDArray[Any]
) -> NDArray[Any]:
    """Return one class's AP for each overlap and each row of weights.

    Precision peaks only at a hit, so only those detections are looked at. Each stands for the
    recalls that it is the first to reach.
    """
    (marked,) = (ranked["hits"] | ranked["ignored"]).nonzero()
    ranked = ranked[: marked.max(initial=-1) + 1]
    counts = weights[:, ranked["picture"]]
    seen, counts = counts.cumsum(axis=1, dtype=float)[:, marked], counts[:, marked]
    found = np.zeros((len(_BITS), len(weights)))
    for row, bit in zip(found, _BITS):
        is_hit, is_ignored = (ranked[each][marked] & bit > 0 for each in ("hits", "ignored"))
        if is_hit.any():
            true, judged = counts[:, is_hit].cumsum(axis=1, dtype=float), seen[:, is_hit]
            if is_ignored.any():
                judged = judged - (counts * is_ignored).cumsum(axis=1)[:, is_hit]
            best = np.maximum.accumulate((true / np.maximum(judged, 1))[:, ::-1], axis=1)[:, ::-1]
            reached = np.searchsorted(_RECALLS, true / np.maximum(objects, 1)[:, None], "right")
            row[:] = (best * np.diff(reached, prepend=0)).sum(axis=1) / len(_RECALLS)
    return np.where(objects > 0, found, np.nan)
