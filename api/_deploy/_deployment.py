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
from packcall._deploy import _python
from packcall._deploy._agent._unit import render, with_credentials
from packcall._deploy._choice import Choice, Choices, Runtime, check_pins, choose, name_of
from packcall._deploy._connection import Connection, log_in
from packcall._deploy._errors import DeployError
from packcall._deploy._settings import service_settings
from packcall._deploy._source import (
    Source,
    cython_pythons,
    declared_requirements,
    locate,
    source_at,
)
from packcall._deploy._survey import Board, Survey, dotted, pythons_on, survey
from packcall._deploy._wheels import check_requirement, download, requirements_for, trim
from packcall._files import sha256_of
from packcall.results._setup import Deployment
from packcall.rpc._client._ssh import INSTALL_DIR, Destination

_AGENT = "_talk", "_unit", "_systemd", "_service", "_releases", "_main"  # Each before its users.
_OLDEST_PYTHON_OF_FURTHER_RUNTIMES = 3, 10, 0  # TVM has no wheel for an older one.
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
    python: StrPath | None = None,
    with_: str | Sequence[str] = (),
    forget: bool = False,
    force: bool = False,
    dry_run: bool = False,
    service: bool = False,
    sudo_password: str | Callable[[], str] | None = None,
    progress: Progress | None = None,
    **serving: Any,
) -> Deployment:
    """Install or upgrade packcall on a board, through ssh, and run `doctor` there.

    It is safe to repeat, and a failure leaves the old install and its service working.

    Args:
        destination: "[USER@]HOST[:PORT]".
        from_: A checkout, a folder of wheels, or a wheel. By default, where this one came from.
        python: A Python on the board, or a .tar.gz of one here. By default, one of the board's
            that suits its runtime, or else one from conda-forge. The board remembers it.
        with_: Requirements to install too, or that pin a dependency. The board remembers them.
        forget: Drop the `python` and `with_` of earlier deploys.
        force: Make a new release even if nothing has changed.
        dry_run: Return the plan, and change nothing.
        service: Also run `packcall server` from boot, under systemd. Without this, a service that
            is already there keeps its settings and follows the release.
        sudo_password: The password, or a function that is called for it if the service must
            change and the board's sudo asks. By default, $PACKCALL_SUDO_PASSWORD.
        serving: The service's `tracker`, `key`, `name`, `host`, `port`, `custom_addr`, `tpu`,
            `credentials` and `insecure`, as for `packcall server`.
    """
    check_keywords("deploy", serving, service_settings.__kwdefaults__ or ())
    if serving and not service:
        raise UsageError(f"{flag(next(iter(serving)))} applies only with --service")
    with usage():
        login = Destination.parse(destination)
        extra = list(map(check_requirement, as_list(with_)))
        check_pins(extra)
        settings = service_settings(**serving) if service else None
    named = os.fspath(python or "")
    archive = _python.from_file(Path(named).expanduser()) if _python.is_archive(named) else None
    sudo_password = sudo_password or os.environ.get("PACKCALL_SUDO_PASSWORD")

    def on_step(step: str) -> None:
        (progress or quiet)(Notice(step), 0, None)

    path, secret = locate(os.fspath(from_) if from_ else None), settings and settings.secret()
    with log_in(login) as connection, tempfile.TemporaryDirectory() as scratch:
        found = survey(connection)
        on_step(f"Found {found.board}")
        choices = (Choices() if forget else _remembered(found)).updated(named, extra)
        if kept := _remembered_flags(choices, named, extra):
            on_step(f"Keeping {kept} from an earlier deploy")
        pythons = [] if archive else pythons_on(connection, found.board, choices.python)
        choice = choose(found, pythons, choices, archive, cython_pythons(path, found.board.machine))
        board, source = choice.board, source_at(path, choice.board)
        recipe = [msgspec.to_builtins(board), source.contents(), choice.runtimes]
        request = {
            "folder": INSTALL_DIR,
            "fingerprint": hashlib.sha256(json.dumps(recipe).encode()).hexdigest(),
            "modules": [each.module for each in choice.runtimes if each.module],
            "formats": [each.format for each in choice.runtimes if each.format],
            "borrowed": board.coral_packages,
            "choices": {
                "python": board.python if archive else choices.python,
                "extra": choices.extra,
            },
            "service": settings and settings.options,
            "secret": secret,
            "has_password": bool(sudo_password),
            "password": None,
            "force": force,
            "dry_run": dry_run,
        }
        wheels: list[Path] = []
        missing = (
            choice.portable
            if choice.portable and choice.portable.name not in found.brought
            else None
        )
        if missing and not dry_run:
            _bring(connection, missing, on_step)
        if missing and dry_run:
            result = _plan_without_python(found, request)
        else:
            while need := (result := _ask(connection, board, request, wheels, on_step)).get("need"):
                if need == "password":
                    answer = sudo_password() if callable(sudo_password) else sudo_password
                    request.update(password=answer, has_password=False)
                else:
                    wheels = _gather(source, choice, Path(scratch), on_step)
                    megabytes = sum(wheel.stat().st_size for wheel in wheels) / 2**20
                    on_step(f"Installing {len(wheels)} wheels ({megabytes:.1f} MiB)")
    doctor = result.pop("doctor", None)
    left = [] if dry_run else _left_to_do(result["service"], doctor)
    known = {
        "destination": str(login),
        "dry_run": dry_run,
        "ok": not left,
        "board": msgspec.to_builtins(board),
        "source": str(source),
        "python": f"{dotted(board.python_version)}, {choice.python_reason}",
        "engine": choice.runtime_reason,
        "requirements": choices.extra,
        "wheels": [wheel.name for wheel in wheels],
        "doctor": None,
        "left_to_do": left,
    }
    with contextlib.suppress(ValueError):  # It crashed, and `left_to_do` says so.
        known["doctor"] = doctor and json.loads(doctor["output"]) | {"board": str(login)}
    return msgspec.convert(result | known, Deployment)


