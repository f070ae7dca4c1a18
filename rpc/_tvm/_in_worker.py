"""What each worker of a server with `tvm_compat` imports.

To TVM a tensor is any view of an allocation, and a view must be made where the memory is.
"""

from __future__ import annotations

import math
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from packcall.ffi import ModelError, Module, get_global_func, register_func
from packcall.ffi._native import NativeTensor, as_array
from packcall.rpc._calls._values import numpy_dtype
from packcall.runtime._model import ModelBytes
from packcall.runtime.tvm._format import FORMAT, check_for_cpu, is_whole_model, linked_kernels

if TYPE_CHECKING:
    from numpy.typing import NDArray


@register_func("packcall.tvm.load_uploaded")
def _load_uploaded(name: str) -> Module | None:
    """Load a file of the session's on TVM's own runtime, if it is a whole Relax model."""
    model = ModelBytes(name, Path(name).read_bytes() if Path(name).is_file() else b"")
    if not is_whole_model(model):
        return None
    model = FORMAT.loadable(model)
    check_for_cpu(model)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.so")
        path.write_bytes(model.content)
        module: Module = get_global_func("packcall.tvm.load_bare")(str(path))
    return module


@register_func("packcall.tvm.link_uploaded")
def _link_uploaded(name: str) -> str:
    """Link a .tar of kernels, and return the name of the library, which is TVM's name for it."""
    try:
        library = linked_kernels(ModelBytes(name, Path(name).read_bytes()))
    except ModelError as error:
        raise ModelError(
            f"the board could not link what it was sent: {error} To tune on a board that has no "
            "compiler, use packcall.TuningRunner, which links on your own machine."
        ) from None
    path = Path(f"{name}.so")
    path.unlink(missing_ok=True)  # An earlier one may still be loaded.
    path.write_bytes(library)
    return path.name


@register_func("packcall.tvm.view")
def _view(tensor: NativeTensor, offset: int, shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
    kind = numpy_dtype(str(dtype))
    return (
        _bytes(tensor)[offset : offset + math.prod(shape) * kind.itemsize].view(kind).reshape(shape)
    )


@register_func("packcall.tvm.copy")
def _copy(source: NativeTensor, target: NativeTensor) -> None:
    np.copyto(_bytes(target), _bytes(source))


def _bytes(tensor: NativeTensor) -> NDArray[np.uint8]:
    numpy_dtype(tensor.dtype)  # NumPy may have yet to learn of bfloat16.
    array = as_array(tensor)
    if not array.flags.c_contiguous:
        raise ValueError(f"TVM's protocol has only contiguous tensors, and {tensor} is not one")
    flat: NDArray[np.uint8] = array.reshape(-1).view(np.uint8)
    return flat
