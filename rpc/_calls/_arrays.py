"""Arrays that travel by value."""

from __future__ import annotations

import ctypes
import functools
import math
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from packcall.ffi import DataType
from packcall.ffi._scalars import DTYPES
from packcall.rpc._errors import ProtocolError
from packcall.rpc._wire._payload import Inflow, Outflow

if TYPE_CHECKING:
    from numpy.typing import NDArray

_ALIGNMENT = 64  # As `packcall.empty` gives, and compiled kernels assume.


@functools.cache
def dtype_name(dtype: np.dtype[Any]) -> str:
    return str(DataType(dtype))


@functools.cache
def checked_dtype(name: str) -> DataType:
    if name not in DTYPES:
        raise ProtocolError(f"the peer sent the unknown dtype {name[:40]!r}")
    return DataType(name)


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if checked_dtype(name) == "bfloat16":
        import ml_dtypes  # noqa: F401  NumPy learns the name from it.
    return np.dtype(name)


def receive(payload: Inflow, dtype: np.dtype[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    size = math.prod(shape) * dtype.itemsize
    payload.require(size)
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(memory.data)) % _ALIGNMENT
    array: NDArray[Any] = np.ndarray(shape, dtype, memory, start)
    payload.read_into(array)
    return array


def fingerprint(array: NDArray[Any]) -> bytes:
    """Tells whether a call wrote to `array`, at a tenth of the cost of keeping a copy."""
    digest = xxhash.xxh3_128()
    for part in Outflow.of_array(array).parts:
        digest.update(part)
    return digest.digest()
