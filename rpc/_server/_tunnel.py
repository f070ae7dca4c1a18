"""A private server on another machine, for one session, reached through ssh.

Each end is a Unix socket in a new folder that only its user can enter, and ssh joins the two. So
there is no port, and nothing to authenticate. The server lasts until its standard input closes,
which happens however this process or the connection ends.

Dropbear cannot forward a Unix socket, and OpenSSH may be told not to. Each connection then runs
through the input and output of a small program on the board, over the same login.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import shlex
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from packcall.rpc._client._dialer import Dialer
from packcall.rpc._client._session import Session, open_session
from packcall.rpc._client._ssh import INSTALL_DIR, SHARING, SSH_FAILED, Destination
from packcall.rpc._errors import ConnectionLostError, RPCError
from packcall.rpc._server._occupancy import Limits
from packcall.rpc._server._server import CACHE_SIZE, CLIENT_TIMEOUT, default_cache_dir
from packcall.rpc._server._supervisor import Supervisor
from packcall.rpc._service import LoopThread
from packcall.rpc._text import encodable, last_lines
from packcall.rpc._worker._worker import Setup

_READY = b"packcall is listening\n"
_NOT_FOUND = 127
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


def ssh_session(destination: Destination, session_timeout: float = 0) -> Session:
    """Start a server there, and open its only session."""
    with contextlib.ExitStack() as cleanup:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory("", "packcall-", _SOCKETS))
        here, log = f"{folder}/socket", Path(folder, "log")
        there = f"{_SOCKETS}/packcall-{secrets.token_hex(16)}/socket"
        is_shared = destination.has_master()
        master = () if is_shared else ("-S", f"{folder}/ssh")
        options = [f"-L{here}:{there}", "-oClearAllForwardings=no", "-oControlPersist=no", *master]
        options.append(f"-oControlMaster={'no' if is_shared else 'yes'}")
        with log.open("wb") as stderr:
            ssh = subprocess.Popen(
                destination.command(f"{_START} {there}", *options),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
            )
        cleanup.callback(_hang_up, ssh)
        assert ssh.stdout
        if not any(line.endswith(_READY) for line in ssh.stdout):  # A login script may talk first.
            raise _failure(destination, ssh.wait(), log.read_text(errors="replace"))

        def dial() -> socket.socket:
            with socket.socket(socket.AF_UNIX) as sock:
                sock.connect(here)
                return sock.dup()

        ending = contextlib.ExitStack()

        def open_with(dial: Callable[[], socket.socket], timeout: float) -> Session:
            dialer = Dialer(f"ssh://{destination}", dial, login=str(destination))
            return open_session(dialer, session_timeout, timeout, ending.close)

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


def serve(path: str) -> None:
    """Be the board's end, until standard input closes.

    The command line and the `_READY` line never change, so a client of any version gets as far as
    comparing versions.
    """
    with contextlib.ExitStack() as cleanup:
        os.mkdir(os.path.dirname(path), 0o700)  # This fails if anyone else has made it.
        cleanup.callback(os.rmdir, os.path.dirname(path))
        listener = cleanup.enter_context(socket.create_server(path, family=socket.AF_UNIX))
        cleanup.callback(os.unlink, path)
        setup = Setup([], [], None, default_cache_dir(), CACHE_SIZE)
        name = encodable(socket.gethostname())
        thread = LoopThread(Supervisor(name, setup, Limits(silence=CLIENT_TIMEOUT)), listener)
        cleanup.callback(thread.close)
        os.write(sys.stdout.fileno(), _READY)
        sys.stdin.buffer.read()


def _hang_up(ssh: subprocess.Popen[bytes]) -> None:
    with ssh:
        assert ssh.stdin
        ssh.stdin.close()
        try:
            ssh.wait(_EXIT_TIMEOUT)
        except subprocess.TimeoutExpired:
            ssh.kill()


def _failure(destination: Destination, status: int, output: str) -> RPCError:
    if status == SSH_FAILED:
        return destination.unreachable(output)
    remedy = f"Run `packcall deploy {destination}`."
    if status == _NOT_FOUND:
        return RPCError(f"packcall is not installed on {destination}. {remedy}")
    return RPCError(f"packcall did not start on {destination}: {last_lines(output)}\n{remedy}")
