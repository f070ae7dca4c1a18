"""Samples without labels, on which a candidate is scored by its agreement with the original."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from packcall import _heads, rpc
from packcall._arguments import Progress, UsageError, flag
from packcall._compare._differences import cosine
from packcall._data._folders import Case, find_cases, in_windows
from packcall._data._given import files_of
from packcall._data._inputs import Input, PixelCache
from packcall._files import Spool, sha256_of
from packcall._heads._head import Head
from packcall._inference import Inference, Prepared, Skipped, infer, prepare
from packcall._job import Workload, input_facts
from packcall._options._declaring import changed
from packcall._quantize._samples import Samples, Scored
from packcall._tasks import task_of
from packcall._tasks._task import bootstrap
from packcall.results._document import Recipe
from packcall.results._findings import Evaluation
from packcall.runtime import Model, TensorInfo

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Unlabelled(Samples):
    """The original's outputs stand in for labels, and wait in a temporary file."""

    _least_loss = 0.0  # No candidate agrees with the original better than it does itself.

    def __init__(self, original: Workload, data: Path) -> None:
        job, infos = original.job, original.ports.inputs
        for name in changed(job.scoring).keys() - {"limit"}:
            raise UsageError(f"{flag(name)} applies only to labels, and {data} has none")
        fixed = [f"{name}={value}" for name, value in dict(job.inputs).items()]
        cases, self._left_out = find_cases([data, *fixed], infos)
        size = min(job.scoring.limit or len(cases), len(cases))
        self.is_subset = size < len(cases)
        self._cases = list(in_windows((cases[i * len(cases) // size] for i in range(size)), infos))
        self._original, self._cache, self._spool = original, PixelCache(), Spool()
        self._expected: dict[str, list[slice]] = {}
        self._head: Head | None = None
        super().__init__(data, (each.sample_name for each in self._cases))
        if not any(-1 in each.shape for each in infos):
            next(self._prepared(infos, self.choosing, Skipped(), ahead=False))

    def files(self) -> list[Any]:
        return [
            x for each in self._cases for x in files_of(each.given, self._original.ports.inputs)
        ]

    def digest(self) -> str:
        return sha256_of(*filter(os.path.isfile, self.files()))

    def settle(self, model: Model, progress: Progress) -> tuple[Recipe | None, Head | None]:
        (run,) = infer(model, [next(self.calibration(model.inputs))])
        self._head = _heads.only(self._original.evidence(model.outputs, run.outputs, run.inputs))
        return self._original.recipe_of(run.inputs, self._head), self._head

    def calibration(self, infos: Sequence[TensorInfo]) -> Iterator[Prepared]:
        return self._prepared(infos, self.calibrating, Skipped())

    def notes(self) -> list[str]:
        how = "as in `packcall compare`" if self._head else "as the cosine similarity of outputs"
        notes = [f"{self.data} has no labels, so agreement with the original is measured, {how}."]
        notes += (f"If {each} has labels, give it as DATA." for each in self.data.glob("*.csv"))
        return notes[:2]

    def score(
        self,
        workload: Workload,
        session: rpc.Session,
        model: Model,
        names: Collection[str],
        progress: Progress,
    ) -> Scored:
        skipped, counts = Skipped(self._left_out), []
        scored: list[str] = []
        self._run_original(session, names, progress)
        prepared = self._prepared(model.inputs, names, skipped)
        runs: Iterator[Inference]
        if workload.file.path == self._original.file.path:
            runs = (Inference(*each, self._outputs_for(each.case)) for each in prepared)
        else:
            runs = infer(model, prepared)
        for run in runs:
            progress("Evaluating", len(scored), max(len(names), len(scored)))
            scored.append(run.case.sample_name)
            counts.append(self._agreement(run))
        same, total = np.array(counts, float).T
        if not total.any():
            raise ValueError(f"the model finds nothing in {self.data}. Give pictures with objects.")

        def weighted(weights: NDArray[Any]) -> dict[str, Any]:
            with np.errstate(invalid="ignore"):  # A draw may have nothing to find.
                return {"agreement": weights @ same / (weights @ total)}

        metrics, intervals = bootstrap(len(scored), weighted)
        evaluation = Evaluation(
            task=self._head.task if self._head else "custom",
            model=workload.file.facts,
            data=str(self.data),
            board=session.board_name,
            engine=model.engine,
            inputs=input_facts(model.inputs, run.inputs),
            samples=len(scored),
            is_subset=self.is_subset or len(names) < len(self.everything),
            metrics=metrics,
            intervals=intervals,
            classes=[],
            confusions=[],
            worst=[],
            skipped=skipped.reasons,
            notes=[],
            passed=True,
            failures=[],
            warnings=workload.warnings(run.inputs),
        )
        return Scored(evaluation, scored, weighted)

    def _run_original(
        self, session: rpc.Session, names: Collection[str], progress: Progress
    ) -> None:
        """Keep the original's outputs for those of these samples that have none yet."""
        if lacking := {*names} - {x.sample_name for x in self._cases if x.name in self._expected}:
            model = self._original.create(session.cpu(0))
            for run in infer(
                model, self._prepared(model.inputs, lacking, Skipped(), may_be_empty=True)
            ):
                progress("Running the original", run.position, max(len(lacking), run.position))
                self._expected[run.case.name] = list(map(self._spool.put_array, run.outputs))

    def _outputs_for(self, case: Case) -> list[NDArray[Any]]:
        return list(map(self._spool.get_array, self._expected[case.name]))

    def _agreement(self, run: Inference) -> tuple[float, float]:
        """Return how much is the same as in the original's outputs, and out of how much."""
        expected = self._outputs_for(run.case)
        if self._head:
            task = task_of(self._head)
            found = task.compare(*(task.predict(x, run.frame) for x in (expected, run.outputs)))
            return found.same, found.total
        pairs = (
            [np.nan_to_num(x).astype(float).ravel() for x in pair]
            for pair in zip(expected, run.outputs)
        )
        return min(cosine(a, b) if a.size == b.size else 0 for a, b in pairs), 1

    def _prepared(
        self,
        infos: Sequence[TensorInfo],
        names: Collection[str],
        skipped: Skipped,
        may_be_empty: bool = False,
        ahead: bool = True,
    ) -> Iterator[Prepared]:
        feeder = self._original.feeder(infos, is_data=True, cache=self._cache)

        def load(case: Case) -> list[Input]:
            return feeder.load(case.given)

        cases = (each for each in self._cases if each.sample_name in names)
        return prepare(cases, load, skipped, ahead, may_be_empty)
