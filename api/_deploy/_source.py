"""Where packcall's own wheel comes from. It never comes from an index.

By default the board gets the packcall that is running. Nothing is taken from where that was
installed from, or from the current folder: those may have changed since, or be another user's.
"""

from __future__ import annotations

import contextlib
import importlib.metadata
import platform
import re
import shutil
import sys
import sysconfig
import zipfile
from collections.abc import Callable, Iterable, Iterator
from email import message_from_string
from pathlib import Path
from typing import Union

from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from packcall._deploy import _pip
from packcall._deploy._connection import DeployError
from packcall._deploy._survey import Board
from packcall._deploy._wheels import tags_of
from packcall._files import sha256_of
from packcall.runtime._pairings import numbers
from packcall.runtime._system import glibc_version

_PACKAGE = Path(__file__).resolve().parents[1]  # In a checkout, this is the folder `api`.
_BUILDER = "tools/wheels"
_BUILT_FROM = "api", "cli", "ffi", "rpc", "runtime", "pyproject.toml", "setup.py", _BUILDER
_OTHER_SOURCES = "_deploy/sources.zip"  # setup.py puts there what a wheel would otherwise lack.


class Checkout:
    """A checkout, from which a wheel is built as it is now."""

    folder = None  # No other wheels come with it.

    def __init__(self, path: Path, board: Board) -> None:
        self.path, self._board = path, board

    def __str__(self) -> str:
        return f"a {_kind_for(self._board)} wheel for {self._board.machine}, built from {self.path}"

    def contents(self) -> list[str]:
        """Return what tells this from any other source, without building it."""
        files = (file for file in _files(self.path, _BUILT_FROM) if file.suffix != ".so")
        return [_kind_for(self._board), *_digests(self.path, files)]

    def wheel(self, scratch: Path, on_step: Callable[[str], None]) -> Path:
        return _build(self.path, self._board, scratch, on_step)


class Installed:
    """An installed packcall. If the board cannot run its libraries, they are built again."""

    folder = None

    def __init__(self, path: Path, board: Board) -> None:
        self.path, self._board = path, board
        self._files = list(_files(path.parent, [path.name, "_packcall_start"]))
        found = importlib.metadata.distributions(name="packcall", path=[str(path.parent)])
        self._distribution = next(iter(found), None)
        self._tag = self._tag_that_fits()

    def __str__(self) -> str:
        built = "" if self._tag else f", built for {self._board.machine}"
        return f"the packcall that is installed in {self.path.parent}{built}"

    def contents(self) -> list[str]:
        return [self._tag or _kind_for(self._board), *_digests(self.path.parent, self._files)]

    def wheel(self, scratch: Path, on_step: Callable[[str], None]) -> Path:
        if self._tag:
            return self._repack(scratch)
        self._make_checkout(scratch / "source")
        return _build(scratch / "source", self._board, scratch, on_step)

    def _tag_that_fits(self) -> str | None:
        """Return the tag under which the board can run these files, if it can.

        Another version of Python passes over the Cython binding, and uses ctypes.
        """
        tags = message_from_string(self._metadata("WHEEL")).get_all("Tag", [])
        tags += [f"py3-none-{each.rpartition('-')[2]}" for each in tags]
        if not (glibc_version() and _glibc_needed(self._files) <= self._board.glibc):
            tags = [each for each in tags if "-manylinux" in each]
        return next((each for each in map(str, tags_of(self._board)) if each in tags), None)

    def _metadata(self, name: str) -> str:
        return (self._distribution and self._distribution.read_text(name)) or ""

    def _repack(self, scratch: Path) -> Path:
        name = f"packcall-{message_from_string(self._metadata('METADATA'))['Version']}"
        wheel = scratch / f"{name}-{self._tag}.whl"
        with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
            for file in self._files:
                archive.write(file, file.relative_to(self.path.parent))
            for each in "METADATA", "WHEEL":
                archive.writestr(f"{name}.dist-info/{each}", self._metadata(each))
        return wheel

    def _make_checkout(self, checkout: Path) -> None:
        """Put each installed file back where it lies in a checkout, among the other sources."""
        shutil.unpack_archive(self.path / _OTHER_SOURCES, checkout)
        for file in self._files:
            package, *parts = file.relative_to(self.path.parent).parts
            if package == "_packcall_start":
                parts = ["cli", "_start", *parts]
            elif parts[0] not in ("cli", "ffi", "rpc", "runtime"):
                parts = ["api", *parts]
            copy = checkout.joinpath(*parts)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)


