"""How a sample becomes a model's input, and where in the original a part of that input lies."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from packcall._arguments import split_list
from packcall.runtime import TensorInfo
from packcall.runtime._model._metadata import Normalization

RESIZES = "stretch", "crop", "letterbox"


@dataclass(frozen=True)
class Preparation:
    """What a user asked for, or a model states. What is None is left to the other."""

    normalization: Normalization | None = None
    resize: str | None = None
    bgr: bool = False
    raw: TensorInfo | None = None  # The type and scale of raw tensors. Its shape is not used.

    @property
    def is_for_images(self) -> bool:
        return dataclasses.replace(self, raw=None) != Preparation()


class Frame(NamedTuple):
    """An upright original's size, and the part of it that the input shows, in its pixels.

    A letterbox shows more than the original, and a crop less.
    """

    width: int
    height: int
    left: float
    top: float
    right: float
    bottom: float

    @classmethod
    def of(cls, size: tuple[int, int], wanted: tuple[int, int], resize: str) -> Frame:
        (width, height), scales = size, np.divide(wanted, size)
        if resize == "stretch":
            return cls(width, height, 0, 0, width, height)
        if resize == "crop":
            shown = np.minimum(np.divide(wanted, scales.max()), size)
            start = (size - shown) / 2
        else:  # The picture and its bars take whole pixels of the input.
            inner = np.maximum(np.rint(np.multiply(size, scales.min())), 1)
            shown, start = wanted * (size / inner), -((wanted - inner) // 2) * (size / inner)
        return cls(width, height, *start.tolist(), *(start + shown).tolist())

    def to_original(self, points: Any) -> Any:
        """Turn pairs of x and y, in fractions of the input, into fractions of the original."""
        start, end = np.array([self.left, self.top]), np.array([self.right, self.bottom])
        return (start + np.asarray(points) * (end - start)) / [self.width, self.height]


def raw_type(value: Any) -> TensorInfo:
    """Read TYPE[,SCALE[,ZERO_POINT]], or those in a tuple."""
    parts = split_list(value) if isinstance(value, str) else value
    kind, *numbers = parts if isinstance(parts, (list, tuple)) else [parts]
    try:
        dtype = np.dtype(kind)
        scale, zero_point = (*map(float, numbers), 0.0, 0.0)[:2]
    except (TypeError, ValueError):
        dtype, scale, zero_point = np.dtype(object), 0, 0
    sound = (
        0 < scale < np.inf and dtype.kind in "iu" and zero_point.is_integer() if numbers else True
    )
    if dtype.kind not in "iuf" or len(numbers) > 2 or not sound:
        raise ValueError(
            f"{value!r} is not a type, such as float32, or int8,0.58,83 with its scale"
        )
    return TensorInfo("", (), dtype, scale, int(zero_point))
