"""A phone as a server, and as one of a lab's boards, through the machine that it is plugged into.

The server itself runs on the phone, as on any board, but it uses no network there. This machine has
the port, admits callers, and passes their bytes on unread, so TLS runs from end to end.

    client ──> port here ── adb ──> abstract socket NAME             the phone's supervisor
    tracker <── relay ───── adb ──> abstract socket NAME-tracker     its registration

The phone cannot call out, so it prints a request for each connection to the tracker. Its server
ends with its standard input, and is started again whenever the phone is back.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import os
import re
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from packcall.rpc._client._adb import Phone
from packcall.rpc._errors import RPCError
from packcall.rpc._log import log
from packcall.rpc._server._occupancy import Limits
from packcall.rpc._server._registration import RegistrationConfig, reason_for, tracker_addresses
from packcall.rpc._server._supervisor import Supervisor, default_cache_dir
from packcall.rpc._server._tunnel import READY, AdbListener, failure, hang_up, tunnel_script
from packcall.rpc._server._turns import ServerTurn
from packcall.rpc._service import Acceptor, Admission, LoopThread, Tasks
from packcall.rpc._text import printable
from packcall.rpc._wire._codec import Role
from packcall.rpc._wire._handshake import read_exactly
from packcall.rpc._wire._sockets import keep_from_children, shut_down, tune
from packcall.rpc._worker._worker import Setup

_WANTS_TRACKER = b"packcall wants its tracker\n"
_REASON_SIZE = 256  # A connection for the tracker opens with why there is none, or with blanks.
_CONNECT_SECS = 2  # The phone waits a little longer.
_RETRY_SECS = 1
_PIECE = 1 << 18


class Relay:
    """This machine's end. It takes a supervisor's arguments, and has one run on the phone."""

    def __init__(
        self,
        phone: Phone,
        name: str,
        setup: Setup,
        limits: Limits,
        admission: Admission,
        config: RegistrationConfig | None,
    ) -> None:
        self._phone, self._config, self._credentials = phone, config, setup.credentials or ""
        secret = setup.credentials and Path(setup.credentials).read_text("latin-1")
        self._settings = json.dumps([name, setup, limits, config, secret]).encode() + b"\n"
        self._socket_name = ""
        self._shell: subprocess.Popen[bytes] | None = None
        self._started: Future[None] = Future()
        self._started.set_running_or_notify_cancel()
        self._stopping = threading.Event()
        self._tasks = Tasks()
        self.acceptor = Acceptor(Role.CONTROL, admission, self._pass_on, self._tasks)

    async def start(self, listener: socket.socket | None) -> None:
        assert listener
        threading.Thread(target=self._keep_serving, name="packcall-phone", daemon=True).start()
        await asyncio.wrap_future(self._started)
        self._tasks.spawn(self.acceptor.listen(listener))

    async def stop(self) -> None:
        await self._tasks.cancel()
        self._stopping.set()
        if self._shell:
            hang_up(self._shell)

    async def _pass_on(self, sock: socket.socket, origin: str) -> None:
        _in_thread(self._join, keep_from_children(sock.dup()), self._socket_name)

    def _keep_serving(self) -> None:
        """Only the first start may fail. After it, a trouble is logged once, and waited out."""
        last = ""
        while not self._stopping.is_set():
            try:
                self._serve()
                trouble, last = self._phone.why_lost() or "its server ended", ""
            except Exception as error:
                if not self._started.done():
                    return self._started.set_exception(error)
                trouble = str(error).removesuffix(".")
            if trouble != last and not self._stopping.is_set():
                log.warning("not serving %s: %s. Still trying.", self._phone, last := trouble)
            self._stopping.wait(_RETRY_SECS)

    def _serve(self) -> None:
        """Run the phone's server until it ends, and log its log. Raise if it does not start."""
        name, pipe = f"packcall-{secrets.token_hex(16)}", subprocess.PIPE
        command = self._phone.find().command(tunnel_script(self._phone, f"@{name} --relayed"))
        shell = self._shell = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, start_new_session=True
        )
        assert shell.stdin
        assert shell.stdout
        said, level = "", logging.INFO
        with shell:
            if self._stopping.is_set():
                return
            with contextlib.suppress(BrokenPipeError):
                os.write(shell.stdin.fileno(), self._settings)
            for line in shell.stdout:
                text = line.decode(errors="replace").rstrip()
                text = re.sub(r"/proc/\d+/fd/\d+", lambda _: self._credentials, text)
                if line == _WANTS_TRACKER:
                    _in_thread(self._join_tracker, name)
                elif line == READY:
                    self._socket_name = name
                    log.info("serving %s", self._phone)
                    if not self._started.done():
                        self._started.set_result(None)
                elif record := re.match(r"(\d0) (.*)", text):
                    log.log(level := int(record[1]), "%s", printable(record[2]))
                elif self._socket_name == name:
                    log.log(level, "%s", printable(text))
                else:
                    said += f"{text}\n"
        if self._socket_name != name:
            own = said.partition("Error: ")[2].strip() if said.startswith("Error: ") else ""
            raise RPCError(own) if own else failure(self._phone, shell.returncode, said)

    def _join_tracker(self, name: str) -> None:
        try:
            tracker, reason = self._dial_tracker(), ""
        except OSError as error:
            tracker, reason = socket.socket(), reason_for(error)
        self._join(tracker, f"{name}-tracker", reason.encode().ljust(_REASON_SIZE)[:_REASON_SIZE])

    def _dial_tracker(self) -> socket.socket:
        assert self._config
        *others, last = (address[:2] for _, address in tracker_addresses(self._config))
        for address in others:
            with contextlib.suppress(OSError):
                return socket.create_connection(address, _CONNECT_SECS)
        return socket.create_connection(last, _CONNECT_SECS)

    def _join(self, ours: socket.socket, name: str, opening: bytes = b"") -> None:
        """Pass bytes both ways between a socket and one of the phone's, until either ends."""
        with ours, contextlib.suppress(OSError), self._phone.dial(name) as theirs:
            tune(ours)
            for each in ours, theirs:
                keep_from_children(each).setblocking(True)
            theirs.sendall(opening)
            other_way = _in_thread(_copy, theirs, ours)
            _copy(ours, theirs)
            other_way.join()


