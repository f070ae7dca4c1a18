"""Where the adapter for Apache TVM's protocols plugs in.

The core knows only this interface. The adapter is loaded for `tvm_compat`, or to find out whether a
peer that does not speak packcall's protocol is TVM's.
"""

from __future__ import annotations

import importlib
import socket
from collections.abc import Awaitable, Callable, Mapping, Sized
from typing import NamedTuple, Protocol

# A handler takes a new socket and the host that it came from. The socket is closed afterwards, so
# a handler that needs it for longer keeps a `dup`.
HandshakeHandler = Callable[[socket.socket, str], Awaitable[None]]


class Closeable(Protocol):
    def close(self) -> None: ...


class ForeignRegistration(Closeable, Protocol):
    """A board's connection to a tracker of the other protocol."""

    async def connect(self) -> bool:
        """Return whether such a tracker answered."""

    async def serve(self, on_registered: Callable[[], None]) -> None:
        """Go on until the tracker is lost."""


class Adapter(NamedTuple):
    protocol: str  # This names it in a board's facts.
    worker_module: str  # Each worker imports this.
    #: This says what a listener is that hung up on packcall's preamble, if it knows.
    recognise: Callable[[Callable[[], socket.socket]], str | None]
    #: These refuse its peers, by the listener's role and then by a connection's first bytes.
    refusals: Mapping[int, Mapping[bytes, HandshakeHandler]]
    #: These refuse its peers for being another user's, by a connection's first bytes.
    user_refusals: Mapping[bytes, HandshakeHandler]
    #: These two take a server's or a tracker's acceptor, and route the protocol to themselves.
    gateway: Callable[..., Closeable]
    tracker_protocol: Callable[..., Sized]
    registration: Callable[..., ForeignRegistration]


def tvm() -> Adapter:
    adapter: Adapter = importlib.import_module("packcall.rpc._tvm._adapter").ADAPTER
    return adapter