def _remembered(found: Survey) -> Choices:
    try:
        return msgspec.json.decode(found.remembered or "{}", type=Choices)
    except msgspec.DecodeError:
        raise DeployError(f"{found.root}/choices.json is damaged. Deploy with --forget.") from None


def _remembered_flags(choices: Choices, python: str, extra: Sequence[str]) -> str:
    words = ["--python", choices.python] if choices.python != python else []
    return shlex.join(words + [w for x in choices.extra if x not in extra for w in ("--with", x)])


def _bring(
    connection: Connection, python: _python.Portable, on_step: Callable[[str], None]
) -> None:
    if not python.archive.exists():
        on_step(f"Downloading Python {dotted(python.version)} from conda-forge")
        _python.fetch(python)
    on_step(f"Sending {python.archive} ({python.archive.stat().st_size / 2**20:.1f} MiB)")
    _python.send(connection, python)


def _plan_without_python(found: Survey, request: dict[str, Any]) -> dict[str, Any]:
    """The agent cannot run there yet, so this leaves out what only it would find."""
    root, service = Path(found.root), None
    release = root / "releases" / "NEW"
    if request["service"]:
        unit = render(
            release, with_credentials(root, request["service"], request["secret"]), found.uid
        )
        action = "start" if found.has_systemd else "manual"
        service = {"action": action, "unit": unit, "remedy": None}
    return {"action": "install", "release": str(release), "service": service}


def _left_to_do(service: dict[str, Any] | None, doctor: dict[str, Any]) -> list[str]:
    left = [service["remedy"]] if service and service["remedy"] else []
    return left + [f"doctor did not pass. {doctor['errors']}".strip()] * (not doctor["ok"])


def _gather(
    source: Source, choice: Choice, scratch: Path, on_step: Callable[[str], None]
) -> list[Path]:
    """packcall's wheel, and then the others."""
    on_step(f"Gathering {source}, and what it needs")
    board, ours = choice.board, source.wheel(scratch)
    wanted = requirements_for(board, declared_requirements(ours))
    wanted += [
        each for runtime in choice.runtimes if not runtime.files for each in runtime.requirements
    ]
    others = download(board, wanted, ours, source.folder, scratch / "wheels")
    _check_one_runtime(choice, others)
    for runtime in choice.runtimes:
        if runtime.files:
            others += _libraries(runtime, board, ours, source.folder, scratch)
    return [ours, *others]


def _libraries(
    runtime: Runtime, board: Board, ours: Path, folder: Path | None, scratch: Path
) -> list[Path]:
    """A runtime's wheels, cut down to its C libraries, which need not suit the board's Python.

    Their other dependencies are not sent, and need not exist. So each package is resolved alone,
    within what those before it require of it.
    """
    version = max(board.python_version, _OLDEST_PYTHON_OF_FURTHER_RUNTIMES)
    stand_in = msgspec.structs.replace(board, python_version=version)
    requirements = list(runtime.requirements)
    wheels: list[Path] = []
    for name in dict.fromkeys(map(name_of, runtime.requirements)):
        wanted = [each for each in requirements if name_of(each) == name]
        wheels += download(stand_in, wanted, ours, folder, scratch / name, True)
        requirements += requirements_for(stand_in, declared_requirements(wheels[-1]))
    trim(wheels, runtime.files)
    return wheels


def _check_one_runtime(choice: Choice, wheels: Sequence[Path]) -> None:
    """A second TFLite runtime could be used in place of the one that fits the board's TPU."""
    chosen = choice.runtimes[0].module.partition(".")[0]
    packages = {wheel.name.partition("-")[0] for wheel in wheels}
    rival = "tflite_runtime" if choice.board.coral_packages else "ai_edge_litert"
    if chosen == "tflite_runtime" and rival in packages:
        raise DeployError(
            f"a package from --with needs {name_of(rival)}, which would take the place of "
            f"{choice.runtime_reason}. Leave it out, or add --with {name_of(rival)}."
        )


def _ask(
    connection: Connection,
    board: Board,
    request: dict[str, Any],
    wheels: Sequence[Path],
    on_step: Callable[[str], None],
) -> dict[str, Any]:
    folder = Path(__file__).with_name("_agent")
    code = [(f"{__package__}._agent.{n}", (folder / f"{n}.py").read_text("utf-8")) for n in _AGENT]
    listed = [{"name": w.name, "size": w.stat().st_size, "sha256": sha256_of(w)} for w in wheels]
    text = json.dumps([code, {**request, "wheels": listed}]) + "\n"
    script = "cd / && exec " + shlex.join([board.python, "-IB", "-c", _BOOT])
    last: dict[str, Any] = {}
    for last in map(json.loads, connection.lines(script, text, wheels)):
        if "step" in last:
            on_step(last["step"])
    if "result" not in last:
        kept = f"\nIt still has release {last['current']}." if last.get("current") else ""
        why = last.get("failure", "the installer gave no answer")
        raise DeployError(f"on {connection.destination}, {why}{kept}")
    result: dict[str, Any] = last["result"]
    return result
