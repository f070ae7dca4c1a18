"""Checks of the arguments that clients and servers share, and addresses as people write them."""

from __future__ import annotations

import numbers
import os
import re
from typing import Union

StrPath = Union[str, "os.PathLike[str]"]

MAX_SECONDS = 1e6  # This is about 11 days. `poll` overflows not far above this.


def check_host(host: str) -> str:
    if not isinstance(host, str):
        raise TypeError(f"host is a name or an address, as a str, not {host!r}")
    return host


def check_port(port: int) -> int:
    if isinstance(port, bool) or not isinstance(port, numbers.Integral):
        raise TypeError(f"a port is an int, not {port!r}")
    if not 0 <= port <= 65535:
        raise ValueError(f"a port is from 0 to 65535, not {port}")
    return int(port)


def check_key(key: str) -> str:
    """No key can be taken for HOST:PORT or a URL, as `--on` accepts all three."""
    if not isinstance(key, str):
        raise TypeError(f"a key is a str, not {key!r}")
    if not (0 < len(key) <= 256 and key.isprintable()) or set(key) & set(": "):
        raise ValueError(
            f"{key!r} is not a key, such as 'coral': 1 to 256 characters, with no space or colon"
        )
    return key


def check_seconds(name: str, value: float) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is a number of seconds, not {value!r}")
    if not 0 <= value <= MAX_SECONDS:
        raise ValueError(
            f"{name} is up to {MAX_SECONDS:,.0f} seconds, or 0 for no limit, not {value}"
        )
    return float(value)


def check_size(name: str, value: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} is a number of bytes, as an int, not {value!r}")
    if not 0 <= value < 2**63:
        raise ValueError(f"{name} is a number of bytes, so it cannot be {value}")
    return int(value)


def check_file_name(name: str) -> str:
    """A name is one path component, so it cannot point outside the session's folder."""
    if not isinstance(name, str):
        raise TypeError(f"a remote file's name is a str, not {type(name).__name__}")
    if name in ("", ".", "..") or "/" in name or "\0" in name:
        raise ValueError(
            f"{name!r} is not a plain file name. Remote files stay in the session's folder."
        )
    return name


TRACKER_HOST, TRACKER_PORT = "127.0.0.1", 9190

_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<host>[^\s:/\[\]]+)):(?P<port>[^:]*)")


def split_address(text: str) -> tuple[str, int]:
    """Read HOST:PORT, in which an IPv6 host has brackets."""
    match = _ADDRESS.fullmatch(text.strip())
    if not match or not _is_port(match["port"]):
        raise ValueError(f"{text!r} is not HOST:PORT, such as 127.0.0.1:9090 or [::1]:9090")
    return match["ipv6"] or match["host"], int(match["port"])


def find_tracker(host: str | None = None, port: int | None = None) -> tuple[str, int]:
    """Take whichever is None from the environment, or else from 127.0.0.1:9190."""
    if host is None or port is None:
        usual_host, usual_port = tracker_in_environment() or (TRACKER_HOST, TRACKER_PORT)
        host = usual_host if host is None else host
        port = usual_port if port is None else port
    return check_host(host), check_port(port)


def tracker_in_environment() -> tuple[str, int] | None:
    """$PACKCALL_TRACKER, or else $TVM_TRACKER_HOST and $TVM_TRACKER_PORT, or else None."""
    if ours := os.environ.get("PACKCALL_TRACKER"):
        try:
            return split_address(ours)
        except ValueError as error:
            raise ValueError(f"PACKCALL_TRACKER: {error}") from None
    host = os.environ.get("TVM_TRACKER_HOST", "").strip()
    port = os.environ.get("TVM_TRACKER_PORT", "").strip()
    if port and not _is_port(port):
        raise ValueError(f"TVM_TRACKER_PORT: {port!r} is not a port, from 1 to 65535")
    return (host or TRACKER_HOST, int(port or TRACKER_PORT)) if host or port else None


def _is_port(text: str) -> bool:
    return bool(re.fullmatch("[0-9]{1,5}", text)) and 0 < int(text) < 65536
