"""What the operating system says of this machine and this process.

Any file in /sys, /proc or /dev may be absent, be forbidden, or fail when it is read.
"""

from __future__ import annotations

import contextlib
import os
import platform
import sys
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from pathlib import Path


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


def user_cache(*parts: str) -> str:
    """Where packcall keeps what it could make, or be sent, again."""
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(caches, "packcall", *parts)


def versions() -> dict[str, str]:
    from importlib.metadata import version

    return {
        "packcall": version("packcall"),
        "python": platform.python_version(),
        "numpy": np.__version__,
    }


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
