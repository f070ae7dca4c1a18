"""Sessions: what a user holds while a board is theirs."""

from __future__ import annotations

import contextlib
import functools
import getpass
import hashlib
import io
import os
import socket
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from packcall.ffi import Device, Function, Module
from packcall.rpc import _credentials
from packcall.rpc._arguments import StrPath, check_file_name, check_host, check_port, check_seconds
from packcall.rpc._calls._exceptions import located
from packcall.rpc._client._board_peer import BoardPeer
from packcall.rpc._client._control import Control
from packcall.rpc._client._dialer import Dialer, over_tcp
from packcall.rpc._errors import ConnectionLostError, RPCError
from packcall.rpc._text import printable
from packcall.rpc._wire._messages import Hello
from packcall.rpc._wire._payload import PIECE, Outflow, Progress


class Session:
    """One client's sole use of a board. `connect`, `local_session` and `request` each make one.

    It ends at `close()`, or once nothing refers to it or to anything that came from it. Any number
    of threads may use it at once.
    """

    __module__ = "packcall.rpc"

    def __init__(self, peer: BoardPeer) -> None:
        self._peer = peer
        self._board_name = peer.control.welcome.board
        self._private_server: PrivateServer | None = None

    @property
    def name(self) -> str:
        """The board's name and address."""
        return self._peer.name

    @property
    def board_name(self) -> str:
        """The board's name alone, as a request's `board` and `avoid` take it.

        If a tracker granted it from among several of that name, this is NAME@HOST:PORT.
        """
        return self._board_name

    @property
    def progress(self) -> Progress | None:
        """If set, a transfer of over 4 MiB calls this with the bytes done and the total."""
        return self._peer.progress

    @progress.setter
    def progress(self, report: Progress | None) -> None:
        if not (report is None or callable(report)):
            raise TypeError(f"progress is a function or None, not {type(report).__name__}")
        self._peer.progress = report

    def device(self, kind: str, index: int = 0) -> Device:
        """Return a device of the board. Its `exist` says whether the board has it."""
        return Device(kind, index, _host=self._peer)

    def cpu(self, index: int = 0) -> Device:
        return self.device("cpu", index)

    def cl(self, index: int = 0) -> Device:
        return self.device("opencl", index)

    def get_function(self, name: str) -> Function:
        """Return a global function of the board. A missing one is a ValueError."""
        return self._peer.get_function(name)

    def upload(
        self, source: StrPath | bytes | bytearray | memoryview, target: str | None = None
    ) -> None:
        """Put a file, or bytes, in the session's folder as `target`, or under its own name."""
        if isinstance(source, (bytes, bytearray, memoryview)):
            if target is None:
                raise TypeError("uploading bytes needs a target, the name to give the file")
            _upload_bytes(self._peer, check_file_name(target), bytes(source))
        else:
            name = Path(source).name if target is None else target
            with open(os.fspath(source), "rb") as file:  # `open` takes an int for a descriptor.
                _upload_file(self._peer, check_file_name(name), file)

    def download(self, name: str) -> bytes:
        """Return the contents of a file in the session's folder."""
        return _download(self._peer, check_file_name(name))

    def load_module(self, name: str) -> Module:
        """Load a library or a model from the session's folder."""
        module: Module = _ask(self._peer, "load_module", check_file_name(name))
        return module

    def listdir(self) -> list[str]:
        """Return the names in the session's folder, sorted."""
        names: list[str] = self._peer.ask("listdir")
        return names

    def remove(self, name: str) -> None:
        """Delete a file from the session's folder.

        If the session has ended, so has its folder. This then does nothing, so that clean-up code
        cannot hide the error that ended it.
        """
        if not self._peer.control.causes:
            self._peer.ask("remove", check_file_name(name))

    def close(self) -> None:
        """End the session, and wait until the board is free. This never raises."""
        self._peer.control.close()

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = ", ended" if self._peer.control.causes else ""
        return f"<packcall.rpc.Session with {self.name}{state}>"


def connect(
    host: str,
    port: int,
    session_timeout: float = 0,
    *,
    heartbeat_timeout: float = 10,
    credentials: StrPath | None = None,
) -> Session:
    """Open a session with the server at `host` and `port`.

    The session may last `session_timeout` seconds. The board counts as lost once it has been silent
    for `heartbeat_timeout` seconds. For either, 0 is no limit. A board is not silent during a long
    call, since it keeps sending heartbeats. `credentials` is a file from `packcall keygen`, which
    is $PACKCALL_CREDENTIALS by default.
    """
    check_host(host)
    heartbeat_timeout = check_seconds("heartbeat_timeout", heartbeat_timeout)
    dialer = over_tcp(host, check_port(port), heartbeat_timeout, _credentials.find(credentials))
    return open_session(
        dialer, check_seconds("session_timeout", session_timeout), heartbeat_timeout
    )


