"""`Job`: the one description of a model, how to load it, what to feed it and how to time it."""

from __future__ import annotations

import numbers
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from packcall import _arguments
from packcall._arguments import StrPath, integer, take, usage
from packcall._board import Place, is_private
from packcall._data._given import Given
from packcall._data._preparation import RESIZES, Preparation, raw_type
from packcall.rpc._arguments import check_seconds
from packcall.rpc._runner._jobs import SESSION_TIMEOUT, absolute, path_or_bytes
from packcall.runtime import _formats, _targets
from packcall.runtime._measure._sustained import MAX_RATE, MAX_SECS, MAX_STREAMS
from packcall.runtime._measure._timing import Plan
from packcall.runtime._model import MAX_THREADS, plain_shapes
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
        for name in SCORING:
            if self.data is None and getattr(self, name) is not None:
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
