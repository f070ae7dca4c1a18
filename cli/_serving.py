"""What `packcall server` and `packcall tracker` share."""

from __future__ import annotations

import logging
import os
import signal
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from packcall.cli._flags import parsed_by, together
from packcall.cli._terminal import print_json
from packcall.results._document import SCHEMA_VERSION
from packcall.rpc._text import join_address

if TYPE_CHECKING:
    from packcall.rpc import Server, Tracker


def listening_options(port: int) -> Callable[[Any], Any]:
    options = [
        click.option(
            "--host", default="127.0.0.1", metavar="HOST", help="The address to listen on."
        ),
        click.option(
            "--port",
            type=click.IntRange(0, 65535),
            default=port,
            metavar="PORT",
            help="The port to listen on. 0 takes any free one.",
        ),
        click.option(
            "--port-end",
            type=click.IntRange(1, 65535),
            metavar="PORT",
            help="Take the first free port from --port up to, but not including, this port.",
        ),
    ]
    return together(options)


output_options = together(
    [
        click.option("--silent", is_flag=True, help="Log only warnings."),
        click.option(
            "--json",
            "as_json",
            is_flag=True,
            help="Print the address and the process id as a JSON document.",
        ),
    ]
)


def seconds_option(
    flag: str, check: Callable[[str, float], float], default: float, help: str
) -> Callable[[Any], Any]:
    """Click's own range would let NaN through."""

    def seconds(text: str) -> float:
        return check("it", click.FLOAT(text))

    return click.option(
        flag, type=parsed_by(seconds), default=default, metavar="SECONDS", help=help
    )


def check_ports(options: Mapping[str, Any]) -> None:
    if options["port_end"] is not None and options["port_end"] <= options["port"]:
        raise click.UsageError(f"--port-end must be above --port, which is {options['port']}")


def serve(start: Callable[[], Server | Tracker], silent: bool, as_json: bool) -> None:
    """Start it, say where it listens, and wait for Ctrl-C or SIGTERM."""
    level = logging.WARNING if silent else logging.INFO
    logging.basicConfig(level=level, format="%(asctime)s %(message)s")
    for stop in signal.SIGINT, signal.SIGTERM:  # A shell starts `command &` with SIGINT ignored.
        signal.signal(stop, signal.default_int_handler)

    with suppress(KeyboardInterrupt), start() as serving:
        if as_json:
            where = {"host": serving.host, "port": serving.port, "pid": os.getpid()}
            print_json({"schema_version": SCHEMA_VERSION, **where})
        else:
            click.echo(f"Listening on {join_address(serving.host, serving.port)}")
        serving.wait()
