"""What the heads of detectors share: their geometry, and the suppression of duplicates."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from packcall._data._images import Frame
from packcall._data._objects import Objects
from packcall._data._samples import OBJECTS
from packcall._heads._head import Detail, Head
from packcall.runtime._steps import Step

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Overlap = Callable[[NDArray[Any], NDArray[Any]], NDArray[Any]]

_NMS_OVERLAP = 0.7  # These two are what Ultralytics validates with.
_MAX_BOXES = 300
_AT_ONCE = 512
_MOST_FRACTION = 2  # A box in fractions may reach beyond its picture, but not so far.


class Detector(Head):
    task = OBJECTS

    def in_pixels(self, points: NDArray[Any]) -> NDArray[Any]:
        """Return pairs of x and y in the input's pixels. Some exports give fractions of it."""
        return points if are_pixels(points) else points * np.resize(self.size, points.shape[-1])

    def objects(
        self, frame: Frame | None, boxes: NDArray[Any], classes: NDArray[Any], scores: NDArray[Any]
    ) -> Objects:
        """Make a prediction of corners that are in the input's pixels."""
        moved = self.to_original(boxes.reshape(-1, 2, 2), frame).reshape(-1, 4)
        size = frame.size if frame else self.size
        return Objects(size, moved, np.rint(classes).astype(int), scores.astype(np.float64))

    def to_original(self, points: NDArray[Any], frame: Frame | None) -> NDArray[Any]:
        return (frame or Frame.whole(self.size)).to_original(points / np.array(self.size))

    def candidates(
        self,
        detail: Detail,
        output: int,
        first: int,
        is_transposed: bool = False,
        has_objectness: bool = False,
    ) -> Step:
        """Return the step that keeps the rows that score enough, from column `first` on."""
        info = self.evidence.infos[output]
        arguments = {
            "is_transposed": is_transposed,
            "first": first,
            "count": self.class_count,
            "has_objectness": has_objectness,
            "scale": info.scale,
            "zero_point": info.zero_point,
            **detail._asdict(),
        }
        return Step("candidates", output, arguments)


def are_pixels(values: NDArray[Any]) -> bool:
    return bool(np.nan_to_num(values).max(initial=0) > _MOST_FRACTION)


def best_first(scores: NDArray[Any], least: float) -> NDArray[np.intp]:
    (kept,) = (scores >= least).nonzero()
    return kept[np.argsort(-scores[kept], kind="stable")]


def from_centres(boxes: NDArray[Any]) -> NDArray[Any]:
    """Turn each centre and size into corners."""
    return np.hstack([boxes[:, :2] - boxes[:, 2:4] / 2, boxes[:, :2] + boxes[:, 2:4] / 2])


def turned_corners(boxes: NDArray[Any], angles: NDArray[Any]) -> NDArray[Any]:
    """Return the four corners of boxes that each have a centre, a size, and an angle in radians."""
    along = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    u, v = along * boxes[:, 2:3] / 2, along[:, ::-1] * [-1, 1] * boxes[:, 3:4] / 2
    return np.asarray(np.stack([-u - v, u - v, u + v, v - u], axis=1) + boxes[:, None, :2])


def box_overlap(a: NDArray[Any], b: NDArray[Any], is_crowd: Any = False) -> NDArray[Any]:
    """Return the intersection over union of boxes, which are broadcast together.

    Where `b` is a crowd, it is the share of `a` that lies inside.
    """
    width, height = (
        (np.minimum(a[..., i + 2], b[..., i + 2]) - np.maximum(a[..., i], b[..., i])).clip(0)
        for i in (0, 1)
    )
    ours, theirs = ((x[..., 2] - x[..., 0]) * (x[..., 3] - x[..., 1]) for x in (a, b))
    union = np.where(is_crowd, ours, ours + theirs - width * height)
    return width * height / np.maximum(union, 1e-12)  # type: ignore[no-any-return]


def oriented_overlap(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
    """Return the ProbIoU of oriented boxes, which are given by their corners.

    It is one less the Hellinger distance between the Gaussians of the boxes' means and covariances.
    """
    ours, theirs = _covariance(a), _covariance(b)
    xx, yy, xy = mean = (ours + theirs) / 2
    dx, dy = np.moveaxis(a.mean(axis=-2) - b.mean(axis=-2), -1, 0)
    joint, own = _determinant(mean), np.sqrt(_determinant(ours) * _determinant(theirs))
    distance = (yy * dx**2 + xx * dy**2 - 2 * xy * dx * dy) / joint / 8 + np.log(joint / own) / 2
    return 1 - np.sqrt(1 - np.exp(-distance.clip(0, 100)))  # type: ignore[no-any-return]


def _covariance(corners: NDArray[Any]) -> NDArray[Any]:
    """Return xx, yy and xy. Over a rectangle's area, they are a third of those of its corners."""
    x, y = np.moveaxis(corners - corners.mean(axis=-2, keepdims=True), -1, 0)
    return np.stack([each.mean(axis=-1) / 3 for each in (x * x, y * y, x * y)])


def _determinant(covariance: NDArray[Any]) -> NDArray[Any]:
    xx, yy, xy = covariance
    return np.maximum(xx * yy - xy * xy, 1e-12)  # type: ignore[no-any-return]


def suppress(
    shapes: NDArray[Any], classes: NDArray[Any], overlap: Overlap = box_overlap
) -> list[int]:
    """Do non-maximum suppression within each class, on rows that have the best first.

    Return the rows that remain. Only so many are looked at as it takes to find enough.
    """
    kept: list[int] = []
    for start in range(0, len(classes), _AT_ONCE):
        rows = np.array([*kept, *range(start, min(start + _AT_ONCE, len(classes)))])
        better, worse = (classes[rows, None] == classes[rows]).nonzero()
        is_new = (better < worse) & (worse >= len(kept))
        better, worse = rows[better[is_new]], rows[worse[is_new]]
        is_close = overlap(shapes[better], shapes[worse]) > _NMS_OVERLAP
        dropped: set[int] = set()
        for winner, loser in zip(better[is_close].tolist(), worse[is_close].tolist()):
            if winner not in dropped:
                dropped.add(loser)
        kept = [each for each in rows.tolist() if each not in dropped]
        if len(kept) >= _MAX_BOXES:
            break
    return kept[:_MAX_BOXES]
