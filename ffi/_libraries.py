"""The core and the bridge, as ctypes sees them.

A `PCValue *` is passed as the 16 bytes that `VALUE` packs, or as a `Slot` if it is to be written.
"""

from __future__ import annotations

import ctypes
import struct
from ctypes import (
    POINTER,
    c_char,
    c_char_p,
    c_int32,
    c_int64,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
    py_object,
)
from typing import Any

from packcall.ffi._paths import LIB_DIR

VALUE = struct.Struct("iIq")
UNSIGNED_VALUE = struct.Struct("iIQ")
FLOAT_VALUE = struct.Struct("iId")

Slot = c_uint64 * 2
Pointer = POINTER(c_char)
_HEADER = ("header", c_uint64 * 3)


class Span(ctypes.Structure):
    _fields_ = (("data", Pointer), ("size", c_size_t))


class Container(ctypes.Structure):
    _fields_ = (_HEADER, ("items", Pointer), ("size", c_size_t), ("flags", c_uint32))


class Tensor(ctypes.Structure):
    _fields_ = (
        *(_HEADER, ("data", c_void_p), ("device", c_int32 * 2), ("ndim", c_int32)),
        *(("dtype", c_uint32), ("shape", POINTER(c_int64)), ("strides", POINTER(c_int64))),
        *(("byte_offset", c_uint64), ("flags", c_uint32)),
    )


class Opaque(ctypes.Structure):
    _fields_ = (_HEADER, ("object", py_object))


class Error(ctypes.Structure):
    _fields_ = (_HEADER, ("kind", c_char_p), ("message", c_char_p), ("cause", POINTER(Opaque)))


def _declare(function: Any, result: Any, *parameters: Any) -> Any:
    function.restype, function.argtypes = result, parameters
    return function


# A CDLL releases the GIL around each call, and a PyDLL keeps it.
_without_gil = ctypes.CDLL(f"{LIB_DIR}/libpackcall.so")
_with_gil = ctypes.PyDLL(f"{LIB_DIR}/libpackcall_python.so")

function_call = _without_gil.pc_function_call  # Undeclared: checking arguments doubles its cost.
release = _declare(_without_gil.pc_release, None, c_void_p)
release_if_quiet = _declare(_with_gil.pc_release_if_quiet, ctypes.c_bool, c_void_p)
retain = _declare(_with_gil.pc_retain, c_void_p, c_void_p)
value_own = _declare(_with_gil.pc_value_own, ctypes.c_int, c_char_p, c_void_p)
value_span = _declare(_with_gil.pc_value_span, Span, c_char_p)
str_create = _declare(_with_gil.pc_str_create, ctypes.c_int, c_char_p, c_size_t, c_void_p)
error_take = _declare(_with_gil.pc_error_take, c_void_p)
core_builtins = _declare(_with_gil.pc_core_builtins, ctypes.c_int, c_void_p)
py_builtins = _declare(_with_gil.pc_py_builtins, ctypes.c_int, c_void_p)
py_opaque = _declare(_with_gil.pc_py_opaque, ctypes.c_int, py_object, c_void_p)
py_bytes = _declare(_with_gil.pc_py_bytes, ctypes.c_int, py_object, c_size_t, c_void_p)
py_bytes_owner = _declare(_with_gil.pc_py_bytes_owner, c_void_p, c_void_p)
py_array = _declare(_with_gil.pc_py_array, py_object, py_object, ctypes.c_uint8)
py_function = _declare(_with_gil.pc_py_function, ctypes.c_int, py_object, c_void_p)
py_owner = _declare(_with_gil.pc_py_owner, py_object, c_void_p)
py_set_invoke = _declare(_with_gil.pc_py_set_invoke_object, None, py_object)
