"""How the servers of one machine take turns with the ssh logins that start a server of their own.

A login has the machine alone. Servers do not exclude each other, as each is a board of its own.
There are two lock files, which every user shares. A side locks its own, and only then looks at the
other's, so the two can never both go ahead:

    servers   Each server that has a session, or has promised one, locks it shared.
    logins    One login locks it exclusively, from when it is first in line until its session ends.

A login that waits therefore keeps servers from starting another session, and a busy queue cannot
starve it. The kernel frees the locks of a process that dies, so none is ever stale.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import io
import os
import stat
import time
from pathlib import Path

import msgspec

from packcall.rpc._errors import RPCError
from packcall.rpc._log import log
from packcall.rpc._text import printable
from packcall.rpc._wire._lab_messages import MAX_HOLDER, Holder
from packcall.rpc._wire._sockets import keep_from_children
from packcall.runtime._system import is_android, root

_MAX_RECORD = 4096


class Rival(msgspec.Struct):
    """Whoever has the machine. A lock's holder writes this in the file, for others to show."""

    holder: Holder
    since: float  # This is by the monotonic clock, which all processes share.

    @property
    def held_secs(self) -> float:
        return max(0.0, time.monotonic() - self.since)


class Turn:
    """A private worker's turn, which it takes with nobody."""

    def take(self, holder: str) -> Rival | None:
        """Take the machine for `holder`, or else return who has it. This may be repeated."""
        return None

    def rival(self) -> Rival | None:
        """Return who keeps this from taking the machine, if a tracker should be told."""
        return None

    def give_back(self) -> None:
        """Free the machine, if this has it."""


class ServerTurn(Turn):
    """If a lock file cannot be used, a server goes on, and it is logins that fail."""

    def __init__(self) -> None:
        self._servers, self._logins = _LockFile("servers"), _LockFile("logins")
        self._has_warned = False

    def take(self, holder: str) -> Rival | None:
        try:
            rival = self._servers.lock(fcntl.LOCK_SH)
        except RPCError as error:
            if not self._has_warned:
                log.warning("%s", error)
            self._has_warned = True
            return None
        if rival := self.rival() or rival:
            self.give_back()
            return rival
        self._servers.sign(holder)
        return None

    def rival(self) -> Rival | None:
        with contextlib.suppress(RPCError):
            return self._logins.probe(fcntl.LOCK_SH)
        return None

    def give_back(self) -> None:
        self._servers.unlock()


class LoginTurn(Turn):
    """After a `take` that fails, this may still be first in line, until `give_back`."""

    def __init__(self) -> None:
        self._servers, self._logins = _LockFile("servers"), _LockFile("logins")
        self._has_machine = False

    def take(self, holder: str) -> Rival | None:
        if self._has_machine:
            return None
        if rival := self._logins.lock(fcntl.LOCK_EX):
            return rival
        self._logins.sign(f"{holder} through {'adb' if is_android() else 'ssh'}")
        rival = self._servers.probe(fcntl.LOCK_EX)
        self._has_machine = rival is None
        return rival

    def give_back(self) -> None:
        self._has_machine = False
        self._logins.unlock()


class _LockFile:
    """The file is open only while it is locked, so it does no harm if it is deleted in between."""

    def __init__(self, name: str) -> None:
        # The folder must be the same for every user, so neither TMPDIR nor our own rights count.
        folder = root() / "run/lock"
        if is_android():  # It has no such folder, and only the shell's user runs packcall.
            folder = Path.home()
        elif not (folder.is_dir() and folder.stat().st_mode & stat.S_IWOTH):
            folder = root() / "tmp"
        self._path = folder / f"packcall-{name}"
        self._file: io.FileIO | None = None
        self._record = b""

    def lock(self, mode: int) -> Rival | None:
        """Lock the file, or else return who has locked it."""
        if self._file:
            return None
        try:
            with contextlib.ExitStack() as cleanup:
                file = cleanup.enter_context(keep_from_children(_open_for_everyone(self._path)))
                try:
                    fcntl.flock(file, mode | fcntl.LOCK_NB)
                except BlockingIOError:
                    return _read_rival(file)
                cleanup.pop_all()
        except OSError as error:
            raise RPCError(
                f"ssh logins cannot take turns with this machine's servers, as {self._path} "
                f"cannot be locked: {error.strerror}. Every user must be able to write that file."
            ) from None
        self._file = file
        return None

    def probe(self, mode: int) -> Rival | None:
        """Return who would keep this from locking the file."""
        rival = self.lock(mode)
        self.unlock()
        return rival

    def sign(self, holder: str) -> None:
        assert self._file
        self._record = msgspec.json.encode(Rival(holder[:MAX_HOLDER], time.monotonic())) + b"\n"
        with contextlib.suppress(OSError):  # On a full disk, the lock still holds.
            os.pwrite(self._file.fileno(), self._record, 0)

    def unlock(self) -> None:
        file, record, self._file, self._record = self._file, self._record, None, b""
        if file:
            with file, contextlib.suppress(OSError):
                # Another server may still hold the lock, and its session must not get our name.
                if record and os.pread(file.fileno(), len(record), 0) == record:
                    file.truncate(0)


def _open_for_everyone(path: Path) -> io.FileIO:
    """Open a file in a folder where anyone may have put a link to one of ours."""
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL)
        os.fchmod(descriptor, 0o666)
    except FileExistsError:  # In a sticky folder, O_CREAT is refused on another user's file.
        descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode) or status.st_nlink > 1:
        os.close(descriptor)
        raise OSError(errno.EINVAL, "It is not a plain file")
    return io.FileIO(descriptor, "r+")


def _read_rival(file: io.FileIO) -> Rival:
    record = os.pread(file.fileno(), _MAX_RECORD, 0).partition(b"\n")[0]
    try:
        rival = msgspec.json.decode(record, type=Rival)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return Rival("another session", time.monotonic())
    return Rival(printable(rival.holder)[:MAX_HOLDER], rival.since)
