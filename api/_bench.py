"""`bench`: timing a model, now or as a runner's job."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from packcall import _options, rpc, runtime
from packcall._arguments import Progress, StrPath, is_path, quiet
from packcall._data._given import Inputs, files_of, one_run
from packcall._data._inputs import Input, PixelCache
from packcall._data._samples import Dataset
from packcall._eval._evaluator import Evaluator
from packcall._inference import whole_batch
from packcall._job import Job, Workload, input_facts
from packcall._options import Cells, Load, Reporting, Timing
from packcall._options._declaring import check_files, map_paths, parse, takes
from packcall._places import builds_of, place_of
from packcall._report import save_report
from packcall.ffi import Device, ModelError, Timings
from packcall.results._benchmark import (
    Benchmark,
    BoardFacts,
    OperatorTime,
    Pinned,
    Profile,
    TypeTime,
)
from packcall.rpc._arguments import check_seconds
from packcall.rpc._runner import _jobs
from packcall.rpc._server._server import THIS_MACHINE
from packcall.runtime import _formats
from packcall.runtime._measure._sustained import Work, sustain
from packcall.runtime._measure._timing import Latency, time_model
from packcall.runtime._measure._verdict import judge
from packcall.runtime._measure._warnings import measurement_warnings, sample_warnings
from packcall.runtime._model import plain_shapes

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from packcall._options.keywords import BenchKeywords, ModelJobKeywords

_PROFILE_RUNS = 100


@takes(_options.BENCH)
def bench(
    model: StrPath | bytes,
    *inputs: Inputs,
    progress: Progress | None = None,
    **keywords: Unpack[BenchKeywords],
) -> Benchmark:
    """Time a model: its load, its first run, and the latency of the runs after that.

    `duration`, `rate`, `streams` and `beside` make a sustained load. If Ctrl-C or a lost board ends
    that early, what was measured is returned, and `sustained.cut_short` says why.

    Args:
        model: A path, or the model's bytes.
        inputs: As for `run`. Without any, the values are random, and the same every time.
    """
    options, place, progress = parse(Reporting, keywords), place_of(keywords), progress or quiet
    timed = Timed.of(Workload(Job.of(model, one_run(inputs), keywords, place).check_for_timing()))
    check_files(options, timed.files)
    with place.session(progress) as session:
        result = measure(timed, session, progress, partial=True)
    return save_report(result, options)


class Loaded(NamedTuple):
    """A job on a device, with a value for each input. The model has not run yet."""

    workload: Workload
    model: runtime.Model
    inputs: list[Input]

    def set_inputs(self) -> None:
        for position, (each, info) in enumerate(zip(self.inputs, self.model.inputs)):
            self.model.set_input(position, whole_batch(each, info))


class Timed(NamedTuple):
    """A job that has been checked as far as it can be without a board."""

    workload: Workload
    companions: Sequence[Timed] = ()  # The models that run beside it.
    evaluator: Evaluator | None = None  # With one, the job is timed on the first sample.

    @classmethod
    def of(cls, workload: Workload, evaluator: Evaluator | None = None) -> Timed:
        if not evaluator:
            workload.checked().needs_no_recipe().check_inputs(workload.job.inputs)
        companions = [_companion(workload, *each) for each in workload.job.timing.beside]
        return cls(workload, companions, evaluator)

    def files(self) -> list[Any]:
        job, infos = self.workload.job, self.workload.ports.inputs
        others = (file for each in self.companions for file in each.files())
        return [*self.workload.files(), *files_of(job.inputs, infos), *others]

    def load(self, dev: Device) -> Loaded:
        model, workload = self.workload.create(dev), self.workload
        if self.evaluator:
            return Loaded(workload, model, self.evaluator.first_sample(model.inputs))
        return Loaded(workload, model, workload.inputs_for(model.inputs, workload.job.inputs))


def _companion(first: Workload, model: Path | bytes, rate: float | None) -> Timed:
    """Another model has random inputs, and takes the first's target if it is made for that."""
    load, timing = first.job.load, Timing(rate=rate or first.job.timing.rate)
    other = Workload(
        Job(model, (), Load(threads=load.threads, xnnpack=load.xnnpack), timing=timing)
    )
    if other.file.info.edge_tpu == first.file.info.edge_tpu:
        load = dataclasses.replace(load, engine="auto", signature=None, shape={})
    else:
        load = dataclasses.replace(
            other.job.load, target="edge_tpu" if other.file.info.edge_tpu else "cpu"
        )
    other.job = dataclasses.replace(other.job, load=load)
    return Timed.of(other)


