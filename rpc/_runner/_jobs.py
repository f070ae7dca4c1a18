"""Jobs and their results, as plain data.

Making a job checks its arguments and opens no file, so a long batch is cheap to hold and to send.
"""

from __future__ import annotations

import numbers
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Union

import numpy as np

from packcall._result import Plan
from packcall.ffi import Timings, _timing
from packcall.ffi._registry import check_name
from packcall.ffi._scalars import DataType
from packcall.rpc._arguments import StrPath, check_seconds
from packcall.runtime import _targets
from packcall.runtime._formats import ENGINES
from packcall.runtime._model import MAX_THREADS
from packcall.runtime._model._model import plain_shapes

_PLAN = Plan()
_ENGINES = "auto", *ENGINES
_SESSION_TIMEOUT = 600


@dataclass(frozen=True)
class ModelJob:
    """Time a TFLite model as `packcall bench` does, whose options these are.

    `model` is a path or bytes. `inputs` has a file for each input, in order or by name; without
    any, the inputs are random. The job may hold a board for `session_timeout` seconds.
    """

    model: StrPath | bytes
    inputs: Sequence[StrPath] | Mapping[str, StrPath] = field(default=(), hash=False)
    threads: int = 1
    engine: str = "auto"
    signature: str | None = None
    shapes: Mapping[int | str, Sequence[int]] = field(default_factory=dict, hash=False)
    runs: int = _PLAN.runs
    warmup: int = _PLAN.warmup
    max_secs: float = _PLAN.max_secs
    profile: bool = False
    session_timeout: float = _SESSION_TIMEOUT
    target: str = "cpu"
    delegate: StrPath | None = None
    delegate_options: Mapping[str, object] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        request = _targets.parse(self.target, self.delegate, self.delegate_options)
        vars(self).update(
            delegate=request.delegate,
            delegate_options=dict(self.delegate_options or {}),
            model=_file("model", self.model),
            inputs=_input_files(self.inputs),
            threads=_integer("threads", self.threads),
            shapes={key: tuple(sizes) for key, sizes in plain_shapes(self.shapes).items()},
            runs=_integer("runs", self.runs),
            warmup=_integer("warmup", self.warmup),
            max_secs=check_seconds("max_secs", self.max_secs),
            profile=bool(self.profile),
            session_timeout=check_seconds("session_timeout", self.session_timeout),
        )
        self._plan()
        if not 1 <= self.threads <= MAX_THREADS:
            raise ValueError(f"threads must be from 1 to {MAX_THREADS}, not {self.threads}")
        if self.engine not in _ENGINES:
            raise ValueError(f"engine must be one of {', '.join(_ENGINES)}, not {self.engine!r}")
        if not (self.signature is None or isinstance(self.signature, str)):
            raise TypeError(f"signature is a str or None, not {self.signature!r}")
        if self.profile and self.engine == "interpreter":
            raise ValueError("a profile needs the native engine: leave out engine='interpreter'")
        if self.profile and not request.on_cpu:
            raise ValueError("a profile cannot see inside an Edge TPU or another delegate")
        request.check_engine(self.engine)

    def __repr__(self) -> str:
        return f"<packcall.rpc.ModelJob {_describe(self.model)}, threads={self.threads}>"

    def _plan(self) -> Plan:
        return Plan(self.runs, self.warmup, self.max_secs, self.profile)


@dataclass(frozen=True)
class LibraryJob:
    """Time a function of a shared library, as `Module.time_evaluator` does.

    `library` is a path or bytes. Each of `args` is a `(shape, dtype)` pair, which stands for a
    tensor of random values, or else a number, a bool, a str, bytes or None, passed as it is.
    The job may hold a board for `session_timeout` seconds.
    """

    library: StrPath | bytes
    function: str
    args: Sequence[Any] = ()
    number: int = 10
    repeat: int = 3
    min_repeat_ms: float = 0
    session_timeout: float = _SESSION_TIMEOUT

    def __post_init__(self) -> None:
        check_name(self.function)
        if not isinstance(self.args, (list, tuple)):
            raise TypeError(f"args is a list, such as [((2, 3), 'float32'), 1], not {self.args!r}")
        _timing.Plan(self.number, self.repeat, min_repeat_ms=self.min_repeat_ms).checked()
        vars(self).update(
            library=_file("library", self.library),
            args=tuple(_argument(*each) for each in enumerate(self.args)),
            session_timeout=check_seconds("session_timeout", self.session_timeout),
        )

    def __repr__(self) -> str:
        return f"<packcall.rpc.LibraryJob {self.function!r} of {_describe(self.library)}>"


Job = Union[ModelJob, LibraryJob]


@dataclass(frozen=True, eq=False)
class JobResult:
    """What a job measured.

    Attributes:
        board: The name of the board that ran it to the end.
        attempts: How many boards it took: 1, and one more for each that was lost.
        timings: In seconds. There is a figure for each run of a model, or repeat of a function.
        document: For a model, what `packcall bench --json` prints. For a library, None.
        conditions: The state of the board around the timing, as in that document.
        warnings: The reasons, if any, to doubt the timings.
    """

    board: str
    attempts: int
    timings: Timings = field(repr=False)
    document: dict[str, Any] | None = field(default=None, repr=False)
    conditions: dict[str, Any] | None = field(default=None, repr=False)
    warnings: Sequence[str] = field(default=(), repr=False)


for _public in ModelJob, LibraryJob, JobResult:
    _public.__module__ = "packcall.rpc"  # Stored pickles then outlive this file's name.


def _file(name: str, source: object) -> str | bytes:
    """A path is made absolute, as the job may be run from another folder."""
    if isinstance(source, (bytes, bytearray, memoryview)):
        return bytes(source)
    if not isinstance(source, (str, os.PathLike)):
        raise TypeError(f"{name} is a path or bytes, not {type(source).__name__}")
    return _absolute(source)


def _absolute(path: StrPath) -> str:
    path = os.fsdecode(path)
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)


def _describe(source: StrPath | bytes) -> str:
    return f"{len(source):,} bytes" if isinstance(source, bytes) else os.fspath(source)


def _input_files(inputs: Any) -> tuple[str, ...] | dict[str, str]:
    files = list(inputs.values()) if isinstance(inputs, Mapping) else inputs
    if not isinstance(files, (list, tuple)) or not all(
        isinstance(file, (str, os.PathLike)) for file in files
    ):
        raise TypeError("inputs is a list of paths, or a dict of them by the input's name")
    paths = tuple(map(_absolute, files))
    return dict(zip(inputs, paths)) if isinstance(inputs, Mapping) else paths


def _integer(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an int, not {value!r}")
    return int(value)


def _argument(position: int, value: Any) -> Any:
    if isinstance(value, (np.number, np.bool_)):
        value = value.item()
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise ValueError(f"argument {position} does not fit in 64 bits with a sign: {value}")
    if value is None or isinstance(value, (int, float, str, bytes)):
        return value
    try:
        sizes, dtype = value if isinstance(value, (list, tuple)) else ()
        shape = tuple(map(operator.index, sizes if isinstance(sizes, Iterable) else [sizes]))
    except (TypeError, ValueError):
        raise TypeError(
            f"argument {position} is {value!r}. Give a scalar, or a tensor's shape and dtype, "
            "such as ((2, 3), 'float32')."
        ) from None
    if any(size < 0 for size in shape):
        raise ValueError(f"argument {position} has a size below zero: {shape}")
    try:
        return shape, np.dtype(DataType(dtype)).name
    except TypeError as error:
        raise TypeError(f"argument {position}: {error}") from None
