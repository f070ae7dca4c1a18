"""Class names, from a label file or from the zip archive at the end of a model.

A label file is UTF-8 with a class on each line: `label`, `index label`, `index: label` or
`index,label`. Two things in it can be read either way, and the model's class count settles both:
whether a blank line is a class, and whether a leading number is an index or part of the name.
"""

from __future__ import annotations

import io
import re
import zipfile
import zlib
from contextlib import suppress
from typing import IO, NamedTuple

MAX_LABEL_BYTES = 16 << 20

_INDEXED = re.compile(r"(\d{1,9})(?:\s*[:,]\s*|\s+)(.*)")
_UNREADABLE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError)


class Naming(NamedTuple):
    """Labels by class index, and whether they agree with the number of classes."""

    names: dict[int, str]
    fits: bool


class Labels:
    """The lines of one label file."""

    def __init__(self, source: str, stream: IO[bytes]) -> None:
        self.source = source
        self._lines = [line.strip() for line in _decode(source, stream).rstrip().split("\n")]
        self._filled = [line for line in self._lines if line]
        if not self._filled:
            raise ValueError(f"{source}: the file has no labels in it")

    def __len__(self) -> int:
        return len(self._filled)

    def for_classes(self, count: int) -> Naming:
        """Read the lines as labels for an output with `count` classes."""
        indexed = self._indexed()
        if len(indexed) == len(self) and max(indexed) < count:
            return Naming(indexed, fits=True)
        for lines in self._filled, self._lines:
            if len(lines) == count:
                return Naming({i: line for i, line in enumerate(lines) if line}, fits=True)
        if 2 * len(indexed) <= len(self):
            return Naming(dict(enumerate(self._filled)), fits=False)
        self._require_distinct_indices()
        return Naming(indexed, fits=False)

    def _indexed(self) -> dict[int, str]:
        matches = map(_INDEXED.fullmatch, self._filled)
        return {int(match[1]): match[2] for match in matches if match}

    def _require_distinct_indices(self) -> None:
        seen = set()
        for number, line in enumerate(self._lines, 1):
            if not line:
                continue
            match = _INDEXED.fullmatch(line)
            if not match or int(match[1]) in seen:
                problem = "repeats an index" if match else "has no index, unlike the other lines"
                raise ValueError(
                    f"{self.source}: line {number}, {line[:40]!r}, {problem}. Correct or remove it."
                )
            seen.add(int(match[1]))


def read_labels(path: str) -> Labels:
    with open(path, "rb") as stream:
        return Labels(path, stream)


def embedded_labels(model: bytes) -> list[Labels]:
    """The text files packed into a model that may be labels, the likeliest first.

    They are an extra: a model whose archive is missing or unreadable still runs, with none.
    """
    found = []
    with suppress(*_UNREADABLE), zipfile.ZipFile(io.BytesIO(model)) as archive:
        names = [name for name in archive.namelist() if name.lower().endswith(".txt")]
        for name in sorted(names, key=lambda name: "label" not in name.lower()):
            with suppress(*_UNREADABLE), archive.open(name) as stream:
                found.append(Labels(f"{name} in the model", stream))
    return found


def _decode(source: str, stream: IO[bytes]) -> str:
    data = stream.read(MAX_LABEL_BYTES + 1)
    if len(data) > MAX_LABEL_BYTES:
        raise ValueError(f"{source}: a label file may be at most {MAX_LABEL_BYTES >> 20} MiB")
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        raise ValueError(f"{source}: it is not UTF-8 text. Save the labels as UTF-8.") from None
