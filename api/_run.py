"""`run`: a model on the user's own inputs, and what its outputs mean."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from packcall import _board, _tasks
from packcall._arguments import Progress, StrPath, UsageError, check_keywords, integer, quiet
from packcall._data._archives import OutputWriter
from packcall._data._folders import Case, Skipped, find_cases, picture_in
from packcall._data._given import Inputs, is_path, split_named
from packcall._data._inputs import Feedback, frame_of
from packcall._data._labels import Labels, read_labels
from packcall._files import distinct_names, writable, writable_archive
from packcall._job import LOADING, job_from, one_run
from packcall._tasks._outputs import summarize
from packcall._tasks._task import Task
from packcall._workload import Loaded, Workload
from packcall.results._run import Run, Runs
from packcall.runtime import Outputs
from packcall.runtime._atomic import replacing

_PICTURES = ".png", ".jpg", ".jpeg", ".bmp", ".webp"


def run(
    model: StrPath | bytes,
    *inputs: Inputs,
    labels: StrPath | Sequence[str] | None = None,
    top: int | None = None,
    min_score: float | None = None,
    task: str | None = None,
    output: StrPath | None = None,
    draw: StrPath | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Any:
    """Run a model, and return its classes, boxes, mask or keypoints, or a summary of each output.

    The result is a `Run` or, for a folder or several pictures, `Runs`.

    Args:
        model: A path, or the model's bytes.
        inputs: A file, a NumPy array or a Pillow image for each of the model's inputs: in order,
            or in one dict by name. One .npz file may hold them all. An array is never cast.
            "NAME=zeros" gives an input zeros, and "NAME=output:OTHER" the last frame's output.
        labels: A file of class names, or the names. By default, those packed in the model.
        top: Keep only so many. By default, 5 classes, or every detection.
        min_score: Leave out lower scores. By default, detections below 0.4 and keypoints below 0.3.
        task: "classification", "detection", "segmentation", "keypoints" or "none". By default, it
            is told from the outputs.
        output: An .npz file in which to save the outputs, as the model stored them.
        draw: A picture's file, or a folder, in which to draw the findings on the original.
        progress: Is called with a stage in words, the steps done, and the total or None.
        options: `on`, which is a `Board`, its text or an open session, and the other keywords of
            `Board`. Also `target`, `delegate`, `delegate_option` (a dict), `threads`, `engine`,
            `signature`, `shape` (one, or a dict by input), `xnnpack`, `mean`, `std`, `resize`,
            `bgr`, `like` and `raw`, as for the command.
    """
    check_keywords("run", options, (*_board.KEYWORDS, *LOADING))
    if not (given := one_run(inputs)):
        raise UsageError("a run needs an input, such as a file, an array or an image")
    top = None if top is None else integer("top", top, 1)
    if not (min_score is None or math.isfinite(min_score)):
        raise UsageError(f"--min-score: {min_score} is not a finite number")
    _tasks.check_task(task)
    output = None if output is None else writable_archive("--output", output, [model, labels])
    where, progress = _board.place(options), progress or quiet
    workload = Workload(job_from(model, given, where, options))
    cases, warnings = _several(workload, given)
    workload.checked(output, cases[0].given if cases else given, is_sample=bool(cases))
    names = None if labels is None else read_labels(labels)
    drawings = _drawings(draw, cases or [Case("", given)], bool(cases))

    runs: dict[int, Run] = {}
    skipped = Skipped(len(cases))
    with _board.session_on(where, progress) as session, contextlib.ExitStack() as stack:
        loaded_model = workload.create(session.cpu(0))
        feedback = Feedback(loaded_model)
        writer = stack.enter_context(OutputWriter(loaded_model.outputs, output))
        for position, case in enumerate(cases or [Case("", given)]):
            progress("Running", position, len(cases) or None)
            try:
                values = workload.inputs_for(loaded_model.inputs, case.given)
            except (ValueError, OSError) as error:
                skipped.add(position, error)
                continue
            if runs and loaded_model.stateful and not any(each.fed_by for each in values):
                loaded_model.reset_state()
            loaded = Loaded(workload.job, workload.file, loaded_model, values)
            arrays = feedback.run(values)
            runs[position], found = describe(loaded, arrays, names, top, min_score, task)
            writer.add(case.name, arrays)
            if drawings:
                _draw(drawings[position], case, loaded, arrays, found, min_score)
            if cases:
                vars(runs[position]).clear()  # Memory must not grow by every output.
        saved = [f"Drawn in {os.fspath(draw)}."] if draw else []
        if output:
            writer.save(stacked=bool(cases))
            saved.append(f"Saved in {output} as {', '.join(map(repr, writer.keys))}.")

    result: Run | Runs = (
        runs[0]
        if not cases
        else Runs(
            names=[cases[position].name for position in runs],
            runs=list(runs.values()),
            skipped=skipped.reasons,
            warnings=[
                *warnings,
                *skipped.warnings(),
                *{x: 0 for each in runs.values() for x in each.warnings},
            ],
        )
    )
    vars(result)["_saved"] = saved
    return result


def describe(
    loaded: Loaded,
    arrays: Outputs,
    labels: Labels | None = None,
    top: int | None = None,
    min_score: float | None = None,
    asked: str | None = None,
) -> tuple[Run, Task | None]:
    """Say what the `arrays` of a run mean. Without `labels`, those in the model are used."""
    _, file, model, inputs = loaded
    task = _tasks.recognise(file.evidence(model.outputs, arrays, inputs, labels, asked))
    result = Run(
        model=file.facts,
        signature=model.signature_key,
        engine=model.engine,
        placement=model.placement,
        inputs=loaded.input_facts(),
        outputs=list(map(summarize, model.outputs, arrays)),
        task=task.name if task else None,
        warnings=loaded.warnings(),
    )
    vars(result)["_arrays"] = arrays
    given = {"--labels": labels, "--top": top, "--min-score": min_score}
    if task:
        task.describe(result, arrays, frame_of(inputs), top, min_score)
        result.warnings += filter(None, [task.naming.warning if task.naming else None])
    elif unused := [name for name, value in given.items() if value is not None]:
        result.warnings.append(
            f"No output holds class scores or detections, so {' and '.join(unused)} had no effect."
        )
    return result, task


def _several(workload: Workload, given: Any) -> tuple[list[Case], list[str]]:
    """Return the cases and warnings of a folder, or of more pictures than the model has inputs."""
    infos = workload.ports().inputs
    if isinstance(given, (list, tuple)):
        has_folder = any(is_path(each) and os.path.isdir(each) for each in given)
        named, _ = split_named(given, infos)
        if has_folder or (len(given) > len(infos) == len(named) + 1):
            return find_cases(given, infos)
    return [], []


def _drawings(draw: StrPath | None, cases: Sequence[Case], several: bool) -> list[str]:
    """Where each case is drawn. No input is ever drawn over."""
    if draw is None:
        return []
    path = os.path.expanduser(draw)
    if Path(path).suffix.lower() in _PICTURES and not os.path.isdir(path):
        if several:
            raise UsageError("--draw needs a folder, as there are several pictures")
        return [writable("--draw", path, [cases[0].given])]
    if os.path.isfile(path) or (Path(path).suffix and not os.path.isdir(path)):
        raise UsageError(f"--draw {path!r} is neither a folder nor a name such as out.png")
    sources = [
        next((os.fspath(x) for x in _values(case) if is_path(x)), f"{position}")
        for position, case in enumerate(cases)
    ]
    names = (x + ".png" * (not x.lower().endswith(_PICTURES)) for x in distinct_names(sources))
    targets = [os.path.join(path, name.lstrip(os.sep)) for name in names]
    if set(map(os.path.realpath, targets)) & set(map(os.path.realpath, sources)):
        raise UsageError(f"--draw would overwrite an input in {path}. Give another folder.")
    return targets


def _values(case: Case) -> Any:
    return case.given.values() if isinstance(case.given, dict) else case.given


def _draw(
    path: str, case: Case, loaded: Loaded, arrays: Outputs, task: Task | None, floor: float | None
) -> None:
    picture = picture_in(loaded.model.inputs, case.given, loaded.inputs)
    if not (task and picture):
        missing = "classes, boxes, a mask or keypoints" if picture else "an image as an input"
        raise ValueError(f"--draw needs {missing}")
    drawn = task.draw(picture, task.decode(arrays, frame_of(loaded.inputs)), floor)
    os.makedirs(os.path.dirname(path) or os.curdir, exist_ok=True)
    with replacing(path) as draft:
        drawn.save(draft, quality=95)
