"""A real `packcall tracker` on loopback, and real boards that register with it."""

import contextlib
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from packcall import rpc
from support.boards import Board, eventually

ENVIRONMENT = "PACKCALL_TRACKER", "TVM_TRACKER_HOST", "TVM_TRACKER_PORT", "PACKCALL_CREDENTIALS"


class Lab:
    """`options` are the tracker's. It keeps its port when it is started again.

    Leaving the `with` block stops the tracker and every board, frozen or not.
    """

    def __init__(self, folder, *options, credentials=None, python=sys.executable):
        self.port = 0
        #: The latest board of each name.
        self.boards = {}
        self._folder = folder
        self.python = python
        self._log = folder / "tracker.log"
        self._credentials = credentials
        self._shared = [f"--credentials={credentials}"] if credentials else []
        self._options = [*map(str, options), *self._shared]
        self._cleanup = contextlib.ExitStack()
        self._child = None
        self.start()

    @property
    def address(self):
        return f"127.0.0.1:{self.port}"

    def start(self):
        """Start the tracker, unless it is running."""
        if self._child and self._child.poll() is None:
            return
        command = [self.python, "-m", "packcall", "tracker", f"--port={self.port}", "--json"]
        with self._log.open("ab") as log:
            self._child = subprocess.Popen(
                [*command, *self._options], stdout=subprocess.PIPE, stderr=log
            )
        with self._child.stdout as out:
            line = out.readline()
        assert line, self.log()
        self.port = json.loads(line)["port"]
        self.tracker = psutil.Process(self._child.pid)

    def kill(self):
        self._child.kill()
        self._child.wait()

    def restart(self):
        self.kill()
        self.start()

    def freeze(self):
        self.tracker.suspend()
        eventually(lambda: self.tracker.status() == psutil.STATUS_STOPPED)

    def thaw(self):
        self.tracker.resume()

    def add_board(self, name, key="coral", *options, wait=True, python=sys.executable):
        """Start a server with these further options and, if `wait`, see it registered."""
        folder = Path(tempfile.mkdtemp(prefix="board-", dir=self._folder))
        options = f"--tracker={self.address}", f"--key={key}", *self._shared, *options
        board = self._cleanup.enter_context(Board(folder, *options, name=name, python=python))
        self.boards[name] = board
        if wait:
            moved = any("--custom-addr" in str(option) for option in options)
            field, value = ("name", name) if moved else ("port", board.port)
            eventually(lambda: any(getattr(each, field) == value for each in self.summary().boards))
        return board

    def add_boards(self, *names, key="coral", options=()):
        """Start several at once."""
        with ThreadPoolExecutor() as pool:
            return list(pool.map(lambda name: self.add_board(name, key, *options), names))

    def connect(self, **options):
        options = {"credentials": self._credentials, **options}
        return rpc.connect_tracker("127.0.0.1", self.port, **options)

    def summary(self):
        return self.connect().summary()

    def states(self):
        """Each registered board's state, by name."""
        return {board.name: board.state for board in self.summary().boards}

    def await_free(self, *names):
        eventually(lambda: {(name, "free") for name in names} <= self.states().items())

    def await_waiters(self, count):
        eventually(lambda: len(self.summary().waiters) == count)

    def log(self):
        return self._log.read_text()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        try:
            self._cleanup.close()
        finally:
            self.kill()
