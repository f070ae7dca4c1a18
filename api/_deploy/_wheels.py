"""Which wheels a board needs, and fetching them.

uv resolves the requirements, because pip would evaluate their markers for the laptop. pip then
downloads what uv chose, because uv saves no wheels. Both follow pip's configuration.
"""

from __future__ import annotations

import ast
import fnmatch
import importlib.util
import os
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from collections.abc import Sequence
from email import message_from_bytes
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
from packaging import tags
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from packcall._deploy._choice import Choice, Runtime, name_of
from packcall._deploy._connection import DeployError
from packcall._deploy._survey import Board, dotted
from packcall.rpc._text import last_lines
from packcall.runtime._atomic import replacing
from packcall.runtime._pairings import LITERT, TFLITE_RUNTIME

# The runtime is chosen for each board, and only a laptop deploys.
_NOT_AS_DECLARED = {LITERT, TFLITE_RUNTIME, "backports-zstd", "uv"}
_OLDEST_PYTHON_OF_FURTHER_RUNTIMES = 3, 10, 0  # TVM has no wheel for an older one.
_OLD_TAGS = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}
_UV_GLIBC_MINORS = 28, *range(31, 41)  # These are the ones that --python-platform knows.
# These settings of pip are flags of uv too. Those that may hold a password go in its environment.
_AS_FLAGS = "find-links", "trusted-host", "constraint"
_AS_VARIABLES = {
    "index-url": "UV_DEFAULT_INDEX",
    "extra-index-url": "UV_INDEX",
    "proxy": "ALL_PROXY",
    "cert": "SSL_CERT_FILE",
    "client-cert": "SSL_CLIENT_CERT",
}


def gather(choice: Choice, ours: Path, folder: Path | None, scratch: Path) -> list[Path]:
    """Return packcall's wheel, and then all the others that the board needs."""
    wanted = requirements_for(choice.board, declared_requirements(ours))
    for runtime in choice.runtimes:
        if not runtime.files:
            wanted += runtime.requirements
    others = download(choice.board, wanted, ours, folder, scratch / "wheels")
    _check_one_runtime(choice, others)
    for runtime in choice.runtimes:
        if runtime.files:
            others += _libraries(runtime, choice.board, ours, folder, scratch)
    return [ours, *others]


def _libraries(
    runtime: Runtime, board: Board, ours: Path, folder: Path | None, scratch: Path
) -> list[Path]:
    """Cut a runtime's wheels down to its C libraries, which need not suit the board's Python.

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
    _trim(wheels, runtime.files)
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


def tags_of(board: Board) -> list[tags.Tag]:
    """The tags that the board can install, best first."""
    version, platforms = board.python_version[:2], _platforms(board)
    return [
        *tags.cpython_tags(version, [_abi(board)], platforms),
        *tags.compatible_tags(version, _abi(board), platforms),
    ]


def requirements_for(board: Board, declared: Sequence[str]) -> list[str]:
    """Those that packcall `declared` which apply to this board."""
    wanted = []
    for requirement in map(Requirement, declared):
        applies = not requirement.marker or requirement.marker.evaluate(
            {**_markers(board), "extra": ""}
        )
        if applies and canonicalize_name(requirement.name) not in _NOT_AS_DECLARED:
            requirement.marker = None
            wanted.append(str(requirement))
    return wanted


def declared_requirements(wheel: Path) -> list[str]:
    try:
        with zipfile.ZipFile(wheel) as archive:
            (name,) = (n for n in archive.namelist() if n.endswith(".dist-info/METADATA"))
            return message_from_bytes(archive.read(name)).get_all("Requires-Dist", [])
    except (zipfile.BadZipFile, ValueError):
        raise DeployError(f"{wheel} is damaged, or is not a wheel. Build it again.") from None


def check_requirement(text: str) -> str:
    try:
        requirement = Requirement(text)
    except ValueError:
        raise ValueError(f"{text!r} is not a requirement, such as 'pyopencl>=2024'") from None
    if canonicalize_name(requirement.name) == "packcall":
        raise ValueError("packcall itself comes only from --from, never from an index")
    if requirement.url and not urlsplit(requirement.url).path.endswith(".whl"):
        raise ValueError(f"deploy installs only wheels, and {requirement.url} is not one")
    return str(requirement)


def download(
    board: Board,
    requirements: Sequence[str],
    ours: Path,
    folder: Path | None,
    into: Path,
    alone: bool = False,
) -> list[Path]:
    """Wheels for `requirements` and, unless `alone`, for all that they need.

    No index is asked if `folder` has them all.
    """
    links = [f"--find-links={folder.absolute().as_uri()}"] if folder else []
    try:
        pins = resolve(board, requirements, ours, [*links, "--no-index"], alone) if folder else []
    except DeployError:
        pins = []
    if pins:
        links.append("--no-index")
    else:
        pins = resolve(board, requirements, ours, links, alone)
    command = [
        *(*_pip(), "download", "-qq", "--disable-pip-version-check", "--no-input", "--no-deps"),
        "--ignore-requires-python",  # uv has checked it, but for upper bounds, which it ignores.
        *("--only-binary=:all:", "--implementation=cp", f"--abi={_abi(board)}"),
        f"--python-version={dotted(board.python_version)}",
        *(f"--platform={platform}" for platform in _platforms(board)),
    ]
    _run(board, [*command, *links, f"--dest={into}", *pins])
    return sorted(into.glob("*.whl"))


def resolve(
    board: Board, requirements: Sequence[str], ours: Path, options: list[str], alone: bool = False
) -> list[str]:
    """An exact requirement for each package that the board needs, but for packcall."""
    glibc = max(minor for minor in _UV_GLIBC_MINORS if minor <= board.glibc[1])
    with tempfile.TemporaryDirectory() as scratch:
        # Whatever depends on packcall gets this one. An index's would be a stranger's.
        Path(scratch, "ours.txt").write_text(f"packcall @ {ours.absolute().as_uri()}\n")
        Path(scratch, "wanted.txt").write_text("\n".join(requirements), "utf-8")
        command = [
            *(*_module("uv"), "pip", "compile", "--quiet", "--no-config"),
            *("--no-header", "--no-annotate", "--no-emit-package=packcall", "--only-binary=:all:"),
            *(f"--python={sys.executable}", f"--python-version={dotted(board.python_version)}"),
            f"--python-platform={board.machine}-manylinux_2_{glibc}",
            "--index-strategy=unsafe-best-match",  # pip, too, takes the best of all its indexes.
            *(["--no-deps"] if alone else []),
            *(f"--overrides={scratch}/ours.txt", f"{scratch}/wanted.txt"),
        ]
        flags, environment = _pips_settings()
        flags = [each for each in flags if each not in options]
        return _run(board, [*command, *flags, *options], environment).splitlines()


def _trim(wheels: Sequence[Path], patterns: Sequence[str]) -> None:
    """Leave in a runtime's wheels only the files that match. Each pattern must match some."""
    kept = []
    for wheel in wheels:
        with replacing(wheel) as draft, zipfile.ZipFile(wheel) as old:  # noqa: SIM117
            with zipfile.ZipFile(draft, "w") as new:
                for member in old.infolist():
                    if any(fnmatch.fnmatch(member.filename, each) for each in patterns):
                        new.writestr(member, old.read(member.filename))
                        kept.append(member.filename)
    if missing := [each for each in patterns if not fnmatch.filter(kept, each)]:
        raise DeployError(f"{wheels[0].name} has no {missing[0]}, which the board needs.")


