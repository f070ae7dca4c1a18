"""Semantic segmentation. A prediction and a truth are each a `RunLengthMask` of the original."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from packcall._arguments import AmbiguityError
from packcall._data._images import Frame
from packcall._data._masks import VOID, MaskFile
from packcall._data._samples import Dataset, Sample, read_label
from packcall._heads._mask import RunLengthMask
from packcall._options import Scoring
from packcall._tasks._drawing import tint, write_on
from packcall._tasks._task import (
    UNKNOWN_CLASS_COUNT,
    Agreement,
    Disagreement,
    Scorer,
    Scores,
    Task,
    Truth,
    Verdict,
    bootstrap,
)
from packcall.results._findings import ClassScore, Mask, Region, Run
from packcall.runtime._steps import NO_CLASS, runs

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from PIL.Image import Image

    from packcall._heads._head import Arrays

_NOTABLY_DIFFERENT = 0.9  # A class whose IoU between two models is less is listed.
# JPEG and smooth resizing leave few pixels of a black and white mask between these.
_GREY = 64, 191
_MOST_GREY = 0.1


class _MaskTruth(Truth):
    """A set's values are all classes, with 255 for void, or else all black and white."""

    def __init__(self, task: Task, dataset: Dataset, options: Scoring) -> None:
        super().__init__(task, dataset, options)
        self._is_black_and_white = not self.classes.is_told and self._survey(dataset.samples)
        if self._is_black_and_white:
            self.notes.append("The masks are black and white, so white is class 1.")

    def _survey(self, samples: Iterable[Sample]) -> bool:
        """Return whether the masks are black and white. The first with a class's index tells."""
        has_white = False
        for sample in samples:
            with contextlib.suppress(OSError, ValueError):  # Scoring names one that is at fault.
                mask = _checked(read_label(sample.label))
                values, is_lossy = np.unique(runs(mask)[0]), _is_lossy(sample.label)
                is_smooth = is_lossy or ((values > _GREY[0]) & (values < VOID)).sum() > 8
                has_others = ((values > 0) & (values != VOID)).any()
                if has_others and (self.class_count > 2 or not is_smooth):
                    return False
                has_white |= bool(values.max() > _GREY[1])
                if is_smooth and has_white:
                    break
        if has_white and self.class_count > 2:
            raise AmbiguityError(
                "the masks are black and white, and the model has more than two classes. Say "
                "which is white, as with --label-map 0=0,255=1."
            )
        return has_white

    def of(self, label: Any, frame: Frame | None) -> RunLengthMask:
        name = f"its mask {label.path}" if isinstance(label, MaskFile) else "its mask"
        try:
            mask = _checked(read_label(label))
        except ValueError as error:
            raise ValueError(str(error).replace("the mask", name, 1)) from None
        if self._is_black_and_white:
            if np.mean((mask > _GREY[0]) & (mask < _GREY[1])) > _MOST_GREY or mask.max() == 1:
                raise AmbiguityError(f"{name} is not black and white, as the first of the set are")
            values, ends = runs(mask > VOID // 2)
            return RunLengthMask(values.astype(np.int32), ends, mask.shape[::-1])
        if _is_lossy(label):
            raise AmbiguityError(f"{name} is a JPEG, which cannot keep a class's index. Use PNG.")
        values, ends = runs(mask)
        labels, places = np.unique(values, return_inverse=True)
        try:
            found = list(map(self._index, labels.astype(int).tolist()))
        except AmbiguityError as error:
            raise AmbiguityError(f"in {name.replace('its', 'the', 1)}, {error}") from None
        return RunLengthMask(np.array(found, np.int32)[places], ends, mask.shape[::-1])

    def _index(self, label: int) -> int:
        is_class = self.classes.has_rule_for(label) or VOID < self.class_count < UNKNOWN_CLASS_COUNT
        if label == VOID and not is_class:
            return NO_CLASS
        if (index := self.classes.index(label)) is None:
            self.unmatched[label] += 1
        return NO_CLASS if index is None else index


def _is_lossy(label: Any) -> bool:
    return isinstance(label, MaskFile) and label.is_lossy


def _checked(label: Any) -> NDArray[Any]:
    mask = np.asarray(label)
    if mask.ndim != 2 or not mask.size or mask.dtype.kind not in "biuf":
        raise ValueError(f"the mask is {mask.dtype} {list(mask.shape)}, and not a grid of classes")
    if mask.dtype.kind == "f" and (mask != np.rint(mask)).any():
        raise ValueError("the mask has values that are not whole numbers")
    return mask


class _MeanIou(Scorer):
    """The mean is over the classes that the truths or the predictions have."""

    def __init__(self, task: Task, truth: Truth) -> None:
        super().__init__(task, truth)
        self._counts: list[NDArray[np.int64]] = []  # For each picture, what `_overlaps` gives.

    def add(self, prediction: Any, truth: Any) -> Verdict:
        if truth.size != prediction.size:
            ours, theirs = ("{}x{}".format(*each.size) for each in (truth, prediction))
            raise ValueError(f"its mask is {ours}, and the picture {theirs}")
        pairs = _joint_counts(truth, prediction)
        self.pairs.update(pairs)
        self._counts.append(counts := _overlaps(pairs))
        iou = float(np.mean(counts[:, 1] / counts[:, 2])) if len(counts) else 1
        return Verdict(iou, 1 - iou, f"mIoU {iou:.1%}")

    def scores(self) -> Scores:
        overall, by_class = self._totals()
        return Scores(*bootstrap(len(self._counts), overall), by_class)

    def weighted(self, weights: NDArray[Any]) -> dict[str, NDArray[Any]]:
        overall, _ = self._totals()
        return {"miou": np.array([overall(each).get("miou", np.nan) for each in weights])}

    def _totals(self) -> tuple[Callable[[NDArray[Any]], dict[str, float]], list[ClassScore]]:
        """Return what gives the metrics for the pictures' weights, and the score of each class."""
        pictures = np.repeat(np.arange(len(self._counts)), list(map(len, self._counts)))
        indices, shared, either, own = np.concatenate(self._counts).T
        if not own.any():
            raise ValueError("every pixel of the masks is marked to be ignored")
        classes, places = np.unique(indices, return_inverse=True)

        def sums(weights: NDArray[np.intp], *columns: NDArray[Any]) -> list[NDArray[Any]]:
            return [np.bincount(places, each * weights[pictures]) for each in columns]

        def overall(weights: NDArray[np.intp]) -> dict[str, float]:
            both, union, pixels = sums(weights, shared, either, own)
            if not pixels.any():
                return {}
            ious = both[union > 0] / union[union > 0]
            return {"miou": ious.mean(), "pixel_accuracy": both.sum() / pixels.sum()}

        both, union, seen = sums(np.ones(len(self._counts), np.intp), shared, either, own > 0)
        by_class = [
            ClassScore(index, self.task.called(index), int(seen[i]), float(both[i] / union[i]))
            for i, index in enumerate(classes.tolist())
        ]
        return overall, by_class

    def is_above_chance(self) -> bool:
        """One class can be found by giving it to every pixel, so the second best must be too."""
        counts = _overlaps(self.pairs)
        ious = sorted(counts[:, 1] / counts[:, 2], reverse=True)
        return bool(ious and ious[:2][-1] >= 0.1)


class Segmentation(Task):
    truth, scorer, unit = _MaskTruth, _MeanIou, "mask"
    measure = "is the IoU of the masks, with larger classes counting for more"

    @staticmethod
    def metrics_for(shapes: frozenset[str]) -> list[str]:
        return ["miou", "pixel_accuracy"]

    def describe(
        self, run: Run, arrays: Arrays, frame: Frame | None, top: int | None, floor: float | None
    ) -> Any:
        mask = self.predict(arrays, frame)
        shares = [each for each in _shares(mask).most_common() if each[1] > (floor or 0)]
        regions = [Region(index, self.names.get(index), share) for index, share in shares[:top]]
        output = self.head.evidence.infos[self.head.outputs[0]].name
        run.mask, run.classes_by_pixel = Mask(output, regions, self.labels_source), mask.pixels()
        return mask

    def draw(self, image: Image, prediction: Any, floor: float | None = None) -> Image:
        pixels, shares, top = prediction.pixels(), _shares(prediction), 0
        for index in sorted(shares.keys() - {0}):
            tint(image, pixels == index, index)
        for index in sorted(each for each in shares.keys() - {0} if shares[each] > 0.002):
            top += write_on(image, 0, top, self.called(index), index)
        return image

    def compare(self, a: Any, b: Any) -> Agreement:
        """A class counts by its area, so that a few stray pixels of a new one weigh little."""
        if a.size != b.size:
            return Agreement(0, 1, [Disagreement("mask size", str(a.size), str(b.size))])
        counts = _overlaps(_joint_counts(a, b)).tolist()
        found = [
            Disagreement(
                f"{self.called(index)}, IoU {shared / either:.2f}",
                f"{own} pixels",
                f"{either - own + shared} pixels",
            )
            for index, shared, either, own in counts
            if shared < _NOTABLY_DIFFERENT * either
        ]
        if [row[0] for row in counts] == [0]:  # Neither found anything but the background.
            return Agreement(0, 0, [])
        weights = [either**0.5 for _, _, either, _ in counts]
        same = sum(weight * row[1] / row[2] for weight, row in zip(weights, counts))
        return Agreement(same / sum(weights), 1, found) if weights else Agreement(0, 0, [])


def _shares(mask: RunLengthMask) -> Counter[Any]:
    classes, places = np.unique(mask.values, return_inverse=True)
    shares = np.bincount(places, mask.lengths()) / mask.ends[-1]
    return Counter({i: x for i, x in zip(classes.tolist(), shares.tolist()) if i >= 0})


def _joint_counts(truth: RunLengthMask, said: RunLengthMask) -> dict[tuple[int, int], int]:
    """Count the pixels of each pair of classes, run by run. Those of no true class are left out."""
    ends = np.concatenate([truth.ends, said.ends])
    order = ends.argsort(kind="stable")
    lengths, is_ours = np.diff(ends[order], prepend=0), order < len(truth.ends)
    passed: NDArray[np.intp] = is_ours.cumsum() - is_ours  # The truth's runs before each stretch.
    ours = truth.values.take(passed, mode="clip").astype(np.int64)
    theirs = said.values.take(np.arange(len(ends)) - passed, mode="clip").astype(np.int64)
    codes, places = np.unique(ours << 32 | theirs.clip(NO_CLASS) + 1, return_inverse=True)
    pixels = np.bincount(places, lengths)
    pairs = zip((codes >> 32).tolist(), ((codes & 0xFFFFFFFF) - 1).tolist())
    return {pair: int(n) for pair, n in zip(pairs, pixels) if pair[0] >= 0 and n}


def _overlaps(pairs: dict[tuple[int, int], int]) -> NDArray[np.int64]:
    """Return each class's index, and its pixels in both masks, in either, and in the first."""
    ours: Counter[int] = Counter()
    theirs: Counter[int] = Counter()
    for (truth, said), pixels in pairs.items():
        ours[truth] += pixels
        theirs[said] += pixels
    rows = [
        (i, pairs.get((i, i), 0), ours[i] + theirs[i] - pairs.get((i, i), 0), ours[i])
        for i in sorted({*ours, *theirs} - {NO_CLASS})
    ]
    return np.array(rows, np.int64).reshape(-1, 4)
