"""The tracker's side of TVM's protocol.

That protocol has no heartbeat. A free server polls, so its silence counts against it. A busy server
and a waiting client say nothing, and last as long as their connections.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import socket
import time
from collections import Counter
from collections.abc import Callable

from packcall.rpc._errors import ProtocolError
from packcall.rpc._log import log
from packcall.rpc._service import Acceptor, Tasks, is_loopback
from packcall.rpc._text import join_address, listed, printable
from packcall.rpc._tracker._connections import HERE, Connections, Grace
from packcall.rpc._tracker._matchmaker import Matchmaker
from packcall.rpc._tvm import _codec
from packcall.rpc._tvm import _tracker_wire as wire
from packcall.rpc._tvm._tracker_wire import FAILURE, PROTOCOL, SUCCESS, Ask, Put, match_key
from packcall.rpc._wire._lab_messages import (
    MAX_NAME,
    Facts,
    Grant,
    NoBoard,
    Register,
    Request,
    Status,
    Summary,
)
from packcall.rpc._wire._sockets import keep_from_children

MAX_CONNECTIONS = 4096

_LEAST_TIMEOUT = 5.0  # A free server polls every 2 s, whatever our heartbeat is.
_ABSENCE = 30.0  # A key whose TVM server has left is expected to have one again for this long.


class TvmTrackerProtocol:
    """`room` gives how many more connections the process can afford."""

    def __init__(
        self,
        acceptor: Acceptor,
        connections: Connections,
        grace: Grace,
        tasks: Tasks,
        room: Callable[[], int],
    ) -> None:
        self.matchmaker = connections.matchmaker
        self.grace = grace
        self.timeout = max(connections.timeouts.heartbeat, _LEAST_TIMEOUT)
        self.match_keys: MatchKeys = {}
        self._tasks = tasks
        self._room = room
        self._connections: set[_TvmTrackerConnection] = set()
        self._departures: dict[str, float] = {}  # These are times by key, the oldest first.
        acceptor.route(_codec.TRACKER_MAGIC, self.handshake)

    def __len__(self) -> int:
        return len(self._connections)

    def note_departure(self, key: str) -> None:
        self._departures.pop(key, None)
        self._departures[key] = time.monotonic()
        if len(self._departures) > MAX_CONNECTIONS:
            del self._departures[next(iter(self._departures))]

    def expects(self, key: str) -> bool:
        """Whether a TVM client should queue though no board can serve it yet.

        Scripts start a board and its client together, and the client has no pause between its
        tries. It is refused only if the key has boards and none of them has lately spoken TVM's.
        """
        if not self.matchmaker.has_key(key):
            log.info("a TVM client waits for the key %r, which no board has yet", key)
            return True
        return time.monotonic() < self._departures.get(key, -math.inf) + _ABSENCE

    async def handshake(self, sock: socket.socket, origin: str) -> None:
        if len(self) >= min(MAX_CONNECTIONS, self._room()):  # They leave half for packcall's own.
            log.warning(
                "refused %s: %d TVM connections are all there is room for", origin, len(self)
            )
            await asyncio.sleep(1)  # TVM's server calls again without a pause.
            return
        magic = sock.recv(len(_codec.TRACKER_MAGIC))  # The acceptor has seen it arrive.
        await asyncio.get_running_loop().sock_sendall(sock, magic)
        here = sock.getsockname()[0]
        reader, writer = await asyncio.open_connection(sock=keep_from_children(sock.dup()))
        connection = _TvmTrackerConnection(self, reader, writer, origin, here)

        def forget(_: object) -> None:
            self._connections.remove(connection)
            writer.transport.abort()

        self._connections.add(connection)
        self._tasks.spawn(connection.follow()).add_done_callback(forget)


class _TvmTrackerConnection:
    """A connection, which may offer one board and wait for one."""

    def __init__(
        self,
        protocol: TvmTrackerProtocol,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        origin: str,
        here: str,
    ) -> None:
        self._protocol = protocol
        self._reader = reader
        self._writer = writer
        self._origin = origin
        self._here = here
        self._board: TvmBoard | None = None
        self._waiter: TvmWaiter | None = None
        self._silence: asyncio.TimerHandle | None = None

    async def follow(self) -> None:
        try:
            with contextlib.suppress(EOFError, OSError):
                while not self._writer.is_closing():
                    self._handle(await wire.receive(self._reader, wire.MESSAGE))
                    self._restart_timer()
                    await self._writer.drain()
                    await asyncio.sleep(0)  # One that sends without a pause must not starve others.
            self._end("it hung up")
        except ProtocolError as error:
            reason = printable(str(error))
            log.info("dropped a TVM connection from %s: %s", self._origin, reason)
            self._reply([wire.FAILURE, f"the tracker dropped this connection: {reason}"])
            self._end(reason)
        finally:
            if self._silence:
                self._silence.cancel()

    def _handle(self, message: wire.Message) -> None:
        protocol = self._protocol
        if isinstance(message, wire.Put):
            self._take_offer(message)
            self._reply(wire.SUCCESS)
        elif isinstance(message, wire.Ask):
            if self._waiter:  # It was interrupted, and will read only one answer.
                self._waiter.leave()
            protocol.grace.update()
            self._waiter = TvmWaiter(
                protocol.matchmaker,
                protocol.match_keys,
                message,
                self._origin,
                self._here,
                self._reply,
                protocol.expects(message.key),
            )
        elif isinstance(message, wire.ListOffers):
            self._reply([self._board.offer] if self._is_offering() and self._board else [])
        elif isinstance(message, wire.Summarise):
            self._reply([wire.SUCCESS, _describe(protocol.matchmaker.summary(), self._here)])
        elif isinstance(message, wire.Stop):
            log.warning("refused to stop for %s", self._origin)
            self._reply(wire.FAILURE)
        elif isinstance(message, wire.Introduce) and message.info.packcall:
            self._reply(wire.FAILURE)  # It mistook us for TVM's, and will call again as itself.
        else:
            self._reply(wire.SUCCESS)

    def _take_offer(self, put: wire.Put) -> None:
        if not self._board:
            protocol, origin = self._protocol, HERE if is_loopback(self._origin) else self._origin
            self._board = TvmBoard(
                protocol.matchmaker, protocol.match_keys, put, origin, self._replace
            )
        elif not self._board.renew(put):
            raise ProtocolError("it offered a second board, as TVM's proxy does")

    def _is_offering(self) -> bool:
        return self._board is not None and self._board.offer is not None

    def _restart_timer(self) -> None:
        if self._silence:
            self._silence.cancel()
        if self._is_offering():
            self._silence = asyncio.get_running_loop().call_later(
                self._protocol.timeout, self._expire
            )

    def _expire(self) -> None:
        if self._is_offering():
            self._end(f"it was silent for {self._protocol.timeout:g} s")

    def _replace(self) -> None:
        self._board = None
        self._writer.transport.abort()

    def _end(self, reason: str) -> None:
        self._writer.transport.abort()
        if self._waiter:
            self._waiter.leave()
        if board := self._board:
            self._board = None
            log.info("%s left: %s", board.who, reason)
            board.leave()
            self._protocol.note_departure(board.key)

    def _reply(self, value: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(wire.encode(value))


def _describe(summary: Summary, here: str) -> object:
    """TVM's clients see the boards that they can use, and all who wait."""
    boards = [board for board in summary.boards if wire.PROTOCOL in board.facts.protocols]
    free = Counter(board.key for board in boards if board.state == "free")
    pending = Counter(waiter.key for waiter in summary.waiters)
    keys = sorted({board.key for board in boards} | set(pending))
    return {
        "queue_info": {key: {"free": free[key], "pending": pending[key]} for key in keys},
        "server_info": [
            {
                "key": f"server:{each.key}",
                "addr": [here if each.host == HERE else each.host, each.port],
            }
            for each in boards
        ],
    }


