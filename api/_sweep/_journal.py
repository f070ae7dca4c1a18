"""The results file, as the one sweep that may add to it sees it.

No row is ever removed. Others may append to the file, or replace it as an editor does, while a
sweep runs. So each row goes to whichever file has the name by then, the sweep keeps a copy of every
row that it will report, and at the end it adds any that the file has lost.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import stat
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

from packcall._files import Spool
from packcall._sweep._watch import ChangedError
from packcall.results._benchmark import Benchmark, Cell, Failure, Row
from packcall.results._file import decode, scan
from packcall.results._sweep import encode


class Journal:
    """Without a path, rows last as long as this does. Nothing changes a file that is not ours."""

    def __init__(self, path: Path | None, tasks: Iterable[tuple[Cell, str, str]]) -> None:
        """`tasks` has each cell of the sweep, with its model's name and hash."""
        self._path = str(path) if path else None
        self._file: IO[bytes] | None = None
        self._spool = Spool()
        self._spans: dict[str, slice] = {}
        self._failed: set[str] = set()
        self._redoing: set[str] = set()  # The cells whose old rows any new row replaces.
        self._outdated: set[str] = set()  # Those whose old rows only a result replaces.
        self._unannounced: list[str] = []  # Those of a --redo that no row lists yet.
        if path and os.path.exists(path) and not stat.S_ISREG(os.stat(path).st_mode):
            raise ValueError(f"{path} is not a file, so it cannot keep the results")
        try:
            self._resume({cell.id: (name, sha256) for cell, name, sha256 in tasks})
        except BaseException:
            self.close()
            raise

    def is_done(self, cell: Cell, retry_failed: bool) -> bool:
        return cell.id in self._spans and not (retry_failed and cell.id in self._failed)

    def redo(self, everything: bool) -> None:
        """Count every cell as not done, or those with warnings.

        The next row lists them, so that they stay so if this sweep is interrupted.
        """
        for cell_id, span in list(self._spans.items()):
            if everything or getattr(self._get(span), "warnings", None):
                self._unannounced.append(cell_id)
        self._set_aside(self._unannounced)

    @property
    def is_redo_unrecorded(self) -> bool:
        return bool(self._unannounced)

    def drop_outdated(self, cells: Iterable[Cell], is_current: Callable[[Benchmark], bool]) -> int:
        """Count as not done each of these cells whose result is not current. Return how many."""
        rows = (self.read(each) for each in cells if each.id in self._spans)
        outdated = [
            x.cell.id for x in rows if isinstance(x, Benchmark) and x.cell and not is_current(x)
        ]
        for cell_id in outdated:
            del self._spans[cell_id]
        self._outdated.update(outdated)
        return len(outdated)

    def read(self, cell: Cell) -> Row:
        return self._get(self._spans[cell.id])

    def append(self, row: Row) -> None:
        """Add a row. Once this returns, it survives a power cut."""
        assert row.cell
        is_newer = row.cell.id in self._outdated and not isinstance(row, Failure)
        row.redone, row.redoing = is_newer or row.cell.id in self._redoing, self._unannounced
        self._write(row)
        self._unannounced = []
        self._keep(row)

    def restore(self) -> None:
        """Add the rows that the file has lost since they were read or written."""
        if self._path:
            missing = dict(self._spans)
            for row in self._rows():
                if row.cell and (not isinstance(row, Failure) or row.cell.id in self._failed):
                    missing.pop(row.cell.id, None)
            for span in missing.values():
                self._write(self._get(span))

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _resume(self, wanted: dict[str, tuple[str, str]]) -> None:
        """A row counts only if no other version of its model has been swept in its place since.

        `compare` takes the newest version, so a model that has been put back is timed again.
        """
        ours = {sha256 for _, sha256 in wanted.values()}
        kept: dict[object, list[str]] = {}
        for row in self._rows() if self._path else ():
            if row.cell is None:
                continue
            self._set_aside(row.redoing)
            slot = row.model.name, row.cell.on, row.cell.board, row.cell.target
            if row.cell.id in wanted:
                row.model.name = wanted[row.cell.id][0]
                self._keep(row)
                kept.setdefault(slot, []).append(row.cell.id)
            elif row.model.sha256 not in ours:
                for superseded in kept.pop(slot, ()):
                    self._spans.pop(superseded, None)
        for cell_id in self._failed & self._spans.keys():
            failure = self._get(self._spans[cell_id])
            if isinstance(failure, Failure) and failure.error.type == ChangedError.__name__:
                del self._spans[cell_id]

    def _set_aside(self, cell_ids: Iterable[str]) -> None:
        for cell_id in cell_ids:
            self._spans.pop(cell_id, None)
            self._redoing.add(cell_id)

    def _get(self, span: slice) -> Row:
        return decode(self._spool.get(span), "a row")

    def _keep(self, row: Row) -> None:
        assert row.cell
        if not isinstance(row, Failure):
            self._failed.discard(row.cell.id)
            self._redoing.discard(row.cell.id)
        elif self.is_done(row.cell, retry_failed=True) and not row.redone:
            return  # Files that were joined may have a failure after a result.
        else:
            self._failed.add(row.cell.id)
        self._spans[row.cell.id] = self._spool.put(encode(row))

    def _rows(self) -> Iterator[Row]:
        """Read the whole file. If all of it is ours, drop a last row that a kill cut short."""
        with self._named_errors():
            file = self._current()
            file.seek(0)
            for span, row in scan(file, str(self._path)):
                if row is not None:
                    yield row
                elif os.fstat(file.fileno()).st_size == span.stop:  # Nobody is still writing it.
                    os.ftruncate(file.fileno(), span.start)

    def _write(self, row: Row) -> None:
        if not self._path:
            return
        line = encode(row) + b"\n"
        with self._named_errors():
            descriptor = self._current().fileno()
            if not _ends_a_line(descriptor):
                # Reading drops a fragment, which a newline would make an error.
                deque(self._rows(), 0)
                descriptor = self._current().fileno()
            rest = memoryview(line if _ends_a_line(descriptor) else b"\n" + line)
            while rest:
                rest = rest[os.write(descriptor, rest) :]
            os.fsync(descriptor)

    def _current(self) -> IO[bytes]:
        """The file that has the name now, open and locked. The lock ends with the process."""
        assert self._path
        with contextlib.suppress(FileNotFoundError):
            if self._file and os.path.samestat(os.fstat(self._file.fileno()), os.stat(self._path)):
                return self._file
        self.close()
        self._file = open(self._path, "a+b", buffering=0)  # noqa: SIM115
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            self._file = None
            raise RuntimeError(
                f"another sweep is writing to {self._path}. Wait for it, or give another --results."
            ) from None
        return self._file

    @contextlib.contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(error.errno, error.strerror, self._path) from None


def _ends_a_line(descriptor: int) -> bool:
    size = os.fstat(descriptor).st_size
    return not size or os.pread(descriptor, 1, size - 1) in b"\r\n"
