"""What a server and a tracker share: a port, its acceptor, and an event loop on a thread."""

from __future__ import annotations

import asyncio
import contextlib
import enum
import errno
import ipaddress
import os
import socket
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar

from packcall.rpc import _adapters, _credentials
from packcall.rpc._adapters import HandshakeHandler
from packcall.rpc._arguments import StrPath, check_host, check_port
from packcall.rpc._errors import RPCError
from packcall.rpc._log import log
from packcall.rpc._text import join_address
from packcall.rpc._wire._codec import (
    HANDSHAKE_TIMEOUT,
    MAGIC,
    MAX_HANDSHAKES,
    Role,
)
from packcall.rpc._wire._handshake import refuse_user
from packcall.rpc._wire._peer_user import can_tell_users, peer_user
from packcall.rpc._wire._sockets import keep_from_children, tune

_MAGIC_SIZE = 4  # This many bytes tell the protocols apart.
_Self = TypeVar("_Self", bound="Listening")


class Admission(enum.Enum):
    """Whom a server or a tracker admits. The value says so in its log."""

    OWNER = "for its own user and root"
    CREDENTIALS = "with mutual TLS"
    ANYONE = "for anyone, with no authentication"

    @classmethod
    def of(cls, credentials: str | None, insecure: bool) -> Admission:
        if credentials:
            return cls.CREDENTIALS
        return cls.ANYONE if insecure else cls.OWNER


class Listening:
    """A service on its port: the part of `Server` and of `Tracker` that is the same."""

    def __init__(
        self, name: str, service: Service, listener: socket.socket, admission: Admission
    ) -> None:
        self.host: str = listener.getsockname()[0]
        self.port: int = listener.getsockname()[1]
        self._address = join_address(self.host, self.port)
        self._thread = LoopThread(service, listener)
        log.info("%s is listening on %s, %s", name, self._address, admission.value)

    def wait(self) -> None:
        """Block until this is closed."""
        self._thread.wait()

    def close(self) -> None:
        """Stop listening. A server ends its session, while a tracker's sessions go on."""
        self._thread.close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        name = f" {self.name}" if hasattr(self, "name") else ""
        return f"<packcall.rpc.{type(self).__name__}{name} ({self._address})>"


def find_credentials(credentials: StrPath | None, tvm_compat: bool) -> str | None:
    path = _credentials.find(credentials)
    if path and tvm_compat:
        raise ValueError(
            "TVM's protocol has no authentication, so tvm_compat (--tvm-compat) would be a way "
            "round the credentials. Drop one of them (PACKCALL_CREDENTIALS counts)."
        )
    return path


