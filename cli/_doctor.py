"""`packcall doctor`."""

from __future__ import annotations

from typing import Any

import click

import packcall
from packcall.cli import _options
from packcall.cli._options import given, together
from packcall.cli._terminal import present

_REPORT = "packcall-self-test.md"


@click.command()
@click.argument("model", required=False)
@together(_options.BOARD)
@_options.target_option("With edge_tpu, a missing TPU is a fault, and the TPU is opened as a test.")
@click.option(
    "--self-test",
    is_flag=True,
    help="Also run small built-in models on each target, and write a report that can be shared.",
)
@click.option("--report", metavar="FILE", help=f"Where to write it. By default, {_REPORT}.")
@_options.json_option
def doctor(model: str | None, as_json: bool, **options: Any) -> None:
    """Check this machine or a board, and say how to fix each fault.

    The status is 1 if there is a fault. It repairs nothing. MODEL is any model compiled for the
    Edge TPU: only running one shows that libedgetpu and the TFLite runtime match.

    \b
    Examples:
      packcall doctor
      packcall doctor model_edgetpu.tflite --target edge_tpu
      packcall doctor --on ssh://pi@coral --json
      packcall doctor --on ssh://pi@coral --self-test
    """
    options = given(options)
    if options.get("self_test"):
        options.setdefault("report", _REPORT)
    found = present(packcall.doctor, model, as_json=as_json, stage="Connecting", **options)
    click.get_current_context().exit(0 if found.healthy else 1)
