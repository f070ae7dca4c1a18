"""A real `packcall server` on loopback, and the means to see what it holds."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from packcall import rpc

TESTS = Path(__file__).parents[1]


class Board:
    """Its temporary files, its cache and its log are all under `folder`."""

    def __init__(self, folder, *options, prefix=(), name="pi4-a", python=sys.executable):
        self.tmp, self.cache, self._log = folder / "tmp", folder / "cache", folder / "log"
        self.tmp.mkdir()
        command = [*prefix, python, "-m", "packcall", "server", "--port=0", "--json"]
        command += [f"--name={name}", f"--cache-dir={self.cache}"]
        command += ["--import=support.board_functions", *map(str, options)]
        with self._log.open("wb") as log:
            self._child = subprocess.Popen(
                command,
                cwd=TESTS,
                env={**os.environ, "TMPDIR": str(self.tmp)},
                stdout=subprocess.PIPE,
                stderr=log,
            )
        line = self._child.stdout.readline()
        assert line, self.log()
        where = json.loads(line)
        self.port = where["port"]
        self.supervisor = psutil.Process(where["pid"])

    def connect(self, **options):
        return rpc.connect("127.0.0.1", self.port, **options)

    def processes(self):
        return [self.supervisor, *self.supervisor.children(recursive=True)]

    def footprint(self):
        """The memory and descriptors of the processes that outlast a session, once it is idle."""
        (fork_server,) = self.supervisor.children()
        eventually(lambda: any(spare.num_threads() > 1 for spare in fork_server.children()))
        eventually(lambda: fork_server.status() == psutil.STATUS_SLEEPING)
        lasting = self.supervisor, fork_server
        memory = sum(each.memory_info().rss for each in lasting)
        return memory, sum(each.num_fds() for each in lasting)

    def log(self):
        return self._log.read_text()

    def wait(self):
        return self._child.wait(20)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._child, contextlib.suppress(psutil.NoSuchProcess):
            self.supervisor.terminate()
            self.supervisor.resume()


def churn(board, count):
    """Run sessions one after another. Every tenth crashes."""
    for number in range(count):
        with board.connect() as remote:
            if number % 10:
                assert remote.get_function("board.echo")(number) == number
            else:
                with pytest.raises(rpc.WorkerCrashedError):
                    remote.get_function("board.crash")("segfault")


def signal_all(processes, number):
    """Any of a board's processes may have ended since they were listed."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def is_gone(process):
    """In a container, nothing may reap an orphan."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def peak_memory(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) << 10


def reset_peak_memory(process):
    """Return the new peak, which is what the process holds now."""
    Path(f"/proc/{process.pid}/clear_refs").write_text("5")
    return peak_memory(process)


def eventually(condition, within=20):
    """For what has no event to wait on, such as the end of a process that is not our child."""
    deadline = time.monotonic() + within
    while not (result := condition()):
        assert time.monotonic() < deadline, f"it did not happen within {within} s"
        time.sleep(0.005)
    return result


@contextlib.contextmanager
def within(seconds):
    start = time.monotonic()
    yield
    assert time.monotonic() - start < seconds
