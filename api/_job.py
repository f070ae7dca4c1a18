"""`Job`: the one description of a model, how to load it, what to feed it and how to time it."""

from __future__ import annotations

import contextlib
import hashlib
import numbers
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from packcall import _arguments, runtime
from packcall._arguments import StrPath, integer, take, usage
from packcall._board import Place, is_private
from packcall._data._arrays import holds_strings
from packcall._data._images import implied_normalization, layout_of
from packcall._data._inputs import (
    Given,
    Givens,
    Input,
    any_raw,
    check_files,
    load_inputs,
    random_inputs,
)
from packcall._data._labels import Labels, PackedLabels
from packcall._data._preparation import RESIZES, Preparation, raw_type
from packcall._tasks._task import Evidence
from packcall.ffi import Device
from packcall.ffi._mapped import sha256
from packcall.results._document import InputFacts, ModelFacts
from packcall.rpc._arguments import check_seconds
from packcall.rpc._runner._jobs import SESSION_TIMEOUT, absolute, path_or_bytes
from packcall.runtime import _formats, _targets
from packcall.runtime._measure._sustained import MAX_RATE, MAX_SECS, MAX_STREAMS
from packcall.runtime._measure._timing import Plan
from packcall.runtime._model import MAX_THREADS, Signature, Source, plain_shapes, positions
from packcall.runtime._model._graph import Graph
from packcall.runtime._model._metadata import Normalization

#: The keywords of every verb that loads a model, and of those that time it.
LOADING = (
    *("target", "delegate", "delegate_option", "threads", "engine", "signature", "shape"),
    *("mean", "std", "resize", "bgr", "like", "raw", "xnnpack"),
)
TIMING = *Plan.__struct_fields__, "duration", "rate", "streams", "beside", "cpus", "tag"
SCORING = "labels", "label_column", "label_offset", "limit"

DURATION = 10.0  # Of a sustained load that is given only a rate, streams or other models.

_PLAN = Plan()
_MAX_TAG = 200
_MAX_CORE = 4095


