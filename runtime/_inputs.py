"""A model's inputs, from files or from a seeded generator.

Every array returned has its input's type and a shape that the input takes. Stored numbers are never
cast and nothing is unpickled. An array's header is checked before its data is read, so a wrong file
costs no memory.
"""

from __future__ import annotations

import io
import math
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from packcall.runtime._images import Normalization, NotAnImageError, read_image

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from packcall.runtime.tflite import TensorInfo

# Some image formats have no magic number, so these are never offered to Pillow.
_RAW_SUFFIXES = (".raw", ".bin")
_MAX_PIPED_BYTES = 1 << 30


class Input(NamedTuple):
    """The value for one of a model's inputs, and in words where it came from."""

    array: NDArray[Any]
    source: str
    image_size: tuple[int, int] | None = None  # The width and height of the file, if an image.
    doubt: str | None = None


def check_files(
    infos: Sequence[TensorInfo], files: Sequence[str], output: str | None = None
) -> None:
    """Refuse files that are missing, wrongly named, or would be replaced by the `output` file."""
    for path in files if _holds_all(files, infos) else _assign(files, infos):
        status = os.stat(path)
        if output and os.path.exists(output) and os.path.samestat(status, os.stat(output)):
            raise ValueError(f"{output} is an input. Save the outputs under another name.")


def load_inputs(
    infos: Sequence[TensorInfo],
    files: Sequence[str],
    asked: Normalization | None = None,
    stated: Mapping[str, Normalization] | None = None,
) -> list[Input]:
    """Read a value for each of `infos`.

    `files` is one .npz archive for the whole model, or a file for each input: in the model's
    order, or written as NAME=FILE. Images are normalised as the user `asked`, or else as the model
    `stated` for the input of that name.
    """
    if _holds_all(files, infos):
        with _blame(files[0]):
            inputs = _read_npz(files[0], infos)
    else:
        inputs = []
        for info, path in zip(infos, _assign(files, infos)):
            with _blame(path):
                if _is_archive(path):
                    inputs += _read_npz(path, [info], [each for each in infos if each is not info])
                else:
                    inputs.append(_read_file(path, info, asked, (stated or {}).get(info.name)))
    if asked and not any(each.image_size for each in inputs):
        raise ValueError("a mean and std apply only to images, and no input is an image")
    return inputs


def random_inputs(infos: Sequence[TensorInfo], seed: int = 0) -> list[Input]:
    """Repeatable random values for each of `infos`.

    Quantised and 8-bit types cover their whole range, and floats -1..1. Other integers are
    usually indices, lengths or masks, which fail the run when out of range, so they are 0 or 1.
    """
    rng = np.random.default_rng(seed)
    return [Input(_random(info, rng), f"random, seed {seed}{_sizes_note(info)}") for info in infos]


def _random(info: TensorInfo, rng: np.random.Generator) -> NDArray[Any]:
    _require_sizes(info)
    if info.dtype.kind in "fc":
        return rng.uniform(-1, 1, info.shape).astype(info.dtype)
    low, high = 0, 1
    if info.dtype.kind in "iu" and (info.scale or info.dtype.itemsize == 1):
        low, high = np.iinfo(info.dtype).min, np.iinfo(info.dtype).max
    return np.asarray(rng.integers(low, high, info.shape, info.dtype, endpoint=True))


@contextmanager
def _blame(path: str) -> Iterator[None]:
    """Put the file's name on whatever is wrong with its content."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def _is_archive(path: str) -> bool:
    return Path(path).suffix.lower() == ".npz"


def _holds_all(files: Sequence[str], infos: Sequence[TensorInfo]) -> bool:
    return len(files) == 1 and _is_archive(files[0]) and _split_name(files[0], infos)[0] is None


def _names(info: TensorInfo) -> list[str]:
    """What a user may call an input, the better name first."""
    return [name for name in (info.signature_name, info.name) if name] or [""]


def _require_sizes(info: TensorInfo) -> None:
    if -1 in info.shape:
        example = ",".join("SIZE" if size < 0 else str(size) for size in info.shape)
        raise ValueError(
            f"input {info} has no size of its own where -1 stands. "
            f"Choose one with --shape {_names(info)[0]}={example}, or give a .npy file."
        )


def _sizes_note(info: TensorInfo) -> str:
    return ", at the stored size of its dynamic batch" if info.dynamic_axes else ""


def _split_name(argument: str, infos: Sequence[TensorInfo]) -> tuple[int | None, str]:
    """Split NAME=FILE into the input's position and the file. A plain FILE has no position."""
    if "=" not in argument or os.path.exists(argument):
        return None, argument
    for position, info in enumerate(infos):
        for name in *_names(info), str(position):
            if argument.startswith(f"{name}="):
                return position, os.path.expanduser(argument[len(name) + 1 :])
    names = ", ".join(repr(_names(info)[0]) for info in infos)
    raise ValueError(f"{argument} is neither a file nor NAME=FILE. The inputs are {names}.")


