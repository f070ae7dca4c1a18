"""A board on a TVM tracker.

That tracker asks nobody: it hands out each offered match key once, and does not say when. So there
is one offer at a time, made only while the board is free, and the occupancy still decides who gets
in. A client that comes too late is refused, and asks its tracker again.
"""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import socket
from collections.abc import Awaitable, Callable
from typing import TypeVar

import msgspec

from packcall.rpc._errors import ConnectionLostError, ProtocolError
from packcall.rpc._server._occupancy import Occupancy
from packcall.rpc._server._registration import RegistrationConfig
from packcall.rpc._tvm import _codec
from packcall.rpc._tvm import _tracker_wire as wire
from packcall.rpc._wire._codec import TOKEN_SIZE
from packcall.rpc._wire._lab_messages import Reserve

_POLL = 1.0
_TIMEOUT = 10.0  # An answer may take as long as our own tracker's heartbeat.
_GRANT_TIMEOUT = 5.0  # This runs from when a poll shows that the offer was taken.

Dial = Callable[[], Awaitable[socket.socket]]
T = TypeVar("T")


class TvmRegistration:
    def __init__(self, dial: Dial, config: RegistrationConfig, occupancy: Occupancy) -> None:
        self._dial = dial
        self._config = config
        self._occupancy = occupancy
        self._changed = asyncio.Event()
        self._token: bytes | None = None  # This is the current offer's.
        self._writer: asyncio.StreamWriter | None = None

    async def connect(self) -> bool:
        """Return whether a TVM tracker answered."""
        self.close()
        self._reader, self._writer = await asyncio.open_connection(sock=await self._dial())
        self._writer.write(_codec.TRACKER_MAGIC)
        return await self._reader.readexactly(len(_codec.TRACKER_MAGIC)) == _codec.TRACKER_MAGIC

    def close(self) -> None:
        if self._writer:
            self._writer.transport.abort()

    async def serve(self, on_registered: Callable[[], None]) -> None:
        """Go on until the tracker is lost."""
        if wire.PROTOCOL not in self._config.protocols:
            raise ProtocolError(
                "it is an Apache TVM tracker. Start this server with --tvm-compat, or run "
                "`packcall tracker --tvm-compat` in its place"
            )
        self._occupancy.on_change = self._changed.set
        await self._introduce()
        await self._update()
        on_registered()
        while True:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _POLL)
            await self._update()

    async def _update(self) -> None:
        config = self._config
        if not self._token:
            self._changed.clear()
            if not self._occupancy.is_free:
                await self._send(wire.Ping())
                return
            self._token = secrets.token_bytes(TOKEN_SIZE)
            offer = config.port, wire.match_key(config.key, self._token)
            await self._send(wire.Put(config.key, offer, config.host))
            return
        standing = await self._ask(wire.ListOffers(), wire.MATCH_KEYS)
        if wire.match_key(config.key, self._token) not in standing:
            if not self._changed.is_set():  # Nobody has come since the offer.
                holder = "a client of TVM's tracker"
                self._occupancy.reserve(Reserve(self._token, holder, _GRANT_TIMEOUT))
            self._token = None
        elif self._occupancy.is_free:
            self._changed.clear()
        else:  # Someone came without the tracker. Only hanging up withdraws an offer.
            self._token = None
            if not await asyncio.wait_for(self.connect(), _TIMEOUT):
                raise ConnectionLostError("it is no longer a TVM tracker")
            await self._introduce()

    async def _introduce(self) -> None:
        config = self._config
        info = wire.Info(f"server:{config.key}", (config.host, config.port), packcall=True)
        await self._send(wire.Introduce(info))

    async def _send(self, message: wire.Message) -> None:
        if await self._ask(message, wire.CODE) != wire.SUCCESS:
            raise ConnectionLostError("it refused this server")

    async def _ask(self, message: wire.Message, answer: msgspec.json.Decoder[T]) -> T:
        assert self._writer
        self._writer.write(wire.encode(message))
        return await asyncio.wait_for(wire.receive(self._reader, answer), _TIMEOUT)
