"""One request for a board, from joining the queue until its session is open.

A thread of its own does all that can block: looking up names, connecting, and listening. The caller
only waits for it. So the time limit and Ctrl-C hold whatever the network does, and a slow
`on_wait` misses no heartbeat. Once the caller has left, the thread gives back whatever it gets.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import random
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from packcall.rpc._arguments import MAX_SECONDS
from packcall.rpc._client._dialer import over_tcp
from packcall.rpc._client._session import Session, open_session
from packcall.rpc._errors import (
    BoardBusyError,
    ConnectionLostError,
    NoBoardError,
    ProtocolError,
    RPCError,
    WorkerCrashedError,
)
from packcall.rpc._text import join_address, listed, printable
from packcall.rpc._wire._codec import FROM_TRACKER, TO_TRACKER, Role
from packcall.rpc._wire._handshake import OUR_VERSION, login_at
from packcall.rpc._wire._lab_messages import (
    Accepted,
    FromTracker,
    Grant,
    Holding,
    Mismatch,
    NoBoard,
    Query,
    Request,
    Waiting,
)
from packcall.rpc._wire._link import TimedLink
from packcall.rpc._wire._messages import Beat, Ended
from packcall.rpc._wire._sockets import shut_down

_SHOWN = 4


@dataclass(frozen=True)
class QueueStatus:
    """The state of a request, as `on_wait` gets it. Its `str` is a sentence to show the user.

    Attributes:
        place: The request's place in the queue, from 1. It is 0 until the tracker has answered.
        boards: How many registered boards match the request.
        holdings: Who holds those boards, each with `board`, `holder` and `held_secs`. In a large
            lab, only some are listed.
        tracker_away: Whether the tracker has stopped answering. If so, the other fields are from
            its last answer.
        trouble: What is wrong with the tracker, or with a board that it refused or granted, or "".
    """

    __module__ = "packcall.rpc"

    key: str
    place: int = 0
    boards: int = 0
    holdings: tuple[Holding, ...] = ()
    tracker_away: bool = False
    trouble: str = ""

    def __str__(self) -> str:
        if self.tracker_away:
            return printable(f"Waiting for {self.key!r}: the tracker is away ({self.trouble}).")
        parts = [f"number {self.place} in the queue"] if self.place else []
        if self.place and not self.boards:
            parts.append("no such board is registered yet")
        parts += (
            f"{each.board} is held by {each.holder} for {duration(each.held_secs)}"
            for each in self.holdings[:_SHOWN]
        )
        if self.holdings and (others := self.boards - len(self.holdings[:_SHOWN])) > 0:
            parts.append(f"{others} more {'board matches' if others == 1 else 'boards match'}")
        if self.trouble:
            parts.append(self.trouble)
        return printable(f"Waiting for {self.key!r}: {'; '.join(parts) or 'no answer yet'}.")


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


class Route(NamedTuple):
    """How to reach a tracker. Its boards take the same credentials and the same timeout."""

    host: str
    port: int
    credentials: str | None
    heartbeat_timeout: float

    @property
    def address(self) -> str:
        return join_address(self.host, self.port)

    @contextlib.contextmanager
    def call(self, track: Callable[[socket.socket], None] = lambda _: None) -> Iterator[Call]:
        """The name is looked up each time, since a tracker may come back at another address."""
        timeout = self.heartbeat_timeout
        dialer = over_tcp(self.host, self.port, timeout, self.credentials, Role.TRACKER)
        with dialer.open_control(track) as sock:
            yield Call(TimedLink(sock, TO_TRACKER, timeout), f"the tracker at {self.address}")


class Call:
    def __init__(self, link: TimedLink, name: str) -> None:
        self._link = link
        self._name = name

    def ask(self, question: Request | Query) -> None:
        self._link.send(question)

    def receive(self) -> FromTracker:
        """Return the next answer, keeping up the heartbeat until then. A refusal is raised."""
        while True:
            try:
                message = FROM_TRACKER.read(self._link.stream)
            except (EOFError, OSError) as error:
                raise ConnectionLostError(f"lost {self._name}: {error}.") from None
            if isinstance(message, Beat):
                self._link.send(Beat())
            elif isinstance(message, Accepted):  # Its beats come as often as its own limit needs.
                self._link.timeout = min(message.heartbeat_timeout, MAX_SECONDS)
            elif isinstance(message, Ended):
                kind = ProtocolError if message.cause == "garbled" else ConnectionLostError
                raise kind(f"{self._name} hung up: {printable(message.detail or message.cause)}.")
            else:
                return message

    def unexpected(self, message: FromTracker) -> ProtocolError:
        return ProtocolError(f"{self._name} sent an unexpected {type(message).__name__}")


MAX_AVOIDED = 128  # A request with this many still fits in a frame.

_REPORT_EVERY = 1.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
_LEAST_WAIT = (
    0.25  # Even a timeout of 0 allows a board that was just closed to say that it is free.
)
_JOIN_TIMEOUT = 0.1  # A caller that leaves waits this long for the thread to give everything back.
_AVOID_AFTER, _GIVE_UP_AFTER = 2, 3  # These count one board's grants that could not be used.
_REREGISTER_TIME = 3.0  # After an outage, the boards may take this long to register again.
_SLOW_HANDSHAKE = 0.5  # A tracker that takes longer may have been cut off, and lost its boards.


class Waiter:
    """If the tracker has never been `reached`, its absence is an error and not an outage."""

    def __init__(
        self, route: Route, request: Request, session_timeout: float, reached: bool
    ) -> None:
        self._route = route
        self._request = request
        self._session_timeout = session_timeout
        self._reached = reached
        self._started = time.monotonic()
        self._pause = 0.0
        self._connected_once = False
        self._last_outage = -math.inf
        self._failures: Counter[str] = Counter()
        self._board_trouble = ""
        # The two threads share the rest.
        self._socket: socket.socket | None = None
        self._status = QueueStatus(request.key), self._started
        self._outcome: Session | BaseException | None = None
        self._changed = threading.Event()
        self._left = threading.Event()

    def wait(self, timeout: float | None, on_wait: Callable[[QueueStatus], object]) -> Session:
        thread = threading.Thread(target=self._run, name="packcall-request", daemon=True)
        try:
            thread.start()
            return self._await_outcome(timeout, on_wait)
        except BaseException:
            self._left.set()
            if self._socket:
                shut_down(self._socket)
            self._give_back()
            if thread.is_alive():
                thread.join(_JOIN_TIMEOUT)
            raise

    def _await_outcome(
        self, timeout: float | None, on_wait: Callable[[QueueStatus], object]
    ) -> Session:
        limit = self._route.heartbeat_timeout if timeout == 0 else timeout
        deadline = self._started + (limit or math.inf)
        while True:
            self._changed.wait(min(_REPORT_EVERY, deadline - time.monotonic()))
            self._changed.clear()
            if isinstance(self._outcome, Session):
                return self._outcome
            if self._outcome:
                raise self._outcome
            status = self._status_now()
            if timeout == 0 and (status.place or status.trouble):
                deadline = self._started + _LEAST_WAIT
            if time.monotonic() >= deadline:
                raise NoBoardError(
                    f"the tracker at {self._route.address} gave no board within {timeout:g} s. "
                    f"{status}"
                )
            if timeout != 0:
                on_wait(status)

    def _status_now(self) -> QueueStatus:
        status, heard = self._status
        age = time.monotonic() - heard
        holdings = (Holding(h.board, h.holder, h.held_secs + age) for h in status.holdings)
        return dataclasses.replace(status, holdings=tuple(holdings))

    def _give_back(self) -> None:
        if self._left.is_set() and isinstance(self._outcome, Session):
            self._outcome.close()

    # The rest runs on the request's own thread.

    def _run(self) -> None:
        try:
            while not (self._outcome or self._left.wait(self._pause * random.uniform(0.5, 1))):
                self._pause = min(2 * self._pause or _FIRST_PAUSE, _LONGEST_PAUSE)
                if grant := self._queue():
                    self._outcome = self._claim(grant)
        except BaseException as error:
            self._outcome = error
        self._changed.set()
        self._give_back()

    def _queue(self) -> Grant | None:
        """Stand in the queue until there is a grant, or the tracker is lost."""
        try:
            with self._route.call(self._track) as call:
                self._reached = True
                waited = time.monotonic() - self._started
                if waited > _SLOW_HANDSHAKE and not self._connected_once:
                    self._last_outage = time.monotonic()
                self._connected_once = True
                call.ask(msgspec.structs.replace(self._request, waited_secs=waited))
                while isinstance(answer := call.receive(), Waiting):
                    self._handle(answer)
        except ConnectionLostError as error:
            if not self._reached:
                raise
            self._last_outage = time.monotonic()
            last = self._status_now()
            self._report(dataclasses.replace(last, tracker_away=True, trouble=_cause(error)))
            return None
        if isinstance(answer, NoBoard):
            if time.monotonic() < self._last_outage + _REREGISTER_TIME:
                return None
            raise NoBoardError(_no_board(self._request, answer, self._route.address))
        if not isinstance(answer, Grant):
            raise call.unexpected(answer)
        self._request.wait_for_key = True
        return answer

    def _track(self, sock: socket.socket) -> None:
        self._socket = sock
        if self._left.is_set():
            shut_down(sock)

    def _handle(self, waiting: Waiting) -> None:
        if waiting.boards:  # The key is no typo, so its boards are worth waiting for if they go.
            self._request.wait_for_key = True
        self._pause = _FIRST_PAUSE
        key, holdings = self._request.key, tuple(waiting.holdings)
        trouble = describe_mismatches(waiting.mismatches) or self._board_trouble
        self._report(QueueStatus(key, waiting.place, waiting.boards, holdings, trouble=trouble))

    def _report(self, status: QueueStatus) -> None:
        before, _ = self._status
        self._status = status, time.monotonic()
        if _essentials(status) != _essentials(before):
            self._changed.set()

    def _claim(self, grant: Grant) -> Session | None:
        timeout = self._route.heartbeat_timeout
        try:
            dialer = over_tcp(grant.host, grant.port, timeout, self._route.credentials)
            session = open_session(dialer, self._session_timeout, timeout, grant=grant.token)
            if not _is_called(session.board_name, grant.board):
                session.close()
                other = printable(session.board_name)
                raise ConnectionLostError(f"{dialer.address} is another board, {other}")
        except BoardBusyError:  # The grant expired, and someone else came.
            return None
        except RPCError as error:
            self._count_failure(grant, error)
            return None
        session._board_name = grant.board
        return session

    def _count_failure(self, grant: Grant, error: RPCError) -> None:
        name = printable(grant.board)
        self._failures[grant.board] += 1
        failures = self._failures[grant.board]
        if failures >= _GIVE_UP_AFTER:
            if isinstance(error, WorkerCrashedError):
                raise error
            raise type(error)(
                f"the tracker at {self._route.address} granted {name} {failures} times, but it "
                f"cannot be used from here: {_cause(error)}. Start its server with --custom-addr, "
                "naming an address that this machine can reach, and with a --host that listens "
                "there."
            ) from None
        if failures == _AVOID_AFTER:
            self._request.avoid = [grant.board, *self._request.avoid][:MAX_AVOIDED]
        self._board_trouble = f"{name} was granted but failed ({_cause(error)})"
        self._report(
            dataclasses.replace(self._status_now(), tracker_away=False, trouble=self._board_trouble)
        )


def _is_called(name: str, label: str) -> bool:
    """A tracker tells namesakes apart as NAME@HOST:PORT, cutting the start off a long NAME."""
    start, at, _ = label.rpartition("@")
    return name == label or bool(at and name.endswith(start))


def _essentials(status: QueueStatus) -> object:
    return status.place, status.boards, status.tracker_away, status.trouble


def _cause(error: RPCError) -> str:
    """An error's first sentence. The rest is advice for someone who chose the address."""
    return printable(str(error).partition(". ")[0].removesuffix("."))


