"""The fork server and its workers, as the supervisor sees them."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import json
import logging
import os
import secrets
import signal
import socket
import subprocess
import tempfile

from packcall.rpc._log import log
from packcall.rpc._text import printable
from packcall.rpc._wire._codec import CONTROL, TOKEN_SIZE
from packcall.rpc._wire._handshake import read_exactly
from packcall.rpc._wire._link import ControlLink, Link
from packcall.rpc._wire._messages import Ended
from packcall.rpc._wire._sockets import keep_from_children
from packcall.rpc._worker._fork_server import NUMBER, early, kill_group, remove_folder
from packcall.rpc._worker._worker import Setup
from packcall.runtime import _child

_KEPT_OUTPUT = 4096
_PIPE_CAPACITY = 1 << 16


class ForkServer:
    """Starts workers, one at a time. Its process is started when needed, and again if it dies."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._running: tuple[subprocess.Popen[bytes] | _child.Forked, socket.socket] | None
        self._running = early.pop() if early else None

    async def start_worker(self, *, probe: bool = False) -> WorkerProcess:
        setup = self._setup._replace(
            folder=os.path.join(tempfile.gettempdir(), f"packcall-{secrets.token_hex(8)}"),
            ticket=secrets.token_hex(TOKEN_SIZE),
            probe=probe,
        )
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            pairs = [socket.socketpair() for _ in range(3)]
            reading, writing = os.pipe()  # /dev/stderr could not open a socket.
            ours.callback(os.close, reading)
            theirs.callback(os.close, writing)
            lifeline, link, handoff = (
                ours.enter_context(keep_from_children(pair[0])) for pair in pairs
            )
            sent = [*(theirs.enter_context(pair[1]).fileno() for pair in pairs), writing]
            socket.send_fds(self._requests(), [json.dumps(setup).encode()], sent)
            control = await Link.accept(link, CONTROL, CONTROL)
            worker = WorkerProcess(self, setup, lifeline, control, handoff, reading)
            ours.pop_all()
            return worker

    def close(self) -> None:
        """Call this when there is no worker."""
        if self._running:
            process, requests = self._running
            self._running = None
            requests.close()
            process.kill()
            process.wait()

    def _requests(self) -> socket.socket:
        if self._running and self._running[0].poll() is None:
            return self._running[1]
        self.close()
        ours, theirs = socket.socketpair()
        with theirs:
            # Unlike multiprocessing, this never imports the user's script, which needs no guard.
            process = _child.start(
                "packcall.rpc._worker._fork_server:main",
                theirs.fileno(),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._running = process, keep_from_children(ours)
        return ours


class WorkerProcess:
    def __init__(
        self,
        fork_server: ForkServer,
        setup: Setup,
        lifeline: socket.socket,
        link: ControlLink,
        handoff: socket.socket,
        pipe: int,
    ) -> None:
        self.link = link
        self.ticket = bytes.fromhex(setup.ticket)
        self._lifeline = lifeline
        self._handoff = handoff
        self._pipe = pipe
        self._output = b""
        self._loop = asyncio.get_running_loop()
        lifeline.setblocking(False)
        handoff.setblocking(False)
        os.set_blocking(pipe, False)
        self._loop.add_reader(pipe, self._read_output)
        #: This says how the process died, as soon as it has.
        self.died: asyncio.Future[Ended] = self._loop.create_future()
        #: This is done once its children and its folder are gone too.
        self.gone = asyncio.ensure_future(self._follow(fork_server, setup.folder))

    async def adopt(self, connection: socket.socket, role: int) -> None:
        """Pass a connection's descriptor to the worker."""
        while True:
            try:
                socket.send_fds(self._handoff, [bytes([role])], [connection.fileno()])
                return
            except OSError as error:  # The kernel bounds the descriptors that are on their way.
                if error.errno not in (errno.EAGAIN, errno.ETOOMANYREFS):
                    raise
                await asyncio.sleep(0.01)

    async def stop(self) -> None:
        with contextlib.suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)
        await asyncio.shield(self.gone)

    async def _follow(self, fork_server: ForkServer, folder: str) -> None:
        pid = None
        try:
            pid = await self._read_number()
            self._report_death(await self._read_number())
            await self._read_number()
        except (
            ConnectionError,
            EOFError,
        ):  # The fork server died, and the kernel killed its worker.
            fork_server.close()
            if pid is None:
                self.died.set_result(Ended("crashed", "could not be started"))
            else:
                kill_group(pid)
            remove_folder(folder)
            if not self.died.done():
                self._report_death(-signal.SIGKILL)
        self._read_output()
        self._loop.remove_reader(self._pipe)
        os.close(self._pipe)
        for connection in self._lifeline, self._handoff, self.link:
            connection.close()

    async def _read_number(self) -> int:
        number: int = NUMBER.unpack(await read_exactly(self._lifeline, NUMBER.size))[0]
        return number

    def _report_death(self, status: int) -> None:
        self._read_output()
        number, output = -status if status < 0 else None, self._output.decode(errors="replace")
        self.died.set_result(Ended("crashed", _child.ending(status), number, output))

    def _read_output(self) -> None:
        with contextlib.suppress(BlockingIOError):
            data = os.read(self._pipe, _PIPE_CAPACITY)
            if not data:
                self._loop.remove_reader(self._pipe)
            self._output = (self._output + data)[-_KEPT_OUTPUT:]
            # All of it is one record, as one for each line of a flood would stall the heartbeat.
            if log.isEnabledFor(logging.INFO) and data.strip():
                lines = data.decode(errors="replace").strip("\n").splitlines()
                log.info("worker: %s", "\n    worker: ".join(map(printable, lines)))
