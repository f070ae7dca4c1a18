"""What the operating system says of this machine and this process.

Any file in /sys, /proc or /dev may be absent, be forbidden, or fail when it is read.
"""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import re
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from pathlib import Path

#: This variable has what `packcall deploy` takes to reach this machine, so remedies can give it.
LOGIN = "PACKCALL_LOGIN"
#: This one names the system, if its drivers are for another C library than the runtimes are.
CPU_ONLY = "PACKCALL_CPU_ONLY"

_ANSWER_SECS = 2
_GETPROP = "system/bin/getprop"
_LAYERS = "ffi", "runtime", "rpc", "cli"
_RUNTIME_METADATA = (
    r"(?P<name>(ai_edge_litert|tflite_runtime|onnxruntime|apache_tvm|tvm)(_\w+)?)"
    r"-(?P<version>[^-]+)(-py.+)?\.(dist|egg)-info"
)


def root() -> Path:
    """The tests put a made-up machine here."""
    from pathlib import Path  # It would add a twentieth to `import packcall`.

    return Path(os.environ.get("PACKCALL_TEST_ROOT") or "/")


def find(pattern: str) -> list[Path]:
    """The paths under the root that match, with `policy4` before `policy10`."""
    with contextlib.suppress(OSError):
        return sorted(root().glob(pattern), key=lambda path: (len(str(path)), path))
    return []


def text(path: Path | str) -> str:
    """A file's content, or "". A relative path is under the root."""
    try:
        content = (root() / path).read_bytes()
    except OSError:
        return ""
    return (content or b"").decode(errors="replace").strip("\0 \t\n")


def integer(path: Path | str, base: int = 10) -> int | None:
    try:
        return int(text(path), base)
    except ValueError:
        return None


def thousands(path: Path | str) -> float | None:
    """The kernel counts in kHz and millidegrees, and we in MHz and degrees."""
    value = integer(path)
    return None if value is None else value / 1000


def ask(program: Path | str, *question: str) -> str:
    """Return what a program under the root answers, or "" if it cannot be asked."""
    import subprocess

    command = [str(root() / program), *question]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        answer = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_ANSWER_SECS
        )
        return answer.stdout.decode(errors="replace").strip()
    return ""


def is_android() -> bool:
    """A Linux that only borrows a phone's drivers has Android's programs too, beside its own."""
    return os.path.exists(root() / _GETPROP) and not os.path.exists(root() / "usr/bin")


def android_property(name: str) -> str:
    """Return one of Android's read-only properties, or "" on another system."""
    return _ask_once(root() / _GETPROP, name) if is_android() else ""


_ask_once = functools.cache(ask)


def machine_name() -> str:
    """Return the host's name or, as every phone is called localhost, a phone's model."""
    return android_property("ro.product.model") or platform.node()


def user_cache(*parts: str) -> str:
    """Where packcall keeps what it could make, or be sent, again."""
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(caches, "packcall", *parts)


def release() -> str:
    """Return packcall's version number, such as "0.2.0"."""
    number: str = sys.modules["packcall"].__version__  # Python has imported the parent package.
    return number


@functools.cache
def build() -> str:
    """Return the release and a digest of its Python source, such as "0.2.0+1a2b3c4d".

    A checkout and each wheel that is built from it give the same, on any machine.
    """
    import hashlib

    digest = hashlib.sha256()
    for name, path in sorted(_source_files()):
        with open(path, "rb") as file:
            digest.update(b"%s\0%s\0" % (name.encode(), file.read()))
    return f"{release()}+{digest.hexdigest()[:8]}"


def _source_files() -> Iterator[tuple[str, str]]:
    """Yield each module's name and path. In a checkout, `api` lies beside the other layers."""
    top = sys.modules["packcall"].__path__[0]
    layers = os.path.dirname(os.path.dirname(__file__))
    folders = [("", top), *((f"{layer}/", os.path.join(layers, layer)) for layer in _LAYERS)]
    skipped = {*_LAYERS, "cli/_start"}  # A wheel has that one outside the package.
    while folders:
        prefix, folder = folders.pop()
        for entry in list(os.scandir(folder)):
            name = prefix + entry.name
            if entry.name.endswith(".py") and entry.name[:-3].isidentifier():
                yield name, entry.path
            elif entry.is_dir() and entry.name != "__pycache__" and name not in skipped:
                folders.append((f"{name}/", entry.path))


def versions() -> dict[str, str]:
    """Return the versions of packcall's build, Python, NumPy and each installed model runtime."""
    known = {"packcall": build(), "python": platform.python_version(), "numpy": np.__version__}
    return {**known, **_runtime_versions()}


@functools.cache
def _runtime_versions() -> dict[str, str]:
    """Read the versions from the names of metadata folders, which imports no runtime.

    `importlib.metadata` would need the exact name of each vendor's build, such as onnxruntime-gpu.
    """
    found: dict[str, str] = {}
    for folder in sys.path:
        with contextlib.suppress(OSError):
            for name in sorted(os.listdir(folder or ".")):
                if match := re.fullmatch(_RUNTIME_METADATA, name):
                    found.setdefault(match["name"].replace("_", "-"), match["version"])
    return found


def glibc_version() -> str:
    """Such as "2.36", or "" with another C library."""
    try:
        return (os.confstr("CS_GNU_LIBC_VERSION") or "").removeprefix("glibc ")
    except (ValueError, OSError):
        return ""


if sys.platform == "linux":

    def usable_cores() -> int:
        return len(os.sched_getaffinity(0))

    def peak_rss_bytes() -> int:
        # getrusage would report the parent's peak if that was higher: it survives exec.
        with open("/proc/self/status", "rb") as status:
            return int(status.read().partition(b"VmHWM:")[2].split()[0]) * 1024

else:
    import resource

    def usable_cores() -> int:
        return os.cpu_count() or 1

    def peak_rss_bytes() -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def reset_peak_rss() -> None:
    """Only Linux can. Elsewhere, the peak is that of the process's whole life."""
    with contextlib.suppress(OSError), open("/proc/self/clear_refs", "w") as file:
        file.write("5")
