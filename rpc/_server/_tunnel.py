"""A private server on another machine, for one client, reached through ssh or adb.

With ssh, each end is a Unix socket in a new folder that only its user can enter, and ssh joins the
two. With adb, the phone's end is an `AdbListener`. So there is no port, and nothing to
authenticate. The server lasts until its standard input closes, which happens however this process
or the connection ends.

The board's end first waits for its turn at the machine. Until then it starts no worker, and prints
who has the machine.

Dropbear cannot forward a Unix socket, and OpenSSH may be told not to. Each connection then runs
through the input and output of a small program on the board, over the same login.
"""

from __future__ import annotations

import contextlib
import functools
import os
import secrets
import select
import shlex
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import msgspec

from packcall.rpc._client._adb import Phone
from packcall.rpc._client._dialer import Dialer
from packcall.rpc._client._session import PrivateServer, Session, whoami
from packcall.rpc._client._ssh import INSTALL_DIR, SHARING, SSH_FAILED, Destination
from packcall.rpc._client._waiter import QueueStatus
from packcall.rpc._errors import BoardBusyError, ConnectionLostError, RPCError
from packcall.rpc._server._occupancy import Limits
from packcall.rpc._server._supervisor import (
    CACHE_SIZE,
    CLIENT_TIMEOUT,
    Supervisor,
    default_cache_dir,
)
from packcall.rpc._server._turns import LoginTurn
from packcall.rpc._service import LoopThread
from packcall.rpc._text import encodable, last_lines
from packcall.rpc._wire._lab_messages import Holding
from packcall.rpc._worker._worker import Setup
from packcall.runtime._system import LOGIN, machine_name

READY = b"packcall is listening\n"
_WAITING = b"packcall is waiting for "  # A `Holding` follows, as JSON.
_HOLDER = "PACKCALL_HOLDER"  # This variable tells the board's end who its client is.
_RETRY_SECS = 0.25
_NOT_FOUND = 127
_SO_PEERCRED = getattr(socket, "SO_PEERCRED", 0)  # A Mac lacks it, and is never the phone.
_PEER = struct.Struct("iII")  # These are the process, user and group of a socket's peer.
_SOCKETS = "/tmp"  # $TMPDIR may be too long for a socket's path, or have the colon that -L forbids.
_HEARTBEAT_TIMEOUT = 20  # Beats queue behind tensors, as ssh carries both on one connection.
_EXIT_TIMEOUT = 5.0
_START = f"""p="$HOME/{INSTALL_DIR}/current/bin/packcall"; [ -x "$p" ] || p=packcall; \
PATH="$PATH:$HOME/.local/bin" exec "$p" tunnel"""
# The relay is sent with each command, and needs only Python's standard library.
_RELAY = """
import os, socket, sys, threading
sock = socket.socket(socket.AF_UNIX)
sock.connect(sys.argv[1])
def send():
    while data := os.read(0, 1 << 16):
        sock.sendall(data)
    sock.shutdown(socket.SHUT_WR)
os.write(1, sys.argv[2].encode())
threading.Thread(target=send, daemon=True).start()
while data := sock.recv(1 << 16):
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()
"""
_CONNECTED = "packcall-relay:"
_START_RELAY = f"""p="$HOME/{INSTALL_DIR}/current/bin/python"; [ -x "$p" ] || p=python3; \
exec "$p" -ISc {shlex.quote(f"exec({_RELAY!r})")}"""
_RELAY_TIMEOUT = 60  # A call is silent until its relay has started, which a busy board delays.
_ARRIVAL_SECS = 30  # The machine is kept this long for a client that has been told of its turn.


