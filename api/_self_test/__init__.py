"""`doctor --self-test`: small models on each of a board's targets, and a report that can be shared.

tools/modelgen/self_test.py makes the models, and computes their outputs with NumPy.
"""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from packcall import runtime
from packcall._arguments import Progress
from packcall.ffi import Device, DeviceUnavailableError, Error, ModelError
from packcall.results._setup import SelfTest, Trial
from packcall.rpc._client._session import Session
from packcall.rpc._errors import RPCError
from packcall.runtime._doctor._finding import FAULT, OK, SKIPPED
from packcall.runtime._formats import FIRST_FORMAT
from packcall.runtime._targets import parse

_FOLDER = Path(__file__).parent
_THREADS = 4
_CALLS_EACH = 5
_INT8_STEPS = 3  # Each of the three layers rounds.
_FLOAT_ERROR, _HALF_FLOAT_ERROR = 1e-4, 2e-2  # An accelerator may compute in float16.
_NEEDS_A_MODEL = "It runs only models that were compiled for it. Give one as MODEL."


class _Sample(NamedTuple):
    name: str
    format: str
    content: bytes
    inputs: Sequence[Sequence[NDArray[Any]]]  # Each thread has its own.
    outputs: Sequence[NDArray[Any]] = ()  # These are unknown for the user's model.
    tolerance: float = 0


class _WrongError(Exception):
    """Its message has only our own words and numbers, so the report may quote it."""


def targets(session: Session) -> list[str]:
    """The CPU, and each of the devices that the board lists and a model can be put on."""
    found = ["cpu"]
    for kind, index, name, _ in session._peer.devices():
        found += list(filter(_is_target, [f"{kind}:{name}", f"{kind}:{index}"]))[:1]
    return found


def run(session: Session, compiled: bytes, progress: Progress) -> SelfTest:
    """`compiled` is the user's model for an Edge TPU, or is empty."""
    setting = session.get_function("packcall.conditions.setting")()
    facts = session.get_function("packcall.board_facts")()
    hardware = "board_model", "chip", "cpu", "cores"
    board = {name: str(setting[name]) for name in hardware if setting.get(name)}
    board |= {"machine": facts["machine"], "binding": facts["backend"], **setting["versions"]}
    # A kernel's builder may have put a name after its version.
    board["kernel"] = board["kernel"].partition("-")[0].partition("+")[0]
    if library := _answer(session, "doctor.libedgetpu"):
        board["libedgetpu"] = library
    trials: list[Trial] = []
    for trial in _trials(session, compiled, min(setting["cores"], _THREADS), progress):
        trials.append(trial)
        if trial.status == FAULT and _has_ended(session):
            break
    return SelfTest(board, trials)


def _trials(session: Session, compiled: bytes, threads: int, progress: Progress) -> Iterator[Trial]:
    """Other runtimes and the GPU come last, as merely looking for one may end the worker."""
    samples = list(_built_in())
    usual = [each for each in samples if each.format == FIRST_FORMAT]
    for target in targets(session):
        progress(f"Testing {target}", 0, None)
        if target == "cpu":
            yield from _on_cpu(session.cpu(), usual, threads)
        else:
            yield _on_tpu(session.cpu(), target, compiled)
    progress("Looking for other runtimes and a GPU", 0, None)
    further = [("cpu", each) for each in samples if each.format != FIRST_FORMAT]
    further += [("gpu:0", each) for each in samples if each.name == "float32"]
    for target, sample in further:
        try:
            if target != "cpu":
                yield from _on_gpu(session, sample)
            elif _answer(session, f"{sample.format}.open_runtime"):
                yield _try(session.cpu(), target, sample, threads=threads)
        except Error as error:
            trial = Trial(target, sample.name, FAULT, runtime=sample.format)
            yield _failed(trial, "starting", error)


def _answer(session: Session, function: str, *args: object) -> Any:
    """Call a function, or return None if the board lacks the runtime or device that it is about."""
    try:
        return session.get_function(f"packcall.{function}")(*args)
    except (DeviceUnavailableError, ModelError, ValueError):
        return None


def _has_ended(session: Session) -> bool:
    try:
        session.get_function("packcall.board_facts")()
    except RPCError:
        return True
    return False


def _is_target(text: str) -> bool:
    try:
        parse(text)
    except ValueError:
        return False
    return True


