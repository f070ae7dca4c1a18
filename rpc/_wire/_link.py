"""Connections for messages that have no payload: on an event loop, or blocking with a time-out."""

from __future__ import annotations

import asyncio
import contextlib
import io
import select
import socket
import ssl
import threading
from typing import Any, Generic, TypeVar

from packcall.rpc._wire._codec import HEADER, Codec
from packcall.rpc._wire._messages import ControlMessage
from packcall.rpc._wire._sockets import keep_from_children, wait_for, would_block

In = TypeVar("In")
Out = TypeVar("Out")

_LINGER = 1.0
_TICKS = 10


class Link(Generic[In, Out]):
    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        incoming: Codec[In],
        outgoing: Codec[Out],
    ) -> None:
        self._reader = reader
        self._writer = writer
        self._incoming = incoming
        self._outgoing = outgoing

    @classmethod
    async def accept(
        cls,
        sock: socket.socket,
        incoming: Codec[In],
        outgoing: Codec[Out],
        tls: ssl.SSLContext | None = None,
    ) -> Link[In, Out]:
        keep_from_children(sock)
        loop = asyncio.get_running_loop()
        reader = asyncio.StreamReader()
        protocol = asyncio.StreamReaderProtocol(reader)
        transport, _ = await loop.connect_accepted_socket(lambda: protocol, sock, ssl=tls)
        writer = asyncio.StreamWriter(transport, protocol, reader, loop)
        return cls(reader, writer, incoming, outgoing)

    @classmethod
    async def connect(
        cls,
        sock: socket.socket,
        incoming: Codec[In],
        outgoing: Codec[Out],
        tls: ssl.SSLContext | None = None,
    ) -> Link[In, Out]:
        reader, writer = await asyncio.open_connection(
            sock=keep_from_children(sock), ssl=tls, server_hostname="" if tls else None
        )
        return cls(reader, writer, incoming, outgoing)

    @property
    def unsent(self) -> int:
        """The bytes that wait because the peer is not reading."""
        return self._writer.transport.get_write_buffer_size()

    async def receive(self) -> In:
        size, _ = self._incoming.decode_header(await self._reader.readexactly(HEADER.size))
        return self._incoming.decode_envelope(await self._reader.readexactly(size))

    def send(self, message: Out) -> None:
        if not self._writer.is_closing():
            self._writer.write(self._outgoing.encode(message))

    async def finish(self, last_message: Out, timeout: float = _LINGER) -> None:
        """Let the peer hang up first: closing on unread data resets, and may lose, the message."""
        try:
            self.send(last_message)
            with contextlib.suppress(OSError, asyncio.TimeoutError):
                await asyncio.wait_for(self._drain(), timeout)
        finally:
            self.close()

    async def _drain(self) -> None:
        while await self._reader.read(1 << 16):
            pass

    def close(self) -> None:
        self._writer.transport.abort()


ControlLink = Link[ControlMessage, ControlMessage]


class TimedLink(io.RawIOBase):
    """A socket that one thread reads and any may write. TLS needs them to take turns.

    Reading gives up after `_TICKS` waits in a row, so a stall in this process costs only one.
    """

    def __init__(self, sock: socket.socket, sent: Codec[Any], timeout: float) -> None:
        sock.setblocking(False)
        self.stream = io.BufferedReader(self)
        self._socket = sock
        self.timeout = timeout
        self._sent = sent
        self._turn = threading.RLock()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        silent_ticks = 0
        while silent_ticks < _TICKS:
            try:
                with self._turn:
                    return self._socket.recv_into(buffer)
            except OSError as error:
                if not would_block(error):
                    raise
            silent_ticks += not wait_for(self._socket, select.POLLIN, self.timeout / _TICKS or None)
        raise EOFError(f"it was silent for {self.timeout:g} s (heartbeat_timeout)")

    def send(self, message: object) -> None:
        with self._turn, contextlib.suppress(OSError):  # The reader will notice, and say why.
            self._socket.settimeout(self.timeout or None)
            try:
                self._socket.sendall(self._sent.encode(message))
            finally:
                self._socket.setblocking(False)
