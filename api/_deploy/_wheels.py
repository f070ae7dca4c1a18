"""Which wheels a board needs, and fetching them.

uv resolves the requirements, because pip would evaluate their markers for the laptop. pip then
downloads what uv chose, because uv saves no wheels. Both follow pip's configuration.
"""

from __future__ import annotations

import fnmatch
import re
import sys
import tempfile
import zipfile
from collections.abc import Callable, Sequence
from email import message_from_bytes
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import msgspec
from packaging import tags
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from packcall._deploy import _pip
from packcall._deploy._choice import Choice, Runtime, name_of
from packcall._deploy._connection import DeployError
from packcall._deploy._survey import Board, dotted
from packcall.runtime._atomic import replacing
from packcall.runtime._pairings import LITERT, TFLITE_RUNTIME

# The runtime is chosen for each board, and only a laptop deploys.
_NOT_AS_DECLARED = {LITERT, TFLITE_RUNTIME, "backports-zstd", "uv"}
_OLD_TAGS = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}
_UV_GLIBC_MINORS = 28, *range(31, 41)  # These are the ones that --python-platform knows.


class Supply(NamedTuple):
    """Where a deploy's wheels come from, besides pip's indexes, and who hears of its progress."""

    ours: Path  # This is packcall's own wheel.
    folder: Path | None = None
    on_step: Callable[[str], None] = lambda _: None


def gather(choice: Choice, supply: Supply, scratch: Path) -> tuple[list[Path], list[Runtime]]:
    """Return packcall's wheel and all the others that the board needs, and the runtimes in them."""
    wanted = requirements_for(choice.board, declared_requirements(supply.ours))
    runtimes = [each for each in choice.runtimes if not each.files]
    wanted += [requirement for each in runtimes for requirement in each.requirements]
    wheels = download(choice.board, wanted, supply, scratch / "wheels")
    _check_one_runtime(choice, wheels)
    whole = [name for wheel in wheels for name in _files_in(wheel)]
    for runtime in (each for each in choice.runtimes if each.files):
        try:
            if not all(fnmatch.filter(whole, each) for each in runtime.files):
                wheels += _libraries(runtime, choice.board, supply, scratch)
            runtimes.append(runtime)
        except DeployError:
            if not runtime.unasked:
                raise
            supply.on_step(
                f"Leaving out {runtime.unasked}, as this machine's release of it could not be had "
                f"for the board. `--with {runtime.unasked}` takes the newest, or says why not."
            )
    return [supply.ours, *wheels], runtimes


def _libraries(runtime: Runtime, board: Board, supply: Supply, scratch: Path) -> list[Path]:
    """Cut a runtime's wheels down to its C libraries, which need not suit the board's Python.

    So they are Python 3.11's at least, as ONNX Runtime has left 3.10, unless the user gave 3.10's.
    Their other dependencies are not sent, and need not exist. So each package is resolved alone,
    within what those before it require of it.
    """
    requirements = list(runtime.requirements)
    pattern = f"{name_of(requirements[0]).replace('-', '_')}-*.whl"
    given = [*requirements, *map(str, supply.folder.glob(pattern) if supply.folder else ())]
    least = (3, 10, 0) if any("-cp310-" in each for each in given) else (3, 11, 0)
    stand_in = msgspec.structs.replace(board, python_version=max(board.python_version, least))
    wheels: list[Path] = []
    for name in dict.fromkeys(map(name_of, runtime.requirements)):
        wanted = [each for each in requirements if name_of(each) == name]
        wheels += download(stand_in, wanted, supply, scratch / name, True)
        requirements += requirements_for(stand_in, declared_requirements(wheels[-1]))
    _trim(wheels, runtime.files)
    return wheels


def _files_in(wheel: Path) -> list[str]:
    with zipfile.ZipFile(wheel) as archive:
        return archive.namelist()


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
    board: Board, requirements: Sequence[str], supply: Supply, into: Path, alone: bool = False
) -> list[Path]:
    """Wheels for `requirements` and, unless `alone`, for all that they need.

    No index is asked if the supply's folder has them all.
    """
    ours, folder, on_step = supply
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
        *(*_pip.pip(), "download", *_pip.QUIETLY, "--no-deps"),
        "--ignore-requires-python",  # uv has checked it, but for upper bounds, which it ignores.
        *("--implementation=cp", f"--abi={_abi(board)}"),
        f"--python-version={dotted(board.python_version)}",
        *(f"--platform={platform}" for platform in _platforms(board)),
    ]

    def on_line(line: str) -> None:
        if large := re.fullmatch(r"Downloading (?:\S*/)?(\S+\.whl \([\d.]+ MB\))", line):
            on_step(f"Downloading {large[1]}")

    _run(board, [*command, *links, f"--dest={into}", *pins], on_line=on_line)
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
            *(*_pip.module("uv"), "pip", "compile", "--quiet", "--no-config"),
            *("--no-header", "--no-annotate", "--no-emit-package=packcall", "--only-binary=:all:"),
            *(f"--python={sys.executable}", f"--python-version={dotted(board.python_version)}"),
            f"--python-platform={board.machine}-manylinux_2_{glibc}",
            "--index-strategy=unsafe-best-match",  # pip, too, takes the best of all its indexes.
            *(["--no-deps"] if alone else []),
            *(f"--overrides={scratch}/ours.txt", f"{scratch}/wanted.txt"),
        ]
        flags, environment = _pip.settings_for_uv()
        flags = [each for each in flags if each not in options]
        return _run(board, [*command, *flags, *options], environment=environment)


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


def _run(board: Board, command: list[str], **options: Any) -> list[str]:
    advice = (
        "If this machine is offline, put them in a folder with packcall's, and name it with "
        "--from. To drop what an earlier deploy was given with --with, add --forget."
    )
    return _pip.run(command, f"wheels could not be gathered for {board}", advice, **options)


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
