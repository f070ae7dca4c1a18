"""Segmentation: a class, or a score for each class, at every pixel."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np

from packcall._data._preparation import Frame
from packcall._tasks import _task
from packcall._tasks._classes import offset_warnings
from packcall._tasks._task import Agreement, Disagreement, Evidence, Scorer, Scores, Task
from packcall.results._evaluation import ClassScore, Confusion
from packcall.results._run import Mask, Region, Run

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from PIL.Image import Image

    from packcall._tasks._task import Arrays

NO_CLASS = -1  # Of a pixel to ignore, or one that a crop left out.

_LEAST_SIDE = 16
_NOTABLY_DIFFERENT = 0.9  # A class whose IoU between two models is less is listed.


class _MeanIou(Scorer):
    """A truth is a mask at the original's size. The mean is over the classes of either side."""

    metrics = "miou", "pixel_accuracy"

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._pairs: Counter[tuple[int, int]] = Counter()
        self._counts: list[NDArray[np.int64]] = []  # Each picture's rows of class, shared, either.

    def add(self, prediction: Any, truth: Any, frame: Frame | None) -> tuple[float, str]:
        if truth.shape != prediction.shape:
            ours, theirs = ("x".join(map(str, each.shape[::-1])) for each in (truth, prediction))
            raise ValueError(f"its mask is {ours}, and the picture {theirs}")
        pairs = _joint_counts(truth, prediction)
        self._pairs.update(pairs)
        self._counts.append(counts := _overlaps(pairs))
        iou = float(np.mean(counts[:, 1] / counts[:, 2])) if len(counts) else 1
        return 1 - iou, f"mIoU {iou:.1%}"

    def scores(self) -> Scores:
        pictures = np.repeat(np.arange(len(self._counts)), list(map(len, self._counts)))
        classes, shared, either, own = np.concatenate(self._counts).T

        def sums(weights: NDArray[np.intp], *columns: NDArray[Any]) -> list[NDArray[Any]]:
            return [np.bincount(classes, each * weights[pictures]) for each in columns]

        def overall(weights: NDArray[np.intp]) -> dict[str, float]:
            both, union, pixels = sums(weights, shared, either, own)
            if not pixels.any():
                return {}
            ious = both[union > 0] / union[union > 0]
            return {"miou": ious.mean(), "pixel_accuracy": both.sum() / pixels.sum()}

        if not own.any():
            raise ValueError("every pixel of the masks is marked to be ignored")
        metrics, intervals = _task.bootstrap(len(self._counts), overall)
        both, union, seen = sums(np.ones(len(self._counts), np.intp), shared, either, own > 0)
        called = self.task.called
        by_class = [
            ClassScore(i, called(i), int(seen[i]), float(both[i] / union[i]))
            for i in union.nonzero()[0].tolist()
        ]
        confusions = [
            Confusion(called(truth), called(said), pixels)
            for (truth, said), pixels in self._pairs.most_common()
            if said not in (truth, NO_CLASS)
        ]
        warnings = offset_warnings(self._pairs)
        if not warnings and len(by_class) > 1 and sorted(x.score for x in by_class)[-2] < 0.1:
            warnings.append(_task.near_chance("mIoU", metrics["miou"]))
        return Scores(metrics, intervals, by_class, confusions, warnings)


