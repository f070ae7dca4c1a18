"""Results files: JSON Lines, with a `Benchmark` or a `Failure` on each line.

Field names are JSON keys, under the rules of `_result.py`. Lines are only ever added, so a kill can
damage only the last, and a later line for a cell replaces its failure.
"""

# msgspec evaluates the annotations, and Python 3.9 cannot evaluate `X | None`.
# ruff: noqa: UP045
from __future__ import annotations

import codecs
import os
from collections.abc import Iterator
from typing import IO, Optional, Union

import msgspec

from packcall._result import SCHEMA_VERSION, Benchmark, Cell, ModelFacts

__all__ = ["Cause", "Cell", "Failure", "Row", "decode", "read_results", "scan"]

_START = b'{"schema_version":%d,"cell":' % SCHEMA_VERSION  # Of every line that a sweep writes.


class Cause(msgspec.Struct):
    type: str
    message: str


class Failure(msgspec.Struct, kw_only=True):
    schema_version: int = SCHEMA_VERSION
    cell: Cell
    model: ModelFacts
    error: Cause
    board_name: Optional[str] = None  # None if the cell never had a board.


Row = Union[Benchmark, Failure]


class _Head(msgspec.Struct):
    schema_version: int
    error: Optional[Cause] = None


def read_results(path: str | os.PathLike[str]) -> Iterator[Row]:
    """Yield the results in order, then the last failure of each cell that has no result.

    A last line that a kill cut short is left out. Any other bad line is a ValueError.
    """
    failures: dict[str, Failure] = {}
    timed: set[str] = set()  # Files that were joined may have a failure after a result.
    name = os.fspath(path)
    with open(path, "rb") as file:
        if file.peek().removeprefix(codecs.BOM_UTF8).startswith((b"{\n", b"{\r\n")):
            yield decode(file.read(), name)  # One document, which has been through jq.
            return
        for _, row in scan(file, name):
            if isinstance(row, Failure):
                failures[row.cell.id] = row
                continue
            if row.cell:
                timed.add(row.cell.id)
            yield row
    yield from (row for cell, row in failures.items() if cell not in timed)


def scan(file: IO[bytes], name: str) -> Iterator[tuple[slice, Row]]:
    """Yield every whole row of a file that is at its start, and which bytes it takes up."""
    end = 0
    for number, line in enumerate(file, 1):
        start, end = end, end + len(line)
        if not line.removeprefix(codecs.BOM_UTF8).strip():
            continue
        try:
            row = decode(line, f"{name}, line {number},")
        except ValueError:
            if _is_cut_short(line):
                return
            raise
        yield slice(start, end), row


def decode(text: bytes, where: str) -> Row:
    text = text.removeprefix(codecs.BOM_UTF8)
    try:
        head = msgspec.json.decode(text, type=_Head)
        if head.schema_version <= SCHEMA_VERSION:
            if head.error:
                return msgspec.json.decode(text, type=Failure)
            return msgspec.json.decode(text, type=Benchmark)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise ValueError(
            f"{where} is not a result of `packcall sweep` or `packcall bench --json`: {error}"
        ) from None
    raise ValueError(
        f"{where} has schema_version {head.schema_version}, and this packcall reads up to "
        f"{SCHEMA_VERSION}. Upgrade packcall."
    )


def _is_cut_short(line: bytes) -> bool:
    if line.endswith(b"\n") or not _START.startswith(line[: len(_START)]):
        return False
    try:
        msgspec.json.decode(line)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return True
    return False
