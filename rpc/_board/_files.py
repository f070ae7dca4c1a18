"""The session's folder."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from packcall.ffi import Module, load_module
from packcall.rpc._arguments import check_file_name
from packcall.rpc._board._cache import Cache, mismatch, pieces
from packcall.rpc._wire._payload import PIECE


class SessionFolder:
    def __init__(self, root: Path, cache: Cache) -> None:
        self._root = root
        self._cache = cache

    def upload(self, name: str, digest: str | None, contents: Iterable[bytes]) -> None:
        """Write a file. With a digest, check it against that, and cache it."""
        with self._replacing(name) as file:
            if digest is None:
                file.writelines(contents)
                return
            hasher = hashlib.sha256()
            for piece in contents:
                hasher.update(piece)
                file.write(piece)
            if hasher.hexdigest() != digest:
                raise mismatch(repr(name))
            size = file.tell()
            file.seek(0)
            self._cache.put(digest, size, pieces(file))

    def restore(self, name: str, digest: str) -> bool:
        """Write a file from the cache, if it is there."""
        try:
            with self._replacing(name) as file:
                file.writelines(self._cache.get(digest))
        except KeyError:
            return False
        return True

    def download(self, name: str, offset: int) -> tuple[bytes, int]:
        """Return a piece of a file, and the file's size."""
        with self._existing(name).open("rb") as file:
            file.seek(offset)
            return file.read(PIECE), os.fstat(file.fileno()).st_size

    def remove(self, name: str) -> None:
        self._existing(name).unlink()

    def listdir(self) -> list[str]:
        return sorted(os.listdir(self._root))

    def load_module(self, name: str) -> Module:
        # The dynamic loader hands back whatever it loaded from the same path before. A path that
        # is unique to the file's inode makes it load the latest upload.
        path = self._existing(name)
        alias = Path(tempfile.gettempdir(), str(path.stat().st_ino))
        with contextlib.suppress(FileExistsError):
            alias.symlink_to(self._root)
        return load_module(alias / name)

    @contextlib.contextmanager
    def _replacing(self, name: str) -> Iterator[BinaryIO]:
        """A file appears whole or not at all, and an earlier one that is mapped stays intact."""
        path = self._root / check_file_name(name)
        with tempfile.TemporaryDirectory() as scratch:
            partial = Path(scratch, name)
            with partial.open("w+b") as file:
                yield file
            partial.replace(path)

    def _existing(self, name: str) -> Path:
        path = self._root / check_file_name(name)
        if not path.exists():
            held = ", ".join(map(repr, self.listdir())) or "nothing"
            raise FileNotFoundError(
                f"the session has no file {name!r}. Upload it first. Its folder holds {held}."
            )
        return path