def ssh_session(
    destination: Destination,
    session_timeout: float = 0,
    *,
    max_wait: float | None = None,
    on_wait: Callable[[QueueStatus], object] = lambda _: None,
) -> Session:
    """Wait until the machine is free, start a server there, and open a session with it.

    `on_wait` is called a few times a second during the wait, and gives it up by raising. After
    `max_wait` seconds of waiting, this raises BoardBusyError.
    """
    with contextlib.ExitStack() as cleanup:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory("", "packcall-", _SOCKETS))
        here, log = f"{folder}/socket", Path(folder, "log")
        there = f"{_SOCKETS}/packcall-{secrets.token_hex(16)}/socket"
        is_shared = destination.has_master()
        master = () if is_shared else ("-S", f"{folder}/ssh")
        options = [f"-L{here}:{there}", "-oClearAllForwardings=no", "-oControlPersist=no", *master]
        options.append(f"-oControlMaster={'no' if is_shared else 'yes'}")
        command = destination.command(tunnel_script(destination, there), *options)
        cleanup.callback(hang_up, _start(destination, command, log, max_wait, on_wait))

        def dial() -> socket.socket:
            with socket.socket(socket.AF_UNIX) as sock:
                sock.connect(here)
                return sock.dup()

        ending = contextlib.ExitStack()

        def open_with(dial: Callable[[], socket.socket], timeout: float) -> Session:
            dialer = Dialer(f"ssh://{destination}", dial, login=str(destination))
            return PrivateServer(dialer, timeout, ending.close).open(session_timeout)

        try:
            session = open_with(dial, _HEARTBEAT_TIMEOUT)
        except ConnectionLostError:
            script = f"{_START_RELAY} {there} {_CONNECTED}"
            command = destination.command(script, *master, *SHARING, "-oClearAllForwardings=yes")
            relays = cleanup.enter_context(contextlib.closing(_Relays(command, log)))
            try:
                session = open_with(relays.dial, _RELAY_TIMEOUT)
            except ConnectionLostError as error:
                said = " ".join(last_lines(log.read_text(errors="replace")).split())
                raise ConnectionLostError(
                    f"packcall started on {destination}, but ssh did not connect to it: "
                    f"{said or error}\n"
                    "Its sshd must allow forwarding (AllowStreamLocalForwarding), or several "
                    "commands on one login (MaxSessions)."
                ) from None
        ending.push(cleanup.pop_all())
        return session


def adb_session(
    phone: Phone,
    session_timeout: float = 0,
    *,
    max_wait: float | None = None,
    on_wait: Callable[[QueueStatus], object] = lambda _: None,
) -> Session:
    """Do as `ssh_session` does, on a phone."""
    phone, name = phone.find(), f"packcall-{secrets.token_hex(16)}"
    with contextlib.ExitStack() as cleanup:
        log = Path(cleanup.enter_context(tempfile.NamedTemporaryFile(prefix="packcall-")).name)
        command = phone.command(tunnel_script(phone, f"@{name}"))
        cleanup.callback(hang_up, _start(phone, command, log, max_wait, on_wait))
        ending = contextlib.ExitStack()
        dialer = Dialer(str(phone), functools.partial(phone.dial, name), login=str(phone))
        session = PrivateServer(dialer, _HEARTBEAT_TIMEOUT, ending.close).open(session_timeout)
        ending.push(cleanup.pop_all())
        return session


def tunnel_script(login: Destination | Phone, arguments: str) -> str:
    """Return the script that runs the board's end, and tells it who its client is."""
    variables = f"{_HOLDER}={shlex.quote(whoami())} {LOGIN}={shlex.quote(str(login))}"
    return f"export {variables}; {_START} {arguments}"


def _start(
    login: Destination | Phone,
    command: list[str],
    log: Path,
    max_wait: float | None,
    on_wait: Callable[[QueueStatus], object],
) -> subprocess.Popen[bytes]:
    """Run the board's end, and return once it listens. Only ssh may need the terminal."""
    is_phone, pipe = isinstance(login, Phone), subprocess.PIPE
    with log.open("wb") as stderr:
        shell = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=stderr, start_new_session=is_phone
        )
    try:
        assert shell.stdout
        address = str(login) if is_phone else f"ssh://{login}"
        if not _await_ready(shell.stdout, address, max_wait, on_wait):
            raise failure(login, shell.wait(), log.read_text(errors="replace"))
    except BaseException:
        hang_up(shell)
        raise
    return shell


def _await_ready(
    lines: Iterable[bytes],
    address: str,
    max_wait: float | None,
    on_wait: Callable[[QueueStatus], object],
) -> bool:
    """Read what the board's end prints until it listens. Return False if it ends first."""
    started = None
    for line in lines:  # A login script may talk first, and may not end its line.
        if line.endswith(READY):
            return True
        try:
            holding = msgspec.json.decode(line.partition(_WAITING)[2], type=Holding)
        except (msgspec.DecodeError, UnicodeError):
            continue
        started = started or time.monotonic() - _RETRY_SECS
        status = QueueStatus(address, boards=1, holdings=(holding,))
        if max_wait is not None and time.monotonic() - started >= max_wait:
            raise BoardBusyError(f"{address} did not come free within {max_wait:g} s. {status}")
        on_wait(status)
    return False


