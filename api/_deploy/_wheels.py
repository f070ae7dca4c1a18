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
from pathlib import Path
from urllib.parse import urlsplit

from packaging import tags
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from packcall._deploy._errors import DeployError
from packcall._deploy._survey import Board, dotted
from packcall.rpc._text import last_lines
from packcall.runtime._atomic import replacing
from packcall.runtime._pairings import LITERT, TFLITE_RUNTIME

# The runtime is chosen for each board, and only a laptop deploys.
_NOT_AS_DECLARED = {LITERT, TFLITE_RUNTIME, "py-rattler", "uv"}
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
        links += ["--no-index"] * bool(folder)
    except DeployError:
        pins = []
    pins = pins or resolve(board, requirements, ours, links, alone)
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
            *(sys.executable, "-m", "uv", "pip", "compile", "--quiet", "--no-config"),
            *("--no-header", "--no-annotate", "--no-emit-package=packcall", "--only-binary=:all:"),
            *(f"--python={sys.executable}", f"--python-version={dotted(board.python_version)}"),
            f"--python-platform={board.machine}-manylinux_2_{glibc}",
            "--index-strategy=unsafe-best-match",  # pip, too, takes the best of all its indexes.
            *["--no-deps"] * alone,
            *(f"--overrides={scratch}/ours.txt", f"{scratch}/wanted.txt"),
        ]
        flags, environment = _pips_settings()
        flags = [each for each in flags if each not in options]
        return _run(board, [*command, *flags, *options], environment).splitlines()


def trim(wheels: Sequence[Path], patterns: Sequence[str]) -> None:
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
    flags += ["--no-index"] * (settings.get("no-index", "").lower() in ("1", "true", "yes", "on"))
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


def _pip() -> list[str]:
    """The command. An environment from uv or pipx has no pip, but Python comes with its wheel."""
    if importlib.util.find_spec("pip"):
        return [sys.executable, "-m", "pip"]
    bundled = Path(sysconfig.get_path("stdlib"), "ensurepip", "_bundled")
    for folder in sysconfig.get_config_var("WHEEL_PKG_DIR"), bundled:
        if folder and (wheels := sorted(Path(folder).glob("pip-*.whl"))):
            return [sys.executable, str(wheels[-1] / "pip")]
    raise DeployError(f"gathering wheels needs pip. Install it for {sys.executable}.")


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
