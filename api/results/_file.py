"""Results files: JSON Lines, with a `Benchmark` or a `Failure` on each line.

Rows are only ever added, so a kill can cut short only the last. Such a fragment is passed over, and
so is one that a later row was appended to. Any other text that is not a row is an error.
"""

from __future__ import annotations

import codecs
import io
import itertools
import json
import os
import re
from collections.abc import Iterator
from typing import IO, Optional

import msgspec

from packcall.results._benchmark import Benchmark, Cause, Failure, Row
from packcall.results._document import SCHEMA_VERSION

MAX_LINE = 64 << 20  # A million samples take about 10 MiB.

# The file is read as Latin-1, in which a character is a byte, and each row then as UTF-8.
_BOM = codecs.BOM_UTF8.decode("latin-1")
_ROW_START = re.compile(r'\{"schema_version": ?\d+, ?"cell":')
_SHORTEST_START = f'{{"schema_version":{SCHEMA_VERSION},"cell":'


class _Head(msgspec.Struct):
    schema_version: int
    error: Optional[Cause] = None


def read_results(path: str | os.PathLike[str]) -> Iterator[Row]:
    """Yield the results in order, then the last failure of each cell that has no result.

    A failure that replaces a result comes in its order among them.
    """
    failures: dict[str, Failure] = {}
    timed: set[str] = set()  # Files that were joined may have a failure after a result.
    name = os.fspath(path)
    with open(path, "rb") as file:
        if file.peek().removeprefix(codecs.BOM_UTF8).startswith((b"{\n", b"{\r")):
            yield decode(file.read(MAX_LINE), name)  # It is one document, which jq has indented.
            return
        for _, row in scan(file, name):
            if isinstance(row, Failure) and row.redone:
                failures.pop(row.cell.id, None)
                yield row
            elif isinstance(row, Failure):
                failures[row.cell.id] = row
            elif row is not None:
                timed.update([row.cell.id] if row.cell else [])
                yield row
    yield from (row for cell, row in failures.items() if cell not in timed)


def scan(file: IO[bytes], name: str) -> Iterator[tuple[slice, Row | None]]:
    """Yield each row of a file and the bytes that it takes up. A fragment at the end is None."""
    text, end = io.TextIOWrapper(file, "latin-1", newline=""), 0
    try:
        for number in itertools.count(1):
            if not (line := text.readline(MAX_LINE + 1)):
                return
            where = f"{name}, line {number},"
            if len(line) > MAX_LINE:
                raise ValueError(f"{where} is over {MAX_LINE >> 20} MiB, so it is not a result")
            start, end = end, end + len(line)
            for first, last, row in _rows_in(line, where):
                yield slice(start + first, start + last), row
    finally:
        if not file.closed:
            text.detach()


def decode(data: bytes, where: str) -> Row:
    data = data.removeprefix(codecs.BOM_UTF8)
    try:
        head = msgspec.json.decode(data, type=_Head)
        if head.schema_version <= SCHEMA_VERSION:
            if head.error:
                return msgspec.json.decode(data, type=Failure)
            return msgspec.json.decode(data, type=Benchmark)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise ValueError(
            f"{where} is not a result of `packcall sweep` or `packcall bench --json`: {error}"
        ) from None
    raise ValueError(
        f"{where} has schema_version {head.schema_version}, and this packcall reads up to "
        f"{SCHEMA_VERSION}. Upgrade packcall."
    )


def _rows_in(line: str, where: str) -> Iterator[tuple[int, int, Row | None]]:
    """A line has several rows if one was appended to a file that lacked its last newline."""
    if not (content := line.removeprefix(_BOM).lstrip()):
        return
    later = _ROW_START.finditer(line, len(line) - len(content) + 1)
    starts = [0, *(each.start() for each in later)]
    for first, last in zip(starts, [*starts[1:], len(line)]):
        piece = line[first:last]
        try:
            yield first, last, decode(piece.encode("latin-1"), where)
        except ValueError:
            whole = _whole_json(piece)
            if not _is_fragment(piece[whole:]):
                raise
            if whole:
                yield first, first + whole, decode(piece[:whole].encode("latin-1"), where)
            if last == len(line):
                yield first + whole, last, None


def _whole_json(text: str) -> int:
    """The length of the JSON value that the text begins with, or 0."""
    try:
        return json.JSONDecoder().raw_decode(text, len(_BOM) if text.startswith(_BOM) else 0)[1]
    except (ValueError, RecursionError):
        return 0


def _is_fragment(text: str) -> bool:
    """Whether the text is the beginning of a row, with nothing wrong but that it stops."""
    if not text or text.endswith(("\n", "\r")):
        return False
    if _SHORTEST_START.startswith(text.replace(" ", "")):
        return True
    try:
        # A number cut at its point or exponent would be reported as malformed, not truncated.
        msgspec.json.decode(text.rstrip(".eE+-").encode("latin-1"))
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        return bool(_ROW_START.match(text)) and "truncated" in str(error)
    return False
