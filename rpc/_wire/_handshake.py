"""The exchange of preambles that opens a connection, and what each end requires of the other."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
import re
import socket
import ssl
from collections.abc import Iterator
from typing import NamedTuple

from packcall.rpc._credentials import tls_context
from packcall.rpc._errors import AuthenticationError, ProtocolError
from packcall.rpc._wire._codec import PREAMBLE, VERSION, Preamble, Role
from packcall.runtime._system import release

OWNER_ONLY = (
    "has no credentials, so it admits only the user who started it, and root. To admit others, "
    "start it with a file from `packcall keygen` (--credentials), or with --insecure."
)


class ListenerKind(NamedTuple):
    noun: str
    if_absent: str
    if_unexpected: str
    after_deploy: str


_LISTENERS: dict[int, ListenerKind] = {
    Role.CONTROL: ListenerKind(
        "server",
        "Check the address, and that the board is running `packcall server`.",
        "Use it with rpc.connect (--on HOST:PORT), or give the address of `packcall tracker`.",
        "A server that was started by hand must then be started again.",
    ),
    Role.TRACKER: ListenerKind(
        "tracker",
        "Check the address, and that `packcall tracker` is running there.",
        "Ask it for a board with rpc.connect_tracker (--on KEY --tracker HOST:PORT).",
        "Then start the tracker again, and deploy to each of its boards.",
    ),
}


class OtherVersionError(ProtocolError):
    """A caller speaks another version of the protocol. `version` says which, in words."""

    def __init__(self, version: str) -> None:
        super().__init__(f"it runs {version}, and this end {OUR_VERSION}")
        self.version = version


def opening(role: Role, secure: bool) -> Preamble:
    """Return the preamble that each end of a control or tracker connection sends."""
    return Preamble(role, secure, release().encode())


def describe_version(preamble: Preamble) -> str:
    """Return the sender's version in words, such as "packcall 0.2.0 (protocol 2)"."""
    number = re.sub(rb"[^\w.]", b"", preamble.route).decode()
    if preamble.version == 1:  # That protocol states no release, and only 0.1.0 spoke it.
        number = "0.1.0"
    return f"packcall {number or 'of an unknown release'} (protocol {preamble.version})"


OUR_VERSION = describe_version(opening(Role.CONTROL, False))


def login_at(host: str) -> str:
    """Return what `packcall deploy` takes to reach a host whose user is not known."""
    return f"USER@[{host}]" if ":" in host else f"USER@{host}"


class ClientHandshake:
    """The connecting end's part, for a client and for a board that registers. It does no I/O.

    The caller sends `preamble`, gives the answer to `check`, and starts `tls` if there is any.
    Errors call the other end `listener`, and this one `caller`. They give `login` as the
    destination for `packcall deploy`.
    """

    def __init__(
        self, role: Role, credentials: str | None, listener: str, caller: str, login: str
    ) -> None:
        self.wanted = _LISTENERS[role]
        self.tls = tls_context(credentials, server=False) if credentials else None
        self.preamble = opening(role, self.tls is not None).pack()
        self._role = role
        self._credentials = credentials
        self._listener = listener
        self._caller = caller
        self._login = login

    def check(self, theirs: Preamble) -> None:
        listener, noun = self._listener, self.wanted.noun
        if theirs.version != VERSION:
            raise ProtocolError(
                f"{listener} runs {describe_version(theirs)}, and {self._caller} {OUR_VERSION}. "
                f"{self._way_to_one_version(theirs)}"
            )
        if theirs.role == Role.REFUSED:
            raise AuthenticationError(f"{listener} {OWNER_ONLY}")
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

    def _way_to_one_version(self, theirs: Preamble) -> str:
        deploy = f"`packcall deploy {self._login}`"
        if theirs.version > VERSION:
            return f"Upgrade packcall on this machine, or put this version there with {deploy}."
        if self._listener.startswith(("ssh://", "adb://")):  # Each login starts its own server.
            return f"Run {deploy}."
        return f"Run {deploy}. {_LISTENERS.get(theirs.role, self.wanted).after_deploy}"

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
        raise OtherVersionError(describe_version(theirs))
    if expects_answer and theirs.role != ours.role:
        raise ProtocolError(f"it wanted a {_LISTENERS[theirs.role].noun}")
    if theirs.secure != ours.secure:
        raise AuthenticationError(f"{'it' if ours.secure else 'this end'} has no credentials")
    return theirs


async def refuse_user(sock: socket.socket, origin: str) -> None:
    """Tell a caller that its user is not admitted. Nothing after its preamble is read."""
    if (await read_preamble(sock)).role in (Role.CONTROL, Role.TRACKER):
        await asyncio.get_running_loop().sock_sendall(sock, opening(Role.REFUSED, False).pack())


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
