"""What the service is to be, checked on the laptop before the board is touched."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

from packcall._arguments import integer
from packcall.rpc import _credentials
from packcall.rpc._arguments import check_key, split_address, tracker_in_environment
from packcall.rpc._server._registration import custom_address
from packcall.rpc._service import is_loopback
from packcall.rpc._text import join_address
from packcall.runtime._targets import check_device


class ServiceSettings(NamedTuple):
    options: dict[str, Any]  # Those of `packcall server`, by name.
    credentials: str | None  # A file on the laptop.

    def secret(self) -> str | None:
        if not self.credentials:
            return None
        _credentials.tls_context(self.credentials, server=True)  # Says what is wrong with it.
        return Path(self.credentials).read_bytes().decode("latin-1")


def service_settings(
    *,
    host: str = "0.0.0.0",
    port: int = 9090,
    tracker: tuple[str, int] | str | None = None,
    key: str | None = None,
    name: str | None = None,
    custom_addr: str | None = None,
    tpu: str | None = None,
    credentials: str | None = None,
    insecure: bool = False,
) -> ServiceSettings:
    credentials = _credentials.find(credentials)
    tracker = split_address(tracker) if isinstance(tracker, str) else tracker
    if not host:
        raise ValueError("--host needs an address to listen on, such as 0.0.0.0")
    if key and not tracker:
        tracker = tracker_in_environment()
        if tracker and _is_private(tracker[0]):
            raise ValueError(
                f"the tracker in your environment is {join_address(*tracker)}, which on the board "
                "means the board itself. Give --tracker HOST:PORT, as the board sees it."
            )
    if tracker and key is None:
        raise ValueError("--tracker needs a key for this board, such as --key coral")
    if not tracker and (key is not None or custom_addr):
        raise ValueError("--key and --custom-addr need --tracker HOST:PORT, as the board sees it")
    if custom_addr:
        custom_address(custom_addr.strip(), port)  # Says what is wrong with it.
    if not (credentials or insecure or _is_private(host)):
        raise ValueError(
            "a service on the network needs --credentials FILE, from `packcall keygen`. With "
            "--insecure instead, anyone who can reach the board can run code on it."
        )
    options = {
        "host": host,
        "port": integer("port", port, 1, 65535),
        "tracker": tracker and join_address(*tracker),
        "key": key if key is None else check_key(key),
        "name": name,
        "custom-addr": custom_addr,
        "tpu": tpu and check_device(tpu),
        "insecure": insecure,
    }
    return ServiceSettings({name: value for name, value in options.items() if value}, credentials)


def _is_private(host: str) -> bool:
    try:
        return is_loopback(host)
    except ValueError:  # A name, which only the board can look up.
        return host == "localhost"
