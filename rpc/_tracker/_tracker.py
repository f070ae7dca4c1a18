"""A tracker on a thread of this process, and the port at which it takes boards and waiters."""

from __future__ import annotations

import asyncio
import contextlib
import numbers
import resource
import socket
import ssl
from collections.abc import Sized

from msgspec.structs import replace

from packcall.rpc import _credentials
from packcall.rpc._adapters import tvm
from packcall.rpc._arguments import MAX_SECONDS, StrPath, check_seconds
from packcall.rpc._errors import ProtocolError
from packcall.rpc._log import log
from packcall.rpc._service import (
    Acceptor,
    Admission,
    Listening,
    Tasks,
    find_credentials,
    is_loopback,
    listen,
)
from packcall.rpc._text import printable
from packcall.rpc._tracker._connections import (
    HERE,
    BoardConnection,
    Connection,
    Connections,
    Grace,
    Timeouts,
    TrackerLink,
    WaiterConnection,
)
from packcall.rpc._tracker._pool import full_name
from packcall.rpc._wire._codec import (
    FROM_TRACKER,
    HANDSHAKE_TIMEOUT,
    MAX_HANDSHAKES,
    TO_TRACKER,
    Role,
)
from packcall.rpc._wire._handshake import OtherVersionError, exchange_preambles, opening
from packcall.rpc._wire._lab_messages import MAX_NAME, Mismatch, Query, Register, Request
from packcall.rpc._wire._link import Link
from packcall.rpc._wire._messages import Ended

MAX_BOARDS = MAX_WAITERS = 4096

_STOPPED = Ended("stopped", "the tracker was shut down")
_RISK = "pose as a board, and be sent other people's models"


class Tracker(Listening):
    """Keep a queue of clients for a lab's boards, until `close()`.

    A tracker can be restarted without losing anything. A session that has begun does not depend on
    it. It takes up to 4,096 boards and 4,096 waiters, or as many as `ulimit -n` leaves room for.

    Args:
        host: Any address but loopback needs `credentials`, or else `insecure=True`.
        port: 0 takes any free port. Read it from the attribute `port`.
        port_end: If `port` is taken, try those after it, up to but not including this one.
        credentials: A file from `packcall keygen`; by default, $PACKCALL_CREDENTIALS if set.
        insecure: Without credentials, admit anyone, and not only this user and root.
        heartbeat_timeout: A board or a waiter that is silent for this many seconds is dropped.
        grant_timeout: A board is kept for this many seconds for the client that was granted it.
        grace: For this many seconds after it starts, or wakes from a long stall, a request for an
            unknown key or board waits instead of failing, as boards may be on their way back.
        tvm_compat: Also serve Apache TVM's servers and clients, on the same port and in the same
            queue. Their protocol has no authentication, so it cannot go with `credentials`.
    """

    __module__ = "packcall.rpc"

    def __init__(
        self,
        host: str = "127.0.0.1",
        port: int = 9190,
        *,
        port_end: int | None = None,
        credentials: StrPath | None = None,
        insecure: bool = False,
        heartbeat_timeout: float = 10,
        grant_timeout: float = 10,
        grace: float = 3,
        tvm_compat: bool = False,
    ) -> None:
        timeouts = Timeouts(
            check_timeout("heartbeat_timeout", heartbeat_timeout),
            check_timeout("grant_timeout", grant_timeout),
            check_grace("grace", grace),
        )
        path = find_credentials(credentials, tvm_compat)
        tls = _credentials.tls_context(path, server=True) if path else None
        admission = Admission.of(path, insecure)
        service = TrackerService(timeouts, admission, tls, tvm_compat)
        listener = listen(host, port, port_end, admission, _RISK)
        super().__init__("the tracker", service, listener, admission)


def check_timeout(name: str, value: float) -> float:
    """Without these limits, one frozen machine could keep a board from everyone for good."""
    if isinstance(value, numbers.Real) and not (value > 0 and value <= MAX_SECONDS):
        raise ValueError(f"{name} is more than 0 and up to {MAX_SECONDS:,.0f} seconds, not {value}")
    return check_seconds(name, value)


def check_grace(name: str, value: float) -> float:
    """Here 0 is no grace, and not no limit."""
    if isinstance(value, numbers.Real) and not (value >= 0 and value <= MAX_SECONDS):
        raise ValueError(f"{name} is from 0 to {MAX_SECONDS:,.0f} seconds, not {value}")
    return check_seconds(name, value)


