"""Objects in a picture, whether a model found them or a person marked them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from packcall._arguments import import_optional
from packcall._data._images import Frame
from packcall._data._samples import Label, class_of

if TYPE_CHECKING:
    from numpy.typing import NDArray

_KEYPOINT_AREA = 0.53  # The share of its box that a person covers, for labels that give no area.
# For EXIF's orientations that swap the sides, whether x and y then run backwards.
_TURNS = {5: (False, False), 6: (True, False), 7: (True, True), 8: (False, True)}


class Patch(NamedTuple):
    """An object's mask, as the part of the picture that has it."""

    left: int
    top: int
    pixels: NDArray[np.bool_]

    @classmethod
    def of(cls, mask: NDArray[Any]) -> Patch:
        rows, columns = np.flatnonzero(mask.any(axis=1)), np.flatnonzero(mask.any(axis=0))
        if not len(rows):
            return cls(0, 0, np.zeros((0, 0), bool))
        part = mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        return cls(int(columns[0]), int(rows[0]), part.astype(bool))

    @property
    def area(self) -> int:
        return int(np.count_nonzero(self.pixels))

    def within(self, left: int, top: int, right: int, bottom: int) -> NDArray[np.bool_]:
        """Return a view of the pixels in a rectangle that lies inside the patch."""
        return self.pixels[top - self.top : bottom - self.top, left - self.left : right - self.left]

    def shared_area(self, other: Patch) -> int:
        left, top = max(self.left, other.left), max(self.top, other.top)
        right = min(each.left + each.pixels.shape[1] for each in (self, other))
        bottom = min(each.top + each.pixels.shape[0] for each in (self, other))
        if left >= right or top >= bottom:
            return 0
        edges = left, top, right, bottom
        return int(np.count_nonzero(self.within(*edges) & other.within(*edges)))

    def whole(self, size: tuple[int, int]) -> NDArray[np.bool_]:
        mask, (height, width) = np.zeros(size[::-1], bool), self.pixels.shape
        mask[self.top : self.top + height, self.left : self.left + width] = self.pixels
        return mask


class Objects(NamedTuple):
    """Each array has a row for each object, the best first. Places are pixels of the original."""

    size: tuple[int, int]
    boxes: NDArray[Any]  # Left, top, right and bottom. An oriented box has the one around it.
    classes: NDArray[Any]
    scores: NDArray[Any]
    corners: NDArray[Any] | None = None  # The four of an oriented box, in order around it.
    keypoints: NDArray[Any] | None = None  # Each is x, y, and a score or a visibility.
    masks: NDArray[Any] | None = None  # Each is a function that gives a `Patch`.
    # Only the truth has the rest.
    is_crowd: NDArray[np.bool_] | None = None
    is_ignored: NDArray[np.bool_] | None = None  # Finding it is neither right nor wrong.
    areas: NDArray[Any] | None = None

    def take(self, which: Any) -> Objects:
        parts: list[Any] = [None if each is None else each[which] for each in self[1:]]
        return Objects(self.size, *parts)


def lazy_masks(make: Callable[[Any], Patch], arguments: Sequence[Any]) -> NDArray[Any]:
    """Return the `masks` of objects. Each is made when it is first asked for, as few ever are."""
    return np.array([functools.cache(functools.partial(make, x)) for x in arguments], object)


class Annotation(NamedTuple):
    """One object, as a file of labels has it."""

    label: Label
    box: Sequence[float]  # Left, top, right and bottom.
    outline: Any = None  # A list of polygons, each of x, y, x, y and so on, or COCO's RLE.
    keypoints: Sequence[Sequence[float]] | None = None  # Each is x, y and a visibility.
    area: float | None = None
    is_crowd: bool = False
    is_difficult: bool = False

    @property
    def shapes(self) -> set[str]:
        has_corners = isinstance(self.outline, list) and list(map(len, self.outline)) == [8]
        has = {"masks": self.outline, "corners": has_corners, "keypoints": self.keypoints}
        return {name for name, value in has.items() if value}