class _Relays:
    """Connections that are each the standard input and output of one run of `command`."""

    def __init__(self, command: list[str], log: Path) -> None:
        self._command, self._log = command, log
        self._running: set[subprocess.Popen[bytes]] = set()

    def dial(self) -> socket.socket:
        self._running -= {each for each in list(self._running) if each.poll() is not None}
        ours, theirs = socket.socketpair()
        with ours:
            with theirs, self._log.open("ab") as log:
                end = theirs.fileno()
                # A session of its own keeps Ctrl-C from cutting a call that is being cancelled.
                self._running.add(
                    subprocess.Popen(
                        self._command, stdin=end, stdout=end, stderr=log, start_new_session=True
                    )
                )
            ours.settimeout(_RELAY_TIMEOUT)
            said = b""
            while not said.endswith(_CONNECTED.encode()):  # A login script may talk first.
                if not (byte := ours.recv(1)):
                    raise ConnectionRefusedError(0, "ssh could not run one more command there")
                said += byte
            ours.settimeout(None)
            return ours.dup()

    def close(self) -> None:
        for relay in list(self._running):
            relay.kill()
            relay.wait()


class AdbListener(socket.socket):
    """An abstract socket, named as "@NAME", since Android's shell may make no socket file.

    Android's policy lets adbd connect to one, and no app. Should a phone's policy differ, whoever
    is not this user or root is hung up on before a byte is read.
    """

    def __init__(self, address: str) -> None:
        super().__init__(socket.AF_UNIX)
        self.bind("\0" + address.removeprefix("@"))
        self.listen(socket.SOMAXCONN)
        self.setblocking(False)

    def accept(self) -> tuple[socket.socket, Any]:
        while True:
            sock, _ = super().accept()
            peer = sock.getsockopt(socket.SOL_SOCKET, _SO_PEERCRED, _PEER.size)
            if _PEER.unpack(peer)[1] in (0, os.geteuid()):
                return sock, ("adb",)
            sock.close()


def serve(path: str) -> None:
    """Be the board's end, on a socket file or on "@NAME", until standard input closes.

    The command line and the `READY` line never change, so a client of any version gets as far as
    comparing versions.
    """
    name, turn = encodable(machine_name()), LoginTurn()
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(turn.give_back)
        if not _await_turn(turn, name):
            return
        if path.startswith("@"):
            listener: socket.socket = cleanup.enter_context(AdbListener(path))
        else:
            os.mkdir(os.path.dirname(path), 0o700)  # This fails if anyone else has made it.
            cleanup.callback(os.rmdir, os.path.dirname(path))
            listener = cleanup.enter_context(socket.create_server(path, family=socket.AF_UNIX))
            cleanup.callback(os.unlink, path)
        setup = Setup([], [], None, default_cache_dir(), CACHE_SIZE)
        supervisor = Supervisor(name, setup, Limits(silence=CLIENT_TIMEOUT), turn)
        thread = LoopThread(supervisor, listener)
        cleanup.callback(thread.close)
        os.write(sys.stdout.fileno(), READY)
        if not _input_closes_within(_ARRIVAL_SECS):  # The client may have frozen while it waited.
            thread.loop.call_soon_threadsafe(supervisor.give_up_waiting)
        sys.stdin.buffer.read()


def _await_turn(turn: LoginTurn, board: str) -> bool:
    """Take the machine, and return True. Return False if the client leaves first."""
    holder = encodable(os.environ.pop(_HOLDER, "a client"))
    rival = turn.take(holder)  # This one is not reported, as a server may only have been looking.
    while rival:
        if _input_closes_within(_RETRY_SECS):
            return False
        rival = turn.take(holder)
        if rival and select.select([], [sys.stdout], [], 0)[1]:  # A frozen client reads nothing.
            holding = msgspec.json.encode(Holding(board, rival.holder, rival.held_secs))
            os.write(sys.stdout.fileno(), _WAITING + holding + b"\n")
    return True


def _input_closes_within(seconds: float) -> bool:
    """The client writes nothing, so its input is readable only at its end."""
    return bool(select.select([sys.stdin], [], [], seconds)[0])


def hang_up(shell: subprocess.Popen[bytes]) -> None:
    with shell:
        assert shell.stdin
        shell.stdin.close()
        try:
            shell.wait(_EXIT_TIMEOUT)
        except subprocess.TimeoutExpired:
            shell.kill()


def failure(login: Destination | Phone, status: int, output: str) -> RPCError:
    """Return the error for a board's end that did not start."""
    if isinstance(login, Phone):
        if reason := login.why_lost():
            return ConnectionLostError(f"lost {login}: {reason}. Plug it in again.")
    elif status == SSH_FAILED:
        return login.unreachable(output)
    remedy = f"Run `packcall deploy {login}`."
    if status == _NOT_FOUND:
        return RPCError(f"packcall is not installed on {login}. {remedy}")
    return RPCError(f"packcall did not start on {login}: {last_lines(output)}\n{remedy}")