class TrackerService:
    def __init__(
        self, timeouts: Timeouts, admission: Admission, tls: ssl.SSLContext | None, tvm_compat: bool
    ) -> None:
        self._connections = Connections(timeouts)
        self._grace = Grace(self._connections.matchmaker, timeouts.grace, timeouts.heartbeat)
        self._tls = tls
        self._tasks = Tasks()
        self._public = False
        self._descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if self._descriptors == resource.RLIM_INFINITY:
            self._descriptors = 1 << 20
        # A handshake holds two descriptors, and the rest of the process needs some.
        handshakes = min(MAX_HANDSHAKES, self._descriptors // 8)
        self._room = self._descriptors - 2 * handshakes - min(64, self._descriptors // 4)
        self._acceptor = Acceptor(Role.TRACKER, admission, self._handshake, self._tasks, handshakes)
        self._foreign: Sized = ()
        if tvm_compat:
            self._foreign = tvm().tracker_protocol(
                self._acceptor, self._connections, self._grace, self._tasks, self._room_left
            )

    async def start(self, listener: socket.socket | None) -> None:
        assert listener
        self._public = not is_loopback(listener.getsockname()[0])
        self._tasks.spawn(self._grace.keep())
        self._tasks.spawn(self._acceptor.listen(listener))

    async def stop(self) -> None:
        for connection in (*self._connections.waiters, *self._connections.boards):
            connection.end(_STOPPED)
        await self._tasks.cancel()
        await asyncio.sleep(0)  # A transport closes its socket on the next turn.

    async def _handshake(self, sock: socket.socket, origin: str) -> None:
        """A query or a refusal ends here, so the acceptor bounds their number and their time."""
        try:
            theirs = await exchange_preambles(sock, opening(Role.TRACKER, self._tls is not None))
        except OtherVersionError as error:
            self._connections.note_mismatch(Mismatch(_board_host(origin), error.version))
            raise
        if theirs.role != Role.TRACKER:
            raise ProtocolError("it wanted a server")
        here = sock.getsockname()[0]
        link = await Link.accept(sock.dup(), TO_TRACKER, FROM_TRACKER, self._tls)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(link.close)
            try:
                first = await link.receive()
                if not isinstance(first, (Register, Request, Query)):
                    raise ProtocolError(f"a connection cannot begin with {type(first).__name__}")
            except (EOFError, ConnectionError):
                return  # `connect_tracker` only looks.
            except ProtocolError as error:
                log.info("dropped a connection from %s: %s", origin, printable(str(error)))
                await link.finish(Ended("garbled", str(error)))
                return
            if isinstance(first, Query):
                await self._answer_query(link, here)
            elif isinstance(first, Register) and (reason := await self._why_taken(first, origin)):
                await link.finish(Ended("duplicate", reason))
            elif reason := self._why_full(first):
                log.warning("refused a connection from %s: %s", origin, reason)
                await link.finish(Ended("busy", reason))
            else:
                if isinstance(first, Register):
                    self._take_board(link, first, origin)
                else:
                    self._take_waiter(link, first, origin, here)
                cleanup.pop_all()

    async def _answer_query(self, link: TrackerLink, here: str) -> None:
        summary = self._connections.matchmaker.summary()
        summary.mismatches = self._connections.mismatches(here)
        for board in summary.boards:
            if board.host == HERE:
                board.host = here
        try:
            FROM_TRACKER.encode(summary)
        except ValueError as error:
            await link.finish(Ended("busy", f"its summary is too large: it {error}"))
        else:
            await link.finish(summary, HANDSHAKE_TIMEOUT)

    def _room_left(self) -> int:
        return self._room - len(self._connections) - len(self._foreign)

    async def _why_taken(self, entry: Register, origin: str) -> str | None:
        """Two live servers of one name and address would replace each other for ever."""
        matchmaker, origin, dead = self._connections.matchmaker, _board_host(origin), None
        while isinstance(rival := matchmaker.rival(entry, origin), BoardConnection):
            if rival is dead:
                break
            if await rival.is_alive():
                reason = printable(
                    f"another server is registered as {full_name(entry, origin)} with the key "
                    f"{entry.key!r}, and it still answers. Give each its own name (--name) and its "
                    "own address (--custom-addr)"
                )
                if rival.refused != entry.instance:  # It may try again each second.
                    rival.refused = entry.instance
                    log.warning("refused a board: %s", reason)
                return reason
            dead = rival
        return None

    def _why_full(self, first: Register | Request) -> str | None:
        """Neither kind may take all the room, or waiters could shut out the boards they await."""
        if isinstance(first, Register):
            kind, present, limit = "boards", len(self._connections.boards), MAX_BOARDS
        else:
            kind, present, limit = "waiters", len(self._connections.waiters), MAX_WAITERS
        if present >= limit:
            return f"the tracker has {present:,} {kind}, which is its limit"
        if present >= self._room * 3 // 4 or self._room_left() <= 0:
            return (
                f"the tracker has {present:,} {kind}, and may open only {self._descriptors:,} "
                "files. Start it with a higher `ulimit -n`"
            )
        return None

    def _take_board(self, link: TrackerLink, entry: Register, origin: str) -> None:
        who = printable(f"board {entry.name} (key {entry.key})")
        warning = ""
        if self._public and entry.host and _names_loopback(entry.host):
            warning = (
                f"only clients on this machine can reach {entry.host}, but the tracker serves "
                "others too. Listen on an address that they can reach (--host)."
            )
        connection = BoardConnection(link, who, self._connections)
        connection.register(entry, _board_host(origin), warning)
        self._follow(connection, self._connections.boards)

    def _take_waiter(self, link: TrackerLink, request: Request, origin: str, here: str) -> None:
        holder = f"{printable(request.holder)[:MAX_NAME]} from {origin}"
        who = f"{holder}, who asked for {printable(request.key)},"
        self._grace.update()
        connection = WaiterConnection(link, who, self._connections)
        connection.request(replace(request, holder=holder), here)
        self._follow(connection, self._connections.waiters)

    def _follow(self, connection: Connection, group: set[Connection]) -> None:
        def forget(_: object) -> None:
            group.remove(connection)
            connection.end(_STOPPED)  # It has ended already, unless it came in while stopping.

        group.add(connection)
        self._tasks.spawn(connection.follow()).add_done_callback(forget)


def _board_host(origin: str) -> str:
    return HERE if is_loopback(origin) else origin


def _names_loopback(host: str) -> bool:
    try:
        return is_loopback(host)
    except ValueError:
        return host == "localhost"
