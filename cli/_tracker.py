"""`packcall tracker`."""

from __future__ import annotations

import resource
from contextlib import suppress
from typing import Any

import click

from packcall.cli._serving import (
    check_ports,
    listening_options,
    output_options,
    seconds_option,
    serve,
)
from packcall.rpc._arguments import TRACKER_PORT
from packcall.rpc._tracker._tracker import Tracker, check_grace, check_timeout

_DESCRIPTORS = 10_000  # Enough for the most boards and waiters that a tracker takes.


@click.command()
@listening_options(port=TRACKER_PORT)
@click.option(
    "--credentials",
    metavar="FILE",
    help="Admit only boards and clients that have this file from `packcall keygen`, and encrypt "
    "the traffic. The default is $PACKCALL_CREDENTIALS.",
)
@click.option(
    "--insecure",
    is_flag=True,
    help="Without credentials, admit everyone, and not only you and root on this machine. Anyone "
    "who can reach --host can then take a board, or pose as one.",
)
@seconds_option(
    "--heartbeat-timeout",
    check_timeout,
    10,
    "Drop a board or a waiting client that is silent for this long.",
)
@seconds_option(
    "--grant-timeout",
    check_timeout,
    10,
    "Free a board if the client that was given it does not connect within this time.",
)
@seconds_option(
    "--grace",
    check_grace,
    3,
    "For this long after the tracker starts, a request for an unknown key waits for boards "
    "to register, and does not fail.",
)
@click.option(
    "--tvm-compat",
    is_flag=True,
    help="Also serve Apache TVM's servers and clients. Their protocol has no authentication, so "
    "this cannot go with credentials, and needs --insecure for other users.",
)
@output_options
def tracker(silent: bool, as_json: bool, **options: Any) -> None:
    """Keep a queue of clients for a lab's boards, and give each client a free board.

    It prints its address once it is ready, and runs until Ctrl-C or SIGTERM. Its log goes to
    standard error.

    \b
    Example:
      # On a machine called lab, then on each board, and then on a laptop:
      packcall tracker --host 0.0.0.0 --credentials lab.pem
      packcall server --host 0.0.0.0 --credentials lab.pem --tracker lab:9190 --key coral
      packcall bench model.tflite --on coral --tracker lab:9190 --credentials lab.pem
    """
    check_ports(options)
    _allow_more_descriptors()
    serve(lambda: Tracker(**options), silent, as_json)


def _allow_more_descriptors() -> None:
    """The usual soft limit, 1,024, is there for `select`, which a tracker does not use."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _DESCRIPTORS if hard == resource.RLIM_INFINITY else min(_DESCRIPTORS, hard)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
