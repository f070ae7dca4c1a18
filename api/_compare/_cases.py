"""The inputs of a comparison. Each case gives both models the same real numbers.

A case is made again for each side, so a folder of any size needs the memory of one file.
"""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from packcall._compare._ports import Pairing, squeezed
from packcall._data._inputs import Input, check_files, load_inputs, random_inputs
from packcall._job import Job
from packcall._tasks._outputs import real_values
from packcall.runtime.tflite import TensorInfo

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Arrays = tuple[NDArray[Any], NDArray[Any]]

_ARRAY_SUFFIXES = {".npy", ".npz", ".raw", ".bin"}
_NOT_PICTURES = {"BUFR", "GRIB", "HDF5", "MPEG"}  # Pillow knows them, but cannot decode them.
_NOTABLE_SHARE = 0.02  # Of an input's range.


class Case(NamedTuple):
    """Files for one run or, with none, a seed."""

    files: Sequence[str] = ()
    seed: int = 0

    def __str__(self) -> str:
        return " ".join(self.files) or f"random, seed {self.seed}"


def find_cases(
    arguments: Sequence[str], infos: Sequence[TensorInfo]
) -> tuple[list[Case], list[str]]:
    """Return the cases that files and folders hold, and warnings about what was left out."""
    files: list[str] = []
    warnings = []
    for argument in arguments:
        if not os.path.isdir(argument):
            files.append(argument)
            continue
        suffixes = _input_suffixes() if len(infos) == 1 else {".npz"}
        found = list(_walk(argument))
        usable = [path for path in found if Path(path).suffix.lower() in suffixes]
        kinds = "images or arrays" if len(infos) == 1 else ".npz files"
        if not usable:
            raise ValueError(f"the folder {argument} has no {kinds}")
        if others := sorted(set(found) - set(usable)):
            warnings.append(
                f"Only the {kinds} in {argument} were used, which leaves out {len(others)} of "
                f"{len(found)} files, such as {others[0]}."
            )
        files += usable
    separate = len(infos) == 1 or all(
        path.lower().endswith(".npz") and os.path.exists(path) for path in files
    )
    cases = [Case([path]) for path in files] if separate else [Case(files)]
    for case in cases:
        check_files(infos, case.files)
    return cases, warnings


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