def _on_cpu(dev: Device, samples: Sequence[_Sample], threads: int) -> Iterator[Trial]:
    for sample in samples:
        yield (first := _try(dev, "cpu", sample, "auto", threads))
        if first.engine != "interpreter":
            yield _try(dev, "cpu", sample, "interpreter", threads)


def _on_tpu(dev: Device, target: str, compiled: bytes) -> Trial:
    if not compiled:
        return Trial(target, "", SKIPPED, problem=_NEEDS_A_MODEL)
    ports = runtime.inspect(compiled).inputs
    frames = [[np.full(x.shape, n, x.dtype) for x in ports] for n in range(_THREADS)]
    return _try(dev, target, _Sample("MODEL", FIRST_FORMAT, compiled, frames))


def _on_gpu(session: Session, sample: _Sample) -> Iterator[Trial]:
    """Each runtime has a way of its own to the GPU, which it may or may not find."""
    if gpu := _answer(session, f"{sample.format}.gpu", 0):
        trial = _try(session.cpu(), "gpu:0", sample._replace(tolerance=_HALF_FLOAT_ERROR))
        _, _, is_software = gpu
        trial.target += " (software)" if is_software else ""
        yield trial


def _built_in() -> Iterator[_Sample]:
    with np.load(_FOLDER / "cases.npz") as cases:
        images, step, outputs = cases["images"], float(cases["step"]), cases["outputs"]
    floats = (images * step).astype(np.float32), outputs, _FLOAT_ERROR
    files = {
        "float32.tflite": floats,
        "int8.tflite": (images, outputs / step, _INT8_STEPS),
        "float32.onnx": floats,
    }
    for file, (xs, ys, error) in files.items():
        name, kind = file.split(".")
        content = (_FOLDER / file).read_bytes()
        yield _Sample(name, kind, content, [[x[None]] for x in xs], list(ys), error)


def _try(
    dev: Device, target: str, sample: _Sample, engine: str = "auto", threads: int = 1
) -> Trial:
    trial, stage = Trial(target, sample.name, OK, runtime=sample.format), "loading"
    try:
        model = runtime.load(sample.content, dev, target=target, engine=engine, threads=threads)
        trial.engine, trial.runtime, stage = model.engine, model.engine_version, "outputs"
        alone = [model(*inputs) for inputs in sample.inputs]
        _check_outputs(sample, alone)
        stage = "threads"
        _check_threads(model, sample, alone)
        stage = "timing"
        trial.median_ms = _check_timing(model, dev)
    except _WrongError as wrong:
        trial.status, trial.problem = FAULT, f"{stage}: {wrong}"
    except (Error, RPCError, ValueError, MemoryError, OSError) as error:
        return _failed(trial, stage, error)
    return trial


def _failed(trial: Trial, stage: str, error: Exception) -> Trial:
    problem = f"{stage}: {type(error).__name__}"
    return replace(trial, status=FAULT, problem=problem, detail=str(error))


def _check_outputs(sample: _Sample, results: Sequence[runtime.Outputs]) -> None:
    for result, expected in zip(results, sample.outputs):
        error = float(np.abs(result[0] - expected).max())
        if not error <= sample.tolerance:
            raise _WrongError(f"off by {error:.3g}, where {sample.tolerance:g} is allowed")


def _check_threads(model: runtime.Model, sample: _Sample, alone: Sequence[runtime.Outputs]) -> None:
    """Threads that share the model must each get what their input gave with no other running."""

    def agrees(inputs: Sequence[NDArray[Any]], expected: runtime.Outputs) -> bool:
        runs = (model(*inputs) for _ in range(1 if model.stateful else _CALLS_EACH))
        return all(model.stateful or all(map(np.array_equal, each, expected)) for each in runs)

    with ThreadPoolExecutor(_THREADS) as pool:
        if not all(pool.map(agrees, sample.inputs, alone)):
            raise _WrongError("an input gave another output while other threads ran")


def _check_timing(model: runtime.Model, dev: Device) -> float:
    """The board's clock must advance, and count no more time than passed on this machine's."""
    number = 5
    start = time.perf_counter()
    seconds = model.module.time_evaluator("invoke", dev, number=number, repeat=9)().results
    passed, counted = time.perf_counter() - start, math.fsum(seconds) * number
    if not (min(seconds) > 0 and counted <= passed * 1.05):
        raise _WrongError(f"the board counted {counted:.3g} s while {passed:.3g} s passed")
    return float(statistics.median(seconds)) * 1000
