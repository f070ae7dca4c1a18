"""`packcall server`."""

from __future__ import annotations

import os
import sys
from typing import Any

import click

from packcall._arguments import usage
from packcall._deploy._settings import Serving
from packcall._options._declaring import options_of
from packcall.cli._flags import flags_of
from packcall.cli._serving import (
    check_ports,
    listening_options,
    output_options,
    seconds_option,
    serve,
)
from packcall.rpc import Server
from packcall.rpc._arguments import check_seconds
from packcall.rpc._client._adb import Phone

_SHARED = options_of(Serving, but=("host", "port"))  # A service has other defaults for those.


@click.command()
@listening_options(port=9090)
@flags_of(_SHARED)
@click.option(
    "--on",
    metavar="BOARD",
    help="Serve the phone adb://[SERIAL] instead of this machine. The phone must be plugged into "
    "this machine.",
)
@click.option(
    "--tvm-compat",
    is_flag=True,
    help="Also serve Apache TVM's clients (0.25 to 0.27), on the same port. Their protocol has no "
    "authentication, so this cannot go with credentials.",
)
@click.option(
    "--load-library",
    multiple=True,
    metavar="FILE[:FILE]",
    help="Load a shared library in each worker, so that clients can call its global functions. It "
    "may be repeated.",
)
@click.option(
    "--import",
    "imports",
    multiple=True,
    metavar="MODULE",
    help="Import a Python module in each worker, so that clients can call its global functions. "
    "The module may be in the current folder. It may be repeated.",
)
@seconds_option(
    "--session-limit", check_seconds, 0, "End any session that lasts this long. 0 is no limit."
)
@seconds_option(
    "--client-timeout",
    check_seconds,
    600,
    "End the session of a client that is silent for this long. 0 is no limit.",
)
@click.option(
    "--cache-dir",
    metavar="FOLDER",
    help="Cache models and uploads in this folder, where only you can read them. The default is "
    "~/.cache/packcall/uploads.",
)
@click.option(
    "--cache-size",
    type=click.IntRange(0, 2**40),
    default=1024,
    metavar="MIB",
    help="Limit the cache to this size. 0 turns it off.",
)
@output_options
def server(
    tracker: tuple[str, int] | None,
    load_library: tuple[str, ...],
    cache_size: int,
    silent: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Let clients run models on this machine, with `--on HOST:PORT` or `rpc.connect`.

    It prints its address once it is ready, and runs until Ctrl-C or SIGTERM. Its log goes to
    standard error.

    \b
    Examples:
      # On a board, and then on a laptop that has the same file from `packcall keygen`:
      packcall server --host 0.0.0.0 --credentials lab.pem
      packcall bench model.tflite --on board:9090 --credentials lab.pem
      # As one of a lab's boards:
      packcall server --host 0.0.0.0 --credentials lab.pem --tracker lab:9190 --key coral
      # For a phone that is plugged into the tracker's machine:
      packcall server --on adb:// --tracker 127.0.0.1:9190 --key pixel
    """
    check_ports(options)
    with usage():
        options["tracker_addr"] = Serving(tracker=tracker, key=options["key"]).tracker_address()
        options["key"] = options["key"] or ""
        if options["on"] is not None:
            Phone.parse(options["on"])  # This says what is wrong with it.
    if options["imports"]:
        sys.path.append(os.getcwd())  # Workers inherit the path.
    libraries = [path for paths in load_library for path in paths.split(":") if path]
    options.update(load_library=libraries, cache_size=cache_size << 20)
    serve(lambda: Server(**options), silent, as_json)