def _no_board(request: Request, answer: NoBoard, address: str) -> str:
    if answer.foreign:
        return (
            f"the tracker at {address} has only Apache TVM servers for this request "
            f"({listed(answer.foreign)}, with the key {request.key!r}), which packcall's client "
            "cannot use. Run `packcall server` on such a board, with --tvm-compat if TVM's clients "
            "need it too."
        )
    wanted, known = f"with the key {request.key!r}", f"Its keys are {listed(answer.keys)}."
    if request.board is not None and answer.boards:
        wanted, known = f"named {request.board!r} {wanted}", f"It has {listed(answer.boards)}."
    elif not answer.keys:
        known = "It has no boards at all."
    advice = "To wait for one to register, pass wait_for_key=True (--wait-for-key)"
    if answer.mismatches:
        advice = f"But {describe_mismatches(answer.mismatches)}"
    return f"the tracker at {address} has no board {wanted}. {known} {advice}."


def describe_mismatches(mismatches: Sequence[Mismatch]) -> str:
    """Return a clause on the hosts that a tracker refuses for their version, or "" for none."""
    if not mismatches:
        return ""
    shown = mismatches[:_SHOWN]
    hosts = ", ".join(f"{each.version} on {each.host}" for each in shown)
    if others := len(mismatches) - len(shown):
        hosts += f" and {others} more"
    commands = ", ".join(f"`packcall deploy {login_at(each.host)}`" for each in shown)
    return printable(
        f"the tracker has just refused {hosts}, since this lab runs {OUR_VERSION}. "
        f"To upgrade a board, run {commands}"
    )
