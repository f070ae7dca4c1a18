"""A machine reached through the system's `ssh`, so that the user's keys and configuration apply."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
from typing import NamedTuple

from packcall.rpc._errors import ConnectionLostError, RPCError
from packcall.rpc._text import last_lines

INSTALL_DIR = ".local/share/packcall"  # This is under the board user's home.
SSH_FAILED = 255  # This exit status is ssh's own, and not the command's.
# These options use a master's login. If it has gone, ssh would otherwise log in afresh.
SHARING = "-oControlMaster=no", "-oProxyCommand=false"
_MENDEL_KEY = "~/.config/mdt/keys/mdt.key"  # Coral's mdt makes it, and puts it on a Dev Board.

# Neither the user nor the host may start with a dash, which a ProxyCommand would take for a flag.
_DESTINATION = re.compile(
    r"(?:ssh://)?(?:(?P<user>\w[\w.@+-]*)@)?"
    r"(?:\[(?P<ipv6>[0-9A-Fa-f:.]+(?:%[\w.-]+)?)\]|(?P<host>\w[\w.-]*))(?::(?P<port>[0-9]{1,5}))?/?"
)
# Whatever the user's configuration says, there is no terminal, and no wait outlasts a dead board.
_OPTIONS = [
    "RequestTTY=no",
    "RemoteCommand=none",
    "ConnectTimeout=20",
    "ServerAliveInterval=5",
    "ServerAliveCountMax=6",
]


class Destination(NamedTuple):
    user: str | None
    host: str  # This may be an alias from the user's configuration.
    port: int | None

    @classmethod
    def parse(cls, text: str) -> Destination:
        match = _DESTINATION.fullmatch(text.strip())
        if not match or not 0 < int(match["port"] or 22) < 65536:
            raise ValueError(f"{text!r} is not [ssh://][USER@]HOST[:PORT], such as pi@coral.local")
        port = int(match["port"]) if match["port"] else None
        return cls(match["user"], match["ipv6"] or match["host"], port)

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return (
            (f"{self.user}@" if self.user else "") + host + (f":{self.port}" if self.port else "")
        )

    def command(self, script: str, *options: str) -> list[str]:
        """The arguments that run a `sh` script there. `options` are ssh's, and override ours."""
        words = self._ssh(*options, *self._keys())
        return [*words, f"exec sh -c {shlex.quote(script)}"]

    def has_master(self) -> bool:
        """Whether the user's configuration shares a login that is open now."""
        return self._ask_ssh("-Ocheck").returncode == 0

    def _keys(self) -> list[str]:
        """Naming one key turns off ssh's usual ones, so those are named again before Mendel's."""
        if not os.path.exists(key := os.path.expanduser(_MENDEL_KEY)):
            return []
        settings = [line.partition(" ")[::2] for line in self._ask_ssh("-G").stdout.splitlines()]
        if ("user", "mendel") not in settings:
            return []
        usual = [os.path.expanduser(value) for name, value in settings if name == "identityfile"]
        return [f"-i{each}" for each in (*usual, key) if os.path.exists(each)]

    def _ask_ssh(self, option: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            self._ssh(option), stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
        )

    def _ssh(self, *options: str) -> list[str]:
        if not (ssh := shutil.which("ssh")):
            raise RPCError(f"reaching {self} needs the `ssh` command. Install OpenSSH's client.")
        words = [ssh, *options, *(f"-o{option}" for option in _OPTIONS)]
        words += ["-l", self.user] if self.user else []
        words += ["-p", str(self.port)] if self.port else []
        return [*words, "--", self.host]

    def unreachable(self, ssh_output: str) -> ConnectionLostError:
        """The error for an exit status of SSH_FAILED."""
        port = f"-p {self.port} " if self.port else ""
        login = f"{self.user}@{self.host}" if self.user else self.host
        advice = f"Check that `ssh {port}{login}` logs in."
        if self.user == "mendel":
            advice += f" On Mendel, `mdt shell` over USB first sets up {_MENDEL_KEY}."
        return ConnectionLostError(
            f"ssh failed to reach {self}: {last_lines(ssh_output) or 'it gave no reason'}\n{advice}"
        )
