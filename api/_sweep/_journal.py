"""The results file, as the one sweep that may write to it sees it.

Only where each cell's row lies is held in memory. Nothing is changed until all of the file has been
read and found to be ours.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import stat
import tempfile
from collections.abc import Iterator
from typing import IO

import msgspec

from packcall._result import Cell
from packcall._results_file import Failure, Row, decode, scan


class Journal:
    def __init__(self, file: IO[bytes], name: str) -> None:
        self._fd, self._name = file.fileno(), name
        self._spans: dict[str, slice] = {}
        self._failed: set[str] = set()
        self._end = 0
        file.seek(0)
        for span, row in scan(file, name):
            self._note(span, row)

    def is_done(self, cell: Cell, retry_failed: bool) -> bool:
        return cell.id in self._spans and not (retry_failed and self.has_failed(cell))

    def has_failed(self, cell: Cell) -> bool:
        return cell.id in self._failed

    def read(self, cell: Cell) -> Row:
        span = self._spans[cell.id]
        return decode(os.pread(self._fd, span.stop - span.start, span.start), self._name)

    def append(self, row: Row) -> None:
        """Once this returns, the row survives a power cut."""
        line = msgspec.json.encode(row) + b"\n"
        try:
            self.mend()
            rest = memoryview(line)
            while rest:
                rest = rest[os.write(self._fd, rest) :]
            os.fsync(self._fd)
        except OSError as error:
            raise OSError(error.errno, error.strerror, self._name) from None
        self._note(slice(self._end, self._end + len(line)), row)

    def mend(self) -> None:
        """Drop a line that a kill cut short, and end one that lacks only its newline."""
        if os.fstat(self._fd).st_size > self._end:
            os.ftruncate(self._fd, self._end)
        if self._end and os.pread(self._fd, 1, self._end - 1) != b"\n":
            self._end += os.write(self._fd, b"\n")

    def _note(self, span: slice, row: Row) -> None:
        self._end = span.stop
        if row.cell is None:
            return
        if not isinstance(row, Failure):
            self._failed.discard(row.cell.id)
        elif self.is_done(row.cell, retry_failed=True):
            return  # Files that were joined may have a failure after a result.
        else:
            self._failed.add(row.cell.id)
        self._spans[row.cell.id] = span


@contextlib.contextmanager
def open_journal(path: str | None) -> Iterator[Journal]:
    """Without a path, the rows are kept in a temporary file. The lock ends with the process."""
    if path and os.path.exists(path) and not stat.S_ISREG(os.stat(path).st_mode):
        raise ValueError(f"{path} is not a file, so it cannot keep the results")
    with open(path, "a+b") if path else tempfile.TemporaryFile("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RuntimeError(
                f"another sweep is writing to {path}. Wait for it, or give another --results."
            ) from None
        journal = Journal(file, path or "the temporary results file")
        journal.mend()
        yield journal
