"""Timing a model: its first run, a warm-up, then one sample for each run.

Every run is timed by the C loop in the process that holds the model, so neither the network nor
the caller is in the figure. The loop is entered in short batches, between which progress is
reported and Ctrl-C is heard. A run that fails raises, and there is no result.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from datetime import datetime, timezone
from typing import TYPE_CHECKING, Optional

import msgspec

from packcall._result import (
    Benchmark,
    BoardFacts,
    Latency,
    OperatorTime,
    Plan,
    Profile,
    TypeTime,
)
from packcall.ffi import ModelError
from packcall.ffi._timing import measure
from packcall.runtime._measure import _warnings
from packcall.runtime._measure._conditions import Watch

if TYPE_CHECKING:
    from packcall._job import Loaded
    from packcall.runtime.tflite import Model

# Takes the name of a stage, the runs done in it, and the runs planned, if they can be counted.
OnProgress = Callable[[str, int, Optional[int]], object]

_BATCH_SECS = 0.25
_BATCH_RUNS = 10_000
_WARMUP_SHARE = 0.25  # Of max_secs, so that a slow model spends most of it on samples.
_PROFILE_RUNS = 100
_FEW_SAMPLES = 20
_WIDE_SPREAD = 1.5  # p90 over the median.


def benchmark(loaded: Loaded, plan: Plan, on_progress: OnProgress = lambda *_: None) -> Benchmark:
    """Time a model. `on_progress` is called only between runs."""
    job, model, inputs = loaded
    if plan.profile and model.engine != "native":
        reason = model.engine_note or "the interpreter engine was asked for."
        raise ModelError(f"the interpreter engine has no profiler, and {reason}")
    started = datetime.now(timezone.utc).isoformat(timespec="seconds")
    for position, each in enumerate(inputs):
        model.set_input(position, each.array)
    on_progress("Warming up", 0, None)
    ((first_run_ms,),) = _batches(model, 1, math.inf)

    watch = Watch(model.module._host)  # Before the warm-up, which undoes its effect on the caches.
    now, allowed = time.monotonic(), plan.max_secs or math.inf
    warmup_runs = sum(map(len, _batches(model, plan.warmup, now + allowed * _WARMUP_SHARE)))
    samples: list[float] = []
    on_progress("Timing", 0, plan.runs)
    for batch in _batches(model, plan.runs, now + allowed):
        samples += batch
        on_progress("Timing", len(samples), plan.runs)
    conditions = watch.stop()

    facts = model.module._host.get_function("packcall.board_facts")()
    result = Benchmark(
        started=started,
        model=job.file.facts,
        signature=model.signature_key,
        inputs=loaded.input_facts(),
        board=msgspec.convert(facts, BoardFacts),
        engine=model.engine,
        engine_version=model.engine_version,
        engine_note=model.engine_note,
        placement=model.placement,
        threads=job.threads,
        plan=plan,
        load_ms=model.load_ms,
        first_run_ms=first_run_ms,
        warmup_runs=warmup_runs,
        latency_ms=Latency.of(samples),
        peak_rss_mb=facts["peak_rss_mb"],
        profile=None,
        conditions=conditions,
        warnings=loaded.doubts(),
        samples_ms=samples,
    )
    if plan.profile:
        on_progress("Profiling", 0, None)
        result.profile = _profile(model, plan)
    result.warnings.extend(doubts(result))
    return result


def _profile(model: Model, plan: Plan) -> Profile:
    """Time the operators in runs of their own, as the profiler slows a model down."""
    profile = model.profile(min(plan.runs, _PROFILE_RUNS), plan.max_secs)
    types = [TypeTime(**each._asdict()) for each in profile.types]
    operators = [OperatorTime(**each._asdict()) for each in profile.operators]
    return Profile(profile.runs, profile.total_ms, types, operators)


def _batches(model: Model, runs: int, deadline: float) -> Iterator[list[float]]:
    """Yield run times in ms until there are `runs`, or the deadline has passed and there is one."""
    host, invoke = model.module._host, model.module["invoke"]
    while runs > 0:
        # To `measure`, zero would mean no limit.
        limit = max(min(deadline - time.monotonic(), _BATCH_SECS), 1e-6)
        repeat = min(runs, _BATCH_RUNS)
        seconds = measure(host, invoke, [], number=1, repeat=repeat, warmup=0, max_secs=limit)
        yield [round(each * 1e3, 6) for each in seconds]
        runs -= len(seconds)
        if time.monotonic() >= deadline:
            return


def doubts(result: Benchmark) -> Iterator[str]:
    """The reasons, if any, not to take the figures at face value."""
    plan, latency, count = result.plan, result.latency_ms, len(result.samples_ms)
    limit = f"The {plan.max_secs:g} s limit (--max-secs)"
    if result.warmup_runs < plan.warmup:
        yield f"{limit} ended the warm-up after {result.warmup_runs} of {plan.warmup} runs."
    if count < plan.runs:
        yield f"{limit} ended the timing after {count} of {plan.runs} runs."
    if count < _FEW_SAMPLES:
        yield f"Too few samples ({count}) for steady percentiles. Take {_FEW_SAMPLES} or more."
    elif latency.p90 > _WIDE_SPREAD * latency.median > 0:
        yield (
            f"Run times vary widely: p90 is {latency.p90 / latency.median:.1f} times the median. "
            "The board may be busy or throttling."
        )
    if result.threads > result.board.cores:
        yield (
            f"There are more threads ({result.threads}) than cores ({result.board.cores}), "
            "which usually slows a model down."
        )
    tpu_path = result.placement.device_path if result.placement else None
    yield from _warnings.measurement_warnings(
        result.conditions, result.samples_ms, result.threads, tpu_path
    )
