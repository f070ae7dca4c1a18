"""What a job does: first all that needs no board, then the rest, on each board that it gets."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Optional

import msgspec
import numpy as np

from packcall import _job
from packcall._bench import benchmark
from packcall._data._inputs import random_inputs
from packcall._result import Plan
from packcall.ffi import Timings, tensor
from packcall.rpc._client._session import Session
from packcall.rpc._runner._jobs import Job, LibraryJob, ModelJob
from packcall.runtime._measure._conditions import Watch
from packcall.runtime._measure._warnings import measurement_warnings
from packcall.runtime.tflite import TensorInfo

Document = Optional[dict[str, Any]]
Measured = tuple[Timings, Document, Document, list[str]]  # The last fields of a JobResult.

_LIBRARY_MARKS = b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe"  # Linux, then macOS.


def prepare(job: Job) -> Callable[[Session], Measured]:
    """Read and check the job's files. Return the function that does the rest."""
    return _prepare_model(job) if isinstance(job, ModelJob) else _prepare_library(job)


def _prepare_model(job: ModelJob) -> Callable[[Session], Measured]:
    if isinstance(job.inputs, Mapping):
        files = [f"{name}={path}" for name, path in job.inputs.items()]
    else:
        files = [os.fspath(path) for path in job.inputs]
    shapes = {key: tuple(sizes) for key, sizes in job.shapes.items()}
    file = _job.ModelFile(job.model)
    placing = job.target, os.fspath(job.delegate) if job.delegate else None, job.delegate_options
    model = _job.Job(file, files, None, job.threads, job.engine, job.signature, shapes, *placing)
    model.check()
    return functools.partial(_time_model, model, job._plan())


def _time_model(model: _job.Job, plan: Plan, session: Session) -> Measured:
    result = benchmark(model.load(session.cpu(0)), plan)
    document = _as_json(result)
    timings = Timings(ms / 1e3 for ms in result.samples_ms)
    return timings, document, document["conditions"], document["warnings"]


def _as_json(value: object) -> Any:
    return msgspec.json.decode(msgspec.json.encode(value))


def _prepare_library(job: LibraryJob) -> Callable[[Session], Measured]:
    if isinstance(job.library, bytes):
        name, content = "library.so", job.library
    else:
        name, content = Path(job.library).name, Path(job.library).read_bytes()
    if not content.startswith(_LIBRARY_MARKS):
        called = "the job's library" if isinstance(job.library, bytes) else job.library
        raise OSError(f"cannot load {called}: it is not a shared library")
    specs = [each for each in job.args if isinstance(each, tuple)]
    filled = iter(random_inputs([TensorInfo("", at, np.dtype(of), 0, 0) for at, of in specs]))
    args = [next(filled).array if isinstance(each, tuple) else each for each in job.args]
    return functools.partial(_time_function, job, name, content, args)


def _time_function(
    job: LibraryJob, name: str, content: bytes, args: list[Any], session: Session
) -> Measured:
    dev = session.cpu(0)
    session.upload(content, name)
    timer = session.load_module(name).time_evaluator(
        job.function, dev, job.number, job.repeat, job.min_repeat_ms
    )
    values = [tensor(each, dev) if isinstance(each, np.ndarray) else each for each in args]
    watch = Watch(dev._host)
    timings = timer(*values)
    conditions = watch.stop()
    warnings = list(
        measurement_warnings(conditions, [seconds * 1e3 for seconds in timings.results])
    )
    return timings, None, _as_json(conditions), warnings
