"""A server's options, and what the service is to be, checked before the board is touched."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packcall._options._declaring import option
from packcall._options._kinds import SWITCH, Kind, integer, text
from packcall.rpc import _credentials
from packcall.rpc._arguments import check_key, split_address, tracker_in_environment
from packcall.rpc._server._registration import custom_address
from packcall.rpc._service import is_loopback
from packcall.rpc._text import join_address
from packcall.runtime._targets import check_device


def _address(value: Any) -> tuple[str, int]:
    return split_address(value if isinstance(value, str) else join_address(*value))


def _key(value: str) -> str:
    return value and check_key(value)


@dataclass(frozen=True)
class Serving:
    """The options of `packcall server` that `deploy` takes for its service."""

    host: str = option(text("HOST"), "The address to listen on.", "0.0.0.0")
    port: int = option(integer(1, 65535)._replace(metavar="PORT"), "The port to listen on.", 9090)
    tracker: tuple[str, int] | None = option(
        Kind("tuple[str, int] | str", _address, "HOST:PORT", split_address),
        "Register with this tracker. Give its address as the server sees it. If you give only "
        "--key, the default is $PACKCALL_TRACKER, or $TVM_TRACKER_HOST and $TVM_TRACKER_PORT.",
    )
    key: str | None = option(
        Kind("str", _key, "KEY", _key),
        "Register under this key, which the tracker's clients ask for.",
    )
    custom_addr: str | None = option(
        text("HOST[:PORT]"),
        "Have the tracker send clients to this address, in place of the one that it sees.",
    )
    name: str | None = option(
        text("NAME"), "Give the board this name. The default is its host name, or a phone's model."
    )
    tpu: str | None = option(
        Kind("str", check_device, "DEVICE", check_device),
        "Serve only this Edge TPU, such as usb:1, as the board HOSTNAME-usb1.",
    )
    credentials: str | None = option(
        Kind("StrPath", os.fspath, "FILE"),
        "Admit only clients that have this file from `packcall keygen`, and encrypt the traffic. "
        "The default is $PACKCALL_CREDENTIALS.",
    )
    insecure: bool = option(
        SWITCH,
        "Without credentials, admit everyone, and not only the server's user and root. Anyone who "
        "can reach --host can then run code on the board.",
        False,
    )

    def tracker_address(self) -> tuple[str, int] | None:
        """Return the tracker to register with. A key alone means the one in the environment."""
        if self.tracker and not self.key:
            raise ValueError("--tracker needs a key for this board, such as --key coral")
        return self.tracker or (tracker_in_environment() if self.key else None)

    def server_options(self) -> dict[str, Any]:
        """Check these for a service, and return its flags by name, without --credentials."""
        tracker = self.tracker_address()
        if tracker and not self.tracker and _is_private(tracker[0]):
            raise ValueError(
                f"the tracker in your environment is {join_address(*tracker)}, which on the board "
                "means the board itself. Give --tracker HOST:PORT, as the board sees it."
            )
        if not self.host:
            raise ValueError("--host needs an address to listen on, such as 0.0.0.0")
        if not tracker and (self.key is not None or self.custom_addr):
            raise ValueError(
                "--key and --custom-addr need --tracker HOST:PORT, as the board sees it"
            )
        if self.custom_addr:
            custom_address(self.custom_addr.strip(), self.port)  # This says what is wrong with it.
        if not (_credentials.find(self.credentials) or self.insecure or _is_private(self.host)):
            raise ValueError(
                "a service on the network needs --credentials FILE, from `packcall keygen`. With "
                "--insecure instead, anyone who can reach the board can run code on it."
            )
        options = {**vars(self), "tracker": tracker and join_address(*tracker), "credentials": None}
        return {name.replace("_", "-"): value for name, value in options.items() if value}

    def secret(self) -> str | None:
        """Read the credentials, if there are any."""
        if not (path := _credentials.find(self.credentials)):
            return None
        _credentials.tls_context(path, server=True)  # This says what is wrong with them.
        return Path(path).read_bytes().decode("latin-1")


def _is_private(host: str) -> bool:
    try:
        return is_loopback(host)
    except ValueError:  # A name, which only the board can look up.
        return host == "localhost"
