"""What a client may ask of a worker by name: globals, batches, tensors, files and the cache."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import stat
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from packcall.ffi import Function, Module, get_global_func, list_global_func_names, load_module
from packcall.ffi._native import NativeModule, NativeTensor, as_array
from packcall.rpc._arguments import check_file_name
from packcall.rpc._calls._batches import run_batch
from packcall.rpc._calls._handles import Endpoint
from packcall.rpc._calls._values import Held
from packcall.rpc._wire._payload import PIECE, Inflow


def services(root: Path, cache: Cache, client: Endpoint) -> dict[str, Callable[..., Any]]:
    folder = SessionFolder(root, cache)

    def recall(digest: str) -> Held | None:
        try:
            return Held(b"".join(cache.get(digest, size=-1)))  # Joining one piece copies nothing.
        except KeyError:
            return None

    def remember(digest: str, data: bytes) -> Held:
        if hashlib.sha256(data).hexdigest() != digest:
            raise mismatch("the data")
        cache.put(digest, len(data), [data])
        return Held(data)

    return {
        "get_function": get_global_func,
        "get_functions": _get_functions,
        "find": NativeModule._find,
        "map": functools.partial(run_batch, client),
        "read_tensor": as_array,
        "write_tensor": lambda handle, stream: _write_tensor(client.exports[handle], stream),
        "upload": lambda name, digest, stream: folder.upload(name, digest, stream.rest()),
        "restore": folder.restore,
        "download": folder.download,
        "remove": folder.remove,
        "listdir": folder.listdir,
        "load_module": folder.load_module,
        "recall": recall,
        "remember": remember,
    }


def _get_functions(prefix: str) -> dict[str, Function]:
    names = (name for name in list_global_func_names() if name.startswith(prefix))
    return {name: get_global_func(name) for name in names}


def _write_tensor(tensor: NativeTensor, stream: Inflow) -> None:
    target = as_array(tensor)
    if not target.flags.writeable:
        raise ValueError("cannot copy into a read-only tensor")
    if stream.remaining != target.nbytes:
        raise ValueError(f"cannot copy {stream.remaining:,} bytes into {tensor}")
    stream.read_into(target)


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


_DIGEST = re.compile("[0-9a-f]{64}")


class Cache:
    """Files under their SHA-256, which only this user can read, whoever else can use the folder.

    An entry is always a new file, so nothing that another user has put in its place is written to.
    """

    def __init__(self, folder: Path, capacity: int) -> None:
        self._folder = folder
        self._capacity = capacity

    def get(self, digest: str, size: int = PIECE) -> Iterator[bytes]:
        """Yield an entry's contents. A miss is a KeyError, which may come after the last piece."""
        path = self._path(digest)
        hasher = hashlib.sha256()
        with contextlib.suppress(OSError):
            with _open_entry(path) as file:
                for piece in pieces(file, size):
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
            path.unlink(missing_ok=True)
            with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.writelines(contents)
        except FileExistsError:  # Another server is writing the same entry.
            pass
        except OSError as error:
            print(f"cannot write to the cache in {self._folder}: {error}", file=sys.stderr)
            with contextlib.suppress(OSError):
                path.unlink()

    def make_private(self) -> None:
        """Take other users' rights from the entries that are there already."""
        with contextlib.suppress(OSError):
            for path, status in self._entries():
                if status.st_mode & 0o077:
                    with contextlib.suppress(OSError), _open_entry(path) as file:
                        os.fchmod(file.fileno(), 0o600)

    def _shrink_to(self, size: int) -> None:
        for path, status in sorted(self._entries(), key=lambda entry: -entry[1].st_mtime_ns):
            size -= status.st_size
            if size < 0:
                path.unlink(missing_ok=True)

    def _entries(self) -> Iterator[tuple[Path, os.stat_result]]:
        for path in self._folder.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if _DIGEST.fullmatch(path.name) and _is_own_file(status := path.lstat()):
                    yield path, status

    def _path(self, digest: str) -> Path:
        if not _DIGEST.fullmatch(digest):
            raise ValueError(f"{digest[:80]!r} is not a SHA-256 in lower-case hex")
        return self._folder / digest


def _is_own_file(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid()


@contextlib.contextmanager
def _open_entry(path: Path) -> Iterator[BinaryIO]:
    """Open an entry to read. A link, a FIFO or another user's file is an OSError."""
    careful = os.O_NOFOLLOW | os.O_NONBLOCK
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | careful)) as file:
        if not _is_own_file(os.fstat(file.fileno())):
            raise PermissionError(f"{path} is not a file of this user's")
        yield file


def pieces(file: BinaryIO, size: int = PIECE) -> Iterator[bytes]:
    return iter(lambda: file.read(size), b"")


def mismatch(what: str) -> ValueError:
    return ValueError(f"{what} does not match its SHA-256. Did it change while it was being sent?")
