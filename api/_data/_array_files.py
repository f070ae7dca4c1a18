"""An input's value from a .npy file, or from raw bytes.

Stored numbers are never cast and nothing is unpickled. An array's header is checked before its data
is read, so a wrong file costs no memory.
"""

from __future__ import annotations

import math
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from numpy.lib import format as npy

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from packcall.runtime.tflite import TensorInfo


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