def _assign(files: Sequence[str], infos: Sequence[TensorInfo]) -> list[str]:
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


def _read_file(
    path: str, info: TensorInfo, asked: Normalization | None, stated: Normalization | None
) -> Input:
    suffix = Path(path).suffix.lower()
    with open(path, "rb") as file:
        if not (start := file.peek()):
            raise ValueError("the file is empty")
        stream = file if file.seekable() else _drain(file)
        if suffix == ".npy" or start.startswith(npy.MAGIC_PREFIX):
            return Input(_read_npy(stream, info), path)
        _require_sizes(info)
        if suffix in _RAW_SUFFIXES:
            return Input(_read_raw(stream, info), f"{path}, raw bytes")
        try:
            picture = read_image(stream, info, asked, stated)
        except NotAnImageError:
            if stream.seek(0, os.SEEK_END) != _size_in_bytes(info):
                raise ValueError(
                    "it is not an image in a format that Pillow opens, a .npy or .npz file, or "
                    f"the {_size_in_bytes(info)} raw bytes of input {info}"
                ) from None
            stream.seek(0)
            doubt = f"{path} was taken for raw bytes by its size alone. If it is, name it .raw."
            return Input(_read_raw(stream, info), f"{path}, raw bytes", doubt=doubt)
        return Input(picture.array, f"{path}, {picture.note}", picture.size, picture.doubt)


def _drain(pipe: IO[bytes]) -> IO[bytes]:
    data = pipe.read(_MAX_PIPED_BYTES + 1)
    if len(data) > _MAX_PIPED_BYTES:
        raise ValueError(f"a pipe may hold at most {_MAX_PIPED_BYTES >> 30} GiB. Give a file.")
    return io.BytesIO(data)


def _size_in_bytes(info: TensorInfo) -> int:
    return math.prod(info.shape) * info.dtype.itemsize


def _read_raw(stream: IO[bytes], info: TensorInfo) -> NDArray[Any]:
    size = _size_in_bytes(info)
    data = stream.read(size + 1)
    if len(data) != size:
        found = "more" if len(data) > size else len(data)
        raise ValueError(f"input {info} takes {size} bytes, but the file has {found}")
    return np.frombuffer(data, info.dtype).reshape(info.shape)


def _read_npy(stream: IO[bytes], info: TensorInfo) -> NDArray[Any]:
    try:
        first_version = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
        shape, _, dtype = read_header(stream)
    except Exception as error:  # NumPy lets the errors of Python's own parser through.
        raise ValueError("it is not an array written by numpy.save") from error
    # Neither byte order nor a missing batch dimension of one changes a value.
    batched = (1, *shape) if len(shape) < len(info.shape) else shape
    if dtype.newbyteorder("=") != info.dtype or not _takes(info, batched):
        raise ValueError(
            f"it holds {dtype} {list(shape)}, which does not fit input {info}. "
            "Nothing is cast or resized: save the array with that type and shape."
        )
    stream.seek(0)
    try:
        array: NDArray[Any] = npy.read_array(stream, allow_pickle=False)
    except ValueError as error:
        raise ValueError("the array is cut short. Save or copy it again.") from error
    return np.ascontiguousarray(array, info.dtype).reshape(batched)


def _takes(info: TensorInfo, shape: tuple[int, ...]) -> bool:
    return len(shape) == len(info.shape) and all(
        size == wanted or axis in info.dynamic_axes
        for axis, (size, wanted) in enumerate(zip(shape, info.shape))
    )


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
                    inputs.append(Input(_read_npy(stream, info), f"{path}, array {key}"))
            return inputs
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise ValueError(f"it is not an archive written by numpy.savez ({error})") from error


def _choose_keys(
    keys: list[str], infos: Sequence[TensorInfo], others: Sequence[TensorInfo]
) -> list[str]:
    """Match arrays to inputs. Other names are not matched by order, which could swap two."""
    by_name = [next((n for n in _names(info) if n in keys), _names(info)[0]) for info in infos]
    by_order = [f"arr_{position}" for position in range(len(infos))]
    if set(by_name) <= set(keys):
        return by_name
    if set(by_order) == set(keys):
        return by_order
    if len(keys) == len(infos) == 1:
        if any(keys[0] in _names(other) for other in others):
            raise ValueError(
                f"it is given for input {by_name[0]!r}, but its array is named after input "
                f"{keys[0]!r}. Put the files in the model's order, or write {keys[0]}=FILE."
            )
        return keys
    raise ValueError(
        f"it holds the arrays {keys}, but the inputs are {by_name}. "
        "Save them under those names, or without names in that order."
    )
