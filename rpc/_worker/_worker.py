"""The process that serves one session, with a thread for each of the client's.

It never exits by choice: the fork server kills it when the session ends, whatever it is doing.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import queue
import secrets
import socket
import ssl
import sys
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, NoReturn

from packcall.ffi import Error, load_module
from packcall.ffi._host import Host
from packcall.ffi._local import LOCAL
from packcall.rpc._calls._channel import Channel
from packcall.rpc._calls._handles import drain
from packcall.rpc._calls._peer import Peer
from packcall.rpc._credentials import tls_context
from packcall.rpc._errors import ConnectionLostError, ProtocolError
from packcall.rpc._wire._codec import (
    CALLS,
    CONNECTION_NUMBER,
    CONTROL,
    HANDSHAKE_TIMEOUT,
    MAX_HANDSHAKES,
    MAX_RELEASED_IN_BEAT,
    TOKEN_SIZE,
    Role,
)
from packcall.rpc._wire._messages import (
    Beat,
    Capabilities,
    ControlMessage,
    Ended,
    Raise,
    WantCallbackConnection,
)
from packcall.rpc._wire._sockets import is_disconnection, receive_exactly
from packcall.rpc._worker._services import Cache, services
from packcall.runtime import _machine, _system

_RESERVE = 4  # So many descriptors are kept back from connections and from the session's code.
_LINGER = 2.0


class Setup(NamedTuple):
    """What a worker is told, as JSON. The last three differ from one worker to the next."""

    libraries: list[str]
    imports: list[str]
    credentials: str | None
    cache_dir: str
    cache_size: int
    lists_engines: bool = False
    tpu_path: str | None = None
    folder: str = ""
    ticket: str = ""
    probe: bool = False
    """Make the cache private, report what a worker can do, and exit."""


@functools.cache
def server_context(credentials: str | None) -> ssl.SSLContext | None:
    """Workers inherit the fork server's, so a change to the file does not affect them."""
    return tls_context(credentials, server=True) if credentials else None


def work(setup: Setup, link: socket.socket, handoff: socket.socket) -> None:
    """`link` carries control messages, and `handoff` the descriptors of new connections."""
    _machine.prepare_worker(setup.tpu_path)
    # A library's global functions keep it loaded, but it may have been wanted for its symbols.
    libraries = _extend(setup)
    if setup.probe:
        if setup.cache_dir:
            Cache(Path(setup.cache_dir), setup.cache_size).make_private()
        link.sendall(CONTROL.encode(_capabilities(setup)))
    else:
        _Worker(setup, link).run(handoff)
    del libraries


def _capabilities(setup: Setup) -> Capabilities:
    version, backend, devices, cores, engines = _machine.describe(setup.lists_engines)
    return Capabilities(version, backend, [*devices], cores, engines, _system.versions())


def _extend(setup: Setup) -> list[object]:
    try:
        libraries: list[object] = [*map(load_module, setup.libraries)]
        return [*libraries, *map(importlib.import_module, setup.imports)]
    except (Error, ModuleNotFoundError, OSError) as error:
        print(error, file=sys.stderr)
        os._exit(1)


