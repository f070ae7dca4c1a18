"""Turning a picture into the input that a model expects.

The picture is turned upright, reduced to 8 bits a channel, laid over white where it is
transparent, and stretched to the input's size with the Lanczos filter. `Normalization` then says
what number each pixel becomes. Pillow is imported at first use.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from PIL.Image import Image

    from packcall.runtime.tflite import TensorInfo

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_NOTABLY_CLIPPED = 0.05
_WIDENED = ("I", "PNG"), ("I", "PPM")  # Pillow gives their 16 bits as 32.


class NotAnImageError(ValueError):
    """The file is in no format that Pillow knows."""


@dataclass(frozen=True)
class Normalization:
    """A pixel from 0 to 255 stands for the real number `(pixel - mean) / std`.

    Each field has one value, or one for each channel. The default maps pixels to -1..1.
    """

    mean: tuple[float, ...] = (127.5,)
    std: tuple[float, ...] = (127.5,)

    def __post_init__(self) -> None:
        if not np.isfinite(self.mean + self.std).all() or min(self.std) <= 0:
            raise ValueError("the mean must be finite, and the std finite and above zero")

    def __str__(self) -> str:
        return f"(pixel - {_listed(self.mean)}) / {_listed(self.std)}"

    def apply(self, pixels: NDArray[np.uint8]) -> NDArray[np.float64]:
        channels = pixels.shape[-1]
        for name, values in ("mean", self.mean), ("std", self.std):
            if len(values) not in (1, channels):
                raise ValueError(
                    f"the {name} has {len(values)} values, for a {channels}-channel input. "
                    "Give one value, or one for each channel."
                )
        return np.asarray((pixels - np.array(self.mean)) / np.array(self.std), np.float64)


class _Layout(NamedTuple):
    height: int
    width: int
    channels: int
    channels_first: bool = False


class Picture(NamedTuple):
    array: NDArray[Any]
    size: tuple[int, int]  # The width and height of the upright original.
    note: str  # What was done to it.
    doubt: str | None


def read_image(
    stream: IO[bytes],
    info: TensorInfo,
    asked: Normalization | None = None,
    stated: Normalization | None = None,
) -> Picture:
    """Make the input `info` from an image, as the user `asked` or else as the model `stated`."""
    picture = _decode(stream)
    layout = _layout_of(info)
    pixels = _pixels(picture, layout)
    values, formula = _encode(pixels, info, asked, stated)
    if layout.channels_first:
        values = values.transpose(2, 0, 1)
    resized = picture.size != (layout.width, layout.height)
    note = f"{picture.width}x{picture.height} image"
    note += f" resized to {layout.width}x{layout.height}" * resized + f", {formula}"
    array = np.ascontiguousarray(values).reshape(info.shape)
    return Picture(array, picture.size, note, _doubt(pixels, info, asked) if asked else None)


def _doubt(pixels: NDArray[np.uint8], info: TensorInfo, asked: Normalization) -> str | None:
    """Why the user's mean and std look wrong, if they do."""
    # In torchvision's recipes, pixels run from 0 to 1.
    if max(asked.std) < 1 or 0 < max(asked.mean) < 1:
        mean = _listed(value * 255 for value in asked.mean)
        std = _listed(value * 255 if value <= 1 else value for value in asked.std)
        return (
            "--mean and --std are for pixels from 0 to 255. If yours are for pixels from 0 to 1, "
            f"give --mean {mean} --std {std}."
        )
    if info.dtype.kind not in "iu":
        return None
    limits, real = np.iinfo(info.dtype), asked.apply(pixels)
    low, high = info.dequantize([limits.min, limits.max]).tolist()
    clipped = np.mean((real < low - info.scale) | (real > high + info.scale))
    if clipped < _NOTABLY_CLIPPED:
        return None
    return (
        f"{clipped:.0%} of the image was clipped: input {info} holds {low:.3g} to {high:.3g}, and "
        f"{asked} gives {real.min():.3g} to {real.max():.3g}. Check --mean and --std."
    )


def _listed(values: Iterable[float]) -> str:
    return ",".join(f"{value:g}" for value in values)


def _decode(stream: IO[bytes]) -> Image:
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        picture: Image.Image = Image.open(stream)
        picture.load()
        ImageOps.exif_transpose(picture, in_place=True)
    except UnidentifiedImageError:
        raise NotAnImageError from None
    except Exception as error:  # Pillow's decoders raise many types for damaged data.
        raise ValueError(f"the image cannot be decoded: {error}") from error
    return picture


def _layout_of(info: TensorInfo) -> _Layout:
    batched = len(info.shape) > 2 and info.shape[0] == 1
    shape = info.shape[1:] if batched else info.shape
    if len(shape) == 3 and shape[2] in _MODES:
        return _Layout(shape[0], shape[1], shape[2])
    if len(shape) == 3 and shape[0] in _MODES:
        return _Layout(shape[1], shape[2], shape[0], channels_first=True)
    if len(shape) == 2 and min(shape) > 1:
        return _Layout(shape[0], shape[1], 1)
    raise ValueError(
        f"it is an image, but input {info.name!r} has shape {list(info.shape)}, which is not "
        "that of one image. Give a .npy file."
    )


def _pixels(picture: Image, layout: _Layout) -> NDArray[np.uint8]:
    """The picture as height x width x channels."""
    from PIL import Image

    if picture.mode == "F" or picture.mode.startswith("I"):
        picture = _to_8_bits(picture)
    if picture.has_transparency_data and layout.channels != 4:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    picture = picture.convert(_MODES[layout.channels])
    picture = picture.resize((layout.width, layout.height), Image.Resampling.LANCZOS)
    return np.asarray(picture).reshape(layout.height, layout.width, layout.channels)


def _to_8_bits(picture: Image) -> Image:
    """Scale 16-bit grey, which Pillow's own conversion would clip to white."""
    from PIL import Image

    grey = np.asarray(picture)
    if not (picture.mode.startswith("I;16") or (picture.mode, picture.format) in _WIDENED):
        raise ValueError(
            f"its {grey.dtype.name} pixels have no agreed range. "
            "Save it with 8 or 16 bits a channel, or as a .npy file."
        )
    scaled = Image.fromarray(np.rint(grey / 257).astype(np.uint8))
    if "transparency" in picture.info:
        scaled.putalpha(Image.fromarray(grey != picture.info["transparency"]))
    return scaled


def _encode(
    pixels: NDArray[np.uint8],
    info: TensorInfo,
    asked: Normalization | None,
    stated: Normalization | None,
) -> tuple[NDArray[Any], str]:
    """The pixels in the input's type, and the formula that made them."""
    # An 8-bit input is quantised over the range of its pixels, so the normalisation cancels out.
    if asked is None and info.dtype == np.uint8:
        return pixels, "pixels unchanged"
    if asked is None and info.dtype == np.int8:
        return (pixels.astype(np.int16) - 128).astype(np.int8), "as pixel - 128"

    normalization = asked or stated or Normalization()
    origin = "" if asked else " by the model's metadata" if stated else " by default"
    if info.dtype.kind == "f":
        return normalization.apply(pixels).astype(info.dtype), f"as {normalization}{origin}"
    if info.scale:
        return info.quantize(normalization.apply(pixels)), f"as {normalization}{origin}, quantised"
    if asked:
        raise ValueError(f"input {info} is not quantised, so a mean and std do not apply")
    if info.dtype.kind not in "iu":
        raise ValueError(f"input {info} cannot hold pixels. Give a .npy file.")
    return pixels.astype(info.dtype), "pixels unchanged"
