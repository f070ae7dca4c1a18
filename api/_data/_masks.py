"""The reader of a set that has a mask for each picture."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from packcall._arguments import AmbiguityError
from packcall._data._arrays import map_npy
from packcall._data._folders import samples_among, walk
from packcall._data._images import open_image, upright
from packcall._data._samples import (
    MASKS,
    Dataset,
    Sample,
    faulty,
    listed_in,
    names_near,
    of_files,
    one_split,
)
from packcall._files import check_regular, read_text

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from PIL.Image import Image

VOID = 255  # A mask's mark for a pixel that has no class.

_COLOUR_MAPS = "labelmap.txt", "label_colors.txt", "*class_dict*.csv", "colors.txt"
_COLOUR = re.compile(r"(?<![\w.])(\d{1,3})[, \t]+(\d{1,3})[, \t]+(\d{1,3})(?![\w.])")
_VOC_VOID, _BLACK, _WHITE = (224, 224, 192), (0, 0, 0), (255, 255, 255)
_ENOUGH_MASKS = 50
_HOW = "Put a labelmap.txt beside masks/, with a line such as road:128,64,128 for each class."


class MaskFile(NamedTuple):
    """A mask's palette indices or grey levels are its labels, unless the set maps its colours."""

    path: str
    colours: Sequence[tuple[int, ...]] = ()  # That of each label.

    def __call__(self) -> NDArray[Any]:
        check_regular(self.path)
        try:
            return self._read()
        except ValueError as error:
            raise ValueError(f"its mask {self.path}: {error}") from None

    @property
    def is_lossy(self) -> bool:
        return self.path.lower().endswith((".jpg", ".jpeg"))

    def _read(self) -> NDArray[Any]:
        if self.path.lower().endswith(".npy"):
            return map_npy(self.path).squeeze()
        with open_image(self.path) as opened:
            image, _ = upright(opened)
            if self.colours and image.mode in ("P", "RGB", "RGBA"):
                return self._labels_of(np.asarray(image.convert("RGB")))
            mask = np.asarray(image.convert("L") if _is_black_and_white(image) else image)
        if mask.ndim == 2:
            return mask.astype(np.uint8) * VOID if mask.dtype == bool else mask
        if mask.shape[2] in (2, 4) and np.ptp(mask[..., -1]) and not np.ptp(mask[..., :-1]):
            return mask[..., -1]  # Only its transparency varies.
        spread = np.ptp(mask[..., :3], axis=2).max() if mask.shape[2] > 2 else 0
        if spread > (VOID // 4 if self.is_lossy else 0):
            raise ValueError(f"it has colours, and not a class's index at each pixel. {_HOW}")
        return mask[..., 0]

    def _labels_of(self, pixels: NDArray[np.uint8]) -> NDArray[Any]:
        weights = np.array([1 << 16, 1 << 8, 1], np.int32)
        codes, known = pixels @ weights, np.array([*self.colours, _VOC_VOID]) @ weights
        order = np.argsort(known, kind="stable")
        labels = order[np.searchsorted(known[order], codes).clip(max=len(known) - 1)]
        if (is_unknown := known[labels] != codes).any():
            colour = ",".join(map(str, pixels[is_unknown][0]))
            raise ValueError(f"it has the colour {colour}, which the set's map lacks")
        return np.where(labels == len(self.colours), VOID, labels)


def _palette(image: Image) -> dict[int, tuple[int, ...]]:
    """Return the colour of each index that an image uses, if it has a palette."""
    colours: Any = image.getcolors() if image.mode == "P" else ()
    entries = image.getpalette() or []
    return {index: tuple(entries[3 * index : 3 * index + 3]) for _, index in colours}


def _is_black_and_white(image: Image) -> bool:
    """Return whether a palette's indices are only a way to store black and white."""
    used = _palette(image)
    return {*used.values()} <= {_BLACK, _WHITE} and not used.items() <= {(0, _BLACK), (1, _WHITE)}


def _check_one_palette(masks: Sequence[str]) -> None:
    """An optimiser gives each file its own palette, whose indices are then no classes."""
    colours: dict[int, tuple[int, ...]] = {}
    for each in masks[:: len(masks) // _ENOUGH_MASKS + 1]:
        used = {}
        with contextlib.suppress(OSError, ValueError):  # Scoring names a mask that is at fault.
            check_regular(each)
            with open_image(each) as image:
                used = {} if _is_black_and_white(image) else _palette(image)
        if any(colours.setdefault(index, colour) != colour for index, colour in used.items()):
            raise AmbiguityError(f"the palette of {each} is not that of the other masks. {_HOW}")


def read_masks(path: Path, images: Path, masks: Path) -> Dataset:
    """Pair pictures and masks by their stems. A list in ImageSets/Segmentation may choose some."""

    def stem(file: str, folder: Path) -> str:
        return os.path.splitext(os.path.relpath(file, folder))[0].removesuffix("_mask")

    (found, notes), (marked, _) = (one_split(each, list(walk(each))) for each in (images, masks))
    missing: list[str] = []
    if (listing := path / "ImageSets/Segmentation/val.txt").exists():
        (found, missing), (marked, _) = (listed_in(listing, each) for each in (found, marked))
        notes.append(f"The pictures are those of {listing}.")
    (pictures, left_out), by_stem = samples_among(found), {}
    for each in samples_among(marked)[0]:
        by_stem[stem(each, masks)] = each
    classes, colours, files = _colour_map(path)
    if not classes:
        classes, files = names_near(path, ("classes.txt", "labels.txt", "class_names.txt"))
    if not colours:
        _check_one_palette(list(by_stem.values()))
    samples, left_out = [], left_out + missing
    for each in pictures:
        mask = by_stem.get(stem(each, images))
        label = MaskFile(mask, colours) if mask else faulty(f"it has no mask in {masks}")
        samples.append(Sample(each, each, label))
    paired = {stem(each, images) for each in pictures}
    left_out += (f"{x}: its picture is missing" for key, x in by_stem.items() if key not in paired)
    return of_files(
        path, MASKS, samples, classes=classes, files=files, left_out=left_out, notes=notes
    )


def _colour_map(path: Path) -> tuple[dict[int, str], list[tuple[int, ...]], list[str]]:
    """Read lines that each have a class's name and its red, green and blue, in either order."""
    for file in (each for pattern in _COLOUR_MAPS for each in path.glob(pattern)):
        lines = (x for x in read_text(file).splitlines() if not x.startswith("#"))
        if found := list(filter(None, map(_COLOUR.search, lines))):
            names = ((x.string[: x.start()] or x.string[x.end() :]).strip(" \t,:") for x in found)
            return dict(enumerate(names)), [tuple(map(int, x.groups())) for x in found], [str(file)]
    return {}, [], []
