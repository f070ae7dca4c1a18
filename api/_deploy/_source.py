"""Where packcall's own wheel comes from: a checkout, or a folder of wheels. Never an index."""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import re
import subprocess
import sys
import sysconfig
import zipfile
from collections.abc import Iterable, Iterator
from email import message_from_bytes
from pathlib import Path
from typing import Union
from urllib.parse import unquote, urlsplit

from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from packcall._deploy._errors import DeployError
from packcall._deploy._survey import Board
from packcall._deploy._wheels import tags_of
from packcall._files import sha256_of
from packcall.rpc._text import last_lines

_BUILDER = "tools/wheels"
_BUILT_FROM = "api", "cli", "ffi", "rpc", "runtime", "pyproject.toml", "setup.py", _BUILDER


class Checkout:
    folder = None  # Of other wheels.

    def __init__(self, path: Path, board: Board) -> None:
        self.path, self._machine = path, board.machine
        is_like_ours = board.python_version[1] in cython_pythons(path, board.machine)
        self._kind = "cython" if is_like_ours else "portable"

    def __str__(self) -> str:
        return f"a {self._kind} wheel for {self._machine}, built from {self.path}"

    def contents(self) -> list[str]:
        """What tells this from any other source, without building it."""
        return [self._kind, *(f"{f.relative_to(self.path)} {sha256_of(f)}" for f in self._files())]

    def wheel(self, scratch: Path) -> Path:
        options = "--arch", self._machine, "--kind", self._kind, "--output", str(scratch / "built")
        done = subprocess.run(
            [sys.executable, str(self.path / _BUILDER), *options],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
        )
        if done.returncode:
            raise DeployError(f"{self.path / _BUILDER} failed:\n{last_lines(done.stderr)}")
        (wheel,) = scratch.glob("built/*.whl")
        return wheel

    def _files(self) -> Iterator[Path]:
        for top in map(self.path.joinpath, _BUILT_FROM):
            for file in sorted(top.rglob("*")) if top.is_dir() else [top]:
                if file.is_file() and file.suffix not in (".pyc", ".so") and file.name[0] != ".":
                    yield file


class Folder:
    def __init__(self, path: Path, board: Board) -> None:
        """`path` is the folder, or the one wheel in it to use."""
        self.folder = path if path.is_dir() else path.parent
        self.path = _best(path, path.glob("packcall-*.whl") if path.is_dir() else [path], board)

    def __str__(self) -> str:
        return str(self.path)

    def contents(self) -> list[str]:
        others = (file.name for file in self.folder.glob("*.whl"))
        return [sha256_of(self.path), *sorted(n for n in others if not n.startswith("packcall-"))]

    def wheel(self, scratch: Path) -> Path:
        return self.path


Source = Union[Checkout, Folder]


def locate(given: str | None) -> Path:
    """By default, where this packcall came from, or else the checkout that we are in."""
    if given is not None:
        path = Path(given).resolve(strict=True)
        if _is_checkout(path) or path.suffix == ".whl" or any(path.glob("packcall-*.whl")):
            return path
        raise DeployError(f"{given} is not a checkout of packcall, and has no packcall-*.whl")
    origin = _installed_from()
    for place in Path(__file__).resolve().parents[2], origin, Path.cwd():
        if place and _is_checkout(place):
            return place
    if origin and origin.suffix == ".whl" and origin.exists():
        # `make` installs from build/wheel, and that wheel suits only this machine.
        return next(filter(_is_checkout, origin.parents), origin.parent)
    raise DeployError(
        "packcall is not on PyPI, so deploy needs --from: a checkout, or a folder of the wheels "
        "that `make wheels` builds in one."
    )


def source_at(path: Path, board: Board) -> Source:
    return Checkout(path, board) if _is_checkout(path) else Folder(path, board)


def cython_pythons(path: Path, machine: str) -> list[int]:
    """The minor versions of Python for which this source gives a Cython wheel, newest first."""
    if _is_checkout(path):
        headers = Path(sysconfig.get_path("include"), "Python.h")
        return [sys.version_info[1]] if sys.platform == "linux" and headers.exists() else []
    names = [each.name for each in path.glob("packcall-*.whl")] if path.is_dir() else [path.name]
    found = (re.search(rf"-cp3(\d+)-cp3\d+-.*_{machine}\.whl$", name) for name in names)
    return sorted((int(each[1]) for each in found if each), reverse=True)


def declared_requirements(wheel: Path) -> list[str]:
    try:
        with zipfile.ZipFile(wheel) as archive:
            (name,) = (n for n in archive.namelist() if n.endswith(".dist-info/METADATA"))
            return message_from_bytes(archive.read(name)).get_all("Requires-Dist", [])
    except (zipfile.BadZipFile, ValueError):
        raise DeployError(f"{wheel} is damaged, or is not a wheel. Build it again.") from None


def _best(where: Path, wheels: Iterable[Path], board: Board) -> Path:
    """Of those that fit, the newest version, and then the most specific tag."""
    merit = {tag: -place for place, tag in enumerate(tags_of(board))}
    wheels, fitting = sorted(wheels), []
    for wheel in wheels:
        with contextlib.suppress(InvalidWheelFilename):
            name, version, _, tags = parse_wheel_filename(wheel.name)
            if name == "packcall":
                fitting += [(version, merit[tag], wheel) for tag in tags if tag in merit]
    if not fitting:
        raise DeployError(
            f"no packcall wheel at {where} fits {board}. It has: "
            f"{', '.join(wheel.name for wheel in wheels)}. `make wheels` builds one that does."
        )
    return max(fitting)[2]


def _is_checkout(path: Path) -> bool:
    return (path / _BUILDER).is_file() and (path / "ffi/include/packcall").is_dir()


def _installed_from() -> Path | None:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        if record := importlib.metadata.distribution("packcall").read_text("direct_url.json"):
            url = urlsplit(json.loads(record)["url"])
            return Path(unquote(url.path)) if url.scheme == "file" else None
    return None