@dataclass(frozen=True)
class Job:
    """Making one checks its arguments and opens no file, so a batch is cheap to hold and send."""

    model: StrPath | bytes
    inputs: Sequence[Given] | Mapping[Any, Given] = field(default=(), hash=False)
    threads: int = 1
    engine: str = "auto"
    signature: str | None = None
    shapes: Mapping[int | str, Sequence[int]] = field(default_factory=dict, hash=False)
    runs: int = _PLAN.runs
    warmup: int = _PLAN.warmup
    max_secs: float = _PLAN.max_secs
    profile: bool = False
    session_timeout: float = SESSION_TIMEOUT
    target: str = "cpu"
    delegate: StrPath | None = None
    delegate_options: Mapping[str, object] = field(default_factory=dict, hash=False)
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    resize: str | None = None
    bgr: bool = False
    like: StrPath | None = None
    raw: Any = None
    xnnpack: bool = True
    duration: float | None = None
    rate: float | None = None
    streams: int | None = None
    beside: Any = ()  # It becomes pairs of another model and its rate.
    cpus: Sequence[int] | str | None = None
    tag: str | None = None
    data: Any = None  # A labelled set to evaluate on as well, with the options below.
    evaluate: bool = True  # If not, the set gives only an input to time.
    labels: Any = None
    label_column: str | int | None = None
    label_offset: int | None = None
    limit: int | None = None

    def __post_init__(self) -> None:
        target = self._target()
        vars(self).update(
            delegate=target.delegate,
            delegate_options=dict(self.delegate_options or {}),
            threads=integer("threads", self.threads, 1, MAX_THREADS),
            shapes={key: tuple(sizes) for key, sizes in plain_shapes(self.shapes).items()},
            runs=integer("runs", self.runs),
            warmup=integer("warmup", self.warmup),
            max_secs=check_seconds("max_secs", self.max_secs),
            profile=bool(self.profile),
            session_timeout=check_seconds("session_timeout", self.session_timeout),
            mean=None if self.mean is None else _arguments.floats(self.mean),
            std=None if self.std is None else _arguments.floats(self.std),
            bgr=_arguments.switch("bgr", self.bgr),
            like=None if self.like is None else absolute(self.like),
            xnnpack=_arguments.switch("xnnpack", self.xnnpack),
            cpus=None if self.cpus is None else _cores(self.cpus),
        )
        self._plan()
        self._check_load()
        if not (self.tag is None or (isinstance(self.tag, str) and 0 < len(self.tag) <= _MAX_TAG)):
            raise ValueError(f"tag is 1 to {_MAX_TAG} characters of text, not {self.tag!r}")
        if self.resize not in (None, *RESIZES):
            raise ValueError(f"resize must be one of {', '.join(RESIZES)}, not {self.resize!r}")
        if (self._preparation() != Preparation() or self.like) and not (self.inputs or self.data):
            raise ValueError("--mean, --std and the like apply only to an image or other INPUT")
        for name in self._evaluation() if self.data is None else ():
            raise ValueError(f"{_arguments.flag(name)} applies only with --data")
        if self.engine not in (engines := ("auto", *_formats.ENGINES)):
            raise ValueError(f"engine must be one of {', '.join(engines)}, not {self.engine!r}")
        if not (self.signature is None or isinstance(self.signature, str)):
            raise TypeError(f"signature is a str or None, not {self.signature!r}")
        if self.profile and self.engine == "interpreter":
            raise ValueError("a profile needs the native engine, not the interpreter")
        if self.profile and not target.on_cpu:
            raise ValueError(
                "a profile cannot see inside an Edge TPU or another delegate, or a GPU"
            )
        target.check_engine(self.engine)

    def _check_load(self) -> None:
        """A job with a `duration` is a sustained load."""
        rate = None if self.rate is None else _positive("rate", self.rate, MAX_RATE)
        beside = tuple(_companion(each, rate) for each in _companions(self.beside))
        if self.duration is None and rate is None and self.streams is None and not beside:
            return
        if self.runs != _PLAN.runs:
            raise ValueError("a sustained load lasts for --duration, so --runs does not apply")
        duration = DURATION if self.duration is None else self.duration
        streams = integer("streams", 1 if self.streams is None else self.streams, 1, MAX_STREAMS)
        if streams + len(beside) > MAX_STREAMS:
            raise ValueError(f"a load has at most {MAX_STREAMS} streams, over all of its models")
        vars(self).update(
            duration=_positive("duration", duration, MAX_SECS),
            rate=rate,
            streams=streams,
            beside=beside,
        )

    def _target(self) -> _targets.Target:
        return _targets.parse(self.target, self.delegate, self.delegate_options)

    def _plan(self) -> Plan:
        return Plan(self.runs, self.warmup, self.max_secs, self.profile)

    def _preparation(self) -> Preparation:
        given = {name: value for name in ("mean", "std") if (value := getattr(self, name))}
        with usage("--raw"):
            raw = None if self.raw is None else raw_type(self.raw)
        return Preparation(Normalization(**given) if given else None, self.resize, self.bgr, raw)

    def _evaluation(self) -> dict[str, Any]:
        """The keywords of `evaluate` that go with `data`."""
        return {name: value for name in SCORING if (value := getattr(self, name)) is not None}


def _positive(name: str, value: object, most: int) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not 0 < float(value) <= most:
        raise ValueError(f"{name} must be above 0, and at most {most:,}, not {value}")
    return float(value)


def _cores(value: Any) -> tuple[int, ...]:
    with usage("--cpus"):
        return tuple(sorted(set(_arguments.ranges("a core", value, 0, _MAX_CORE))))


def _companions(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.items())
    is_pair = isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], numbers.Real)
    return [value] if is_pair else _arguments.as_list(value)


def _companion(value: Any, usual_rate: float | None) -> tuple[str | bytes, float | None]:
    """Read a model, "MODEL@FPS", or a pair of a model and its rate."""
    model, rate = value if isinstance(value, (tuple, list)) else (value, usual_rate)
    if isinstance(value, str) and "@" in value and not os.path.exists(value):
        model, _, text = value.rpartition("@")
        with usage(f"--beside {value!r} is neither a file nor MODEL@FPS"):
            rate = float(text)
    model = path_or_bytes("a model beside", model)
    return model, None if rate is None else _positive("a rate", rate, MAX_RATE)


