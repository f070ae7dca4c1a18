"""`packcall run`."""

from __future__ import annotations

from typing import Any

import click

import packcall
from packcall._tasks._boxes import MIN_SCORE
from packcall._tasks._classes import TOP_CLASSES
from packcall.cli import _options
from packcall.cli._options import given, together
from packcall.cli._terminal import present


@click.command()
@click.argument("model")
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@together(_options.BOARD)
@_options.labels_option
@click.option(
    "--top",
    type=click.IntRange(1),
    metavar="N",
    help=f"Show only the best N. By default, {TOP_CLASSES} classes, or every detection.",
)
@click.option(
    "--min-score",
    type=float,
    metavar="SCORE",
    help=f"Hide lower scores. By default, detections below {MIN_SCORE}, and doubtful keypoints.",
)
@click.option(
    "--output",
    metavar="FILE.npz",
    help="Save the outputs by name, as the model stored them.",
)
@click.option(
    "--draw",
    metavar="FILE|FOLDER",
    help="Draw the classes, boxes, mask or keypoints on the original picture, and save that.",
)
@_options.task_option
@_options.json_option
@together(_options.LOADING)
def run(model: str, inputs: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Run a model, and show its classes, boxes, mask or keypoints, or a summary of each output.

    INPUT is an image, a .npy file or raw bytes. Give one for each of the model's inputs, in
    order or as NAME=FILE, or give one .npz with all of them. A folder runs each of its files.
    NAME=zeros gives an input zeros, and NAME=output:OTHER the last frame's output.

    \b
    Examples:
      packcall run model.tflite cat.jpg --labels labels.txt
      packcall run model_edgetpu.tflite cat.jpg --target edge_tpu
      packcall run detector.tflite photos/ --resize letterbox --draw found/
      packcall run float.tflite cat.jpg --mean 0 --std 255
      packcall run model.tflite a.npy b.npy --on 127.0.0.1:9090 --output out.npz
      packcall run model.tflite cat.jpg --on coral --tracker 127.0.0.1:9190
    """
    present(packcall.run, model, *inputs, as_json=as_json, stage="Loading", **given(options))
