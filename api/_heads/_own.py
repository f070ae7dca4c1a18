"""A caller's own `decode`, as the head of a built-in task."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from packcall._data._images import Frame
from packcall._data._objects import Objects, Patch, lazy_masks
from packcall._data._samples import CLASSES, MASKS
from packcall._heads._boxes import Detector, best_first
from packcall._heads._head import Detail, Evidence, Head
from packcall._heads._mask import Mask, RunLengthMask
from packcall.runtime import TensorInfo
from packcall.runtime._steps import class_runs

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from packcall._heads._head import Arrays

Decode = Callable[[Any], Any]


def own_head(decode: Decode, evidence: Evidence, task: str) -> Head:
    """Return the head whose predictions are what `decode` gives, judging by the first run."""
    kind = {CLASSES: _OwnClasses, MASKS: _OwnMask}.get(task, _OwnObjects)
    return kind(evidence, decode, decode(evidence.arrays))


class _Own(Head):
    name = "decode"

    def __init__(self, evidence: Evidence, decode: Decode, class_count: int) -> None:
        if evidence.labels and class_count and not evidence.naming(0, class_count):
            raise ValueError(evidence.labels.misfit(class_count))
        super().__init__(evidence, [0], class_count or evidence.class_count(0))
        self._decode = decode

    @classmethod
    def fit(cls, evidence: Evidence) -> Head | None:
        return None


class _OwnClasses(_Own):
    task = CLASSES

    def __init__(self, evidence: Evidence, decode: Decode, first: Any) -> None:
        super().__init__(evidence, decode, np.size(first) if np.size(first) > 1 else 0)

    def read(self, arrays: Arrays, frame: Frame | None, detail: Detail) -> Any:
        """Return the scores, or a bare class. One fraction is the probability of class 1."""
        found = np.asarray(self._decode(arrays)).ravel()
        if found.size == 1 and (found.dtype.kind != "f" or found[0] > 1):
            return int(found[0])
        return (found if found.size > 1 else np.append(1 - found, found)).astype(np.float64)


class _OwnMask(_Own):
    task = MASKS

    def __init__(self, evidence: Evidence, decode: Decode, first: Any) -> None:
        array = self._batched(first)
        info = TensorInfo("the mask of decode", array.shape, array.dtype, 0, 0)
        mask = Mask.fit(evidence._replace(infos=[info], arrays=[array], task=MASKS))
        if not mask:
            raise ValueError(
                f"`decode` gave {array.dtype} {list(np.shape(first))}, and not a class, or scores, "
                "for each pixel of a grid that covers the model's input"
            )
        super().__init__(evidence, decode, mask.class_count)
        self._mask = mask

    def read(self, arrays: Arrays, frame: Frame | None, detail: Detail) -> RunLengthMask:
        mask: RunLengthMask = self._mask.decode(
            [self._batched(self._decode(arrays))], frame, detail
        )
        return mask

    @staticmethod
    def _batched(found: Any) -> NDArray[Any]:
        array = np.asarray(found).squeeze()[None]
        return array.astype(np.int32) if array.dtype == bool else array


class _OwnObjects(_Own, Detector):
    def __init__(self, evidence: Evidence, decode: Decode, first: Any) -> None:
        super().__init__(evidence, decode, 0)
        keys = first.keys() if isinstance(first, Mapping) else set()
        vars(self)["shapes"] = frozenset(keys & {"masks", "keypoints", "corners"})

    def read(self, arrays: Arrays, frame: Frame | None, detail: Detail) -> Objects:
        given = self._decode(arrays)
        try:
            return self._objects(given if isinstance(given, Mapping) else _columns(given), frame)
        except (KeyError, ValueError, IndexError) as error:
            raise TypeError(
                "for objects, `decode` gives rows of (class, left, top, right, bottom, score), or "
                f"a dict of `boxes`, `classes` and `scores` ({type(error).__name__}: {error})"
            ) from None

    def _objects(self, given: Mapping[str, Any], frame: Frame | None) -> Objects:
        boxes = self.in_pixels(np.asarray(given["boxes"], float).reshape(-1, 4))
        classes, scores = (
            np.reshape(given[x], len(boxes)).astype(float) for x in ("classes", "scores")
        )
        found = self.objects(frame, boxes, classes, scores)
        if "corners" in self.shapes:
            corners = np.asarray(given["corners"], float).reshape(-1, 4, 2)
            found = found._replace(corners=self.to_original(self.in_pixels(corners), frame))
        if "keypoints" in self.shapes:
            values = np.asarray(given["keypoints"], float) if len(boxes) else np.zeros((0, 0, 3))
            points = np.ones((*values.shape[:2], 3))
            points[..., : values.shape[2]] = values
            points[..., :2] = self.to_original(self.in_pixels(points[..., :2]), frame)
            found = found._replace(keypoints=points)
        if "masks" in self.shapes:
            make = functools.partial(_patch, frame or Frame.whole(self.size))
            found = found._replace(masks=lazy_masks(make, list(given["masks"])))
        return found.take(best_first(scores, -np.inf))


def _columns(rows: Any) -> dict[str, NDArray[Any]]:
    table = np.asarray(rows, float).reshape(len(rows), 6)
    return {"classes": table[:, 0], "boxes": table[:, 1:5], "scores": table[:, 5]}


def _patch(frame: Frame, mask: Any) -> Patch:
    """Enlarge a grid that covers the input, and is above 0.5 in the object."""
    grid = np.asarray(mask, np.float32)[None]
    runs = class_runs(grid, axis=2, threshold=0.5, size=frame.size, window=frame.window)
    return Patch.of(RunLengthMask(runs[0], runs[1], frame.size).pixels() > 0)
