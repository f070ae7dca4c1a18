"""Turning a picture into the input that a model expects.

The picture is turned upright, laid over white where it is transparent, and brought to the input's
size with the Lanczos filter. Its pixels run from 0 to 255, and a `Normalization` says what number
each becomes. Only an input of plain wide integers takes 16-bit pixels as they are. Pillow is
imported at first use.
"""

from __future__ import annotations

import functools
import sys
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import numpy as np

from packcall._data._preparation import Frame, Preparation
from packcall.runtime import TensorInfo
from packcall.runtime._model._metadata import Normalization, listed

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from PIL.Image import Image

NOTABLY_CLIPPED = 0.05

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_WIDENED = ("I", "PNG"), ("I", "PPM")  # Pillow gives their 16 bits as 32.
_NEARLY_BLACK = 16  # The brightest pixel of a 12-bit sensor, once 16 bits are scaled to 8.
_RESIZED = {"stretch": "resized", "crop": "centre-cropped", "letterbox": "letterboxed"}
_BARS = 114  # The grey of a letterbox, as YOLO's models were trained with.
_LEVELS = np.arange(256).reshape(-1, 1, 1)

_frame = functools.lru_cache(64)(Frame.of)


class NotAnImageError(ValueError):
    """The file is in no format that Pillow knows."""


class Layout(NamedTuple):
    height: int
    width: int
    channels: int
    channels_first: bool = False


class Picture(NamedTuple):
    array: NDArray[Any]
    frame: Frame
    note: str  # What was done to it.
    warning: str | None


def is_image(value: object) -> bool:
    """Nobody holds an image unless Pillow has been imported."""
    return "PIL.Image" in sys.modules and isinstance(value, sys.modules["PIL.Image"].Image)


def open_image(source: IO[bytes] | str) -> Image:
    from PIL import Image, UnidentifiedImageError

    try:
        return Image.open(source)
    except UnidentifiedImageError:
        raise NotAnImageError("it is not an image in a format that Pillow opens") from None
    except FileNotFoundError:
        raise
    except Exception as error:  # Pillow's decoders raise many types for damaged data.
        raise ValueError(f"the image cannot be decoded: {error}") from error


def as_shown(image: Image) -> Image:
    """A copy of the picture as a viewer shows it, to draw on."""
    return _flattened(_to_8_bits(upright(image), _is_deep(image)), 3).copy()


def from_image(
    image: Image,
    info: TensorInfo,
    asked: Preparation | None = None,
    stated: Preparation | None = None,
) -> Picture:
    """Make the input `info` from an image, as the user `asked` or else as the model `stated`."""
    asked, stated = asked or Preparation(), stated or Preparation()
    ours, theirs = asked.normalization, stated.normalization
    deep = _is_deep(image)
    narrowed = not deep and ";16" in str(getattr(image, "tile", ""))[:300] and image.format != "BMP"
    image, layout = upright(image), layout_of(info)
    size, resize = (layout.width, layout.height), asked.resize or stated.resize or "stretch"
    frame = _frame(image.size, size, resize)
    note, warning = f"{image.width}x{image.height} image", None
    if image.size != size:
        note += f" {_RESIZED[resize]} to {layout.width}x{layout.height}"
    if (asked.bgr or stated.bgr) and layout.channels < 3:
        raise ValueError(f"input {info} is grey, so --bgr does not apply")
    if (deep or narrowed) and not ours and _takes_16_bits(info):
        if narrowed:
            raise ValueError("Pillow reads only 8 of a colour image's 16 bits. Give a .npy file.")
        grey = _resized(_from_array(np.asarray(image, np.float32)), frame, size, 0)
        pixels = np.rint(grey).clip(0, 0xFFFF).repeat(layout.channels, axis=2)
        values, formula = pixels.astype(info.dtype), "pixels unchanged"
    else:
        pixels = _resized(_flattened(_to_8_bits(image, deep), layout.channels), frame, size, _BARS)
        if asked.bgr or stated.bgr:
            pixels, note = pixels[..., [2, 1, 0, 3][: layout.channels]], f"{note}, in BGR order"
        values, formula = _encode(pixels, info, ours, theirs)
        if deep or narrowed:
            formula = f"16 bits scaled to 8, then {formula}"
            if pixels.max() <= _NEARLY_BLACK:
                warning = (
                    f"Scaled from 16 bits to 8, the image is nearly black: its brightest pixel is "
                    f"{pixels.max()} of 255. If it uses fewer bits, scale it yourself, or give a "
                    ".npy file."
                )
        warning = warning or _warning(pixels, info, ours, theirs)
    if layout.channels_first:
        values = values.transpose(2, 0, 1)
    array = np.ascontiguousarray(values).reshape(info.shape)
    return Picture(array, frame, f"{note}, {formula}", warning)


def _is_deep(image: Image) -> bool:
    return image.mode.startswith("I;16") or (image.mode, image.format) in _WIDENED


def _from_array(pixels: NDArray[Any]) -> Image:
    from PIL import Image

    return Image.fromarray(pixels)


