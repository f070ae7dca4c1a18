"""A model's inputs, from files or from a seeded generator.

Every array returned has its input's type and a shape that the input takes.
"""

from __future__ import annotations

import io
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from packcall._data._array_files import read_npy, read_raw, size_in_bytes
from packcall._data._images import Normalization, NotAnImageError, read_image
from packcall._data._input_names import assign, choose_keys, holds_all, is_archive, names_of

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
    for path in files if holds_all(files, infos) else assign(files, infos):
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
    if holds_all(files, infos):
        with _blame(files[0]):
            inputs = _read_npz(files[0], infos)
    else:
        inputs = []
        for info, path in zip(infos, assign(files, infos)):
            with _blame(path):
                if is_archive(path):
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


def _require_sizes(info: TensorInfo) -> None:
    if -1 in info.shape:
        example = ",".join("SIZE" if size < 0 else str(size) for size in info.shape)
        raise ValueError(
            f"input {info} has no size of its own where -1 stands. "
            f"Choose one with --shape {names_of(info)[0]}={example}, or give a .npy file."
        )


def _sizes_note(info: TensorInfo) -> str:
    return ", at the stored size of its dynamic batch" if info.dynamic_axes else ""


def _read_file(
    path: str, info: TensorInfo, asked: Normalization | None, stated: Normalization | None
) -> Input:
    suffix = Path(path).suffix.lower()
    if suffix == ".tflite":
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
        _require_sizes(info)
        if suffix in _RAW_SUFFIXES:
            return Input(read_raw(stream, info), f"{path}, raw bytes")
        try:
            picture = read_image(stream, info, asked, stated)
        except NotAnImageError:
            if stream.seek(0, os.SEEK_END) != size_in_bytes(info):
                raise ValueError(
                    "it is not an image in a format that Pillow opens, a .npy or .npz file, or "
                    f"the {size_in_bytes(info)} raw bytes of input {info}"
                ) from None
            stream.seek(0)
            doubt = f"{path} was taken for raw bytes by its size alone. If it is, name it .raw."
            return Input(read_raw(stream, info), f"{path}, raw bytes", doubt=doubt)
        return Input(picture.array, f"{path}, {picture.note}", picture.size, picture.doubt)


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
            for info, key in zip(infos, choose_keys(list(members), infos, others)):
                with archive.open(members[key]) as stream, _blame(f"array {key!r}"):
                    inputs.append(Input(read_npy(stream, info), f"{path}, array {key}"))
            return inputs
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise ValueError(f"it is not an archive written by numpy.savez ({error})") from error
