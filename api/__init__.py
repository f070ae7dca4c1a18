"""Run and time TFLite models and native functions on edge boards, through one calling convention.

`packcall.runtime.tflite` has the models, and `packcall.rpc` the boards.
"""

from packcall import runtime
from packcall.ffi import (
    DataType,
    Device,
    DeviceUnavailableError,
    Error,
    Function,
    ModelError,
    Module,
    Pointer,
    Tensor,
    Timings,
    backend,
    cpu,
    device,
    empty,
    from_dlpack,
    get_global_func,
    list_global_func_names,
    load_module,
    register_func,
    remove_global_func,
    tensor,
)

__version__ = "0.1.0"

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
    "runtime",
    "tensor",
]
