"""Scoring a model on a labelled set. The laptop decodes and scores, and the board runs."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from packcall import _heads, rpc
from packcall._arguments import Progress, UsageError, quiet
from packcall._data import _datasets
from packcall._data._archives import OutputWriter
from packcall._data._folders import Case, in_windows
from packcall._data._given import Givens, names_of
from packcall._data._inputs import Input, PixelCache, first_picture
from packcall._data._samples import Dataset, Sample, Stream
from packcall._eval._gate import has_narrow_intervals
from packcall._eval._tallies import WORST, Hooks, OwnMetric, Tally
from packcall._heads._head import SCORING, Head
from packcall._heads._own import own_head
from packcall._inference import Inference, Prepared, Skipped, infer, prepare
from packcall._job import Workload, input_facts
from packcall._places import builds_of
from packcall._recipe import _trial
from packcall._recipe._sources import channels_of, is_open, with_fields, with_stand_in
from packcall._tasks import task_of
from packcall._tasks._task import Scorer
from packcall._text import count
from packcall.results._document import Recipe
from packcall.results._findings import Attempt, Evaluation
from packcall.runtime import Model, TensorInfo

_MAX_CONFUSIONS = 400


class Evaluator:
    """Making one checks all that needs no board, the first sample included.

    Attributes:
        recipe, head, attempts: What `settle` found, and what it tried.
        scorer, scored: What `run` scored with, and the name of each sample that it counted.
    """

    def __init__(
        self,
        workload: Workload,
        data: Any,
        hooks: Hooks | None = None,
        cache: PixelCache | None = None,
    ) -> None:
        job, self._hooks = workload.job, hooks or Hooks()
        self.workload = workload.checked()
        if not isinstance(data, Dataset):
            data = _datasets.read_dataset(data, job.scoring, job.meaning.task)
        self.dataset: Dataset = data
        self._cache, self._is_cache_shared = cache or PixelCache(), cache is not None
        self._recipes = workload.recipes
        self.recipe: Recipe | None = None
        self.head: Head | None = None
        self.attempts: list[Attempt] = []
        self.scorer: Scorer | None = None
        self.scored: list[str] = []
        if self._hooks.metric and (
            workload.job.meaning.labels or job.scoring.label_offset or job.scoring.label_map
        ):
            raise UsageError("a `metric` takes labels as they are, without `labels` or an offset")
        if job.inputs and not isinstance(job.inputs, Mapping):
            raise UsageError("--input takes NAME=zeros or NAME=FILE")
        infos = workload.ports.inputs
        if not any(-1 in each.shape for each in infos):
            self._read_first(infos)

    def files(self) -> list[Any]:
        """Return every file that the evaluation reads."""
        return [*self.workload.files(), *_datasets.files_of(self.dataset)]

    def first_sample(self, infos: Sequence[TensorInfo]) -> list[Input]:
        """Return the first sample's inputs, with a stand-in for any mean that is open."""
        return self._read_first(infos).inputs

    def prepared(self, infos: Sequence[TensorInfo]) -> Iterator[Prepared]:
        """Yield the inputs of each sample that can be read."""
        return prepare(self._cases(self.dataset.samples, infos), self._loader(infos), Skipped())

    def settle(self, model: Model, progress: Progress = quiet) -> Scorer | None:
        """Find the head and what is open in the recipe. Return the scorer, or None for a metric."""
        self._recipes = self.workload.recipes
        (first,) = infer(model, [self._read_first(model.inputs)])
        picture = first_picture(first.inputs)
        info = model.inputs[list(map(id, first.inputs)).index(id(picture))] if picture else None
        recipe = self._recipes[info.name] if info else None
        scorers = [] if self._hooks.metric else self._scorers(model, first)
        is_needed = len(scorers) > 1 or (recipe and not (recipe.mean and recipe.std))
        is_useful = (
            recipe and self.dataset.size and (is_open(recipe, "bgr") or is_open(recipe, "resize"))
        )
        if scorers and (is_needed or is_useful):
            some = (
                _datasets.evenly(self.dataset, _trial.SAMPLES)
                if self.dataset.size
                else self.dataset
            )
            cases = list(itertools.islice(self._cases(some.samples, model.inputs), _trial.SAMPLES))
            trial = _trial.Trial(cases, functools.partial(self._try, model), progress)
            best = trial.settle(recipe, info, scorers)
            self._recipes, self.attempts = self._with(best.fields, model.inputs), trial.attempts()
            if len(scorers) > 1:
                self._recipes = self._with({"head": best.scorer.task.head.name}, model.inputs)
            scorers = [type(best.scorer)(best.scorer.task, best.scorer.truth)]
            best.scorer.truth.unmatched.clear()
        if not self._is_cache_shared:
            self._cache.stop_growing()
        self.head = scorers[0].task.head if scorers else None
        if picture and info:
            self.recipe = self.workload.recipe_of(
                [picture._replace(recipe=self._recipes[info.name])], self.head
            )
        return scorers[0] if scorers else None

    def run(
        self,
        session: rpc.Session,
        model: Model,
        progress: Progress = quiet,
        writer: OutputWriter | None = None,
    ) -> Evaluation:
        scorer, dataset = self.settle(model, progress), self.dataset
        tally = Tally(scorer) if scorer else OwnMetric(self._hooks, model)
        samples = (
            dataset.samples.last_pass() if isinstance(dataset.samples, Stream) else dataset.samples
        )
        skipped = Skipped(dataset.left_out, is_alone=dataset.size == 1)
        is_reduced = bool(self.head and not writer)
        step_for = (
            functools.partial(self.head.step, detail=SCORING) if self.head and is_reduced else None
        )
        prepared = prepare(self._cases(samples, model.inputs), self._loader(model.inputs), skipped)
        remarks, first, self.scorer, self.scored = _Remarks(), None, scorer, []
        for number, windows in enumerate(_by_sample(infer(model, prepared, step_for))):
            progress("Evaluating", number, dataset.size)
            try:
                if tally.add(windows, is_reduced):
                    self.scored.append(windows[0].case.sample_name)
            except (ValueError, OSError) as error:
                skipped.add(windows[0].position, windows[0].case, error)
                continue
            first = first or windows[0].inputs
            remarks.add(windows)
            for each in windows if writer else ():
                writer.add(each.case.name, each.outputs)  # type: ignore[union-attr]
        if not ((done := len(self.scored)) and first):
            raise skipped.all_failed()

        scores = tally.scores()
        left_out = scorer.truth.left_out(scorer.task.unit) if scorer else []
        warnings = [*self.workload.warnings(first), *remarks.warnings, *tally.warnings(done)]
        warnings += [skipped.summary(done)] if skipped.reasons else []
        warnings += (f"{each[0].upper()}{each[1:]}, and was left out." for each in left_out[:WORST])
        result = Evaluation(
            task=self.head.task if self.head else "custom",
            model=self.workload.file.facts,
            data=dataset.name,
            board=session.board_name,
            engine=model.engine,
            placement=model.placement,
            builds=builds_of(session),
            recipe=self.recipe,
            trial=self.attempts,
            inputs=input_facts(model.inputs, first),
            samples=done,
            is_subset=dataset.is_subset,
            metrics=scores.metrics,
            intervals=scores.intervals,
            classes=scores.classes,
            confusions=scorer.confusions()[:_MAX_CONFUSIONS] if scorer else [],
            thresholds=scores.thresholds,
            worst=[each.mistake for each in tally.worst()],
            skipped=[*skipped.reasons, *left_out],
            notes=[*dataset.notes, *self._notes(scorer, done), *remarks.notes],
            outcome="passed",
            passed=True,
            failures=[],
            warnings=list(dict.fromkeys(warnings)),
        )
        result.pictures = [each.draw for each in tally.worst()]
        return result

    def _notes(self, scorer: Scorer | None, done: int) -> Iterator[str]:
        yield from scorer.truth.notes if scorer else ()
        if self.attempts:
            most = count(max(each.samples for each in self.attempts), "sample")
            yield (
                f"{len(self.attempts)} recipes were tried on up to {most} of this set, which "
                "flatters the score a little. `packcall recipe MODEL --data DATA` saves the best."
            )
        if has_narrow_intervals(self.head.task if self.head else "", done):
            yield "Resampling so few samples gives intervals that are too narrow."

    def _scorers(self, model: Model, first: Inference) -> list[Scorer]:
        """Return a scorer for each head that fits both the outputs and the set's classes."""
        evidence = self.workload.evidence(model.outputs, first.outputs, first.inputs)
        if self._hooks.decode:
            heads = [own_head(self._hooks.decode, evidence, self.dataset.task)]
        else:
            wanted = evidence._replace(task=evidence.task or self.dataset.task)
            heads = [each for each in _heads.fitting(wanted) if each.serves(self.dataset.task)]
        scorers, errors = [], []
        for task in map(task_of, heads):
            try:
                truth = task.truth(task, self.dataset, self.workload.job.scoring)
                scorers.append(task.scorer(task, truth))
            except ValueError as error:
                errors.append(error)
        if not scorers:
            raise next(
                iter(errors),
                UsageError(f"--task: {self.dataset.name} is a set for {self.dataset.task}"),
            )
        return scorers

    def _try(
        self,
        model: Model,
        cases: Sequence[Case],
        fields: Mapping[str, Any],
        scorers: Sequence[Scorer],
    ) -> Iterator[Inference]:
        head, load = (
            scorers[0].task.head,
            self._loader(model.inputs, self._with(fields, model.inputs)),
        )
        step_for = functools.partial(head.step, detail=SCORING) if len(scorers) == 1 else None
        return infer(model, prepare(cases, load, Skipped(), may_be_empty=True), step_for)

    def _with(self, fields: Mapping[str, Any], infos: Sequence[TensorInfo]) -> dict[str, Recipe]:
        pictures = (each for each in infos if each.name in self._recipes)
        return {
            x.name: with_fields(self._recipes[x.name], fields, "trial", channels_of(x))
            for x in pictures
        }

    def _read_first(self, infos: Sequence[TensorInfo]) -> Prepared:
        recipes = {
            x.name: with_stand_in(self._recipes[x.name], x)
            for x in infos
            if x.name in self._recipes
        }
        load = self._loader(infos, self._recipes if self._hooks.metric else recipes)
        skipped = Skipped(self.dataset.left_out, is_alone=self.dataset.size == 1)
        return next(prepare(self._cases(self.dataset.samples, infos), load, skipped, ahead=False))

    def _loader(
        self, infos: Sequence[TensorInfo], recipes: Mapping[str, Recipe] | None = None
    ) -> Callable[[Case], list[Input]]:
        recipes = self._recipes if recipes is None else recipes
        feeder = self.workload.feeder(infos, recipes=recipes, is_data=True, cache=self._cache)

        def load(case: Case) -> list[Input]:
            if case.fault:
                raise case.fault
            return feeder.load(case.given)

        return load

    def _cases(self, samples: Iterable[Sample], infos: Sequence[TensorInfo]) -> Iterator[Case]:
        def case_of(sample: Sample) -> Case:
            case, preprocess = Case(sample.name, label=sample.label), self._hooks.preprocess
            try:
                value = preprocess(sample.value) if preprocess else sample.value
            except (ValueError, OSError) as error:
                return case._replace(fault=error)
            return case._replace(given=self._given(value, infos))

        return in_windows(map(case_of, samples), infos)

    def _given(self, value: Any, infos: Sequence[TensorInfo]) -> Givens:
        """Return the values of a run: those of a sample, and the model's other inputs."""
        fixed = [f"{name}={each}" for name, each in dict(self.workload.job.inputs).items()]
        if isinstance(value, _datasets.Arrays):
            named = {x: value[x] for info in infos for x in names_of(info) if x in value}
            if len(infos) - len(fixed) > 1 or named:
                return {**named, **self.workload.job.inputs} if fixed else named
            value = value.only()
        return value if isinstance(value, (tuple, Mapping)) else [value, *fixed]


def _by_sample(runs: Iterable[Inference]) -> Iterator[list[Inference]]:
    """Gather the runs of each sample. A long recording has several, and counts only with all."""
    for _, group in itertools.groupby(runs, lambda each: each.position - each.case.window[0]):
        windows = list(group)
        _, total = windows[0].case.window
        if len(windows) == total:
            yield windows


class _Remarks:
    """What was said of the samples' inputs, each text once."""

    def __init__(self) -> None:
        self.notes: dict[str, None] = {}
        self.warnings: dict[str, None] = {}

    def add(self, windows: Sequence[Inference]) -> None:
        if len(windows) > 1:
            self.notes["A recording that is longer than the input has the mean of its windows."] = (
                None
            )
        for each in windows[0].inputs:
            if each.note:
                self.notes[each.note] = None
            if each.warning and len(self.warnings) < WORST:
                self.warnings[each.warning] = None
