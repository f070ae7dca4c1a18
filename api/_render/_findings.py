"""The views of what a model is, what it found, and how accurate it was."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from packcall._data._images import shortest
from packcall._render._blocks import GAP, Block, Fields, Heading, Line, Table, dim, summary, view
from packcall._text import count, large, number, shapes, size
from packcall.results._document import Recipe
from packcall.results._findings import (
    METRIC_TITLES,
    Attempt,
    Detection,
    Detections,
    Evaluation,
    Inspection,
    Output,
    Port,
    Poses,
    Run,
    Runs,
    Saved,
    SavedRecipe,
    Score,
    Signature,
)
from packcall.runtime._model._metadata import Normalization

_SHOWN = 10
_INDENT = " " * 8
_SCORE_COLUMNS = ">score", ">class", "label"
_BY_CLASS = {"classification": "top-1", "segmentation": "IoU"}
_SOURCES = {
    "flag": "as given",
    "file": "from the recipe file",
    "model": "from the model",
    "maker": "from its maker's files",
    "shape": "from the shapes",
    "trial": "by trial",
    "default": "by default",
}


def port_text(port: Any) -> str:
    """Describe an input or output, under its signature's name if it has one."""
    return f"{port.signature_name or port.name or '(no name)'}: {port.dtype} {list(port.shape)}"


def metric_title(metric: str) -> str:
    return METRIC_TITLES.get(metric, metric)


def metric_text(metric: str, value: float) -> str:
    return f"{value:.1%}" if metric in METRIC_TITLES else f"{value:.4g}"


def recipe_text(recipe: Recipe) -> str:
    """Put a recipe in a line, with its parts gathered by where they came from."""
    parts = {
        "resize": f"crop {recipe.crop * 100:g}%" if recipe.resize == "crop" else recipe.resize,
        "filter": recipe.filter,
        "bgr": "BGR" if recipe.bgr else "RGB",
        "mean": recipe.mean
        and recipe.std
        and str(shortest(Normalization(recipe.mean, recipe.std))),
        "head": recipe.head and f"{recipe.head} head",
    }
    if recipe.mean and len(recipe.mean) == 1:
        del parts["bgr"]
    by_source: dict[str, list[str]] = defaultdict(list)
    for field, text in parts.items():
        if text:
            by_source[recipe.sources.get(field, "default")].append(text)
    return "; ".join(f"{', '.join(x)} ({_SOURCES.get(key, key)})" for key, x in by_source.items())


@summary.register(Inspection)
def _inspection_summary(result: Inspection) -> str:
    inputs, outputs = (", ".join(map(port_text, x)) for x in (result.inputs, result.outputs))
    return f"{result.model.name}: {inputs} -> {outputs}"


@view.register(Inspection)
def _inspection(result: Inspection) -> Iterator[Block]:
    yield Line((result.model.name, "bold"), f", {size(result.model.size_bytes)}")
    yield from (GAP, Fields(list(_model_facts(result))))
    sections = {f"Signature {key}": each for key, each in result.signatures.items()}
    unnamed = {"Inputs and outputs": Signature(result.inputs, result.outputs)}
    for title, ports in (sections or unnamed).items():
        yield Heading(title)
        yield Fields([*_ports("input", ports.inputs), *_ports("output", ports.outputs)])
    if any(-1 in each.shape for each in result.inputs + result.outputs):
        yield dim("  -1 is a dynamic size. Set an input's with --shape.")
    if result.custom_ops and any(not each.shape for each in result.outputs):
        yield dim("  [] is a scalar, or a shape that a custom op sets as it loads.")
    rows = [(str(n), name, _operator_note(name, result)) for name, n in result.operators.items()]
    yield Table((">", "", ""), rows, count(sum(result.operators.values()), "operator"))
    if result.layers:
        layers = [
            (x.operator, shapes(x.output_shapes), large(x.macs) if x.macs else "", x.name)
            for x in result.layers
        ]
        yield Table(("operator", "output", ">MACs", "name"), layers, "Layers")


def _model_facts(result: Inspection) -> Iterator[tuple[str, str]]:
    yield from result.about.items()
    if result.description:
        yield "made by", result.description
    yield "sha256", result.model.sha256
    if result.parameters and result.weights:
        types = (f"{n / result.parameters:.1%} {name}" for name, n in result.weights.items())
        yield "parameters", f"{large(result.parameters)}: {', '.join(types)}"
        ports = {each.dtype for each in result.inputs + result.outputs}
        if ports == {"float32"} and not (usual := next(iter(result.weights))).endswith("float32"):
            yield "", f"Its inputs and outputs are float32, but its weights are {usual}."
    if result.macs:
        is_dynamic = any(-1 in each.shape for each in result.inputs)
        yield "MACs", f"{large(result.macs)} a run{', at its stored sizes' if is_dynamic else ''}"
    if result.edge_tpu and result.cpu_operators:
        left = ", ".join(f"{n} {name}" for name, n in result.cpu_operators.items())
        yield "Edge TPU", f"compiled for it; left on the CPU: {left}"
    elif result.edge_tpu:
        yield "Edge TPU", "compiled for it, with nothing left on the CPU"
    elif result.model.format == "tflite":
        yield "Edge TPU", "not compiled for it"
    if result.custom_ops:
        yield "custom ops", ", ".join(result.custom_ops)
    if result.stateful:
        yield "state", "kept from one run to the next"
    for each in result.labels:
        first = each.first if each.count <= len(each.first) else [*each.first, "..."]
        yield "labels", f"{each.count} in {each.file}: {'; '.join(first)}"
    if not (result.labels or result.warnings):
        yield "labels", "none packed in the file"


