"""Who has the board: nobody, a client that a tracker is sending, a session, or an ssh login.

This is the only record of it. A tracker's view is a copy, which may be late or lost, and a client
that comes on a wrong one is turned away here.
"""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable
from typing import NamedTuple

from packcall.rpc._errors import ProtocolError
from packcall.rpc._log import log
from packcall.rpc._server._process import WorkerProcess
from packcall.rpc._server._turns import Rival, Turn
from packcall.rpc._text import printable
from packcall.rpc._wire._codec import TOKEN_SIZE, beat_interval
from packcall.rpc._wire._lab_messages import MAX_HOLDER, Reserve, Status
from packcall.rpc._wire._link import ControlLink
from packcall.rpc._wire._messages import Beat, Close, Ended, Hello

_REPORT_AFTER = 0.5  # A worker that is stuck in a driver may take any time to die.
_LOOK_SECS, _EAGER_LOOK_SECS = 1.0, 0.1  # A login's start, and its end, are noticed within these.


class Limits(NamedTuple):
    """The server's limits, in seconds. 0 is none."""

    session: float = 0
    silence: float = 0


class Lease:
    def __init__(self, client: ControlLink, hello: Hello, holder: str, limits: Limits) -> None:
        self.holder = holder
        self.since = time.monotonic()
        self.route = secrets.token_bytes(TOKEN_SIZE)
        self.worker: WorkerProcess | None = None
        self.ending: asyncio.Future[Ended] = asyncio.get_running_loop().create_future()
        self.released = asyncio.Event()
        self._client = client
        self._hello = hello
        self._limits = limits
        self._silence = 0.0

    def describe(self) -> str:
        if self.ending.done():
            return f"it is still clearing up after {self.holder}"
        return f"{self.holder} has held it for {time.monotonic() - self.since:.0f} s"

    def abandon(self, ticket: bytes) -> None:
        """End the session if `ticket` is its own, which only its client knows."""
        if self.worker and secrets.compare_digest(self.worker.ticket, ticket):
            self.end(Ended("closed", "the client lost its connections, and said so on a new one"))

    def end(self, ended: Ended) -> None:
        if not self.ending.done():
            self.ending.set_result(ended)

    async def serve(self, worker: WorkerProcess) -> None:
        """Return once the session has ended, and its worker is gone or is slow to go."""
        self.worker = worker
        worker.died.add_done_callback(lambda died: self.end(died.result()))
        jobs = (
            self._follow_worker(worker),
            self._follow_client(worker),
            self._expire(),
            self._beat(),
        )
        tasks = [asyncio.ensure_future(job) for job in jobs]
        try:
            await asyncio.shield(self.ending)
            stopped = asyncio.ensure_future(worker.stop())
            # A client that closed waits for the board to be free. Any other waits for the cause.
            closed = self.ending.result().cause == "closed"
            await asyncio.wait([stopped], timeout=None if closed else _REPORT_AFTER)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _follow_worker(self, worker: WorkerProcess) -> None:
        with contextlib.suppress(EOFError, OSError, ProtocolError):
            while not isinstance(message := await worker.link.receive(), Ended):
                self._client.send(message)
            self.end(message)

    async def _follow_client(self, worker: WorkerProcess) -> None:
        try:
            while not isinstance(message := await self._client.receive(), Close):
                self._silence = 0.0
                if isinstance(message, Beat):
                    worker.link.send(message)
            self.end(Ended("closed", "the client closed it"))
        except ProtocolError as error:
            self.end(Ended("garbled", str(error)))
        except (EOFError, OSError):
            self.end(Ended("closed", "the client went away"))

    async def _expire(self) -> None:
        asked, allowed = self._hello.session_timeout, self._limits.session
        if limit := min(filter(None, (asked, allowed)), default=0):
            await asyncio.sleep(limit)
            detail = f"reached its limit of {limit:g} s"
            self.end(Ended("limit" if limit == allowed else "timeout", detail))

    async def _beat(self) -> None:
        # Silence is counted in beats, not read off a clock, so a stall on this side costs one beat.
        allowed = self._limits.silence
        interval = beat_interval(self._hello.heartbeat_timeout, allowed)
        while True:
            await asyncio.sleep(interval)
            if allowed and self._silence >= allowed:
                self.end(Ended("silent", f"the client was silent for {allowed:g} s"))
            self._silence += interval
            self._client.send(Beat())


