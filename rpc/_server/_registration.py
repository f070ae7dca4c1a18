"""A board's connection to its tracker, made again whenever it is lost, for as long as it takes.

Nothing here can disturb a session: the tracker may only reserve a board that is free.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import ipaddress
import random
import secrets
import socket
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import NamedTuple

from msgspec.structs import replace

from packcall.rpc._adapters import ForeignRegistration, tvm
from packcall.rpc._arguments import check_host, check_key, check_port, split_address
from packcall.rpc._errors import AuthenticationError, ConnectionLostError, ProtocolError, RPCError
from packcall.rpc._log import log
from packcall.rpc._server._occupancy import Occupancy
from packcall.rpc._service import is_loopback
from packcall.rpc._text import join_address, printable
from packcall.rpc._wire._codec import FROM_TRACKER, TO_TRACKER, TOKEN_SIZE, Role
from packcall.rpc._wire._handshake import (
    ClientHandshake,
    login_at,
    read_preamble,
    refuse_self_connection,
)
from packcall.rpc._wire._lab_messages import (
    NATIVE,
    Accepted,
    Facts,
    FromTracker,
    Register,
    Reserve,
    ToTracker,
    Unreserve,
)
from packcall.rpc._wire._link import Link
from packcall.rpc._wire._messages import Beat, Ended
from packcall.rpc._wire._sockets import keep_from_children, tune

Endpoint = tuple[socket.AddressFamily, tuple[str, int]]
Dial = Callable[[], Awaitable[socket.socket]]


class RegistrationConfig(NamedTuple):
    tracker: tuple[str, int]
    key: str
    host: str | None  # None leaves it to the tracker, which sees where the board calls from.
    port: int
    family: socket.AddressFamily
    is_custom: bool  # The user gave the address, and may have a tunnel that we cannot see.
    protocols: tuple[str, ...] = (NATIVE,)  # The board serves clients in these.
    dial: Dial | None = None  # This connects to the tracker for a board that cannot by itself.

    def why_unreachable(self, tracker_host: str) -> str | None:
        """Why the clients of a tracker at this numeric address could not reach the board."""
        # TVM's tutorials call a tracker on this machine 0.0.0.0, which connects over loopback.
        if self.is_custom or is_loopback(tracker_host) or _is_wildcard(tracker_host):
            return None
        if self.host and is_loopback(self.host):
            return (
                f"this server listens on {self.host}, so the clients of the tracker at "
                f"{join_address(*self.tracker)} could not reach it. Listen on the network "
                "(--host 0.0.0.0), or give the address of a tunnel to it (--custom-addr)."
            )
        if not self.host and (":" in tracker_host) != (self.family == socket.AF_INET6):
            return (
                f"this server and the tracker at {join_address(*self.tracker)} use different "
                "versions of IP, so the tracker cannot tell where it listens. Give its address "
                "(--custom-addr)."
            )
        return None


def registration_config(
    listener: socket.socket, tracker: str | tuple[str, int], key: str, custom_addr: str | None
) -> RegistrationConfig:
    host, port = listener.getsockname()[:2]
    if custom_addr is not None:
        host, port = custom_address(check_host(custom_addr).strip(), port)
    elif _is_wildcard(host):
        host = None
    is_custom = custom_addr is not None
    config = RegistrationConfig(
        _tracker_address(tracker), check_key(key), host, port, listener.family, is_custom
    )
    with contextlib.suppress(socket.gaierror):  # The network may not be up yet.
        reasons = [config.why_unreachable(address[0]) for _, address in tracker_addresses(config)]
        if all(reasons):
            raise ValueError(reasons[0])
    return config


def tracker_addresses(config: RegistrationConfig) -> list[Endpoint]:
    """Look the tracker up. Addresses of the family that the board listens on come first."""
    try:
        found = socket.getaddrinfo(*config.tracker, type=socket.SOCK_STREAM)
    except UnicodeError:
        raise ValueError(f"the tracker's host, {config.tracker[0]!r}, is not a host name") from None
    found.sort(key=lambda entry: entry[0] != config.family)
    return [(family, address) for family, _, _, _, address in found]  # type: ignore[misc]


def _tracker_address(address: str | tuple[str, int]) -> tuple[str, int]:
    if isinstance(address, str):
        return split_address(address)
    if not isinstance(address, (tuple, list)) or len(address) != 2:
        raise TypeError(f"tracker_addr is (host, port) or 'HOST:PORT', not {address!r}")
    return check_host(address[0]), check_port(address[1])


def custom_address(text: str, port: int) -> tuple[str, int]:
    """Read HOST, as TVM does, or HOST:PORT, for a forwarded port."""
    has_port = text.count(":") == 1 or "]:" in text
    host, port = split_address(text) if has_port else (text.strip("[]"), port)
    if not 0 < len(host) <= 255 or " " in host or "/" in host or _is_wildcard(host):
        raise ValueError(f"custom_addr (--custom-addr) must name this board, and {text!r} does not")
    return host, port


def _is_wildcard(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_unspecified
    except ValueError:
        return False


_TIMEOUT = 3.0  # Each step has this long, as a new attempt is quicker than TCP's back-off.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0  # The tracker's grace period must outlast the longest.
_OUTAGES = asyncio.TimeoutError, EOFError, OSError, RPCError

_TrackerLink = Link[FromTracker, ToTracker]


class _DuplicateError(RPCError):
    """A live server has this one's name and address."""


