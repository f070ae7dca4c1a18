"""The process that forks workers and clears up after them.

It has imported packcall and nothing else, so a worker starts in milliseconds and in the same state
every time. It runs no user code, so it can always act: when the supervisor closes a worker's
lifeline socket, by choice or by dying, it kills the worker and all that descends from it, and
removes the session's folder. It has one worker at a time.

A request is a `Setup` as JSON, with four descriptors. The answer is three numbers on the lifeline:
the worker's process id, its exit status once it has died, and 0 once nothing is left of it.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import json
import os
import select
import shutil
import signal
import socket
import struct
import subprocess
import sys
import traceback
from pathlib import Path
from typing import NoReturn

from packcall.rpc._errors import AuthenticationError
from packcall.rpc._worker._worker import Setup, server_context, work
from packcall.runtime import _child, _system

NUMBER = struct.Struct("<i")

# Apple's frameworks, such as Metal, may abort in a process that has forked and not called exec.
_STARTS_AFRESH = sys.platform == "darwin"
_SETUP = "PACKCALL_WORKER_SETUP"
_MAX_REQUEST = 1 << 16
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


#: A fork server that was made before any supervisor, with the socket for its requests.
early: list[tuple[_child.Forked, socket.socket]] = []


def fork_early() -> None:
    """Make the first supervisor's fork server now, which saves it starting another Python."""
    ours, theirs = socket.socketpair()
    with theirs:
        early.append((_child.Forked(_main_unbuffered, theirs.fileno()), ours))


def _main_unbuffered(descriptor: int) -> None:
    """Do as `python -u` does to C's output, or a worker's crash would lose what it last printed."""
    if not _STARTS_AFRESH:
        libc = ctypes.CDLL(None)
        libc.setbuf(ctypes.c_void_p.in_dll(libc, "stdout"), None)
    main(descriptor)


def main(descriptor: int) -> None:
    for stop in _STOP_SIGNALS:  # A service manager sends these to every process at once.
        signal.signal(stop, signal.SIG_IGN)
    _child.adopt_orphans()
    _system.build()  # Each worker inherits the answer, which is then that of the code it runs.
    gc.freeze()  # A worker's collector then leaves the shared pages untouched.
    with socket.socket(fileno=descriptor) as requests:
        while True:
            request, descriptors, _, _ = socket.recv_fds(requests, _MAX_REQUEST, 4)
            if not request:
                return
            setup = Setup(*json.loads(request))
            with contextlib.suppress(AuthenticationError):  # The worker tries again, and says why.
                server_context(setup.credentials)
            _run_worker(requests, setup, *descriptors)


def _run_worker(
    requests: socket.socket, setup: Setup, lifeline: int, link: int, handoff: int, output: int
) -> None:
    pid = os.fork()
    if pid == 0:
        requests.close()
        os.close(lifeline)
        _become_worker(setup, link, handoff, output)
    for descriptor in link, handoff, output:
        os.close(descriptor)
    _send(lifeline, pid)
    _send(lifeline, _wait(pid, lifeline))
    kill_group(pid)
    _kill_orphans()
    remove_folder(setup.folder)
    _send(lifeline, 0)
    os.close(lifeline)


def _become_worker(setup: Setup, link: int, handoff: int, output: int) -> NoReturn:
    try:
        os.setsid()
        _child.die_with_parent()
        for stop in _STOP_SIGNALS:
            signal.signal(stop, signal.SIG_DFL)
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.close(output)
        if _STARTS_AFRESH:  # The ticket stays out of the arguments, which every user can read.
            command = _child.command(f"{__name__}:_work_afresh", link, handoff)
            os.execve(command[0], command, {**os.environ, _SETUP: json.dumps(setup)})
        _work(setup, link, handoff)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _work_afresh(link: int, handoff: int) -> None:
    _work(Setup(*json.loads(os.environ.pop(_SETUP))), link, handoff)


def _work(setup: Setup, link: int, handoff: int) -> None:
    for descriptor in link, handoff:
        os.set_inheritable(descriptor, False)
    work(setup, socket.socket(fileno=link), socket.socket(fileno=handoff))


def _wait(worker: int, lifeline: int) -> int:
    """Wait for the worker to die, killing it if the lifeline closes. Return its exit status."""
    woken, waker = socket.socketpair()
    waker.setblocking(False)
    with woken, waker:
        signal.set_wakeup_fd(waker.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)  # Orphans of the worker's end up here too.
            if pid == worker:
                break
            if pid == 0:
                if lifeline in select.select([lifeline, woken.fileno()], [], [])[0]:
                    os.kill(worker, signal.SIGKILL)
                    _, status = os.waitpid(worker, 0)
                    break
                woken.recv(4096)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.set_wakeup_fd(-1)
    return os.waitstatus_to_exitcode(status)


def kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def remove_folder(folder: str) -> None:
    """The session may have left folders that are read-only, or too deep for Python to walk."""
    with contextlib.suppress(RecursionError):
        shutil.rmtree(folder, ignore_errors=True)
    for command in ["chmod", "-R", "--", "u+rwX"], ["rm", "-rf", "--"]:
        if os.path.isdir(folder) and not os.path.islink(folder):
            with contextlib.suppress(OSError):
                subprocess.run([*command, folder], check=False)


def _kill_orphans() -> None:
    """Kill the descendants that left the worker's group. Each death may orphan more of them."""
    with contextlib.suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                if not sum(map(_kill_if_child, Path("/proc").glob("[0-9]*"))):
                    return  # Those that remain belong to another user.
                os.wait()


def _kill_if_child(process: Path) -> bool:
    with contextlib.suppress(OSError):
        parent = (process / "stat").read_bytes().rpartition(b")")[2].split()[1]
        if int(parent) == os.getpid():
            os.kill(int(process.name), signal.SIGKILL)
            return True
    return False


def _send(lifeline: int, number: int) -> None:
    with contextlib.suppress(ConnectionError):  # The supervisor is dead.
        os.write(lifeline, NUMBER.pack(number))
