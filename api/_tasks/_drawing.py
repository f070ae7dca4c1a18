"""The colours and the lettering with which findings are drawn."""

from __future__ import annotations

import colorsys
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from PIL.Image import Image


def colour(index: int) -> tuple[int, int, int]:
    """Hues a golden angle apart stay distinct, however many there are."""
    red, green, blue = colorsys.hsv_to_rgb((0.58 + index * 0.381966) % 1, 0.85, 0.85)
    return round(255 * red), round(255 * green), round(255 * blue)


def pen_width(image: Image) -> int:
    return max(2, round(max(image.size) / 300))


def tint(image: Image, mask: NDArray[Any], index: int) -> None:
    """Lay a class's colour over the pixels of a mask, which is resized to the image."""
    from PIL import Image

    opacity = Image.fromarray(mask.astype(np.uint8) * 128)
    image.paste(colour(index), mask=opacity.resize(image.size, Image.Resampling.NEAREST))


def write_on(image: Image, left: float, top: float, text: str, index: int) -> int:
    """Write on a patch of a class's colour, kept inside the picture. Return the patch's height."""
    from PIL import ImageDraw, ImageFont

    pen, font = ImageDraw.Draw(image), ImageFont.load_default(8 * pen_width(image))
    _, _, width, height = (int(each) + 3 for each in pen.textbbox((0, 0), text, font))
    left, top = max(min(left, image.width - width), 0), max(min(top, image.height - height), 0)
    red, green, blue = colour(index)
    pen.rectangle((left, top, left + width, top + height), (red, green, blue))
    pen.text((left + 2, top), text, "black" if 3 * red + 6 * green + blue > 1300 else "white", font)
    return height
