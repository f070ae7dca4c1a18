"""`run`: a model on the user's own inputs, and what its outputs mean."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from packcall import _files, _heads, _options, rpc
from packcall._arguments import Progress, StrPath, UsageError, flag, is_path, quiet
from packcall._data._archives import OutputWriter
from packcall._data._arrays import real_values
from packcall._data._folders import Case, find_cases, in_windows, name_of
from packcall._data._given import Inputs, files_of, one_run, split_named, values_of
from packcall._data._inputs import first_picture, shown
from packcall._heads._classes import Classes
from packcall._inference import Inference, Skipped, infer, prepare
from packcall._job import Job, Workload, input_facts
from packcall._options import Running
from packcall._options._declaring import check_files, parse, takes
from packcall._places import builds_of, place_of
from packcall._tasks import task_of
from packcall._tasks._task import Task
from packcall.results._findings import Output, Run, Runs, Saved
from packcall.runtime import Model, TensorInfo

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from typing_extensions import Unpack

    from packcall._options.keywords import RunKeywords

_PICTURES = ".png", ".jpg", ".jpeg", ".bmp", ".webp"
_MAX_LISTED_VALUES = 16


@takes(_options.RUN)
def run(
    model: StrPath | bytes,
    *inputs: Inputs,
    progress: Progress | None = None,
    **keywords: Unpack[RunKeywords],
) -> Any:
    """Run a model, and return its classes, boxes, mask or keypoints, or a summary of each output.

    The result is a `Run`. For a folder, several pictures or a long recording, it is `Runs`.

    Args:
        model: A path, or the model's bytes.
        inputs: A file, a NumPy array or a Pillow image for each of the model's inputs: in order,
            or in one dict by name. One .npz file may hold them all. An array is never cast.
            "NAME=zeros" fills an input with zeros. "NAME=output:OTHER" feeds it the output OTHER of
            the previous run.
        progress: A function that is called with the name of the stage, the number of steps done,
            and the total number or None.
    """
    options, place, progress = parse(Running, keywords), place_of(keywords), progress or quiet
    if not (given := one_run(inputs)):
        raise UsageError("a run needs an input, such as a file, an array or an image")
    workload = Workload(Job.of(model, given, keywords, place)).checked()
    infos = workload.ports.inputs
    cases, left_out, is_single = _cases(given, infos)
    drawings = _drawings(options.draw, cases, is_single)
    check_files(
        options,
        lambda: [*workload.files(), *(x for case in cases for x in files_of(case.given, infos))],
        [_files.Output("--draw", each, _files.DRAWING) for each in drawings],
    )
    skipped = Skipped(left_out, is_single)
    if is_single:
        workload.check_inputs(given)
    elif not any(-1 in each.shape for each in infos):
        next(prepare(cases, lambda x: workload.feeder(infos).load(x.given), skipped, ahead=False))

    names, runs = [], []
    with place.session(progress) as session:
        loaded = workload.create(session.cpu(0))
        describer, feeder = (
            _Describer(workload, session, loaded, options),
            workload.feeder(loaded.inputs),
        )
        writer = OutputWriter(loaded.outputs) if options.output else None

        def load(case: Case) -> Any:
            return (
                workload.inputs_for(loaded.inputs, given) if is_single else feeder.load(case.given)
            )

        for each in infer(loaded, prepare(cases, load, skipped)):
            progress("Running", each.position, None if is_single else len(cases))
            found, prediction = describer.describe(each)
            if writer:
                writer.add(each.case.name, each.outputs)
            if drawings:
                _draw(drawings[each.position], each, describer.task, prediction, options.min_score)
            if is_single:
                found.arrays = each.outputs
            else:
                found.classes_by_pixel = found.masks = None
            names.append(each.case.name)
            runs.append(found)

    result: Run | Runs = runs[0]
    if not is_single:
        warnings = [skipped.summary(len(runs))] if skipped.reasons else []
        warnings += dict.fromkeys(text for each in runs for text in each.warnings)
        recipe = next(filter(None, (each.recipe for each in runs)), None)
        result = Runs(
            names=names, runs=runs, recipe=recipe, skipped=skipped.reasons, warnings=warnings
        )
    if writer and options.output:
        writer.save(options.output, stacked=not is_single)
    if options.draw or options.output:
        drawing, outputs = (str(each) if each else None for each in (options.draw, options.output))
        result.saved = Saved(drawing, outputs, writer.keys if writer else [])
    return result


def _cases(given: Any, infos: Sequence[TensorInfo]) -> tuple[list[Case], list[str], bool]:
    """Return the cases, why any file was left out, and whether what was given is one run."""
    cases, left_out, is_single = [Case(name_of(given, 0), given)], list[str](), True
    if isinstance(given, (list, tuple)):
        has_folder = any(is_path(each) and os.path.isdir(each) for each in given)
        if has_folder or len(given) > len(infos) == len(split_named(given, infos)[0]) + 1:
            (cases, left_out), is_single = find_cases(given, infos), False
    files_of(cases[0].given, infos)
    windows = list(in_windows(cases, infos))
    return windows, left_out, is_single and len(windows) == 1


class _Describer:
    """Says what the outputs of each run mean. The first run settles the head."""

    def __init__(
        self, workload: Workload, session: rpc.Session, model: Model, options: Running
    ) -> None:
        self._workload, self._model, self._options = workload, model, options
        self._builds, self._is_settled = builds_of(session), False
        self.task: Task | None = None

    def describe(self, inference: Inference) -> tuple[Run, Any]:
        """Return a run's result, and its task's prediction."""
        workload, model, options = self._workload, self._model, self._options
        _, _, inputs, arrays = inference
        if not self._is_settled:
            evidence = workload.evidence(model.outputs, arrays, inputs)
            head = _heads.only(evidence)
            if not (head or evidence.task) and options.top:  # Only classes have a top.
                head = Classes.fit(evidence._replace(task=Classes.task))
            self.task, self._is_settled = task_of(head) if head else None, True
        result = Run(
            model=workload.file.facts,
            signature=model.signature_key,
            engine=model.engine,
            placement=model.placement,
            builds=self._builds,
            recipe=workload.recipe_of(inputs, self.task.head if self.task else None),
            inputs=input_facts(model.inputs, inputs),
            outputs=list(map(summarize, model.outputs, arrays)),
            task=self.task.head.task if self.task else None,
            warnings=workload.warnings(inputs),
        )
        if self.task:
            return result, self.task.describe(
                result, arrays, inference.frame, options.top, options.min_score
            )
        given = {
            "labels": workload.job.meaning.labels,
            "top": options.top,
            "min_score": options.min_score,
        }
        if unused := [flag(name) for name, value in given.items() if value is not None]:
            result.warnings.append(
                f"No output is known to hold class scores or detections, so {' and '.join(unused)} "
                "had no effect. If one does, say so with --task."
            )
        return result, None


def summarize(info: TensorInfo, array: NDArray[Any]) -> Output:
    output = Output(
        info.name, info.signature_name, array.shape, str(info.dtype), info.scale, info.zero_point
    )
    if array.dtype.hasobject and array.size <= _MAX_LISTED_VALUES:
        output.values = [each.decode(errors="backslashreplace") for each in array.flat]
    if array.dtype.kind not in "biuf":
        return output
    real = real_values(info, array).ravel()
    finite = real[np.isfinite(real)]
    output.not_finite = real.size - finite.size
    if finite.size:
        output.min, output.max = finite.min().item(), finite.max().item()
        output.mean = float(finite.mean(dtype=np.float64))
    if real.size <= _MAX_LISTED_VALUES:
        output.values = real.tolist()
    return output


def _drawings(path: Path | None, cases: Sequence[Case], is_single: bool) -> list[Path]:
    """Return where each case is drawn. No two are drawn in one file."""
    if path is None:
        return []
    if path.suffix.lower() in _PICTURES and not path.is_dir():
        if not is_single:
            raise UsageError("--draw needs a folder, as there are several pictures")
        return [path]
    if path.is_file() or (path.suffix and not path.is_dir()):
        raise UsageError(f"--draw {str(path)!r} is neither a folder nor a name such as out.png")
    sources = [
        next((os.fspath(x) for x in values_of(case.given) if is_path(x)), f"{position}")
        for position, case in enumerate(cases)
    ]
    names: dict[str, str] = {}  # Some file systems ignore case.
    for name in _files.distinct_names(sources):
        while name.lower() in names or not name.lower().endswith(_PICTURES):
            name += ".png"
        names[name.lower()] = name.lstrip(os.sep)
    return [path / each for each in names.values()]


def _draw(
    path: Path, run: Inference, task: Task | None, prediction: Any, floor: float | None
) -> None:
    if not (picture := first_picture(run.inputs)):
        raise ValueError("--draw needs an image as an input")
    if not task:
        raise ValueError("--draw needs classes, boxes, a mask or keypoints")
    _files.save_drawing(task.draw(shown(picture.original), prediction, floor), path)
