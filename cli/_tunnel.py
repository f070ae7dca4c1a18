"""`packcall tunnel`, which `--on ssh://` and `adb://` run on the board. It is not for people."""

from __future__ import annotations

import signal
import sys

import click

from packcall.rpc._server._relay import serve_relayed
from packcall.rpc._server._tunnel import serve


@click.command(hidden=True)
@click.argument("path", metavar="SOCKET")
@click.option("--relayed", is_flag=True, help="Be the phone's end of `packcall server --on`.")
def tunnel(path: str, relayed: bool) -> None:
    """Serve on a Unix socket, in a new folder or as @NAME, until standard input closes."""
    for stop in signal.SIGHUP, signal.SIGTERM:
        signal.signal(stop, lambda number, _: sys.exit(128 + number))
    (serve_relayed if relayed else serve)(path)
