"""One job, from its first lease to its last clean-up. This is all that an executor runs.

Only the loss of a board earns another attempt. A crash, a time-out or an error of the job's own
would happen again on the next board, so it ends the job.
"""

from __future__ import annotations

import contextlib
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import NamedTuple

from packcall.rpc._client._session import Session
from packcall.rpc._errors import ConnectionLostError, NoBoardError, RPCError, WorkerCrashedError
from packcall.rpc._runner._jobs import Job, JobResult
from packcall.rpc._runner._source import Source
from packcall.rpc._runner._stop import Stop

_LOOK_SECS = 0.1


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
    from packcall.rpc._runner._work import prepare  # Servers and trackers have no use for it.

    job, source, retries, stop = order
    stop.check()
    work = prepare(job)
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