class Registration:
    def __init__(
        self, config: RegistrationConfig, name: str, credentials: str | None, occupancy: Occupancy
    ) -> None:
        self._config = config
        self._name = name
        self._handshake = ClientHandshake(
            Role.TRACKER, credentials, "it", "this server", login_at(config.tracker[0])
        )
        self._occupancy = occupancy
        self._instance = secrets.token_bytes(TOKEN_SIZE)
        self._tracker = f"the tracker at {join_address(*config.tracker)}"
        self._last_failure = ""
        self._task: asyncio.Task[None] | None = None

    async def start(self, facts: Facts) -> None:
        """Return after one attempt. Raise only if that shows a mistake, and not an outage."""
        first: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        facts = replace(facts, protocols=list(self._config.protocols))
        self._task = asyncio.ensure_future(self._maintain(facts, first))
        await asyncio.wait([first, self._task], return_when=asyncio.FIRST_COMPLETED)
        if self._task.done():
            self._task.result()

    async def stop(self) -> None:
        """Before Python 3.12, `wait_for` swallows a cancellation that comes with its result."""
        while self._task and self._task.cancel():
            await asyncio.wait([self._task], timeout=0.01)

    async def _maintain(self, facts: Facts, first: asyncio.Future[None]) -> None:
        pause = _FIRST_PAUSE
        while True:
            try:
                link = await self._connect()
                with contextlib.closing(link):
                    if isinstance(link, Link):
                        await self._serve(link, facts, first)
                    else:
                        await link.serve(lambda: self._announce(first))
            except (AuthenticationError, ProtocolError, _DuplicateError) as error:
                if not first.done():
                    kind = RPCError if isinstance(error, _DuplicateError) else type(error)
                    raise kind(f"cannot join {self._tracker}: {error}") from None
                pause = self._log_failure(error, pause)
            except _OUTAGES as error:
                pause = self._log_failure(error, pause)
            if not first.done():
                first.set_result(None)
            await asyncio.sleep(pause * random.uniform(0.5, 1))  # A lab must not call all at once.

    def _log_failure(self, error: Exception, pause: float) -> float:
        """Log a reason once, however long it holds. Return how long to pause."""
        last, self._last_failure = self._last_failure, reason_for(error)
        if self._last_failure != last:
            log.warning(
                "not registered with %s: %s. Still trying.", self._tracker, self._last_failure
            )
        return min(2 * pause, _LONGEST_PAUSE) if last else _FIRST_PAUSE

    async def _connect(self) -> _TrackerLink | ForeignRegistration:
        config = self._config
        *others, last = (
            [config.dial]
            if config.dial
            else [functools.partial(_dial, config, *each) for each in await _look_up(config)]
        )
        for dial in others:
            with contextlib.suppress(OSError, asyncio.TimeoutError):
                return await asyncio.wait_for(self._open(dial), _TIMEOUT)
        return await asyncio.wait_for(self._open(last), _TIMEOUT)

    async def _open(self, dial: Dial) -> _TrackerLink | ForeignRegistration:
        """TVM's tracker hangs up on our preamble, so one that does is asked whether it is that."""
        with await dial() as sock:
            handshake = self._handshake
            try:
                await asyncio.get_running_loop().sock_sendall(sock, handshake.preamble)
                handshake.check(await read_preamble(sock))
            except (EOFError, ConnectionError):
                foreign = tvm().registration(dial, self._config, self._occupancy)
                with contextlib.ExitStack() as cleanup:
                    cleanup.callback(foreign.close)
                    if not await foreign.connect():
                        raise
                    cleanup.pop_all()
                return foreign
            with handshake.starting_tls():
                return await Link.connect(sock.dup(), FROM_TRACKER, TO_TRACKER, handshake.tls)

    async def _serve(self, link: _TrackerLink, facts: Facts, first: asyncio.Future[None]) -> None:
        config, occupancy = self._config, self._occupancy
        token, timeout = b"", _TIMEOUT
        where = config.key, self._name, config.host, config.port
        link.send(Register(*where, self._instance, facts, occupancy.status(token)))
        occupancy.on_change = lambda: link.send(occupancy.status(token))
        while True:
            message = await asyncio.wait_for(link.receive(), timeout or None)
            if isinstance(message, Beat):
                link.send(message)
            elif isinstance(message, Reserve):
                token = message.token
                occupancy.reserve(message)
            elif isinstance(message, Unreserve):
                occupancy.unreserve(message.token)
            elif isinstance(message, Accepted):
                timeout = message.heartbeat_timeout
                self._announce(first, message.warning)
            elif isinstance(message, Ended):
                kind = _DuplicateError if message.cause == "duplicate" else ConnectionLostError
                raise kind(printable(message.detail).removesuffix("."))
            else:
                raise ProtocolError(f"it sent an unexpected {type(message).__name__}")

    def _announce(self, first: asyncio.Future[None], warning: str = "") -> None:
        self._last_failure = ""
        log.info("registered with %s, with the key %s", self._tracker, self._config.key)
        if warning:
            log.warning("%s says: %s", self._tracker, printable(warning))
        if not first.done():
            first.set_result(None)


