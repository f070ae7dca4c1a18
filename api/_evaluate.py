"""`evaluate`: accuracy on a labelled set. The laptop decodes and scores, and the board runs."""

from __future__ import annotations

import contextlib
import functools
import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from packcall import _arguments, _board, _tasks, rpc
from packcall._arguments import Progress, StrPath, UsageError, as_list, integer, quiet, usage
from packcall._data import _datasets
from packcall._data._archives import OutputWriter
from packcall._data._classes import ClassMap
from packcall._data._datasets import Sample
from packcall._data._folders import Skipped, picture_in
from packcall._data._given import is_path, split_named
from packcall._data._inputs import Input, frame_of
from packcall._data._labels import read_labels
from packcall._data._samples import adapted
from packcall._files import saving, writable_archive
from packcall._job import LOADING, SCORING, job_from
from packcall._report import check_report, save_report
from packcall._tasks._masks import NO_CLASS
from packcall._tasks._own import OwnMetric
from packcall._tasks._task import Scorer, Task
from packcall._workload import Loaded, Workload
from packcall.results._evaluation import Evaluation, Mistake, shown
from packcall.runtime import Model, Outputs

if TYPE_CHECKING:
    from PIL.Image import Image

_WORST = 12
_MAX_CONFUSIONS = 400
_FEW = 20
_HOPELESS = 100  # If so many samples fail before any is read, the rest will too.
_BLACK_AND_WHITE = "The model has two classes, so a mask of 0 and 255 is black and white."
_MIXED_MASKS = (
    "The first masks had only 0 and 255, so their 255 was taken for class 1. Later ones have other "
    "values, so theirs was ignored. If 255 is class 1, save it as 1."
)
_BEYOND_CLASSES = (
    "The model has classes 0 to {}, and the masks have greater values, which count as errors. A "
    "mask has a class's index at each pixel, and neither JPEG nor smooth resizing keeps those."
)


class _Wrong(NamedTuple):
    badness: float
    earliness: int  # Of two that are as bad, the earlier is kept.
    mistake: Mistake
    draw: Callable[[], Image | None]


