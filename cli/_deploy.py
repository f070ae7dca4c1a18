"""`packcall deploy`."""

from __future__ import annotations

import os
import sys
from typing import Any

import click

import packcall
from packcall._deploy._settings import Serving
from packcall._options._declaring import options_of
from packcall.cli._flags import flags_of, given, json_flag
from packcall.cli._terminal import log_notices, present


@click.command()
@click.argument("destination", metavar="[USER@]HOST[:PORT]|adb://[SERIAL]")
@click.option(
    "--from",
    "--wheels",
    "from_",
    type=click.Path(exists=True),
    metavar="PATH",
    help="Install packcall from this checkout, folder of wheels, or wheel. The default is the "
    "packcall that is installed on this machine.",
)
@click.option(
    "--python",
    metavar="PATH",
    help="Use this Python on the board, or send this .tar.gz of a Python. By default, deploy "
    "chooses one of the board's, or else brings one.",
)
@click.option(
    "--with",
    "with_",
    multiple=True,
    metavar="REQUIREMENT",
    help="Install this package too, or pin a dependency. `onnx` and `tvm` install the runtimes "
    "for those formats. It may be repeated.",
)
@click.option(
    "--forget",
    is_flag=True,
    help="Forget the --python, the --with and the runtimes of earlier deploys.",
)
@click.option("--force", is_flag=True, help="Install again even if nothing has changed.")
@click.option("--dry-run", is_flag=True, help="Show the plan, and change nothing.")
@click.option(
    "--service",
    is_flag=True,
    help="Also run `packcall server` from boot, under systemd, with the options below. Its "
    "credentials are copied to the board.",
)
@flags_of(options_of(Serving))
@json_flag
def deploy(destination: str, as_json: bool, **options: Any) -> None:
    """Install or upgrade packcall on a board, through ssh or adb, and run `packcall doctor` there.

    The board needs 64-bit Linux or Android, but no Python and no internet. It gets each model
    runtime that this machine has. You can safely repeat a deploy, and a failure leaves the old
    install and its service working.

    \b
    Examples:
      packcall deploy pi@coral.local
      packcall bench model.tflite --on ssh://pi@coral.local
      packcall deploy adb://
      packcall deploy pi@coral.local --service --tracker lab:9190 --key coral --credentials lab.pem
    """
    options = given(options)
    if sys.stdin.isatty() and not os.environ.get("PACKCALL_SUDO_PASSWORD"):
        prompt = f"Password for sudo on {destination} (Enter to leave the service to you)"
        options["sudo_password"] = lambda: click.prompt(
            prompt, "", hide_input=True, show_default=False, err=True
        )
    done = present(packcall.deploy, destination, as_json=as_json, progress=log_notices, **options)
    click.get_current_context().exit(0 if done.ok else 1)
