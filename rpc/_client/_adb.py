"""An Android phone, reached through the system's `adb`.

A command goes through `adb shell`. A connection goes straight through adb's server, as SERVICES.TXT
in adb's source describes. Unlike `adb forward`, that opens no port and leaves nothing behind.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import socket
import subprocess
import time
from typing import Any, NamedTuple

from packcall.rpc._errors import ConnectionLostError, RPCError
from packcall.rpc._text import last_lines, printable
from packcall.rpc._wire._sockets import receive_exactly, tune

SCHEME = "adb://"

_DESTINATION = re.compile(rf"{SCHEME}(?P<serial>[\w\[][^/\x00-\x1f]*)?/?")
# The shell's user has no home and a umask of 0. adbd hangs up on a command whose client has gone,
# and ours must finish what they have begun, as they do under ssh. A Linux board may have adbd too.
_PREAMBLE = (
    "trap '' HUP; umask 077; "
    "[ -x /system/bin/getprop ] && export HOME=/data/local/tmp/packcall TMPDIR=/data/local/tmp; "
)
_ANSWER_SECS = 30
_SETTLE_SECS = 3  # A phone has a passing state just after it is plugged in, or adb has started.
_PASSING = {"authorizing", "connecting", "offline"}
_PLUG_IN = "Plug it in with a data cable, and turn on USB debugging in its Developer options."
_TROUBLES = {
    "unauthorized": 'has not authorised this machine. Unlock it, and accept "Allow USB debugging?"',
    "no permissions": (
        "is plugged in, but this user may not open its USB device. Install Android's udev rules "
        "(android-sdk-platform-tools-common on Debian), join the group plugdev, and replug it."
    ),
}


class Phone(NamedTuple):
    serial: str = ""  # If it is empty, this is the phone in $ANDROID_SERIAL, or else the only one.

    @classmethod
    def parse(cls, text: str) -> Phone:
        if not (match := _DESTINATION.fullmatch(text.strip())):
            raise ValueError(f"{text!r} is not adb://[SERIAL], with a serial from `adb devices`")
        return cls(match["serial"] or "")

    def __str__(self) -> str:
        return SCHEME + self.serial

    def find(self) -> Phone:
        """Return this phone with its serial, or raise why it cannot be used."""
        serial = self.serial or os.environ.get("ANDROID_SERIAL", "")
        deadline = time.monotonic() + _SETTLE_SECS
        while True:
            states = _devices()
            found, state = _choose(serial, states)
            if state == "device":
                return found
            if state not in _PASSING or time.monotonic() > deadline:
                break
            time.sleep(0.2)
        if trouble := next((text for x, text in _TROUBLES.items() if state.startswith(x)), None):
            raise RPCError(f"the phone {found} {trouble}")
        raise ConnectionLostError(
            f"adb says that the phone {found} is {state}. Start Android, and plug it in again."
        )

    def command(self, script: str) -> list[str]:
        """Return the arguments that run a `sh` script there."""
        return [_adb(), "-s", self.serial, "shell", "-T", _PREAMBLE + script]

    def model(self) -> str:
        return _run(self.command("getprop ro.product.model")).stdout.strip()

    def dial(self, name: str) -> socket.socket:
        """Connect to one of the phone's abstract sockets."""
        return self._ask_server(f"localabstract:{name}")

    def why_lost(self) -> str | None:
        """Say that the phone has gone, if that is why a command or a connection has ended."""
        try:
            self._ask_server().close()
        except OSError:
            return "the phone has gone from adb, as when its cable is pulled or it restarts"
        return None

    def _ask_server(self, *requests: str) -> socket.socket:
        with contextlib.ExitStack() as cleanup:
            sock = cleanup.enter_context(_Stream(fileno=_connect_to_server().detach()))
            sock.settimeout(_ANSWER_SECS)
            tune(sock)
            try:
                for request in map(str.encode, (f"host:transport:{self.serial}", *requests)):
                    sock.sendall(b"%04x%s" % (len(request), request))
                    if receive_exactly(sock, 4) != b"OKAY":
                        said = receive_exactly(sock, int(receive_exactly(sock, 4), 16))
                        raise ConnectionRefusedError(0, f"adb says {said.decode(errors='replace')}")
            except (EOFError, ValueError):
                raise ConnectionResetError(0, "adb's server hung up") from None
            sock.phone = self
            cleanup.pop_all()
        return sock


class _Stream(socket.socket):
    """A connection to a phone, which does not merely end if the phone goes, but says so."""

    phone: Phone | None = None

    def recv_into(self, *args: Any, **options: Any) -> int:
        with contextlib.suppress(ConnectionResetError):
            if size := super().recv_into(*args, **options):
                return size
        if reason := self.phone and self.phone.why_lost():
            raise ConnectionResetError(reason)
        return 0


def _choose(serial: str, states: dict[str, str]) -> tuple[Phone, str]:
    """Return the phone that is meant, and its state. adb goes on listing one that is offline."""
    present = [each for each in states if states[each] != "offline"] or list(states)
    choices = " or ".join(printable(str(Phone(each))) for each in present)
    if serial and serial not in states:
        advice = f"It lists only {choices}." if states else _PLUG_IN
        raise ConnectionLostError(f"adb finds no phone with the serial {serial}. {advice}")
    if not states:
        raise ConnectionLostError(f"adb finds no phone. {_PLUG_IN}")
    if not serial and len(present) > 1:
        raise RPCError(f"adb finds {len(present)} phones. Name one, as {choices}.")
    return Phone(serial or present[0]), states[serial or present[0]]


def _devices() -> dict[str, str]:
    """Return each phone's state by its serial. This starts adb's server if need be."""
    done = _run([_adb(), "devices"])
    if done.returncode:
        raise RPCError(f"`adb devices` failed: {last_lines(done.stderr)}")
    return dict(line.partition("\t")[::2] for line in done.stdout.splitlines() if "\t" in line)


def _run(command: list[str]) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command, input="", capture_output=True, errors="replace", timeout=_ANSWER_SECS
        )
    except subprocess.TimeoutExpired:
        raise ConnectionLostError(
            f"adb did not answer in {_ANSWER_SECS} s. Run `adb kill-server`, and try again."
        ) from None


def _adb() -> str:
    if not (adb := shutil.which("adb")):
        raise RPCError(
            "reaching a phone needs the `adb` command. Install Android's platform tools, as with "
            "`sudo apt install adb` or `brew install android-platform-tools`."
        )
    return adb


def _connect_to_server() -> socket.socket:
    """Find the server as adb does, from the same variables."""
    host = os.environ.get("ANDROID_ADB_SERVER_ADDRESS", "")
    usual = f"tcp:{host}:{os.environ.get('ANDROID_ADB_SERVER_PORT') or 5037}"
    kind, _, address = (os.environ.get("ADB_SERVER_SOCKET") or usual).partition(":")
    if kind == "tcp":
        host, _, port = address.rpartition(":")
        return socket.create_connection((host.strip("[]") or "127.0.0.1", int(port)), _ANSWER_SECS)
    with socket.socket(socket.AF_UNIX) as sock:
        sock.connect(f"\0{address}" if kind == "localabstract" else address)
        return sock.dup()
