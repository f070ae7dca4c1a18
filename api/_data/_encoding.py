"""Turning a resized picture's pixels into the numbers that a model's input takes, by a `Recipe`.

An `Encoding` is a table of what each level from 0 to 255 becomes in each channel, with the mean,
the std and any quantisation applied.
"""

from __future__ import annotations

import contextlib
import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from packcall._arguments import AmbiguityError
from packcall._data._arrays import NOTABLY_CLIPPED, clipped_share, real_range
from packcall._data._images import Frame, Pixels, checked_layout, shortest
from packcall.results._document import Recipe
from packcall.runtime import TensorInfo, _steps
from packcall.runtime._model._metadata import Normalization, listed

if TYPE_CHECKING:
    from numpy.typing import NDArray

_NEARLY_BLACK = 16  # The brightest pixel of a 12-bit sensor, once 16 bits are scaled to 8.
_RESIZED = {"stretch": "resized", "crop": "centre-cropped", "letterbox": "letterboxed"}
_UNCHANGED = "pixels unchanged", "as pixel - 128"
_LEVELS = np.arange(256)


class Encoding(NamedTuple):
    """The arguments of `_steps.encode` that turn pixels into one input."""

    table: NDArray[Any]
    channels_first: bool
    shape: tuple[int, ...]


class Picture(NamedTuple):
    values: NDArray[Any]  # They are the input itself, unless there is an encoding.
    encoding: Encoding | None
    note: str  # What was done to it.
    warning: str | None


def encoded(pixels: Pixels, info: TensorInfo, recipe: Recipe) -> Picture:
    """Put pixels in the input's order of channels, and find what they become in its type."""
    values, frame, was_deep = pixels
    layout, note, warning = checked_layout(info), f"{frame.width}x{frame.height} image", None
    if frame != Frame.whole((layout.width, layout.height))._replace(orientation=frame.orientation):
        note += f" {_RESIZED[recipe.resize]} to {layout.width}x{layout.height}"
    if recipe.bgr:
        if layout.channels < 3:
            raise ValueError(f"input {info} is grey, so --bgr does not apply")
        values = np.ascontiguousarray(values[..., [2, 1, 0, 3][: layout.channels]])
        note += ", in BGR order"
    shape = (1, *info.shape[1:]) if len(info.shape) == 4 else info.shape
    if values.dtype == np.uint16:
        values = values.transpose(2, 0, 1) if layout.channels_first else values
        array = np.ascontiguousarray(values, info.dtype).reshape(shape)
        return Picture(array, None, f"{note}, pixels unchanged", None)
    if was_deep:
        note += ", 16 bits scaled to 8"
        if values.max() <= _NEARLY_BLACK:
            warning = (
                f"Scaled from 16 bits to 8, the image is nearly black: its brightest pixel is "
                f"{values.max()} of 255. If it uses fewer bits, scale it yourself, or give a "
                ".npy file."
            )
    if not (recipe.mean and recipe.std):
        raise AmbiguityError(_what_is_needed(info))
    normalization = Normalization(recipe.mean, recipe.std)
    is_asked = recipe.sources["mean"] == "flag"
    encoding, formula = _encoding(info, shape, normalization, is_asked)
    if is_asked:
        warning = warning or _doubt(values, info, normalization)
    if formula == "pixels unchanged" and info.dtype == np.uint8 and not layout.channels_first:
        return Picture(values.reshape(shape), None, f"{note}, {formula}", warning)
    return Picture(values, encoding, f"{note}, {formula}", warning)


def _what_is_needed(info: TensorInfo) -> str:
    return (
        f"nothing says what numbers the model wants for the pixels of input {info}. Give --preset "
        "imagenet, signed (-1 to 1), unit (0 to 1), raw (0 to 255) or caffe, or give --mean and "
        "--std. With labelled data, `packcall recipe MODEL --data DATA` finds out."
    )