def _resized(image: Image, frame: Frame, size: tuple[int, int], bars: int) -> NDArray[Any]:
    """The frame's part of the picture, as height x width x channels."""
    from PIL import Image

    (width, height), lanczos = size, Image.Resampling.LANCZOS
    across, down = width / (frame.right - frame.left), height / (frame.bottom - frame.top)
    inner = round(frame.width * across), round(frame.height * down)
    if inner[0] >= width and inner[1] >= height:
        box = frame.left, frame.top, min(frame.right, image.width), min(frame.bottom, image.height)
        return np.asarray(image.resize(size, lanczos, box)).reshape(height, width, -1)
    pixels = np.asarray(image.resize(inner, lanczos)).reshape(inner[1], inner[0], -1)
    left, top = round(-frame.left * across), round(-frame.top * down)
    margins = (top, height - inner[1] - top), (left, width - inner[0] - left), (0, 0)
    return np.pad(pixels, margins, constant_values=bars)


def _warning(
    pixels: NDArray[np.uint8],
    info: TensorInfo,
    asked: Normalization | None,
    stated: Normalization | None,
) -> str | None:
    """Why the mean and std look wrong, if they do."""
    if not asked:
        if stated and _is_8_bit(info) and _cannot_hold(info, stated):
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
    if (clipped := clipped_share(asked.apply(pixels), info)) < NOTABLY_CLIPPED:
        return None
    (low, high), real = real_range(info), asked.apply(pixels)
    return (
        f"{clipped:.0%} of the image was clipped: input {info} holds {low:.3g} to {high:.3g}, and "
        f"{asked} gives {real.min():.3g} to {real.max():.3g}. Check --mean and --std."
    )


def implied_normalization(info: TensorInfo) -> Normalization:
    """What pixels stand for in a quantised 8-bit input that takes them as they are."""
    return Normalization((0 - real_range(info)[0] / info.scale,), (1 / info.scale,))


def real_range(info: TensorInfo) -> list[float]:
    """The least and the greatest number that a quantised tensor can stand for."""
    limits = np.iinfo(info.dtype)
    return [(end - info.zero_point) * info.scale for end in (limits.min, limits.max)]


def clipped_share(real: NDArray[Any], info: TensorInfo) -> float:
    low, high = real_range(info)
    return float(np.mean((real < low - info.scale) | (real > high + info.scale)))


@functools.lru_cache(16)
def _cannot_hold(info: TensorInfo, normalization: Normalization) -> bool:
    return clipped_share(_normalized(_LEVELS, normalization), info) >= NOTABLY_CLIPPED


def _normalized(pixels: NDArray[Any], normalization: Normalization) -> NDArray[np.float64]:
    """`_LEVELS` has one channel, which stands for as many as the normalisation has."""
    if pixels is _LEVELS:
        pixels = pixels.repeat(max(len(normalization.mean), len(normalization.std)), axis=2)
    return normalization.apply(pixels)


def _is_8_bit(info: TensorInfo) -> bool:
    return bool(info.scale) and info.dtype in (np.uint8, np.int8)


def _takes_16_bits(info: TensorInfo) -> bool:
    return info.dtype.kind in "iu" and not info.scale and np.iinfo(info.dtype).max >= 0xFFFF


def upright(image: Image) -> Image:
    from PIL import ExifTags, ImageOps

    try:
        image.load()
        turned = image.getexif().get(ExifTags.Base.Orientation, 1) != 1
        return (ImageOps.exif_transpose(image) or image) if turned else image
    except Exception as error:  # Pillow's decoders raise many types for damaged data.
        raise ValueError(f"the image cannot be decoded: {error}") from error


def layout_of(info: TensorInfo) -> Layout:
    batched = len(info.shape) > 2 and info.shape[0] == 1
    shape = info.shape[1:] if batched else info.shape
    if len(shape) == 3 and shape[2] in _MODES:
        return Layout(shape[0], shape[1], shape[2])
    if len(shape) == 3 and shape[0] in _MODES:
        return Layout(shape[1], shape[2], shape[0], channels_first=True)
    if len(shape) == 2 and min(shape) > 1:
        return Layout(shape[0], shape[1], 1)
    raise ValueError(
        f"it is an image, but input {info.name!r} has shape {list(info.shape)}, which is not "
        "that of one image. Give a .npy file."
    )


def _flattened(picture: Image, channels: int) -> Image:
    from PIL import Image

    if picture.has_transparency_data and channels != 4:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    return picture if picture.mode == _MODES[channels] else picture.convert(_MODES[channels])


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
        return pixels if info.dtype == np.uint8 else (pixels ^ 128).view(np.int8), formula

    normalization = asked or stated or Normalization()
    origin = "" if asked else " by the model's metadata" if stated else " by default"
    if info.dtype.kind == "f":
        return normalization.apply(pixels).astype(info.dtype), f"as {normalization}{origin}"
    if info.scale:
        real = normalization.apply(pixels)
        if asked:  # `_warning` speaks of clipping, and `quantize` would again for every picture.
            low, high = real_range(info)
            real = real.clip(low, high)
        return info.quantize(real), f"as {normalization}{origin}, quantised"
    if asked:
        raise ValueError(f"input {info} is not quantised, so a mean and std do not apply")
    if info.dtype.kind not in "iu":
        raise ValueError(f"input {info} cannot hold pixels. Give a .npy file.")
    return pixels.astype(info.dtype), "pixels unchanged"


@functools.lru_cache(16)
def _overrules(stated: Normalization | None, info: TensorInfo) -> bool:
    """Whether the metadata asks an 8-bit input for more than the pixels as they are.

    Such an input is usually quantised over the range of its pixels, so the two cancel out. A
    symmetric one is not.
    """
    if not (stated and info.scale) or _cannot_hold(info, stated):
        return False
    steps = (_normalized(_LEVELS, stated) - real_range(info)[0]) / info.scale
    return bool(np.abs(steps - _LEVELS).max() > 1.5)