@dataclass(frozen=True)
class BenchJob(_jobs.Job):
    """A job as a runner takes it. Each of its files is an absolute `Path`."""

    job: Job
    session_timeout: float
    evaluates: bool = True  # If not, its data gives only an input to time.
    cache: PixelCache | None = None
    dataset: Dataset | None = None  # The job's data, if that has been read already.

    def __hash__(self) -> int:
        """Some options are dicts, which have no hash."""
        return hash((self.job.model, self.job.load.threads, self.job.timing.tag))

    def _prepare(self) -> Callable[[rpc.Session], _jobs.Measured]:
        job = self.job
        if not job.scoring.data:
            return functools.partial(self._measure, Timed.of(Workload(job)), None)
        workload, data = Workload(job), self.dataset or job.scoring.data
        if len(job.inputs) < len(workload.ports.inputs):
            evaluator = Evaluator(workload, data, cache=self.cache)
            return functools.partial(self._measure, Timed.of(workload, evaluator), evaluator)
        evaluated = Workload(dataclasses.replace(job, inputs=()))
        evaluator = Evaluator(evaluated, data, cache=self.cache)
        return functools.partial(self._measure, Timed.of(workload), evaluator)

    def _measure(
        self, timed: Timed, evaluator: Evaluator | None, session: rpc.Session
    ) -> _jobs.Measured:
        result = measure(timed, session)
        if evaluator and self.evaluates:
            result.accuracy = evaluator.run(session, evaluator.workload.create(session.cpu(0)))
            result.accuracy.board, result.recipe = result.board.name, result.accuracy.recipe
        document = result.to_dict()
        timings = Timings(ms / 1e3 for ms in result.samples_ms)
        return timings, document, document["conditions"], document["warnings"]


class ModelJob(BenchJob):
    """Time a model as `packcall bench` does. The keywords are those of `packcall.bench`.

    `model` is a path or bytes. `inputs` has a file for each input, in order or by name; without
    any, the inputs are random. The job may hold a board for `session_timeout` seconds: by default
    600, and any `duration`. With `data`, the result also has its `accuracy` on that set.
    `shapes` and `delegate_options` are `runtime.load`'s names for `shape` and `delegate_option`.
    Each argument is an attribute too.
    """

    __module__ = "packcall.rpc"

    @takes(_options.MODEL_JOB)
    def __init__(
        self,
        model: StrPath | bytes,
        inputs: Sequence[StrPath] | Mapping[Any, StrPath] = (),
        *,
        shapes: Mapping[Any, Sequence[int]] | None = None,
        delegate_options: Mapping[str, object] | None = None,
        session_timeout: float | None = None,
        **keywords: Unpack[ModelJobKeywords],
    ) -> None:
        if is_path(inputs):
            raise TypeError("inputs is a list of paths, or a dict of them by the input's name")
        content = _jobs.path_or_bytes("model", model)
        files = parse(Cells, {"input": inputs}).input
        options = {
            "shape": shapes and plain_shapes(shapes),
            "delegate_option": delegate_options,
            **keywords,
        }
        job = Job.of(Path(content) if isinstance(content, str) else content, files, options)
        if session_timeout is None:
            session_timeout = _jobs.SESSION_TIMEOUT + job.timing.load_secs
        job = map_paths(job.check_for_timing(), Path.absolute)
        super().__init__(job, check_seconds("session_timeout", session_timeout))

    def __getattr__(self, name: str) -> Any:
        name = {"shapes": "shape", "delegate_options": "delegate_option"}.get(name, name)
        job = vars(self).get("job")
        for holder in (job, *vars(job).values()) if job else ():
            if dataclasses.is_dataclass(holder) and name in vars(holder):
                return map_paths(getattr(holder, name), str)
        raise AttributeError(f"'ModelJob' object has no attribute {name!r}")

    def __repr__(self) -> str:
        return f"<packcall.rpc.ModelJob {_jobs.describe(self.model)}, threads={self.threads}>"


def measure(
    timed: Timed, session: rpc.Session, progress: Progress = quiet, partial: bool = False
) -> Benchmark:
    """Load and time a job. If `partial`, a sustained load that ends early still has a result."""
    with pinned(session, timed.workload.job.timing.cpus) as cores:
        loaded, *others = (each.load(session.cpu(0)) for each in (timed, *timed.companions))
        result = benchmark(loaded, loaded.workload.job.timing, progress, others, partial)
    return placed(result, session, cores)


def placed(result: Benchmark, session: rpc.Session, cores: Pinned | None) -> Benchmark:
    """Say where a result was measured. A private worker's board keeps its host's name."""
    result.builds, result.pinned = builds_of(session), cores
    if session.board_name != THIS_MACHINE:
        result.board.name = session.board_name
    return result


