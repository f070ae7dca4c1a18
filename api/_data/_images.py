"""Opening a picture and bringing it to the size of a model's input, by a `Recipe`.

The picture is turned upright, laid over white where it is transparent, and resized. That gives
pixels from 0 to 255, which `_encoding` turns into the input's numbers. Only an input of plain wide
integers takes 16-bit pixels as they are. Pillow is imported at first use.
"""

from __future__ import annotations

import math
import sys
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import numpy as np

from packcall.results._document import Recipe
from packcall.runtime import TensorInfo
from packcall.runtime._model._metadata import Normalization

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from PIL.Image import Image

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_WIDENED = ("I", "PNG"), ("I", "PPM")  # Pillow gives their 16 bits as 32.
_BARS = 114  # The grey of a letterbox, as YOLO's models were trained with.
_ORIENTATION = 0x0112  # EXIF's tag.


class NotAnImageError(ValueError):
    """The file is in no format that Pillow knows."""


class Layout(NamedTuple):
    height: int
    width: int
    channels: int
    channels_first: bool = False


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
    orientation: int = 1  # The EXIF tag by which the stored pixels were turned upright.

    @classmethod
    def whole(cls, size: tuple[int, int]) -> Frame:
        return cls(*size, 0, 0, *size)

    @classmethod
    def of(cls, size: tuple[int, int], wanted: tuple[int, int], resize: str, crop: float) -> Frame:
        """Resize to whole pixels, and then crop or pad by whole pixels, as training does."""
        if resize == "stretch":
            return cls.whole(size)
        if resize == "crop":
            scale = max(math.floor(to / crop + 1e-6) / side for to, side in zip(wanted, size))
            resized = [math.floor(side * scale + 1e-6) for side in size]
            starts = [round((side - to) / 2) for side, to in zip(resized, wanted)]
        else:
            scale = min(to / side for to, side in zip(wanted, size))
            resized = [max(round(side * scale), 1) for side in size]
            starts = [-((to - side) // 2) for side, to in zip(resized, wanted)]
        ends = [start + to for start, to in zip(starts, wanted)]
        edges = (x * side / new for x, side, new in zip(starts + ends, size * 2, resized * 2))
        return cls(*size, *edges)  # type: ignore[arg-type]

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    @property
    def window(self) -> tuple[float, float, float, float]:
        return self.left, self.top, self.right, self.bottom

    def to_original(self, points: NDArray[Any]) -> NDArray[Any]:
        """Turn pairs of x and y, in fractions of the input, into pixels of the original."""
        start, end = np.array(self.window[:2]), np.array(self.window[2:])
        return np.asarray(start + points * (end - start))


class Pixels(NamedTuple):
    """A picture at an input's size, as height x width x channels."""

    values: NDArray[Any]
    frame: Frame
    was_deep: bool  # Whether the file had 16 bits a channel.


def is_image(value: object) -> bool:
    """Nobody holds an image unless Pillow has been imported."""
    if "PIL.Image" not in sys.modules:
        return False
    from PIL.Image import Image  # This waits for any other thread that is still importing it.

    return isinstance(value, Image)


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


def upright(image: Image) -> tuple[Image, int]:
    """Decode a picture and turn it as a viewer would. Return it with its EXIF orientation."""
    from PIL import ImageOps

    try:
        image.load()
        orientation = image.getexif().get(_ORIENTATION, 1)
        return image if orientation == 1 else ImageOps.exif_transpose(image) or image, orientation
    except Exception as error:  # Pillow's decoders raise many types for damaged data.
        raise ValueError(f"the image cannot be decoded: {error}") from error


def as_shown(image: Image) -> Image:
    """Return a copy of the picture as a viewer shows it, to draw on."""
    return _flattened(_to_8_bits(upright(image)[0], _is_deep(image)), 3).copy()


def as_image(array: NDArray[Any]) -> Image | None:
    """Return an array as an image, if it is uint8 and has a picture's shape."""
    from PIL import Image

    layout = layout_of(array.shape) if array.dtype == np.uint8 else None
    if not layout or array.size != math.prod(layout[:3]):
        return None
    if layout.channels_first:
        array = array.reshape(layout.channels, layout.height, -1).transpose(1, 2, 0)
    pixels = array.reshape(layout[:3] if layout.channels > 1 else layout[:2])
    return Image.fromarray(np.ascontiguousarray(pixels))


def layout_of(shape: tuple[int, ...]) -> Layout | None:
    """Return how a tensor of this shape holds a picture, or a batch of them, if it can."""
    is_batched = len(shape) == 4 or (len(shape) == 3 and abs(shape[0]) == 1)
    shape = shape[1:] if is_batched else shape
    if len(shape) == 3 and shape[2] in _MODES:
        return Layout(shape[0], shape[1], shape[2])
    if len(shape) == 3 and shape[0] in _MODES:
        return Layout(shape[1], shape[2], shape[0], channels_first=True)
    return Layout(shape[0], shape[1], 1) if len(shape) == 2 and min(shape) > 1 else None


def checked_layout(info: TensorInfo) -> Layout:
    if not (layout := layout_of(info.shape)):
        raise ValueError(
            f"it is an image, but input {info.name!r} has shape {list(info.shape)}, which is not "
            "that of one image. Give a .npy file."
        )
    return layout


def resized(image: Image, info: TensorInfo, recipe: Recipe) -> Pixels:
    """Decode a picture, and bring it to the input's size and number of channels."""
    from PIL import Image

    is_deep, layout = _is_deep(image), checked_layout(info)
    is_narrowed = not is_deep and ";16" in str(getattr(image, "tile", ""))[:300]
    is_narrowed &= image.format != "BMP"
    image, orientation = upright(image)
    size = layout.width, layout.height
    frame = Frame.of(image.size, size, recipe.resize, recipe.crop)._replace(orientation=orientation)
    if (is_deep or is_narrowed) and takes_16_bits(info):
        if is_narrowed:
            raise ValueError("Pillow reads only 8 of a colour image's 16 bits. Give a .npy file.")
        grey = _fitted(Image.fromarray(np.asarray(image, np.float32)), frame, size, recipe, 0)
        values = np.rint(grey).clip(0, 0xFFFF).repeat(layout.channels, axis=2).astype(np.uint16)
    else:
        flat = _flattened(_to_8_bits(image, is_deep), layout.channels)
        values = _fitted(flat, frame, size, recipe, _BARS)
    return Pixels(values, frame, is_deep or is_narrowed)


def _fitted(
    image: Image, frame: Frame, size: tuple[int, int], recipe: Recipe, bars: int
) -> NDArray[Any]:
    (width, height), window = size, frame.window
    across, down = width / (frame.right - frame.left), height / (frame.bottom - frame.top)
    inner = round(frame.width * across), round(frame.height * down)
    if inner[0] >= width and inner[1] >= height:
        box = frame.left, frame.top, min(window[2], image.width), min(window[3], image.height)
        return _scaled(image, size, box, recipe.filter)
    left, top = round(-frame.left * across), round(-frame.top * down)
    pixels = _scaled(image, inner, (0, 0, *image.size), recipe.filter)
    padded = np.full((height, width, pixels.shape[2]), bars, pixels.dtype)
    padded[top : top + inner[1], left : left + inner[0]] = pixels
    return padded


def _scaled(
    image: Image, size: tuple[int, int], box: tuple[float, float, float, float], name: str
) -> NDArray[Any]:
    """Pillow's filters widen as they shrink a picture. `linear` reads only the nearest four."""
    from PIL import Image

    if name == "linear" and (box[2] - box[0] > size[0] or box[3] - box[1] > size[1]):
        return _interpolated(np.asarray(image).reshape(image.height, image.width, -1), size, box)
    if image.size != size or box != (0, 0, *size):
        method = Image.Resampling["BILINEAR" if name == "linear" else name.upper()]
        image = image.resize(size, method, box)
    return np.asarray(image).reshape(size[1], size[0], -1)


def _interpolated(
    pixels: NDArray[Any], size: tuple[int, int], box: tuple[float, float, float, float]
) -> NDArray[Any]:
    """Pillow's `transform` does this too, but rounds down, which moved a detector's mAP by 0.5."""
    values = pixels
    for axis, start, end, count in (0, box[1], box[3], size[1]), (1, box[0], box[2], size[0]):
        last = values.shape[axis] - 1
        centres = (start + (np.arange(count) + 0.5) * (end - start) / count - 0.5).clip(0, last)
        before = centres.astype(np.intp)
        shares = (centres - before).astype(np.float32)[:, None]
        after = values.take(np.minimum(before + 1, last), axis)
        values = values.take(before, axis).astype(np.float32, copy=False)
        values += (after - values) * (
            shares.repeat(pixels.shape[2], 1) if axis else shares[:, None]
        )
    return (values + 0.5).astype(np.uint8) if pixels.dtype == np.uint8 else values


def shortest(normalization: Normalization) -> Normalization:
    """Write a mean or a std once, if every channel has the same."""
    both = normalization.mean, normalization.std
    return Normalization(*(each[:1] if len(set(each)) == 1 else each for each in both))


def takes_16_bits(info: TensorInfo) -> bool:
    return info.dtype.kind in "iu" and not info.scale and np.iinfo(info.dtype).max >= 0xFFFF


def _is_deep(image: Image) -> bool:
    return image.mode.startswith("I;16") or (image.mode, image.format) in _WIDENED


def _flattened(picture: Image, channels: int) -> Image:
    from PIL import Image

    if picture.has_transparency_data and channels != 4:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    return picture if picture.mode == _MODES[channels] else picture.convert(_MODES[channels])


def _to_8_bits(picture: Image, is_deep: bool) -> Image:
    """Scale 16-bit grey, which Pillow's own conversion would clip to white."""
    from PIL import Image

    if not (picture.mode == "F" or picture.mode.startswith("I")):
        return picture
    grey = np.asarray(picture)
    if not is_deep:
        raise ValueError(
            f"its {grey.dtype.name} pixels have no agreed range. "
            "Save it with 8 or 16 bits a channel, or as a .npy file."
        )
    scaled = Image.fromarray(np.rint(grey / 257).astype(np.uint8))
    if "transparency" in picture.info:
        scaled.putalpha(Image.fromarray(grey != picture.info["transparency"]))
    return scaled
