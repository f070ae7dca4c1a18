"""`run`: one run of a model, and what its outputs mean."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from packcall import _board
from packcall._arguments import Progress, StrPath, UsageError, check_keywords, integer, quiet
from packcall._data._arrays import save_outputs
from packcall._data._inputs import Inputs
from packcall._data._labels import Labels, Naming, PackedLabels, read_labels
from packcall._files import writable
from packcall._job import LOADING, Loaded, Workload, job_from, one_run
from packcall._tasks._detections import detections, find_detector
from packcall._tasks._outputs import best_classes, class_scores, real_values, summarize
from packcall.results._run import Detection, Detections, Output, Run, Score
from packcall.runtime import Outputs

TOP_CLASSES = 5
MIN_DETECTION_SCORE = 0.4


def run(
    model: StrPath | bytes,
    *inputs: Inputs,
    labels: StrPath | Sequence[str] | None = None,
    top: int | None = None,
    min_score: float | None = None,
    output: StrPath | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Run:
    """Run a model once, and return its best classes, its detections, or a summary of each output.

    Args:
        model: A path, or the model's bytes.
        inputs: A file, a NumPy array or a Pillow image for each of the model's inputs: in order,
            or in one dict by name. One .npz file may hold them all. An array is never cast.
        labels: A file of class names, or the names. By default, those packed in the model.
        top: Keep only so many. By default, 5 classes, or every detection.
        min_score: Leave out lower scores. By default, only detections below 0.4.
        output: An .npz file in which to save the outputs, as the model stored them.
        progress: Is called with a stage in words, the steps done, and the total or None.
        options: `on`, which is a `Board`, its text or an open session, and the other keywords of
            `Board`. Also `target`, `delegate`, `delegate_option` (a dict), `threads`, `engine`,
            `signature`, `shape` (one, or a dict by input), `mean` and `std`, as for the command.
    """
    check_keywords("run", options, (*_board.KEYWORDS, *LOADING))
    if not (given := one_run(inputs)):
        raise UsageError("a run needs an input, such as a file, an array or an image")
    top = None if top is None else integer("top", top, 1)
    if not (min_score is None or math.isfinite(min_score)):
        raise UsageError(f"--min-score: {min_score} is not a finite number")
    if output is not None:
        if Path(output).suffix.lower() != ".npz":
            raise UsageError(f"--output {os.fspath(output)!r}: the name must end in .npz")
        output = writable("--output", output, [model, labels])
    where, progress = _board.place(options), progress or quiet
    workload = Workload(job_from(model, given, where, options)).checked(output)
    names = None if labels is None else read_labels(labels)
    with _board.session_on(where, progress) as session:
        loaded = workload.load(session.cpu(0))
        progress("Running", 0, None)
        arrays = loaded.model(*(each.array for each in loaded.inputs))
    result = describe(loaded, arrays, names, top, min_score)
    if output:
        vars(result)["_saved"] = output, save_outputs(output, loaded.model.outputs, arrays)
    return result


def describe(
    loaded: Loaded,
    arrays: Outputs,
    labels: Labels | None = None,
    top: int | None = None,
    min_score: float | None = None,
) -> Run:
    """Say what the `arrays` of a run mean. Without `labels`, those in the model are used."""
    _, file, model, inputs = loaded
    ports = list(zip(model.outputs, arrays))
    result = Run(
        model=file.facts,
        signature=model.signature_key,
        engine=model.engine,
        placement=model.placement,
        inputs=loaded.input_facts(),
        outputs=[summarize(*port) for port in ports],
        warnings=loaded.warnings(),
    )
    vars(result)["_arrays"] = arrays

    unnamed: list[_Unnamed] = []
    if detector := find_detector(file.metadata, model.outputs):
        image_size = next((each.image_size for each in inputs if each.image_size), None)
        real = {port[0].name: real_values(*port) for port in ports}
        found = detections(detector, real, image_size)
        floor = MIN_DETECTION_SCORE if min_score is None else min_score
        kept = [each for each in found if each.score >= floor][:top]
        sources = [detector.boxes, detector.classes, detector.scores, detector.found]
        result.detections = Detections(sources, floor, found[0].score if found else None, kept)
        unnamed.append(_Unnamed(detector.classes, detector.class_count, result.detections, kept))
    else:
        for output, (info, array) in zip(result.outputs, ports):
            two_classes = file.is_binary_classifier(info, labels)
            if (scores := class_scores(info, array, two_classes)) is not None:
                best = best_classes(scores, top or TOP_CLASSES)
                output.top = [each for each in best if min_score is None or each.score >= min_score]
                unnamed.append(_Unnamed(info.name, scores.size, output, output.top))

    result.warnings += _name_classes(unnamed, labels, file.labels)
    asked = {"--labels": labels, "--top": top, "--min-score": min_score}
    if not unnamed and (unused := [name for name, value in asked.items() if value is not None]):
        result.warnings.append(
            f"No output holds class scores or detections, so {' and '.join(unused)} had no effect."
        )
    return result


class _Unnamed(NamedTuple):
    """Classes that were found in one output, and the part of the report that they are in."""

    output: str
    class_count: int
    section: Output | Detections
    classes: Sequence[Score | Detection]


def _name_classes(
    groups: Sequence[_Unnamed], given: Labels | None, packed: PackedLabels
) -> list[str]:
    """Label each group from the first file that fits it, and return any warnings.

    A file that the user gave is used even if it fits nothing, as they may know better.
    """
    namings: list[Naming | None] = []
    for group in groups:
        files = [given] if given else packed.for_output(group.output)
        readings = (file.for_classes(group.class_count) for file in files)
        namings.append(next((naming for naming in readings if not naming.warning), None))
    if given and not any(namings):
        namings = [given.for_classes(group.class_count) for group in groups]

    for group, naming in zip(groups, namings):
        if naming:
            group.section.labels = naming.source
            for each in group.classes:
                each.label = naming.names.get(each.index)
    return [naming.warning for naming in namings if naming and naming.warning]
