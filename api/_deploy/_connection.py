"""One login to a board, which every command shares, so that a password is asked for once."""

from __future__ import annotations

import contextlib
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from packcall._deploy._agent._board import MARK
from packcall.rpc._client._ssh import SHARING, SSH_FAILED, Destination
from packcall.rpc._errors import ConnectionLostError, RPCError
from packcall.rpc._text import last_lines

_PLAIN = "-oClearAllForwardings=yes", "-oControlPersist=no", "-oForwardAgent=no", "-oForwardX11=no"


class DeployError(RPCError):
    """The board cannot take packcall, or the attempt failed."""


class Connection:
    def __init__(self, destination: Destination, socket: str) -> None:
        self.destination, self._socket = destination, socket

    def lines(self, script: str, text: str, files: Sequence[Path] = ()) -> Iterator[str]:
        """Run a script on `text` and then the files' bytes, and yield its marked lines."""
        command = self.destination.command(script, "-S", self._socket, *SHARING, *_PLAIN)
        with _running(command) as (ssh, complaints):
            threading.Thread(target=_feed, args=(ssh.stdin, text, files), daemon=True).start()
            assert ssh.stdout
            for line in ssh.stdout:
                if line.startswith(MARK.encode()) and line.endswith(b"\n"):
                    yield line[len(MARK) : -1].decode(errors="surrogateescape")
            if status := ssh.wait():
                said = last_lines(_text(complaints)) or f"exit status {status}"
                if status == SSH_FAILED:
                    raise ConnectionLostError(
                        f"the connection to {self.destination} was lost: {said}\n"
                        "The board finishes or undoes a change by itself. Deploy again."
                    )
                raise DeployError(f"a command failed on {self.destination}: {said}")


@contextlib.contextmanager
def log_in(destination: Destination) -> Iterator[Connection]:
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
            yield Connection(destination, socket)


@contextlib.contextmanager
def _running(command: list[str]) -> Iterator[tuple[subprocess.Popen[bytes], IO[bytes]]]:
    with tempfile.TemporaryFile() as complaints:
        pipe = subprocess.PIPE
        ssh = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=complaints)
        try:
            yield ssh, complaints
        finally:
            ssh.terminate()
            ssh.wait()
            for stream in filter(None, (ssh.stdout, ssh.stdin)):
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
