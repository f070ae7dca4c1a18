"""Outputs in .npz archives, written and read a run at a time.

The outputs of one run are stored as they are, and those of several along a new first axis, with the
runs' names as `samples`. Each output's scale and zero point are in the archive's comment.
"""

from __future__ import annotations

import contextlib
import json
import math
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from numpy.lib import format as npy

from packcall._data._arrays import read_header, read_npy
from packcall._files import MARK, Spool, check_regular
from packcall.runtime import TensorInfo
from packcall.runtime._atomic import replacing

if TYPE_CHECKING:
    from numpy.typing import NDArray

_DAMAGED = zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, KeyError


class OutputWriter:
    """Keeps the outputs of runs in a temporary file until `save`."""

    def __init__(self, infos: Sequence[TensorInfo]) -> None:
        self._infos, self._spool = infos, Spool()
        self.keys = [info.name for info in infos]
        if len(set(filter(None, self.keys))) != len(infos):
            self.keys = [f"arr_{position}" for position in range(len(infos))]
        self._spans: list[list[slice]] = [[] for _ in infos]
        self._forms: list[set[tuple[tuple[int, ...], np.dtype[Any]]]] = [set() for _ in infos]
        self._names: list[str] = []

    def add(self, name: str, arrays: Sequence[NDArray[Any]]) -> None:
        self._names.append(name)
        for spans, forms, array in zip(self._spans, self._forms, arrays):
            stored = array.astype(bytes) if array.dtype.hasobject else array
            forms.add((stored.shape, stored.dtype))
            spans.append(self._spool.put_array(stored))

    def save(self, path: Path, stacked: bool) -> None:
        """Write the archive. An output whose shape varies is stored as NAME/0, NAME/1 and so on."""
        # numpy.savez takes names as keyword arguments, so it cannot save an output called "file".
        with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:

            def member(key: str) -> IO[bytes]:
                entry = zipfile.ZipInfo(f"{key}.npy")
                entry.comment = MARK
                return archive.open(entry, "w", force_zip64=True)

            for key, spans, ((shape, dtype), *others) in zip(self.keys, self._spans, self._forms):
                if others or not stacked:
                    for position, span in enumerate(spans):
                        with member(f"{key}/{position}" if others else key) as stream:
                            stream.write(self._spool.get(span))
                    continue
                with member(key) as stream:
                    header = {"descr": dtype.str, "fortran_order": False}
                    npy.write_array_header_1_0(stream, {**header, "shape": (len(spans), *shape)})
                    stream.writelines(self._spool.get_array(span).tobytes() for span in spans)
            if stacked and "samples" not in self.keys:
                with member("samples") as stream:
                    np.save(stream, np.array(self._names))
            scales = {key: x[3:5] for key, x in zip(self.keys, self._infos) if x.scale}
            archive.comment = json.dumps(scales).encode() if scales else b""


class Archive:
    """An .npz file, of which only the arrays' headers are held."""

    def __init__(self, path: str) -> None:
        check_regular(path)
        self.path = path
        self.arrays: dict[str, TensorInfo] = {}
        with self._opened() as archive:
            scales = {}
            with contextlib.suppress(ValueError, TypeError, RecursionError):
                written = dict(json.loads(archive.comment)).items()
                scales = {key: (float(scale), int(zero)) for key, (scale, zero) in written}
            for name in (each for each in archive.namelist() if each.endswith(".npy")):
                with archive.open(name) as stream:
                    shape, _, dtype = read_header(stream)
                key = name.removesuffix(".npy")
                self.arrays[key] = TensorInfo(key, shape, dtype, *scales.get(key, (0.0, 0)))

    def read(self, key: str, info: TensorInfo) -> NDArray[Any]:
        """Return an array that must fit an input."""
        with self._opened(f"array {key!r}: ") as archive, archive.open(f"{key}.npy") as stream:
            return read_npy(stream, info)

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
    def _opened(self, subject: str = "") -> Iterator[zipfile.ZipFile]:
        try:
            with zipfile.ZipFile(self.path) as archive:
                yield archive
        except _DAMAGED as error:
            raise ValueError(
                f"{self.path} is not an archive written by numpy.savez ({error})"
            ) from error
        except ValueError as error:
            raise ValueError(f"{self.path}: {subject}{error}") from error