_NAME = "tvm"  # They have none. The matchmaker tells namesakes apart by their addresses.

# A TVM server makes its own match keys. This holds one, by token, while its grant is being made.
MatchKeys = dict[bytes, str]


class TvmBoard:
    """A TVM server cannot be asked to keep itself, so this answers for it.

    That is safe, as it admits only the match key that it last offered, and each is handed out once.
    It is busy from then until it offers another.
    """

    def __init__(
        self,
        matchmaker: Matchmaker,
        match_keys: MatchKeys,
        put: Put,
        origin: str,
        on_replaced: Callable[[], None],
    ) -> None:
        self._matchmaker = matchmaker
        self._match_keys = match_keys
        self.replace = on_replaced
        self._wanted: bytes | None = None
        self._where = _where(put)
        self.key = put.key
        self.offer: str | None = put.offer[1]
        facts = Facts(protocols=[PROTOCOL])
        entry = Register(put.key, _NAME, put.host, put.offer[0], b"", facts, Status("free"))
        self._board = matchmaker.add_board(self, entry, origin)
        address = join_address(self._board.host, entry.port)
        self.who = printable(f"the TVM server at {address} (key {put.key})")
        log.info("%s joined", self.who)

    def renew(self, put: Put) -> bool:
        """Take a new offer, unless it is of another board."""
        if _where(put) != self._where:
            return False
        self.offer = put.offer[1]
        self._matchmaker.report(self._board, Status("free"))
        return True

    def leave(self) -> None:
        self._wanted = None
        self._matchmaker.remove_board(self._board)

    def reserve(self, token: bytes, holder: str) -> None:
        self._wanted = token
        asyncio.get_running_loop().call_soon(self._answer, token, holder)

    def unreserve(self, token: bytes) -> None:
        self._wanted = None

    def _answer(self, token: bytes, holder: str) -> None:
        if self._wanted != token or self.offer is None:
            self._matchmaker.report(self._board, Status("free", token=token))
            return
        self._match_keys[token], self.offer = self.offer, None
        self._matchmaker.report(self._board, Status("reserved", holder, token=token, kept=True))
        del self._match_keys[token]
        self._matchmaker.report(self._board, Status("busy", holder))


