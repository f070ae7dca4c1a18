"""Finding files: the runs that a verb's arguments ask for, and the samples that a listing names."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from packcall._arguments import AmbiguityError, is_path
from packcall._data._arrays import windows_of
from packcall._data._given import (
    Givens,
    assign,
    files_of,
    holds_all,
    split_named,
    suffix_of,
    values_of,
)
from packcall.runtime import TensorInfo

_ARRAY_SUFFIXES = {".npy", ".npz", ".raw", ".bin", ".wav"}
_USUAL_PICTURES = {".jpg", ".jpeg", ".png", ".bmp"}
_NOT_PICTURES = {"BUFR", "GRIB", "HDF5", "MPEG"}  # Pillow knows them, but cannot decode them.
# People and tools leave these among samples. Any other file might be a sample that cannot be read.
_NOTES = {".txt", ".md", ".json", ".csv", ".xml", ".yaml", ".yml", ".html", ".names", ".cache"}
_HIDDEN = ".", "__MACOSX", "Thumbs.db", "desktop.ini"
_ENOUGH_NAMES = 20  # By which to find a listing's folder.
_MOST_FOLDERS = 200


class Case(NamedTuple):
    """The values for one run or, with none, a seed."""

    name: str
    given: Givens = ()
    seed: int = 0
    label: Any = None
    window: tuple[int, int] = (0, 1)  # Which part of a long recording it is, and of how many.
    fault: Exception | None = None  # Why it has no values, if a caller's `preprocess` refused it.

    @property
    def sample_name(self) -> str:
        """Its name, without the part that tells one window of a recording from another."""
        return self.name.rpartition(", window ")[0] or self.name


def is_sample(path: str) -> bool:
    """Return whether a file's name is that of a picture, an array or a recording."""
    suffix = os.path.splitext(path)[1].lower()
    return suffix in _USUAL_PICTURES or suffix in _ARRAY_SUFFIXES or suffix in _picture_suffixes()


def is_picture(path: str) -> bool:
    return is_sample(path) and suffix_of(path) not in _ARRAY_SUFFIXES


@functools.cache
def _picture_suffixes() -> set[str]:
    from PIL import Image

    known = Image.registered_extensions()
    readable = Image.OPEN.keys() - _NOT_PICTURES
    return {suffix for suffix, kind in known.items() if kind in readable}


