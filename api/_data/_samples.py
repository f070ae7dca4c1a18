"""What every reader of a labelled set gives."""

from __future__ import annotations

import functools
import itertools
import os
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Union

import numpy as np

from packcall._data._labels import read_labels
from packcall._files import check_regular, read_text

CLASSES, OBJECTS, MASKS = "classification", "detection", "segmentation"
SPLITS = "val", "valid", "validation", "test"
_MOST_KEPT = 100

Label = Union[int, str]


class Sample(NamedTuple):
    """A label is a class's name or id, a mask, or `Annotations`.

    One that must be read, or that is at fault, is a function, which gives it or raises.
    """

    name: str
    value: Any
    label: Any


def read_label(label: Any) -> Any:
    return label() if callable(label) else label


class Dataset(NamedTuple):
    name: str
    task: str
    samples: Iterable[Sample]
    size: int | None  # If it is None, the samples are a `Stream`.
    classes: Mapping[Label, str | None] = {}  # Each label that the set declares, and its name.
    uses: Mapping[Label, int] = {}  # How many samples or objects have each, if that is known.
    shapes: frozenset[str] = frozenset()  # What its objects have: masks, corners or keypoints.
    files: Sequence[str] = ()  # The files that describe it.
    has_files: bool = False  # Whether its samples may be files too, and are quick to list.
    left_out: Sequence[str] = ()  # Why each file that might be a sample is not.
    notes: Sequence[str] = ()
    is_subset: bool = False


class Stream:
    """Samples that can be read only once. Until `last_pass`, those that are read are kept."""

    def __init__(self, samples: Iterator[Sample]) -> None:
        self._rest = samples
        self._kept: deque[Sample] = deque()

    def __iter__(self) -> Iterator[Sample]:
        yield from list(self._kept)
        for sample in itertools.islice(self._rest, _MOST_KEPT - len(self._kept)):
            self._kept.append(sample)
            yield sample

    def last_pass(self) -> Iterator[Sample]:
        while self._kept:
            yield self._kept.popleft()
        yield from self._rest


def of_files(path: Path, task: str, samples: list[Sample], **more: Any) -> Dataset:
    if not samples:
        raise ValueError(f"{path} has no samples")
    if task == CLASSES:
        more["uses"] = Counter(each.label for each in samples if not callable(each.label))
        more.setdefault("classes", dict.fromkeys(more["uses"]))
    return Dataset(str(path), task, samples, len(samples), has_files=True, **more)


def faulty(why: str) -> Callable[[], Any]:
    """Return the label of a sample that cannot be scored."""
    return functools.partial(_refuse, why)


def _refuse(why: str) -> None:
    raise ValueError(why)


def class_of(label: Any) -> Label:
    """Read a label that is a name, a whole number of any type, or a one-hot row."""
    if isinstance(label, (str, int)):
        return int(label) if isinstance(label, bool) else label
    array = np.asarray(label)
    if array.dtype.kind in "SU":
        return str(array.astype(str).item())
    if array.size > 1 and (array == array.max()).sum() != 1:
        raise ValueError("its label is a row that marks no one class")
    if not np.isfinite(value := array.argmax() if array.size > 1 else array.item()):
        raise ValueError(f"its label is {value}")
    return int(value) if float(value).is_integer() else str(value)


def one_split(top: Path, files: Sequence[str]) -> tuple[list[str], list[str]]:
    """Keep the files of `val`, or else of `test`, if there is such a folder. Also return a note."""
    folders = [os.path.relpath(each, top).lower().split(os.sep)[:-1] for each in files]
    for split in SPLITS:
        kept = [each for each, parts in zip(files, folders) if split in parts]
        if kept and len(kept) < len(files):
            return kept, [f"Only the pictures in the folders called {split} were used."]
    return list(files), []


def listed_in(listing: Path, files: Sequence[str]) -> tuple[list[str], list[str]]:
    """Keep the files whose stems a split's list has. Also say which of its stems have no file."""
    stems = [line.split()[0] for line in read_text(listing).splitlines() if line.strip()]
    wanted, present = set(stems), {Path(each).stem for each in files}
    missing = [f"{listing} lists {x}, which has no file" for x in stems if x not in present]
    return [each for each in files if Path(each).stem in wanted], missing


def names_near(folder: Path, patterns: Sequence[str]) -> tuple[dict[int, str], list[str]]:
    """Find the file of a set's class names, in its folder or just above. Return them, and it."""
    folder = Path(os.path.abspath(folder))
    # From images/val, or from valid/images, the set's own folder is two steps up.
    steps = 2 if "images" in (folder.name, folder.parent.name) else 1
    for place in folder, *list(folder.parents)[:steps]:
        for pattern in patterns:
            if len(found := list(place.glob(pattern))) == 1:
                check_regular(found[0])
                return read_labels(found[0]).by_own_index(), [str(found[0])]
    return {}, []
