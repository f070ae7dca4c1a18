"""Arrays in memory, in NumPy's files and as raw bytes.

Stored numbers are never cast and nothing is unpickled. An array's header is checked before its data
is read, so a wrong file costs no memory.
"""

from __future__ import annotations

import math
import zipfile
from collections.abc import Sequence
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from numpy.lib import format as npy

from packcall.runtime._atomic import replacing
from packcall.runtime._model._tensors import STRING

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from packcall.runtime import TensorInfo


def holds_strings(info: TensorInfo) -> bool:
    return str(info.dtype) == STRING


def size_in_bytes(info: TensorInfo) -> int:
    return math.prod(info.shape) * info.dtype.itemsize


def read_raw(stream: IO[bytes], info: TensorInfo) -> NDArray[Any]:
    size = size_in_bytes(info)
    data = stream.read(size + 1)
    if len(data) != size:
        found = "more" if len(data) > size else len(data)
        raise ValueError(f"input {info} takes {size} bytes, but the file has {found}")
    return np.frombuffer(data, info.dtype).reshape(info.shape)


def read_npy(stream: IO[bytes], info: TensorInfo) -> NDArray[Any]:
    try:
        first_version = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
        shape, _, dtype = read_header(stream)
    except Exception as error:  # NumPy lets the errors of Python's own parser through.
        raise ValueError("it is not an array written by numpy.save") from error
    _batched(shape, dtype, info)
    if dtype.hasobject:
        raise ValueError("it holds pickled objects. Save the strings as str or bytes.")
    stream.seek(0)
    try:
        array: NDArray[Any] = npy.read_array(stream, allow_pickle=False)
    except ValueError as error:
        raise ValueError("the array is cut short. Save or copy it again.") from error
    return fitted(array, info)


def fitted(array: NDArray[Any], info: TensorInfo) -> NDArray[Any]:
    """Return the array as the input takes it, with no value changed."""
    shape = _batched(array.shape, array.dtype, info)
    return np.ascontiguousarray(array, object if holds_strings(info) else info.dtype).reshape(shape)


def _batched(shape: tuple[int, ...], dtype: np.dtype[Any], info: TensorInfo) -> tuple[int, ...]:
    """Neither byte order nor a missing batch dimension of one changes a value."""
    batched = (1, *shape) if len(shape) < len(info.shape) else shape
    sizes = enumerate(zip(batched, info.shape))
    takes = all(size == wanted or axis in info.dynamic_axes for axis, (size, wanted) in sizes)
    typed = dtype.kind in "OSU" if holds_strings(info) else dtype.newbyteorder("=") == info.dtype
    if typed and len(batched) == len(info.shape) and takes:
        return batched
    pixels = dtype == np.uint8 and len(shape) >= 3
    raise ValueError(
        f"it holds {dtype} {list(shape)}, which does not fit input {info}. Nothing is cast or "
        "resized. "
        + (
            "If these are pixels, give them as an image, which is then resized and normalised."
            if pixels
            else "Give an array of that type and shape."
        )
    )


def save_outputs(
    path: str, infos: Sequence[TensorInfo], arrays: Sequence[NDArray[Any]]
) -> list[str]:
    """Write an .npz archive and return its keys: the outputs' names, if those are distinct."""
    keys = [info.name for info in infos]
    if len(set(filter(None, keys))) != len(keys):
        keys = [f"arr_{position}" for position in range(len(keys))]
    # numpy.savez takes names as keyword arguments, so it cannot save an output called "file".
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for key, array in zip(keys, arrays):
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.save(member, array.astype(bytes) if array.dtype.hasobject else array)
    return keys
