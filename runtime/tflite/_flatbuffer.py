"""A FlatBuffers reader for bytes that may be anything.

Every read is checked, and raises `FormatError` rather than leave the buffer. Offsets can be shared,
so a small buffer can describe a huge tree: the work on one is capped in proportion to its size.
A field is known by its slot, which is its place in the schema's table. A union takes two.
"""

from __future__ import annotations

import struct
from typing import Any

_WORK_PER_BYTE = 4


class FormatError(ValueError):
    """The bytes are not what the schema describes."""


def root(data: bytes) -> Table:
    buffer = _Buffer(data)
    return Table(buffer, buffer.follow(0))


class _Buffer:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self._work_left = _WORK_PER_BYTE * len(data)

    def check(self, start: int, size: int) -> None:
        if start < 0 or start + size > len(self.data):
            raise FormatError(f"refers to data beyond its {len(self.data):,} bytes")

    def read(self, code: str, start: int, count: int = 1) -> tuple[Any, ...]:
        """Read `count` values of one `struct` format code."""
        self.check(start, count * struct.calcsize(code))
        self._work_left -= count
        if self._work_left < 0:
            raise FormatError("refers to the same data too many times")
        return struct.unpack_from(f"<{count}{code}", self.data, start)

    def follow(self, start: int) -> int:
        offset: int = self.read("I", start)[0]
        return start + offset


class Table:
    """One table. A field that is absent reads as zero, empty or None."""

    def __init__(self, buffer: _Buffer, start: int) -> None:
        self._buffer = buffer
        self._start = start
        vtable = start - buffer.read("i", start)[0]
        vtable_size, size = buffer.read("H", vtable, 2)
        buffer.check(start, size)
        self._offsets: tuple[int, ...] = buffer.read("H", vtable, vtable_size // 2)[2:]

    def number(self, slot: int, code: str) -> int:
        start = self.position(slot)
        return self._buffer.read(code, start)[0] if start else 0

    def real(self, slot: int) -> float:
        return self.number(slot, "f")

    def numbers(self, slot: int, code: str) -> tuple[Any, ...]:
        return self._buffer.read(code, *self._vector(slot))

    def first_bytes(self, slot: int, most: int) -> bytes:
        start, size = self._vector(slot)
        content: bytes = self._buffer.read("s", start, min(size, most))[0]
        return content

    def length(self, slot: int) -> int:
        return self._vector(slot)[1]

    def text(self, slot: int) -> str:
        start, size = self._vector(slot)
        terminated: bytes = self._buffer.read("s", start, size + 1)[0]
        return terminated[:-1].decode(errors="replace")

    def table(self, slot: int) -> Table | None:
        start = self.position(slot)
        return Table(self._buffer, self._buffer.follow(start)) if start else None

    def tables(self, slot: int) -> list[Table]:
        start, count = self._vector(slot)
        offsets = self._buffer.read("I", start, count)
        return [Table(self._buffer, start + 4 * i + offset) for i, offset in enumerate(offsets)]

    def position(self, slot: int) -> int:
        """Where a field starts, or 0 if it is absent."""
        offset = self._offsets[slot] if slot < len(self._offsets) else 0
        return self._start + offset if offset else 0

    def _vector(self, slot: int) -> tuple[int, int]:
        """Where a vector's elements start, and how many it has."""
        field = self.position(slot)
        if not field:
            return 0, 0
        start = self._buffer.follow(field)
        return start + 4, self._buffer.read("I", start)[0]
