"""The reader of a set that has a mask for each picture."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from packcall._data._arrays import map_npy
from packcall._data._folders import samples_among, walk
from packcall._data._images import open_image, upright
from packcall._data._samples import MASKS, Dataset, Sample, faulty, names_near, of_files, one_split
from packcall._files import check_regular, read_text

if TYPE_CHECKING:
    from numpy.typing import NDArray

VOID = 255  # A mask's mark for a pixel that has no class.

_COLOUR_MAPS = "labelmap.txt", "label_colors.txt", "*class_dict*.csv", "colors.txt"
_COLOUR = re.compile(r"(?<![\w.])(\d{1,3})[, \t]+(\d{1,3})[, \t]+(\d{1,3})(?![\w.])")
_VOC_VOID = 224, 224, 192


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
            mask = np.asarray(image)
        if mask.ndim == 2:
            return mask.astype(np.uint8) * VOID if mask.dtype == bool else mask
        spread = np.ptp(mask[..., :3], axis=2).max() if mask.shape[2] > 2 else 0
        if spread > (VOID // 4 if self.is_lossy else 0):
            raise ValueError(
                "it has colours, and not a class's index at each pixel. Put a labelmap.txt beside "
                "masks/, with a line such as road:128,64,128 for each class."
            )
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


def read_masks(path: Path, images: Path, masks: Path) -> Dataset:
    """Pair pictures and masks by their stems. A list in ImageSets/Segmentation may choose some."""

    def stem(file: str, folder: Path) -> str:
        return os.path.splitext(os.path.relpath(file, folder))[0].removesuffix("_mask")

    (found, notes), (marked, _) = (one_split(each, list(walk(each))) for each in (images, masks))
    if (listing := path / "ImageSets/Segmentation/val.txt").exists():
        wanted = set(read_text(listing).split())
        found, marked = ([x for x in each if Path(x).stem in wanted] for each in (found, marked))
        notes.append(f"The pictures are those of {listing}.")
    (pictures, left_out), by_stem = samples_among(found), {}
    for each in samples_among(marked)[0]:
        by_stem[stem(each, masks)] = each
    classes, colours, files = _colour_map(path)
    if not classes:
        classes, files = names_near(path, ("classes.txt", "labels.txt", "class_names.txt"))
    samples = []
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
