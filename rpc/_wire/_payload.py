"""The bytes after an envelope. They move in pieces, between the connection and their own memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from packcall.rpc._errors import ProtocolError
from packcall.rpc._wire._sockets import Buffer

if TYPE_CHECKING:
    from numpy.typing import NDArray

PIECE = 4 << 20
_SKIPPED = 64 << 10  # This is small, as the reason for skipping may be a lack of memory.
_BYTE = np.dtype("uint8")

Progress = Callable[[int, int], object]
"""Takes the bytes moved so far, and the total."""


class Readable(Protocol):
    """Each method gives all that was asked, or raises EOFError."""

    def read(self, size: int, /) -> bytes: ...

    def readinto(self, target: Buffer, /) -> None: ...


class Outflow:
    """Bytes to send that need not all be in memory. As the last argument, it is a stream."""

    __slots__ = ("parts", "size")

    def __init__(self, size: int, parts: Iterable[Buffer]) -> None:
        self.size, self.parts = size, parts

    @classmethod
    def of_array(cls, array: NDArray[Any]) -> Outflow:
        return cls(array.nbytes, map(_bytes_of, _pieces(array)))

    @classmethod
    def of_bytes(cls, data: bytes) -> Outflow:
        view = memoryview(data)
        return cls(len(data), (view[at : at + PIECE] for at in range(0, len(data), PIECE)))


def reporting(flow: Outflow, progress: Progress) -> Iterator[Buffer]:
    done = 0
    for part in flow.parts:
        yield part
        done += len(part)
        progress(done, flow.size)


class Inflow:
    """A payload that is being received. Nothing can read past its end."""

    __slots__ = ("_progress", "_size", "_stream", "remaining")

    def __init__(self, stream: Readable, size: int, progress: Progress | None = None) -> None:
        self.remaining = self._size = size
        self._stream = stream
        self._progress = progress

    def require(self, size: int) -> None:
        if size > self.remaining:
            raise ProtocolError(
                f"the peer sent a value of {size:,} bytes with only {self.remaining:,} to fill it"
            )

    def read(self, size: int) -> bytes:
        self.require(size)
        data = self._stream.read(size)
        self._advance(size)
        return data

    def read_into(self, array: NDArray[Any]) -> None:
        self.require(array.nbytes)
        for piece in _pieces(array):
            landing = piece if piece.flags.c_contiguous else np.empty(piece.shape, piece.dtype)
            self._stream.readinto(_bytes_of(landing))
            if landing is not piece:
                piece[...] = landing
            self._advance(piece.nbytes)

    def rest(self) -> Iterator[bytes]:
        while self.remaining:
            yield self.read(min(PIECE, self.remaining))

    def skip_rest(self) -> None:
        while self.remaining:
            self.read(min(_SKIPPED, self.remaining))

    def _advance(self, size: int) -> None:
        self.remaining -= size
        if self._progress:
            self._progress(self._size - self.remaining, self._size)


def _pieces(array: NDArray[Any]) -> Iterable[NDArray[Any]]:
    """Views that cover `array` in C order, none larger than `PIECE`."""
    if array.nbytes <= PIECE:
        return (array,)
    if array.flags.c_contiguous:
        array = array.reshape(-1)
    rows = PIECE // (array.nbytes // len(array))
    if not rows:
        return (piece for row in array for piece in _pieces(row))
    return (array[start : start + rows] for start in range(0, len(array), rows))


def _bytes_of(array: NDArray[Any]) -> Buffer:
    """A view if `array` is contiguous, and otherwise a copy."""
    return array.ravel().view(_BYTE).data
