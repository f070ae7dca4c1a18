"""The board's systemd: putting a unit in place, seeing it serve, and taking it back."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path
from typing import Any

from packcall._deploy._agent._talk import Failure, run
from packcall._deploy._agent._unit import NAME

_START_SECS = 90
_WRITE = 'umask 022 && cat > "$0.new" && sync "$0.new" && mv -f "$0.new" "$0"'
_VISIT = """
import sys
sys.tracebacklimit = 0
from packcall import rpc
try:
    rpc.connect(sys.argv[1], int(sys.argv[2]), credentials=sys.argv[3] or None).close()
except rpc.BoardBusyError:
    pass  # It has a client already.
"""


def unit_path() -> Path | None:
    """Where the unit belongs, or None if systemd is not running."""
    try:
        folders = run("systemctl", "show", "--property=UnitPath", "--value").split()
    except Failure:
        return None
    return next((Path(f, NAME) for f in folders if f.endswith("/etc/systemd/system")), None)


def way_to_root() -> list[str] | None:
    """What to put before a command to run it as root, or None if that would take a password."""
    with contextlib.suppress(Failure):
        if run("id", "-u").strip() == "0":
            return []
        run("sudo", "-n", "sh", "-c", ":")
        return ["sudo", "-n"]
    return None


def is_enabled() -> bool:
    return _state().get("UnitFileState") == "enabled"


def is_serving(settings: dict[str, Any]) -> bool:
    state = _state()
    is_loaded = state.get("UnitFileState") == "enabled" and state.get("NeedDaemonReload") != "yes"
    return is_loaded and _listens(state.get("MainPID", "0"), settings["port"])


def load(sudo: list[str], path: Path, unit: str) -> None:
    run(*sudo, "sh", "-c", _WRITE, path, input=unit)
    run(*sudo, "systemctl", "daemon-reload")


def disable(sudo: list[str]) -> None:
    run(*sudo, "systemctl", "disable", "--now", NAME)


def start(sudo: list[str], path: Path, unit: str) -> None:
    load(sudo, path, unit)
    run(*sudo, "systemctl", "enable", NAME)
    run(*sudo, "systemctl", "restart", NAME)


def remove(sudo: list[str], path: Path) -> None:
    if path.exists():
        disable(sudo)
        run(*sudo, "rm", "-f", path)
        run(*sudo, "systemctl", "daemon-reload")


def await_port(port: int) -> None:
    """Wait until the service's own process listens. Another that has the port does not count."""
    deadline = time.monotonic() + _START_SECS
    first = pid = _state().get("MainPID", "0")
    while not _listens(pid, port):
        if pid == "0" or pid != first:
            raise Failure("it exited")
        if time.monotonic() > deadline:
            raise Failure(f"it was not listening on port {port} after {_START_SECS} s")
        time.sleep(0.1)
        pid = _state().get("MainPID", "0")


def visit(release: Path, settings: dict[str, Any]) -> None:
    """Open a session, as a client would."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings["host"], settings["host"])
    where = host, str(settings["port"]), settings.get("credentials", "")
    run(release / "bin" / "python", "-I", "-c", _VISIT, *where, timeout=_START_SECS)


def log(sudo: list[str]) -> str:
    try:
        return run(*sudo, "journalctl", "-qu", NAME, "-n", "12", "-o", "cat", "--no-pager").strip()
    except Failure:
        return ""


def _state() -> dict[str, str]:
    shown = run("systemctl", "show", "--property=MainPID,UnitFileState,NeedDaemonReload", NAME)
    return dict(line.partition("=")[::2] for line in shown.splitlines())


def _listens(pid: str, port: int) -> bool:
    sockets = set()
    for table in "tcp", "tcp6":
        with contextlib.suppress(OSError):
            for row in map(str.split, Path("/proc/net", table).read_text().splitlines()):
                if row[1].endswith(f":{port:04X}") and row[3] == "0A":  # TCP_LISTEN
                    sockets.add(f"socket:[{row[9]}]")
    with contextlib.suppress(OSError):
        for descriptor in Path("/proc", pid, "fd").iterdir():
            with contextlib.suppress(OSError):
                if os.readlink(descriptor) in sockets:
                    return True
    return False
