"""The text of the systemd unit."""

from __future__ import annotations

import hashlib
import json
import os
from pathlib import Path
from typing import Any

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

[Install]
WantedBy=multi-user.target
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


def render(release: Path, settings: dict[str, Any], uid: int) -> str:
    command = " ".join(map(_quote, [*_EXEC, *server_command(release, settings)]))
    header = _HEADER + json.dumps({"uid": uid, "server": settings})
    return _TEMPLATE.format(header=header, uid=uid, command=command)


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
