"""`packcall run`."""

from __future__ import annotations

import math
from pathlib import Path

import click

from packcall._data._labels import read_labels
from packcall._job import Job
from packcall._run import MIN_DETECTION_SCORE, TOP_CLASSES, Detections, Report, report
from packcall._tasks._detections import Detection
from packcall._tasks._outputs import Output, Score, save_outputs
from packcall.cli import _options
from packcall.cli._board import Board, board_options
from packcall.cli._parsing import parsed_by
from packcall.cli._terminal import Screen, progress_bar
from packcall.cli._text import number, port, print_json, print_warnings


def _archive_to_write(path: str) -> str:
    if Path(path).suffix.lower() != ".npz":
        raise ValueError("the name must end in .npz")
    if not Path(path).parent.is_dir():
        raise ValueError(f"there is no folder {Path(path).parent}")
    return path


def _score(text: str) -> float:
    if not math.isfinite(score := click.FLOAT(text)):
        raise ValueError(f"{text!r} is not a finite number")
    return score


@click.command()
@_options.model_argument
@click.argument("files", metavar="INPUT...", nargs=-1, required=True)
@board_options
@click.option(
    "--labels",
    "labels_path",
    metavar="FILE",
    help="Class names, one a line. By default, those packed in the model.",
)
@click.option(
    "--top",
    type=click.IntRange(1),
    metavar="N",
    help=f"Show only the best N. By default, {TOP_CLASSES} classes, or every detection.",
)
@click.option(
    "--min-score",
    type=parsed_by(_score),
    metavar="SCORE",
    help=f"Hide lower scores. By default, only detections below {MIN_DETECTION_SCORE}.",
)
@click.option(
    "--output",
    "output_path",
    type=parsed_by(_archive_to_write),
    metavar="FILE.npz",
    help="Save the outputs by name, as the model stored them.",
)
@_options.json_option
@_options.job_options
def run(
    job: Job,
    board: Board,
    labels_path: str | None,
    top: int | None,
    min_score: float | None,
    output_path: str | None,
    as_json: bool,
) -> None:
    """Run a model once, and show its best classes, its detections, or a summary of each output.

    INPUT is an image, a .npy file or raw bytes. Give one for each of the model's inputs, in
    order or as NAME=FILE, or give one .npz with all of them.

    \b
    Examples:
      packcall run model.tflite cat.jpg --labels labels.txt
      packcall run model_edgetpu.tflite cat.jpg --target edge_tpu
      packcall run float.tflite cat.jpg --mean 0 --std 255
      packcall run model.tflite a.npy b.npy --on 127.0.0.1:9090 --output out.npz
      packcall run model.tflite cat.jpg --on coral --tracker 127.0.0.1:9190
    """
    job.check_files(output_path)
    labels = None if labels_path is None else read_labels(labels_path)
    with progress_bar("Loading") as on_progress, board.open(on_progress) as session:
        loaded = job.load(session.cpu(0))
        on_progress("Running", 0, None)
        arrays = loaded.model(*(each.array for each in loaded.inputs))
    keys = save_outputs(output_path, loaded.model.outputs, arrays) if output_path else []

    result = report(loaded, arrays, labels, top, min_score)
    if as_json:
        print_json(result)
    else:
        screen = Screen()
        _show(result, screen)
        if output_path:
            screen.line(f"Saved in {output_path} as {', '.join(map(repr, keys))}.")
    print_warnings(result.warnings)


def _show(result: Report, screen: Screen) -> None:
    if result.placement:
        screen.line(("ran     ", "dim"), str(result.placement))
    for each in result.inputs:
        screen.line(("input   ", "dim"), port(each))
        screen.line("        ", (each.source, "dim"))
    for output in result.outputs:
        screen.line(
            ("output  ", "dim"), port(output), (", dequantised" * bool(output.scale), "dim")
        )
        if not (result.detections and output.name in result.detections.outputs):
            _show_output(output, screen)
    if result.detections:
        _show_detections(result.detections, screen)


def _show_output(output: Output, screen: Screen) -> None:
    if output.labels:
        screen.line("        ", (f"labels from {output.labels}", "dim"))
    elif output.values is not None:
        screen.line("        ", " ".join(map(number, output.values)) or "empty")
    elif output.min is not None and output.max is not None and output.mean is not None:
        low, high, mean = map(number, (output.min, output.max, output.mean))
        screen.line(f"        min {low}, max {high}, mean {mean}")
    if output.not_finite:
        screen.line("        ", (f"NaN or infinite values: {output.not_finite}", "yellow"))
    if output.top:
        screen.line()
        screen.table(_SCORE_COLUMNS, map(_score_row, output.top), bold_first=True)
        screen.line()
    elif output.top is not None:
        screen.line("        no class scores as much as --min-score")


def _show_detections(detections: Detections, screen: Screen) -> None:
    if detections.labels:
        screen.line("        ", (f"labels from {detections.labels}", "dim"))
    screen.line()
    if not detections.objects:
        best = detections.best_score
        hint = "" if best is None else f" The best scores {best:.3f}: see --min-score."
        screen.line(f"No detection scores {detections.min_score:g} or more.{hint}")
        return
    score, index, label = _SCORE_COLUMNS
    columns = score, index, ">left", ">top", ">right", ">bottom", label
    screen.table(columns, map(_detection_row, detections.objects), bold_first=True)
    in_pixels = detections.objects[0].box_px is not None
    screen.line()
    screen.line((f"Boxes are in {'pixels' if in_pixels else 'fractions'} of the image.", "dim"))


_SCORE_COLUMNS = ">score", ">class", "label"


def _score_row(each: Score | Detection) -> tuple[str, str, str]:
    return f"{each.score:.4f}", str(each.index), each.label or ""


def _detection_row(each: Detection) -> tuple[str, ...]:
    score, index, label = _score_row(each)
    box, style = (each.box_px, "d") if each.box_px else (each.box, ".3f")
    edges = (format(edge, style) for edge in (box.left, box.top, box.right, box.bottom))
    return score, index, *edges, label