@functools.lru_cache(64)
def _encoding(
    info: TensorInfo, shape: tuple[int, ...], normalization: Normalization, is_asked: bool
) -> tuple[Encoding, str]:
    """Make the table for an input, and put it in words."""
    layout = checked_layout(info)
    real = normalization.apply(_LEVELS[:, None].repeat(layout.channels, axis=1)).T
    formula = f"as {shortest(normalization)}"
    if info.scale:
        low, high = real_range(info)
        table, formula = info.quantize(real.clip(low, high)), f"{formula}, quantised"
    elif info.dtype.kind not in "iuf":
        raise ValueError(f"input {info} cannot hold pixels. Give a .npy file.")
    else:
        with np.errstate(invalid="ignore"):
            table = real.astype(info.dtype)
        if info.dtype.kind != "f" and (table != real).any():
            raise ValueError(f"input {info} is not quantised, so a mean and std do not apply")
    if info.dtype.kind != "f":
        # An 8-bit input is usually quantised over the range of its pixels, so that the two cancel
        # but for rounding. Its makers then give it the pixels as they are.
        shift = 128 if info.dtype == np.int8 else 0
        if np.abs(table.astype(np.int64) + shift - _LEVELS).max() <= (0 if is_asked else 2):
            table = np.tile(_LEVELS - shift, (layout.channels, 1)).astype(info.dtype)
            formula = _UNCHANGED[bool(shift)]
    return Encoding(np.ascontiguousarray(table), layout.channels_first, shape), formula


def implied_normalization(info: TensorInfo) -> Normalization:
    """Return what pixels stand for if they are spread over all of a quantised input's range."""
    low, high = real_range(info)
    return Normalization((0 - low * 255 / (high - low),), (255 / (high - low),))


def fed_normalization(info: TensorInfo, recipe: Recipe) -> Normalization | None:
    """Return the real numbers that an input gets, which may be rounded to whole pixels."""
    if not (recipe.mean and recipe.std):
        return None
    normalization = Normalization(recipe.mean, recipe.std)
    _, formula = _encoding(info, (), normalization, recipe.sources["mean"] == "flag")
    return implied_normalization(info) if info.scale and formula in _UNCHANGED else normalization


def to_input(values: NDArray[Any], encoding: Encoding | None) -> NDArray[Any]:
    return _steps.encode(values, *encoding) if encoding else values


def _doubt(pixels: NDArray[np.uint8], info: TensorInfo, asked: Normalization) -> str | None:
    """Say why the user's mean and std look wrong, if they do."""
    # In torchvision's recipes, pixels run from 0 to 1.
    if max(asked.std) < 1 or 0 < max(asked.mean) < 1:
        asked = shortest(asked)
        mean = listed(value * 255 for value in asked.mean)
        std = listed(value * 255 if value <= 1 else value for value in asked.std)
        return (
            "--mean and --std are for pixels from 0 to 255. If yours are for pixels from 0 to 1, "
            f"give --mean {mean} --std {std}."
        )
    if not info.scale or holds(info, asked):
        return None
    (low, high), real = real_range(info), asked.apply(pixels)
    if (clipped := clipped_share(real, info)) < NOTABLY_CLIPPED:
        return None
    return (
        f"{clipped:.0%} of the image was clipped: input {info} holds {low:.3g} to {high:.3g}, and "
        f"{shortest(asked)} gives {real.min():.3g} to {real.max():.3g}. Check --mean and --std."
    )


@functools.lru_cache(64)
def holds(info: TensorInfo, normalization: Normalization) -> bool:
    """Return whether a quantised input has room for nearly all that pixels can become."""
    channels = max(len(normalization.mean), len(normalization.std))
    with contextlib.suppress(ValueError):
        real = normalization.apply(_LEVELS[:, None].repeat(channels, axis=1))
        return clipped_share(real, info) < NOTABLY_CLIPPED
    return False
