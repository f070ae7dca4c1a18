"""A model's inputs, from files, arrays and images, or from a seeded generator.

Every array returned has its input's type and a shape that the input takes.
"""

from __future__ import annotations

import io
import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from packcall._data._archives import DAMAGED
from packcall._data._arrays import (
    fitted,
    from_real,
    holds_strings,
    read_npy,
    read_raw,
    read_wav,
    size_in_bytes,
)
from packcall._data._given import (
    FED_BACK,
    RAW_SUFFIXES,
    Givens,
    assign,
    holds_all,
    is_made,
    is_path,
    names_of,
    position_of,
    suffix_of,
)
from packcall._data._images import NotAnImageError, from_image, is_image, open_image
from packcall._data._preparation import Frame, Preparation
from packcall.runtime import Model, Outputs, TensorInfo
from packcall.runtime._measure._timing import random_array

if TYPE_CHECKING:
    from numpy.typing import NDArray

_MAX_PIPED_BYTES = 1 << 30
_MOST_CHANNELS = 8


class Input(NamedTuple):
    """The value for one of a model's inputs, and in words where it came from."""

    array: NDArray[Any]
    source: str
    frame: Frame | None = None  # Only an image has one.
    warning: str | None = None
    fed_by: str | None = None  # The output that gives it its value after the first frame.


class _UnsizedError(Exception):
    """An input has a dynamic size, and its value does not bring one."""


def load_inputs(
    infos: Sequence[TensorInfo],
    given: Givens,
    asked: Preparation | None = None,
    stated: Mapping[str, Preparation] | None = None,
) -> list[Input]:
    """Make a value for each of `infos`, from one .npz archive or from a value for each.

    Images are prepared as the user `asked`, or else as the model `stated` for that input.
    """
    if path := holds_all(given, infos):
        with _blame(path):
            inputs = _read_npz(path, infos)
    else:
        inputs, unsized = [], []
        for info, value in zip(infos, assign(given, infos)):
            preparations = asked, (stated or {}).get(info.name)
            with _blame(value if is_path(value) else f"the {type(value).__name__}"):
                try:
                    inputs.append(_load(value, info, infos, *preparations))
                except _UnsizedError:
                    unsized.append(info)
        _require_sizes(unsized)
    if asked and asked.is_for_images and not any(each.frame for each in inputs):
        raise ValueError(
            "--mean, --std, --resize and --bgr apply only to images, and no input is one"
        )
    return inputs


def _load(
    value: Any, info: TensorInfo, infos: Sequence[TensorInfo], *preparations: Preparation | None
) -> Input:
    if is_made(value):
        return _made(value, info)
    if not is_path(value):
        return _from_memory(value, info, *preparations)
    if suffix_of(value) == ".npz":
        return _read_npz(value, [info], [each for each in infos if each is not info])[0]
    return _read_file(value, info, *preparations)


def random_inputs(infos: Sequence[TensorInfo], seed: int = 0) -> list[Input]:
    """Repeatable random values for each of `infos`."""
    rng = np.random.default_rng(seed)
    inputs = []
    _require_sizes(infos)
    for info in infos:
        if holds_strings(info):
            words = rng.integers(ord("a"), ord("z"), (*info.shape, 8), np.uint8).view("S8")
            inputs.append(Input(fitted(words[..., 0], info), f"random words, seed {seed}"))
            continue
        array = random_array(rng, info.shape, info.dtype, bool(info.scale))
        note = ", at the stored size of its dynamic first axis" * bool(info.dynamic_axes)
        inputs.append(Input(array, f"random, seed {seed}{note}", warning=_idle_warning(info)))
    return inputs


def _idle_warning(info: TensorInfo) -> str | None:
    """Why a random value for this input may time little or no work."""
    name = names_of(info)[0]
    # A first axis that comes before a picture, or before many features, is a batch.
    if info.dynamic_axes and np.prod(info.shape[1:]) <= _MOST_CHANNELS:
        return (
            f"Axis 0 of input {info} is dynamic, and was given its stored size of {info.shape[0]}. "
            f"If it is a length and not a batch, set it with --shape {name}={_template(info, 0)}."
        )
    if info.dtype.kind in "iu" and info.dtype.itemsize > 1 and not info.scale:
        return (
            f"Input {info} was given random integers, each 0 or 1. If one is a length or a count, "
            "it decides how much work is timed: give real inputs."
        )
    return None


def _template(info: TensorInfo, *axes: int) -> str:
    return ",".join("SIZE" if axis in axes else str(size) for axis, size in enumerate(info.shape))


def _made(word: str, info: TensorInfo) -> Input:
    _check_sized(info)
    zeros = np.full(info.shape, b"" if holds_strings(info) else info.zero_point, object)
    fed_by = word.removeprefix(FED_BACK) if word != "zeros" else None
    source = f"zeros, and then output {fed_by}" if fed_by else "zeros"
    return Input(zeros if holds_strings(info) else zeros.astype(info.dtype), source, fed_by=fed_by)


