"""`bench`: timing a model, now or as a runner's job."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from typing import Any

import msgspec

from packcall import _board, rpc
from packcall._arguments import Progress, StrPath, check_keywords, quiet
from packcall._data._given import Inputs, is_made, is_path
from packcall._evaluate import Evaluator
from packcall._job import LOADING, TIMING, Job, job_from, one_run
from packcall._report import check_report, save_report
from packcall._workload import Loaded, Workload
from packcall.ffi import ModelError, Timings
from packcall.results._benchmark import Benchmark, BoardFacts, Pinned, Profile
from packcall.rpc._runner import _jobs
from packcall.rpc._server._server import THIS_MACHINE
from packcall.runtime import _formats
from packcall.runtime._measure._sustained import Work, board_function, sustain
from packcall.runtime._measure._timing import Latency, time_model
from packcall.runtime._measure._verdict import judge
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
        options: `runs`, `warmup`, `max_secs`, `profile`, `cpus` and `tag`, and the keywords of
            `run` that choose a board, and load and feed a model. `duration`, `rate`, `streams` and
            `beside` (other models, each alone or paired with its rate) make a sustained load. If
            Ctrl-C or a lost board ends that early, what was measured is returned, and
            `sustained.cut_short` says why.
    """
    check_keywords("bench", options, (*_board.KEYWORDS, *LOADING, *TIMING))
    report = check_report(report, [model, inputs, options])
    where, progress = _board.place(options), progress or quiet
    workload = Workload(job_from(model, one_run(inputs), where, options)).checked()
    with _board.session_on(where, progress) as session:
        result = measure(workload, session, progress, partial=True)
    return save_report(result, report)


@dataclass(frozen=True)
class ModelJob(Job, _jobs.Job):
    """Time a model as `packcall bench` does, whose options these are.

    `model` is a path or bytes. `inputs` has a file for each input, in order or by name; without
    any, the inputs are random. The job may hold a board for `session_timeout` seconds: by default
    600, and any `duration`. With `data`, the result also has its `accuracy` on that set.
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
        paths = tuple(each if is_made(each) else _jobs.absolute(each) for each in files)
        inputs = dict(zip(self.inputs, paths)) if named else paths
        vars(self).update(model=_jobs.path_or_bytes("model", self.model), inputs=inputs)
        for name in "data", "labels":
            if is_path(value := getattr(self, name)):
                vars(self)[name] = _jobs.absolute(value)
        super().__post_init__()
        if self.duration and self.session_timeout == _jobs.SESSION_TIMEOUT:
            vars(self).update(session_timeout=self.session_timeout + self.duration)

    def __repr__(self) -> str:
        return f"<packcall.rpc.ModelJob {_jobs.describe(self.model)}, threads={self.threads}>"

    def _prepare(self) -> Callable[[rpc.Session], _jobs.Measured]:
        if self.data is None:
            return functools.partial(_for_runner, Workload(self).checked(), None)
        evaluated, timed = self._workloads()
        return functools.partial(_for_runner, timed, evaluated)

    def _workloads(self) -> tuple[Workload, Workload]:
        """One to evaluate, and one to time: on its inputs if it has all, or else on a sample."""
        evaluated, timed = (Workload(Job(**{**vars(self), "inputs": ()})) for _ in range(2))
        inputs = self.inputs
        if len(inputs) < len(timed.ports().inputs):
            named = inputs.items() if isinstance(inputs, Mapping) else []
            evaluated.fixed = [f"{name}={value}" for name, value in named] or list(inputs)
            inputs = ()
        first = Evaluator(evaluated, self.data).first_sample()
        timed.job = replace(timed.job, inputs=inputs or first)
        return evaluated, timed.checked()


def measure(
    workload: Workload, session: rpc.Session, progress: Progress = quiet, partial: bool = False
) -> Benchmark:
    """Load and time a job. If `partial`, a sustained load that ends early still has a result."""
    dev = session.cpu(0)
    with pinned(session, workload.job) as cores:
        loaded, *others = (each.load(dev) for each in (workload, *workload.companions))
        result = benchmark(loaded, session.board_name, progress, others, partial)
    result.pinned = cores
    return result


@contextlib.contextmanager
def pinned(session: rpc.Session, job: Job) -> Iterator[Pinned | None]:
    """Keep the worker to the job's cores. An open session gets its own back afterwards."""
    if not job.cpus:
        yield None
        return
    pin = board_function(session.cpu(0)._host, "packcall.measure.pin", "--cpus")
    before, kind = pin(list(job.cpus))
    try:
        yield Pinned(list(map(int, job.cpus)), kind)
    finally:
        with contextlib.suppress(rpc.RPCError):  # The first cause stands.
            pin(before)


