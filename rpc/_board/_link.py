"""Control messages over an asyncio stream: the supervisor's line to a client or to a worker."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import ssl

from packcall.rpc._forks import keep_from_children
from packcall.rpc._wire._codec import CONTROL, HEADER
from packcall.rpc._wire._messages import ControlMessage

_LINGER = 1.0


class Link:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def accept(cls, sock: socket.socket, tls: ssl.SSLContext | None = None) -> Link:
        keep_from_children(sock)
        loop = asyncio.get_running_loop()
        reader = asyncio.StreamReader()
        protocol = asyncio.StreamReaderProtocol(reader)
        transport, _ = await loop.connect_accepted_socket(lambda: protocol, sock, ssl=tls)
        return cls(reader, asyncio.StreamWriter(transport, protocol, reader, loop))

    async def receive(self) -> ControlMessage:
        size, _ = CONTROL.decode_header(await self._reader.readexactly(HEADER.size))
        return CONTROL.decode_envelope(await self._reader.readexactly(size))

    def send(self, message: ControlMessage) -> None:
        if not self._writer.is_closing():
            self._writer.write(CONTROL.encode(message))

    async def finish(self, last_word: ControlMessage) -> None:
        """Let the peer hang up first: closing on unread data resets, and may lose, the message."""
        try:
            self.send(last_word)
            with contextlib.suppress(OSError, asyncio.TimeoutError):
                await asyncio.wait_for(self._drain(), _LINGER)
        finally:
            self.close()

    async def _drain(self) -> None:
        while await self._reader.read(1 << 16):
            pass

    def close(self) -> None:
        self._writer.transport.abort()
