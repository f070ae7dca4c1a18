"""One process for each TPU: on USB, a second one can kill the first.

The lock is a POSIX record lock on a file that every user may write, where the holder leaves its
name. The kernel frees it when the holder dies, and a forked child does not inherit it. Closing any
descriptor of the file would free it too, so a process opens the file once and counts its uses.
"""

from __future__ import annotations

import collections
import contextlib
import errno
import os
import pwd
import stat
import sys
import threading
import time
from pathlib import Path
from urllib.parse import quote

from packcall.ffi import DeviceUnavailableError
from packcall.runtime._targets._devices import Tpu, outsider

_FLAGS = os.O_NOFOLLOW | os.O_NONBLOCK
_HELD = errno.EACCES, errno.EAGAIN

_mutex = threading.RLock()
_descriptors: dict[str, int] = {}
_uses: collections.Counter[str] = collections.Counter()


class BusyError(DeviceUnavailableError):
    """Another process has the TPU."""


def acquire(tpu: Tpu) -> None:
    with _mutex:
        if not _uses[tpu.path]:
            _descriptors[tpu.path] = _take(tpu)
        _uses[tpu.path] += 1


def release(tpu: Tpu) -> None:
    with _mutex:
        _uses[tpu.path] -= 1
        if not _uses[tpu.path]:
            os.close(_descriptors.pop(tpu.path))


def holder(tpu: Tpu) -> str | None:
    """Who has a TPU, such as "alice's process 4242 (detect.py), since 09:30"; or None."""
    with _mutex, contextlib.suppress(OSError):
        if _uses[tpu.path]:
            return _signature(_descriptors[tpu.path])
        descriptor = os.open(lock_file(tpu), os.O_RDONLY | _FLAGS)
        try:
            os.lockf(descriptor, os.F_TEST, 0)
        except OSError as error:
            if error.errno in _HELD:
                return _signature(descriptor)
        finally:
            os.close(descriptor)
    return outsider(tpu)


def lock_file(tpu: Tpu) -> Path:
    """The folder must be the same for every user, so neither TMPDIR nor our own rights count."""
    folder = Path("/run/lock")
    if not (folder.is_dir() and folder.stat().st_mode & stat.S_IWOTH):
        folder = Path("/tmp")
    return folder / f"packcall-edgetpu-{quote(tpu.path, safe='')[-200:]}"


def _take(tpu: Tpu) -> int:
    path = lock_file(tpu)
    with contextlib.ExitStack() as cleanup:
        try:
            descriptor = _open(path)
            cleanup.callback(os.close, descriptor)
            other = outsider(tpu) if _try_lock(descriptor) else _signature(descriptor)
            if not other:
                os.ftruncate(descriptor, 0)
                os.pwrite(descriptor, _this_process().encode(errors="replace"), 0)
                cleanup.pop_all()
                return descriptor
        except OSError as error:
            raise DeviceUnavailableError(
                f"cannot lock the Edge TPU {tpu.name} with {path}: {error.strerror}. Every user "
                "of the TPU must be able to write that file."
            ) from None
    raise BusyError(f"the Edge TPU {tpu.name} is held by {other}.")


def _open(path: Path) -> int:
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL)
    except FileExistsError:  # In a sticky folder, O_CREAT is refused on another user's file.
        return os.open(path, os.O_RDWR | _FLAGS)
    os.fchmod(descriptor, 0o666)
    return descriptor


def _try_lock(descriptor: int) -> bool:
    try:
        os.lockf(descriptor, os.F_TLOCK, 0)
    except OSError as error:
        if error.errno not in _HELD:
            raise
        return False
    return True


def _signature(descriptor: int) -> str:
    text = os.pread(descriptor, 200, 0).decode(errors="replace")
    return "".join(filter(str.isprintable, text)) or "another process"


def _this_process() -> str:
    user = f"user {os.geteuid()}"
    with contextlib.suppress(KeyError):
        user = pwd.getpwuid(os.geteuid()).pw_name
    script = Path(sys.argv[0]).name if sys.argv else ""
    program = "python" if script in ("", "-", "-c") else script[:60]
    return f"{user}'s process {os.getpid()} ({program}), since {time.strftime('%F %T')}"


def _forget_in_child() -> None:
    global _mutex
    _mutex = threading.RLock()
    _uses.clear()
    while _descriptors:
        os.close(_descriptors.popitem()[1])


os.register_at_fork(after_in_child=_forget_in_child)
