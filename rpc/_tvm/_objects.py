"""What a TVM client's values stand for. Its handles are keys to a table, and are never reused."""

from __future__ import annotations

import itertools
import math
from typing import Any

from packcall.ffi import DataType, Device, Module, Pointer, Tensor
from packcall.ffi._device import CODES
from packcall.ffi._host import Host
from packcall.ffi._scalars import DTYPES
from packcall.rpc._tvm._codec import Address, Dtype, Place, Reference, Tag, View, tag_of

MAX_HANDLES = 1 << 20

_KINDS = {code: kind for kind, code in CODES.items()}
_DTYPES = {Dtype(*layout, 1): DataType(name) for name, layout in DTYPES.items()}


class Objects:
    def __init__(self, board: Host) -> None:
        self._board = board
        self._table: dict[int, Any] = {}
        self._numbers = itertools.count(1)

    def add(self, value: object) -> Address:
        if len(self._table) >= MAX_HANDLES:
            raise MemoryError(f"a TVM client may hold up to {MAX_HANDLES:,} objects at once")
        handle = next(self._numbers)
        self._table[handle] = value
        return Address(handle)

    def get(self, handle: int) -> Any:
        if handle not in self._table:
            raise ValueError(f"the session has no handle {handle:#x}: it was freed, or never given")
        return self._table[handle]

    def free(self, address: Address | None) -> None:
        if address and address.value:
            self.get(address.value)
            del self._table[address.value]

    def device(self, place: Place) -> Device:
        if place.code not in _KINDS:
            raise ValueError(f"packcall knows no device of type {place.code}")
        return Device(_KINDS[place.code], place.number, _host=self._board)

    def tensor(self, view: View) -> Tensor:
        dtype = data_type(view.dtype)
        whole = self._allocation(view)
        if (view.offset, view.shape, dtype) == (0, whole.shape, whole.dtype):
            return whole
        return self._part(whole, view.offset, view.shape, dtype)

    def span(self, view: View, size: int) -> Tensor:
        """A tensor of any dtype and shape that is the first `size` bytes of `view`."""
        whole = self._allocation(view)
        if (view.offset, size) == (0, whole.nbytes):
            return whole
        return self._part(whole, view.offset, (size,), DataType("uint8"))

    def argument(self, value: Any) -> Any:
        """Bytes are left as a view of their frame."""
        if isinstance(value, View):
            return self.tensor(value)
        if isinstance(value, Reference):
            return self.get(value.handle)
        if isinstance(value, Place):
            return self.device(value)
        if isinstance(value, Dtype):
            return data_type(value)
        return Pointer(value.value) if isinstance(value, Address) else value

    def result(self, value: Any) -> tuple[Any, ...]:
        """The values that return `value`. What TVM cannot carry stays here, to be passed back."""
        if isinstance(value, Tensor):
            place, dtype = _place(value.device), _dtype(value.dtype)  # These may fail.
            address = self.add(value)
            view = View(address.value, place, dtype, value.shape, 0)
            return Tag.TENSOR.value, view, address
        if isinstance(value, Device):
            value = _place(value)
        elif isinstance(value, DataType):
            value = _dtype(value)
        elif isinstance(value, Pointer):
            value = Address(value.address)
        if (tag := tag_of(value)) is not None:
            return tag.value, value
        tag = Tag.MODULE if isinstance(value, Module) else Tag.OBJECT
        return (Tag.FUNCTION if callable(value) else tag).value, self.add(value)

    def _allocation(self, view: View) -> Tensor:
        whole = self.get(view.handle)
        if not isinstance(whole, Tensor):
            raise TypeError(f"the handle {view.handle:#x} is not a tensor's")
        if self.device(view.place) != whole.device:
            raise ValueError(f"{whole} is not on {self.device(view.place)}")
        return whole

    def _part(self, whole: Tensor, offset: int, shape: tuple[int, ...], dtype: DataType) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if min(shape, default=0) < 0 or offset + size > whole.nbytes:
            raise ValueError(f"{dtype}{list(shape)} at byte {offset:,} does not fit in {whole}")
        part: Tensor = self._board.get_function("packcall.tvm.view")(whole, offset, shape, dtype)
        return part


def data_type(dtype: Dtype) -> DataType:
    if dtype not in _DTYPES:
        raise TypeError(
            f"packcall has no dtype of code {dtype.code}, {dtype.bits} bits and {dtype.lanes} "
            f"lanes. It has {', '.join(DTYPES)}."
        )
    return _DTYPES[dtype]


def _dtype(dtype: DataType) -> Dtype:
    return Dtype(*DTYPES[dtype], 1)


def _place(device: Device) -> Place:
    return Place(CODES[device.kind], device.index)
