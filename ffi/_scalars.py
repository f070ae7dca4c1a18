"""The small values that Python has no type for."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

DTYPES = {  # DLPack's kind, and the width in bits
    "bool": (6, 8),
    **{f"int{bits}": (0, bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits) for bits in (16, 32, 64)},
    "bfloat16": (4, 16),
    **{f"complex{bits}": (5, bits) for bits in (64, 128)},
}


class DataType(str):
    """The type of a tensor's elements. It is NumPy's name for that type, such as "float32"."""

    __slots__ = ()

    def __new__(cls, dtype: DTypeLike | str) -> DataType:
        if isinstance(dtype, str) and dtype in DTYPES:
            return super().__new__(cls, dtype)
        if dtype is None:  # NumPy would take this for float64.
            raise TypeError('expected a dtype, such as "float32", not None')
        resolved: np.dtype[Any] = np.dtype(dtype)
        if resolved.name not in DTYPES:
            raise TypeError(f"packcall has no dtype {resolved}. It has {', '.join(DTYPES)}.")
        if not resolved.isnative:
            raise TypeError(
                f"the dtype {resolved.str} is byte-swapped. Convert with astype({resolved.name!r})."
            )
        return super().__new__(cls, resolved.name)

    @property
    def itemsize(self) -> int:
        return DTYPES[self][1] // 8


class Pointer:
    """An address that native code gave or expects. packcall never dereferences it."""

    __slots__ = ("_address",)

    def __init__(self, address: int) -> None:
        self._address = operator.index(address)
        if not 0 <= self._address < 2**64:
            raise OverflowError(f"an address has 64 bits and no sign, so it cannot be {address}")

    @property
    def address(self) -> int:
        return self._address

    def __eq__(self, other: object) -> bool:
        return self._address == other._address if isinstance(other, Pointer) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._address)

    def __repr__(self) -> str:
        return f"Pointer({self._address:#x})"
