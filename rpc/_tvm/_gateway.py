"""Where a server meets TVM clients.

Each becomes an ordinary client of the same supervisor, through a socket pair. So it has the same
worker, limits and turn at the board as any other, and the supervisor knows nothing of TVM.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import select
import socket
import threading
from collections.abc import Iterator

from packcall.rpc._client._board_peer import BoardPeer
from packcall.rpc._client._control import Control, explain
from packcall.rpc._client._dialer import Dialer
from packcall.rpc._client._session import Session
from packcall.rpc._errors import ConnectionLostError, ProtocolError, RPCError
from packcall.rpc._log import log
from packcall.rpc._service import Acceptor
from packcall.rpc._text import join_address, printable
from packcall.rpc._tvm import _codec
from packcall.rpc._tvm._codec import LENGTH, MAX_PACKET, Frame, Greeting, Op, Request
from packcall.rpc._tvm._translator import Translator, failure
from packcall.rpc._wire._codec import CLOSED
from packcall.rpc._wire._handshake import read_exactly
from packcall.rpc._wire._messages import Ended, Hello
from packcall.rpc._wire._payload import Outflow
from packcall.rpc._wire._sockets import keep_from_children, shut_down, wait_for

MAX_CLIENTS = 64  # All but one are of clients that are being refused, or whose session has ended.

_LINGER = 1.0


class Gateway:
    def __init__(self, acceptor: Acceptor, key: str, silence: float) -> None:
        self._acceptor = acceptor
        self._key = key
        self._silence = silence
        self._clients: list[TvmConnection] = []  # The oldest is first.
        acceptor.route(_codec.SESSION_MAGIC, self._handshake)

    def close(self) -> None:
        """Call this once the supervisor has stopped."""
        clients, self._clients = self._clients, []
        for client in clients:
            client.dismiss("the server was shut down")
        for client in clients:
            client.thread.join(_LINGER)

    async def _handshake(self, sock: socket.socket, origin: str) -> None:
        loop = asyncio.get_running_loop()
        accepted = b""
        try:
            key = await read_exactly(sock, _codec.key_size(await read_exactly(sock, 8)))
            greeting = _codec.decode_greeting(key)
            if greeting.key not in ("", self._key):
                log.info(
                    "refused a TVM client from %s: it asked for the key %r, not %r",
                    *(origin, greeting.key, self._key),
                )
                return await finish(sock, _codec.KEY_MISMATCH)
            await loop.sock_sendall(sock, accepted := _codec.acceptance(self._key))
            await _take_init(sock)
        except ProtocolError as error:
            log.warning("refused a TVM client from %s: %s", origin, printable(str(error)))
            opening = b"" if accepted else _codec.acceptance("")
            return await finish(sock, b"".join([opening, *failure(error)]))
        self._admit(sock, origin, greeting)

    def _admit(self, sock: socket.socket, origin: str, greeting: Greeting) -> None:
        dial = functools.partial(self._acceptor.dial, asyncio.get_running_loop(), origin)
        self._clients = [client for client in self._clients if client.thread.is_alive()]
        idle = [client for client in self._clients if not client.holds_board]
        if len(self._clients) >= MAX_CLIENTS:
            idle[0].dismiss("too many other clients have come")
        if len(self._clients) >= 2 * MAX_CLIENTS:
            raise ProtocolError("too many TVM clients are connecting at once")
        dialer = Dialer(join_address(*sock.getsockname()[:2]), dial)
        client = TvmConnection(
            keep_from_children(sock.dup()), origin, greeting, dialer, self._silence
        )
        client.thread.start()
        self._clients.append(client)


async def _take_init(sock: socket.socket) -> None:
    (length,) = LENGTH.unpack(await read_exactly(sock, LENGTH.size))
    start = await read_exactly(sock, min(length, 4))
    if (op := _codec.check_head(length, start)) != Op.INIT:
        raise ProtocolError(f"the client began with {op.name}, not INIT")
    version, *constructor = _codec.decode(op, await read_exactly(sock, length - len(start))).values
    if version != _codec.VERSION:
        raise ProtocolError(
            f"the client speaks version {version[:20]!r} of TVM's protocol. Use TVM 0.25 to 0.27."
        )
    if constructor:
        raise ProtocolError("a packcall server takes no session_constructor_args")


async def finish(sock: socket.socket, last_message: bytes) -> None:
    """Let the client hang up first: closing on unread data resets, and may lose, the message."""
    loop = asyncio.get_running_loop()

    async def drain() -> None:
        while await loop.sock_recv(sock, 1 << 16):
            await asyncio.sleep(0)

    await loop.sock_sendall(sock, last_message)
    with contextlib.suppress(OSError, asyncio.TimeoutError):
        sock.shutdown(socket.SHUT_WR)
        await asyncio.wait_for(drain(), _LINGER)


_HOLDER = "a TVM client"
_HUNG_UP = getattr(select, "POLLRDHUP", select.POLLHUP)
_CHUNK = 1 << 18


class _DiscardedError(Exception):
    """A frame was read to its end, but not kept."""


class TvmConnection:
    def __init__(
        self, sock: socket.socket, origin: str, greeting: Greeting, dialer: Dialer, silence: float
    ) -> None:
        """This owns `sock`. The client loses the board if it is silent for `silence` seconds."""
        self._socket = sock
        self._origin = origin
        self._hello = Hello(_HOLDER, greeting.timeout, 0, greeting.grant)
        self._dialer = dialer
        self._silence = silence
        self._control: Control | None = None
        self._received = bytearray()
        self._unread = 0  # So many bytes of an upload are still to come.
        self.thread = threading.Thread(target=self._run, name="packcall-tvm", daemon=True)

    @property
    def holds_board(self) -> bool:
        return self._control is not None and not self._control.causes

    def dismiss(self, reason: str) -> None:
        """Read no more requests. The client is still told why."""
        self._end(Ended("stopped", reason))
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RD)

    def _run(self) -> None:
        watcher = threading.Thread(target=self._watch, name="packcall-tvm-watch", daemon=True)
        with self._socket, contextlib.suppress(OSError):
            try:
                self._socket.settimeout(self._silence or None)
                self._control = Control(self._dialer, self._hello)
                translator = Translator(Session(BoardPeer(self._control, lambda: None)))
                watcher.start()
                self._serve(translator)
            except EOFError:
                if self._control and self._control.causes:  # It reads this at its next request.
                    self._send(failure(self._control.causes[0]))
            except (MemoryError, RPCError, RuntimeError) as error:
                log.warning("refused %s from %s: %s", _HOLDER, self._origin, error)
                self._leave()
                self._send(failure(error))
            finally:
                self._leave()
                shut_down(self._socket)
                if watcher.is_alive():
                    watcher.join()

    def _serve(self, translator: Translator) -> None:
        self._send(_codec.returning())  # Even the old encoding reads this, and then shows itself.
        while (request := self._receive(translator)).op != Op.SHUTDOWN:
            reply = translator.answer(request)
            del request  # It may be large.
            for _ in self._rest_of_upload():  # One that failed may have left some.
                pass
            self._send(reply)

    def _watch(self) -> None:
        wait_for(self._socket, _HUNG_UP, None)
        self._leave()

    def _leave(self) -> None:
        if self._control:
            self._control.abort(ConnectionLostError("the client hung up"))

    def _end(self, ended: Ended) -> None:
        if self._control:
            self._control.abort(explain(ended, self._control.name, ""))

    def _receive(self, translator: Translator) -> Request:
        while True:
            if not (length := LENGTH.unpack(self._read(LENGTH.size))[0]):
                continue
            start = bytes(self._read(min(length, 4)))
            op = _codec.check_head(length, start)
            size = length - len(start)
            if size > MAX_PACKET and (upload := self._start_upload(size, translator)):
                return upload
            try:
                return _codec.decode(op, self._read(size))
            except MemoryError:
                raise ProtocolError(
                    f"the board has no memory for {length:,} bytes at once"
                ) from None
            except _DiscardedError:
                assert self._control
                self._send(failure(self._control.causes[0]))

    def _start_upload(self, size: int, translator: Translator) -> Request | None:
        """A large file goes on to the worker as it arrives. Any other call is left unread."""
        start = self._read(_CHUNK)
        if (found := _codec.decode_upload(start, size)) and translator.is_upload(found[0]):
            handle, name, first = found
            self._unread = size - len(start)
            pieces = itertools.chain([first], self._rest_of_upload())
            return Request(Op.CALL, [handle, name, Outflow(len(first) + self._unread, pieces)])
        self._received[:0] = start
        return None

    def _rest_of_upload(self) -> Iterator[bytearray]:
        while self._unread:
            try:
                piece = self._read(min(self._unread, _CHUNK))
            except (EOFError, OSError):  # This must not be taken for the loss of the worker.
                self._leave()
                raise
            self._unread -= len(piece)
            yield piece

    def _read(self, size: int) -> bytearray:
        """Memory is taken as bytes arrive, not as they are promised.

        Once the session has ended the memory is the next client's, so a large frame is not kept.
        """
        discarded = 0
        while discarded + len(self._received) < size:
            if size > MAX_PACKET and not self.holds_board:
                discarded += len(self._received)
                self._received.clear()
            try:
                part = self._socket.recv(_CHUNK)
            except socket.timeout as error:
                if error.errno:  # It is TCP's.
                    raise
                if self.holds_board:
                    silent = f"the client was silent for {self._silence:g} s"
                    log.info("ending the session of %s from %s: %s", _HOLDER, self._origin, silent)
                    self._end(Ended("silent", silent))
                continue
            if not part:
                raise EOFError(CLOSED)
            self._received += part
        if discarded:
            del self._received[: size - discarded]
            raise _DiscardedError
        data, self._received = self._received, self._received[size:]
        del data[size:]
        return data

    def _send(self, frame: Frame) -> None:
        if sum(map(len, frame)) <= _CHUNK:
            return self._socket.sendall(b"".join(frame))
        for part in frame:  # The time limit is for each piece.
            for start in range(0, len(part), _CHUNK):
                self._socket.sendall(memoryview(part)[start : start + _CHUNK])