class _Worker:
    def __init__(self, setup: Setup, link: socket.socket) -> None:
        self._folder = Path(setup.folder)
        self._ticket = bytes.fromhex(setup.ticket)
        self._tls = server_context(setup.credentials)
        self._link = link
        self._sending = threading.Lock()
        self._channels: weakref.WeakValueDictionary[int, Channel] = weakref.WeakValueDictionary()
        self._reserve: list[int] = []
        self._handshakes = threading.Semaphore(MAX_HANDSHAKES)
        cache = Cache(Path(setup.cache_dir), setup.cache_size)
        self._client = ClientPeer(self._folder / "files", cache, self._send)

    def run(self, handoff: socket.socket) -> None:
        threading.Thread(target=self._answer_beats, daemon=True).start()
        handoff.recv(1, socket.MSG_PEEK)  # A spare worker has no folder.
        self._enter_folder()
        self._fill_reserve()
        while self._handshakes.acquire() and handoff.recv(1, socket.MSG_PEEK):
            while self._reserve:
                os.close(self._reserve.pop())
            role, descriptors, _, _ = socket.recv_fds(handoff, 1, 1)
            if descriptors:
                self._accept(socket.socket(fileno=descriptors[0]), role[0])
            else:  # Other threads took the whole reserve just now, so the kernel closed it.
                self._handshakes.release()
            with contextlib.suppress(OSError):
                self._fill_reserve()

    def _fill_reserve(self) -> None:
        """A connection can be refused with a reason only if there is a descriptor for it."""
        while len(self._reserve) < _RESERVE:
            self._reserve.append(os.dup(self._link.fileno()))

    def _accept(self, sock: socket.socket, role: int) -> None:
        sock.set_inheritable(False)
        try:
            self._fill_reserve()
            threading.Thread(target=self._serve, args=(sock, role), daemon=True).start()
        except OSError as error:
            self._refuse(sock, role, error)
        except RuntimeError:
            self._refuse(sock, role, MemoryError("it cannot start another thread (ulimit -u, -v)"))

    def _refuse(self, sock: socket.socket, role: int, error: Exception) -> None:
        """Fail the calls of one connection, and leave the rest of the session as it is."""
        if not (channel := self._authenticate(sock, role)):
            return
        if role == Role.CALLBACK:
            self._client.arrivals.put(error)
        refusal = Raise([], [], [None, *error.args], type(error).__name__, str(error), "", True)
        with contextlib.closing(channel), contextlib.suppress(OSError):
            channel.write(CALLS.encode(refusal))
            channel.socket.settimeout(_LINGER)
            while channel.socket.recv(1 << 16):  # Closing on unread data would lose the answer.
                pass

    def _enter_folder(self) -> None:
        for folder in self._folder, self._folder / "tmp", self._folder / "files":
            folder.mkdir(mode=0o700)
        os.environ["TMPDIR"] = tempfile.tempdir = str(self._folder / "tmp")
        os.chdir(self._folder / "files")

    def _serve(self, sock: socket.socket, role: int) -> None:
        channel = self._authenticate(sock, role)
        if channel and role == Role.CALLBACK:
            self._client.arrivals.put(channel)
        elif channel:
            self._client.thread.channel = channel
            try:
                channel.serve(self._client)
            except Exception as error:
                self._client.give_up(channel, error)

    def _authenticate(self, sock: socket.socket, role: int) -> Channel | None:
        try:
            sock.settimeout(HANDSHAKE_TIMEOUT)
            if self._tls:
                sock = self._tls.wrap_socket(sock, server_side=True)
            if secrets.compare_digest(receive_exactly(sock, TOKEN_SIZE), self._ticket):
                (number,) = CONNECTION_NUMBER.unpack(receive_exactly(sock, CONNECTION_NUMBER.size))
                channel = self._channels[number] = Channel(sock)
                return channel
        except (EOFError, OSError):
            pass
        finally:
            self._handshakes.release()
        sock.close()
        return None

    def _answer_beats(self) -> None:
        stream = self._link.makefile("rb")
        with contextlib.suppress(EOFError, OSError):
            while isinstance(beat := CONTROL.read(stream), Beat):
                try:
                    self._client.exports.release(beat.released)
                except ProtocolError as error:
                    self._send(Ended("garbled", str(error)))
                if self._client.released:
                    self._send(Beat(drain(self._client.released, MAX_RELEASED_IN_BEAT)))
                if beat.probes:
                    self._send(Beat(waits=[(each, self._waits(each)) for each in beat.probes]))

    def _waits(self, number: int) -> int:
        """A connection that has not arrived, or has gone, counts as one that is waited on."""
        channel = self._channels.get(number)
        return channel.waits if channel and not channel.closed else -1

    def _send(self, message: ControlMessage) -> None:
        with self._sending:
            self._link.sendall(CONTROL.encode(message))


class ClientPeer(Peer):
    talks_to_board = False

    def __init__(self, folder: Path, cache: Cache, send: Callable[[ControlMessage], None]) -> None:
        super().__init__("the client", deque())
        self.services = services(folder, cache, self)
        #: The client has opened these channels for callbacks from threads that serve none.
        self.arrivals: queue.SimpleQueue[Channel | Exception] = queue.SimpleQueue()
        self._idle: list[Channel] = []
        self._send = send

    @property
    def board(self) -> Host:
        return LOCAL

    @contextlib.contextmanager
    def channel(self) -> Iterator[Channel]:
        try:
            channel = self._idle.pop()
        except IndexError:
            self._send(WantCallbackConnection())
            if isinstance(arrival := self.arrivals.get(), Exception):
                raise arrival from None
            channel = arrival
        own, self.thread.channel = self.thread.channel, channel
        try:
            yield channel
        finally:
            self.thread.channel = own
            if not channel.busy:
                self._idle.append(channel)

    def fail(self, channel: Channel, error: BaseException) -> NoReturn:
        self.give_up(channel, error)
        raise ConnectionLostError(
            f"a callback lost its connection to the client: {error}"
        ) from None

    def give_up(self, channel: Channel, error: BaseException) -> None:
        """A channel closes when its client thread ends. Any other fault ends the session."""
        if not (channel.closed or is_disconnection(error)):
            self._send(Ended("garbled", f"{type(error).__name__}: {error}"[:1024]))
        channel.close()
