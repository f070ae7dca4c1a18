"""`packcall bench`."""

from __future__ import annotations

import signal
from typing import Any

import click

import packcall
from packcall.cli import _options
from packcall.cli._options import given, together
from packcall.cli._terminal import present
from packcall.runtime._measure._sustained import INTERRUPTED


@click.command()
@click.argument("model")
@click.argument("inputs", metavar="[INPUT]...", nargs=-1)
@together(_options.BOARD)
@together(_options.TIMING)
@_options.json_option
@_options.report_option
@together(_options.LOADING)
def bench(model: str, inputs: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Time a model: its load, its first run, and the latency of the runs after that.

    Runs are timed on the board, so the network is not in the figures. INPUT is as for
    `packcall run`. Without it, the inputs are random, and the same every time.

    \b
    Examples:
      packcall bench model.tflite
      packcall bench model.tflite --shape 1,320,320,3 --profile
      packcall bench model.tflite --rate 30 --streams 2 --duration 600
      packcall bench model.tflite --profile --report out.html
      packcall bench model.tflite --on 127.0.0.1:9090 --threads 4 --json
      packcall bench model.tflite --on coral --tracker 127.0.0.1:9190
    """
    verb = packcall.bench
    load = present(
        verb, model, *inputs, as_json=as_json, stage="Loading", **given(options)
    ).sustained
    if load and load.cut_short:
        click.get_current_context().exit(
            128 + signal.SIGINT if load.cut_short == INTERRUPTED else 1
        )
