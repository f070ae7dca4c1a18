"""A data set's stored arrays, made to suit a model. One set serves a float model and its int8 twin.

`run` gives an array to the model as it is, or not at all. Here pixels are prepared as an image is,
and real numbers are quantised, with a note that says so.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from packcall._data._arrays import from_real, holds_strings
from packcall._data._given import Givens, assign, is_path
from packcall._data._images import NOTABLY_CLIPPED, clipped_share, is_image, layout_of, real_range
from packcall._data._preparation import Preparation
from packcall.runtime import TensorInfo


def adapted(
    value: Any, fixed: Sequence[str], infos: Sequence[TensorInfo], asked: Preparation
) -> tuple[Givens, str | None, str | None]:
    """Return a run's values (the sample and `fixed`), what was assumed, and any warning."""
    if isinstance(value, (tuple, Mapping)):
        return value, None, None
    if is_path(value) and str(value).lower().endswith(".npy"):
        try:
            value = np.load(value, mmap_mode="r")
        except (ValueError, EOFError):
            raise ValueError("it is not a whole array written by numpy.save") from None
    if is_path(value) or is_image(value):
        return [value, *fixed], None, None
    info = infos[assign([None, *fixed], infos).index(None)] if len(infos) > 1 else infos[0]  # type: ignore[list-item]
    value, warning = _clipped(np.asarray(value), info)
    value, note = _suited(value, info, asked)
    return [value, *fixed], note, warning


def _clipped(array: Any, info: TensorInfo) -> tuple[Any, str | None]:
    """The warning is the same for every sample, so that a set gives it once."""
    if not (info.scale and array.dtype.kind == "f" and array.size):
        return array, None
    warning = None
    low, high = real_range(info)
    if clipped_share(array, info) >= NOTABLY_CLIPPED:
        warning = (
            f"Samples were clipped: input {info} holds {low:.3g} to {high:.3g}, and their arrays "
            "go beyond that. Scale them as in the model's training, or save pixels as uint8."
        )
    return array.clip(low, high), warning


def _suited(array: Any, info: TensorInfo, asked: Preparation) -> tuple[Any, str | None]:
    if holds_strings(info):
        return array, None
    fits = array.size == math.prod(info.shape) and _sizes(array.shape) == _sizes(info.shape)
    if array.dtype == np.uint8 and (picture := _as_picture(array, info)):
        return picture, None if fits and info.dtype == np.uint8 else "The uint8 arrays are pixels."
    array = array.reshape(info.shape) if fits else array
    if array.dtype == info.dtype and not asked.raw:
        return array, None
    if asked.raw and asked.raw.scale and array.dtype == asked.raw.dtype:
        return from_real(asked.raw.dequantize(array), info), "The arrays have the scale of --raw."
    if (
        array.dtype.kind != "f"
        and (info.scale or info.dtype.kind == "f")
        and array.dtype != info.dtype
    ):
        raise ValueError(
            f"it holds {array.dtype}, and input {info} another type. Say what its numbers stand "
            f"for, as with --raw {array.dtype},SCALE,ZERO_POINT."
        )
    if array.dtype == info.dtype:
        return array, None
    return from_real(array, info), f"The {array.dtype} arrays are real numbers, made {info.dtype}."


def _sizes(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _as_picture(array: Any, info: TensorInfo) -> Any:
    """The array as an image, if it has a picture's shape and the model takes one."""
    from PIL import Image

    with contextlib.suppress(ValueError):
        layout_of(info)
        stored = layout_of(info._replace(shape=array.shape))
        pixels = (
            array.reshape(stored.channels, stored.height, -1).transpose(1, 2, 0)
            if stored.channels_first
            else array
        )
        pixels = pixels.reshape(stored.height, stored.width, -1)
        return Image.fromarray(
            np.ascontiguousarray(pixels[..., 0] if stored.channels == 1 else pixels)
        )
    return None
