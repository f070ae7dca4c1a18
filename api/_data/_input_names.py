"""Which file, or which array of an archive, is for which of a model's inputs."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from packcall.runtime.tflite import TensorInfo


def is_archive(path: str) -> bool:
    return Path(path).suffix.lower() == ".npz"


def holds_all(files: Sequence[str], infos: Sequence[TensorInfo]) -> bool:
    return len(files) == 1 and is_archive(files[0]) and _split_name(files[0], infos)[0] is None


def names_of(info: TensorInfo) -> list[str]:
    """What a user may call an input, the better name first."""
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


def assign(files: Sequence[str], infos: Sequence[TensorInfo]) -> list[str]:
    """Put the files in the model's order: the named where they say, the rest in the gaps."""
    if len(files) != len(infos):
        raise ValueError(
            "a run takes one file for each input, or one .npz with all of them. "
            f"There {'is 1 file' if len(files) == 1 else f'are {len(files)} files'} for "
            f"{', '.join(map(str, infos)) or 'a model without inputs'}."
        )
    named: dict[int, str] = {}
    unnamed = []
    for argument in files:
        position, path = _split_name(argument, infos)
        if position is None:
            unnamed.append(path)
        elif position in named:
            raise ValueError(f"input {infos[position].name!r} is given twice")
        else:
            named[position] = path
    return [named[i] if i in named else unnamed.pop(0) for i in range(len(infos))]


def choose_keys(
    keys: list[str], infos: Sequence[TensorInfo], others: Sequence[TensorInfo]
) -> list[str]:
    """Match arrays to inputs. Other names are not matched by order, which could swap two."""
    by_name = [next((n for n in names_of(info) if n in keys), names_of(info)[0]) for info in infos]
    by_order = [f"arr_{position}" for position in range(len(infos))]
    if set(by_name) <= set(keys):
        return by_name
    if set(by_order) == set(keys):
        return by_order
    if len(keys) == len(infos) == 1:
        if any(keys[0] in names_of(other) for other in others):
            raise ValueError(
                f"it is given for input {by_name[0]!r}, but its array is named after input "
                f"{keys[0]!r}. Put the files in the model's order, or write {keys[0]}=FILE."
            )
        return keys
    raise ValueError(
        f"it holds the arrays {keys}, but the inputs are {by_name}. "
        "Save them under those names, or without names in that order."
    )
