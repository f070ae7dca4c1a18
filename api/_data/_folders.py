"""The runs that a verb's arguments ask for, where each may be a file, a folder or a value."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from packcall._data._given import Givens, assign, check_files, is_path, split_named
from packcall._data._images import as_shown, open_image
from packcall._data._inputs import Input
from packcall.runtime import TensorInfo

if TYPE_CHECKING:
    from PIL.Image import Image

_ARRAY_SUFFIXES = {".npy", ".npz", ".raw", ".bin", ".wav"}
_NOT_PICTURES = {"BUFR", "GRIB", "HDF5", "MPEG"}  # Pillow knows them, but cannot decode them.
_SKIPPED_SHOWN = 5


class Case(NamedTuple):
    """The values for one run or, with none, a seed."""

    name: str
    given: Givens = ()
    seed: int = 0


class Skipped:
    """The cases that could not be read. They are named and counted, unless none is left."""

    def __init__(self, total: int | None) -> None:
        self._total = total
        self.by_position: dict[int, str] = {}

    @property
    def reasons(self) -> list[str]:
        return list(self.by_position.values())

    def add(self, position: int, error: Exception) -> None:
        if self._total is not None and self._total <= 1:
            raise error
        is_named = isinstance(error, OSError) and error.filename
        reason = f"{error.filename}: {error.strerror}" if is_named else str(error)  # type: ignore[attr-defined]
        self.by_position[position] = reason
        if len(self.by_position) == self._total:
            raise ValueError(f"no input can be used. {self.reasons[0]}")

    def warnings(self, total: int | None = None) -> list[str]:
        shown = " ".join(f"{each.rstrip('.')}." for each in self.reasons[:_SKIPPED_SHOWN])
        more = " --json has them all." * (len(self.reasons) > _SKIPPED_SHOWN)
        of = f"{len(self.reasons)} of {total or self._total} inputs"
        return [f"{of} could not be used. {shown}{more}"] * bool(self.reasons)


def picture_in(infos: Sequence[TensorInfo], given: Givens, inputs: Sequence[Input]) -> Image | None:
    """A copy of the original of a run's first picture."""
    for value, each in zip(assign(given, infos) if len(given) == len(infos) else (), inputs):
        if each.frame:
            with open_image(value) if is_path(value) else contextlib.nullcontext(value) as image:
                return as_shown(image)
    return None


def find_cases(
    arguments: Sequence[Any], infos: Sequence[TensorInfo]
) -> tuple[list[Case], list[str]]:
    """Return the cases, and warnings about what was left out.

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
    warnings = []
    for argument in arguments:
        if not (is_path(argument) and os.path.isdir(argument)):
            values += argument if isinstance(argument, list) else [argument]
            continue
        suffixes = input_suffixes() if is_single else {".npz"}
        found = list(walk(os.fspath(argument)))
        usable = [path for path in found if Path(path).suffix.lower() in suffixes]
        kinds = "images or arrays" if is_single else ".npz files"
        if not usable:
            raise ValueError(f"the folder {argument} has no {kinds}")
        if others := sorted(set(found) - set(usable)):
            warnings.append(
                f"Only the {kinds} in {argument} were used, which leaves out {len(others)} of "
                f"{len(found)} files, such as {others[0]}."
            )
        values += usable
    if not values:
        raise ValueError("the list of inputs is empty")
    separate = is_single or all(map(_is_whole_run, values))
    runs = [x if isinstance(x, (tuple, Mapping)) else [x] for x in values] if separate else [values]
    cases = [Case(_name(x, i), [*x, *fixed] if fixed else x) for i, x in enumerate(runs)]
    for case in cases:
        check_files(infos, case.given)
    return cases, warnings


def _is_whole_run(value: Any) -> bool:
    if is_path(value):
        return os.fspath(value).lower().endswith(".npz") and os.path.exists(value)
    return isinstance(value, (tuple, Mapping))


def _name(run: Givens, position: int) -> str:
    values: Any = run.values() if isinstance(run, Mapping) else run
    return " ".join(map(os.fspath, filter(is_path, values))) or f"input {position}"


@functools.cache
def input_suffixes() -> set[str]:
    from PIL import Image

    known = Image.registered_extensions()
    readable = Image.OPEN.keys() - _NOT_PICTURES
    return _ARRAY_SUFFIXES | {suffix for suffix, kind in known.items() if kind in readable}


def walk(folder: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    """Hidden files and folders are other programs' notes. An unreadable folder is an error."""
    if (real := os.path.realpath(folder)) in above:
        return  # A link back up would give the same inputs many times.
    for path in sorted(Path(folder).iterdir(), key=_by_number):
        if not path.name.startswith((".", "__MACOSX", "Thumbs.db", "desktop.ini")):
            yield from walk(str(path), (*above, real)) if path.is_dir() else [str(path)]


def _by_number(path: Path) -> list[Any]:
    """Frame 2 comes before frame 10."""
    return [(len(x), x) if i % 2 else x for i, x in enumerate(re.split("([0-9]+)", path.name))]
