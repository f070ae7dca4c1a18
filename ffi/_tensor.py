"""What all tensors are, wherever their memory is, and how to make one."""

from __future__ import annotations

import abc
import functools
import math
import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from packcall.ffi._device import Device, check_device, cpu
from packcall.ffi._scalars import DataType

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike, NDArray

EMPTY = "packcall.empty"

# NumPy works a name out afresh each time, which is a twentieth of a small remote copy.
_name_of = functools.lru_cache(maxsize=64)(operator.attrgetter("name"))


class Tensor(abc.ABC):
    """An array on a device. If that is this machine's CPU, `numpy.asarray` gives a view of it."""

    __slots__ = ()

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]: ...

    @property
    @abc.abstractmethod
    def dtype(self) -> DataType: ...

    @property
    @abc.abstractmethod
    def device(self) -> Device: ...

    @abc.abstractmethod
    def numpy(self) -> NDArray[Any]:
        """Return a copy, as a NumPy array."""

    @abc.abstractmethod
    def _assign(self, array: NDArray[Any]) -> None:
        """Copy in an array of this shape and dtype."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def copyfrom(self, source: ArrayLike) -> Tensor:
        """Copy in an array or tensor of exactly this shape and dtype, and return this tensor."""
        array = _in_native_order(source)
        if _name_of(array.dtype) != self.dtype:
            raise TypeError(
                f"cannot copy {array.dtype} values into a {self.dtype} tensor. "
                f"If a cast is what you want, use astype({str(self.dtype)!r})."
            )
        if array.shape != self.shape:
            raise ValueError(f"cannot copy shape {array.shape} into a tensor of shape {self.shape}")
        self._assign(array)
        return self

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError(f"a tensor on {self.device} cannot become an array without a copy")
        return np.asarray(self.numpy(), dtype)

    def __repr__(self) -> str:
        return f"<packcall.Tensor {self.dtype}{list(self.shape)} on {self.device}>"


def empty(
    shape: int | Iterable[int], dtype: DTypeLike | str = "float32", dev: Device | None = None
) -> Tensor:
    """Return an uninitialised tensor, aligned to 64 bytes, on `dev` or this machine's CPU."""
    extents = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    dev = check_device(cpu() if dev is None else dev)
    result: Tensor = dev._host.get_function(EMPTY)(extents, DataType(dtype), dev)
    return result


def tensor(array: ArrayLike, dev: Device | None = None) -> Tensor:
    """Return a copy of `array` on `dev` or this machine's CPU."""
    source = _in_native_order(array)
    return empty(source.shape, source.dtype, dev).copyfrom(source)


def refuse_masked(source: object) -> None:
    is_subclass = type(source) is not np.ndarray and isinstance(source, np.ndarray)
    if is_subclass and isinstance(source, np.ma.MaskedArray):  # Touching np.ma imports it.
        raise TypeError("a masked array would lose its mask. Pass its filled() or its data.")


def _in_native_order(source: ArrayLike) -> NDArray[Any]:
    refuse_masked(source)
    array = np.asarray(source)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
