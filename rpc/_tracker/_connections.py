"""The connections of boards and waiters: the matchmaker's agents for packcall's own protocol."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from typing import NamedTuple

from packcall.rpc._errors import ProtocolError
from packcall.rpc._log import log
from packcall.rpc._text import join_address, printable
from packcall.rpc._tracker._matchmaker import Matchmaker
from packcall.rpc._wire._codec import beat_interval
from packcall.rpc._wire._lab_messages import (
    Accepted,
    FromTracker,
    Grant,
    Mismatch,
    NoBoard,
    Register,
    Request,
    Reserve,
    Status,
    ToTracker,
    Unreserve,
)
from packcall.rpc._wire._link import Link
from packcall.rpc._wire._messages import Beat, Ended

TrackerLink = Link[ToTracker, FromTracker]

# This is the host of a board that shares the tracker's machine and listens on all addresses. Each
# client is given the address by which it reached the tracker.
HERE = "0.0.0.0"
MAX_UNSENT = 1 << 16  # This is beyond what the kernel holds for a peer that does not read.

_BEAT = Beat()
_PROBE_TIMEOUT = 1.5  # A server that registers waits only 3 s for its answer.
_BEATS_A_SECOND = 500  # This is for all connections together.
_LEAST_BEATS = 4  # The heartbeat time-out lasts at least this many beats.
_MISMATCH_SECS = 60.0  # A board that is refused calls again within a few seconds.
_MAX_MISMATCHES = 64


class Timeouts(NamedTuple):
    heartbeat: float
    grant: float
    grace: float


class Connections:
    """The callers that are present, and what they share."""

    def __init__(self, timeouts: Timeouts) -> None:
        self.timeouts = timeouts
        self.matchmaker = Matchmaker()
        self.boards: set[Connection] = set()
        self.waiters: set[Connection] = set()
        self._least_interval = beat_interval(timeouts.heartbeat)
        self._mismatches: dict[Mismatch, float] = {}  # Each has its last time, the oldest first.

    def __len__(self) -> int:
        return len(self.boards) + len(self.waiters)

    def interval(self) -> float:
        """Beats are most of a large lab's work, so they slow as far as the time-out allows."""
        affordable = min(len(self) / _BEATS_A_SECOND, self.timeouts.heartbeat / _LEAST_BEATS)
        return max(self._least_interval, affordable)

    def note_mismatch(self, mismatch: Mismatch) -> None:
        """Remember a caller of another version, which is refused before it can name its key."""
        self._mismatches.pop(mismatch, None)
        self._mismatches[mismatch] = time.monotonic()
        if len(self._mismatches) > _MAX_MISMATCHES:
            del self._mismatches[next(iter(self._mismatches))]

    def mismatches(self, here: str) -> list[Mismatch]:
        """Return the recent ones, for a client that reached this machine at the address `here`."""
        since = time.monotonic() - _MISMATCH_SECS
        return sorted(
            Mismatch(here, each.version) if each.host == HERE else each
            for each, when in self._mismatches.items()
            if when > since
        )


class Connection:
    """A connection that lasts as long as it answers beats.

    Each has its own timer, so a large lab's beats are spread out and delay no grant. Silence is
    counted in beats, not read off a clock, so a stall on this side costs one beat.
    """

    _leaving_level = logging.INFO

    def __init__(self, link: TrackerLink, who: str, connections: Connections) -> None:
        self._link = link
        self._who = who
        self._connections = connections
        self._matchmaker = connections.matchmaker
        self._timeouts = connections.timeouts
        self._set_pace()
        self._unanswered = 0
        self._ended = False
        self._timer = asyncio.get_running_loop().call_later(self._interval, self._tick)

    async def follow(self) -> None:
        try:
            while not self._ended:
                self._handle(await self._link.receive())
        except ProtocolError as error:
            self.end(Ended("garbled", str(error)))
        except (EOFError, OSError):
            self.end(Ended("closed", "it hung up"))

    def end(self, ended: Ended) -> None:
        if self._ended:
            return
        self._ended = True
        self._timer.cancel()
        if ended.cause in ("garbled", "busy", "stopped"):
            self._link.send(ended)
        self._link.close()
        if ended.cause != "stopped":
            log.log(self._leaving_level, "%s left: %s", self._who, printable(ended.detail))
            self._leave()

    def _set_pace(self) -> None:
        self._interval = self._connections.interval()
        self._allowed_beats = max(2, int(self._timeouts.heartbeat / self._interval + 1e-6))

    def _tick(self) -> None:
        if not self._unanswered:
            self._set_pace()
        self._timer = asyncio.get_running_loop().call_later(self._interval, self._tick)
        self._unanswered += 1
        if self._unanswered >= self._allowed_beats:
            self.end(Ended("silent", f"it was silent for {self._timeouts.heartbeat:g} s"))
        elif self._link.unsent > MAX_UNSENT:
            self.end(Ended("silent", "it does not read what it is sent"))
        else:
            self._beat()

    def _handle(self, message: ToTracker) -> None:
        if not isinstance(message, Beat):
            raise ProtocolError(f"{type(message).__name__} is out of place here")
        self._unanswered = 0

    def _beat(self) -> None:
        raise NotImplementedError

    def _leave(self) -> None:
        raise NotImplementedError