def benchmark(
    loaded: Loaded,
    board_name: str = "",
    progress: Progress = quiet,
    others: Sequence[Loaded] = (),
    partial: bool = False,
) -> Benchmark:
    """Time a model. Without `board_name`, as for a private worker, the board has its host name."""
    job, file, model, _ = loaded
    plan, host = job._plan(), model.module._host
    if plan.profile and not file.format.profilers:
        raise ModelError(f"{file.facts.name} is {file.format.title}, whose runtime has no profiler")
    if plan.profile and model.engine not in file.format.profilers:
        reason = model.engine_note or "the interpreter engine was asked for."
        raise ModelError(f"the interpreter engine has no profiler, and {reason}")
    started = datetime.now(timezone.utc).isoformat(timespec="seconds")
    board_facts, load = host.get_function("packcall.board_facts"), None
    with _blaming_random_inputs(job):
        if job.duration:
            facts = board_facts()  # The board may be lost by the end.
            works = [_work(each) for each in (loaded, *others)]
            outcome = sustain(host, works, job.duration, plan, progress, partial)
            measured, latency, load, facts["peak_rss_mb"] = outcome
        else:
            set_inputs(loaded)
            measured, facts = time_model(model, plan, progress)
            latency = Latency.of(measured.samples_ms)
    first_run_ms, warmup_runs, samples, conditions = measured

    board = msgspec.convert({**facts, "host_name": facts["name"]}, BoardFacts)
    if board_name not in ("", THIS_MACHINE):
        board.name = board_name
    result = Benchmark(
        started=started,
        tag=job.tag,
        model=file.facts,
        signature=model.signature_key,
        inputs=loaded.input_facts(),
        board=board,
        engine=model.engine,
        engine_version=model.engine_version,
        engine_note=model.engine_note,
        placement=model.placement,
        threads=job.threads,
        xnnpack=job.xnnpack,
        plan=plan,
        load_ms=model.load_ms,
        first_run_ms=first_run_ms,
        warmup_runs=warmup_runs,
        latency_ms=latency,
        peak_rss_mb=facts["peak_rss_mb"],
        profile=None,
        sustained=load,
        conditions=conditions,
        warnings=[text for each in (loaded, *others) for text in each.warnings()],
        samples_ms=samples,
    )
    if plan.profile and not (load and load.cut_short):
        progress("Profiling", 0, None)  # The profiler slows a model down, so it has its own runs.
        set_inputs(loaded)
        profile = model.profile(min(plan.runs, _PROFILE_RUNS), plan.max_secs)
        graph = _formats.graph(file.source, job.signature)
        stored = [each.shape for each in graph.inputs] if graph else []
        result.profile = Profile.of(profile, graph, stored != [x.shape for x in result.inputs])
    result.warnings += _timing_warnings(result)
    return result


def set_inputs(loaded: Loaded) -> None:
    for position, each in enumerate(loaded.inputs):
        loaded.model.set_input(position, each.array)


def _work(loaded: Loaded) -> Work:
    job, file, model, inputs = loaded
    values = model._arguments(tuple(each.array for each in inputs))
    invoke, set_input = model.module["invoke"], model.module["set_input"]
    return Work(file.facts.name, invoke, job.rate, job.streams or 1, set_input, values)


@contextlib.contextmanager
def _blaming_random_inputs(job: Job) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        if job.inputs:
            raise
        advice = "The inputs were random. Give real ones, as in `packcall bench MODEL INPUT...`."
        raise ModelError(f"{str(error).rstrip('.')}. {advice}") from error


def _timing_warnings(result: Benchmark) -> Iterator[str]:
    """A sustained load's verdict is given here too, as it takes the place of most of them."""
    samples, threads, conditions = result.samples_ms, result.threads, result.conditions
    if (load := result.sustained) and conditions:
        threads *= sum(each.streams for each in load.models)
        judge(load, conditions, threads)
        samples = []
        if load.cut_short:
            yield f"The load was cut short after {load.secs:.3g} s: {load.cut_short.rstrip('.')}."
    else:
        plan, warmup_runs = result.plan, result.warmup_runs
        yield from sample_warnings(plan, warmup_runs, samples, threads, result.board.cores)
    if result.placement and result.placement.software:
        yield (
            f"{result.placement.device_name} is a software GPU: a driver that runs on the CPU. "
            "These times say nothing of a real GPU."
        )
    tpu_path = result.placement.device_path if result.placement else None
    yield from measurement_warnings(conditions, samples, threads, tpu_path)


def _for_runner(
    timed: Workload, evaluated: Workload | None, session: rpc.Session
) -> _jobs.Measured:
    result = measure(timed, session)
    if evaluated and evaluated.job.evaluate:
        evaluator = Evaluator(evaluated, evaluated.job.data)
        result.accuracy = evaluator.run(session, evaluated.create(session.cpu(0)))
        result.accuracy.board = result.board.name
    document = result.to_dict()
    timings = Timings(ms / 1e3 for ms in result.samples_ms)
    return timings, document, document["conditions"], document["warnings"]