class Feeder:
    """Makes each case's arrays. `loaded` are A's inputs once it is loaded, and so have sizes."""

    def __init__(self, a: Job, b: Job, pairing: Pairing, loaded: Sequence[TensorInfo]) -> None:
        self.doubts: dict[str, None] = {}
        self._asked = a.normalization
        # B's inputs take A's names, which are those that files and archives go by.
        theirs = [
            info._replace(
                name=ours.name,
                signature_name=ours.signature_name,
                shape=_sized(info, ours, _reshaped(b, position, info)),
                dynamic_axes=tuple(set(info.dynamic_axes) & set(ours.dynamic_axes)),
            )
            for ours, position, info in zip(loaded, pairing.positions, pairing.b)
        ]
        self._infos = list(loaded), theirs
        stated = b.file.metadata.normalizations
        self._stated = (
            dict(a.file.metadata.normalizations),
            {x.name: stated[y.name] for x, y in zip(loaded, pairing.b) if y.name in stated},
        )
        self._read = functools.lru_cache(1)(self._read_files)  # A pipe can be read only once.

    def arrays(self, case: Case) -> list[Arrays]:
        """For each of A's inputs, what A gets and what B gets."""
        return self._read(tuple(case.files)) if case.files else self._random(case.seed)

    def _random(self, seed: int) -> list[Arrays]:
        """Draw in the coarser type, whose values the finer can hold, within what both can hold."""
        pairs = list(zip(*self._infos))
        sources = [max(pair, key=_coarseness) for pair in pairs]
        arrays = []
        for (a, b), source, drawn in zip(pairs, sources, random_inputs(sources, seed)):
            values = drawn.array
            if a.scale and b.scale:
                steps = np.round(np.array([_range(a), _range(b)]) / source.scale, 6)
                low = math.ceil(steps[:, 0].max()) + source.zero_point
                high = math.floor(steps[:, 1].min()) + source.zero_point
                values = low + (values.astype(np.int64) - low) % max(high - low + 1, 1)
                values = np.asarray(values, source.dtype)
            arrays.append((self._convert(values, source, a), self._convert(values, source, b)))
        return arrays

    def _read_files(self, files: tuple[str, ...]) -> list[Arrays]:
        ours = self._load(files, 0)
        alike = self._infos[0] == self._infos[1] and self._stated[0] == self._stated[1]
        theirs = ours if alike else self._load(files, 1)
        if not isinstance(ours, ValueError) and not isinstance(theirs, ValueError):
            return list(map(self._reconcile, *self._infos, ours, theirs))
        # An array has the type of one side, and is converted for the other.
        for side, (read, other) in enumerate([(ours, theirs), (theirs, ours)]):
            if not isinstance(read, ValueError):
                if isinstance(other, ValueError) and any(each.image_size for each in read):
                    raise other
                return [
                    (self._convert(each.array, source, a), self._convert(each.array, source, b))
                    for each, source, a, b in zip(read, self._infos[side], *self._infos)
                ]
        assert isinstance(ours, ValueError)
        raise ours

    def _load(self, files: Sequence[str], side: int) -> list[Input] | ValueError:
        try:
            inputs = load_inputs(self._infos[side], files, self._asked, self._stated[side])
        except ValueError as error:
            return error
        self.doubts.update({each.doubt: None for each in inputs if each.doubt})
        return inputs

    def _reconcile(self, a: TensorInfo, b: TensorInfo, ours: Input, theirs: Input) -> Arrays:
        """Both sides could read the file. Each takes an image at its own size and in its own way.

        A float input that nothing describes takes what the pixels mean to the quantised one.
        """
        if not ours.image_size:
            return ours.array, self._convert(ours.array, a, b)
        if not self._asked and a.shape == b.shape:
            if a.scale and b.dtype.kind == "f" and b.name not in self._stated[1]:
                return ours.array, self._convert(ours.array, a, b)
            if b.scale and a.dtype.kind == "f" and a.name not in self._stated[0]:
                return self._convert(theirs.array, b, a), theirs.array
        return ours.array, theirs.array

    def _convert(self, array: NDArray[Any], source: TensorInfo, to: TensorInfo) -> NDArray[Any]:
        if squeezed(source.shape) != squeezed(to.shape):
            raise ValueError(
                f"the models take different shapes, {list(source.shape)} and {list(to.shape)}, "
                f"for input {to.signature_name or to.name!r}. Only images can be given to both."
            )
        if source.shape != to.shape:
            array = array.reshape(to.shape)
        if (source.dtype, source.scale, source.zero_point) == (to.dtype, to.scale, to.zero_point):
            return array
        real = real_values(source, array)
        with np.errstate(all="ignore"):
            converted = to.quantize(real) if to.scale else real.astype(to.dtype)
        if not to.scale and to.dtype.kind != "f" and (converted != real).any():
            raise ValueError(f"input {to} is not quantised, so it cannot hold the other's values")
        if to.scale:
            low, high = _range(to)
            slack = max(to.scale, _NOTABLE_SHARE * (high - low))
            if ((real < low - slack) | (real > high + slack)).any():
                doubt = f"Values were clipped for input {to}, which holds {low:.3g} to {high:.3g}."
                self.doubts[doubt] = None
        return converted


def _reshaped(job: Job, position: int, info: TensorInfo) -> bool:
    return any(key in job.shapes for key in (position, info.name, info.signature_name))


def _sized(info: TensorInfo, like: TensorInfo, reshaped: bool) -> tuple[int, ...]:
    """B's shape, with A's sizes where it has none, or where both were given a shape."""
    if len(info.shape) != len(like.shape):
        return info.shape
    return tuple(
        other if size < 0 or reshaped else size for size, other in zip(info.shape, like.shape)
    )


def _coarseness(info: TensorInfo) -> tuple[float, int]:
    return info.scale or float(info.dtype.kind != "f"), -info.dtype.itemsize


def _range(info: TensorInfo) -> list[float]:
    limits = np.iinfo(info.dtype)
    return [(end - info.zero_point) * info.scale for end in (limits.min, limits.max)]
