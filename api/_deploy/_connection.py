"""One login to a board, which every command shares, so that a password is asked for once."""

from __future__ import annotations

import contextlib
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO

from packcall._deploy._agent._board import MARK
from packcall.rpc._client._adb import Phone
from packcall.rpc._client._ssh import SHARING, SSH_FAILED, Destination
from packcall.rpc._errors import ConnectionLostError, RPCError
from packcall.rpc._text import last_lines

_PLAIN = "-oClearAllForwardings=yes", "-oControlPersist=no", "-oForwardAgent=no", "-oForwardX11=no"


class DeployError(RPCError):
    """The board cannot take packcall, or the attempt failed."""


class Connection:
    """`command` gives the arguments that run a script on the board."""

    def __init__(
        self, destination: Destination | Phone, command: Callable[[str], list[str]]
    ) -> None:
        self.destination, self._command = destination, command

    def lines(self, script: str, text: str, files: Sequence[Path] = ()) -> Iterator[str]:
        """Run a script on `text` and then the files' bytes, and yield its marked lines."""
        with _running(self._command(script)) as (shell, complaints):
            threading.Thread(target=_feed, args=(shell.stdin, text, files), daemon=True).start()
            assert shell.stdout
            for line in shell.stdout:
                if line.startswith(MARK.encode()) and line.endswith(b"\n"):
                    yield line[len(MARK) : -1].decode(errors="surrogateescape")
            status = shell.wait()
            said = last_lines(_text(complaints)) or f"exit status {status}"
        # If the phone goes, adb's exit status may be 0.
        gone = isinstance(self.destination, Phone) and self.destination.why_lost()
        if gone or status == SSH_FAILED:
            raise ConnectionLostError(
                f"the connection to {self.destination} was lost: {gone or said}\n"
                "The board finishes or undoes a change by itself. Deploy again."
            )
        if status:
            raise DeployError(f"a command failed on {self.destination}: {said}")


@contextlib.contextmanager
def log_in(destination: Destination | Phone) -> Iterator[Connection]:
    if isinstance(destination, Phone):
        phone = destination.find()
        yield Connection(phone, phone.command)
        return
    # $TMPDIR may be too long for a socket's name. The master ends with its input, so with us.
    with tempfile.TemporaryDirectory(prefix="packcall-", dir="/tmp") as folder:
        socket = f"{folder}/ssh"
        script = f"echo {MARK}; exec cat"
        command = destination.command(script, "-oControlMaster=yes", "-S", socket, *_PLAIN)
        with _running(command) as (master, complaints):
            assert master.stdout
            if not any(MARK.strip().encode() in line for line in master.stdout):
                master.wait()
                raise destination.unreachable(_text(complaints))
            shared = "-S", socket, *SHARING, *_PLAIN
            yield Connection(destination, lambda script: destination.command(script, *shared))


@contextlib.contextmanager
def _running(command: list[str]) -> Iterator[tuple[subprocess.Popen[bytes], IO[bytes]]]:
    with tempfile.TemporaryFile() as complaints:
        pipe = subprocess.PIPE
        shell = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=complaints)
        try:
            yield shell, complaints
        finally:
            shell.terminate()
            shell.wait()
            for stream in filter(None, (shell.stdout, shell.stdin)):
                with contextlib.suppress(OSError):
                    stream.close()


def _feed(pipe: IO[bytes], text: str, files: Sequence[Path]) -> None:
    with contextlib.suppress(OSError, ValueError), pipe:  # The board says why it stopped reading.
        pipe.write(text.encode(errors="surrogateescape"))
        pipe.flush()
        for path in files:
            with path.open("rb") as file:
                shutil.copyfileobj(file, pipe)


def _text(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")