def job_from(model: Any, inputs: Any, where: Place, options: dict[str, Any]) -> Job:
    """Make a job from a verb's keywords, which are named as the flags are."""
    given = take(dict(options), options)
    with usage("--shape"):
        shapes = _arguments.shapes(given.pop("shape", None))
    with usage("--delegate-option"):
        settings = _arguments.settings(given.pop("delegate_option", None))
    # The private worker has a folder of its own. A bare name may be one for the loader to find.
    library = os.fspath(given.get("delegate", ""))
    if is_private(where) and (os.sep in library or os.path.isfile(library)):
        given["delegate"] = os.path.abspath(library)
    with usage():
        return Job(model, inputs, shapes=shapes, delegate_options=settings, **given)


def one_run(inputs: Sequence[Any]) -> Any:
    """A verb takes the inputs of a run one by one, in a list, or in a dict by name."""
    is_collection = len(inputs) == 1 and isinstance(inputs[0], (list, tuple, Mapping))
    return inputs[0] if is_collection else inputs


def _joint_digest(*contents: bytes) -> str:
    digest = hashlib.sha256()
    for content in contents:
        digest.update(content)
    return digest.hexdigest()


class ModelFile:
    """A model on this machine. A bad one is refused here, before any board is asked for."""

    def __init__(self, source: Source) -> None:
        self.source = _formats.read(source, may_map=True)
        content = self.source.content
        self.info = runtime.inspect(self.source)
        self.format = _formats.format_of(content)
        self.metadata = self.format.metadata(content)
        self.labels = PackedLabels(self.metadata)
        name, files = Path(self.source.name).name, [each for _, each in self.source.files]
        digest = _joint_digest(content, *files) if files else sha256(content)
        self.facts = ModelFacts(name, self.source.size, digest, self.format.name)

    def preparations(self, infos: Sequence[runtime.TensorInfo]) -> dict[str, Preparation]:
        """What the model states for each input, by its name."""
        usual = Preparation()
        if task := self.labels.ultralytics_task:
            resize = "crop" if task == "classify" else "letterbox"
            usual = Preparation(Normalization((0,), (255,)), resize)
        stated = self.metadata.normalizations
        return {
            each.name: replace(usual, normalization=stated.get(each.name, usual.normalization))
            for each in infos
        }

    def evidence(
        self,
        outputs: Sequence[runtime.TensorInfo],
        arrays: Sequence[Any] = (),
        inputs: Sequence[Input] = (),
        labels: Labels | None = None,
        task: str | None = None,
    ) -> Evidence:
        """What there is to tell the model's task by, after a run on `inputs` gave `arrays`."""
        image = None
        for each in (x for x in inputs[::-1] if x.frame or x.array.ndim == 4):
            with contextlib.suppress(ValueError):
                layout = layout_of(runtime.TensorInfo("", each.array.shape, each.array.dtype, 0, 0))
                image = layout.width, layout.height
        return Evidence(outputs, arrays, image, self.metadata, self.labels, labels, task)