class TvmWaiter:
    """`here` is the address by which the client reached the tracker."""

    def __init__(
        self,
        matchmaker: Matchmaker,
        match_keys: MatchKeys,
        ask: Ask,
        origin: str,
        here: str,
        reply: Callable[[object], None],
        wait_for_key: bool,
    ) -> None:
        self._matchmaker = matchmaker
        self._match_keys = match_keys
        self._key = ask.key
        self._here = here
        self._reply = reply
        holder = f"{printable(ask.user)[:MAX_NAME] or 'a TVM client'} from {origin}"
        self._who = f"{holder}, who asked for {printable(ask.key)},"
        priority = int(max(-(2**31), min(ask.priority, 2**31 - 1)))
        request = Request(ask.key, holder, priority, wait_for_key=wait_for_key)
        self._waiter = matchmaker.add_waiter(self, request, PROTOCOL)

    def leave(self) -> None:
        if self._waiter.queued:
            log.info("%s left the queue", self._who)
            self._matchmaker.remove_waiter(self._waiter)

    def conclude(self, outcome: Grant | NoBoard) -> None:
        if isinstance(outcome, NoBoard):
            log.info("%s was refused: no board matches", self._who)
            self._reply([FAILURE, _no_board(self._key, outcome)])
            return
        log.info("%s got %s", self._who, printable(outcome.board))
        host = self._here if outcome.host == HERE else outcome.host
        password = self._match_keys.get(outcome.token, match_key(self._key, outcome.token))
        self._reply([SUCCESS, [host, outcome.port, password]])


def _where(put: Put) -> object:
    return put.key, put.host, put.offer[0]


def _no_board(key: str, answer: NoBoard) -> str:
    if answer.foreign:
        return (
            f"no board with the key {key!r} takes TVM's clients. Start `packcall server` with "
            f"--tvm-compat on {listed(answer.foreign)}."
        )
    known = f"Its keys are {listed(answer.keys)}." if answer.keys else "It has no boards at all."
    return f"the tracker has no board with the key {key!r}. {known}"
