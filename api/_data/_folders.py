"""The runs that a verb's arguments ask for, where each may be a file, a folder or a value."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from packcall._data._inputs import Givens, check_files, is_path
from packcall.runtime import TensorInfo

_ARRAY_SUFFIXES = {".npy", ".npz", ".raw", ".bin"}
_NOT_PICTURES = {"BUFR", "GRIB", "HDF5", "MPEG"}  # Pillow knows them, but cannot decode them.


class Case(NamedTuple):
    """The values for one run or, with none, a seed."""

    name: str
    given: Givens = ()
    seed: int = 0


def find_cases(
    arguments: Sequence[Any], infos: Sequence[TensorInfo]
) -> tuple[list[Case], list[str]]:
    """Return the cases, and warnings about what was left out.

    For a model of several inputs, a case is an archive, a tuple or a dict, or all the arguments.
    """
    values: list[Any] = []
    warnings = []
    for argument in arguments:
        if not (is_path(argument) and os.path.isdir(argument)):
            values += argument if isinstance(argument, list) else [argument]
            continue
        suffixes = _input_suffixes() if len(infos) == 1 else {".npz"}
        found = list(_walk(os.fspath(argument)))
        usable = [path for path in found if Path(path).suffix.lower() in suffixes]
        kinds = "images or arrays" if len(infos) == 1 else ".npz files"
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
    separate = len(infos) == 1 or all(map(_is_whole_run, values))
    runs = [x if isinstance(x, (tuple, Mapping)) else [x] for x in values] if separate else [values]
    for run in runs:
        check_files(infos, run)
    return [Case(_name(run, position), run) for position, run in enumerate(runs)], warnings


def _is_whole_run(value: Any) -> bool:
    if is_path(value):
        return os.fspath(value).lower().endswith(".npz") and os.path.exists(value)
    return isinstance(value, (tuple, Mapping))


def _name(run: Givens, position: int) -> str:
    values: Any = run.values() if isinstance(run, Mapping) else run
    return " ".join(map(os.fspath, filter(is_path, values))) or f"input {position}"


def _input_suffixes() -> set[str]:
    from PIL import Image

    known = Image.registered_extensions()
    readable = Image.OPEN.keys() - _NOT_PICTURES
    return _ARRAY_SUFFIXES | {suffix for suffix, kind in known.items() if kind in readable}


def _walk(folder: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    """Hidden files and folders are other programs' notes. An unreadable folder is an error."""
    if (real := os.path.realpath(folder)) in above:
        return  # A link back up would give the same inputs many times.
    for path in sorted(Path(folder).iterdir()):
        if not path.name.startswith("."):
            yield from _walk(str(path), (*above, real)) if path.is_dir() else [str(path)]