class Workload:
    """A job whose model has been read, and that needs only a device."""

    def __init__(self, job: Job) -> None:
        self.job, self.file = job, ModelFile(job.model)
        self.asked, self.stated = job._preparation(), self.file.preparations(self.ports().inputs)
        if job.like:
            self._borrow(ModelFile(job.like))
        self.companions: list[Workload] = []
        self.fixed: Sequence[Any] = ()  # The inputs that go with each sample of a data set.
        self._read: tuple[Givens, object, list[Input]] | None = None

    def _borrow(self, twin: ModelFile) -> None:
        """Take what another model states of its first input, or else what its quantisation does."""
        first = twin.info.inputs[0]
        stated = twin.preparations([first])[first.name]
        if not (stated.normalization or (first.scale and first.dtype.itemsize == 1)):
            raise ValueError(f"--like: {twin.facts.name} neither states a mean nor has 8-bit input")
        normalization = stated.normalization or implied_normalization(first)
        self.stated = dict.fromkeys(self.stated, replace(stated, normalization=normalization))

    def ports(self) -> Signature:
        """The inputs and outputs as the file declares them, with the job's shapes put in."""
        job, info = self.job, self.file.info
        ports = info if job.signature is None else info.signatures.get(job.signature)
        if ports is None:
            keys = ", ".join(map(repr, info.signatures)) or "none"
            name = self.file.facts.name
            raise ValueError(f"{name} has no signature {job.signature!r}. It has {keys}.")
        inputs = list(ports.inputs)
        known: dict[Any, int] = {**{i: i for i in range(len(inputs))}, **positions(inputs)}
        for key, shape in job.shapes.items():
            if key not in known:
                listed = ", ".join(map(str, inputs))
                raise ValueError(f"the model has no input {key!r}. Its inputs are {listed}.")
            inputs[known[key]] = inputs[known[key]]._replace(shape=tuple(shape), dynamic_axes=())
        return Signature(tuple(inputs), ports.outputs)

    def checked(
        self, output: str | None = None, given: Givens = (), is_sample: bool = False
    ) -> Workload:
        """Refuse all that can be seen to be wrong without a board. This reads the inputs.

        Those are `given`, or else the job's. One that `is_sample` of many may be unreadable.
        """
        self.job._target().check_model(self.file.source.name, self.file.info)
        infos = self.ports().inputs
        if given := given or self.job.inputs:
            check_files(infos, given, output)
            # A dynamic batch takes its stored size. That is 1 but for a rare model, whose raw
            # files would be refused here.
            sized = [info._replace(shape=tuple(map(abs, info.shape))) for info in infos]
            sure = not is_sample and (sized == list(infos) or not any_raw(given))
            known = all(holds_strings(x) or not isinstance(x.dtype, str) for x in infos)
            if sure and known and not any(-1 in info.shape[1:] for info in infos):
                self.inputs_for(sized, given)
        self.companions = [self._companion(*each) for each in self.job.beside]
        return self

    def _companion(self, model: str | bytes, rate: float | None) -> Workload:
        """Another model has random inputs, and takes this one's target if it is made for that."""
        job = self.job
        other = Workload(Job(model, threads=job.threads, xnnpack=job.xnnpack, rate=rate))
        if other.file.info.edge_tpu == self.file.info.edge_tpu:
            placing = "target", "delegate", "delegate_options"
            other.job = replace(other.job, **{name: getattr(job, name) for name in placing})
        elif other.file.info.edge_tpu:
            other.job = replace(other.job, target="edge_tpu")
        return other.checked()

    def graph(self, purpose: str) -> Graph:
        graph = _formats.graph(self.file.source, self.job.signature, needed=True)
        if not graph or self.file.info.edge_tpu:
            raise ValueError(f"{purpose} cannot see inside {self.file.facts.name}: it is compiled")
        return graph

    def create(self, dev: Device, extra_outputs: Sequence[str] = ()) -> runtime.Model:
        """The model alone, without values for its inputs."""
        names = "target", "threads", "engine", "signature", "shapes", "delegate", "delegate_options"
        options = {name: getattr(self.job, name) for name in (*names, "xnnpack")}
        return runtime.load(self.file.source, dev, extra_outputs=extra_outputs, **options)

    def load(self, dev: Device) -> Loaded:
        model = self.create(dev)
        return Loaded(self.job, self.file, model, self.inputs_for(model.inputs, self.job.inputs))

    def inputs_for(self, infos: Sequence[runtime.TensorInfo], given: Givens) -> list[Input]:
        """What was read last is kept, since a pipe can be read only once."""
        if not given:
            return random_inputs(infos)
        key = [(info.shape, info.dtype) for info in infos]
        if not (self._read and self._read[0] is given and self._read[1] == key):
            self._read = given, key, load_inputs(infos, given, self.asked, self.stated)
        return self._read[2]


class Loaded(NamedTuple):
    """A job on a device, with a value for each input. The model has not run yet."""

    job: Job
    file: ModelFile
    model: runtime.Model
    inputs: list[Input]

    def warnings(self) -> list[str]:
        """The reasons, if any, to think that a file is not what the user meant."""
        found = [*self.file.labels.warnings, *(each.warning for each in self.inputs)]
        return list(dict.fromkeys(filter(None, found)))

    def input_facts(self) -> list[InputFacts]:
        return [
            InputFacts(
                info.name, info.signature_name, each.array.shape, str(info.dtype), each.source
            )
            for info, each in zip(self.model.inputs, self.inputs)
        ]