@contextlib.contextmanager
def pinned(session: rpc.Session, cpus: Sequence[int] | None) -> Iterator[Pinned | None]:
    """Keep the worker to these cores. An open session gets its own back afterwards."""
    if not cpus:
        yield None
        return
    pin = session.get_function("packcall.measure.pin")
    before, kind = pin(sorted(cpus))
    try:
        yield Pinned(sorted(cpus), kind)
    finally:
        with contextlib.suppress(rpc.RPCError):  # The first cause stands.
            pin(before)


def benchmark(
    loaded: Loaded,
    timing: Timing,
    progress: Progress = quiet,
    others: Sequence[Loaded] = (),
    partial: bool = False,
) -> Benchmark:
    """Time a model that is loaded."""
    workload, model, inputs = loaded
    job, file, plan, host = workload.job, workload.file, timing.plan(), model.module._host
    if plan.profile and not file.format.profilers:
        raise ModelError(f"{file.facts.name} is {file.format.title}, whose runtime has no profiler")
    if plan.profile and model.engine not in file.format.profilers:
        reason = model.engine_note or "the interpreter engine was asked for."
        raise ModelError(f"the interpreter engine has no profiler, and {reason}")
    started, load = datetime.now(timezone.utc).isoformat(timespec="seconds"), None
    with _blaming_random_inputs(job):
        if timing.load_secs:
            facts = host.get_function("packcall.board_facts")()  # The board may be lost later.
            works = [_work(each) for each in (loaded, *others)]
            outcome = sustain(host, works, timing.load_secs, plan, progress, partial)
            measured, latency, load, facts["peak_rss_mb"] = outcome
        else:
            loaded.set_inputs()
            measured, facts = time_model(model, plan, progress)
            latency = Latency.of(measured.samples_ms)
    first_run_ms, warmup_runs, samples, conditions = measured

    result = Benchmark(
        started=started,
        tag=timing.tag,
        model=file.facts,
        options=job.recorded_options(),
        signature=model.signature_key,
        recipe=workload.recipe_of(inputs),
        inputs=input_facts(model.inputs, inputs),
        board=msgspec.convert({**facts, "host_name": facts["name"]}, BoardFacts),
        engine=model.engine,
        engine_version=model.engine_version,
        engine_note=model.engine_note,
        placement=model.placement,
        threads=job.load.threads,
        xnnpack=job.load.xnnpack,
        plan=plan,
        load_ms=model.load_ms,
        first_run_ms=first_run_ms,
        warmup_runs=warmup_runs,
        latency_ms=latency,
        peak_rss_mb=facts["peak_rss_mb"],
        profile=None,
        sustained=load,
        conditions=conditions,
        warnings=[
            text for each in (loaded, *others) for text in each.workload.warnings(each.inputs)
        ],
        samples_ms=samples,
    )
    if plan.profile and not (load and load.cut_short):
        progress("Profiling", 0, None)  # The profiler slows a model down, so it has its own runs.
        result.profile = _profile(loaded, timing)
    result.warnings += _timing_warnings(result)
    return result


def _profile(loaded: Loaded, timing: Timing) -> Profile:
    """Time each operator, and name its layer. The file's shapes do not hold for resized inputs."""
    workload, model, inputs = loaded
    loaded.set_inputs()
    profile = model.profile(min(timing.runs, _PROFILE_RUNS), timing.max_secs)
    graph = _formats.graph(workload.file.source, workload.job.load.signature)
    shapes = [whole_batch(*each).shape for each in zip(inputs, model.inputs)]
    is_resized = not graph or [each.shape for each in graph.inputs] != shapes
    operators = [OperatorTime(**each._asdict()) for each in profile.operators]
    for step, layer in zip(operators, graph.layers_of(profile.operators) if graph else ()):
        step.name = layer.name if layer else None
        if layer and not is_resized:
            step.input_shapes = [each.shape for each in layer.inputs]
            step.output_shapes = [each.shape for each in layer.outputs]
            step.macs = layer.macs
    types = [TypeTime(**each._asdict()) for each in profile.types]
    return Profile(profile.runs, profile.total_ms, types, operators)


def _work(loaded: Loaded) -> Work:
    workload, model, inputs = loaded
    values, timing = (
        model._arguments(tuple(map(whole_batch, inputs, model.inputs))),
        workload.job.timing,
    )
    invoke, set_input = model.module["invoke"], model.module["set_input"]
    return Work(
        workload.file.facts.name, invoke, timing.rate, timing.streams or 1, set_input, values
    )


@contextlib.contextmanager
def _blaming_random_inputs(job: Job) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        if job.inputs or job.scoring.data:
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
