"""`deploy`, as the laptop sees it."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shlex
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from packcall._arguments import (
    Notice,
    Progress,
    StrPath,
    UsageError,
    as_list,
    check_keywords,
    flag,
    quiet,
    usage,
)
from packcall._deploy._connection import Connection, log_in
from packcall._deploy._errors import DeployError
from packcall._deploy._settings import service_settings
from packcall._deploy._source import Source, declared_requirements, locate, sha256, source_at
from packcall._deploy._survey import Board, survey
from packcall._deploy._wheels import check_requirement, download, engine_for, requirements_for
from packcall.results._setup import Deployment
from packcall.rpc._client._ssh import INSTALL_DIR, Destination

_AGENT = "_talk", "_unit", "_systemd", "_service", "_releases", "_main"  # Each before its users.
# One line, since the login shell may be any. The request, with its secret, comes on standard input.
_BOOT = (
    "import json, sys; code, request = json.loads(sys.stdin.buffer.readline()); "
    "[exec(compile(text, name, 'exec'), vars(sys.modules.setdefault(name, type(sys)(name)))) "
    "for name, text in code]; sys.modules[code[-1][0]].main(request)"
)


def deploy(
    destination: str,
    *,
    from_: StrPath | None = None,
    python: str | None = None,
    with_: str | Sequence[str] = (),
    force: bool = False,
    dry_run: bool = False,
    service: bool = False,
    progress: Progress | None = None,
    **serving: Any,
) -> Deployment:
    """Install or upgrade packcall on a board, through ssh, and run `doctor` there.

    It is safe to repeat, and a failure leaves the old install and its service working.

    Args:
        destination: "[USER@]HOST[:PORT]".
        from_: A checkout, a folder of wheels, or a wheel. By default, where this one came from.
        python: The board's Python to use. By default, python3.
        with_: Requirements to install too, or that pin a dependency.
        force: Make a new release even if nothing has changed.
        dry_run: Return the plan, and change nothing.
        service: Also run `packcall server` from boot, under systemd. Without this, a service that
            is already there keeps its settings and follows the release.
        serving: The service's `tracker`, `key`, `name`, `host`, `port`, `custom_addr`, `tpu`,
            `credentials` and `insecure`, as for `packcall server`.
    """
    check_keywords("deploy", serving, service_settings.__kwdefaults__ or ())
    if serving and not service:
        raise UsageError(f"{flag(next(iter(serving)))} applies only with --service")
    with usage():
        login = Destination.parse(destination)
        extra = list(map(check_requirement, as_list(with_)))
        settings = service_settings(**serving) if service else None

    def on_step(step: str) -> None:
        (progress or quiet)(Notice(step), 0, None)

    path, secret = locate(os.fspath(from_) if from_ else None), settings and settings.secret()
    with log_in(login) as connection, tempfile.TemporaryDirectory() as scratch:
        board = survey(connection, python)
        on_step(f"Found {board}")
        source, engine = source_at(path, board), engine_for(board)
        recipe = [board, source.contents(), engine.requirements, sorted(extra)]
        request = {
            "folder": INSTALL_DIR,
            "fingerprint": hashlib.sha256(msgspec.json.encode(recipe)).hexdigest(),
            "engine": engine.module,
            "borrowed": board.coral_packages,
            "service": settings and settings.options,
            "secret": secret,
            "force": force,
            "dry_run": dry_run,
        }
        wheels: list[Path] = []
        if (result := _ask(connection, board, request, wheels, on_step)) is None:
            wheels = _gather(source, board, extra, Path(scratch), on_step)
            megabytes = sum(wheel.stat().st_size for wheel in wheels) / 2**20
            on_step(f"Installing {len(wheels)} wheels ({megabytes:.1f} MiB)")
            result = _ask(connection, board, request, wheels, on_step)
    assert result
    doctor = result.pop("doctor", None)
    left = [] if dry_run else _left_to_do(result["service"], doctor)
    known = {
        "destination": str(login),
        "dry_run": dry_run,
        "ok": not left,
        "board": msgspec.to_builtins(board),
        "source": str(source),
        "engine": engine.reason,
        "wheels": [wheel.name for wheel in wheels],
        "doctor": None,
        "left_to_do": left,
    }
    with contextlib.suppress(ValueError):  # It crashed, and `left_to_do` says so.
        known["doctor"] = doctor and json.loads(doctor["output"])
    return msgspec.convert(result | known, Deployment)


def _left_to_do(service: dict[str, Any] | None, doctor: dict[str, Any]) -> list[str]:
    left = [service["remedy"]] if service and service["remedy"] else []
    return left + [f"doctor did not pass. {doctor['errors']}".strip()] * (not doctor["ok"])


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
