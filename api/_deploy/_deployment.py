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
from typing import TYPE_CHECKING, Any

import msgspec

from packcall._arguments import (
    Notice,
    Progress,
    StrPath,
    UsageError,
    as_list,
    flag,
    quiet,
    usage,
)
from packcall._deploy import _python
from packcall._deploy._agent._systemd import render, with_credentials
from packcall._deploy._choice import Choice, Choices, check_pins, choose
from packcall._deploy._connection import Connection, DeployError, log_in
from packcall._deploy._settings import Serving
from packcall._deploy._source import Source, cython_pythons, locate, source_at
from packcall._deploy._survey import ANDROID, Board, Survey, dotted, pythons_on, survey
from packcall._deploy._wheels import Supply, check_requirement, gather
from packcall._files import sha256_of
from packcall._options._declaring import options_of, parse, takes
from packcall.results._setup import Deployment
from packcall.rpc._client._adb import SCHEME, Phone
from packcall.rpc._client._ssh import INSTALL_DIR, Destination
from packcall.runtime._system import CPU_ONLY, LOGIN

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from packcall._options.keywords import DeployKeywords

# The agent has these files. Each comes before those that import it.
_AGENT = "_board", "_systemd", "_service", "_releases", "__init__"
# One line, since the login shell may be any. The request, with its secret, comes on standard input.
_BOOT = (
    "import json, sys; code, request = json.loads(sys.stdin.buffer.readline()); "
    "[exec(compile(text, name, 'exec'), vars(sys.modules.setdefault(name, type(sys)(name)))) "
    "for name, text in code]; sys.modules[code[-1][0]].main(request)"
)


@takes(options_of(Serving))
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
    **keywords: Unpack[DeployKeywords],
) -> Deployment:
    """Install or upgrade packcall on a board, through ssh or adb, and run `doctor` there.

    It is safe to repeat, and a failure leaves the old install and its service working.

    Args:
        destination: "[USER@]HOST[:PORT]", or a phone's "adb://[SERIAL]".
        from_: A checkout, a folder of wheels, or a wheel. By default, the installed packcall.
        python: A Python on the board, or a .tar.gz of one here. By default, one of the board's
            that suits its runtime, or else one from conda-forge. The board remembers it.
        with_: Requirements to install too, or that pin a dependency. The board remembers them. ONNX
            Runtime and TVM's runtime are installed anyway if this machine has them.
        forget: Drop the `python` and `with_` of earlier deploys.
        force: Make a new release even if nothing has changed.
        dry_run: Return the plan, and change nothing.
        service: Also run `packcall server` from boot, under systemd, with the other keywords.
            Without this, an existing service keeps its settings and moves to the new release.
        sudo_password: The password, or a function that returns it. The function is called only if
            the service must change and the board's sudo asks for a password. By default,
            $PACKCALL_SUDO_PASSWORD.
    """
    serving = parse(Serving, keywords)
    if not service and (given := [x for x in keywords if keywords.get(x) not in (None, False)]):
        raise UsageError(f"{flag(given[0])} applies only with --service")
    with usage():
        is_phone = destination.strip().startswith(SCHEME)
        login = Phone.parse(destination) if is_phone else Destination.parse(destination)
        if is_phone and service:
            raise ValueError(
                "a phone runs no service. Deploy without --service, and then run "
                f"`packcall server --on {login}` on the machine that it is plugged into."
            )
        extra = list(map(check_requirement, as_list(with_)))
        check_pins(extra)
        server_options = serving.server_options() if service else None
    named = os.fspath(python or "")
    archive = _python.from_file(Path(named).expanduser()) if _python.is_archive(named) else None
    path = locate(os.fspath(from_) if from_ else None)
    secret = serving.secret() if service else None
    password = sudo_password or os.environ.get("PACKCALL_SUDO_PASSWORD")

    def on_step(step: str) -> None:
        (progress or quiet)(Notice(step), 0, None)

    with log_in(login) as connection:
        found, address = survey(connection), str(connection.destination)
        on_step(f"Found {found.board}")
        choices = (Choices() if forget else _remembered(found)).updated(named, extra)
        if kept := _remembered_flags(choices, named, extra):
            on_step(f"Keeping {kept} from an earlier deploy")
        pythons = [] if archive else pythons_on(connection, found.board, choices.python)
        choice = choose(found, pythons, choices, archive, cython_pythons(path, found.board.machine))
        if archive:
            choices.python = choice.board.python  # Later deploys need not have the file.
        source = source_at(path, choice.board)
        request = _release_request(choice, choices, source)
        request["environment"] = {LOGIN: address, **_cpu_only(found.board)}
        request.update(service=server_options, secret=secret, force=force, dry_run=dry_run)
        is_brought = not choice.portable or choice.portable.name in found.brought
        if dry_run and not is_brought:
            result = _plan_without_python(found, request)
        else:
            if choice.portable and not is_brought:
                _python.bring(connection, choice.board, choice.portable, on_step)
            result, choice = _install(connection, choice, source, request, password, on_step)
    left = [] if dry_run else _left_to_do(result["service"], result["doctor"])
    result.update(
        destination=address,
        dry_run=dry_run,
        ok=not left,
        board=msgspec.to_builtins(choice.board),
        source=str(source),
        python=f"{dotted(choice.board.python_version)}, {choice.python_reason}",
        engine=choice.runtime_reason,
        requirements=choices.extra,
        runtimes=[
            f"{x.unasked}=={choices.unasked[x.unasked]}" for x in choice.runtimes if x.unasked
        ],
        doctor=_diagnosis(result.get("doctor"), address),
        left_to_do=left,
    )
    return msgspec.convert(result, Deployment)


