"""Turning a picture into the input that a model expects.

The picture is turned upright, laid over white where it is transparent, and stretched to the input's
size with the Lanczos filter. Its pixels run from 0 to 255, and a `Normalization` says what number
each becomes. Only an input of plain wide integers takes 16-bit pixels as they are. Pillow is
imported at first use.
"""

from __future__ import annotations

import sys
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import numpy as np

from packcall.runtime import TensorInfo
from packcall.runtime._model._metadata import Normalization, listed

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from PIL.Image import Image

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_NOTABLY_CLIPPED = 0.05
_WIDENED = ("I", "PNG"), ("I", "PPM")  # Pillow gives their 16 bits as 32.
_NEARLY_BLACK = 16  # The brightest pixel of a 12-bit sensor, once 16 bits are scaled to 8.
_LEVELS = np.arange(256).reshape(-1, 1, 1)


class NotAnImageError(ValueError):
    """The file is in no format that Pillow knows."""


class _Layout(NamedTuple):
    height: int
    width: int
    channels: int
    channels_first: bool = False


class Picture(NamedTuple):
    array: NDArray[Any]
    size: tuple[int, int]  # The width and height of the upright original.
    note: str  # What was done to it.
    warning: str | None


def is_image(value: object) -> bool:
    """Nobody holds an image unless Pillow has been imported."""
    return "PIL.Image" in sys.modules and isinstance(value, sys.modules["PIL.Image"].Image)


def read_image(
    stream: IO[bytes],
    info: TensorInfo,
    asked: Normalization | None = None,
    stated: Normalization | None = None,
) -> Picture:
    from PIL import Image, UnidentifiedImageError

    try:
        image = Image.open(stream)
    except UnidentifiedImageError:
        raise NotAnImageError from None
    except Exception as error:  # Pillow's decoders raise many types for damaged data.
        raise ValueError(f"the image cannot be decoded: {error}") from error
    return from_image(image, info, asked, stated)


def from_image(
    image: Image,
    info: TensorInfo,
    asked: Normalization | None = None,
    stated: Normalization | None = None,
) -> Picture:
    """Make the input `info` from an image, as the user `asked` or else as the model `stated`."""
    deep = image.mode.startswith("I;16") or (image.mode, image.format) in _WIDENED
    narrowed = not deep and ";16" in str(getattr(image, "tile", ""))[:300] and image.format != "BMP"
    image, layout = _upright(image), _layout_of(info)
    note = f"{image.width}x{image.height} image"
    if image.size != (layout.width, layout.height):
        note += f" resized to {layout.width}x{layout.height}"
    warning = None
    if (deep or narrowed) and not asked and _takes_16_bits(info):
        if narrowed:
            raise ValueError("Pillow reads only 8 of a colour image's 16 bits. Give a .npy file.")
        values, formula = _deep_pixels(image, layout).astype(info.dtype), "pixels unchanged"
    else:
        pixels = _pixels(_to_8_bits(image, deep), layout)
        values, formula = _encode(pixels, info, asked, stated)
        if deep or narrowed:
            formula = f"16 bits scaled to 8, then {formula}"
            if pixels.max() <= _NEARLY_BLACK:
                warning = (
                    f"Scaled from 16 bits to 8, the image is nearly black: its brightest pixel is "
                    f"{pixels.max()} of 255. If it uses fewer bits, scale it yourself, or give a "
                    ".npy file."
                )
        warning = warning or _warning(pixels, info, asked, stated)
    if layout.channels_first:
        values = values.transpose(2, 0, 1)
    array = np.ascontiguousarray(values).reshape(info.shape)
    return Picture(array, image.size, f"{note}, {formula}", warning)