class BoardConnection(Connection):
    def register(self, entry: Register, origin: str, warning: str) -> None:
        self._beats_since_asked = 0
        self._heard = asyncio.Event()
        #: This is the instance that was last refused in this board's favour.
        self.refused = b""
        self._link.send(Accepted(self._timeouts.heartbeat, warning))
        self._board = self._matchmaker.add_board(self, entry, origin)
        address = join_address(self._board.host, entry.port)
        log.info("%s joined, at %s", self._who, printable(address))

    def reserve(self, token: bytes, holder: str) -> None:
        self._beats_since_asked = 0
        self._link.send(Reserve(token, holder, self._timeouts.grant))

    def unreserve(self, token: bytes) -> None:
        self._link.send(Unreserve(token))

    async def is_alive(self) -> bool:
        """Ask the board. One that has restarted or lost power leaves a connection that is mute."""
        self._heard.clear()
        self._link.send(_BEAT)
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._heard.wait(), _PROBE_TIMEOUT)
        return self._heard.is_set() and not self._ended

    def replace(self) -> None:
        self.end(Ended("busy", "a newer connection has the same name and address"))

    def _handle(self, message: ToTracker) -> None:
        self._heard.set()
        if isinstance(message, Status):
            self._unanswered = 0
            self._matchmaker.report(self._board, message)
        else:
            super()._handle(message)
        self._matchmaker.set_stalled(self._board, False)

    def _beat(self) -> None:
        if self._board.token is not None:
            self._beats_since_asked += 1
            if self._beats_since_asked > self._allowed_beats:
                self.end(Ended("silent", "it did not answer a reservation"))
                return
        if self._unanswered > 1:
            self._matchmaker.set_stalled(self._board, True)
        self._link.send(_BEAT)

    def _leave(self) -> None:
        self._heard.set()
        self._matchmaker.remove_board(self._board)


class WaiterConnection(Connection):
    def request(self, request: Request, here: str) -> None:
        self._here = here
        self._told_mismatches: list[Mismatch] = []
        self._link.send(Accepted(self._timeouts.heartbeat))
        self._waiter = self._matchmaker.add_waiter(self, request)
        if self._waiter.queued:
            self._send_standing()

    def conclude(self, outcome: Grant | NoBoard) -> None:
        """The client hangs up first: closing on an unread beat resets, and may lose, the answer."""
        if isinstance(outcome, Grant) and outcome.host == HERE:
            outcome.host = self._here
        if isinstance(outcome, NoBoard):
            outcome.mismatches = self._connections.mismatches(self._here)
        self._link.send(outcome)
        self._leaving_level = logging.DEBUG
        if isinstance(outcome, Grant):
            log.info("%s got %s", self._who, printable(outcome.board))
        else:
            log.info("%s was refused: no board matches", self._who)

    def _handle(self, message: ToTracker) -> None:
        if self._waiter.queued:  # Once it has its answer, its beats no longer count.
            super()._handle(message)

    def _beat(self) -> None:
        if self._waiter.queued:
            self._send_standing()
            self._link.send(_BEAT)

    def _send_standing(self) -> None:
        """One for whom a board is being asked is not yet waiting. The client keeps the clocks."""
        if self._waiter.board:
            return
        mismatches = self._connections.mismatches(self._here)
        standing = self._matchmaker.changed_standing(self._waiter)
        if mismatches != self._told_mismatches:
            standing, self._told_mismatches = self._matchmaker.standing(self._waiter), mismatches
        if standing:
            standing.mismatches = [] if standing.boards else mismatches
            self._link.send(standing)

    def _leave(self) -> None:
        self._matchmaker.remove_waiter(self._waiter)


class Grace:
    def __init__(self, matchmaker: Matchmaker, secs: float, heartbeat_timeout: float) -> None:
        self._matchmaker = matchmaker
        self._secs = secs
        self._long_gap = heartbeat_timeout / 2
        self._awake = time.time()  # The monotonic clock stands still while a machine sleeps.
        self._until = time.monotonic() + secs

    async def keep(self) -> None:
        while True:
            self.update()
            left = self._until - time.monotonic()
            pause = max(self._long_gap / 4, 0.01)
            await asyncio.sleep(min(left, pause) if left > 0 else pause)

    def update(self) -> None:
        """Call this before a request too: after a stall, it may be heard before any timer."""
        before, self._awake = self._awake, time.time()
        now = time.monotonic()
        if self._awake - before > self._long_gap:
            self._until = now + self._secs
        if now < self._until:
            self._matchmaker.begin_grace()
        else:
            self._matchmaker.end_grace()
