"""`packcall doctor`."""

from __future__ import annotations

from typing import Any

import click

import packcall
from packcall.cli import _options
from packcall.cli._options import given, together
from packcall.cli._terminal import present


@click.command()
@click.argument("model", required=False)
@together(_options.BOARD)
@_options.target_option("With edge_tpu, a missing TPU is a fault, and the TPU is opened as a test.")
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
    """
    found = present(packcall.doctor, model, as_json=as_json, stage="Connecting", **given(options))
    click.get_current_context().exit(0 if found.healthy else 1)