def _warning(
    pixels: NDArray[np.uint8],
    info: TensorInfo,
    asked: Normalization | None,
    stated: Normalization | None,
) -> str | None:
    """Why the mean and std look wrong, if they do."""
    if not asked:
        if stated and _is_8_bit(info) and _clipped_share(_LEVELS, info, stated) >= _NOTABLY_CLIPPED:
            return (
                f"The model's metadata asks for {stated}, which input {info} cannot hold, so it "
                "was set aside. To choose, give --mean and --std."
            )
        return None
    # In torchvision's recipes, pixels run from 0 to 1.
    if max(asked.std) < 1 or 0 < max(asked.mean) < 1:
        mean = listed(value * 255 for value in asked.mean)
        std = listed(value * 255 if value <= 1 else value for value in asked.std)
        return (
            "--mean and --std are for pixels from 0 to 255. If yours are for pixels from 0 to 1, "
            f"give --mean {mean} --std {std}."
        )
    if info.dtype.kind not in "iu":
        return None
    if (clipped := _clipped_share(pixels, info, asked)) < _NOTABLY_CLIPPED:
        return None
    (low, high), real = real_range(info), asked.apply(pixels)
    return (
        f"{clipped:.0%} of the image was clipped: input {info} holds {low:.3g} to {high:.3g}, and "
        f"{asked} gives {real.min():.3g} to {real.max():.3g}. Check --mean and --std."
    )


def real_range(info: TensorInfo) -> list[float]:
    """The least and the greatest number that a quantised tensor can stand for."""
    limits = np.iinfo(info.dtype)
    return [(end - info.zero_point) * info.scale for end in (limits.min, limits.max)]


def _clipped_share(pixels: NDArray[Any], info: TensorInfo, normalization: Normalization) -> float:
    (low, high), real = real_range(info), _normalized(pixels, normalization)
    return float(np.mean((real < low - info.scale) | (real > high + info.scale)))


def _normalized(pixels: NDArray[Any], normalization: Normalization) -> NDArray[np.float64]:
    """`_LEVELS` has one channel, which stands for as many as the normalisation has."""
    if pixels is _LEVELS:
        pixels = pixels.repeat(max(len(normalization.mean), len(normalization.std)), axis=2)
    return normalization.apply(pixels)


def _is_8_bit(info: TensorInfo) -> bool:
    return bool(info.scale) and info.dtype in (np.uint8, np.int8)


def _takes_16_bits(info: TensorInfo) -> bool:
    return info.dtype.kind in "iu" and not info.scale and np.iinfo(info.dtype).max >= 0xFFFF


def _upright(image: Image) -> Image:
    from PIL import ExifTags, ImageOps

    try:
        image.load()
        turned = image.getexif().get(ExifTags.Base.Orientation, 1) != 1
        return (ImageOps.exif_transpose(image) or image) if turned else image
    except Exception as error:  # Pillow's decoders raise many types for damaged data.
        raise ValueError(f"the image cannot be decoded: {error}") from error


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

    if picture.has_transparency_data and layout.channels != 4:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    picture = picture.convert(_MODES[layout.channels])
    picture = picture.resize((layout.width, layout.height), Image.Resampling.LANCZOS)
    return np.asarray(picture).reshape(layout.height, layout.width, layout.channels)


def _deep_pixels(picture: Image, layout: _Layout) -> NDArray[np.float32]:
    """A 16-bit grey picture as height x width x channels."""
    from PIL import Image

    grey = Image.fromarray(np.asarray(picture, np.float32))
    grey = grey.resize((layout.width, layout.height), Image.Resampling.LANCZOS)
    pixels: NDArray[np.float32] = np.rint(np.asarray(grey)).clip(0, 0xFFFF)
    return pixels[..., None].repeat(layout.channels, axis=2)


def _to_8_bits(picture: Image, deep: bool) -> Image:
    """Scale 16-bit grey, which Pillow's own conversion would clip to white."""
    from PIL import Image

    if not (picture.mode == "F" or picture.mode.startswith("I")):
        return picture
    grey = np.asarray(picture)
    if not deep:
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
    if asked is None and info.dtype in (np.uint8, np.int8) and not _overrules(stated, info):
        formula = "pixels unchanged" if info.dtype == np.uint8 else "as pixel - 128"
        return (pixels.astype(np.int16) + np.iinfo(info.dtype).min).astype(info.dtype), formula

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


def _overrules(stated: Normalization | None, info: TensorInfo) -> bool:
    """Whether the metadata asks an 8-bit input for more than the pixels as they are.

    Such an input is usually quantised over the range of its pixels, so the two cancel out. A
    symmetric one is not.
    """
    if not (stated and info.scale) or _clipped_share(_LEVELS, info, stated) >= _NOTABLY_CLIPPED:
        return False
    steps = (_normalized(_LEVELS, stated) - real_range(info)[0]) / info.scale
    return bool(np.abs(steps - _LEVELS).max() > 1.5)