def _pips_settings() -> tuple[list[str], dict[str, str]]:
    """pip's configuration, as uv's flags and environment."""
    listed = subprocess.run([*_pip(), "config", "list"], capture_output=True, text=True).stdout
    found = dict(line.partition("=")[::2] for line in listed.splitlines())
    settings = {
        name.removeprefix(section): ast.literal_eval(value)
        for section in ("global.", "download.", ":env:.")  # A later one overrides.
        for name, value in found.items()
        if name.startswith(section)
    }
    flags = [f"--{name}={x}" for name in _AS_FLAGS for x in settings.get(name, "").split()]
    if settings.get("no-index", "").lower() in ("1", "true", "yes", "on"):
        flags.append("--no-index")
    given = {variable: settings.get(name) for name, variable in _AS_VARIABLES.items()}
    return flags, {variable: " ".join(value.split()) for variable, value in given.items() if value}


def _run(board: Board, command: list[str], environment: dict[str, str] | None = None) -> str:
    done = subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        env=os.environ | (environment or {}),
    )
    if done.returncode:
        raise DeployError(
            f"wheels could not be gathered for {board}:\n{last_lines(done.stderr)}\n"
            "If this machine is offline, put them in a folder with packcall's, and name it with "
            "--from. To drop what an earlier deploy was given with --with, add --forget."
        )
    return done.stdout


def _module(name: str) -> list[str]:
    """Return the command for a package. `python -m` would look in the current folder first."""
    spec = importlib.util.find_spec(name)
    if not (spec and spec.origin):
        raise DeployError(f"gathering wheels needs {name}. Install it for {sys.executable}.")
    return [sys.executable, os.path.dirname(spec.origin)]


def _pip() -> list[str]:
    """Return pip's command. An environment from uv or pipx has none, but Python has its wheel."""
    if not importlib.util.find_spec("pip"):
        bundled = Path(sysconfig.get_path("stdlib"), "ensurepip", "_bundled")
        for folder in sysconfig.get_config_var("WHEEL_PKG_DIR"), bundled:
            if folder and (wheels := sorted(Path(folder).glob("pip-*.whl"))):
                return [sys.executable, str(wheels[-1] / "pip")]
    return _module("pip")


def _abi(board: Board) -> str:
    return "cp{}{}".format(*board.python_version)


def _platforms(board: Board) -> list[str]:
    """pip matches these exactly, so each older glibc is listed."""
    names: list[str] = []
    for minor in range(board.glibc[1], 4, -1):
        names += filter(None, (f"manylinux_2_{minor}", _OLD_TAGS.get(minor)))
    return [f"{name}_{board.machine}" for name in (*names, "linux")]


def _markers(board: Board) -> dict[str, str]:
    return {
        "implementation_name": "cpython",
        "implementation_version": dotted(board.python_version),
        "os_name": "posix",
        "platform_machine": board.machine,
        "platform_python_implementation": "CPython",
        "platform_system": "Linux",
        "python_full_version": dotted(board.python_version),
        "python_version": dotted(board.python_version[:2]),
        "sys_platform": "linux",
    }