def _release_request(choice: Choice, choices: Choices, source: Source) -> dict[str, Any]:
    """Describe the release to the agent."""
    return {
        "folder": INSTALL_DIR,
        "fingerprint": _fingerprint(choice, source),
        "shell": choice.board.shell,
        "modules": [each.module for each in choice.runtimes if each.module],
        "formats": [each.format for each in choice.runtimes if each.format],
        "borrowed": choice.board.coral_packages,
        "choices": msgspec.to_builtins(choices),
    }


def _fingerprint(choice: Choice, source: Source) -> str:
    """Return a digest of what a release is made from. One with the same needs no change."""
    made_from = [msgspec.to_builtins(choice.board), source.contents(), choice.runtimes]
    return hashlib.sha256(json.dumps(made_from).encode()).hexdigest()


def _cpu_only(board: Board) -> dict[str, str]:
    """Return the variable that marks a system whose drivers the runtimes cannot load, if it is."""
    system = ANDROID if board.system == ANDROID else "a Linux without glibc"
    return {} if board.glibc else {CPU_ONLY: system}


def _install(
    connection: Connection,
    choice: Choice,
    source: Source,
    request: dict[str, Any],
    password: str | Callable[[], str] | None,
    on_step: Callable[[str], None],
) -> tuple[dict[str, Any], Choice]:
    """Repeat the request until it is done, adding wheels or a password if the agent needs them.

    Return its result, and the choice without any runtime that had to be left out.
    """
    request = {**request, "has_password": bool(password), "password": None}
    wheels: list[Path] = []
    with tempfile.TemporaryDirectory() as scratch:
        while True:
            result = _ask(connection, choice.board, request, wheels, on_step)
            if result.get("need") == "password":
                typed = password() if callable(password) else password
                request.update(password=typed, has_password=False)
            elif result.get("need") == "wheels":
                on_step(f"Gathering {source}, and what it needs")
                supply = Supply(source.wheel(Path(scratch), on_step), source.folder, on_step)
                wheels, runtimes = gather(choice, supply, Path(scratch))
                choice = choice._replace(runtimes=runtimes)
                request.update(fingerprint=_fingerprint(choice, source))
                megabytes = sum(wheel.stat().st_size for wheel in wheels) / 2**20
                on_step(f"Installing {len(wheels)} wheels ({megabytes:.1f} MiB)")
            else:
                return {**result, "wheels": [wheel.name for wheel in wheels]}, choice


def _remembered(found: Survey) -> Choices:
    try:
        return msgspec.json.decode(found.remembered or "{}", type=Choices)
    except msgspec.DecodeError:
        raise DeployError(f"{found.root}/choices.json is damaged. Deploy with --forget.") from None


def _remembered_flags(choices: Choices, python: str, extra: Sequence[str]) -> str:
    words = ["--python", choices.python] if choices.python != python else []
    return shlex.join(words + [w for x in choices.extra if x not in extra for w in ("--with", x)])


def _plan_without_python(found: Survey, request: dict[str, Any]) -> dict[str, Any]:
    """Plan for a board where the agent cannot run yet, without what only it would find."""
    root, service = Path(found.root), None
    release = root / "releases" / "NEW"
    if request["service"]:
        settings = with_credentials(root, request["service"], request["secret"])
        unit = render(release, settings, found.uid, Path(found.root.removesuffix(INSTALL_DIR)))
        action = "start" if found.has_systemd else "manual"
        service = {"action": action, "unit": unit, "remedy": None}
    return {"action": "install", "release": str(release), "service": service, "wheels": []}


def _left_to_do(service: dict[str, Any] | None, doctor: dict[str, Any]) -> list[str]:
    left = [service["remedy"]] if service and service["remedy"] else []
    if not doctor["ok"]:
        left.append(f"doctor did not pass. {doctor['errors']}".strip())
    return left


def _diagnosis(doctor: dict[str, Any] | None, board: str) -> dict[str, Any] | None:
    """Read what doctor printed. If it crashed there is none, and `left_to_do` says so."""
    with contextlib.suppress(ValueError):
        return doctor and {**json.loads(doctor["output"]), "board": board}
    return None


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