def samples_among(files: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the samples among files, and why each file that might be one is left out.

    An array beside a picture of its name is a training tool's cache of that picture.
    """
    pictures = {os.path.splitext(each)[0] for each in files if is_picture(each)}
    samples, left_out = [], []
    for each in files:
        stem, suffix = os.path.splitext(each)
        if is_sample(each):
            samples += [] if suffix == ".npy" and stem in pictures else [each]
        elif suffix.lower() not in _NOTES and not re.match("README|LICEN", os.path.basename(each)):
            left_out.append(f"{each}: packcall reads no such files")
    return samples, left_out


def walk(folder: str | Path, above: tuple[str, ...] = ()) -> Iterator[str]:
    """Yield a folder's files in order. Hidden ones, being other programs' notes, are not."""
    if (real := os.path.realpath(folder)) in above:
        return  # A link back up would give the same inputs many times.
    for entry in sorted(os.scandir(folder), key=lambda each: _by_number(each.name)):
        if not entry.name.startswith(_HIDDEN):
            path = entry.path.removeprefix("./")
            yield from walk(path, (*above, real)) if entry.is_dir() else [path]


def _by_number(name: str) -> list[Any]:
    """Frame 2 comes before frame 10."""
    return [(len(x), x) if i % 2 else x for i, x in enumerate(re.split("([0-9]+)", name))]


def find_cases(
    arguments: Sequence[Any], infos: Sequence[TensorInfo]
) -> tuple[list[Case], list[str]]:
    """Return the cases of files, folders and values, and why any file in a folder was left out.

    For a model of several inputs, a case is an archive, a tuple or a dict, or all the arguments.
    If all inputs but one are given as NAME=VALUE, those serve every case.
    """
    fixed, others = split_named(arguments, infos)
    if others and len(fixed) == len(infos) - 1:
        arguments = others
    else:
        fixed = []
    is_single = len(infos) - len(fixed) == 1
    values: list[Any] = []
    left_out = []
    for argument in arguments:
        if not (is_path(argument) and os.path.isdir(argument)):
            values += argument if isinstance(argument, list) else [argument]
            continue
        samples, unread = samples_among(list(walk(Path(argument))))
        usable = [each for each in samples if is_single or suffix_of(each) == ".npz"]
        if not usable:
            kinds = "images or arrays" if is_single else ".npz files"
            raise ValueError(f"the folder {argument} has no {kinds}")
        values += usable
        left_out += unread
        left_out += (f"{x}: the model has several inputs" for x in sorted({*samples} - {*usable}))
    if not values:
        raise ValueError("the list of inputs is empty")
    separate = is_single or all(map(_is_whole_run, values))
    runs = [x if isinstance(x, (tuple, Mapping)) else [x] for x in values] if separate else [values]
    cases = [Case(name_of(x, i), [*x, *fixed] if fixed else x) for i, x in enumerate(runs)]
    for case in cases:
        files_of(case.given, infos)
    return cases, left_out


def _is_whole_run(value: Any) -> bool:
    if is_path(value):
        return suffix_of(value) == ".npz" and os.path.exists(value)
    return isinstance(value, (tuple, Mapping))


def name_of(run: Givens, position: int) -> str:
    return " ".join(map(os.fspath, filter(is_path, values_of(run)))) or f"input {position}"


def in_windows(cases: Iterable[Case], infos: Sequence[TensorInfo]) -> Iterator[Case]:
    """Yield the cases, with one for each window of a recording that is longer than its input."""
    for case in cases:
        has_sound = ".wav" in map(suffix_of, values_of(case.given))
        values = assign(case.given, infos) if has_sound and not holds_all(case.given, infos) else []
        sounds = [i for i, x in enumerate(values) if suffix_of(x) == ".wav" and os.path.isfile(x)]
        windows = windows_of(values[sounds[0]], infos[sounds[0]]) if len(sounds) == 1 else []
        for number, window in enumerate(windows):
            given = {**dict(enumerate(values)), sounds[0]: window}
            name = f"{case.name}, window {number + 1} of {len(windows)}"
            yield case._replace(name=name, given=given, window=(number, len(windows)))
        if not windows:
            yield case


def locate(listing: Path, names: Sequence[str], must_find: bool = True) -> list[str]:
    """Return the files that a listing names, which may have been written on another machine.

    One rule serves the whole listing: a folder near it, and how many of the last parts of each name
    lie below that folder. A name may have backslashes, and may lack its extension.
    """
    parts = [_parts(name, listing.parent) for name in names]
    probes = parts[:: max(len(parts) // _ENOUGH_NAMES, 1)]
    distinct, deepest = len(set(map(tuple, parts))), max(map(len, parts), default=0)
    depths = [n for n in range(deepest, 0, -1) if len({tuple(x[-n:]) for x in parts}) == distinct]
    finder = _Finder()

    def found(folder: Path, depth: int) -> int:
        return sum(_is_file(finder.find(folder, each[-depth:])) for each in probes)

    for folders in _usual_folders(listing), _other_folders(listing.parent):
        counts = {(folder, depth): found(folder, depth) for folder in folders for depth in depths}
        if most := max(counts.values(), default=0):
            best = sorted((x for x in counts if counts[x] == most), key=lambda rule: -rule[1])
            (folder, depth), rivals = best[0], [x for x, n in best[1:] if n == best[0][1]]
            if rivals and folder not in _usual_folders(listing):
                raise AmbiguityError(
                    f"{listing} names files that are both in {folder} and in {rivals[0]}, such as "
                    f"{names[0]}. Move it into the folder that it is about."
                )
            return [finder.find(folder, each[-depth:]) for each in parts]
    if names and must_find:
        raise ValueError(
            f"{listing} names files that are not beside it or near it, such as {names[0]}"
        )
    return []


def _parts(name: str, folder: Path) -> list[str]:
    is_from_windows = "\\" in name and not os.path.lexists(folder / name)
    return (name.replace("\\", "/") if is_from_windows else name).split("/")


def _is_file(path: str) -> bool:
    """A pipe counts, so that reading it can name it."""
    return os.path.exists(path) and not os.path.isdir(path)


def _usual_folders(listing: Path) -> list[Path]:
    here, split = listing.parent, listing.stem.rpartition("_")[2]
    near = (x / each for x in (here, here / "..") for each in ("images", split, f"images/{split}"))
    return [
        each for each in (here, here / listing.stem, *near, here / "..", Path()) if each.is_dir()
    ]


def _other_folders(top: Path) -> Iterator[Path]:
    """Yield the folders that are one or two steps below."""
    for count, folder in enumerate(x for pattern in ("*/", "*/*/") for x in top.glob(pattern)):
        if count < _MOST_FOLDERS and folder.is_dir():
            yield folder


class _Finder:
    """Gives a name without an extension the one of the sample that is called so."""

    def __init__(self) -> None:
        self._by_stem: dict[str, dict[str, str]] = {}

    def find(self, folder: Path, parts: Sequence[str]) -> str:
        path = os.path.join(folder, "/".join(parts)).removeprefix("./")
        if is_sample(path) or os.path.isfile(path):
            return path
        parent = os.path.dirname(path)
        if parent not in self._by_stem:
            names = sorted(os.listdir(parent or ".")) if os.path.isdir(parent or ".") else []
            samples, _ = samples_among([os.path.join(parent, each) for each in names])
            self._by_stem[parent] = {os.path.splitext(each)[0]: each for each in samples}
        return self._by_stem[parent].get(path, path)
