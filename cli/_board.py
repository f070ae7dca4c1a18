"""The options that choose a board, and the session that they lead to."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import click

if TYPE_CHECKING:
    from packcall.rpc import Session

_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<host>[^\s:/\[\]]+)):(?P<port>[0-9]{1,5})")


class Board(NamedTuple):
    """A server or, without an address, a private worker on this machine."""

    address: tuple[str, int] | None
    credentials: str | None

    def open(self) -> Session:
        from packcall.rpc import connect, local_session

        if self.address is None:
            return local_session()
        return connect(*self.address, credentials=self.credentials)


def board_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add --on and --credentials, and pass the command a `board`."""

    @click.option(
        "--on",
        type=_address,
        metavar="HOST:PORT",
        help="The server to use. Without it, a private worker on this machine.",
    )
    @click.option(
        "--credentials",
        metavar="FILE",
        help="The server's file from `packcall keygen`. Without it, $PACKCALL_CREDENTIALS.",
    )
    @functools.wraps(command)
    def with_board(on: tuple[str, int] | None, credentials: str | None, **others: Any) -> None:
        if credentials is not None and on is None:
            raise click.UsageError("--credentials applies only to a server: give --on HOST:PORT")
        command(board=Board(on, credentials), **others)

    return with_board


def _address(text: str) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(text.strip())
    if not match or not 0 < int(match["port"]) < 65536:
        raise ValueError(f"{text!r} is not HOST:PORT, such as 127.0.0.1:9090 or [::1]:9090")
    return match["ipv6"] or match["host"], int(match["port"])
