"""Opening a client's connections, up to the first frame: the preambles, TLS and the ticket."""

from __future__ import annotations

import contextlib
import errno
import socket
from collections.abc import Callable, Iterator

from packcall.rpc._adapters import tvm
from packcall.rpc._errors import ConnectionLostError, ProtocolError
from packcall.rpc._text import join_address
from packcall.rpc._wire._codec import CONNECTION_NUMBER, PREAMBLE, Preamble, Role
from packcall.rpc._wire._handshake import ClientHandshake, login_at, refuse_self_connection
from packcall.rpc._wire._messages import Welcome
from packcall.rpc._wire._sockets import keep_from_children, receive_exactly, tune


class Dialer:
    """`dial` gives a new connected socket, however the listener is reached.

    `role` is CONTROL if that should be a server, or TRACKER. `is_tcp` says that the listener may
    be anything, such as TVM's, and that it outlives a connection that is lost. `login` is what
    `packcall deploy` takes to reach the listener's machine.
    """

    def __init__(
        self,
        address: str,
        dial: Callable[[], socket.socket],
        credentials: str | None = None,
        role: Role = Role.CONTROL,
        is_tcp: bool = False,
        login: str = "USER@HOST",
    ) -> None:
        self.address = address
        self._dial = dial
        self.is_tcp = is_tcp
        self._handshake = ClientHandshake(role, credentials, address, "this client", login)
        self._wanted, self._tls = self._handshake.wanted, self._handshake.tls

    def describe(self, board: str) -> str:
        return board if board == self.address else f"{board} ({self.address})"

    def open_control(
        self, track: Callable[[socket.socket], None] = lambda _: None
    ) -> socket.socket:
        """`track` gets each socket before it is waited on, to shut down if nobody cares."""
        try:
            sock = keep_from_children(self._dial())
        except OSError as error:
            advice = self._wanted.if_absent
            if error.errno in (errno.EMFILE, errno.ENFILE):
                advice = "That limit is this machine's: raise it (ulimit -n)."
            raise ConnectionLostError(
                f"cannot reach {self.address}: {error.strerror or error}. {advice}"
            ) from None
        with contextlib.ExitStack() as cleanup:
            track(cleanup.enter_context(sock))
            self._handshake.check(self._exchange_preambles(sock, track))
            if self._tls:
                with self._starting_tls():
                    sock = self._tls.wrap_socket(sock, do_handshake_on_connect=False)
                    track(cleanup.enter_context(keep_from_children(sock)))
                    sock.do_handshake()
            cleanup.pop_all()
        return sock

    def open_call(
        self,
        role: Role,
        number: int,
        welcome: Welcome,
        track: Callable[[socket.socket], None],
    ) -> socket.socket:
        """This has no time limit: `track` gets the socket, to shut down if the board is lost."""
        ticket = welcome.ticket + CONNECTION_NUMBER.pack(number)
        with contextlib.ExitStack() as cleanup:
            sock = cleanup.enter_context(self._dial())
            sock.setblocking(True)
            preamble = Preamble(role, self._tls is not None, welcome.route).pack()
            if self._tls:
                sock.sendall(preamble)
                sock = self._tls.wrap_socket(sock, do_handshake_on_connect=False)
                track(cleanup.enter_context(sock))
                sock.do_handshake()
                sock.sendall(ticket)
            else:
                track(sock)
                sock.sendall(preamble + ticket)
            cleanup.pop_all()
        return sock

    @contextlib.contextmanager
    def _starting_tls(self) -> Iterator[None]:
        try:
            with self._handshake.starting_tls():
                yield
        except OSError as error:
            raise ConnectionLostError(f"lost {self.address} while starting TLS: {error}") from None

    def _exchange_preambles(
        self, sock: socket.socket, track: Callable[[socket.socket], None]
    ) -> Preamble:
        def dial_again() -> socket.socket:
            track(another := self._dial())
            return another

        try:
            sock.sendall(self._handshake.preamble)
            return Preamble.unpack(receive_exactly(sock, PREAMBLE.size))
        except (EOFError, OSError, ProtocolError) as error:
            hung_up = isinstance(error, (EOFError, ConnectionError))
            if hung_up and self.is_tcp and (found := tvm().recognise(dial_again)):
                raise ProtocolError(f"{self.address} is {found}") from None
            reason = str(error)
            if isinstance(error, socket.timeout):
                reason = f"it was silent for {sock.gettimeout():g} s (heartbeat_timeout)"
            kind = ProtocolError if isinstance(error, ProtocolError) else ConnectionLostError
            raise kind(
                f"{self.address} did not answer as a packcall {self._wanted.noun}: {reason}. "
                f"{self._wanted.if_absent}"
            ) from None


def over_tcp(
    host: str, port: int, timeout: float, credentials: str | None, role: Role = Role.CONTROL
) -> Dialer:
    """Every connection goes where the first did, though the name may have many addresses."""
    target = host, port

    def dial() -> socket.socket:
        nonlocal target
        try:
            sock = socket.create_connection(target, timeout or None)
        except socket.timeout:
            raise OSError(0, f"no answer in {timeout:g} s (heartbeat_timeout)") from None
        except UnicodeError:
            raise OSError(0, "that is not a host name") from None
        refuse_self_connection(sock)
        with contextlib.suppress(OSError):  # If it is already reset, its first use says so.
            tune(sock)
            numeric = socket.NI_NUMERICHOST | socket.NI_NUMERICSERV
            target = socket.getnameinfo(sock.getpeername(), numeric)[0], port
        return sock

    return Dialer(
        join_address(host, port), dial, credentials, role, is_tcp=True, login=login_at(host)
    )
