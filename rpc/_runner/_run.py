"""One job, from its first lease to its last clean-up. This is all that an executor runs.

Only the loss of a board earns another attempt. A crash, a time-out or an error of the job's own
would happen again on the next board, so it ends the job.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import signal
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from pathlib import Path
from typing import NamedTuple

from packcall.rpc._client._session import Session
from packcall.rpc._errors import ConnectionLostError, NoBoardError, RPCError, WorkerCrashedError
from packcall.rpc._runner._jobs import Job, JobResult
from packcall.rpc._runner._source import Source

_LOOK_SECS = 0.1


class Stop:
    """A flag that pickles. A copy in another process of this machine sees it set, through a file.

    The file exists only once the flag is set, so a copy on another machine is never stopped, rather
    than stopped in error.
    """

    def __init__(self) -> None:
        self._is_set = False
        self._path: str | None = None

    def __getstate__(self) -> dict[str, object]:
        # The path comes first and `set` reads it last, so a copy misses neither the flag nor file.
        name = f"packcall-stop-{secrets.token_hex(8)}"
        self._path = self._path or os.path.join(tempfile.gettempdir(), name)
        return dict(vars(self))

    @property
    def has_copies(self) -> bool:
        return self._path is not None

    def set(self) -> None:
        self._is_set = True
        if path := self._path:
            with contextlib.suppress(OSError):
                Path(path).touch(exist_ok=False)
                if self._path is None:  # The job ended meanwhile.
                    os.unlink(path)

    def is_set(self) -> bool:
        return self._is_set or (self._path is not None and os.path.exists(self._path))

    def check(self, *_: object) -> None:
        if self.is_set():
            raise CancelledError("the job was cancelled")

    def clear_up(self) -> None:
        """Call this once no copy is in use."""
        path, self._path = self._path, None
        if path:
            with contextlib.suppress(OSError):
                os.unlink(path)


class Order(NamedTuple):
    job: Job
    source: Source
    retries: int
    stop: Stop


def run_job(order: Order, on_lease: Callable[[], None] = lambda: None) -> JobResult:
    """Return the job's result, or raise its error with `board` and `attempts` set on it."""
    boards: list[str] = []
    try:
        return _attempt(order, boards, on_lease)
    except Exception as error:
        vars(error).update(board=boards[-1] if boards else None, attempts=len(boards))
        _forget_locals(error)
        raise


def _attempt(order: Order, boards: list[str], on_lease: Callable[[], None]) -> JobResult:
    job, source, retries, stop = order
    stop.check()
    work = job._prepare()
    loss = ""
    while len(boards) <= retries:
        stop.check()
        try:
            session = source.lease(job.session_timeout, boards, stop.check)
        except NoBoardError as error:
            if not loss:
                raise
            raise NoBoardError(f"{error} The job needs another, as it {_lost(loss)}") from None
        with _holding(session, source, stop):
            boards.append(session.board_name)
            on_lease()
            try:
                return JobResult(boards[-1], len(boards), *work(session))
            except RPCError as error:
                if not _is_loss(error, session):
                    raise
                loss = str(error)
    tried = f"{len(boards)} attempt{'s' * (len(boards) > 1)}, on {', '.join(boards)}"
    raise ConnectionLostError(
        f"gave the job up after {tried} (retries={retries}). It {_lost(loss)}"
    )


def _is_loss(error: RPCError, session: Session) -> bool:
    if not session._peer.control.causes:  # The job's own function raised it.
        return False
    if isinstance(error, WorkerCrashedError):
        # A board that shuts down sends this to every process, and the worker is the first to go.
        return error.signal == signal.SIGTERM
    return isinstance(error, ConnectionLostError)


def _lost(loss: str) -> str:
    return loss if loss.startswith("lost ") else f"lost its board: {loss}"


@contextlib.contextmanager
def _holding(session: Session, source: Source, stop: Stop) -> Iterator[None]:
    """End the session afterwards, or as soon as the job is stopped. The board removes its files."""
    finished = threading.Event()

    def watch() -> None:
        while not finished.wait(_LOOK_SECS):
            if stop.is_set():
                source.release(session)
                return

    try:
        stop.check()
        threading.Thread(target=watch, name="packcall-job-watch", daemon=True).start()
        yield
    finally:
        finished.set()
        source.release(session)


def _forget_locals(error: BaseException | None) -> None:
    """A future keeps its error, whose traceback would keep the model and the tensors."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
