"""`bench`: timing a model, now or as a runner's job."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

import msgspec

from packcall import _board, rpc
from packcall._arguments import Progress, StrPath, check_keywords, quiet
from packcall._data._inputs import Inputs
from packcall._job import LOADING, TIMING, Job, Loaded, Workload, job_from, one_run
from packcall._report import check_report, save_report
from packcall.ffi import ModelError, Timings
from packcall.results._benchmark import Benchmark, BoardFacts, Profile
from packcall.rpc._runner import _jobs
from packcall.rpc._server._server import THIS_MACHINE
from packcall.runtime._measure._timing import Latency, time_model
from packcall.runtime._measure._warnings import measurement_warnings, sample_warnings

_PROFILE_RUNS = 100


def bench(
    model: StrPath | bytes,
    *inputs: Inputs,
    report: StrPath | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Benchmark:
    """Time a model: its load, its first run, and the latency of the runs after that.

    Args:
        model: A path, or the model's bytes.
        inputs: As for `run`. Without any, the values are random, and the same every time.
        report: An HTML page to write as well.
        options: `runs`, `warmup`, `max_secs` and `profile`, and the keywords of `run` that choose
            a board, and load and feed a model.
    """
    check_keywords("bench", options, (*_board.KEYWORDS, *LOADING, *TIMING))
    report = check_report(report, [model, inputs, options])
    where, progress = _board.place(options), progress or quiet
    workload = Workload(job_from(model, one_run(inputs), where, options)).checked()
    with _board.session_on(where, progress) as session:
        result = benchmark(workload.load(session.cpu(0)), session.board_name, progress)
    return save_report(result, report)


@dataclass(frozen=True)
class ModelJob(Job, _jobs.Job):
    """Time a model as `packcall bench` does, whose options these are.

    `model` is a path or bytes. `inputs` has a file for each input, in order or by name; without
    any, the inputs are random. The job may hold a board for `session_timeout` seconds.
    """

    __module__ = "packcall.rpc"

    def __post_init__(self) -> None:
        """Paths are made absolute, as a runner may run the job from another folder."""
        named = isinstance(self.inputs, Mapping)
        files: Any = list(self.inputs.values()) if isinstance(self.inputs, Mapping) else self.inputs
        if not isinstance(files, (list, tuple)) or not all(
            isinstance(file, (str, os.PathLike)) for file in files
        ):
            raise TypeError("inputs is a list of paths, or a dict of them by the input's name")
        paths = tuple(map(_jobs.absolute, files))
        inputs = dict(zip(self.inputs, paths)) if named else paths
        vars(self).update(model=_jobs.path_or_bytes("model", self.model), inputs=inputs)
        super().__post_init__()

    def __repr__(self) -> str:
        return f"<packcall.rpc.ModelJob {_jobs.describe(self.model)}, threads={self.threads}>"

    def _prepare(self) -> Callable[[rpc.Session], _jobs.Measured]:
        return functools.partial(_measure, Workload(self).checked())


def benchmark(loaded: Loaded, board_name: str = "", progress: Progress = quiet) -> Benchmark:
    """Time a model. Without `board_name`, as for a private worker, the board has its host name."""
    job, file, model, inputs = loaded
    plan = job._plan()
    if plan.profile and model.engine != "native":
        reason = model.engine_note or "the interpreter engine was asked for."
        raise ModelError(f"the interpreter engine has no profiler, and {reason}")
    started = datetime.now(timezone.utc).isoformat(timespec="seconds")
    for position, each in enumerate(inputs):
        model.set_input(position, each.array)
    try:
        first_run_ms, warmup_runs, samples, conditions = time_model(model, plan, progress)
    except ModelError as error:
        if job.inputs:
            raise
        advice = "The inputs were random. Give real ones, as in `packcall bench MODEL INPUT...`."
        raise ModelError(f"{str(error).rstrip('.')}. {advice}") from error

    facts = model.module._host.get_function("packcall.board_facts")()
    board = msgspec.convert({**facts, "host_name": facts["name"]}, BoardFacts)
    if board_name not in ("", THIS_MACHINE):
        board.name = board_name
    result = Benchmark(
        started=started,
        model=file.facts,
        signature=model.signature_key,
        inputs=loaded.input_facts(),
        board=board,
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
        warnings=loaded.warnings(),
        samples_ms=samples,
    )
    if plan.profile:  # The profiler slows a model down, so it has runs of its own.
        progress("Profiling", 0, None)
        result.profile = Profile.of(model.profile(min(plan.runs, _PROFILE_RUNS), plan.max_secs))
    tpu_path = model.placement.device_path if model.placement else None
    result.warnings += sample_warnings(plan, warmup_runs, samples, job.threads, board.cores)
    result.warnings += measurement_warnings(conditions, samples, job.threads, tpu_path)
    return result


def _measure(workload: Workload, session: rpc.Session) -> _jobs.Measured:
    result = benchmark(workload.load(session.cpu(0)), session.board_name)
    document = result.to_dict()
    timings = Timings(ms / 1e3 for ms in result.samples_ms)
    return timings, document, document["conditions"], document["warnings"]