class Folder:
    """Wheels that the user has named. Those of other packages may serve as dependencies."""

    def __init__(self, path: Path, board: Board) -> None:
        """`path` is the folder, or the one wheel in it to use."""
        self.folder = path if path.is_dir() else path.parent
        self.path = _best(path, path.glob("packcall-*.whl") if path.is_dir() else [path], board)

    def __str__(self) -> str:
        return str(self.path)

    def contents(self) -> list[str]:
        others = (file.name for file in self.folder.glob("*.whl"))
        return [sha256_of(self.path), *sorted(n for n in others if not n.startswith("packcall-"))]

    def wheel(self, scratch: Path, on_step: Callable[[str], None]) -> Path:
        return self.path


Source = Union[Checkout, Installed, Folder]


def locate(given: str | None) -> Path:
    """Check the source that was given. By default it is this packcall, or its editable checkout."""
    if given is None:
        return _PACKAGE.parent if _PACKAGE.name == "api" else _PACKAGE
    path = Path(given).resolve(strict=True)
    if _is_checkout(path) or path.suffix == ".whl" or any(path.glob("packcall-*.whl")):
        return path
    raise DeployError(f"{given} is not a checkout of packcall, and has no packcall-*.whl")


def source_at(path: Path, board: Board) -> Source:
    if path == _PACKAGE:
        return Installed(path, board)
    return Checkout(path, board) if _is_checkout(path) else Folder(path, board)


def cython_pythons(path: Path, machine: str) -> list[int]:
    """List the minor versions of Python for which a source gives a Cython wheel, newest first."""
    if path == _PACKAGE or _is_checkout(path):
        return [sys.version_info[1]] if _can_build_cython() else []
    names = [each.name for each in path.glob("packcall-*.whl")] if path.is_dir() else [path.name]
    found = (re.search(rf"-cp3(\d+)-cp3\d+-.*_{machine}\.whl$", name) for name in names)
    return sorted((int(each[1]) for each in found if each), reverse=True)


def _can_build_cython() -> bool:
    return sys.platform == "linux" and Path(sysconfig.get_path("include"), "Python.h").exists()


def _kind_for(board: Board) -> str:
    has_our_python = board.python_version[:2] == sys.version_info[:2]
    return "cython" if has_our_python and _can_build_cython() else "portable"


def _glibc_needed(files: Iterable[Path]) -> tuple[int, ...]:
    """Return the newest glibc that any library names. Packed relocations came with 2.36."""
    libraries = (file.read_bytes() for file in files if file.suffix == ".so")
    texts = (each.replace(b"GLIBC_ABI_DT_RELR", b"GLIBC_2.36") for each in libraries)
    named = (name for each in texts for name in re.findall(rb"GLIBC_(2\.\d+)", each))
    return max((numbers(name.decode()) for name in named), default=())


def _build(checkout: Path, board: Board, scratch: Path, on_step: Callable[[str], None]) -> Path:
    """Build with this machine's compiler if the board can run what it makes, or else with zig."""
    output = scratch / "built"
    command = [sys.executable, str(checkout / _BUILDER), f"--output={output}"]
    command += f"--arch={board.machine}", f"--kind={_kind_for(board)}"
    is_alike = board.machine == platform.machine() and () < numbers(glibc_version()) <= board.glibc
    _pip.run(
        [*command, "--native"] if is_alike and shutil.which("cc") else command,
        f"packcall could not be built for {board.machine}",
        "If this machine is offline, name a folder of wheels from `make wheels` with --from.",
        lambda line: None if line.endswith(".whl") else on_step(line),
    )
    (wheel,) = output.glob("*.whl")
    return wheel


def _files(folder: Path, names: Iterable[str]) -> Iterator[Path]:
    """Yield the files that have these names in a folder or lie under them, without bytecode."""
    for top in map(folder.joinpath, names):
        for file in sorted(top.rglob("*")) if top.is_dir() else [top]:
            if file.is_file() and file.suffix != ".pyc" and not file.name.startswith("."):
                yield file


def _digests(folder: Path, files: Iterable[Path]) -> list[str]:
    return [f"{file.relative_to(folder)} {sha256_of(file)}" for file in files]


def _best(where: Path, wheels: Iterable[Path], board: Board) -> Path:
    """Choose the newest version among those that fit, and then the most specific tag."""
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
