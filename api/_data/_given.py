"""What a user gives for a model's inputs, and which input each value is for. Nothing is read."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import TYPE_CHECKING, Any, NamedTuple, Union

from packcall._arguments import is_path
from packcall.runtime import TensorInfo

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from PIL.Image import Image

#: The value of one input: a path, "zeros" or "output:NAME", each of which may follow NAME=.
Given = Union[str, "os.PathLike[str]", "NDArray[Any]", "Image"]
#: The values of a run, in order or by the inputs' names or indices.
Givens = Union[Sequence[Given], Mapping[Any, Given]]
Inputs = Union[Given, Givens]

# Some image formats have no magic number, so these are never offered to Pillow.
RAW_SUFFIXES = (".raw", ".bin")
FED_BACK = "output:"


class Window(NamedTuple):
    """One part of a recording that is longer than a model's input."""

    path: str
    start: int  # In samples.
    share: float  # How much of the input it fills. Only the last window is padded.


def one_run(inputs: Sequence[Any]) -> Any:
    """Return the values of a run, which a verb takes one by one, in a list, or in a dict."""
    is_collection = len(inputs) == 1 and isinstance(inputs[0], (list, tuple, Mapping))
    return inputs[0] if is_collection else inputs


def values_of(given: Givens) -> list[Any]:
    return list(given.values() if isinstance(given, Mapping) else given)


def files_of(given: Givens, infos: Sequence[TensorInfo]) -> list[str]:
    """Return the files of a run. One that is missing, or is wrongly named, is refused."""
    values = [path] if (path := holds_all(given, infos)) else assign(given, infos) if given else []
    files = [os.fspath(x) for x in values if is_path(x) and not is_generated_input(x)]
    for each in files:
        os.stat(each)
    return files


def names_of(info: TensorInfo) -> list[str]:
    """Return what a user may call an input, the better name first."""
    return [name for name in (info.signature_name, info.name) if name] or [""]


def _split_name(argument: str, infos: Sequence[TensorInfo]) -> tuple[int | None, str]:
    """Split NAME=FILE into the input's position and the file. A plain FILE has no position."""
    if "=" not in argument or os.path.exists(argument):
        return None, argument
    for position, info in enumerate(infos):
        for name in *names_of(info), str(position):
            if argument.startswith(f"{name}="):
                return position, os.path.expanduser(argument[len(name) + 1 :])
    names = ", ".join(repr(names_of(info)[0]) for info in infos)
    raise ValueError(f"{argument} is neither a file nor NAME=FILE. The inputs are {names}.")


def suffix_of(value: Any) -> str:
    return os.path.splitext(value)[1].lower() if is_path(value) else ""


def holds_all(given: Givens, infos: Sequence[TensorInfo]) -> str | None:
    """Return the path of the one archive that has every input, if that is what was given."""
    if isinstance(given, Mapping) or len(given) != 1 or suffix_of(given[0]) != ".npz":
        return None
    position, path = _split_name(os.fspath(given[0]), infos)  # type: ignore[arg-type]
    return path if position is None else None


def assign(given: Givens, infos: Sequence[TensorInfo]) -> list[Any]:
    """Put the values in the model's order: the named where they say, the rest in the gaps."""
    if len(given) != len(infos):
        raise ValueError(
            "a run takes one file for each input, or one .npz with all of them. "
            f"There {'is 1 file' if len(given) == 1 else f'are {len(given)} files'} for "
            f"{', '.join(map(str, infos)) or 'a model without inputs'}."
        )
    placed: list[tuple[int | None, Any]]
    if isinstance(given, Mapping):
        placed = [(position_of(key, infos), value) for key, value in given.items()]
    else:
        placed = [_split_name(x, infos) if isinstance(x, str) else (None, x) for x in given]
    named: dict[int, Any] = {}
    for position, value in placed:
        if position in named:
            raise ValueError(f"input {infos[position].name!r} is given twice")
        if position is not None:
            named[position] = value
    unnamed = (value for position, value in placed if position is None)
    values = (named[i] if i in named else next(unnamed) for i in range(len(infos)))
    return [os.fspath(value) if is_path(value) else value for value in values]


def position_of(key: object, infos: Sequence[TensorInfo], noun: str = "input") -> int:
    for position, info in enumerate(infos):
        if str(key) in (*names_of(info), str(position)):
            return position
    names = ", ".join(repr(names_of(info)[0]) for info in infos)
    raise ValueError(f"the model has no {noun} {key!r}. The {noun}s are {names}.")


def is_generated_input(value: object) -> bool:
    """Return whether the value is `zeros` or `output:NAME`, and not a file that is called so."""
    is_word = isinstance(value, str) and (value == "zeros" or value.startswith(FED_BACK))
    return is_word and not os.path.exists(str(value))


def split_named(
    arguments: Sequence[Any], infos: Sequence[TensorInfo]
) -> tuple[list[str], list[Any]]:
    """Part the arguments of the form NAME=VALUE from the others."""
    is_named = [isinstance(x, str) and _split_name(x, infos)[0] is not None for x in arguments]
    parts = zip(arguments, is_named)
    return list(compress(arguments, is_named)), [each for each, named in parts if not named]
