"""Which wheels a board needs, and fetching them with the laptop's pip and its configuration."""

from __future__ import annotations

import importlib.util
import json
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from packaging import tags
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from packcall._deploy._errors import DeployError
from packcall._deploy._survey import LITERT_GLIBC, Board, dotted
from packcall.rpc._text import last_lines

_ENGINES = {"ai-edge-litert", "tflite-runtime"}
_OLD_TAGS = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}
# pip takes a target's tags, but evaluates markers for the machine that it runs on. This is pip
# with that one thing changed, as pex does it.
_PIP = """
import json, runpy, sys
board = json.loads(sys.argv.pop(1))
sys.path[:1] = json.loads(sys.argv.pop(1))
from pip._vendor.packaging.markers import Marker
evaluate = Marker.evaluate
def for_the_board(marker, environment=None, *args, **kwargs):
    return evaluate(marker, {**(environment or {}), **board}, *args, **kwargs)
Marker.evaluate = for_the_board
runpy.run_module("pip", run_name="__main__", alter_sys=True)
"""


class Engine(NamedTuple):
    module: str
    requirements: list[str]
    reason: str


def engine_for(board: Board) -> Engine:
    if board.coral_packages:
        reason = "the board's own tflite-runtime, which came with Google's pycoral"
        return Engine("tflite_runtime", ["numpy<2"], reason)
    if board.glibc >= LITERT_GLIBC:
        return Engine("ai_edge_litert", ["ai-edge-litert"], "ai-edge-litert")
    runtime = "tflite-runtime<2.14" if board.machine == "aarch64" else "tflite-runtime"
    reason = f"tflite-runtime, as LiteRT needs glibc {dotted(LITERT_GLIBC)}"
    return Engine("tflite_runtime", [runtime, "numpy<2"], reason)


def tags_of(board: Board) -> list[tags.Tag]:
    """The tags that the board can install, best first."""
    version, platforms = board.python_version[:2], _platforms(board)
    return [
        *tags.cpython_tags(version, [_abi(board)], platforms),
        *tags.compatible_tags(version, _abi(board), platforms),
    ]


def requirements_for(board: Board, declared: Sequence[str], extra: Sequence[str]) -> list[str]:
    """What packcall `declared`, with the engine that suits this board, and the user's `extra`."""
    wanted = []
    for requirement in map(Requirement, declared):
        applies = not requirement.marker or requirement.marker.evaluate(
            {**_markers(board), "extra": ""}
        )
        if applies and canonicalize_name(requirement.name) not in _ENGINES:
            requirement.marker = None
            wanted.append(str(requirement))
    return [*wanted, *engine_for(board).requirements, *extra]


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
    board: Board, requirements: Sequence[str], ours: Path, folder: Path | None, into: Path
) -> list[Path]:
    """Wheels for all that `requirements` need. No index is asked if `folder` has them all."""
    # Whatever depends on packcall gets this one. An index's would be a stranger's.
    (into / "pin.txt").write_text(f"packcall @ {ours.absolute().as_uri()}\n")
    command = [
        *(sys.executable, "-c", _PIP, json.dumps(_markers(board)), json.dumps(_pip_path())),
        *("download", "--quiet", "--disable-pip-version-check", "--no-input"),
        *("--only-binary=:all:", "--implementation=cp", f"--abi={_abi(board)}"),
        f"--python-version={dotted(board.python_version)}",
        *(f"--platform={platform}" for platform in _platforms(board)),
        *([f"--find-links={folder.absolute().as_uri()}"] if folder else []),
        "--constraint=pin.txt",
    ]
    for attempt, options in enumerate([["--no-index"], []] if folder else [[]]):
        done = subprocess.run(
            [*command, *options, f"--dest={into / str(attempt)}", *requirements],
            cwd=into,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
        )
        if done.returncode == 0:
            wheels = sorted((into / str(attempt)).glob("*.whl"))
            return [each for each in wheels if parse_wheel_filename(each.name)[0] != "packcall"]
    raise DeployError(
        f"pip could not gather wheels for {board}:\n{last_lines(done.stderr)}\n"
        "If this machine is offline, put them in a folder with packcall's, and name it with --from."
    )


def _pip_path() -> list[str]:
    """Where pip is, if it is not installed, as in an environment from uv or pipx."""
    if importlib.util.find_spec("pip"):
        return []
    bundled = Path(sysconfig.get_path("stdlib"), "ensurepip", "_bundled")
    for folder in sysconfig.get_config_var("WHEEL_PKG_DIR"), bundled:
        if folder and (wheels := sorted(Path(folder).glob("pip-*.whl"))):
            return [str(wheels[-1])]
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
