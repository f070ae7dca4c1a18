"""One calling convention between Python and native code."""

from packcall.ffi import _convert
from packcall.ffi._binding import backend
from packcall.ffi._device import Device, cpu, device
from packcall.ffi._errors import DeviceUnavailableError, Error, ModelError
from packcall.ffi._function import Function
from packcall.ffi._module import Module
from packcall.ffi._native import from_dlpack, load_module
from packcall.ffi._registry import (
    get_global_func,
    list_global_func_names,
    register_func,
    remove_global_func,
)
from packcall.ffi._scalars import DataType, Pointer
from packcall.ffi._tensor import Tensor, empty, tensor
from packcall.ffi._timing import Timings

_convert.install()

__all__ = [
    "DataType",
    "Device",
    "DeviceUnavailableError",
    "Error",
    "Function",
    "ModelError",
    "Module",
    "Pointer",
    "Tensor",
    "Timings",
    "backend",
    "cpu",
    "device",
    "empty",
    "from_dlpack",
    "get_global_func",
    "list_global_func_names",
    "load_module",
    "register_func",
    "remove_global_func",
    "tensor",
]