class Masks(Task):
    """Its prediction is the class of each pixel of the original."""

    name = "segmentation"
    scorer = _MeanIou
    measure = "is the IoU of the masks, with larger classes counting for more"

    def __init__(self, evidence: Evidence, output: int, axis: int | None, classes: int) -> None:
        super().__init__(evidence, [output], classes)
        self._axis = axis  # That of the scores, or None for an output of class indices.

    @classmethod
    def recognise(cls, evidence: Evidence) -> Task | None:
        """One or three channels are as likely a picture, so they need labels or a sigmoid too."""
        asked = evidence.asked == cls.name
        if not evidence.image or (len(evidence.arrays) > 1 and not asked):
            return None
        for position, (info, array) in enumerate(zip(evidence.infos, evidence.arrays)):
            if array.ndim not in (3, 4) or array.shape[0] != 1 or array.dtype.kind not in "iuf":
                continue
            shape = (*array.shape, 1)[1:4]
            axis = next((x for x in (2, 0) if _is_like(evidence.image, shape, x, asked)), None)
            if axis is None:
                continue
            channels, sizes = shape[axis], list(map(len, evidence.label_files(position)))
            if channels == 1 and array.dtype.kind in "iu" and not info.scale:
                if array.dtype.itemsize > 1 or asked or sizes:
                    return cls(evidence, position, None, next(iter(sizes), 255))
            elif (
                asked
                or channels not in (1, 3)
                or max(channels, 2) in sizes
                or (channels == 1 and info.name in evidence.metadata.sigmoids)
            ):
                return cls(evidence, position, axis, max(channels, 2))
        return None

    def decode(self, arrays: Arrays, frame: Frame | None) -> NDArray[np.int32]:
        info, array = self.evidence.infos[self.outputs[0]], arrays[self.outputs[0]][0]
        if self._axis is None:
            mask = array.reshape([size for size in array.shape if size > 1])
        elif array.ndim == 3 and array.shape[self._axis] > 1:
            mask = array.argmax(self._axis)  # Dequantising would not change the order.
        else:
            real = self.real(arrays)[0].squeeze()
            is_probability = info.name in self.evidence.metadata.sigmoids or (
                0 <= real.min() <= real.max() <= 1
            )
            mask = real > (0.5 if is_probability else 0)
        if not frame:
            return mask.astype(np.int32)  # type: ignore[no-any-return]
        rows = _sampled(frame.height, frame.top, frame.bottom, mask.shape[0])
        columns = _sampled(frame.width, frame.left, frame.right, mask.shape[1])
        padded = np.pad(mask.astype(np.int32), (0, 1), constant_values=NO_CLASS)
        return padded[rows][:, columns]

    def describe(
        self, run: Run, arrays: Arrays, frame: Frame | None, top: int | None, floor: float | None
    ) -> None:
        mask = self.decode(arrays, frame)
        shares = np.bincount(mask[mask >= 0]) / mask.size
        order = [i for i in np.argsort(-shares, kind="stable").tolist() if shares[i] > (floor or 0)]
        regions = [Region(i, self.names.get(i), float(shares[i])) for i in order[:top]]
        labels = self.naming.source if self.naming else None
        run.mask = Mask(self.evidence.infos[self.outputs[0]].name, regions, labels)
        vars(run)["_classes_by_pixel"] = mask

    def draw(self, image: Image, prediction: Any, floor: float | None = None) -> Image:
        from PIL import Image

        pixels, classes = np.array(image), np.unique(prediction[prediction > 0]).tolist()
        for index in classes:
            inside, tint = prediction == index, np.array(_task.colour(index), np.uint8)
            pixels[inside] = pixels[inside] // 2 + tint // 2
        image, top = Image.fromarray(pixels), 0
        for index in (each for each in classes if np.mean(prediction == each) > 0.002):
            top += _task.write_on(image, 0, top, self.called(index), index)
        return image

    def compare(self, a: Any, b: Any) -> Agreement:
        """A class counts by its area, so that a few stray pixels of a new one weigh little."""
        if a.shape != b.shape:
            return Agreement(0, 1, [Disagreement("mask size", str(a.shape), str(b.shape))])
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
        weights = [either**0.5 for _, _, either, _ in counts]
        same = sum(weight * row[1] / row[2] for weight, row in zip(weights, counts))
        return Agreement(same / sum(weights) if weights else 1, 1, found)


def _is_like(image: tuple[int, int], shape: tuple[int, ...], axis: int, asked: bool) -> bool:
    """Whether the axes other than `axis` are the picture's, at some scale."""
    height, width = (size for each, size in enumerate(shape) if each != axis)
    has_its_aspect = abs(np.log(width * image[1] / max(height * image[0], 1) + 1e-9)) < 0.1
    return bool(has_its_aspect and min(height, width) >= (2 if asked else _LEAST_SIDE))


def _sampled(size: int, start: float, end: float, steps: int) -> NDArray[np.intp]:
    """For each pixel of the original, the mask's nearest, or `steps` if it is outside."""
    indices = np.floor((np.arange(size) + 0.5 - start) / (end - start) * steps).astype(np.intp)
    return np.where((indices < 0) | (indices >= steps), steps, indices)


def _joint_counts(truth: NDArray[Any], said: NDArray[Any]) -> dict[tuple[int, int], int]:
    kept, span = truth != NO_CLASS, int(said.max(initial=0)) + 2
    counts = np.bincount(truth[kept].astype(np.intp) * span + said[kept].clip(NO_CLASS) + 1)
    return {(i // span, i % span - 1): int(counts[i]) for i in counts.nonzero()[0].tolist()}


def _overlaps(pairs: dict[tuple[int, int], int]) -> NDArray[np.int64]:
    """For each class: its index, and its pixels in both masks, in either, and in the first."""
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
