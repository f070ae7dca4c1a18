"""What a board is, and which of its Pythons can take packcall."""

from __future__ import annotations

import shlex

import msgspec

from packcall._deploy._agent._talk import MARK
from packcall._deploy._connection import Connection
from packcall._deploy._errors import DeployError

LITERT_GLIBC = (2, 34)  # Whatever its wheels' tags say.

_MACHINES = "aarch64", "x86_64"
_OLDEST_GLIBC = (2, 28)
_OLDEST_PYTHON = (3, 9)
_LAST_TFLITE_RUNTIME_PYTHON = (3, 11)
_PYTHONS = ["python3", *(f"python3.{minor}" for minor in range(13, 8, -1))]
_GET_A_PYTHON = (
    "Unpack a build from github.com/astral-sh/python-build-standalone on the board, and name it, "
    "as in `--python '~/python/bin/python3'`."
)

# Any Python, however old, must be able to say what it is. PyPI's pycoral has no utils/edgetpu.py.
_PROBE = """
import glob, json, os, platform, struct, sys
try:
    libc = os.confstr(2)  # _CS_GNU_LIBC_VERSION, which Python 2 has no name for.
    glibc = [int(n) for n in libc.split()[1].split(".")[:2]]
except Exception:
    glibc = None
def package(name, file):
    for folder in filter(os.path.isabs, sys.path):
        path = os.path.join(folder, name)
        if os.path.exists(os.path.join(path, file)):
            return [path] + sorted(glob.glob(path + "-*-info") + glob.glob(path + ".libs"))
    return []
coral, runtime = package("pycoral", "utils/edgetpu.py"), package("tflite_runtime", "interpreter.py")
print("\\n" + sys.argv[1] + json.dumps({
    "system": platform.system(), "machine": platform.machine(), "bits": struct.calcsize("P") * 8,
    "glibc": glibc, "python": sys.executable, "python_version": sys.version_info[:3],
    "implementation": platform.python_implementation(),
    "coral_packages": coral and runtime and coral + runtime,
}))
"""
_PROBE_SECS = 30
# One that has to be killed gives an empty answer. A system without `timeout` has no limit.
_EACH_PYTHON = """
limit=; command -v timeout > /dev/null && limit="timeout -s KILL {seconds}"
for python in {names}; do
    $limit "$python" {probe} < /dev/null
    [ $? = 137 ] && printf '\\n%s{{}}\\n' '{mark}'
done
exit 0
"""


class Board(msgspec.Struct, frozen=True):
    """A board, as one of its Pythons sees it."""

    machine: str
    glibc: tuple[int, int]  # Zeros, with another C library.
    python: str
    python_version: tuple[int, int, int]
    system: str = "Linux"
    bits: int = 64
    implementation: str = "CPython"
    coral_packages: tuple[str, ...] = ()  # Google's pycoral, and its own tflite-runtime.

    def __str__(self) -> str:
        python = f"Python {dotted(self.python_version)} ({self.python})"
        return f"{self.machine}, glibc {dotted(self.glibc)}, {python}"


def dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def survey(connection: Connection, python: str | None) -> Board:
    names = " ".join(map(_shell_word, [python] if python else _PYTHONS))
    probe = shlex.join(["-B", "-c", _PROBE, MARK])
    script = _EACH_PYTHON.format(names=names, probe=probe, seconds=_PROBE_SECS, mark=MARK)
    answers = list(connection.ask("exec sh", script))
    found = [
        msgspec.convert({**facts, "glibc": facts["glibc"] or (0, 0)}, Board)
        for facts in answers
        if facts
    ]
    if answers and not found:
        raise DeployError(
            f"{python or 'Python'} on {connection.destination} did not start within "
            f"{_PROBE_SECS} s. See whether it runs there by hand, or name another with --python."
        )
    if not found:
        lack = f"no Python that runs as {python!r}" if python else "no python3 on its PATH"
        raise DeployError(
            f"{connection.destination} has {lack}. Install one (`sudo apt install python3`), or "
            "give its path on the board with --python."
        )
    return choose(found, str(connection.destination))


def choose(found: list[Board], name: str) -> Board:
    """The first that will do, but one with Google's pycoral before any other."""
    usable = [board for board in found if not _obstacle(board)]
    if not usable:
        raise DeployError(f"{name} {_obstacle(found[0])}")
    return max(usable, key=lambda board: bool(board.coral_packages))


def _obstacle(board: Board) -> str | None:
    python = f"{board.implementation} {dotted(board.python_version)} ({board.python})"
    if board.system != "Linux":
        return f"runs {board.system}, and deploy serves only Linux. Install from source there."
    if board.bits != 64:
        return (
            f"has a 32-bit system (on {board.machine}), for which there are no wheels. Install a "
            "64-bit one, such as Raspberry Pi OS (64-bit), or copy the checkout there and run "
            "`pip install .` in it."
        )
    if board.machine not in _MACHINES:
        return f"is {board.machine}, and there are wheels only for {' and '.join(_MACHINES)}."
    if not any(board.glibc):
        return (
            "has no glibc (Alpine has musl), and neither LiteRT nor tflite-runtime runs without "
            "it. Use a system such as Debian, or a container of one."
        )
    if board.glibc < _OLDEST_GLIBC:
        return (
            f"has glibc {dotted(board.glibc)}, and packcall needs {dotted(_OLDEST_GLIBC)}. "
            "Upgrade it to Debian 10, Ubuntu 20.04 or later."
        )
    if board.implementation != "CPython" or board.python_version < _OLDEST_PYTHON:
        wanted = "3.9 to 3.11" if board.glibc < LITERT_GLIBC else "3.9 or later"
        return f"has {python}, and packcall needs CPython {wanted} there. {_GET_A_PYTHON}"
    too_new = board.python_version[:2] > _LAST_TFLITE_RUNTIME_PYTHON
    if too_new and board.glibc < LITERT_GLIBC and not board.coral_packages:
        return (
            f"has glibc {dotted(board.glibc)}, too old for LiteRT, and {python}, too new for "
            f"tflite-runtime. It needs Python 3.9 to 3.11. {_GET_A_PYTHON}"
        )
    return None


def _shell_word(path: str) -> str:
    return f'"$HOME"/{shlex.quote(path[2:])}' if path.startswith("~/") else shlex.quote(path)
