"""Outputs in .npz archives, written and read a run at a time.

The outputs of one run are stored as they are, and those of several along a new first axis, with the
runs' names as `samples`. Each output's scale and zero point are in the archive's comment.
"""

from __future__ import annotations

import contextlib
import functools
import io
import json
import math
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from numpy.lib import format as npy

from packcall._data._arrays import read_header
from packcall.runtime import TensorInfo
from packcall.runtime._atomic import replacing

if TYPE_CHECKING:
    from numpy.typing import NDArray

DAMAGED = zipfile.BadZipFile, zlib.error, EOFError, RuntimeError


class OutputWriter(contextlib.ExitStack):
    """Keeps outputs in temporary files until `save`. Without a `path`, it keeps nothing."""

    def __init__(self, infos: Sequence[TensorInfo], path: str | None) -> None:
        super().__init__()
        self._infos, self._path = infos, path
        self.keys = [info.name for info in infos]
        if len(set(filter(None, self.keys))) != len(infos):
            self.keys = [f"arr_{position}" for position in range(len(infos))]
        spool = functools.partial(tempfile.TemporaryFile, "w+b", 0)
        self._spools: list[Any] = [self.enter_context(spool()) for _ in infos if path]
        self._forms: list[set[tuple[tuple[int, ...], np.dtype[Any]]]] = [set() for _ in infos]
        self._names: list[str] = []

    def add(self, name: str, arrays: Sequence[NDArray[Any]]) -> None:
        self._names += [name] * bool(self._path)
        for spool, forms, array in zip(self._spools, self._forms, arrays):
            stored = array.astype(bytes) if array.dtype.hasobject else array
            forms.add((stored.shape, stored.dtype))
            np.save(saved := io.BytesIO(), stored)  # Saving to a file would hide why it failed.
            rest = saved.getbuffer()
            try:
                while rest:
                    rest = rest[spool.write(rest) :]
            except OSError as error:
                raise OSError(error.errno, error.strerror, self._path) from None

    def save(self, stacked: bool) -> None:
        """An output whose shape varies is stored for each run, as NAME/0, NAME/1 and so on."""
        if not self._path:
            return
        # numpy.savez takes names as keyword arguments, so it cannot save an output called "file".
        with replacing(self._path) as draft, zipfile.ZipFile(draft, "w") as archive:

            def member(key: str) -> IO[bytes]:
                return archive.open(f"{key}.npy", "w", force_zip64=True)

            for key, spool, ((shape, dtype), *others) in zip(self.keys, self._spools, self._forms):
                spool.seek(0)
                if others:
                    for position in range(len(self._names)):
                        with member(f"{key}/{position}") as stream:
                            np.save(stream, np.load(spool))
                    continue
                with member(key) as stream:
                    if not stacked:
                        shutil.copyfileobj(spool, stream)
                        continue
                    header = {"descr": dtype.str, "fortran_order": False}
                    npy.write_array_header_1_0(
                        stream, {**header, "shape": (len(self._names), *shape)}
                    )
                    stream.writelines(np.load(spool).tobytes() for _ in self._names)
            if stacked and "samples" not in self.keys:
                with member("samples") as stream:
                    np.save(stream, np.array(self._names))
            scales = {key: x[3:5] for key, x in zip(self.keys, self._infos) if x.scale}
            archive.comment = json.dumps(scales).encode() if scales else b""


class Archive:
    """An .npz file, of which only the arrays' headers are held."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.arrays: dict[str, TensorInfo] = {}
        with self._opened() as archive:
            scales = {}
            with contextlib.suppress(ValueError):
                scales = dict(json.loads(archive.comment))
            for key in (name.removesuffix(".npy") for name in archive.namelist()):
                with archive.open(f"{key}.npy") as stream:
                    shape, _, dtype = read_header(stream)
                self.arrays[key] = TensorInfo(key, shape, dtype, *scales.get(key, (0.0, 0)))

    def rows(self, key: str, count: int) -> Iterator[NDArray[Any]]:
        """Yield an array in `count` equal parts, each in the shape that follows its first axis."""
        with self._opened() as archive, archive.open(f"{key}.npy") as stream:
            shape, is_fortran, dtype = read_header(stream)
            if dtype.hasobject:
                raise ValueError(f"its array {key!r} holds pickled objects. Save plain arrays.")
            if is_fortran or count == 1:
                stream.seek(0)
                whole = npy.read_array(stream)
                yield from whole if shape[:1] == (count,) else [whole]
                return
            for _ in range(count):
                data = stream.read(math.prod(shape[1:]) * dtype.itemsize)
                yield np.frombuffer(data, dtype).reshape(shape[1:])

    @contextlib.contextmanager
    def _opened(self) -> Iterator[zipfile.ZipFile]:
        try:
            with zipfile.ZipFile(self.path) as archive:
                yield archive
        except (*DAMAGED, KeyError) as error:
            raise ValueError(f"{self.path} is not an archive of numpy.savez ({error})") from error
        except ValueError as error:
            raise ValueError(f"{self.path}: {error}") from error
