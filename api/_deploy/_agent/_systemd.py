"""The board's systemd: putting a unit in place, seeing it serve, and taking it back."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path
from typing import Any, NamedTuple

from packcall._deploy._agent._talk import Failure, run
from packcall._deploy._agent._unit import NAME

_SYSTEM = Path(os.environ.get("PACKCALL_TEST_ROOT") or "/")  # The tests make up a machine.
_UNITS = "etc/systemd/system"
_START_SECS = 90
_REGISTER_SECS = 20
_WRITE = 'umask 022 && printf %s "$1" > "$0.new" && sync "$0.new" && mv -f "$0.new" "$0"'
_VISIT = """
import sys
sys.tracebacklimit = 0
from packcall import rpc
try:
    rpc.connect(sys.argv[1], int(sys.argv[2]), credentials=sys.argv[3] or None).close()
except rpc.BoardBusyError:
    pass  # It has a client already.
"""
# A tracker adds to a board's name if several have it, and a server adds its TPU's. Either may cut a
# long one.
_LOOK_UP = """
import socket, sys, time
from packcall import rpc
address, key, name, credentials, seconds = sys.argv[1:]
host, _, port = address.rpartition(":")
name = name or socket.gethostname()
starts = name[:32] if len(name) > 32 else (f"{name}@", f"{name}-usb", f"{name}-pci")
deadline = time.monotonic() + float(seconds)
while True:
    try:
        tracker = rpc.connect_tracker(host.strip("[]"), int(port), credentials=credentials or None)
        names = [each.name for each in tracker.summary().boards if each.key == key]
        if any(each == name or each.startswith(starts) for each in names):
            break
    except rpc.RPCError as error:
        sys.exit(str(error))
    if time.monotonic() > deadline:
        sys.exit("the tracker answers, but does not list it. See `journalctl -u packcall` there.")
    time.sleep(0.2)
"""


class Root(NamedTuple):
    """A way to run commands as root. A password goes to sudo's input, and never in a command."""

    prefix: list[str]
    typed: str = ""

    def run(self, *command: str | Path) -> str:
        return run(*self.prefix, *command, input=self.typed)


def unit_path() -> Path | None:
    """Where the unit belongs, or None if systemd is not running. This is sd_booted(3)'s test."""
    return _SYSTEM / _UNITS / NAME if (_SYSTEM / "run/systemd/system").is_dir() else None


def way_to_root(password: str | None) -> Root | None:
    """None if there is no sudo, or if it wants a password and none is given."""
    with contextlib.suppress(Failure):
        if run("id", "-u").strip() == "0":
            return Root([])
        if not password:
            run("sudo", "-n", "sh", "-c", ":")
            return Root(["sudo", "-n"])
    if not password:
        return None
    sudo = Root(["sudo", "-kS", "--prompt="], f"{password}\n")
    try:
        sudo.run("sh", "-c", ":")
    except Failure as failure:
        raise Failure(f"sudo refused, and the service was not changed:\n{failure}") from None
    return sudo


def is_enabled() -> bool:
    return os.path.lexists(_SYSTEM / _UNITS / "multi-user.target.wants" / NAME)


def is_serving(sudo: Root | None, settings: dict[str, Any]) -> bool:
    try:
        state = _state(sudo)
    except Failure:
        return False
    is_loaded = is_enabled() and state.get("NeedDaemonReload") != "yes"
    return is_loaded and _listens(state.get("MainPID", "0"), settings["port"])


def load(sudo: Root, path: Path, unit: str) -> None:
    sudo.run("sh", "-c", _WRITE, path, unit)
    sudo.run("systemctl", "daemon-reload")


def disable(sudo: Root) -> None:
    sudo.run("systemctl", "disable", "--now", NAME)


def start(sudo: Root, path: Path, unit: str) -> None:
    load(sudo, path, unit)
    sudo.run("systemctl", "enable", NAME)
    sudo.run("systemctl", "restart", NAME)


def remove(sudo: Root, path: Path) -> None:
    if path.exists():
        disable(sudo)
        sudo.run("rm", "-f", path)
        sudo.run("systemctl", "daemon-reload")


def await_port(sudo: Root, port: int) -> None:
    """Wait until the service's own process listens. Another that has the port does not count."""
    deadline = time.monotonic() + _START_SECS
    first = pid = _state(sudo).get("MainPID", "0")
    while not _listens(pid, port):
        if pid == "0" or pid != first:
            raise Failure("it exited")
        if time.monotonic() > deadline:
            raise Failure(f"it was not listening on port {port} after {_START_SECS} s")
        time.sleep(0.1)
        pid = _state(sudo).get("MainPID", "0")


def visit(release: Path, settings: dict[str, Any]) -> None:
    """Open a session, as a client would."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings["host"], settings["host"])
    where = host, str(settings["port"]), settings.get("credentials", "")
    run(release / "bin" / "python", "-I", "-c", _VISIT, *where, timeout=_START_SECS)


def await_registration(release: Path, settings: dict[str, Any]) -> None:
    """Ask the tracker from here, as the laptop may know it by another address, or not reach it."""
    given = (settings.get(name, "") for name in ("tracker", "key", "name", "credentials"))
    run(release / "bin" / "python", "-I", "-c", _LOOK_UP, *given, str(_REGISTER_SECS))


def log(sudo: Root) -> str:
    try:
        return sudo.run("journalctl", "-qu", NAME, "-n", "12", "-o", "cat", "--no-pager").strip()
    except Failure:
        return ""


def _state(sudo: Root | None) -> dict[str, str]:
    command = "systemctl", "show", "--property=MainPID,NeedDaemonReload", NAME
    try:
        shown = run(*command)
    except Failure:  # Without dbus, only root can ask systemd.
        if not sudo:
            raise
        shown = sudo.run(*command)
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
