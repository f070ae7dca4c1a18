"""What sockets need: their options, ways to wait and send, and a safe end in a fork."""

from __future__ import annotations

import contextlib
import io
import os
import select
import socket
import ssl
import weakref
from typing import Any, TypeVar

from packcall.rpc._wire._codec import CLOSED

TLS_RECORD = 16 * 1024  # TLS sends at most this much as one record.
_CORK = getattr(socket, "TCP_CORK", 0)  # Only Linux has it.
# A router may forget a connection that is idle during a long call, while heartbeats use another.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 60}

Buffer = Any  # It is contiguous, and its `len` is its size in bytes.


def send_tls(sock: socket.socket, data: Buffer, more: Buffer) -> None:
    """Send both. Uncorked, each record would end in a short packet, and wake the peer."""
    cork = len(data) + len(more) > TLS_RECORD and sock.family != socket.AF_UNIX and _CORK
    if cork:
        sock.setsockopt(socket.IPPROTO_TCP, cork, 1)
    for part in filter(None, (data, more)):
        sock.sendall(part)  # If this fails, the channel is never used again.
    if cork:
        sock.setsockopt(socket.IPPROTO_TCP, cork, 0)


def wait_for(sock: socket.socket, events: int, seconds: float | None) -> int:
    """Return the events that happened, or 0 if none did in time."""
    poll = select.poll()
    poll.register(sock, events)
    return sum(happened for _, happened in poll.poll(None if seconds is None else seconds * 1e3))


def receive_exactly(sock: socket.socket, size: int) -> bytes:
    """Receive a few bytes, and none of what follows them."""
    data = b""
    while len(data) < size:
        if not (part := sock.recv(size - len(data))):
            raise EOFError(CLOSED)
        data += part
    return data


def would_block(error: OSError) -> bool:
    return isinstance(error, (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError))


def is_disconnection(error: BaseException) -> bool:
    """An OSError with no number comes from elsewhere, as a signal handler's TimeoutError does."""
    return isinstance(error, EOFError) or (isinstance(error, OSError) and error.errno is not None)


def tune(sock: socket.socket) -> None:
    if sock.family != socket.AF_UNIX:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            if hasattr(socket, name):  # macOS lacks the first.
                sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def shut_down(sock: socket.socket) -> None:
    """Wake every thread that waits on `sock`, here and at the other end."""
    with contextlib.suppress(OSError):
        socket.socket.shutdown(sock, socket.SHUT_RDWR)  # A TLS socket's own would also drop TLS.


_Kept = TypeVar("_Kept", bound="socket.socket | io.FileIO")
_kept: weakref.WeakSet[socket.socket | io.FileIO] = weakref.WeakSet()


def keep_from_children(resource: _Kept) -> _Kept:
    """Have a forked child let go of a socket or a locked file, which it would keep open."""
    _kept.add(resource)
    return resource


def _close_in_child() -> None:
    descriptors = []
    for resource in _kept:
        with contextlib.suppress(ValueError):  # A closed file raises, and a closed socket gives -1.
            descriptors.append(resource.fileno())
    if descriptors := [each for each in descriptors if each >= 0]:
        # Streams and OpenSSL remember each number, so it must not be freed for another file's use.
        with open(os.devnull, "r+b", buffering=0) as nothing:
            for descriptor in descriptors:
                os.dup2(nothing.fileno(), descriptor, inheritable=False)


os.register_at_fork(after_in_child=_close_in_child)
