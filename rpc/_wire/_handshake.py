"""The exchange of preambles that opens a connection, and what each end requires of the other."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
import socket
import ssl
from collections.abc import Iterator
from typing import NamedTuple

from packcall.rpc._credentials import tls_context
from packcall.rpc._errors import AuthenticationError, ProtocolError
from packcall.rpc._wire._codec import PREAMBLE, VERSION, Preamble, Role


class ListenerKind(NamedTuple):
    noun: str
    if_absent: str
    if_unexpected: str


_LISTENERS: dict[int, ListenerKind] = {
    Role.CONTROL: ListenerKind(
        "server",
        "Check the address, and that the board is running `packcall server`.",
        "Use it with rpc.connect (--on HOST:PORT), or give the address of `packcall tracker`.",
    ),
    Role.TRACKER: ListenerKind(
        "tracker",
        "Check the address, and that `packcall tracker` is running there.",
        "Ask it for a board with rpc.connect_tracker (--on KEY --tracker HOST:PORT).",
    ),
}


class ClientHandshake:
    """The connecting end's part, for a client and for a board that registers. It does no I/O.

    The caller sends `preamble`, gives the answer to `check`, and starts `tls` if there is any.
    Errors call the other end `listener`, and this one `caller`.
    """

    def __init__(self, role: Role, credentials: str | None, listener: str, caller: str) -> None:
        self.wanted = _LISTENERS[role]
        self.tls = tls_context(credentials, server=False) if credentials else None
        self.preamble = Preamble(role, self.tls is not None).pack()
        self._role = role
        self._credentials = credentials
        self._listener = listener
        self._caller = caller

    def check(self, theirs: Preamble) -> None:
        listener, noun = self._listener, self.wanted.noun
        if theirs.version != VERSION:
            raise ProtocolError(
                f"{listener} speaks protocol {theirs.version} and {self._caller} speaks protocol "
                f"{VERSION}. Install the same version of packcall on both."
            )
        if theirs.role != self._role and (found := _LISTENERS.get(theirs.role)):
            raise ProtocolError(
                f"{listener} is a {found.noun}, not a {noun}. {found.if_unexpected}"
            )
        if theirs.secure and not self.tls:
            raise AuthenticationError(
                f"{listener} needs credentials. Name a copy of the {noun}'s file in "
                "PACKCALL_CREDENTIALS, or pass it as credentials (--credentials)."
            )
        if self.tls and not theirs.secure:
            raise AuthenticationError(
                f"{listener} has no credentials, so it cannot prove who it is. Start it with "
                f"a copy of {self._credentials}, or connect without credentials (unset "
                "PACKCALL_CREDENTIALS too)."
            )

    @contextlib.contextmanager
    def starting_tls(self) -> Iterator[None]:
        try:
            yield
        except ssl.SSLCertVerificationError:
            raise AuthenticationError(
                f"{self._listener} has other credentials than {self._credentials}. "
                f"Use a copy of the file that the {self.wanted.noun} was started with."
            ) from None


def refuse_self_connection(sock: socket.socket) -> None:
    """TCP may connect a socket to itself, if it keeps trying a closed port of this machine."""
    try:
        if sock.getpeername() != sock.getsockname():
            return
    except OSError:  # It is already reset, and its first use will say so.
        return
    sock.close()
    raise OSError(errno.ECONNREFUSED, os.strerror(errno.ECONNREFUSED))


async def exchange_preambles(sock: socket.socket, ours: Preamble) -> Preamble:
    """Return the caller's preamble, if it agrees with `ours`. The caller learns ours either way."""
    theirs = await read_preamble(sock)
    expects_answer = theirs.role in (Role.CONTROL, Role.TRACKER)
    if expects_answer or theirs.version != VERSION:
        await asyncio.get_running_loop().sock_sendall(sock, ours.pack())
    if theirs.version != VERSION:
        raise ProtocolError(f"it speaks protocol {theirs.version}, not {VERSION}")
    if expects_answer and theirs.role != ours.role:
        raise ProtocolError(f"it wanted a {_LISTENERS[theirs.role].noun}")
    if theirs.secure != ours.secure:
        raise AuthenticationError(f"{'it' if ours.secure else 'this end'} has no credentials")
    return theirs


async def read_preamble(sock: socket.socket) -> Preamble:
    return Preamble.unpack(await read_exactly(sock, PREAMBLE.size))


async def read_exactly(sock: socket.socket, size: int) -> bytes:
    """Read not a byte more than `size`, as the rest may be for another process."""
    data = b""
    while len(data) < size:
        if not (part := await asyncio.get_running_loop().sock_recv(sock, size - len(data))):
            raise EOFError("it hung up")
        data += part
    return data