def open_session(
    dialer: Dialer,
    session_timeout: float,
    heartbeat_timeout: float,
    on_end: Callable[[], None] = lambda: None,
    grant: bytes = b"",
) -> Session:
    control = Control(dialer, Hello(whoami(), session_timeout, heartbeat_timeout, grant))
    return Session(BoardPeer(control, on_end))


class PrivateServer:
    """A server that was started for this client, here or through ssh.

    It stops once it has no session and nobody keeps it. `stop` may be called more than once.
    """

    def __init__(self, dialer: Dialer, heartbeat_timeout: float, stop: Callable[[], None]) -> None:
        self._dialer = dialer
        self._heartbeat_timeout = heartbeat_timeout
        self._stop = stop
        self._users: set[object] = set()
        self._has_stopped = False

    def open(self, session_timeout: float) -> Session:
        if self._has_stopped:
            raise ConnectionLostError(f"the server on {self._dialer.address} has stopped")
        let_go = self.keep()
        try:
            session = open_session(self._dialer, session_timeout, self._heartbeat_timeout, let_go)
        except BaseException:
            let_go()
            raise
        session._private_server = self
        return session

    def keep(self) -> Callable[[], None]:
        """Keep the server for further sessions, until the function that this returns is called."""
        self._users.add(user := object())
        return functools.partial(self._let_go, user)

    def _let_go(self, user: object) -> None:
        self._users.discard(user)
        if not self._users:
            self._has_stopped = True
            self._stop()


def whoami() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = f"uid {os.getuid()}"
    return printable(f"{user}@{socket.gethostname()} (pid {os.getpid()})")[:256]


def _upload_file(peer: BoardPeer, name: str, file: BinaryIO) -> None:
    status = os.fstat(file.fileno())
    if stat.S_ISREG(status.st_mode) and status.st_size > PIECE:
        _upload(peer, name, file, status.st_size)
    else:  # Pipes, and the kernel's files, do not know their size.
        with _locally(f"reading {name!r} for {peer.name}"):
            data = file.read()
        _upload_bytes(peer, name, data)


def _upload_bytes(peer: BoardPeer, name: str, data: bytes) -> None:
    _upload(peer, name, io.BytesIO(data), len(data))


def upload_uncached(peer: BoardPeer, name: str, contents: Outflow) -> None:
    """Send a file that no later session will want, so that it takes no room in the cache."""
    _ask(peer, "upload", check_file_name(name), None, contents)


def _download(peer: BoardPeer, name: str) -> bytes:
    received = io.BytesIO()
    while True:
        piece, size = _ask(peer, "download", name, received.tell())
        with _locally(f"downloading {name!r} ({size:,} bytes) from {peer.name}"):
            received.write(piece)
        if peer.progress and size > PIECE:
            peer.progress(received.tell(), size)
        if len(piece) < PIECE or received.tell() >= size:
            return received.getvalue()


def _upload(peer: BoardPeer, name: str, file: BinaryIO, size: int) -> None:
    digest = None
    if 0 < size <= peer.cache_size:
        hasher = hashlib.sha256()
        for piece in _pieces(file, size, name):
            hasher.update(piece)
        digest = hasher.hexdigest()
        if _ask(peer, "restore", name, digest):
            return
    _ask(peer, "upload", name, digest, Outflow(size, _pieces(file, size, name)))


def _ask(peer: BoardPeer, service: str, name: str, *args: object) -> Any:
    """Call a service on a file, under a label that makes any failure name the file."""
    return peer.call(service, f"{service} {printable(name)}", (name, *args))


@contextlib.contextmanager
def _locally(doing: str) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise located(error, "this machine", doing) from None


def _pieces(file: BinaryIO, size: int, name: str) -> Iterator[bytes]:
    file.seek(0)
    while size:
        try:
            piece = file.read(min(size, PIECE))
        except OSError as error:  # It must not be taken for the connection's.
            raise RPCError(f"cannot read the file to upload as {name!r}: {error}") from None
        if not piece:
            raise RPCError(f"the file to upload as {name!r} shrank while it was being read")
        size -= len(piece)
        yield piece
