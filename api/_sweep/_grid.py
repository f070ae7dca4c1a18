"""The cells of a sweep, made one at a time as they are needed.

A cell's id covers all that is measured and where. It leaves out folders, and how the board is
reached or waited for. Stored results are found by it, so what goes into it must never change.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import itertools
import json
import os
import stat
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from packcall import runtime
from packcall._bench import ModelJob
from packcall._board import Place
from packcall._data._datasets import digest_of, read_dataset
from packcall._data._given import is_made, is_path
from packcall._data._preparation import raw_type
from packcall._files import distinct_names, sha256_of
from packcall._sweep._places import name_of
from packcall.ffi import ModelError
from packcall.results._benchmark import Cell
from packcall.results._document import ModelFacts
from packcall.rpc._text import encodable
from packcall.runtime._formats import parts_of

_ADDED = (
    *("mean", "std", "resize", "bgr", "xnnpack", "duration", "rate", "streams", "cpus", "tag"),
    "label_offset",
)


class File:
    """A file as it was when the sweep began, with any others that hold a model's weights."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._paths = [path]
        self._stamp_now()  # This refuses what is not a file.
        kind, others = parts_of(path)
        self._paths += [os.path.join(os.path.dirname(path), each) for each in others]
        self._stamp = self._stamp_now()
        self.base_name = encodable(os.path.basename(path))
        size = sum(each[0] for each in self._stamp)
        self.facts = ModelFacts(self.base_name, size, sha256_of(*self._paths), kind)

    def has_changed(self) -> bool:
        try:
            return self._stamp_now() != self._stamp and sha256_of(*self._paths) != self.facts.sha256
        except (OSError, ValueError):
            return True

    def _stamp_now(self) -> list[tuple[int, int, int]]:
        status = os.stat(self.path)
        if not stat.S_ISREG(status.st_mode):
            hint = f" For a folder's models, give {os.path.join(self.path, '*.tflite')}"
            raise ValueError(f"{self.path} is not a file.{hint * stat.S_ISDIR(status.st_mode)}")
        return [(x.st_size, x.st_mtime_ns, x.st_ino) for x in map(os.stat, self._paths)]


class Task(NamedTuple):
    cell: Cell
    place: Place
    model: File
    template: ModelJob
    files: Sequence[File]  # Its other files.

    @property
    def group(self) -> Hashable:
        """The cells that differ only in their threads, and so have one accuracy."""
        return self.model, self.place, self.cell.target

    def job(self, evaluate: bool) -> ModelJob:
        changes: dict[str, Any] = {"threads": self.cell.threads, "evaluate": evaluate}
        return dataclasses.replace(self.template, model=self.model.path, **changes)


class Grid:
    """For each model's path, `plans` has its thread counts, and a job for each of its targets.

    No model suits both the CPU and a TPU. If there are models and targets of both kinds, the grid
    `is_paired`: each model has only the targets that it suits.
    """

    def __init__(
        self, plans: Mapping[str, tuple[Sequence[int], Sequence[ModelJob]]], places: Sequence[Place]
    ) -> None:
        files = map(File, plans)
        self.models = list({(f.facts.name, f.facts.sha256): f for f in files}.values())
        for model, name in zip(self.models, distinct_names([each.path for each in self.models])):
            model.facts = replace(model.facts, name=encodable(name))
        self.places = places
        self._threads = {each: list(dict.fromkeys(plans[each.path][0])) for each in self.models}
        self._jobs = _pair(asked := {each: plans[each.path][1] for each in self.models})
        self.is_paired = self._jobs != asked
        self._file, self._data = functools.cache(File), functools.cache(_data_digest)

    def __len__(self) -> int:
        cells = sum(len(jobs) * len(self._threads[model]) for model, jobs in self._jobs.items())
        return cells * len(self.places)

    def tasks(self, places: Sequence[Place] = ()) -> Iterator[Task]:
        for model, jobs in self._jobs.items():
            axes = places or self.places, jobs, self._threads[model]
            for place, job, threads in itertools.product(*axes):
                cell_id, files = self._identify(model, place, job, threads)
                cell = Cell(cell_id, *name_of(place), job.target, threads)
                yield Task(cell, place, model, job, files)

    def _identify(
        self, model: File, place: Place, job: ModelJob, threads: int
    ) -> tuple[str, list[File]]:
        """Return the cell's id, and the other files that went into it."""
        files = []

        def content(value: Any) -> Any:
            if not is_path(value) or is_made(value):
                return value
            files.append(file := self._file(os.fspath(value)))
            return file.facts.sha256

        inputs = job.inputs.items() if isinstance(job.inputs, Mapping) else enumerate(job.inputs)
        parts: dict[str, object] = {
            "model": [model.base_name, model.facts.sha256],
            "inputs": {str(name): content(value) for name, value in inputs},
            "place": name_of(place),
            "target": [job.target, job.delegate, job.delegate_options],
            "load": [threads, job.engine, job.signature],
            "shapes": {str(key): sizes for key, sizes in job.shapes.items()},
            "plan": [job.runs, job.warmup, float(job.max_secs), job.profile],
        }
        # What later releases add counts only if it is set, so that older cells keep their ids.
        added = {name: getattr(job, name) for name in _ADDED}
        parts.update({name: x for name, x in added.items() if x != getattr(ModelJob, name)})
        parts.update({name: content(x) for name in ("like", "labels") if (x := getattr(job, name))})
        if job.raw is not None:
            parts["raw"] = list(map(str, raw_type(job.raw)[2:5]))
        if job.beside:
            parts["beside"] = [[content(path), rate] for path, rate in job.beside]
        if job.data:
            parts["data"] = self._data(job.data, job.label_column, job.limit)
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24], files


def _data_digest(data: str, label_column: str | int | None, limit: int | None) -> str:
    return digest_of(read_dataset(data, label_column, limit))


def _pair(asked: dict[File, Sequence[ModelJob]]) -> dict[File, Sequence[ModelJob]]:
    """A target that no model suits keeps them all, so that its cells fail and say why."""
    if len({_is_for_tpu(job) for jobs in asked.values() for job in jobs}) > 1:
        compiled = {model: _is_compiled(model) for model in asked}
        if len(set(compiled.values())) > 1:
            return {
                model: [job for job in jobs if _is_for_tpu(job) == compiled[model]] or jobs
                for model, jobs in asked.items()
            }
    return asked


def _is_for_tpu(job: ModelJob) -> bool:
    return job._target().kind == "edge_tpu"


def _is_compiled(model: File) -> bool:
    try:
        return bool(runtime.inspect(model.path).edge_tpu)
    except ModelError:  # Its cell says what is wrong with it.
        return False
