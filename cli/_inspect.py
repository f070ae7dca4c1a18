"""`packcall inspect`."""

from __future__ import annotations

import click

import packcall
from packcall.cli import _options
from packcall.cli._terminal import present


@click.command()
@click.argument("model")
@click.option("--layers", is_flag=True, help="List each layer, with its shape and its work.")
@_options.json_option
def inspect(model: str, layers: bool, as_json: bool) -> None:
    """Show what is in a model: inputs, outputs, signatures, operators and labels.

    It only reads the file, so it works on models that this machine cannot run, such as those
    compiled for the Edge TPU.

    \b
    Example:
      packcall inspect model.tflite
    """
    present(packcall.inspect, model, layers=layers, as_json=as_json)
