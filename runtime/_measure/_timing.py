"""Timing a model: its first run, a warm-up, then one sample for each run.

Every run is timed by the C loop in the process that holds the model, so neither the network nor
the caller is in the figure. The loop is entered in short batches, between which progress is
reported and Ctrl-C is heard. A run that fails raises, and there is no result.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Optional

import msgspec
import numpy as np

from packcall.ffi._local import LOCAL
from packcall.ffi._timing import measure
from packcall.runtime._measure._conditions import Conditions, Watch

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from packcall.ffi import Function
    from packcall.runtime._model import Model

MAX_RUNS = 1_000_000  # Each is a sample in the result.
WARMUP_SHARE = 0.25  # Of max_secs, so that a slow model spends most of it on samples.

_MAX_SECS = 1_000_000
_BATCH_SECS = 0.25
_BATCH_RUNS = 10_000

#: A step has some samples, and the last one has all else that was measured.
_Step = tuple[list[float], Optional[dict[str, Any]]]


class Plan(msgspec.Struct, frozen=True):
    """How much to measure. `max_secs` covers the warm-up and the timed runs; 0 is no limit."""

    runs: int = 100
    warmup: int = 5
    max_secs: float = 60.0
    profile: bool = False

    def __post_init__(self) -> None:
        if not 1 <= self.runs <= MAX_RUNS or self.warmup < 0:
            raise ValueError(f"runs must be from 1 to {MAX_RUNS:,}, and warmup 0 or more")
        if not 0 <= self.max_secs <= _MAX_SECS:
            raise ValueError(f"the time limit must be from 0 to {_MAX_SECS:,} seconds")


class Latency(msgspec.Struct):
    min: float
    median: float
    mean: float
    p90: float
    p99: float
    max: float
    std: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> Latency:
        values = np.asarray(samples)
        low, median, p90, p99, high = np.percentile(values, [0, 50, 90, 99, 100]).tolist()
        return cls(low, median, float(values.mean()), p90, p99, high, float(values.std()))


class Measurement(NamedTuple):
    first_run_ms: float
    warmup_runs: int
    samples_ms: list[float]
    conditions: Conditions


def time_model(
    model: Model, plan: Plan, progress: Callable[[str, int, int | None], object]
) -> tuple[Measurement, dict[str, Any]]:
    """Time a model on the inputs that this thread has set, and give its board's facts afterwards.

    `progress` is called between runs.
    """
    step, invoke = model.module._host.get_function("packcall.measure.time"), model._invoke
    progress("Warming up", 0, None)
    steps, batch, ending = step(invoke, (plan.runs, plan.warmup, plan.max_secs))
    progress("Timing", 0, plan.runs)
    samples: list[float] = []
    while True:
        if batch:
            samples += batch
            progress("Timing", len(samples), plan.runs)
        if ending:
            break
        steps, batch, ending = step(invoke, steps)
    conditions = msgspec.convert(ending["conditions"], Conditions)
    measured = Measurement(ending["first_run_ms"], ending["warmup_runs"], samples, conditions)
    return measured, ending["facts"]


def time_step(invoke: Function, state: Any) -> tuple[Any, ...]:
    """Return the next state, and a step. The first state is a plan's runs, warm-up and limit."""
    steps = _steps(invoke, Plan(*state)) if isinstance(state, tuple) else state
    return steps, *next(steps)


def _steps(invoke: Function, plan: Plan) -> Iterator[_Step]:
    """Each step may cost a round trip, so a short measurement is a single one."""
    began = time.monotonic()
    ((first_run_ms,),) = _batches(invoke, 1, math.inf)

    watch = Watch(LOCAL)  # The warm-up then undoes its effect on the caches.
    now, allowed = time.monotonic(), plan.max_secs or math.inf
    warmup_runs = sum(map(len, _batches(invoke, plan.warmup, now + allowed * WARMUP_SHARE)))
    if time.monotonic() - began > _BATCH_SECS:
        yield [], None
    left, deadline = plan.runs, now + allowed
    for batch in _batches(invoke, left, deadline):
        left -= len(batch)
        if not left or time.monotonic() >= deadline:
            break
        yield batch, None
        batch = []
    ending = {
        "first_run_ms": first_run_ms,
        "warmup_runs": warmup_runs,
        "conditions": msgspec.to_builtins(watch.stop()),
        "facts": LOCAL.get_function("packcall.board_facts")(),
    }
    yield batch, ending


def _batches(invoke: Function, runs: int, deadline: float) -> Iterator[list[float]]:
    """Yield run times in ms until there are `runs`, or the deadline has passed and there is one."""
    while runs > 0:
        # To `measure`, zero would mean no limit.
        limit = max(min(deadline - time.monotonic(), _BATCH_SECS), 1e-6)
        repeat = min(runs, _BATCH_RUNS)
        seconds = measure(LOCAL, invoke, [], number=1, repeat=repeat, warmup=0, max_secs=limit)
        yield [round(each * 1e3, 6) for each in seconds]
        runs -= len(seconds)
        if time.monotonic() >= deadline:
            return


def random_array(
    rng: np.random.Generator, shape: Sequence[int], dtype: Any, quantised: bool = False
) -> NDArray[Any]:
    """Values to time work on. Quantised and 8-bit types cover their range, and floats -1 to 1.

    Other integers are usually indices, lengths or masks, which fail the run when out of range, so
    they are 0 or 1.
    """
    dtype = np.dtype(dtype)
    if dtype.kind in "fc":
        return rng.uniform(-1, 1, shape).astype(dtype)
    low, high = 0, 1
    if dtype.kind in "iu" and (quantised or dtype.itemsize == 1):
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.asarray(rng.integers(low, high, shape, dtype, endpoint=True))
