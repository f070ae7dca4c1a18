"""What the service is to be, checked on the laptop before the board is touched."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

from packcall.rpc import _credentials
from packcall.rpc._arguments import (
    StrPath,
    check_key,
    check_port,
    split_address,
    tracker_in_environment,
)
from packcall.rpc._server._registration import custom_address
from packcall.rpc._service import is_loopback
from packcall.rpc._text import join_address
from packcall.runtime._targets import check_device


class Serving(NamedTuple):
    """The keywords of `deploy` that are options of `packcall server`."""

    tracker: tuple[str, int] | str | None = None
    key: str | None = None
    name: str | None = None
    host: str | None = None
    port: int | None = None
    custom_addr: str | None = None
    tpu: str | None = None
    credentials: StrPath | None = None
    insecure: bool = False

    def given(self) -> list[str]:
        """Name the keywords that are not at their default."""
        return [name for name, value, usual in zip(self._fields, self, Serving()) if value != usual]

    def server_options(self) -> dict[str, Any]:
        """Check the keywords, and return the server's flags by name, without --credentials."""
        host = "0.0.0.0" if self.host is None else self.host
        port = 9090 if self.port is None else check_port(self.port)
        tracker = self._tracker()
        if not host:
            raise ValueError("--host needs an address to listen on, such as 0.0.0.0")
        if not port:
            raise ValueError("--port must be from 1 to 65535, so that clients can find the service")
        if tracker and self.key is None:
            raise ValueError("--tracker needs a key for this board, such as --key coral")
        if not tracker and (self.key is not None or self.custom_addr):
            raise ValueError(
                "--key and --custom-addr need --tracker HOST:PORT, as the board sees it"
            )
        if self.custom_addr:
            custom_address(self.custom_addr.strip(), port)  # This says what is wrong with it.
        if not (_credentials.find(self.credentials) or self.insecure or _is_private(host)):
            raise ValueError(
                "a service on the network needs --credentials FILE, from `packcall keygen`. With "
                "--insecure instead, anyone who can reach the board can run code on it."
            )
        options = {
            "host": host,
            "port": port,
            "tracker": tracker and join_address(*tracker),
            "key": None if self.key is None else check_key(self.key),
            "name": self.name,
            "custom-addr": self.custom_addr,
            "tpu": self.tpu and check_device(self.tpu),
            "insecure": self.insecure,
        }
        return {name: value for name, value in options.items() if value}

    def secret(self) -> str | None:
        """Read the credentials, if there are any."""
        if not (path := _credentials.find(self.credentials)):
            return None
        _credentials.tls_context(path, server=True)  # This says what is wrong with them.
        return Path(path).read_bytes().decode("latin-1")

    def _tracker(self) -> tuple[str, int] | None:
        tracker = split_address(self.tracker) if isinstance(self.tracker, str) else self.tracker
        if tracker or not self.key:
            return tracker
        tracker = tracker_in_environment()
        if tracker and _is_private(tracker[0]):
            raise ValueError(
                f"the tracker in your environment is {join_address(*tracker)}, which on the board "
                "means the board itself. Give --tracker HOST:PORT, as the board sees it."
            )
        return tracker


def _is_private(host: str) -> bool:
    try:
        return is_loopback(host)
    except ValueError:  # A name, which only the board can look up.
        return host == "localhost"
