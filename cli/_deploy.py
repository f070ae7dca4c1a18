"""`packcall deploy`."""

from __future__ import annotations

import json
import textwrap
from typing import Any

import click
import msgspec
from click.core import ParameterSource

from packcall._deploy import _deployment
from packcall._deploy._deployment import Deployment
from packcall._deploy._settings import ServiceSettings, service_settings
from packcall._deploy._wheels import check_requirement
from packcall._result import SCHEMA_VERSION
from packcall.cli._options import json_option
from packcall.cli._parsing import parsed_by
from packcall.cli._text import print_json, printable
from packcall.rpc._arguments import split_address
from packcall.rpc._client._ssh import Destination
from packcall.runtime._targets import check_device

# For each action, what was done and what a dry run would do.
_RELEASE = {
    "install": ("Installed {}", "Would install a new release, and run doctor."),
    "keep": ("Already installed: {}", "Would keep {}, and run doctor."),
    "switch": ("Went back to {}", "Would go back to {}, and run doctor."),
}
_SERVICE = {
    "start": ("The service is running, and starts at boot.", "Would start this service:"),
    "keep": ("The service is unchanged, and running.", "Would leave this service running:"),
    "manual": ("The service is left to you.", "Would leave it to you to start this service:"),
}


@click.command()
@click.argument("destination", type=parsed_by(Destination.parse), metavar="[USER@]HOST[:PORT]")
@click.option(
    "--from",
    "--wheels",
    "origin",
    type=click.Path(exists=True),
    metavar="PATH",
    help="A checkout, a folder of wheels, or a wheel. By default, where this packcall came from.",
)
@click.option("--python", metavar="PATH", help="The board's Python to use. By default, python3.")
@click.option(
    "--with",
    "extra",
    type=parsed_by(check_requirement),
    multiple=True,
    metavar="REQUIREMENT",
    help="Install this too, or pin a dependency. May be repeated.",
)
@click.option("--force", is_flag=True, help="Make a new release even if nothing has changed.")
@click.option("--dry-run", is_flag=True, help="Show the plan, and change nothing.")
@click.option(
    "--service",
    is_flag=True,
    help="Also run `packcall server` from boot, under systemd, with the options below.",
)
@click.option(
    "--tracker",
    type=parsed_by(split_address),
    metavar="HOST:PORT",
    help="The tracker, as the board sees it. With --key alone, $PACKCALL_TRACKER.",
)
@click.option("--key", metavar="KEY", help="What the tracker's clients ask for.")
@click.option(
    "--name", metavar="NAME", help="What clients call the board. By default, its host name."
)
@click.option("--host", default="0.0.0.0", metavar="HOST", help="The address to listen on.")
@click.option(
    "--port",
    type=click.IntRange(1, 65535),
    default=9090,
    metavar="PORT",
    help="The port to listen on.",
)
@click.option(
    "--custom-addr", metavar="HOST[:PORT]", help="The address for the tracker to give out."
)
@click.option(
    "--tpu", type=parsed_by(check_device), metavar="DEVICE", help="Serve only this Edge TPU."
)
@click.option(
    "--credentials",
    metavar="FILE",
    help="The file from `packcall keygen` to copy there. By default, $PACKCALL_CREDENTIALS.",
)
@click.option(
    "--insecure",
    is_flag=True,
    help="Serve without credentials. Anyone who can reach the board can then run code on it.",
)
@json_option
def deploy(
    destination: Destination,
    origin: str | None,
    python: str | None,
    extra: tuple[str, ...],
    force: bool,
    dry_run: bool,
    service: bool,
    as_json: bool,
    **serving: Any,
) -> None:
    """Install or upgrade packcall on a board, through ssh, and run `packcall doctor` there.

    The board needs Python 3.9 or later, and no internet. It is safe to repeat, and a failure
    leaves the old install and its service working.

    \b
    Examples:
      packcall deploy pi@coral.local
      packcall bench model.tflite --on ssh://pi@coral.local
      packcall deploy pi@coral.local --service --tracker lab:9190 --key coral --credentials lab.pem
    """
    done = _deployment.deploy(
        destination,
        origin=origin,
        python=python,
        extra=extra,
        service=_settings(service, serving),
        force=force,
        dry_run=dry_run,
        doctor_options=["--json"] if as_json else [],
        on_step=lambda step: click.echo(printable(step), err=True),
    )
    left = [] if dry_run else _left_to_do(done)
    if as_json:
        given = {"destination": str(destination), "dry_run": dry_run, "ok": not left}
        document = {**msgspec.structs.asdict(done), "doctor": _doctor_document(done)}
        print_json({"schema_version": SCHEMA_VERSION, **given, **document})
    else:
        _show(done, dry_run)
    if left:
        lines = "\n".join([f"packcall is installed on {destination}, but:", *left]).splitlines()
        raise click.ClickException("\n".join(map(printable, lines)))


def _settings(service: bool, serving: dict[str, Any]) -> ServiceSettings | None:
    if not service:
        for name in serving:
            if click.get_current_context().get_parameter_source(name) != ParameterSource.DEFAULT:
                raise click.UsageError(f"--{name.replace('_', '-')} applies only with --service")
        return None
    try:
        return service_settings(**serving)
    except ValueError as error:
        raise click.UsageError(str(error)) from None


def _left_to_do(done: Deployment) -> list[str]:
    left = [done.service.remedy] if done.service and done.service.remedy else []
    if done.doctor and not done.doctor.ok:
        left.append(f"doctor did not pass. {done.doctor.errors}".strip())
    return left


def _doctor_document(done: Deployment) -> object:
    try:
        return done.doctor and json.loads(done.doctor.output)
    except ValueError:
        return None  # It crashed, and the error says so.


def _show(done: Deployment, dry_run: bool) -> None:
    parts = [done.doctor.output] if done.doctor else []
    parts += [f"Source: {done.source}", f"Engine: {done.engine}"]
    parts.append(_RELEASE[done.action][dry_run].format(done.release))
    if done.service:
        parts.append(_SERVICE[done.service.action][dry_run])
        if dry_run:
            parts += [textwrap.indent(done.service.unit, "  "), done.service.remedy or ""]
    for line in "\n".join(parts).strip().splitlines():
        click.echo(printable(line))
