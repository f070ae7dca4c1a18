"""The functions, tensors and modules that the core holds in this process."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from packcall.ffi._binding import binding, builtins
from packcall.ffi._device import CODES, Device
from packcall.ffi._function import Function
from packcall.ffi._local import LOCAL
from packcall.ffi._module import Module
from packcall.ffi._registry import register_func
from packcall.ffi._scalars import DataType
from packcall.ffi._tensor import EMPTY, Tensor, refuse_masked

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

_DLPACK_VERSION = (1, 0)
_BufferBase: Any = builtins["buffer_base"]()

NativeFunction = binding.Function
Function.register(NativeFunction)

as_array: Callable[[NativeTensor], NDArray[Any]] = binding.as_array
"""The quickest way to a NumPy view of a tensor on the CPU."""


class Layout(NamedTuple):
    address: int
    read_only: bool
    device: Device
    dtype: DataType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements."""


class NativeTensor(binding.Object, _BufferBase, Tensor):  # type: ignore[misc]
    __slots__ = ()

    def _layout(self) -> Layout:
        fields = builtins["tensor_layout"](self)
        middle = 2 + len(fields) // 2
        return Layout._make((*fields[:4], fields[4:middle], fields[middle:]))

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout().shape

    @property
    def dtype(self) -> DataType:
        return self._layout().dtype

    @property
    def device(self) -> Device:
        return self._layout().device

    def numpy(self) -> NDArray[Any]:
        return as_array(self).copy()

    def _assign(self, array: NDArray[Any]) -> None:
        target = as_array(self)
        if not target.flags.writeable:
            raise ValueError("cannot copy into a read-only tensor")
        target[...] = array

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        view = as_array(self)
        array = view if dtype is None else view.astype(dtype, copy=False)
        if copy is False and array is not view:
            raise ValueError(f"a {view.dtype} tensor cannot become {array.dtype} without a copy")
        return array.copy() if copy and array is view else array

    def __dlpack_device__(self) -> tuple[int, int]:
        device = self.device
        return CODES[device.kind], device.index

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if stream not in (None, -1):
            raise BufferError("packcall cannot synchronise with a stream")
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            raise BufferError(f"the tensor is on {self.device}, and cannot move to {dl_device}")
        versioned = max_version is not None and tuple(max_version) >= _DLPACK_VERSION
        return builtins["to_dlpack"](self.numpy() if copy else self, versioned, bool(copy))


class NativeModule(binding.Object, Module):
    __slots__ = ()
    _host = LOCAL

    @property
    def name(self) -> str:
        return os.fsdecode(builtins["module_name"](self))

    def _find(self, name: str) -> Function | None:
        function: Function | None = builtins["module_find"](self, name)
        return function


def from_dlpack(source: Any) -> Tensor:
    """Return a tensor that shares the memory of a DLPack capsule or an object with `__dlpack__`."""
    refuse_masked(source)
    capsule = source
    if hasattr(source, "__dlpack__"):
        try:
            capsule = source.__dlpack__(max_version=_DLPACK_VERSION)
        except TypeError:  # The protocol's way of saying that the producer predates versions.
            capsule = source.__dlpack__()
    result: Tensor = builtins["from_dlpack"](binding.opaque(capsule))
    return result


def load_module(path: str | os.PathLike[str]) -> Module:
    """Load a shared library, or a file of a kind that has a loader, such as a .tflite model."""
    module: Module = builtins["load_module"](os.fsencode(path))
    return module


def make_module(name: str, functions: Mapping[str, Callable[..., Any]]) -> Module:
    """Return a module of Python functions, which native code can use like any other."""
    module: Module = builtins["make_module"](os.fsencode(name), dict(functions).get)
    return module


@register_func(EMPTY)
def _empty(shape: tuple[int, ...], dtype: DataType, dev: Device) -> Any:
    if dev.kind != "cpu":
        raise ValueError(f"packcall allocates tensors only on a cpu, not on {dev}")
    return builtins["empty"](dtype, *map(int, shape))
