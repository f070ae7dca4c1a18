"""Files that outlast a session, named by their SHA-256. The least recently used go first.

Whatever is read is checked against its name. So a worker may be killed, or the power cut, at any
point, and several servers may share one folder, with no locks: a damaged entry is only a miss.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from packcall.rpc._wire._payload import PIECE

_DIGEST = re.compile("[0-9a-f]{64}")


class Cache:
    def __init__(self, folder: Path, capacity: int) -> None:
        self._folder = folder
        self._capacity = capacity

    def get(self, digest: str) -> Iterator[bytes]:
        """Yield an entry's contents. A miss is a KeyError, which may come after the last piece."""
        path = self._path(digest)
        hasher = hashlib.sha256()
        with contextlib.suppress(OSError):
            with path.open("rb") as file:
                for piece in pieces(file):
                    hasher.update(piece)
                    yield piece
            if hasher.hexdigest() == digest:
                os.utime(path)
                return
            path.unlink()
        raise KeyError(digest)

    def put(self, digest: str, size: int, contents: Iterable[bytes]) -> None:
        """A cache that cannot be written costs only speed, so that is logged and not raised."""
        path = self._path(digest)
        if size > self._capacity:
            return
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._shrink_to(self._capacity - size)
            with path.open("wb") as file:
                file.writelines(contents)
        except OSError as error:
            print(f"cannot write to the cache in {self._folder}: {error}", file=sys.stderr)
            with contextlib.suppress(OSError):
                path.unlink()

    def _shrink_to(self, size: int) -> None:
        entries = []
        for path in self._folder.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if _DIGEST.fullmatch(path.name):
                    status = path.stat()
                    entries.append((status.st_mtime_ns, status.st_size, path))
        for _, entry_size, path in sorted(entries, reverse=True):
            size -= entry_size
            if size < 0:
                path.unlink(missing_ok=True)

    def _path(self, digest: str) -> Path:
        if not _DIGEST.fullmatch(digest):
            raise ValueError(f"{digest[:80]!r} is not a SHA-256 in lower-case hex")
        return self._folder / digest


def pieces(file: BinaryIO) -> Iterator[bytes]:
    return iter(lambda: file.read(PIECE), b"")


def mismatch(what: str) -> ValueError:
    return ValueError(f"{what} does not match its SHA-256. Did it change while it was being sent?")