class Annotations(NamedTuple):
    """The objects of one picture. A size of (1, 1) says that their places are fractions."""

    objects: Sequence[Annotation]
    size: tuple[float, float] | None = None  # That of the picture that was labelled, if known.

    def in_frame(self, frame: Frame, classes: Sequence[int], shapes: frozenset[str]) -> Objects:
        """Place the objects in the upright picture, with the model's classes and these shapes."""
        move, objects = self._mover(frame), self.objects
        ends = move(np.array([each.box for each in objects], float).reshape(-1, 2, 2))
        boxes = np.hstack([ends.min(axis=1), ends.max(axis=1)])
        is_crowd = np.array([each.is_crowd for each in objects], bool)
        is_ignored = is_crowd | np.array([each.is_difficult for each in objects], bool)
        found = Objects(frame.size, boxes, np.array(classes, int), np.ones(len(objects)))
        found = found._replace(is_crowd=is_crowd, is_ignored=is_ignored)
        if "corners" in shapes:
            corners = [x.outline[0] if "corners" in x.shapes else _corners(x.box) for x in objects]
            found = found._replace(corners=move(np.reshape(corners, (-1, 4, 2))))
        if "masks" in shapes:
            make = functools.partial(self._patch, frame, move)
            found = found._replace(masks=lazy_masks(make, [each.outline for each in objects]))
        if "keypoints" in shapes:
            count = max((len(each.keypoints or ()) for each in objects), default=0)
            points = np.zeros((len(objects), count, 3))
            for row, each in zip(points, objects):
                row[: len(each.keypoints or ())] = each.keypoints or 0
            points[..., :2] = move(points[..., :2])
            stated = np.array([each.area or np.nan for each in objects], float)
            stated *= np.prod(frame.size) / np.prod(self.size or frame.size)
            guessed = _KEYPOINT_AREA * (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
            found = found._replace(keypoints=points, areas=np.where(stated > 0, stated, guessed))
        return found

    def _turn(self, frame: Frame) -> tuple[bool, bool] | None:
        """Return how to turn the labels, if they are of the pixels as stored and not as shown."""
        is_swapped = self.size == frame.size[::-1] and frame.width != frame.height
        return _TURNS.get(frame.orientation) if is_swapped else None

    def _mover(self, frame: Frame) -> Callable[[NDArray[Any]], NDArray[Any]]:
        """Return what takes points to the upright picture, after any turn or change of size."""
        width, height = self.size or frame.size
        if turn := self._turn(frame):
            return lambda points: np.where(turn, frame.size - points[..., ::-1], points[..., ::-1])
        scale = np.divide(frame.size, (width, height))
        if (width, height) != (1, 1) and abs(height * scale[0] - frame.height) > max(2, scale[1]):
            raise ValueError(
                f"its labels are for a picture of {width:g}x{height:g}, and it is "
                f"{frame.width}x{frame.height}"
            )
        return lambda points: points * scale

    def _patch(
        self, frame: Frame, move: Callable[[NDArray[Any]], NDArray[Any]], outline: Any
    ) -> Patch:
        from PIL import Image

        coco = import_optional("pycocotools.mask", "Scoring masks", "eval")
        if isinstance(outline, dict):
            is_packed = isinstance(outline["counts"], str)
            mask = coco.decode(
                outline if is_packed else coco.frPyObjects(outline, *outline["size"])
            )
            if turn := self._turn(frame):
                mask = mask.T[:: -1 if turn[1] else 1, :: -1 if turn[0] else 1]
            whole = Image.fromarray(mask).resize(frame.size, Image.Resampling.NEAREST)
            return Patch.of(np.asarray(whole))
        polygons = [
            move(np.reshape(x, (-1, 2))).ravel().tolist() for x in outline or () if len(x) > 4
        ]
        if not polygons:
            return Patch.of(np.zeros((0, 0)))
        return Patch.of(coco.decode(coco.merge(coco.frPyObjects(polygons, *frame.size[::-1]))))


def _corners(box: Sequence[float]) -> list[float]:
    left, top, right, bottom = box
    return [left, top, right, top, right, bottom, left, bottom]


def annotations_of(label: Any) -> Annotations:
    """Read a label that may be a caller's rows of a class, four corners and whether a crowd."""
    if isinstance(label, Annotations):
        return label
    return Annotations([Annotation(class_of(x[0]), x[1:5], is_crowd=any(x[5:6])) for x in label])