async def _dial(config: RegistrationConfig, family: int, address: tuple[str, int]) -> socket.socket:
    if why_unreachable := config.why_unreachable(address[0]):
        raise OSError(0, why_unreachable.removesuffix("."))
    with contextlib.ExitStack() as cleanup:
        sock = cleanup.enter_context(keep_from_children(socket.socket(family)))
        sock.setblocking(False)
        await asyncio.get_running_loop().sock_connect(sock, address)
        refuse_self_connection(sock)
        tune(sock)
        cleanup.pop_all()
    return sock


async def _look_up(config: RegistrationConfig) -> list[Endpoint]:
    """Not on the loop's executor, which holds up exit, and stops when the main thread does."""
    found: Future[list[Endpoint]] = Future()
    found.set_running_or_notify_cancel()

    def run() -> None:
        try:
            found.set_result(tracker_addresses(config))
        except Exception as error:
            found.set_exception(error)

    threading.Thread(target=run, name="packcall-look-up", daemon=True).start()
    return await asyncio.wrap_future(found)


def reason_for(error: Exception) -> str:
    if isinstance(error, asyncio.TimeoutError):
        return "it does not answer"
    if isinstance(error, EOFError):
        return "it hung up"
    if isinstance(error, ConnectionRefusedError):
        return "nothing listens there"
    return getattr(error, "strerror", None) or str(error).removesuffix(".")