def _in_thread(function: Callable[..., None], *args: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=args, name="packcall-relay", daemon=True)
    thread.start()
    return thread


def _copy(source: socket.socket, sink: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(_PIECE):
            sink.sendall(data)
    shut_down(sink)


def serve_relayed(address: str) -> None:
    """Be the phone's end, until standard input closes. Its first line has the settings."""
    logging.basicConfig(level=logging.INFO, format="%(levelno)d %(message)s")
    name, setup, limits, config, secret = json.loads(sys.stdin.buffer.readline())
    with AdbListener(f"{address}-tracker") as from_relay, tempfile.TemporaryFile() as credentials:

        async def dial_tracker() -> socket.socket:
            os.write(sys.stdout.fileno(), _WANTS_TRACKER)
            with (await asyncio.get_running_loop().sock_accept(from_relay))[0] as sock:
                if reason := (await read_exactly(sock, _REASON_SIZE)).strip():
                    raise OSError(0, reason.decode(errors="replace"))
                return sock.dup()

        setup = Setup(*setup)
        setup = setup._replace(cache_dir=setup.cache_dir or default_cache_dir())
        if secret:  # The file has no name, so however this ends, the lab's secret is not left here.
            os.write(credentials.fileno(), secret.encode("latin-1"))
            setup = setup._replace(credentials=f"/proc/{os.getpid()}/fd/{credentials.fileno()}")
        config = config and RegistrationConfig(*config)._replace(dial=dial_tracker)
        supervisor = Supervisor(name, setup, Limits(*limits), ServerTurn(), config=config)
        with contextlib.closing(LoopThread(supervisor, AdbListener(address))):
            os.write(sys.stdout.fileno(), READY)
            sys.stdin.buffer.read()
