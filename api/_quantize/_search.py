"""The search: it makes candidates, and times and scores each in a fresh worker, as a sweep does.

A quantiser gives the same bytes for the same question. So a search resumes by making its candidates
again, and taking from the journal all that the board had measured of them.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from packcall import rpc
from packcall._arguments import Notice, Progress
from packcall._bench import Loaded, benchmark, pinned, placed
from packcall._compare import _noise
from packcall._compare._layers import MAX_CASES
from packcall._inference import Prepared, whole_batch
from packcall._job import Workload
from packcall._options import Preprocess
from packcall._options._declaring import map_paths
from packcall._places import Place, builds_of
from packcall._quantize._layers import Layers
from packcall._quantize._quantisers import DYNAMIC, Quantiser, QuantiserError
from packcall._quantize._samples import Samples, Scored, loss_of
from packcall._recipe import _file
from packcall._render._quantization import points
from packcall._sweep._journal import Journal
from packcall._sweep._watch import digest_of_path
from packcall._text import count, milliseconds
from packcall.ffi import ModelError
from packcall.results._benchmark import Benchmark, Cell
from packcall.results._document import Recipe, plain
from packcall.results._findings import Evaluation

_STEPS = 1, 2, 4, 8, 16  # Each round leaves in float the causes of so many more tensors' error.
_MOST_IN_FLOAT = 2 / 3  # Of the products. With more, quantising has nothing left to gain.
_FAULTS = QuantiserError, ModelError, rpc.WorkerCrashedError  # They concern only one candidate.


class Tried(NamedTuple):
    """The original, or a candidate."""

    path: Path
    row: Benchmark
    evaluation: Evaluation  # It is that of the samples that choose.
    loss: float = 0.0
    variant: str = ""
    in_float: Sequence[str] = ()

    @property
    def name(self) -> str:
        return self.row.model.name

    def is_slower_than(self, other: Tried) -> bool:
        """Return whether the timings show it to be slower, beyond their noise."""
        medians = (_noise.estimates(each.row.samples_ms)["median"] for each in (self, other))
        ours, theirs = (_noise.combine([each]) for each in medians)
        _, least, _ = _noise.ratio(theirs, ours, cells=1)
        return least > 1


def fastest(candidates: Sequence[Tried]) -> Tried:
    """Return the fastest. Of those that the timings cannot tell from it, the least loss wins."""
    first = min(candidates, key=lambda each: each.row.latency_ms.median)
    return min((x for x in candidates if not x.is_slower_than(first)), key=lambda x: x.loss)


class Search:
    """Making one prepares the model for its quantiser, which needs no board. Work is in `folder`.

    Attributes:
        recipe, labels: What was settled for the original, and so for every candidate.
        faults: Why each candidate that has no result could not be made or run.
        warnings: What was set aside of the files that state the original's recipe.
    """

    def __init__(
        self,
        workload: Workload,
        quantiser: Quantiser,
        samples: Samples,
        folder: Path,
        progress: Progress,
    ) -> None:
        self._given, self._quantiser, self._samples = workload, quantiser, samples
        self._folder, self._progress, self._name = folder, progress, workload.file.facts.name
        self._job, self._float = workload.job, folder / f"float.{workload.file.format.name}"
        self._variants = quantiser.variants(workload.file.info.operators)
        self._numbers, self._most = itertools.count(), len(self._variants) + len(_STEPS)
        self.candidates: list[Tried] = []
        self.faults: list[str] = []
        self.warnings = workload.statements.warnings
        progress("Preparing", 0, None)
        try:
            quantiser.call(quantiser.prepare, folder, str(self._job.model), str(self._float))
        except QuantiserError as error:
            raise QuantiserError(f"{self._name} cannot be quantised: {error}") from None
        self._layers = Layers(self._workload(self._float))
        if not self._layers.products:
            raise QuantiserError(f"{self._name} has no convolution or matrix product to quantise")

    def start(self, place: Place, journal: Path) -> None:
        """Settle the recipe, save the tensors that calibrate, and measure the original."""
        with place.session(self._progress) as session:
            model = self._given.create(session.cpu(0))
            recipe, head = self._samples.settle(model, self._progress)
            self._board, self._journal = session.board_name, journal
            self._place = place.pinned(self._board)
            versions = dict(session.get_function("packcall.board_facts")()["versions"])
            board = [place.on, self._board, versions, plain(builds_of(session))]
            infos = model.inputs
        self.recipe = recipe or Recipe(head=head.name if head else None)
        self.labels = _file.labels_of(head)
        _file.write(path := self._folder / "recipe.toml", self.recipe, self.labels)
        settled = Preprocess(recipe=path, raw=self._job.preprocess.raw)
        self._job = dataclasses.replace(self._job, preprocess=settled)
        options = map_paths(self._job.options(), digest_of_path)
        self._identity = [self._given.file.facts.sha256, self._samples.digest(), options, board]

        self._tensors: list[str] = []
        self._cases: list[Prepared] = []
        for number, each in enumerate(self._samples.calibration(infos)):
            self._tensors.append(str(self._folder / f"sample-{number}.npz"))
            np.savez(self._tensors[-1], *map(whole_batch, each.inputs, infos))
            if number < MAX_CASES:
                self._cases.append(each)
        self.original = self._measure(self._job.model, self._name)
        self._tell(f"{self._name}: {milliseconds(self.original.row.latency_ms.median)}")

    def run(self, max_loss: float) -> Tried | None:
        """Try each variant, and then leave layers in float. Return the fastest within the limit."""
        for variant in self._variants:
            self._try(variant)
        if not self.candidates:
            raise QuantiserError(f"{self._name} cannot be quantised. {self.faults[0]}")
        calibrated = [each for each in self.candidates if each.variant != DYNAMIC]
        last: Tried | None = fastest(calibrated or self.candidates)
        for how_many in _STEPS:
            best = self._best(max_loss)
            # Layers in float only add time, so they cannot beat a candidate that is as fast.
            if not last or last.loss <= max_loss or (best and not best.is_slower_than(last)):
                break
            last = self._rescue(last, how_many)
        return self._best(max_loss)

    def score_everything(self, best: Tried) -> list[Scored]:
        """Score the original and a candidate on the whole set."""
        self._tell(f"Checking {best.name} on the whole set.")
        names, scored = self._samples.everything, []
        with self._place.session(self._progress) as session:
            for workload in self._workload(self.original.path), self._workload(best.path):
                model = workload.create(session.cpu(0))
                scored.append(self._samples.score(workload, session, model, names, self._progress))
        return scored

    def _best(self, max_loss: float) -> Tried | None:
        within = [each for each in self.candidates if each.loss <= max_loss]
        return fastest(within) if within else None

    def _rescue(self, last: Tried, how_many: int) -> Tried | None:
        """Try a candidate with more layers in float, unless too few would be left to quantise."""
        try:
            with self._place.session(self._progress) as session:
                self._progress("Finding where error enters", 0, None)
                blamed = self._layers.blamed(self._workload(last.path), session.cpu(0), self._cases)
        except (ValueError, *_FAULTS) as error:
            self.faults.append(f"The layers of {last.name} could not be compared: {error}")
            return None
        products = self._layers.products
        for fewer in range(how_many, 0, -1):
            in_float = self._layers.widened(last.in_float, blamed, fewer)
            share = len(products.intersection(in_float)) / len(products)
            if in_float != list(last.in_float) and share <= _MOST_IN_FLOAT:
                return self._try(last.variant, in_float)
        return None

    def _try(self, variant: str, in_float: Sequence[str] = ()) -> Tried | None:
        name = f"{variant}, {count(len(in_float), 'layer')} in float" if in_float else variant
        path, quantiser = self._float.with_stem(f"candidate-{next(self._numbers)}"), self._quantiser
        self._progress(f"Quantising to {name}", 0, None)
        try:
            arguments = str(self._float), str(path), variant, [*in_float, *self._layers.tail]
            quantiser.call(quantiser.quantise, self._folder, *arguments, self._tensors)
            if not self._workload(path).graph("quantize").weights.keys() & {"int8", "uint8"}:
                raise QuantiserError(f"{quantiser.title} left every weight in float.")
            tried = self._measure(path, name)
        except _FAULTS as error:
            self.faults.append(f"The candidate {name} failed: {error}")
            self._tell(self.faults[-1])
            return None
        loss = loss_of(self.original.evaluation, tried.evaluation)
        self.candidates.append(tried._replace(loss=loss, variant=variant, in_float=in_float))
        self._tell(f"{name}: {milliseconds(tried.row.latency_ms.median)}, loses {points(loss)}")
        return self.candidates[-1]

    def _measure(self, path: Path, name: str) -> Tried:
        """Time and score a model, unless the journal has that already."""
        workload, load = self._workload(path), self._job.load
        sha256 = workload.file.facts.sha256
        text = json.dumps([name, sha256, *self._identity], default=repr)
        cell_id = hashlib.sha256(text.encode()).hexdigest()[:24]
        cell = Cell(cell_id, self._place.on, self._board, load.target, load.threads)
        with contextlib.closing(Journal(self._journal, [(cell, name, sha256)])) as journal:
            if journal.is_done(cell, retry_failed=True):
                self._tell(f"{self._journal} has {name} already.")
            else:
                row = self._on_board(workload)
                row.cell, row.model = cell, replace(row.model, name=name)
                journal.append(row)
            kept = journal.read(cell)
        assert isinstance(kept, Benchmark)
        assert kept.accuracy is not None
        return Tried(path, kept, kept.accuracy)

    def _on_board(self, workload: Workload) -> Benchmark:
        timing, names, progress = self._job.timing, self._samples.choosing, self._progress
        with self._place.session(progress) as session:
            with pinned(session, timing.cpus) as cores:
                loaded = Loaded(workload, workload.create(session.cpu(0)), self._cases[0].inputs)
                row = placed(benchmark(loaded, timing, progress), session, cores)
            scored = self._samples.score(workload, session, loaded.model, names, progress)
        row.accuracy, row.options = scored.evaluation, self._given.job.recorded_options()
        row.recipe = row.accuracy.recipe = self.recipe if self.recipe.layout else None
        return row

    def _workload(self, path: Path) -> Workload:
        return Workload(dataclasses.replace(self._job, model=path))

    def _tell(self, text: str) -> None:
        self._progress(Notice(text), len(self.candidates), self._most)
