"""`packcall tunnel`, which `--on ssh://` runs on the board. It is not for people to type."""

from __future__ import annotations

import signal
import sys

import click

from packcall.rpc._server._tunnel import serve


@click.command(hidden=True)
@click.argument("path", metavar="SOCKET")
def tunnel(path: str) -> None:
    """Serve on a Unix socket, in a new folder, until standard input closes."""
    for stop in signal.SIGHUP, signal.SIGTERM:
        signal.signal(stop, lambda number, _: sys.exit(128 + number))
    serve(path)