def listen(
    host: str, port: int, port_end: int | None, admission: Admission, risk: str
) -> socket.socket:
    """Listen on the first free port from `port` up to, as in TVM, but not including `port_end`.

    To admit only its owner, a listener must learn each caller's user, which takes loopback and
    Linux. Otherwise the error gives the `risk`, which is what strangers could do.
    """
    where = join_address(check_host(host), check_port(port))
    ports = range(port, port + 1 if port_end is None else check_port(port_end))
    if not ports:
        raise ValueError(f"port_end (--port-end) must be above the port, {port}, not {port_end}")
    try:
        found = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    except (socket.gaierror, UnicodeError) as error:
        raise RPCError(f"cannot listen on {where}: the host name is unknown ({error})") from None
    remedy = (
        "Make credentials with `packcall keygen` and pass them (--credentials), or if you trust "
        "them all pass insecure=True (--insecure)."
    )
    if admission is Admission.OWNER and not is_loopback(str(address[0])):
        raise ValueError(f"anyone who can reach {where} could {risk}. {remedy}")
    for each in ports:
        try:
            if admission is Admission.OWNER and not can_tell_users(family, str(address[0])):
                raise ValueError(
                    "this system does not say which user makes a connection, so any of its users "
                    f"could {risk}. {remedy}"
                )
            candidate = (address[0], each, *address[2:])
            return socket.create_server(candidate, family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            failure = error
            if error.errno != errno.EADDRINUSE:
                break
    if len(ports) > 1:
        where += f" to {ports[-1]}"
    reason = os.strerror(failure.errno) if failure.errno else failure
    advice = "address" if failure.errno == errno.EADDRNOTAVAIL else "port"
    raise RPCError(f"cannot listen on {where}: {reason}. Choose another {advice}.")


def is_loopback(address: str) -> bool:
    """Whether a numeric address reaches only this machine."""
    return ipaddress.ip_address(address).is_loopback


class Service(Protocol):
    """What runs on the event loop."""

    async def start(self, listener: socket.socket | None) -> None:
        """Return once it is ready to serve."""

    async def stop(self) -> None:
        """This is called even if `start` failed."""


class LoopThread:
    def __init__(self, service: Service, listener: socket.socket | None) -> None:
        """Return once the service is ready. This owns `listener`."""
        self._service = service
        self._listener = listener and keep_from_children(listener)
        self._pid = os.getpid()
        self.loop = asyncio.new_event_loop()
        self._ready: Future[None] = Future()
        self._finished = threading.Event()
        self._main = self.loop.create_task(self._serve())
        name = f"packcall-{type(service).__name__.lower()}"
        threading.Thread(target=self._run, name=name, daemon=True).start()
        try:
            self._ready.result()
        except BaseException:
            self.close()
            raise

    def wait(self) -> None:
        if os.getpid() == self._pid:  # A forked child has no thread to wait for.
            # A signal that another thread receives is handled only when this one next runs.
            while not self._finished.wait(0.25):
                pass

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):  # The loop is closed already.
            self.loop.call_soon_threadsafe(self._main.cancel)
        self.wait()

    async def _serve(self) -> None:
        try:
            await self._service.start(self._listener)
        except Exception as error:
            self._ready.set_exception(error)
        else:
            self._ready.set_result(None)
            await self.loop.create_future()

    def _run(self) -> None:
        try:
            with contextlib.suppress(asyncio.CancelledError):
                self.loop.run_until_complete(self._main)
            self.loop.run_until_complete(self._service.stop())
        finally:
            self.loop.close()
            if self._listener:
                self._listener.close()
            self._finished.set()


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

    `role` is CONTROL for a server's port, or TRACKER. Every connection to the port passes here,
    whatever its protocol, so this is the one place where its user is checked.
    """

    def __init__(
        self,
        role: Role,
        admission: Admission,
        handler: HandshakeHandler,
        tasks: Tasks,
        capacity: int = MAX_HANDSHAKES,
    ) -> None:
        self._role = role
        self._admission = admission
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
        if not await _peek(sock, 1):
            raise EOFError("it hung up")
        handler, served = self._handler, self._routes
        if not self._admits_user(sock, origin):
            handler = refuse_user
            served = {magic: _adapters.tvm().user_refusals[magic] for magic in served}
        while (start := await _peek(sock, _MAGIC_SIZE)) and not MAGIC.startswith(start):
            routes = {**_adapters.tvm().refusals[self._role], **served}
            if start in routes:
                return await routes[start](sock, origin)
            if not any(magic.startswith(start) for magic in routes):
                break
            await asyncio.sleep(0.01)  # The socket is readable already, so it cannot be waited on.
        return await handler(sock, origin)

    def _admits_user(self, sock: socket.socket, origin: str) -> bool:
        # A Unix socket is one of a pair that this process made, or lies in a private folder.
        if self._admission is not Admission.OWNER or sock.family == socket.AF_UNIX:
            return True
        if (user := peer_user(sock)) in (0, os.geteuid()):
            return True
        if user is None:
            log.info("refused a connection from %s: no process here holds its other end", origin)
        else:
            log.warning("refused a connection from %s: it is from another user, %d", origin, user)
        return False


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
