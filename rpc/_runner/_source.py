"""Where a job's boards come from. `run_job` knows of nothing but `lease` and `release`."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import threading
from collections.abc import Callable, Sequence

from packcall.rpc._client._lab import TrackerSession, check_wait, connect_tracker, make_request
from packcall.rpc._client._session import PrivateServer, Session
from packcall.rpc._client._waiter import QueueStatus
from packcall.rpc._errors import NoBoardError, RPCError

_LOOK_SECS = 0.1


class Source(abc.ABC):
    """It pickles, as it goes with each job to the executor."""

    def __init__(self, key: str) -> None:
        self.key = key
        self.waiting = ""  # A sentence on why the last job to ask has no board yet.
        self._proven = False
        self._held: set[int] = set()  # The sessions' ids.
        self._releases = 0

    @property
    def boards_held(self) -> int:
        return len(self._held)

    @abc.abstractmethod
    def lease(
        self, session_timeout: float, avoid: Sequence[str], on_wait: Callable[..., None]
    ) -> Session:
        """Wait for a board, calling `on_wait` now and then. Those in `avoid` are a last resort."""

    @abc.abstractmethod
    def use_credentials(self, path: str) -> None:
        """For a copy on a machine that keeps them elsewhere."""

    def learn(self, error: BaseException | None) -> None:
        """Take in how a job ended.

        A key that has served is no typo, so later jobs wait while its boards restart. Once one has
        waited in vain, the rest need not each do so.
        """
        if isinstance(error, NoBoardError):
            self._proven = False
        elif error is None or vars(error).get("attempts"):
            self._proven = True

    def release(self, session: Session) -> None:
        """End a session from `lease`. This may be repeated, and never raises."""
        with contextlib.suppress(Exception):  # The job's own outcome stands.
            session.close()
        self._releases += 1
        self._held.discard(id(session))

    def close(self) -> None:  # noqa: B027
        """Give up whatever is kept from one session to the next."""


class TrackerSource(Source):
    """The boards of a tracker that match a request. Bad arguments are refused here, once."""

    def __init__(
        self,
        tracker: TrackerSession | None,
        key: str,
        board: str | None,
        priority: int,
        wait_timeout: float | None,
        wait_for_key: bool,
    ) -> None:
        if not (tracker is None or isinstance(tracker, TrackerSession)):
            raise TypeError(f"tracker is what rpc.connect_tracker returns, not {tracker!r}")
        make_request(key, priority, board)
        super().__init__(key)
        self._board, self._priority = board, priority
        self._wait_timeout = check_wait(wait_timeout, "wait_timeout")
        self._wait_for_key = wait_for_key
        self._tracker = tracker or connect_tracker()

    def lease(
        self, session_timeout: float, avoid: Sequence[str], on_wait: Callable[..., None]
    ) -> Session:
        """A wait that runs out while the batch itself had a board begins again."""

        def hear(status: QueueStatus) -> None:
            if status.place or status.trouble:  # Each job has a place of its own.
                self.waiting = str(dataclasses.replace(status, place=0))
                if not (status.boards or status.trouble):
                    self.waiting = f"Waiting for {self._board or self.key!r} to register."
            on_wait()

        wait_for_key = self._wait_for_key or self._proven or bool(avoid)
        while True:
            releases = self._releases
            try:
                session = self._tracker.request(
                    self.key,
                    self._priority,
                    session_timeout,
                    self._wait_timeout,
                    board=self._board,
                    avoid=avoid,
                    wait_for_key=wait_for_key,
                    on_wait=hear,
                )
            except NoBoardError:
                if not self._held and self._releases == releases:
                    raise
                wait_for_key = True
                on_wait()  # A request with a timeout of 0 never calls it.
            else:
                self.waiting = ""
                self._held.add(id(session))
                return session

    def use_credentials(self, path: str) -> None:
        self._tracker._route = self._tracker._route._replace(credentials=path)


class OneAtATime(Source):
    """The one board of another source, which a runner's threads take in turn. It does not pickle.

    A server that was started for the first session serves the later ones too, until `close`. So
    Python starts once and ssh logs in once, and each job still has a fresh worker.
    """

    def __init__(self, source: Source) -> None:
        super().__init__(source.key)
        self._source = source
        self._turn = threading.Lock()
        self._server: PrivateServer | None = None
        self._let_go: Callable[[], None] = lambda: None
        self._is_closed = False

    def lease(
        self, session_timeout: float, avoid: Sequence[str], on_wait: Callable[..., None]
    ) -> Session:
        while not self._turn.acquire(timeout=_LOOK_SECS):
            on_wait()
        try:
            on_wait()  # The job may have been stopped meanwhile.
            session = self._open(session_timeout, avoid, on_wait)
        except BaseException:
            self._turn.release()
            raise
        self._held.add(id(session))
        return session

    def _open(
        self, session_timeout: float, avoid: Sequence[str], on_wait: Callable[..., None]
    ) -> Session:
        if self._server:
            with contextlib.suppress(RPCError):  # It is lost or busy, and the source can wait.
                return self._server.open(session_timeout)
        self._drop_server()
        session = self._source.lease(session_timeout, avoid, on_wait)
        self._server = session._private_server
        if self._server:
            self._let_go = self._server.keep()
        return session

    def release(self, session: Session) -> None:
        self._source.release(session)
        # A job may outlast `close`. A session that outlasts its release keeps its server busy.
        if self._is_closed or not session._peer.control.causes:
            self._drop_server()
        with contextlib.suppress(KeyError):  # Only the first release passes the turn on.
            self._held.remove(id(session))
            self._turn.release()

    def learn(self, error: BaseException | None) -> None:
        self._source.learn(error)

    def use_credentials(self, path: str) -> None:
        self._source.use_credentials(path)

    def close(self) -> None:
        self._is_closed = True
        self._drop_server()

    def _drop_server(self) -> None:
        self._server = None
        self._let_go()
