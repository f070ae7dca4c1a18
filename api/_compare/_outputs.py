"""Running two models on the same inputs.

A runs every case before B starts, and its outputs wait in a temporary file. So only one board is
held at a time, and two sides that want the same board, or the last of a key, cannot deadlock.
"""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import IO, TYPE_CHECKING, Any

import msgspec
import numpy as np

from packcall._compare._cases import Case, Feeder, find_cases
from packcall._compare._differences import Difference, Limits, Tally, failures
from packcall._compare._ports import pair_ports
from packcall._result import SCHEMA_VERSION, ModelFacts

if TYPE_CHECKING:
    from collections.abc import Callable

    from numpy.typing import NDArray

    from packcall._bench import OnProgress
    from packcall._job import Job
    from packcall.ffi import Device
    from packcall.runtime.tflite import Model

    # Takes 0 for A or 1 for B, and gives that side's device and its board's name.
    Lender = Callable[[int], tuple[Device, str]]

RANDOM_CASES = 10


class Side(msgspec.Struct):
    model: ModelFacts
    board: str
    target: str
    engine: str
    threads: int


class OutputComparison(msgspec.Struct, kw_only=True):
    schema_version: int = SCHEMA_VERSION
    kind: str = "outputs"
    passed: bool
    a: Side
    b: Side
    inputs: int
    outputs: list[Difference]
    failures: list[str]
    warnings: list[str]


class Comparer:
    """All that can be refused without a board is refused when this is made."""

    def __init__(
        self, a: Job, b: Job, limits: Limits, count: int = RANDOM_CASES, seed: int = 0
    ) -> None:
        self._jobs = replace(a, input_files=()), replace(b, input_files=())
        self._limits = limits
        self._inputs, self._outputs = pair_ports(a, b)
        for job in self._jobs:
            job.check()
        self._cases = [Case(seed=seed + offset) for offset in range(count)]
        self._warnings: list[str] = []
        if a.input_files:
            self._cases, self._warnings = find_cases(a.input_files, self._inputs.a)
        self._tallies = list(map(Tally, self._outputs.a, self._outputs.b))

    def run(self, lend: Lender, on_progress: OnProgress) -> OutputComparison:
        with tempfile.TemporaryFile() as spool:
            a, feeder = self._run_a(*lend(0), spool, on_progress)
            spool.seek(0)
            b = self._run_b(*lend(1), spool, on_progress, feeder)
        quantised = any(map(_is_quantised, self._jobs))
        found = [tally.result(self._limits, quantised) for tally in self._tallies]
        if self._limits.min_top1 is not None and all(x.top1_agreement is None for x in found):
            raise ValueError("--min-top1 needs an output that is one row of class scores")
        failed = [text for each in found for text in failures(each, self._limits)]
        doubts = [*self._warnings, self._inputs.doubt, self._outputs.doubt, *feeder.doubts]
        doubts += (tally.doubt(self._limits) for tally in self._tallies)
        return OutputComparison(
            passed=not failed,
            a=a,
            b=b,
            inputs=len(self._cases),
            outputs=found,
            failures=failed,
            warnings=list(filter(None, doubts)),
        )

    def _run_a(
        self, dev: Device, board: str, spool: IO[bytes], on_progress: OnProgress
    ) -> tuple[Side, Feeder]:
        job = self._jobs[0]
        model = job.create(dev)
        feeder = Feeder(*self._jobs, self._inputs, model.inputs)
        for case in self._counted("Running A", on_progress):
            for array in _infer(job, model, [ours for ours, _ in feeder.arrays(case)]):
                np.save(spool, array, allow_pickle=False)
        return _side(job, model, board), feeder

    def _run_b(
        self, dev: Device, board: str, spool: IO[bytes], on_progress: OnProgress, feeder: Feeder
    ) -> Side:
        job = self._jobs[1]
        model = job.create(dev)
        for case in self._counted("Running B", on_progress):
            placed = dict(zip(self._inputs.positions, feeder.arrays(case)))
            arrays = _infer(job, model, [placed[position][1] for position in sorted(placed)])
            for tally, position in zip(self._tallies, self._outputs.positions):
                tally.add(str(case), np.load(spool), arrays[position])
        return _side(job, model, board)

    def _counted(self, stage: str, on_progress: OnProgress) -> Iterator[Case]:
        for done, case in enumerate(self._cases):
            on_progress(stage, done, len(self._cases))
            yield case


def _infer(job: Job, model: Model, arrays: Sequence[NDArray[Any]]) -> Sequence[NDArray[Any]]:
    if job.file.info.stateful:
        model.reset_state()
    return model(*arrays)


def _side(job: Job, model: Model, board: str) -> Side:
    target = model.placement.target if model.placement else "cpu"
    return Side(job.file.facts, board, target, model.engine, job.threads)


def _is_quantised(job: Job) -> bool:
    info = job.file.info
    inside = {"QUANTIZE", "DEQUANTIZE"} & info.operators.keys()
    return bool(inside) or any(port.scale for port in (*info.inputs, *info.outputs))
