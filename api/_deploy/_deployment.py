"""A deploy, as the laptop sees it."""

from __future__ import annotations

import hashlib
import json
import shlex
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, Optional

import msgspec

from packcall._deploy._connection import Connection, log_in
from packcall._deploy._errors import DeployError
from packcall._deploy._settings import ServiceSettings
from packcall._deploy._source import Source, declared_requirements, locate, sha256, source_at
from packcall._deploy._survey import Board, survey
from packcall._deploy._wheels import download, engine_for, requirements_for
from packcall.rpc._client._ssh import INSTALL_DIR, Destination

_AGENT = "_talk", "_unit", "_systemd", "_service", "_releases", "_main"  # Each before its users.
# One line, since the login shell may be any. The request, with its secret, comes on standard input.
_BOOT = (
    "import json, sys; code, request = json.loads(sys.stdin.buffer.readline()); "
    "[exec(compile(text, name, 'exec'), vars(sys.modules.setdefault(name, type(sys)(name)))) "
    "for name, text in code]; sys.modules[code[-1][0]].main(request)"
)


class ServiceOutcome(msgspec.Struct):
    action: Literal["start", "keep", "manual"]
    unit: str
    remedy: Optional[str]  # noqa: UP045  # What is left for the user to do, if it is "manual".


class DoctorOutcome(msgspec.Struct):
    ok: bool
    output: str
    errors: str


class Deployment(msgspec.Struct):
    """What was done, or in a dry run what would be."""

    board: Board
    source: str
    engine: str
    wheels: list[str]
    action: Literal["install", "keep", "switch"]  # "switch" goes back to the previous release.
    release: str
    service: Optional[ServiceOutcome]  # noqa: UP045  # msgspec reads these on Python 3.9.
    doctor: Optional[DoctorOutcome] = None  # noqa: UP045


def deploy(
    destination: Destination,
    *,
    origin: str | None = None,
    python: str | None = None,
    extra: Sequence[str] = (),
    service: ServiceSettings | None = None,
    force: bool = False,
    dry_run: bool = False,
    doctor_options: Sequence[str] = (),
    on_step: Callable[[str], None] = lambda step: None,
) -> Deployment:
    """Without `service`, one that is already there keeps its settings and follows the release."""
    path, secret = locate(origin), service and service.secret()
    with log_in(destination) as connection, tempfile.TemporaryDirectory() as scratch:
        board = survey(connection, python)
        on_step(f"Found {board}")
        source, engine = source_at(path, board), engine_for(board)
        recipe = [board, source.contents(), engine.requirements, sorted(extra)]
        request = {
            "folder": INSTALL_DIR,
            "fingerprint": hashlib.sha256(msgspec.json.encode(recipe)).hexdigest(),
            "engine": engine.module,
            "borrowed": board.coral_packages,
            "service": service and service.options,
            "secret": secret,
            "force": force,
            "dry_run": dry_run,
            "doctor_options": doctor_options,
        }
        wheels: list[Path] = []
        if (result := _ask(connection, board, request, wheels, on_step)) is None:
            wheels = _gather(source, board, extra, Path(scratch), on_step)
            megabytes = sum(wheel.stat().st_size for wheel in wheels) / 2**20
            on_step(f"Installing {len(wheels)} wheels ({megabytes:.1f} MiB)")
            result = _ask(connection, board, request, wheels, on_step)
    assert result
    sent = [wheel.name for wheel in wheels]
    facts = {"board": board, "source": str(source), "engine": engine.reason, "wheels": sent}
    return msgspec.convert(result | facts, Deployment)


def _gather(
    source: Source,
    board: Board,
    extra: Sequence[str],
    scratch: Path,
    on_step: Callable[[str], None],
) -> list[Path]:
    """packcall's wheel, and then the others."""
    on_step(f"Gathering {source}, and what it needs")
    ours = source.wheel(scratch)
    requirements = requirements_for(board, declared_requirements(ours), extra)
    others = download(board, requirements, ours, source.folder, scratch)
    if board.coral_packages and any(each.name.startswith("tflite_runtime-") for each in others):
        raise DeployError(
            "--with would replace the tflite-runtime that came with the board's pycoral, and that "
            "one matches its libedgetpu. Leave it out, or choose a --python without pycoral."
        )
    return [ours, *others]


def _ask(
    connection: Connection,
    board: Board,
    request: dict[str, Any],
    wheels: Sequence[Path],
    on_step: Callable[[str], None],
) -> dict[str, Any] | None:
    folder = Path(__file__).with_name("_agent")
    code = [(f"{__package__}._agent.{n}", (folder / f"{n}.py").read_text("utf-8")) for n in _AGENT]
    listed = [{"name": w.name, "size": w.stat().st_size, "sha256": sha256(w)} for w in wheels]
    text = json.dumps([code, {**request, "wheels": listed}]) + "\n"
    script = "cd / && exec " + shlex.join([board.python, "-IB", "-c", _BOOT])
    last: dict[str, Any] = {}
    for last in connection.ask(script, text, wheels):
        if "step" in last:
            on_step(last["step"])
    if "result" not in last:
        kept = f"\nIt still has release {last['current']}." if last.get("current") else ""
        why = last.get("failure", "the installer gave no answer")
        raise DeployError(f"on {connection.destination}, {why}{kept}")
    result: dict[str, Any] | None = last["result"]
    return result
