"""What each Python value is to native code, and back. Both bindings follow this policy."""

from __future__ import annotations

import atexit
import ctypes
import itertools
import os
from typing import Any

import numpy as np

from packcall.ffi import _abi, _arrays
from packcall.ffi._abi import Scalar
from packcall.ffi._binding import binding, builtins
from packcall.ffi._device import CODES, Device
from packcall.ffi._local import LOCAL
from packcall.ffi._mapped import MappedBytes
from packcall.ffi._native import NativeModule, NativeTensor, from_dlpack
from packcall.ffi._scalars import DTYPES, DataType, Pointer

_DTYPE_BITS = {DataType(name): kind | bits << 8 | 1 << 16 for name, (kind, bits) in DTYPES.items()}
_DTYPE_OF_BITS = {bits: dtype for dtype, bits in _DTYPE_BITS.items()}
_KIND_OF_CODE = {code: kind for kind, code in CODES.items()}
_CONTAINERS = (list, tuple, dict)


def install() -> None:
    binding.configure(_abi.Policy(_lower, _lift, _arrays.to_array, NativeTensor, NativeModule))
    atexit.register(builtins["close_python"])
    resume = builtins["after_fork"]
    os.register_at_fork(
        before=builtins["before_fork"], after_in_parent=resume, after_in_child=resume
    )


def _lower(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return _arrays.to_tensor(value)
    if isinstance(value, _CONTAINERS):
        return _lower_container(value, ())
    if isinstance(value, (DataType, np.dtype)) or _is_numpy_scalar_type(value):
        return Scalar(_abi.DATA_TYPE, _DTYPE_BITS[DataType(value)])
    if isinstance(value, Device) and value._host is LOCAL:
        return Scalar(_abi.DEVICE, CODES[value.kind] | value.index << 32)
    if isinstance(value, Pointer):
        return Scalar(_abi.POINTER, value.address)
    if isinstance(value, (ctypes.c_void_p, ctypes.c_char_p, ctypes._Pointer)):
        return Scalar(_abi.POINTER, ctypes.cast(value, ctypes.c_void_p).value or 0)
    # The base type's own method gives the exact type, whatever a subclass overrides.
    if isinstance(value, int):
        return _check_int(int.__int__(value))
    if isinstance(value, float):
        return float.__float__(value)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, (bytes, bytearray)):
        return bytes(memoryview(value))
    if isinstance(value, MappedBytes):
        return value.native()
    if isinstance(value, np.generic):
        is_number = value.dtype.kind in "biuf" and value.itemsize <= 8
        return value.item() if is_number else binding.opaque(value)
    if callable(value):
        return binding.callback(value)
    if hasattr(type(value), "__dlpack__"):
        return from_dlpack(value)
    try:
        buffer = memoryview(value)
    except TypeError:
        return binding.opaque(value)
    return _arrays.to_tensor(np.asarray(buffer))


def _is_numpy_scalar_type(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, np.generic)


def _check_int(number: int) -> int:
    if not -(2**63) <= number < 2**63:
        shown = number if number.bit_length() <= 128 else f"an int of {number.bit_length()} bits"
        raise OverflowError(f"{shown} does not fit in the signed 64 bits of a packed int")
    return number


def _lower_container(value: Any, ancestors: tuple[int, ...]) -> binding.Object:
    if id(value) in ancestors:
        raise ValueError(f"cannot pass a {type(value).__name__} that contains itself")
    if len(ancestors) == _abi.MAX_DEPTH:
        raise ValueError(f"containers are nested more than {_abi.MAX_DEPTH} deep")
    ancestors += (id(value),)
    if isinstance(value, dict):
        make, items = "make_dict", itertools.chain.from_iterable(value.items())
    else:
        make, items = "make_tuple" if isinstance(value, tuple) else "make_list", value
    lowered = [
        _lower_container(item, ancestors) if isinstance(item, _CONTAINERS) else item
        for item in items
    ]
    return binding.construct(builtins[make], *lowered)


def _lift(code: int, bits: int) -> Any:
    low, high = bits & 0xFFFFFFFF, bits >> 32
    if code == _abi.POINTER:
        return Pointer(bits)
    if code == _abi.DATA_TYPE:
        if low not in _DTYPE_OF_BITS:
            kind, width, lanes = low & 0xFF, low >> 8 & 0xFF, low >> 16
            raise TypeError(f"packcall has no dtype of kind {kind}, {width} bits and {lanes} lanes")
        return _DTYPE_OF_BITS[low]
    if code == _abi.DEVICE:
        return Device(_KIND_OF_CODE.get(low, f"number {low}"), high)
    raise TypeError(f"native code gave a value of type {code}, which has no meaning in Python")
