"""What a board is and has. Only `sh` is needed to find out."""

from __future__ import annotations

import json
import shlex
from typing import NamedTuple

import msgspec

from packcall._deploy._agent._board import MARK
from packcall._deploy._connection import Connection, DeployError
from packcall.rpc._client._ssh import INSTALL_DIR
from packcall.runtime._pairings import LIST_LIBRARIES, library_version, numbers

ANDROID = "Android"
_MACHINES = "aarch64", "x86_64"
OLDEST_GLIBC = 2, 28  # A board with an older one, or with none, is brought another.
_PYTHONS = ["python3", *(f"python3.{minor}" for minor in range(14, 8, -1))]

# A small system has no getconf, but glibc prints its version when it is run. The fifth byte of a
# program is its ELF class, which tells a 32-bit system under a 64-bit kernel.
_SYSTEM = rf"""
exec 2> /dev/null
say() {{ printf '\n%s%s %s\n' '{MARK}' "$1" "$2"; }}
say system "$([ -x /system/bin/getprop ] && [ ! -d /usr/bin ] && echo {ANDROID} || uname -s)"
say machine "$(uname -m)"
say class "$(dd if=/bin/sh bs=1 skip=4 count=1 | tr '\001\002' 12)"
say glibc "$(getconf GNU_LIBC_VERSION ||
    "$(sed -n 's,.* \(/.*/libc[-.].*\),\1,p' /proc/self/maps | sed 1q)" |
    sed -n 's/^GNU C Library.* version //p')"
say libedgetpu "$({shlex.join(LIST_LIBRARIES)})"
say copied "$(ls -d /usr/lib*/libedgetpu.so.1 /usr/*/*/libedgetpu.so.1)"
say home "$HOME"
say uid "$(id -u)"
[ -d "$PACKCALL_TEST_ROOT/run/systemd/system" ] && say systemd yes
cd "$HOME"/{INSTALL_DIR} || exit 0
say remembered "$(cat choices.json)"
say brought "$(cd pythons && for each in cpython-*; do
    "$each/bin/python3" -IBc 'import ssl, venv' < /dev/null && printf '%s ' "$each"
done)"
exit 0
"""

# Any Python, however old, must be able to say what it is. PyPI's pycoral has no utils/edgetpu.py.
# A Python that an earlier deploy brought may have a glibc of its own.
_PROBE = """
import glob, json, os, platform, struct, sys
def package(name, file):
    for folder in filter(os.path.isabs, sys.path):
        path = os.path.join(folder, name)
        if os.path.exists(os.path.join(path, file)):
            return [path] + sorted(glob.glob(path + "-*-info") + glob.glob(path + ".libs"))
    return []
coral, runtime = package("pycoral", "utils/edgetpu.py"), package("tflite_runtime", "interpreter.py")
facts = {
    "python": sys.executable, "python_version": sys.version_info[:3],
    "bits": struct.calcsize("P") * 8,
    "implementation": platform.python_implementation(),
    "coral_packages": coral and runtime and coral + runtime,
}
if os.path.isdir(os.path.join(sys.prefix, "glibc")):
    facts["glibc"] = [int(each) for each in os.confstr("CS_GNU_LIBC_VERSION")[6:].split(".")]
print("\\n" + sys.argv[1] + json.dumps(facts))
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
    """A board, with one of its Pythons or with none."""

    machine: str
    glibc: tuple[int, ...]  # This is its Python's, and is empty with another C library.
    python: str = ""
    python_version: tuple[int, ...] = ()
    system: str = "Linux"
    bits: int = 64
    implementation: str = "CPython"
    coral_packages: tuple[str, ...] = ()  # These are Google's pycoral, and its own tflite-runtime.
    libedgetpu: str = ""  # This is its Debian package's version, or says that it has no package.

    @property
    def shell(self) -> str:
        return "/system/bin/sh" if self.system == ANDROID else "/bin/sh"

    def __str__(self) -> str:
        python = self.python and f"Python {dotted(self.python_version)} ({self.python})"
        library = self.libedgetpu and f"libedgetpu {self.libedgetpu}"
        glibc = f"glibc {dotted(self.glibc)}" if self.glibc else "no glibc"
        parts = self.machine, self.system if self.system == ANDROID else glibc, library, python
        return ", ".join(filter(None, parts))


class Survey(NamedTuple):
    board: Board  # It has no Python yet.
    root: str  # This is packcall's folder there.
    uid: int = 0
    has_systemd: bool = False
    remembered: str = ""  # This is the JSON of the last deploy's choices.
    brought: tuple[str, ...] = ()  # These name the Pythons that were brought, and still run.


def dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def survey(connection: Connection) -> Survey:
    """Refuse a board that no choice of Python would help."""
    said = dict(line.partition(" ")[::2] for line in connection.lines("exec sh", _SYSTEM))
    board = Board(
        said["machine"],
        () if said["system"] == ANDROID else numbers(said["glibc"])[:2],
        system=said["system"],
        bits=32 if said["class"] == "1" else 64,
        libedgetpu=library_version(said["libedgetpu"]) or (said["copied"] and "of no package"),
    )
    if reason := obstacle(board):
        raise DeployError(f"{connection.destination} {reason}")
    return Survey(
        board,
        f"{said['home'].rstrip('/')}/{INSTALL_DIR}",
        int(said["uid"] or 0),
        "systemd" in said,
        said.get("remembered", ""),
        tuple(said.get("brought", "").split()),
    )


def pythons_on(connection: Connection, board: Board, python: str | None) -> list[Board]:
    """The board with the Python that is named, or else with each one on its PATH."""
    names = " ".join(map(_shell_word, [python] if python else _PYTHONS))
    probe = shlex.join(["-B", "-c", _PROBE, MARK])
    script = _EACH_PYTHON.format(names=names, probe=probe, seconds=_PROBE_SECS, mark=MARK)
    answers = list(map(json.loads, connection.lines("exec sh", script)))
    known = msgspec.to_builtins(board)
    found = [msgspec.convert(known | facts, Board) for facts in answers if facts]
    if python and not found:
        lack = (
            f"{python} on {connection.destination} did not start within {_PROBE_SECS} s."
            if answers
            else f"{connection.destination} has no Python that runs as {python!r}."
        )
        raise DeployError(f"{lack} Name another with --python, or let deploy choose with --forget.")
    return found


def obstacle(board: Board) -> str | None:
    if board.system not in ("Linux", ANDROID):
        return f"runs {board.system}, and deploy serves only Linux. Install from source there."
    if board.system == ANDROID and (board.bits != 64 or board.machine not in _MACHINES):
        return "has a 32-bit Android, and NumPy and the runtimes publish only 64-bit wheels."
    if board.bits != 64:
        return (
            "has a 32-bit system, for which NumPy and msgspec publish no wheels, so write a 64-bit "
            "one to its card, such as Raspberry Pi OS (64-bit) on a Pi 3, 4, 5 or Zero 2."
        )
    if board.machine not in _MACHINES:
        return f"is {board.machine}, and there are wheels only for {' and '.join(_MACHINES)}."
    return None


def _shell_word(path: str) -> str:
    return f'"$HOME"/{shlex.quote(path[2:])}' if path.startswith("~/") else shlex.quote(path)
