"""NumPy arrays as tensors and back, without a copy, whatever their strides."""

from __future__ import annotations

import importlib
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from packcall.ffi._binding import binding, builtins
from packcall.ffi._native import NativeTensor
from packcall.ffi._scalars import DataType
from packcall.ffi._tensor import refuse_masked

if TYPE_CHECKING:
    from numpy.typing import NDArray


def to_tensor(array: NDArray[Any]) -> NativeTensor:
    refuse_masked(array)
    dtype = DataType(array.dtype)
    # NumPy gives any stride at all to an axis that is never stepped along.
    steps = [
        step if size > 1 and array.size else 0 for size, step in zip(array.shape, array.strides)
    ]
    if not array.flags.aligned or any(step % array.itemsize for step in steps):
        raise ValueError(
            f"the {dtype} array is unaligned, as a field of a packed record is. Pass a copy()."
        )
    address, read_only = array.__array_interface__["data"]
    strides = (step // array.itemsize for step in steps)
    owner = binding.opaque(array)
    result: NativeTensor = builtins["view"](
        owner, address, read_only, dtype, *array.shape, *strides
    )
    return result


def to_array(tensor: NativeTensor) -> NDArray[Any]:
    layout = tensor._layout()
    if layout.device.kind != "cpu":
        raise ValueError(f"NumPy cannot read a tensor on {layout.device}")
    if layout.dtype == "bfloat16":
        importlib.import_module("ml_dtypes")  # It teaches NumPy that type.
    itemsize = layout.dtype.itemsize
    if not layout.address and 0 in layout.shape:
        return np.empty(layout.shape, layout.dtype)
    interface = {
        "version": 3,
        "data": (layout.address, layout.read_only),
        "typestr": f"|V{itemsize}",  # The interface has no spelling for bfloat16.
        "shape": layout.shape,
        "strides": tuple(stride * itemsize for stride in layout.strides),
    }
    owner: Any = SimpleNamespace(__array_interface__=interface, tensor=tensor)
    return np.asarray(owner).view(layout.dtype)