def evaluate(
    model: StrPath | bytes,
    data: StrPath | Iterable[tuple[Any, Any]],
    *,
    input: Sequence[str] | str = (),
    min: Mapping[str, float | str] | Sequence[str] | str | None = None,
    save_predictions: StrPath | None = None,
    preprocess: Callable[[Any], Any] | None = None,
    decode: Callable[[Outputs], Any] | None = None,
    metric: Callable[[list[Any], list[Any]], float | Mapping[str, float]] | None = None,
    report: StrPath | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Evaluation:
    """Run a labelled set, and return each metric with its interval, and where the model errs.

    Args:
        data: A folder of class folders, a CSV file, an .npz file, COCO's JSON, a YOLO set, or a
            folder with images/ and masks/. Or any iterable of pairs of an input and its label,
            which is a class, a mask, or a list of (class, left, top, right, bottom) in pixels.
        input: The model's other inputs, each as "NAME=zeros" or "NAME=FILE".
        min: The least that each metric may be, such as {"top1": 0.9}. The result is false if not.
        save_predictions: An .npz file in which to keep every output.
        preprocess: Turns a sample's file or value into what `run` takes.
        decode: Turns a run's outputs into a prediction: for a classifier, its scores or its class.
        metric: Takes the predictions and the labels, and gives a number or a dict of them. Without
            `decode`, a prediction is the output, dequantised and without its batch axis.
        report: An HTML page to write as well.
        options: `limit` (so many samples, taken evenly), `labels`, `label_column`, `label_offset`,
            and the keywords of `run` that choose a board, and load and feed a model.
    """
    _arguments.check_keywords("evaluate", options, (*_board.KEYWORDS, *LOADING, *SCORING))
    used = [model, data if is_path(data) else None, options]
    report = check_report(report, used)
    if save_predictions is not None:
        save_predictions = writable_archive("--save-predictions", save_predictions, used)
    where, progress = _board.place(options), progress or quiet
    job = job_from(model, (), where, {**options, "data": [data]})
    workload = Workload(job)
    workload.fixed = as_list(input)
    evaluator = Evaluator(workload, data, preprocess, decode, metric)
    least = minimums(min, evaluator.metrics)
    with _board.session_on(where, progress) as session, contextlib.ExitStack() as stack:
        loaded = workload.create(session.cpu(0))
        writer = stack.enter_context(OutputWriter(loaded.outputs, save_predictions))
        result = evaluator.run(session, loaded, progress, writer)
        _judge(result, minimums(least, list(result.metrics)))
        with saving(result, save_predictions or ""):
            writer.save(stacked=True)
    return save_report(result, report)


def minimums(given: Any, metrics: Sequence[str] | None) -> dict[str, float]:
    """Read --min. A built-in metric is a share, so 90 is refused where 90% or 0.9 was meant."""
    least = {}
    with usage("--min"):
        for name, value in _arguments.settings(given).items():
            if metrics and name not in metrics:
                raise ValueError(f"there is no metric {name!r}. There are {', '.join(metrics)}.")
            is_percentage = str(value).strip().endswith("%")
            least[name] = _arguments.share(value) if is_percentage else float(value)
            if math.isnan(least[name]) or (
                shown(name, 1).endswith("%") and not 0 <= least[name] <= 1
            ):
                raise ValueError(f"{name} is from 0 to 1, or a percentage such as 90%")
    return least


def _judge(result: Evaluation, least: Mapping[str, float]) -> None:
    for name, limit in least.items():
        found, (low, high) = result._headline(name), result.intervals[name]
        if not result.metrics[name] >= limit:
            result.failures.append(f"{found} is below --min {name}={limit:g}.")
        if low < limit < high:
            result.warnings.append(f"{found} has --min {limit:g} inside its interval: add samples.")
    if least and result._is_partial:
        total = result.samples + len(result.skipped)
        result.failures.append(f"--min cannot be met by only {result.samples} of {total} samples.")
    result.passed = not result.failures


class Evaluator:
    """Making one checks all that needs no board, the first samples included. It runs once."""

    def __init__(
        self,
        workload: Workload,
        data: Any,
        preprocess: Callable[[Any], Any] | None = None,
        decode: Callable[[Outputs], Any] | None = None,
        metric: Callable[..., Any] | None = None,
    ) -> None:
        self.workload, job = workload.checked(), workload.job
        self._fixed, self._preprocess, self._decode = workload.fixed, preprocess, decode
        self._own = OwnMetric(metric) if metric else None
        self._labels = None if job.labels is None else read_labels(job.labels)
        self._offset = integer("label_offset", job.label_offset or 0)
        dataset = _datasets.read_dataset(data, job.label_column, job.limit)
        self._dataset, self._skipped = dataset, Skipped(dataset.size)
        self._samples = enumerate(dataset.samples)
        self._notes = dict.fromkeys(dataset.notes)
        self._warnings = dict.fromkeys(dataset.warnings)
        self._worst: list[_Wrong] = []  # A heap.
        self._has_indices = False  # Whether a mask has had a value other than 0 and 255.

        kind = next(each for each in _tasks.TASKS if each.name == dataset.task)
        assert kind.scorer
        self.metrics = None if metric else kind.scorer.metrics
        if metric and (self._labels or self._offset):
            raise UsageError("a `metric` takes labels as they are, without `labels` or an offset")
        if not metric:
            if decode and dataset.task != _datasets.CLASSES:
                raise UsageError(f"for {dataset.task}, a `decode` of your own needs a `metric` too")
            kind.scorer.check_installed()
        infos = workload.ports().inputs
        if len(split_named(self._fixed, infos)[0]) != len(self._fixed):
            raise UsageError("--input takes NAME=zeros or NAME=FILE")
        is_sized = not any(-1 in info.shape for info in infos)
        self._first = list(itertools.islice(self._read(infos), is_sized))

    def first_sample(self) -> Any:
        """Its inputs, or none if the model's sizes are known only once it is loaded."""
        return self._first[0][1].value if self._first else ()

    def run(
        self,
        session: rpc.Session,
        model: Model,
        progress: Progress = quiet,
        writer: OutputWriter | None = None,
    ) -> Evaluation:
        done, scorer = 0, None
        first: list[Input] = []
        for position, sample, inputs, arrays in self._inferred(model):
            progress("Evaluating", position, self._dataset.size)
            if not first:
                first, scorer = inputs, None if self._own else self._scorer(model, arrays, inputs)
            try:
                self._score(scorer, model, position, sample, inputs, arrays)
            except (ValueError, OSError) as error:
                self._skipped.add(position, ValueError(f"{sample.name}: {error}"))
                continue
            done += 1
            if writer:
                writer.add(sample.name, arrays)
        if not done:
            raise ValueError(f"no input can be used. {self._skipped.reasons[0]}")

        scores = (scorer or self._own).scores()  # type: ignore[union-attr]
        if done < _FEW and (self._own or self._dataset.task != _datasets.CLASSES):
            self._notes["Resampling so few samples gives intervals that are too narrow."] = None
        job, file, worst = self.workload.job, self.workload.file, sorted(self._worst, reverse=True)
        warnings = [*self._warnings, *self._skipped.warnings(done + len(self._skipped.reasons))]
        result = Evaluation(
            task=scorer.task.name if scorer else "custom",
            model=file.facts,
            data=self._dataset.name,
            board=session.board_name,
            engine=model.engine,
            placement=model.placement,
            inputs=Loaded(job, file, model, first).input_facts(),
            samples=done,
            metrics=scores.metrics,
            intervals=scores.intervals,
            classes=scores.classes,
            confusions=scores.confusions[:_MAX_CONFUSIONS],
            worst=[each.mistake for each in worst],
            skipped=self._skipped.reasons,
            notes=list(self._notes),
            passed=True,
            failures=[],
            warnings=[*file.labels.warnings, *warnings, *scores.warnings],
        )
        vars(result)["_drawers"] = [each.draw for each in worst]
        return result

    def _read(self, infos: Sequence[Any]) -> Iterator[tuple[int, Sample, list[Input]]]:
        """Yield each sample that can be read, as it was given, and the model's inputs."""
        for position, sample in self._samples:
            try:
                value = self._preprocess(sample.value) if self._preprocess else sample.value
                given, note, doubt = adapted(value, self._fixed, infos, self.workload.asked)
                inputs = self.workload.inputs_for(infos, given)
            except (ValueError, OSError) as error:
                is_named = sample.name in str(error)
                self._skipped.add(
                    position, error if is_named else ValueError(f"{sample.name}: {error}")
                )
                if len(self._skipped.by_position) == position + 1 == _HOPELESS:
                    raise ValueError(f"no input can be used. {self._skipped.reasons[0]}") from None
                continue
            self._notes.update(dict.fromkeys(filter(None, [note])))
            if len(self._warnings) < _WORST:
                doubts = doubt, *(each.warning for each in inputs)
                self._warnings.update(dict.fromkeys(filter(None, doubts)))
            yield position, sample._replace(value=given), inputs

    def _inferred(self, model: Model) -> Iterator[tuple[int, Sample, list[Input], Outputs]]:
        """Several samples are on their way at once, unless state must be reset between them."""
        read = itertools.chain(self._first, self._read(model.inputs))
        sent: deque[tuple[int, Sample, list[Input]]] = deque()

        def frames() -> Iterator[tuple[Any, ...]]:
            for each in read:
                sent.append(each)
                if model.stateful:
                    model.reset_state()
                yield tuple(value.array for value in each[2])

        for arrays in model.map(frames(), ahead=True):
            yield *sent.popleft(), arrays

    def _scorer(self, model: Model, arrays: Outputs, inputs: list[Input]) -> Scorer:
        infos, values = model.outputs, list(arrays)
        if self._decode:
            values = [self._decoded(arrays)]
            infos = (infos[0]._replace(scale=0),)
        file, dataset = self.workload.file, self._dataset
        task = _tasks.recognise(file.evidence(infos, values, inputs, self._labels, dataset.task))
        assert task
        assert task.scorer
        self._classes = ClassMap(dataset, task.class_count, task.names, self._offset)
        task.names = {**self._classes.names, **task.names}
        self._notes.update(dict.fromkeys(self._classes.notes))
        doubt = task.naming.warning if task.naming else None
        self._warnings.update(dict.fromkeys(filter(None, [doubt, *self._classes.warnings])))
        return task.scorer(task)

    def _decoded(self, arrays: Outputs) -> Any:
        """The user's scores. A bare class becomes a score of 1 among the data's classes."""
        assert self._decode
        found = np.asarray(self._decode(arrays))
        if found.size > 1 or found.dtype.kind == "f":
            return found.astype(np.float64)
        ids = [int(each) for each in self._dataset.classes if str(each).isdecimal()]
        count = max(
            [len(self._labels or self._dataset.classes), *(x + 1 for x in ids), found.item() + 1, 2]
        )
        return np.where(np.arange(count) == found.item(), 1.0, -np.inf)

    def _score(
        self,
        scorer: Scorer | None,
        model: Model,
        position: int,
        sample: Sample,
        inputs: list[Input],
        arrays: Outputs,
    ) -> None:
        frame = frame_of(inputs)
        label = sample.label(frame) if callable(sample.label) else sample.label
        if not scorer:
            assert self._own
            self._own.add(
                self._decode(arrays) if self._decode else self._own.real(model, arrays), label
            )
            return
        task = scorer.task
        prediction = task.decode([self._decoded(arrays)] if self._decode else arrays, frame)
        badness, what = scorer.add(prediction, self._truth(task, label), frame)
        if badness and (len(self._worst) < _WORST or badness > self._worst[0].badness):
            # The drawing is put off, and holds the outputs rather than a prediction of any size.
            draw = functools.partial(
                _drawn, task, model.inputs, sample, inputs, arrays, not self._decode
            )
            mistake = Mistake(sample.name, what)
            heapq.heappush(self._worst, _Wrong(badness, -position, mistake, draw))
            if len(self._worst) > _WORST:
                heapq.heappop(self._worst)

    def _truth(self, task: Task, label: Any) -> Any:
        """The label, in the model's classes."""
        index = self._classes.index
        if task.name == _datasets.CLASSES:
            if (found := index(name := _datasets.class_of(label))) is None:
                raise ValueError(f"its class {name!r} matches no label of the model")
            return found
        if task.name == _datasets.BOXES:
            rows = ((index(_datasets.class_of(x)), *rest, 0)[:6] for x, *rest in label)
            return np.array([each for each in rows if each[0] is not None], float).reshape(-1, 6)
        return self._mask(task, label)

    def _mask(self, task: Task, label: Any) -> Any:
        """For a model of two classes, 255 is white until a mask shows that the set has indices."""
        values, places = np.unique(label, return_inverse=True)
        indices = [
            None if x == _datasets.IGNORED else self._classes.index(x)
            for x in values.astype(int).tolist()
        ]
        self._has_indices |= not set(values.tolist()) <= {0, _datasets.IGNORED}
        if self._has_indices and _BLACK_AND_WHITE in self._notes:
            self._warnings[_MIXED_MASKS] = None
        elif task.class_count == 2 and values.any() and not (self._has_indices or self._offset):
            indices = [int(each > 0) for each in values]
            self._notes[_BLACK_AND_WHITE] = None
        if any(each and each >= task.class_count for each in indices):
            self._warnings[_BEYOND_CLASSES.format(task.class_count - 1)] = None
        known = [NO_CLASS if each is None or each < 0 else each for each in indices]
        return np.array(known, np.int32)[places].reshape(np.shape(label))


def _drawn(
    task: Task, infos: Any, sample: Sample, inputs: list[Input], arrays: Outputs, is_ours: bool
) -> Image | None:
    frame = frame_of(inputs)
    with contextlib.suppress(ValueError, OSError):  # The file may have gone since.
        picture = picture_in(infos, sample.value, inputs)
        if picture and is_ours and task.name != _datasets.CLASSES:
            return task.draw(picture, task.decode(arrays, frame))
        return picture
    return None