class Feedback:
    """Carries outputs to the inputs that are fed by them, from each frame to the next."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._last: Outputs | None = None

    def run(self, inputs: Sequence[Input]) -> Outputs:
        self._last = self._model(*map(self._value, inputs, self._model.inputs))
        return self._last

    def _value(self, given: Input, info: TensorInfo) -> NDArray[Any]:
        if given.fed_by is None:
            return given.array
        position = position_of(given.fed_by, self._model.outputs, "output")
        if self._last is None:
            return given.array
        source, array = self._model.outputs[position], self._last[position]
        if source[2:5] == info[2:5]:  # They have one type, scale and zero point.
            return array  # type: ignore[no-any-return]
        return from_real(source.dequantize(array) if source.scale else array, info)


def _from_memory(
    value: Any, info: TensorInfo, asked: Preparation | None, stated: Preparation | None
) -> Input:
    if is_image(value) and not holds_strings(info):
        _check_sized(info)
        picture = from_image(value, info, asked, stated)
        return Input(picture.array, picture.note, picture.frame, picture.warning)
    if not hasattr(value, "__array__"):
        raise TypeError(f"an input is a path, an array or an image, not {type(value).__name__}")
    return Input(fitted(np.asarray(value), info), "an array")


@contextmanager
def _blame(path: str) -> Iterator[None]:
    """Put the file's name on whatever is wrong with its content."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def _check_sized(info: TensorInfo) -> None:
    if -1 in info.shape:
        raise _UnsizedError


def _require_sizes(infos: Sequence[TensorInfo]) -> None:
    """Name every input that lacks a size, so that one more try is enough."""
    unsized = [info for info in infos if -1 in info.shape]
    flags = " ".join(
        f"--shape {names_of(info)[0]}={_template(info).replace('-1', 'SIZE')}" for info in unsized
    )
    if len(unsized) == 1:
        raise ValueError(
            f"input {unsized[0]} has no size of its own where -1 stands. "
            f"Choose one with {flags}, or give a .npy file."
        )
    if unsized:
        raise ValueError(
            f"inputs {', '.join(map(str, unsized))} have no size of their own where -1 stands. "
            f"Choose them with {flags}, or give an .npz file with an array for each input."
        )


def _read_file(
    path: str, info: TensorInfo, asked: Preparation | None, stated: Preparation | None
) -> Input:
    suffix = Path(path).suffix.lower()
    if suffix in (".tflite", ".onnx", ".so"):
        raise ValueError(
            "it is a model, where an input belongs. For several models, see `packcall sweep` and "
            "`packcall compare`."
        )
    with open(path, "rb") as file:
        if not (start := file.peek()):
            raise ValueError("the file is empty")
        stream = file if file.seekable() else _drain(file)
        if suffix == ".npy" or start.startswith(npy.MAGIC_PREFIX):
            return Input(read_npy(stream, info), path)
        if holds_strings(info):  # The model parses it, whether it is text or an encoded image.
            whole = np.array(_drain(stream).read(), object).reshape([1] * len(info.shape))
            return Input(fitted(whole, info), f"{path}, as one string")
        if suffix == ".wav":
            array, note = read_wav(stream, info)
            return Input(array, f"{path}, {note}")
        _check_sized(info)
        if suffix in RAW_SUFFIXES:
            array, note = read_raw(stream, info, asked.raw if asked else None)
            return Input(array, f"{path}, {note}")
        try:
            picture = from_image(open_image(stream), info, asked, stated)
        except NotAnImageError:
            if stream.seek(0, os.SEEK_END) != size_in_bytes(info):
                raise ValueError(
                    "it is not an image in a format that Pillow opens, a .npy or .npz file, or "
                    f"the {size_in_bytes(info)} raw bytes of input {info}"
                ) from None
            stream.seek(0)
            warning = f"{path} was taken for raw bytes by its size alone. If it is, name it .raw."
            return Input(read_raw(stream, info)[0], f"{path}, raw bytes", warning=warning)
        return Input(picture.array, f"{path}, {picture.note}", picture.frame, picture.warning)


def _drain(pipe: IO[bytes]) -> IO[bytes]:
    data = pipe.read(_MAX_PIPED_BYTES + 1)
    if len(data) > _MAX_PIPED_BYTES:
        raise ValueError(f"a pipe may hold at most {_MAX_PIPED_BYTES >> 30} GiB. Give a file.")
    return io.BytesIO(data)


def _read_npz(
    path: str, infos: Sequence[TensorInfo], others: Sequence[TensorInfo] = ()
) -> list[Input]:
    """`others` are the inputs that other files are for."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name.removesuffix(".npy"): name for name in archive.namelist()}
            inputs = []
            for info, key in zip(infos, _choose_keys(list(members), infos, others)):
                with archive.open(members[key]) as stream, _blame(f"array {key!r}"):
                    inputs.append(Input(read_npy(stream, info), f"{path}, array {key}"))
            return inputs
    except DAMAGED as error:
        raise ValueError(f"it is not an archive written by numpy.savez ({error})") from error


def _choose_keys(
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


def frame_of(inputs: Sequence[Input]) -> Frame | None:
    """That of the first picture, in which a run's findings are given."""
    return next((each.frame for each in inputs if each.frame), None)
