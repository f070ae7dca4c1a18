"""The files that a verb is given: telling them apart, and checking those that it is to write."""

from __future__ import annotations

import contextlib
import csv
import hashlib
import os
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from packcall._arguments import StrPath, UsageError
from packcall._text import printable
from packcall.ffi import Error
from packcall.runtime._atomic import replacing

# Where a spreadsheet may start a cell, with whichever separator, and see a formula.
_FORMULA = re.compile(r"(^|;)(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")
_VALUE = re.compile(r"\s*(\d+([.,/:-]\d+){0,2}(e[+-]?\d+)?%?|true|false)\s*", re.IGNORECASE)


class SaveError(OSError):
    """The work is done, and only a copy of its `result` could not be written."""

    result: object


@contextlib.contextmanager
def saving(result: object, path: str) -> Iterator[None]:
    try:
        yield
    except (OSError, Error) as error:
        cause = getattr(error, "strerror", None) or error
        failure = SaveError(f"the work is done, but {path} could not be written: {cause}")
        failure.result = result
        raise failure from error


def writable(flag: str, name: StrPath, others: object = (), replaced: bool = True) -> str:
    """Return the path, or refuse what would fail after the work or destroy one of `others`.

    A file that is to be `replaced`, and not added to, needs room for a draft beside it.
    """
    text = os.fspath(name)
    if not text or text.startswith("-"):
        raise UsageError(f"{flag} {text!r} is not a file's name")
    path = os.path.expanduser(text)
    if any(_is_same(path, other) for other in _paths_in(others)):
        raise UsageError(f"{flag} would overwrite {text}, which is another of this command's files")
    target = Path(os.path.realpath(path))
    if text.endswith(os.sep) or (target.exists() and not target.is_file()):
        raise UsageError(f"{flag} {text!r} is a folder or a device. Name a file.")
    if not target.parent.is_dir():
        raise UsageError(f"{flag} {text!r}: there is no folder {os.path.dirname(path)}")
    try:
        if target.exists():
            target.open("ab").close()
        if replaced or not target.exists():
            tempfile.TemporaryFile(dir=target.parent).close()
    except OSError as error:
        raise UsageError(f"{flag}: cannot write {text!r}: {error.strerror}") from None
    return path


def start_of(path: str, size: int) -> bytes:
    """A file's first bytes, by which it may be known. One that does not exist has none."""
    if not os.path.isfile(path):
        return b""
    with open(path, "rb") as file:
        return file.read(size)


def sha256_of(*paths: StrPath) -> str:
    """The digest of these files' contents, one after another."""
    digest = hashlib.sha256()
    for path in paths:
        with open(path, "rb") as file:
            while chunk := file.read(1 << 20):
                digest.update(chunk)
    return digest.hexdigest()


def _paths_in(value: object) -> Iterator[str]:
    """All that might be a path among a verb's arguments, the end of NAME=FILE included."""
    if isinstance(value, (str, os.PathLike)):
        text = os.fsdecode(value)
        yield from filter(None, (text, text.partition("=")[2], text.rpartition("=")[2]))
    elif isinstance(value, (tuple, list, Mapping)):
        items: Iterable[object] = value.values() if isinstance(value, Mapping) else value
        for item in items:
            yield from _paths_in(item)


def _is_same(one: str, other: str) -> bool:
    try:
        return os.path.samefile(one, other)
    except OSError:  # A results file may not be there yet.
        return os.path.realpath(one) == os.path.realpath(other)


def distinct_names(paths: Sequence[str]) -> list[str]:
    """Name each file by as little of the end of its path as tells it from the others."""
    parts = [Path(os.path.abspath(path)).parts for path in paths]
    uses = Counter(each[-length:] for each in set(parts) for length in range(1, len(each) + 1))
    ends = ((each[-length:] for length in range(1, len(each) + 1)) for each in parts)
    return [os.path.join(*next(end for end in tails if uses[end] == 1)) for tails in ends]


@contextlib.contextmanager
def csv_writer(path: StrPath, titles: Sequence[str]) -> Iterator[Callable[[Sequence[Any]], None]]:
    """Give a function that writes a row for a spreadsheet. The file appears only when whole."""
    # Excel takes a file for UTF-8 only if it starts with the byte-order mark.
    with replacing(path) as draft, draft.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(titles)
        yield lambda row: writer.writerow(map(_as_text, row))


def writable_csv(flag: str, name: StrPath, others: object) -> str:
    path = writable(flag, name, others)
    if (start := start_of(path, 8)).startswith(b"{") or b"\0" in start:
        raise UsageError(f"{flag} would overwrite {path}, which is not a CSV file")
    return path


def writable_archive(flag: str, name: StrPath, others: object) -> str:
    if Path(name).suffix.lower() != ".npz":
        raise UsageError(f"{flag} {os.fspath(name)!r}: the name must end in .npz")
    return writable(flag, name, others)


def _as_text(value: object) -> object:
    """An apostrophe keeps a spreadsheet from taking a name for a formula, a number or a date."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if _VALUE.fullmatch(text) else _FORMULA.sub(r"\1'", text)
