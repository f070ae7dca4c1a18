"""Choosing a board's Python and runtimes together, from what it has and what the user asks."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import msgspec
from msgspec.structs import replace
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from packcall._deploy._connection import DeployError
from packcall._deploy._python import GLIBC, Portable, from_conda_forge
from packcall._deploy._survey import OLDEST_GLIBC, Board, Survey, dotted
from packcall.runtime._formats import BOARD_FILES
from packcall.runtime._pairings import (
    LITERT,
    OTHER,
    PAIRINGS,
    TFLITE_RUNTIME,
    Pairing,
    library_build,
    numbers,
    pairings,
)
from packcall.runtime._system import versions

_TFLITE = LITERT, TFLITE_RUNTIME
_LET_DEPLOY_CHOOSE = "Deploy with --forget in place of --python, and it brings one."
_USUAL_PYTHON = 11
_OLDEST_PYTHON = 9
_OLDEST_NATIVE_PYTHON = 10  # An older one has no LiteRT that the native engine can drive.


class Runtime(NamedTuple):
    """What a board needs to run one format of model."""

    requirements: Sequence[str]
    module: str = ""  # A new release must be able to import this.
    files: Sequence[str] = ()  # If given, only these patterns are sent, and no dependencies.
    format: str = ""  # A new release must be able to open this format's runtime.
    unasked: str = ""  # This is its name, if it comes only because a laptop has it. It may fail.


# `--with NAME` brings one of these, in place of the package of that name.
FURTHER_RUNTIMES = {
    name: Runtime(needs, files=files, format=name) for name, (needs, files) in BOARD_FILES.items()
}


class Choices(msgspec.Struct):
    """The options that a board remembers from one deploy to the next."""

    python: str = ""
    extra: list[str] = []
    unasked: dict[str, str] = {}  # These are the versions of a laptop's further runtimes.

    def updated(self, python: str | None, extra: Sequence[str]) -> Choices:
        """A requirement replaces an earlier one of its name, and one TFLite runtime the other."""
        names = set(map(name_of, extra))
        names.update(_TFLITE if names.intersection(_TFLITE) else ())
        kept = [each for each in self.extra if name_of(each) not in names]
        unasked = self.unasked | runtimes_here()
        return Choices(python or self.python, sorted([*kept, *extra]), unasked)


class Choice(NamedTuple):
    board: Board  # It has the chosen Python.
    portable: Portable | None  # This is that Python, if it is one that deploy brings.
    python_reason: str
    runtimes: list[Runtime]  # TFLite's is first.
    runtime_reason: str


def name_of(requirement: str) -> str:
    return canonicalize_name(Requirement(requirement).name)


def runtimes_here() -> dict[str, str]:
    """Return the version of each further runtime that this machine has, in any build."""
    found = versions()
    packages = {name: name_of(each.requirements[0]) for name, each in FURTHER_RUNTIMES.items()}
    return {
        name: found[build]
        for name, package in packages.items()
        for build in (f"{package}-gpu", package)
        if build in found
    }


def check_pins(extra: Sequence[str]) -> None:
    if set(map(name_of, extra)).issuperset(_TFLITE):
        raise ValueError(f"a board uses either {LITERT} or {TFLITE_RUNTIME}. Give --with only one.")


def choose(
    survey: Survey,
    found: Sequence[Board],
    choices: Choices,
    given: Portable | None = None,
    cython_pythons: Sequence[int] = (),
) -> Choice:
    """`found` has the board with each Python to choose from, unless an archive is `given`."""
    if given and given.machine != survey.board.machine:
        raise DeployError(f"{given.file} is for {given.machine}, and the board is {survey.board}.")
    found = [_with_python(survey, given)] if given else found
    usable = [
        each
        for each in found
        if (each.implementation, each.bits) == ("CPython", 64)
        and each.python_version >= (3, _OLDEST_PYTHON)
        and each.glibc >= OLDEST_GLIBC
    ]
    pins = [Requirement(each) for each in choices.extra if name_of(each) in _TFLITE]
    others = [each for each in choices.extra if name_of(each) not in FURTHER_RUNTIMES]
    further = [_further(each, others) for each in choices.extra if each not in others]
    further += [  # A model that TVM compiled needs the runtime of the same release.
        _further(f"{name}=={version}", others)._replace(format="", unasked=name)
        for name, version in choices.unasked.items()
        if name in FURTHER_RUNTIMES and name not in map(name_of, choices.extra)
    ]
    python_reason = "as --python asks" if choices.python else "which the board has"

    if not pins and (coral := next((each for each in usable if each.coral_packages), None)):
        runtime = Runtime(["numpy<2", *others], "tflite_runtime.interpreter")
        reason = "the board's own tflite-runtime, which came with Google's pycoral"
        return Choice(coral, None, python_reason, [runtime, *further], reason)

    board = found[0] if choices.python else survey.board
    glibc = f"glibc {dotted(board.glibc)}" if board.glibc else "no glibc"
    if choices.python and board.glibc < OLDEST_GLIBC:
        raise DeployError(
            f"--python {choices.python} has {glibc} on this board, and the runtimes need "
            f"{dotted(OLDEST_GLIBC)}. {_LET_DEPLOY_CHOOSE}"
        )
    if with_glibc := not choices.python and _needs_glibc(board, pins):
        board, usable = replace(board, glibc=GLIBC), []
    rows = _rows(board, pins, bool(choices.python))
    fits = [(row, each) for row in rows for each in usable if each.python_version[1] in row.pythons]
    if fits:
        row, board = fits[0]
    else:
        row = rows[0]
        need = f"{row.requirement} needs 64-bit CPython {row.python_text}"
        has = ", ".join(
            dict.fromkeys(f"{x.implementation} {dotted(x.python_version)}" for x in found)
        )
        if choices.python:
            raise DeployError(
                f"--python {choices.python} is {has}, and {need}. {_LET_DEPLOY_CHOOSE}"
            )
        given = from_conda_forge(board.machine, _minor_to_bring(row, cython_pythons), with_glibc)
        board = _with_python(survey, given)
        python_reason = (
            f"from conda-forge with glibc {dotted(GLIBC)}, as the board has {glibc}"
            if with_glibc
            else f"from conda-forge, as the board has {has or 'no Python'} and {need}"
        )

    requirements = [row.requirement] if _admits(pins, row) else []
    if row.package == TFLITE_RUNTIME:
        requirements.append("numpy<2")
    runtime = Runtime([*requirements, *others], f"{row.package.replace('-', '_')}.interpreter")
    reason = f"{pins[0]}, as --with asks" if pins else _reason(row, board)
    board = replace(board, coral_packages=())
    return Choice(board, given, python_reason, [runtime, *further], reason)


def _needs_glibc(board: Board, pins: Sequence[Requirement]) -> bool:
    """Return whether the board's glibc is too old for its best runtime.

    A TPU keeps the runtime that goes with its library, if the board's glibc allows any.
    """
    if board.glibc < OLDEST_GLIBC:
        return True
    if board.libedgetpu and not pins and pairings(library_build(board.libedgetpu), board.glibc):
        return False
    return _rows(replace(board, glibc=GLIBC), pins, False)[0].glibc > board.glibc


def _minor_to_bring(row: Pairing, cython_pythons: Sequence[int]) -> int:
    """Choose a version of Python that has a Cython wheel, unless that costs the native engine."""
    least = _OLDEST_NATIVE_PYTHON if row.package == LITERT else _OLDEST_PYTHON
    usual = min(row.pythons, key=lambda minor: abs(minor - _USUAL_PYTHON))
    return next((each for each in cython_pythons if each in row.pythons and each >= least), usual)


def _further(asked: str, others: Sequence[str]) -> Runtime:
    """A version or a URL, as in `tvm==0.27.*`, applies to the runtime's first package.

    A package that `others` name is also sent whole, and both copies must be of one release.
    """
    runtime, first = FURTHER_RUNTIMES[name_of(asked)], Requirement(asked)
    packages = list(map(name_of, runtime.requirements))
    first.name = packages[0]
    pins = [each for each in others if name_of(each) in packages]
    return runtime._replace(requirements=[*runtime.requirements, str(first), *pins])


def _with_python(survey: Survey, python: Portable) -> Board:
    path = f"{survey.root}/pythons/{python.name}/bin/python3"
    glibc = GLIBC if python.has_glibc else survey.board.glibc
    return replace(survey.board, python=path, python_version=python.version, glibc=glibc)


def _rows(board: Board, pins: Sequence[Requirement], python_is_named: bool) -> list[Pairing]:
    """The rows that would do, best first."""
    for_tpu = pairings(library_build(board.libedgetpu), board.glibc)
    for_cpu = pairings(OTHER, board.glibc)
    if not pins:  # A Python that suits no TPU still runs models on the CPU, and doctor says more.
        return for_tpu + for_cpu if python_is_named else for_tpu or for_cpu
    pin = pins[0]
    same = [row for row in PAIRINGS if row.package == canonicalize_name(pin.name)]
    for rows in for_tpu, for_cpu, [row for row in same if row.glibc <= board.glibc]:
        if admitted := [row for row in rows if row in same and _admits(pins, row)]:
            return admitted
    # The table lacks this release, so its Pythons are its wheel's, or those of the one before it.
    if pin.url:
        tags = parse_wheel_filename(PurePosixPath(unquote(urlsplit(pin.url).path)).name)[3]
        minors = [int(tag.interpreter[3:]) for tag in tags if tag.interpreter.startswith("cp3")]
        pythons = range(minors[0], minors[0] + 1) if minors else same[-1].pythons
        return [same[-1]._replace(pythons=pythons)]
    named = min((numbers(each.version) for each in pin.specifier), default=())
    same.sort(key=lambda row: numbers(row.version))
    return [[same[0], *(row for row in same if numbers(row.version) <= named)][-1]]


def _admits(pins: Sequence[Requirement], row: Pairing) -> bool:
    return all(not pin.url and row.version in pin.specifier for pin in pins)


def _reason(row: Pairing, board: Board) -> str:
    if row.library != OTHER:
        return f"{row.package} {row.version}, which goes with libedgetpu {board.libedgetpu}"
    if row.package == LITERT:
        return LITERT
    return f"{row.package} {row.version}, as LiteRT needs a newer glibc"
