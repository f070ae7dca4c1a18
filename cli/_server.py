"""`packcall server`."""

from __future__ import annotations

import os
import sys
from typing import Any

import click

from packcall.cli._flags import parsed_by
from packcall.cli._serving import (
    check_ports,
    listening_options,
    output_options,
    seconds_option,
    serve,
)
from packcall.rpc import Server
from packcall.rpc._arguments import check_key, check_seconds, split_address, tracker_in_environment
from packcall.runtime._targets import check_device


def _key(text: str) -> str:
    return text and check_key(text)


@click.command()
@listening_options(port=9090)
@click.option(
    "--tracker",
    "tracker_addr",
    type=parsed_by(split_address),
    metavar="HOST:PORT",
    help="Register with this tracker, whenever it is up. With --key alone, $PACKCALL_TRACKER, or "
    "$TVM_TRACKER_HOST and $TVM_TRACKER_PORT.",
)
@click.option(
    "--key",
    type=parsed_by(_key),
    default="",
    metavar="KEY",
    help="What the tracker's clients ask for.",
)
@click.option(
    "--custom-addr",
    metavar="HOST[:PORT]",
    help="The address for the tracker to give out, if it is not the one that the tracker sees.",
)
@click.option(
    "--credentials",
    metavar="FILE",
    help="Admit only clients that have this file from `packcall keygen`, and encrypt. "
    "By default, $PACKCALL_CREDENTIALS.",
)
@click.option(
    "--insecure",
    is_flag=True,
    help="Without credentials, admit everyone, and not only you and root on this machine. Anyone "
    "who can reach --host can then run code as you.",
)
@click.option(
    "--tvm-compat",
    is_flag=True,
    help="Also serve Apache TVM's clients (0.25 to 0.27), on the same port. Their protocol has no "
    "authentication, so this cannot go with credentials.",
)
@click.option(
    "--name", metavar="NAME", help="What clients call this board. By default, its host name."
)
@click.option(
    "--tpu",
    type=parsed_by(check_device),
    metavar="DEVICE",
    help="Serve only this Edge TPU, such as usb:1, as the board HOSTNAME-usb1. Start a server for "
    "each TPU.",
)
@click.option(
    "--load-library",
    multiple=True,
    metavar="FILE[:FILE]",
    help="Load a shared library in each worker, for its global functions. May be repeated.",
)
@click.option(
    "--import",
    "imports",
    multiple=True,
    metavar="MODULE",
    help="Import a Python module in each worker, for its global functions. It may be in the "
    "current folder. May be repeated.",
)
@seconds_option(
    "--session-limit", check_seconds, 0, "End any session that lasts this long. 0 is no limit."
)
@seconds_option(
    "--client-timeout",
    check_seconds,
    600,
    "Take the board from a client that is silent for this long. 0 is never.",
)
@click.option(
    "--cache-dir",
    metavar="FOLDER",
    help="Where models and uploads are kept, for you alone to read. "
    "By default, ~/.cache/packcall/uploads.",
)
@click.option(
    "--cache-size",
    type=click.IntRange(0, 2**40),
    default=1024,
    metavar="MIB",
    help="How much of them to keep. 0 keeps nothing.",
)
@output_options
def server(
    load_library: tuple[str, ...], cache_size: int, silent: bool, as_json: bool, **options: Any
) -> None:
    """Serve this machine to `--on HOST:PORT` and `rpc.connect`, until Ctrl-C or SIGTERM.

    Once it is ready it prints where it listens. Its log goes to standard error.

    \b
    Example, on a board and then on a laptop that has the same file from `packcall keygen`:
      packcall server --host 0.0.0.0 --credentials lab.pem
      packcall bench model.tflite --on board:9090 --credentials lab.pem

    \b
    Or as one of a lab's boards:
      packcall server --host 0.0.0.0 --credentials lab.pem --tracker lab:9190 --key coral
    """
    check_ports(options)
    if options["key"]:
        options["tracker_addr"] = options["tracker_addr"] or tracker_in_environment()
    elif options["tracker_addr"]:
        raise click.UsageError("--tracker needs a key for this board, such as --key coral")
    if options["imports"]:
        sys.path.append(os.getcwd())  # Workers inherit the path.
    libraries = [path for paths in load_library for path in paths.split(":") if path]
    options.update(load_library=libraries, cache_size=cache_size << 20)
    serve(lambda: Server(**options), silent, as_json)
