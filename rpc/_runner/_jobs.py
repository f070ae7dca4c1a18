"""Jobs and their results, as plain data.

Making a job checks its arguments and opens no file, so a long batch is cheap to hold and to send.
"""

from __future__ import annotations

import abc
import functools
import operator
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Optional

import msgspec
import numpy as np

from packcall.ffi import Timings, _timing, tensor
from packcall.ffi._registry import check_name
from packcall.ffi._scalars import DataType
from packcall.rpc._arguments import StrPath, check_seconds
from packcall.rpc._client._session import Session

SESSION_TIMEOUT = 600

_Document = Optional[dict[str, Any]]
Measured = tuple[Timings, _Document, _Document, list[str]]  # The last fields of a JobResult.

_LIBRARY_MARKS = b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe"  # Linux, then macOS.


class Job(abc.ABC):
    """All that a runner knows of its work."""

    session_timeout: float

    @abc.abstractmethod
    def _prepare(self) -> Callable[[Session], Measured]:
        """Read and check the job's files, and return what does the rest, on each board it gets."""


@dataclass(frozen=True)
class LibraryJob(Job):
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
    session_timeout: float = SESSION_TIMEOUT

    def __post_init__(self) -> None:
        check_name(self.function)
        if not isinstance(self.args, (list, tuple)):
            raise TypeError(f"args is a list, such as [((2, 3), 'float32'), 1], not {self.args!r}")
        _timing.Plan(self.number, self.repeat, min_repeat_ms=self.min_repeat_ms).checked()
        vars(self).update(
            library=path_or_bytes("library", self.library),
            args=tuple(_argument(*each) for each in enumerate(self.args)),
            session_timeout=check_seconds("session_timeout", self.session_timeout),
        )

    def __repr__(self) -> str:
        return f"<packcall.rpc.LibraryJob {self.function!r} of {describe(self.library)}>"

    def _prepare(self) -> Callable[[Session], Measured]:
        from packcall.runtime._measure._timing import random_array  # Servers have no use for it.

        if isinstance(self.library, bytes):
            name, content = "library.so", self.library
        else:
            name, content = Path(self.library).name, Path(self.library).read_bytes()
        if not content.startswith(_LIBRARY_MARKS):
            called = "the job's library" if isinstance(self.library, bytes) else self.library
            raise OSError(f"cannot load {called}: it is not a shared library")
        rng = np.random.default_rng(0)
        args = [random_array(rng, *each) if isinstance(each, tuple) else each for each in self.args]
        return functools.partial(self._time, name, content, args)

    def _time(self, name: str, content: bytes, args: list[Any], session: Session) -> Measured:
        from packcall.runtime._measure._conditions import Watch
        from packcall.runtime._measure._warnings import measurement_warnings

        dev = session.cpu(0)
        session.upload(content, name)
        timer = session.load_module(name).time_evaluator(
            self.function, dev, self.number, self.repeat, self.min_repeat_ms
        )
        values = [tensor(each, dev) if isinstance(each, np.ndarray) else each for each in args]
        watch = Watch(dev._host)
        timings = timer(*values)
        conditions = watch.stop()
        warnings = measurement_warnings(conditions, [seconds * 1e3 for seconds in timings.results])
        return timings, None, msgspec.to_builtins(conditions), list(warnings)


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


def path_or_bytes(name: str, source: object) -> str | bytes:
    """A path is made absolute, as the job may be run from another folder."""
    if isinstance(source, (bytes, bytearray, memoryview)):
        return bytes(source)
    if not isinstance(source, (str, os.PathLike)):
        raise TypeError(f"{name} is a path or bytes, not {type(source).__name__}")
    return absolute(source)


def absolute(path: StrPath) -> str:
    path = os.fsdecode(path)
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)


def describe(source: StrPath | bytes) -> str:
    return f"{len(source):,} bytes" if isinstance(source, bytes) else os.fspath(source)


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
