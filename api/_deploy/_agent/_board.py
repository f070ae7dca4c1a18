"""The agent's dealings with the laptop, and with the board's programs and files."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MARK = "packcall-deploy: "  # A login script may print lines of its own.
SYSTEM = Path(os.environ.get("PACKCALL_TEST_ROOT") or "/")  # The tests make up a machine.


class Failure(Exception):
    """Its message is for the user."""


def tell(**news: object) -> None:
    """Raises OSError if the laptop has gone."""
    line = f"\n{MARK}{json.dumps(news)}\n".encode()
    while line:
        line = line[os.write(1, line) :]


def run(*command: str | os.PathLike[str], timeout: float = 300, **options: Any) -> str:
    """A program's output. If it fails, a Failure has the end of what it said."""
    name = os.path.basename(command[0])
    try:
        done = subprocess.run(
            command,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=timeout,
            **{"input": "", **options},
        )
    except subprocess.TimeoutExpired:
        raise Failure(f"{name} did not finish in {timeout:.0f} s") from None
    except OSError as error:
        raise Failure(f"{name}: {error.strerror}") from None
    said = done.stderr.strip().splitlines()[-12:]
    if done.returncode < 0:
        said.append(f"{name} died of {signal.Signals(-done.returncode).name}")
    if done.returncode:
        raise Failure("\n".join(said) or f"{name} exited with status {done.returncode}")
    return str(done.stdout)


def write(path: Path, text: str) -> None:
    """Whole or not at all, and never readable by another user."""
    path.parent.mkdir(mode=0o700, exist_ok=True)
    new = path.with_name(f"{path.name}.new")
    with open(new, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(text.encode("latin-1"))
        file.flush()
        os.fsync(file.fileno())
    os.replace(new, path)


@contextlib.contextmanager
def within(seconds: int, complaint: str) -> Iterator[None]:
    def give_up(*_: object) -> None:
        raise Failure(complaint)

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)