def _ports(role: str, ports: Sequence[Port]) -> Iterator[tuple[str, str]]:
    for position, each in enumerate(ports):
        yield f"{role} {position}", port_text(each)
        if each.scale:
            yield "", f"scale {each.scale:.6g}, zero point {each.zero_point}"
        if each.normalization:
            yield "", f"stands for {each.normalization}, by the metadata"
        if each.signature_name not in ("", each.name):
            yield "", f"tensor {each.name}"


def _operator_note(operator: str, result: Inspection) -> str:
    if result.edge_tpu:
        return "on the CPU" if operator in result.cpu_operators else "on the Edge TPU"
    return "custom" if operator in result.custom_ops else ""


@summary.register(Run)
def _run_summary(result: Run) -> str:
    return f"{result.model.name}: {_found(result)}"


def _found(run: Run) -> str:
    found: list[Score | Detection] = [each.top[0] for each in run.outputs if each.top]
    found += run.detections.objects if run.detections else []
    best = [f"{each.label or f'class {each.index}'} {each.score:.3g}" for each in found]
    regions = run.mask.classes if run.mask else []
    best += (f"{each.label or f'class {each.index}'} {each.share:.0%}" for each in regions)
    best += [count(len(run.poses.people), "pose")] if run.poses else []
    return ", ".join(best[:3]) or count(len(run.outputs), "output")


@view.register(Run)
def _run(run: Run) -> Iterator[Block]:
    if run.placement:
        yield Line(("ran     ", "dim"), str(run.placement))
    for each in run.inputs:
        yield Line(("input   ", "dim"), port_text(each))
        yield dim(_INDENT + each.source)
    if run.recipe:
        yield Line(("recipe  ", "dim"), recipe_text(run.recipe))
    decoded = [name for x in (run.detections, run.poses) if x for name in x.outputs]
    for output in run.outputs:
        note = ", dequantised" if output.scale else ""
        yield Line(("output  ", "dim"), port_text(output), (note, "dim"))
        if output.name not in decoded:
            yield from _output(output)
    if run.detections:
        yield from _detections(run.detections)
    if run.mask:
        rows = [(f"{x.share:.1%}", str(x.index), x.label or "") for x in run.mask.classes]
        yield from (GAP, Table((">pixels", ">class", "label"), rows))
    if run.poses:
        yield from _poses(run.poses)
    yield from _saved(run.saved)


@summary.register(Runs)
def _runs_summary(result: Runs) -> str:
    return f"{result.runs[0].model.name}: {count(len(result), 'run')}"


@view.register(Runs)
def _runs(result: Runs) -> Iterator[Block]:
    yield Table(("input", "found"), list(zip(result.names, map(_found, result.runs))))
    yield GAP
    yield from (dim(f"The first was {each.source}.") for each in result.runs[0].inputs)
    if result.recipe:
        yield dim(f"The recipe was {recipe_text(result.recipe)}.")
    yield from _saved(result.saved)


def _saved(saved: Saved | None) -> Iterator[Block]:
    if saved and saved.drawing:
        yield Line(f"Drawn in {saved.drawing}.")
    if saved and saved.outputs:
        yield Line(f"Saved in {saved.outputs} as {', '.join(map(repr, saved.keys))}.")


def _output(output: Output) -> Iterator[Block]:
    if output.labels:
        yield dim(f"{_INDENT}labels from {output.labels}")
    elif output.values is not None:
        yield Line(_INDENT, " ".join(map(number, output.values)) or "empty")
    elif output.min is not None and output.max is not None and output.mean is not None:
        low, high, mean = map(number, (output.min, output.max, output.mean))
        yield Line(f"{_INDENT}min {low}, max {high}, mean {mean}")
    if output.not_finite:
        yield Line(_INDENT, (f"NaN or infinite values: {output.not_finite}", "yellow"))
    if output.top:
        rows = [(f"{each.score:.4f}", str(each.index), each.label or "") for each in output.top]
        yield from (GAP, Table(_SCORE_COLUMNS, rows, bold_first=True), GAP)
    elif output.top is not None:
        yield Line(f"{_INDENT}no class scores as much as --min-score")


