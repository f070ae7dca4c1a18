"""What a check is given, and what it finds. A finding's fields are keys of `doctor --json`."""

from __future__ import annotations

import os
import re
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

import msgspec

from packcall.runtime._system import LOGIN

OK, WARNING, FAULT, SKIPPED = "ok", "warning", "fault", "skipped"


class Finding(msgspec.Struct):
    status: str
    summary: str
    remedy: str = ""  # What to do. Every fault and warning has a remedy.
    check: str = ""

    def plain(self) -> dict[str, str]:
        """A lone surrogate, as from a file's name, would stop it being sent."""
        fields = msgspec.structs.asdict(self).items()
        return {key: text.encode(errors="backslashreplace").decode() for key, text in fields}


def ok(summary: str) -> Finding:
    return Finding(OK, summary)


def skipped(why: str) -> Finding:
    return Finding(SKIPPED, why)


def warning(summary: str, remedy: str) -> Finding:
    return Finding(WARNING, summary, remedy)


def fault(summary: str, remedy: str) -> Finding:
    return Finding(FAULT, summary, remedy)


def explained(status: str, message: object, otherwise: str) -> Finding:
    """Split one of packcall's messages, which say what happened, what to do, then any output."""
    text, *output = re.split(r" (?=(?:Its|Last) output: )", str(message).strip(), maxsplit=1)
    summary, stop, remedy = text.partition(". ")
    return Finding(status, "\n".join([summary + stop.strip(), *output]), remedy or otherwise)


class Case(NamedTuple):
    device: str | None = None  # The Edge TPU that is asked for: "" for any, or None.
    model: str = ""  # The path of a compiled model for the self-test.
    gpu: int | None = None  # The GPU that is asked for.


_PIP_COMMAND = re.compile(
    r"`pip (?:uninstall (?P<old>[\w-]+)(?: && pip )?)?(?:install (?P<new>[^`]+))?`"
)


def for_this_install(remedy: str) -> str:
    """Remedies are written for pip, which a release from `packcall deploy` does not have."""
    deployed = Path(sys.prefix).resolve().parts[-3:-1] == ("packcall", "releases")
    remedy = _PIP_COMMAND.sub(_deploy_command, remedy) if deployed else remedy
    return remedy.replace("deploy USER@HOST", f"deploy {os.environ.get(LOGIN, 'USER@HOST')}")


def _deploy_command(pip: re.Match[str]) -> str:
    """A new release holds only what it is told to, and only the runtime that is named."""
    wanted = [word for word in shlex.split(pip["new"] or "") if not word.startswith("-")]
    options = "".join(f" --with {shlex.quote(each)}" for each in wanted)
    return f"`packcall deploy USER@HOST --force{options}`"
