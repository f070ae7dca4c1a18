"""The cells of a sweep, made one at a time as they are needed.

A cell's id covers all that is measured and where. It leaves out folders, and how the board is
reached or waited for. Stored results are found by it, so what goes into it must never change.
"""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import json
import os
import stat
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from packcall import runtime
from packcall._bench import ModelJob
from packcall._board import Place
from packcall._files import distinct_names
from packcall._sweep._places import name_of
from packcall.ffi import ModelError
from packcall.results._benchmark import Cell
from packcall.results._document import ModelFacts
from packcall.rpc._text import encodable

_CHUNK = 1 << 20
_ADDED = "mean", "std", "xnnpack", "duration", "rate", "streams", "cpus", "tag"


class File:
    """A file as it was when the sweep began."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._stamp = self._stamp_now()
        self.base_name = encodable(os.path.basename(path))
        self.facts = ModelFacts(self.base_name, self._stamp[0], self._digest())

    def has_changed(self) -> bool:
        try:
            return self._stamp_now() != self._stamp and self._digest() != self.facts.sha256
        except (OSError, ValueError):
            return True

    def _stamp_now(self) -> tuple[int, int, int]:
        status = os.stat(self.path)
        if not stat.S_ISREG(status.st_mode):
            hint = f" For a folder's models, give {os.path.join(self.path, '*.tflite')}"
            raise ValueError(f"{self.path} is not a file.{hint * stat.S_ISDIR(status.st_mode)}")
        return status.st_size, status.st_mtime_ns, status.st_ino

    def _digest(self) -> str:
        digest = hashlib.sha256()
        with open(self.path, "rb") as file:
            while chunk := file.read(_CHUNK):
                digest.update(chunk)
        return digest.hexdigest()


class Task(NamedTuple):
    cell: Cell
    place: Place
    model: File
    template: ModelJob

    def job(self) -> ModelJob:
        return dataclasses.replace(self.template, model=self.model.path, threads=self.cell.threads)


class Grid:
    """`templates` has a job for each target, with every setting but the model and the threads.

    No model suits both the CPU and a TPU. If there are models and targets of both kinds, the grid
    `is_paired`: each model has only the targets that it suits.
    """

    def __init__(
        self,
        models: Sequence[str],
        places: Sequence[Place],
        templates: Sequence[ModelJob],
        threads: Sequence[int],
    ) -> None:
        files = map(File, models)
        self.models = list({(f.facts.name, f.facts.sha256): f for f in files}.values())
        for model, name in zip(self.models, distinct_names([each.path for each in self.models])):
            model.facts = replace(model.facts, name=encodable(name))
        self.places = places
        self._jobs = _pair(self.models, templates)
        self.is_paired = any(len(jobs) < len(templates) for jobs in self._jobs.values())
        self._threads = list(dict.fromkeys(threads))
        inputs = templates[0].inputs
        named = inputs.items() if isinstance(inputs, Mapping) else enumerate(inputs)
        self._inputs = {str(name): File(str(path)) for name, path in named}
        self._beside = {path: File(path) for path, _ in templates[0].beside}
        self.inputs = [*self._inputs.values(), *self._beside.values()]

    def __len__(self) -> int:
        return sum(map(len, self._jobs.values())) * len(self.places) * len(self._threads)

    def tasks(self, places: Sequence[Place] = ()) -> Iterator[Task]:
        for model, jobs in self._jobs.items():
            for place, job, threads in itertools.product(
                places or self.places, jobs, self._threads
            ):
                cell_id = self._identify(model, place, job, threads)
                cell = Cell(cell_id, *name_of(place), job.target, threads)
                yield Task(cell, place, model, job)

    def _identify(self, model: File, place: Place, job: ModelJob, threads: int) -> str:
        parts: dict[str, object] = {
            "model": [model.base_name, model.facts.sha256],
            "inputs": {name: file.facts.sha256 for name, file in self._inputs.items()},
            "place": name_of(place),
            "target": [job.target, job.delegate, job.delegate_options],
            "load": [threads, job.engine, job.signature],
            "shapes": {str(key): sizes for key, sizes in job.shapes.items()},
            "plan": [job.runs, job.warmup, float(job.max_secs), job.profile],
        }
        # What later releases add counts only if it is set, so that older cells keep their ids.
        added = {name: getattr(job, name) for name in _ADDED}
        parts.update({name: x for name, x in added.items() if x != getattr(ModelJob, name)})
        if job.beside:
            parts["beside"] = [[self._beside[path].facts.sha256, rate] for path, rate in job.beside]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


def _pair(models: Sequence[File], templates: Sequence[ModelJob]) -> dict[File, Sequence[ModelJob]]:
    """A target that no model suits keeps them all, so that its cells fail and say why."""
    on_cpu = [job for job in templates if job.target == "cpu"]
    on_tpu = [job for job in templates if job.target != "cpu"]
    if on_cpu and on_tpu:
        compiled = {model: _is_compiled(model) for model in models}
        if len(set(compiled.values())) > 1:
            return {model: on_tpu if compiled[model] else on_cpu for model in models}
    return dict.fromkeys(models, templates)


def _is_compiled(model: File) -> bool:
    try:
        return bool(runtime.inspect(model.path).edge_tpu)
    except ModelError:  # Its cell says what is wrong with it.
        return False
