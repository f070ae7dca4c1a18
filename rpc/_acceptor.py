"""How a supervisor or a tracker lets connections in, without trusting them to speak or to leave."""

from __future__ import annotations

import asyncio
import contextlib
import socket
from collections.abc import Coroutine
from typing import Any

from packcall.rpc import _adapters
from packcall.rpc._adapters import HandshakeHandler
from packcall.rpc._errors import RPCError
from packcall.rpc._log import log
from packcall.rpc._wire._channel import tune
from packcall.rpc._wire._codec import (
    HANDSHAKE_TIMEOUT,
    MAGIC,
    MAX_HANDSHAKES,
    Role,
)

_MAGIC_SIZE = 4  # This many bytes tell the protocols apart.


class Tasks:
    """Tasks that belong to one owner, and end with it."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[None]] = set()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.ensure_future(work)
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task

    async def cancel(self) -> None:
        while self._running:
            for task in self._running:
                task.cancel()
            await asyncio.wait(self._running)


class Acceptor:
    """Gives each new connection to a handler, which has HANDSHAKE_TIMEOUT to find out what it is.

    `role` is CONTROL for a server's port, or TRACKER.
    """

    def __init__(
        self, role: Role, handler: HandshakeHandler, tasks: Tasks, capacity: int = MAX_HANDSHAKES
    ) -> None:
        self._role = role
        self._handler = handler
        self._tasks = tasks
        self._capacity = capacity
        self._handshakes: dict[asyncio.Task[None], None] = {}  # The oldest is first.
        self._routes: dict[bytes, HandshakeHandler] = {}

    def route(self, magic: bytes, handler: HandshakeHandler) -> None:
        """Give connections that begin with `magic` to another handler, with it still unread."""
        self._routes[magic] = handler

    async def listen(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        while True:
            try:
                sock, address = await asyncio.get_running_loop().sock_accept(listener)
            except OSError as error:
                log.warning("cannot accept a connection: %s", error)
                await asyncio.sleep(0.1)
            else:
                self.admit(sock, address[0] if address else "a tunnel")
                await asyncio.sleep(0)  # A flood of connections must not starve the heartbeat.

    def admit(self, sock: socket.socket, origin: str) -> None:
        """Take over a new connection. Too many silent ones push out the oldest, not the newest."""
        sock.setblocking(False)
        if len(self._handshakes) >= self._capacity:
            oldest = next(iter(self._handshakes))
            del self._handshakes[oldest]
            oldest.cancel()
        task = self._tasks.spawn(self._run_handshake(sock, origin))
        task.add_done_callback(lambda _: sock.close())
        task.add_done_callback(lambda _: self._handshakes.pop(task, None))
        self._handshakes[task] = None

    def dial(self, loop: asyncio.AbstractEventLoop, origin: str) -> socket.socket:
        """Connect from another thread of this process. `loop` is the one that this runs on."""
        ours, theirs = socket.socketpair()
        try:
            loop.call_soon_threadsafe(self.admit, theirs, origin)
        except RuntimeError:  # The server has closed.
            theirs.close()
        return ours

    async def _run_handshake(self, sock: socket.socket, origin: str) -> None:
        try:
            tune(sock)
            await asyncio.wait_for(self._dispatch(sock, origin), HANDSHAKE_TIMEOUT)
        except asyncio.TimeoutError:
            log.info("dropped a connection from %s: it was silent", origin)
        except (EOFError, OSError, RPCError) as error:
            log.info("dropped a connection from %s: %s", origin, str(error) or "it hung up")

    async def _dispatch(self, sock: socket.socket, origin: str) -> None:
        while (start := await _peek(sock, _MAGIC_SIZE)) and not MAGIC.startswith(start):
            routes = {**_adapters.tvm().refusals[self._role], **self._routes}
            if start in routes:
                return await routes[start](sock, origin)
            if not any(magic.startswith(start) for magic in routes):
                break
            await asyncio.sleep(0.01)  # The socket is readable already, so it cannot be waited on.
        return await self._handler(sock, origin)


async def _peek(sock: socket.socket, size: int) -> bytes:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    while True:
        with contextlib.suppress(BlockingIOError):
            return sock.recv(size, socket.MSG_PEEK)
        readable.clear()
        loop.add_reader(descriptor := sock.fileno(), readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(descriptor)
