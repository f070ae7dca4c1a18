"""Blocking connections, and what every socket needs: its options, and a safe end in a fork."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import select
import socket
import ssl
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from packcall.rpc._wire._codec import CLOSED

# Below this size, copying the parts of a frame together is cheaper than another system call. Above
# it, the peer also gains by reading the envelope while the payload is being sent.
_JOIN_BELOW = 64 * 1024
_RECORD = 16 * 1024  # TLS sends at most this much as one record.
# A router may forget a connection that is idle during a long call, while heartbeats use another.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 60}

Buffer = Any  # It is contiguous, and its `len` is its size in bytes.


class Channel:
    """One thread uses it at a time. Any thread may shut it down, or look at `waits`."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        sock.setblocking(True)
        #: This goes up as each read or write begins and ends, so it is odd during one.
        self.waits = 0
        self._write_all: Callable[[Buffer], None] = sock.sendall
        if isinstance(sock, ssl.SSLSocket):
            self._stream: io.BufferedIOBase = io.BufferedReader(_Records(sock))
            if hasattr(socket, "TCP_CORK") and sock.family != socket.AF_UNIX:
                self._write_all = functools.partial(_write_corked, sock)
        else:  # Unlike `makefile`'s, this reader is all C.
            self._stream = io.BufferedReader(io.FileIO(sock.fileno(), closefd=False))

    def read(self, size: int) -> bytes:
        if size > _RECORD:
            data = io.BytesIO(bytes(size))  # Unlike a bytearray, it gives bytes with no copy.
            with data.getbuffer() as view:
                filled = self.readinto(view)
            return data.getvalue()[:filled]
        self.waits += 1
        small = self._stream.read(size)
        self.waits += 1
        return small

    def readinto(self, buffer: Buffer) -> int:
        """Each arrival ends a wait, so a slow link does not look like a stalled one."""
        filled, size = 0, len(buffer)
        while filled < size:
            self.waits += 1
            count = self._stream.readinto1(buffer[filled:] if filled else buffer)
            self.waits += 1
            if not count:
                break
            filled += count
        return filled

    def write(self, data: Buffer) -> None:
        self.waits += 1
        self._write_all(data)
        self.waits += 1

    def send(
        self, head: bytes, payload: Iterable[Buffer], write: Callable[[Buffer], None] | None = None
    ) -> None:
        write = write or self.write
        gathered, size = [head], len(head)
        for part in payload:
            if gathered and size + len(part) >= _JOIN_BELOW:
                write(b"".join(gathered))
                gathered, size = [], 0
            if len(part) >= _JOIN_BELOW:
                write(part)
            else:
                gathered.append(part)
                size += len(part)
        if gathered:
            write(b"".join(gathered))

    def write_listening(self, data: Buffer, listen: Callable[[], None]) -> None:
        """Write, calling `listen` whenever the peer is trying to write too, so neither is stuck."""
        rest = memoryview(data)
        while rest:
            self.socket.setblocking(False)
            try:
                rest = rest[self.socket.send(rest) :]
                continue
            except OSError as error:
                if not would_block(error):
                    raise
            finally:
                self.socket.setblocking(True)
            self.waits += 1
            events = wait_for(self.socket, select.POLLIN | select.POLLOUT, None)
            self.waits += 1
            if events != select.POLLOUT:
                listen()

    def has_input(self) -> bool:
        """Whether something has reached the socket. It does not see what has been buffered.

        A closed channel has, so that the caller goes on to read, and learns why it was closed.
        """
        return self.closed or bool(wait_for(self.socket, select.POLLIN, 0))

    @property
    def closed(self) -> bool:
        return self._stream.closed

    def close(self) -> None:
        self._stream.close()
        self.socket.close()

    def __del__(self) -> None:
        self.socket.close()  # A thread's channel thus closes when the thread ends.


class _Records(io.RawIOBase):
    """TLS gives one record for each read, so the layers that `makefile` adds are costly."""

    def __init__(self, sock: ssl.SSLSocket) -> None:
        self._read: Callable[[int, Buffer], Any] = sock.read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer) -> Any:
        return self._read(0, buffer)  # 0 is the whole buffer.


def _write_corked(sock: socket.socket, data: Buffer) -> None:
    """Otherwise each TLS record leaves on its own, ends in a short packet, and wakes the peer."""
    if len(data) <= _RECORD:
        return sock.sendall(data)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 1)
    sock.sendall(data)  # If this fails, the channel is never used again.
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 0)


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
