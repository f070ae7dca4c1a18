"""Large bytes that are kept in a file, so that only the pages in use take memory."""

from __future__ import annotations

import mmap
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from packcall.ffi._binding import binding, builtins


class MappedBytes(mmap.mmap):
    """It passes as `bytes` in any call. Its file is a private copy, which nothing can change."""

    _digest: str
    _terminated: mmap.mmap  # Native code is promised a NUL after the bytes.

    @classmethod
    def of(cls, pieces: Iterable[bytes]) -> MappedBytes:
        import hashlib  # These two would slow `import packcall`.
        import tempfile

        hasher = hashlib.sha256()
        with tempfile.TemporaryFile() as file:
            for piece in pieces:
                hasher.update(piece)
                file.write(piece)
            size = file.tell()
            file.truncate(size + 1)
            mapped = cls(file.fileno(), size, access=mmap.ACCESS_READ)
            mapped._terminated = mmap.mmap(file.fileno(), size + 1, access=mmap.ACCESS_READ)
        mapped._digest = hasher.hexdigest()
        return mapped

    def pieces(self, size: int) -> Iterator[bytes]:
        for start in range(0, len(self), size):
            yield self[start : start + size]
            self.madvise(mmap.MADV_DONTNEED)

    def native(self) -> binding.Object:
        tensor = np.frombuffer(self._terminated, np.uint8)[:-1]
        return binding.construct(builtins["as_bytes"], tensor)

    def seekable(self) -> bool:
        """`zipfile` asks, and a map has no answer before Python 3.13."""
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (self[:],)


def sha256(data: bytes) -> str:
    import hashlib

    return data._digest if isinstance(data, MappedBytes) else hashlib.sha256(data).hexdigest()