class _Reservation(NamedTuple):
    token: bytes
    holder: str
    since: float
    expiry: asyncio.TimerHandle


class Occupancy:
    """The machine's `turn` is held for as long as there is a lease or a reservation."""

    def __init__(self, turn: Turn) -> None:
        self.lease: Lease | None = None
        self.on_change: Callable[[], None] = lambda: None
        self._turn = turn
        self._reservation: _Reservation | None = None
        self._rival: Rival | None = None

    @property
    def is_free(self) -> bool:
        return not (self.lease or self._reservation or self._rival)

    def take(self, lease: Lease, grant: bytes) -> str | None:
        """Give the board to a client with this grant, or with none. Or else return why not."""
        if self.lease:
            return self.lease.describe()
        if self._reservation and not self._is_kept_for(grant):
            return f"its tracker has promised it to {self._reservation.holder}"
        if not self._reservation and (rival := self._take_turn(lease.holder)):
            self.on_change()
            return f"{rival.holder} has held it for {rival.held_secs:.0f} s"
        self._drop_reservation()
        self.lease = lease
        self.on_change()
        return None

    def release(self, lease: Lease) -> None:
        self.lease = None
        lease.released.set()
        self.settle()

    def reserve(self, order: Reserve) -> None:
        """Keep the board for a client, if it is free. The tracker is answered either way."""
        holder = printable(order.holder)
        if not (self.lease or self._reservation or self._take_turn(holder)):
            expiry = asyncio.get_running_loop().call_later(order.secs, self._expire, order.token)
            self._reservation = _Reservation(order.token, holder, time.monotonic(), expiry)
        self.on_change()

    def unreserve(self, token: bytes) -> None:
        if self._is_kept_for(token):
            self._drop_reservation()
            self.settle()

    def settle(self) -> None:
        """Give the machine back unless a client has or is promised it, and tell the tracker."""
        if not (self.lease or self._reservation):
            self._turn.give_back()
            self._rival = self._turn.rival()
            self.on_change()

    def close(self) -> None:
        self._drop_reservation()
        self._turn.give_back()

    async def watch_rivals(self) -> None:
        """Keep the tracker told of ssh logins, which come and go without a word to this server."""
        while True:
            if not (self.lease or self._reservation):
                before, self._rival = self._rival, self._turn.rival()
                if (before and before.holder) != (self._rival and self._rival.holder):
                    self.on_change()
            await asyncio.sleep(_EAGER_LOOK_SECS if self._rival else _LOOK_SECS)

    def status(self, token: bytes) -> Status:
        """`token` is that of the last `Reserve` from the tracker that is asking."""
        if not (held := self.lease or self._reservation or self._rival):
            return Status("free", token=token)
        return Status(
            "reserved" if held is self._reservation else "busy",
            held.holder[:MAX_HOLDER],
            max(0.0, time.monotonic() - held.since),
            token,
            self._is_kept_for(token),
        )

    def _take_turn(self, holder: str) -> Rival | None:
        self._rival = self._turn.take(holder)
        if self._rival:
            self._turn.give_back()
        return self._rival

    def _is_kept_for(self, token: bytes) -> bool:
        kept = self._reservation
        return kept is not None and secrets.compare_digest(kept.token, token)

    def _expire(self, token: bytes) -> None:
        assert self._reservation
        log.info("%s did not come for the board in time", self._reservation.holder)
        self.unreserve(token)

    def _drop_reservation(self) -> None:
        if self._reservation:
            self._reservation.expiry.cancel()
            self._reservation = None