def _detections(detections: Detections) -> Iterator[Block]:
    if detections.labels:
        yield dim(f"{_INDENT}labels from {detections.labels}")
    yield GAP
    if not detections.objects:
        best = detections.best_score
        hint = "" if best is None else f" The best scores {best:.3f}: see --min-score."
        yield Line(f"No detection scores {detections.min_score:g} or more.{hint}")
        return
    titles = ">score", ">class", ">left", ">top", ">right", ">bottom", ">mask", "label"
    yield Table(titles, list(map(_detection_row, detections.objects)), bold_first=True)
    first = detections.objects[0]
    yield from (GAP, dim(f"Boxes are in {'pixels' if first.box_px else 'fractions'} of the image."))
    if first.corners:
        yield dim("Each encloses an oriented box, whose corners --json gives.")


def _detection_row(each: Detection) -> tuple[str, ...]:
    box, style = (each.box_px, "d") if each.box_px else (each.box, ".3f")
    edges = (format(edge, style) for edge in (box.left, box.top, box.right, box.bottom))
    mask = "" if each.mask_share is None else f"{each.mask_share:.1%}"
    return f"{each.score:.4f}", str(each.index), *edges, mask, each.label or ""


def _poses(poses: Poses) -> Iterator[Block]:
    rows = [
        (
            str(person),
            f"{point.score:.4f}",
            f"{point.x:.3f}" if point.x_px is None else str(point.x_px),
            f"{point.y:.3f}" if point.y_px is None else str(point.y_px),
            point.label or str(point.index),
        )
        for person, pose in enumerate(poses.people, 1)
        for point in pose.keypoints
    ]
    yield from (GAP, Table((">pose", ">score", ">x", ">y", "keypoint"), rows))
    if not rows:
        yield Line(f"No keypoint scores {poses.min_score:g} or more.")


def headline(result: Evaluation, metric: str | None = None) -> str:
    """Give a metric with its interval. By default, it is the task's first."""
    name = metric or next(iter(result.metrics))
    figures = result.metrics[name], *result.intervals[name]
    value, low, high = (metric_text(name, each) for each in figures)
    return f"{metric_title(name)} {value} ({low} to {high})"


@summary.register(Evaluation)
def _evaluation_summary(result: Evaluation) -> str:
    over = f"{result.model.name}: {headline(result)} over {count(result.samples, 'sample')}."
    return " ".join([over, *result.failures])


@view.register(Evaluation)
def _evaluation(result: Evaluation) -> Iterator[Block]:
    over = f" over {count(result.samples, 'sample')}"
    yield Line(f"{result.model.name}: ", (headline(result), "bold"), over)
    yield from (GAP, Fields(evaluation_facts(result)))
    yield from evaluation_tables(result, _SHOWN)


def evaluation_facts(result: Evaluation) -> list[tuple[str, str]]:
    facts = [("data", result.data), ("board", f"{result.board}, {result.engine}")]
    facts += [("ran", str(result.placement))] if result.placement else []
    facts += (("input", f"{port_text(each)}, {each.source}") for each in result.inputs)
    facts += [("recipe", recipe_text(result.recipe))] if result.recipe else []
    return facts + [("note", each) for each in result.notes]


def evaluation_tables(result: Evaluation, most: int) -> list[Table]:
    metrics = [
        (
            metric_title(name),
            metric_text(name, value),
            " to ".join(metric_text(name, x) for x in result.intervals[name]),
        )
        for name, value in result.metrics.items()
    ]
    weakest = sorted(result.classes, key=lambda each: each.score)[:most]
    is_cut = len(result.classes) > most
    tables = [
        Table(("metric", ">value", "95% interval"), metrics, "Metrics"),
        Table(
            (f">{_BY_CLASS.get(result.task, 'AP')}", ">count", "class"),
            [(f"{each.score:.1%}", str(each.count), each.label) for each in weakest],
            f"The weakest {most} of {len(result.classes)} classes" if is_cut else "By class",
        ),
        Table(
            (">count", "truth", "taken for"),
            [(f"{x.count:,}", x.truth, x.predicted) for x in result.confusions[:most]],
            "Confusions",
        ),
        Table(
            ("sample", "fault"), [(x.sample, x.what) for x in result.worst[:most]], "Worst samples"
        ),
    ]
    return [each for each in tables if each.rows]


@summary.register(SavedRecipe)
def _recipe_summary(result: SavedRecipe) -> str:
    return f"{result.model.name}: {recipe_text(result.recipe)}"


@view.register(SavedRecipe)
def _recipe(result: SavedRecipe) -> Iterator[Block]:
    yield Line(summary(result))
    if result.trial:
        yield trial_table(result.trial)
    if result.file:
        yield from (GAP, Line(f"Saved in {result.file}."))


def trial_table(attempts: Sequence[Attempt]) -> Table:
    rows = [(str(each.samples), f"{each.merit:.3f}", each.recipe) for each in attempts]
    return Table((">samples", ">merit", "recipe"), rows, "Tried. A clear loser is dropped early")
