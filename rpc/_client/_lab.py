"""Asking a tracker for a board."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable

from packcall.rpc import _credentials
from packcall.rpc._arguments import StrPath, check_key, check_seconds, find_tracker
from packcall.rpc._client._session import Session, whoami
from packcall.rpc._client._waiter import MAX_AVOIDED, QueueStatus, Route, Waiter
from packcall.rpc._text import encodable
from packcall.rpc._wire._lab_messages import MAX_NAME, Query, Request, Summary


class TrackerSession:
    """A client that asks a tracker for boards. `connect_tracker` makes one.

    It holds no connection between calls. Any number of threads may use it at once, and it pickles.
    """

    __module__ = "packcall.rpc"

    def __init__(
        self,
        host: str | None = None,
        port: int | None = None,
        *,
        credentials: StrPath | None = None,
        heartbeat_timeout: float = 10,
    ) -> None:
        self._route = Route(
            *find_tracker(host, port),
            _credentials.find(credentials),
            check_seconds("heartbeat_timeout", heartbeat_timeout),
        )
        self._reached = False

    @property
    def host(self) -> str:
        return self._route.host

    @property
    def port(self) -> int:
        return self._route.port

    def request(
        self,
        key: str,
        priority: int = 1,
        session_timeout: float = 0,
        timeout: float | None = None,
        *,
        board: str | None = None,
        avoid: str | Iterable[str] = (),
        wait_for_key: bool = False,
        on_wait: Callable[[QueueStatus], object] | None = None,
    ) -> Session:
        """Wait for a board that has `key`, and open a session with it.

        A higher `priority` is served first, and equal ones in order of arrival. The request keeps
        its place while the tracker is down. It raises NoBoardError after `timeout` seconds, where
        None is no limit, and 0 takes only a free board. The session may last `session_timeout`
        seconds, where 0 is no limit.

        `board` names the only board to accept. `avoid` names boards to accept only if no other
        with the key is registered. If no registered board matches, that is a NoBoardError at once,
        unless `wait_for_key` is true.

        `on_wait` is called on this thread with a `QueueStatus`, about each second and when the
        place changes. If it raises an exception, the request is given up.
        """
        if not (on_wait is None or callable(on_wait)):
            raise TypeError(f"on_wait is a function or None, not {type(on_wait).__name__}")
        request = make_request(key, priority, board, avoid, wait_for_key)
        session_timeout = check_seconds("session_timeout", session_timeout)
        waiter = Waiter(self._route, request, session_timeout, self._reached)
        session = waiter.wait(check_wait(timeout), on_wait or (lambda _: None))
        self._reached = True
        return session

    def summary(self) -> Summary:
        """Return the tracker's `boards` and `waiters`. If it is away, raise ConnectionLostError."""
        with self._route.call() as call:
            call.ask(Query())
            answer = call.receive()
        if not isinstance(answer, Summary):
            raise call.unexpected(answer)
        self._reached = True
        return answer

    def close(self) -> None:
        """Do nothing, as nothing is held. Scripts written for TVM call this."""

    def __enter__(self) -> TrackerSession:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<packcall.rpc.TrackerSession with {self._route.address}>"


def connect_tracker(
    host: str | None = None,
    port: int | None = None,
    *,
    credentials: StrPath | None = None,
    heartbeat_timeout: float = 10,
) -> TrackerSession:
    """Check that a tracker answers at `host` and `port`, and return a `TrackerSession` for it.

    The address is by default $PACKCALL_TRACKER, or else $TVM_TRACKER_HOST and $TVM_TRACKER_PORT, or
    else 127.0.0.1:9190. `credentials` and `heartbeat_timeout` are as for `connect`, and serve for
    the tracker and for its boards.
    """
    lab = TrackerSession(host, port, credentials=credentials, heartbeat_timeout=heartbeat_timeout)
    with lab._route.call():
        lab._reached = True
    return lab


def request_remote(
    key: str,
    host: str | None = None,
    port: int | None = None,
    priority: int = 1,
    timeout: float = 60,
) -> Session:
    """Wait for a board that has `key`, from the tracker at `host` and `port`.

    As in TVM, `timeout` limits the session and not the wait. `connect_tracker` has more options.
    """
    return TrackerSession(host, port).request(key, priority, check_seconds("timeout", timeout))


def make_request(
    key: str,
    priority: int = 1,
    board: str | None = None,
    avoid: str | Iterable[str] = (),
    wait_for_key: bool = False,
) -> Request:
    """Check a request's arguments, without the network."""
    return Request(
        check_key(key),
        whoami(),
        check_priority(priority),
        None if board is None else _check_name("board", board),
        _check_avoided(avoid),
        bool(wait_for_key),
    )


def check_wait(timeout: float | None, name: str = "timeout") -> float | None:
    if timeout is None:
        return None
    if not isinstance(timeout, numbers.Real):
        raise TypeError(f"{name} is a number of seconds or None, not {timeout!r}")
    if timeout < 0 or math.isnan(timeout):
        raise ValueError(f"{name} is 0 or more seconds, not {timeout}")
    return float(timeout)


def _check_name(what: str, name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"{what} is a str, not {name!r}")
    if not 0 < len(name) <= MAX_NAME or encodable(name) != name:
        raise ValueError(f"{what} is 1 to {MAX_NAME} characters of text, not {name[:300]!r}")
    return str(name)


def _check_avoided(avoid: str | Iterable[str]) -> list[str]:
    names = [avoid] if isinstance(avoid, str) else avoid
    distinct = list(dict.fromkeys(_check_name("a name in avoid", name) for name in names))
    if len(distinct) > MAX_AVOIDED:
        raise ValueError(f"avoid takes up to {MAX_AVOIDED} names, not {len(distinct)}")
    return distinct


def check_priority(priority: int) -> int:
    if isinstance(priority, bool) or not isinstance(priority, numbers.Integral):
        raise TypeError(f"priority is an int, not {priority!r}")
    if not -(2**31) <= priority < 2**31:
        raise ValueError(f"priority must fit in 32 bits, and {priority} does not")
    return int(priority)
