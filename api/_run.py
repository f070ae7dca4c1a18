"""What one run found: class scores, detection boxes, or only a summary of each output.

Field names are the keys of `packcall run --json`, under the same rules as those in `_result`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from packcall._result import SCHEMA_VERSION, InputFacts, ModelFacts
from packcall._tasks._detections import Detection, find_detector
from packcall._tasks._outputs import (
    Output,
    Score,
    best_classes,
    holds_scores,
    real_values,
    summarize,
)

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from packcall._data._labels import Labels, Naming
    from packcall._job import Loaded
    from packcall._metadata import Metadata
    from packcall.runtime.tflite import Placement

TOP_CLASSES = 5
MIN_DETECTION_SCORE = 0.4


class Detections(msgspec.Struct):
    outputs: list[str]  # The names of those that hold the boxes, classes, scores and count.
    min_score: float
    best_score: float | None  # Even if it is below `min_score`.
    objects: list[Detection]
    labels: str | None = None  # Where the labels came from.


class Report(msgspec.Struct, kw_only=True):
    schema_version: int = SCHEMA_VERSION
    model: ModelFacts
    signature: str | None
    engine: str
    placement: Placement | None = None
    inputs: list[InputFacts]
    outputs: list[Output]
    detections: Detections | None = None
    warnings: list[str]


def report(
    loaded: Loaded,
    arrays: Sequence[NDArray[Any]],
    labels: Labels | None = None,
    top: int | None = None,
    min_score: float | None = None,
) -> Report:
    """Describe the `arrays` that a run gave. Without `labels`, those in the model are used."""
    job, model, inputs = loaded
    ports = list(zip(model.outputs, arrays))
    result = Report(
        model=job.file.facts,
        signature=model.signature_key,
        engine=model.engine,
        placement=model.placement,
        inputs=loaded.input_facts(),
        outputs=[summarize(*port) for port in ports],
        warnings=loaded.doubts(),
    )

    unnamed: list[_Unnamed] = []
    if detector := find_detector(job.file.content, [info.name for info in model.outputs]):
        image_size = next((each.image_size for each in inputs if each.image_size), None)
        found = detector.detections(
            {port[0].name: real_values(*port) for port in ports}, image_size
        )
        floor = MIN_DETECTION_SCORE if min_score is None else min_score
        kept = [each for each in found if each.score >= floor][:top]
        sources = [detector.boxes, detector.classes, detector.scores, detector.found]
        result.detections = Detections(sources, floor, found[0].score if found else None, kept)
        unnamed.append(_Unnamed(detector.classes, detector.class_count, result.detections, kept))
    else:
        for output, (info, array) in zip(result.outputs, ports):
            if holds_scores(info, array):
                best = best_classes(info, array, top or TOP_CLASSES)
                output.top = [each for each in best if min_score is None or each.score >= min_score]
                unnamed.append(_Unnamed(info.name, array.size, output, output.top))

    result.warnings += _name_classes(unnamed, labels, job.file.metadata)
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
    groups: Sequence[_Unnamed], given: Labels | None, metadata: Metadata
) -> list[str]:
    """Label each group from the first file that fits it, and return any doubts.

    A file that the user gave is used even if it fits nothing, as they may know better.
    """
    namings: list[Naming | None] = []
    for group in groups:
        files = [given] if given else metadata.labels_for(group.output)
        readings = (file.for_classes(group.class_count) for file in files)
        namings.append(next((naming for naming in readings if not naming.doubt), None))
    if given and not any(namings):
        namings = [given.for_classes(group.class_count) for group in groups]

    for group, naming in zip(groups, namings):
        if naming:
            group.section.labels = naming.source
            for each in group.classes:
                each.label = naming.names.get(each.index)
    return [naming.doubt for naming in namings if naming and naming.doubt]
