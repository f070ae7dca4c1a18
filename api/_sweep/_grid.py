"""The cells of a sweep, made one at a time as they are needed.

A cell's id covers all that is measured and where. It leaves out folders, and how the board is
reached or waited for.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import itertools
import json
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from packcall import runtime
from packcall._bench import BenchJob
from packcall._data._samples import Dataset
from packcall._files import distinct_names
from packcall._job import Job
from packcall._options._declaring import map_paths, paths_in
from packcall._places import Place
from packcall._recipe._sources import files_beside
from packcall._sweep._watch import Watched, WatchedSet, parts_of_file
from packcall.ffi import ModelError
from packcall.results._benchmark import Cell
from packcall.results._document import ModelFacts
from packcall.rpc._text import encodable


class Plan(NamedTuple):
    """The cells of one model on each place."""

    jobs: Sequence[BenchJob]  # One for each target.
    threads: Sequence[int]


class Task(NamedTuple):
    cell: Cell
    place: Place
    model: ModelFacts
    work: BenchJob
    watched: Sequence[Watched]  # Its model first, and then its other files and its data.

    @property
    def group(self) -> Hashable:
        """The cells that differ only in their threads, and so have one accuracy."""
        return self.model.name, self.model.sha256, self.place, self.cell.target

    @property
    def dataset(self) -> Dataset | None:
        return next(filter(None, (each.dataset for each in self.watched)), None)

    def digests(self) -> dict[str, str]:
        """Return those of the files that say what is right, by their paths."""
        job = self.work.job
        truths = paths_in((job.scoring, job.meaning, job.preprocess))
        truths += files_beside(self.watched[0].path)
        return {encodable(str(x.path)): x.digest for x in self.watched if x.path in truths}


class Grid:
    """Every combination of a model's plan and a place.

    No model suits both the CPU and a TPU. If there are models and targets of both kinds, the grid
    `is_paired`: each model has only the targets that it suits.
    """

    def __init__(self, plans: Mapping[Path, Plan], places: Sequence[Place]) -> None:
        self._watch, self._watch_set = functools.cache(Watched), functools.cache(WatchedSet)
        unique = {(x.name, self._watch(x).digest, self._beside(x)): x for x in plans}
        paths, self.places = list(unique.values()), places
        self._facts = {x: self._facts_of(x, name) for x, name in zip(paths, distinct_names(paths))}
        asked = {each: plans[each] for each in paths}
        self._plans = _pair(asked)
        self.is_paired = self._plans != asked

    def __len__(self) -> int:
        cells = sum(len(each.jobs) * len(each.threads) for each in self._plans.values())
        return cells * len(self.places)

    def files(self) -> Iterator[Any]:
        """Yield every file that the sweep reads."""
        watched = {each for task in self.tasks(self.places[:1]) for each in task.watched}
        return itertools.chain.from_iterable(each.files() for each in watched)

    def tasks(self, places: Sequence[Place] = ()) -> Iterator[Task]:
        for path, plan in self._plans.items():
            for place, work, threads in itertools.product(places or self.places, *plan):
                load = dataclasses.replace(work.job.load, threads=threads)
                job = dataclasses.replace(work.job, load=load)
                cell_id, watched = self._identify(job, place)
                cell = Cell(cell_id, place.on, place.board_name, load.target, threads)
                yield Task(
                    cell, place, self._facts[path], dataclasses.replace(work, job=job), watched
                )

    def _beside(self, model: Path) -> tuple[str, ...]:
        return tuple(self._watch(each).digest for each in files_beside(model))

    def _facts_of(self, path: Path, name: str) -> ModelFacts:
        kind, parts = parts_of_file(path)
        size = sum(each.stat().st_size for each in parts)
        return ModelFacts(encodable(name), size, self._watch(path).digest, kind)

    def _identify(self, job: Job, place: Place) -> tuple[str, list[Watched]]:
        """Return a cell's id, and the files that went into it."""
        watched: list[Watched] = []

        def content(path: Path) -> str:
            if path == job.scoring.data:
                watched.append(self._watch_set(path, job.scoring.reading, job.meaning.task))
            else:
                watched.append(self._watch(path))
            return watched[-1].digest

        parts = {
            "model": [job.model.name, content(job.model)],
            "place": [place.on, place.board_name],
            "options": map_paths(job.options(), content),
            # What is stated beside a model matters only if there is a picture to prepare.
            "recipe": list(
                map(content, files_beside(job.model) if job.inputs or job.scoring.data else ())
            ),
        }
        text = json.dumps(_sorted(parts), default=repr)
        return hashlib.sha256(text.encode()).hexdigest()[:24], watched


def _sorted(value: Any) -> Any:
    """Put each dict's items in order. Its keys may be both names and indices."""
    if isinstance(value, dict):
        return sorted((str(key), _sorted(each)) for key, each in value.items())
    return value


def _pair(asked: dict[Path, Plan]) -> dict[Path, Plan]:
    """A target that no model suits keeps them all, so that its cells fail and say why."""
    if len({_is_for_tpu(job) for plan in asked.values() for job in plan.jobs}) > 1:
        compiled = {model: _is_compiled(model) for model in asked}
        if len(set(compiled.values())) > 1:
            return {
                model: plan._replace(
                    jobs=[x for x in plan.jobs if _is_for_tpu(x) == compiled[model]] or plan.jobs
                )
                for model, plan in asked.items()
            }
    return asked


def _is_for_tpu(work: BenchJob) -> bool:
    return work.job.load.processor.kind == "edge_tpu"


def _is_compiled(model: Path) -> bool:
    try:
        return bool(runtime.inspect(model).edge_tpu)
    except ModelError:  # Its cell says what is wrong with it.
        return False
