"""The fork server and its workers, as the supervisor sees them."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile

from packcall.ffi import backend
from packcall.rpc._service import log
from packcall.rpc._text import printable
from packcall.rpc._wire._channel import keep_from_children
from packcall.rpc._wire._codec import CONTROL, TOKEN_SIZE
from packcall.rpc._wire._link import ControlLink, Link
from packcall.rpc._wire._messages import Ended
from packcall.rpc._worker._fork_server import NUMBER, kill_group, remove_folder
from packcall.rpc._worker._worker import Setup

_KEPT_OUTPUT = 4096
_PIPE_CAPACITY = 1 << 16
# Unlike multiprocessing, this never imports the user's script, which so needs no __main__ guard.
_BOOT = """\
import sys
sys.path[:] = sys.argv[2:]
from packcall.rpc._worker._fork_server import main
main(int(sys.argv[1]))
"""


class ForkServer:
    """Starts workers, one at a time. Its process is started when needed, and again if it dies."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    async def start_worker(self, *, probe: bool = False) -> WorkerProcess:
        setup = self._setup._replace(
            folder=os.path.join(tempfile.gettempdir(), f"packcall-{secrets.token_hex(8)}"),
            ticket=secrets.token_hex(TOKEN_SIZE),
            probe=probe,
        )
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            pairs = [socket.socketpair() for _ in range(3)]
            reading, writing = os.pipe()  # Not a socket, which /dev/stderr could not open.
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
            path = map(os.path.abspath, sys.path)
            process = subprocess.Popen(
                [sys.executable, "-u", "-c", _BOOT, str(theirs.fileno()), *path],
                env={**os.environ, "PACKCALL_BACKEND": backend},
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
        #: Says how the process died, once it has, and its children and its folder are gone.
        self.gone = asyncio.ensure_future(self._follow(fork_server, setup.folder))

    async def adopt(self, connection: socket.socket, role: int) -> None:
        """Pass a connection's descriptor to the worker."""
        while True:
            try:
                socket.send_fds(self._handoff, [bytes([role])], [connection.fileno()])
                return
            except BlockingIOError:
                await asyncio.sleep(0.01)

    async def stop(self) -> None:
        with contextlib.suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)
        await asyncio.shield(self.gone)

    async def _follow(self, fork_server: ForkServer, folder: str) -> Ended:
        reported = b""
        with contextlib.suppress(ConnectionError):
            while part := await self._loop.sock_recv(self._lifeline, 2 * NUMBER.size):
                reported += part
        numbers = [number for (number,) in NUMBER.iter_unpack(reported)]
        if len(numbers) < 2:  # The fork server died, and the kernel killed its worker.
            fork_server.close()
            for pid in numbers:
                kill_group(pid)
            remove_folder(folder)
            numbers.append(-signal.SIGKILL)
        self._read_output()
        self._loop.remove_reader(self._pipe)
        os.close(self._pipe)
        for connection in self._lifeline, self._handoff, self.link:
            connection.close()
        if not reported:
            return Ended("crashed", "could not be started")
        return _exit_report(numbers[1], self._output.decode(errors="replace"))

    def _read_output(self) -> None:
        with contextlib.suppress(BlockingIOError):
            data = os.read(self._pipe, _PIPE_CAPACITY)
            if not data:
                self._loop.remove_reader(self._pipe)
            self._output = (self._output + data)[-_KEPT_OUTPUT:]
            # One record for all of it: one for each line of a flood would stall the heartbeat.
            if log.isEnabledFor(logging.INFO) and data.strip():
                lines = data.decode(errors="replace").strip("\n").splitlines()
                log.info("worker: %s", "\n    worker: ".join(map(printable, lines)))


def _exit_report(status: int, output: str) -> Ended:
    if status >= 0:
        return Ended("crashed", f"exited with status {status}", None, output)
    name = f"signal {-status}"
    with contextlib.suppress(ValueError):
        name = signal.Signals(-status).name
    return Ended("crashed", f"died of {name}", -status, output)
