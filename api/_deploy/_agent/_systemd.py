"""The board's systemd: writing a unit, putting it in place, seeing it serve, and removing it."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import time
from pathlib import Path
from typing import Any, NamedTuple

from packcall._deploy._agent._board import SYSTEM, Failure, run

NAME = "packcall.service"

_HEADER = "# Written by `packcall deploy`, which keeps these settings: "
# systemd refuses a program whose path has a quote or a backslash, but takes any argument.
_EXEC = ["/bin/sh", "-c", 'exec "$0" "$@"']
_TEMPLATE = """\
{header}
# To change anything else, use `systemctl edit packcall`.

[Unit]
Description=packcall server
Wants=network-online.target
After=network-online.target
StartLimitIntervalSec=0

[Service]
User={uid}
WorkingDirectory=~
ExecStart={command}
SyslogIdentifier=packcall
Restart=always
RestartSec=2
TimeoutStopSec=20
# The server stops its own worker, and outlives one that runs out of memory.
KillMode=mixed
OOMPolicy=continue

# Clients run code as this user, who may have sudo. That code must not run sudo, change a file that
# a login runs, or reach one of the user's other processes. Linux bars it from those because its
# group is not theirs. It keeps the user's other groups, which give access to a TPU and a GPU.
NoNewPrivileges=yes
Group=65534
ProtectSystem=strict
ProtectHome=read-only
InaccessiblePaths=-/run/user -/run/docker.sock{ssh_keys}
ReadWritePaths=/tmp -/var/tmp -/run/lock
CacheDirectory=packcall
Environment=XDG_CACHE_HOME=/var/cache/packcall

[Install]
WantedBy=multi-user.target
"""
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


def server_command(release: Path, settings: dict[str, Any]) -> list[str]:
    """`settings` are the options of `packcall server`, by name."""
    options = [
        f"--{name}" if value is True else f"--{name}={value}" for name, value in settings.items()
    ]
    return [str(release / "bin" / "packcall"), "server", *options]


def with_credentials(root: Path, settings: dict[str, Any], secret: str | None) -> dict[str, Any]:
    if not secret:
        return settings
    name = hashlib.sha256(secret.encode("latin-1")).hexdigest()[:16]
    return {**settings, "credentials": str(root / "credentials" / f"{name}.pem")}


def render(release: Path, settings: dict[str, Any], uid: int, home: Path) -> str:
    """Return the text of the unit that runs a release's server as a user."""
    command = " ".join(map(_quote, [*_EXEC, *server_command(release, settings)]))
    header = _HEADER + json.dumps({"uid": uid, "server": settings})
    # A setting that lists paths has no escapes, so it cannot name every folder.
    ssh_keys = f" -{home}/.ssh" if re.fullmatch(r"[\w/.@-]+", str(home), re.ASCII) else ""
    return _TEMPLATE.format(header=header, uid=uid, command=command, ssh_keys=ssh_keys)


def settings_in(unit: str) -> dict[str, Any] | None:
    """None, unless a deploy by this user wrote it."""
    try:
        kept = json.loads(unit.partition("\n")[0].removeprefix(_HEADER))
        return dict(kept["server"]) if kept["uid"] == os.getuid() else None
    except (ValueError, KeyError, TypeError):
        return None


def _quote(word: str) -> str:
    """One argument, as systemd.service(5) reads it: no specifier, variable or escape acts."""
    special = {"%": "%%", "$": "$$", '"': '\\"', "\\": "\\\\"}
    characters = (
        special.get(chr(byte), chr(byte)) if 32 <= byte < 127 else f"\\x{byte:02x}"
        for byte in os.fsencode(word)
    )
    return f'"{"".join(characters)}"'


class Root(NamedTuple):
    """A way to run commands as root. A password goes to sudo's input, and never in a command."""

    prefix: list[str]
    typed: str = ""

    def run(self, *command: str | Path) -> str:
        return run(*self.prefix, *command, input=self.typed)


def unit_path() -> Path | None:
    """Where the unit belongs, or None if systemd is not running. This is sd_booted(3)'s test."""
    return SYSTEM / _UNITS / NAME if (SYSTEM / "run/systemd/system").is_dir() else None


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
    return os.path.lexists(SYSTEM / _UNITS / "multi-user.target.wants" / NAME)


def is_serving(sudo: Root | None, settings: dict[str, Any]) -> bool:
    try:
        state = _state(sudo)
    except Failure:
        return False
    is_loaded = is_enabled() and state.get("NeedDaemonReload") != "yes"
    return is_loaded and _listens(sudo, state.get("MainPID", "0"), settings["port"])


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
    while not _listens(sudo, pid, port):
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


def _listens(sudo: Root | None, pid: str, port: int) -> bool:
    """Whether the service's process has the port.

    Only root can list that process's sockets. Without root, a socket of this user's must do.
    """
    sockets = []
    for table in "tcp", "tcp6":
        with contextlib.suppress(OSError):
            for row in map(str.split, Path("/proc/net", table).read_text().splitlines()):
                is_listening = row[1].endswith(f":{port:04X}") and row[3] == "0A"
                if is_listening and int(row[7]) == os.getuid():
                    sockets.append(f"socket:[{row[9]}]")
    if pid == "0" or not sockets:
        return False
    if not sudo:
        return True
    files = sudo.run("sh", "-c", 'ls -l "/proc/$0/fd" || :', pid)  # A file may close meanwhile.
    return any(socket in files for socket in sockets)
