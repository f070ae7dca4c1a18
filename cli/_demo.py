"""`packcall demo`."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Any

import click

import packcall
from packcall._arguments import flag
from packcall._options import Reach, Saving
from packcall._options._declaring import options_of
from packcall._places import place_of
from packcall.cli._flags import flags_of, given, json_flag
from packcall.cli._terminal import present, progress_bar

_LEAST = "top1=90%"
_SHOWN = "on", "tracker", "board"


@click.command()
@click.argument("folder", default="demo", type=click.Path(file_okay=False, path_type=Path))
@json_flag
@flags_of(options_of(Saving, Reach))
def demo(folder: Path, as_json: bool, force: bool, **options: Any) -> None:
    """Train three small models, and choose the fastest that is accurate enough.

    This needs no files and no network. It leaves the models and a labelled set in FOLDER, which is
    `demo` by default, so that you can try the other commands on them.

    \b
    Examples:
      packcall demo
      packcall demo --on ssh://pi@board
    """
    try:
        from packcall._demo import DATA, MODELS, write_demo
    except ImportError as error:
        raise click.ClickException(f"the demo writes its models with LiteRT: {error}") from None

    options = given(options)
    place_of(options).check()
    with progress_bar("Drawing") as progress:
        write_demo(folder, force, progress)
    flags = [f"{flag(name)}={value}" for name, value in options.items() if name in _SHOWN]
    click.echo(
        "Three models and a labelled set are ready. This is the command that now runs:\n\n"
        f"  cd {shlex.quote(str(folder))}\n"
        f"  packcall sweep {shlex.join([*MODELS, '--data', DATA, '--min', _LEAST, *flags])}\n",
        err=as_json,
    )
    models, options = [folder / each for each in MODELS], {**options, "data": folder / DATA}
    rows = present(packcall.sweep, models, as_json=as_json, stage="Sweeping", min=_LEAST, **options)
    if rows.failed:
        raise click.ClickException(f"{rows.failed} of the models failed.")
