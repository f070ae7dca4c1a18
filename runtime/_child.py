"""Starting a child Python, and saying how one ended.

A child imports the same packcall as its parent, with the same binding, and its output is not
buffered, so a crash loses none of it.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from typing import Any

from packcall.ffi import backend

_BOOT = """\
import json, sys
function, args, sys.path[:] = json.loads(sys.argv.pop())
module, name = function.split(":")
getattr(__import__(module, fromlist=[name]), name)(*args)
"""
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_SHOWN_LINES, _SHOWN_CHARACTERS = 6, 600


def start(function: str, *args: object, **options: Any) -> subprocess.Popen[bytes]:
    """Call `module:name` in a new Python. `args` travel as JSON, and `options` are `Popen`'s."""
    return subprocess.Popen(command(function, *args), env=_environment(), **options)


class Forked:
    """A copy of this process that calls a function, as `start` would but with no imports to repeat.

    This process must have only one thread. The copy has a session of its own, and keeps only
    standard error and the descriptor that is the function's argument.
    """

    def __init__(self, function: Callable[[int], object], descriptor: int) -> None:
        self._status: int | None = None
        self._pid = os.fork()
        if self._pid:
            return
        try:
            os.setsid()
            nothing = os.open(os.devnull, os.O_RDWR)
            os.dup2(nothing, 0)
            os.dup2(nothing, 1)
            for each in {*map(int, os.listdir("/dev/fd"))} - {0, 1, 2, descriptor}:
                os.closerange(each, each + 1)  # The listing's own is already closed.
            function(descriptor)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)

    def poll(self, flags: int = os.WNOHANG) -> int | None:
        if self._status is None and (ended := os.waitpid(self._pid, flags))[0]:
            self._status = os.waitstatus_to_exitcode(ended[1])
        return self._status

    def kill(self) -> None:
        if self.poll() is None:
            os.kill(self._pid, signal.SIGKILL)

    def wait(self) -> int | None:
        return self.poll(0)


def command(function: str, *args: object) -> list[str]:
    path = list(map(os.path.abspath, sys.path))
    return [sys.executable, "-u", "-c", _BOOT, json.dumps([function, args, path])]


def run(argv: list[str], timeout: float, stdin: bytes = b"") -> tuple[int, str]:
    """Return a command's status and all that it printed. Raises as `subprocess.run` does."""
    done = subprocess.run(
        argv,
        env=_environment(),
        input=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        timeout=timeout,
        check=False,
    )
    return done.returncode, done.stdout.decode(errors="replace")


def _environment() -> dict[str, str]:
    return {**os.environ, "PACKCALL_BACKEND": backend}


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def adopt_orphans() -> None:
    """Become the parent of every descendant whose own parent dies."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value))


def quoting(output: str) -> str:
    """The end of a process's output, as the end of a message."""
    lines = [line.strip() for line in output.splitlines() if line.strip()][-_SHOWN_LINES:]
    text = "".join(filter(str.isprintable, " | ".join(lines)))[-_SHOWN_CHARACTERS:]
    return f" Its output: {text}" if text else ""


def ending(status: int) -> str:
    """How a child process ended, from its `returncode`."""
    if status >= 0:
        return f"exited with status {status}"
    with contextlib.suppress(ValueError):
        return f"died of {signal.Signals(-status).name}"
    return f"died of signal {-status}"
