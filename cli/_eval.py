"""`packcall eval`."""

from __future__ import annotations

from typing import Any

import click

import packcall
from packcall.cli import _options
from packcall.cli._options import given, together
from packcall.cli._terminal import present


@click.command()
@click.argument("model")
@click.argument("data")
@together(_options.BOARD)
@together(_options.SCORING)
@click.option(
    "--min",
    multiple=True,
    metavar="METRIC=VALUE",
    help="Fail if a metric is lower, as with top1=0.9. May be repeated.",
)
@click.option(
    "--input",
    multiple=True,
    metavar="[NAME=]FILE",
    help="Another of the model's inputs, as NAME=FILE or NAME=zeros. May be repeated.",
)
@click.option("--save-predictions", metavar="FILE.npz", help="Keep every output.")
@_options.json_option
@_options.report_option
@together(_options.LOADING)
def eval(model: str, data: str, as_json: bool, **options: Any) -> None:
    """Run a labelled set, and show how accurate the model is and where it goes wrong.

    DATA is a folder with a folder for each class; a CSV file whose rows have a file and its
    label; an .npz file with inputs and labels; COCO's annotations; a YOLO set; or a folder
    with images/ and masks/.

    \b
    Examples:
      packcall eval model.tflite val/ --labels labels.txt --min top1=0.9
      packcall eval detector.tflite instances_val.json --on coral --report out.html
      packcall eval kws.tflite y_labels.csv --raw int8,0.58,83
    """
    verb = packcall.evaluate
    found = present(verb, model, data, as_json=as_json, stage="Loading", **given(options))
    click.get_current_context().exit(0 if found.passed else 1)
