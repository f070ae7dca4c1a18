"""The one loop that takes cases through a model.

It leaves out what cannot be read, decodes ahead in threads, fills a fixed batch, resets state,
feeds outputs back, keeps several runs on their way, and has the board do the steps that save bytes.
"""

from __future__ import annotations

import functools
import itertools
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple, Optional

import numpy as np

from packcall._arguments import AmbiguityError, is_path
from packcall._data._arrays import from_real, holds_strings, real_values
from packcall._data._folders import Case
from packcall._data._given import position_of, values_of
from packcall._data._images import Frame
from packcall._data._inputs import Input, frame_of
from packcall.runtime import Model, Outputs, TensorInfo
from packcall.runtime._model._tensors import outputs_class
from packcall.runtime._steps import STAGE, Step

if TYPE_CHECKING:
    from numpy.typing import NDArray

_SHOWN = 5
_HOPELESS = 100  # If so many cases fail before any is read, the rest will too.
_SLOW_SECS = 0.001  # A case that takes longer to read is worth a thread.
_MOST_THREADS = 8
_LARGE_PICTURE = 1 << 14  # For fewer bytes, a step on the board costs more than it saves.

StepFor = Callable[[Optional[Frame]], Optional[Step]]


class Prepared(NamedTuple):
    position: int
    case: Case
    inputs: list[Input]


class Inference(NamedTuple):
    position: int
    case: Case
    inputs: list[Input]
    outputs: Any  # The model's `Outputs`, or what a step made of them.

    @property
    def frame(self) -> Frame | None:
        return frame_of(self.inputs)


class Skipped:
    """The cases that could not be used, and the files that were not made into cases."""

    def __init__(self, left_out: Sequence[str] = (), is_alone: bool = False) -> None:
        self.by_position: dict[int, str] = {}
        self._left_out, self._is_alone = left_out, is_alone

    @property
    def reasons(self) -> list[str]:
        return [*self.by_position.values(), *self._left_out]

    def add(self, position: int, case: Case, error: Exception) -> None:
        """Note a case's fault. That of the only case, or one of the whole job, is raised."""
        if self._is_alone or isinstance(error, AmbiguityError):
            raise error
        is_named = isinstance(error, OSError) and error.filename
        reason = f"{error.filename}: {error.strerror}" if is_named else str(error)  # type: ignore[attr-defined]
        is_clear = is_named or case.sample_name in reason
        self.by_position[position] = reason if is_clear else f"{case.name}: {reason}"

    def all_failed(self) -> ValueError:
        return ValueError(f"no input can be used. {next(iter(self.reasons), 'There are none.')}")

    def summary(self, used: int) -> str:
        shown = " ".join(f"{each.rstrip('.')}." for each in self.reasons[:_SHOWN])
        more = " --json has them all." if len(self.reasons) > _SHOWN else ""
        total = used + len(self.reasons)
        return f"{len(self.reasons)} of {total} inputs could not be used. {shown}{more}"


def prepare(
    cases: Iterable[Case],
    load: Callable[[Case], list[Input]],
    skipped: Skipped,
    ahead: bool = True,
    may_be_empty: bool = False,
) -> Iterator[Prepared]:
    """Yield each case that can be read, in order. If none can, raise, unless `may_be_empty`."""
    any_read = False
    for position, (case, read) in enumerate(_reading(cases, load, ahead)):
        if position in skipped.by_position:
            continue
        try:
            inputs = read()
        except (ValueError, OSError) as error:
            skipped.add(position, case, error)
            if position + 1 >= _HOPELESS and not any_read:
                break
        else:
            any_read = True
            yield Prepared(position, case, inputs)
    if not (any_read or may_be_empty):
        raise skipped.all_failed()


def _reading(
    cases: Iterable[Case], load: Callable[[Case], list[Input]], ahead: bool
) -> Iterator[tuple[Case, Callable[[], list[Input]]]]:
    """Yield each case with what gives its inputs. Threads read ahead if files prove slow."""
    secs, rest = deque([0.0] * 3, 3), iter(cases)

    def timed(case: Case) -> list[Input]:
        started = time.perf_counter()
        inputs = load(case)
        secs.append(time.perf_counter() - started if _is_files(case) else 0)
        return inputs

    for case in rest:
        yield case, functools.partial(timed, case)
        if ahead and sorted(secs)[1] > _SLOW_SECS:
            break
    else:
        return
    threads = min(os.cpu_count() or 1, _MOST_THREADS)
    waiting: deque[tuple[Case, Future[list[Input]] | None]] = deque()
    pool = ThreadPoolExecutor(threads, "packcall-reader")
    try:
        while True:
            for case in itertools.islice(rest, 2 * threads - len(waiting)):
                # A caller's own image may be among the cases twice, so it stays in this thread.
                waiting.append((case, pool.submit(load, case) if _is_files(case) else None))
            if not waiting:
                return
            case, future = waiting.popleft()
            yield case, future.result if future else functools.partial(load, case)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _is_files(case: Case) -> bool:
    return bool(case.given) and all(map(is_path, values_of(case.given)))


def infer(
    model: Model, prepared: Iterable[Prepared], step_for: StepFor | None = None
) -> Iterator[Inference]:
    """Run each case, in order. `step_for` gives a step that is to be applied to its outputs."""
    rest = iter(prepared)
    if not (first := next(rest, None)):
        return
    every = itertools.chain([first], rest)
    if any(map(Input.is_row_of, first.inputs, model.inputs)):
        runs = _in_batches(model, every)
    elif _is_worth_staging(model, first, step_for):
        yield from _staged(model, first, every, step_for)
        return
    else:
        runs = _one_by_one(model, every, is_fed_back=any(each.fed_by for each in first.inputs))
    for each in runs:
        step = step_for(each.frame) if step_for else None
        yield each._replace(outputs=step.apply(each.outputs)) if step else each


def whole_batch(value: Input, info: TensorInfo) -> NDArray[Any]:
    """Return an input's array. One sample for a fixed batch is repeated to fill it."""
    return value.array.repeat(info.shape[0], axis=0) if value.is_row_of(info) else value.array


def _one_by_one(model: Model, every: Iterable[Prepared], is_fed_back: bool) -> Iterator[Inference]:
    """State is reset for each case, unless it is fed back or the case continues a recording."""
    sent: deque[Prepared] = deque()
    last: Outputs | None = None

    def value_of(given: Input, info: TensorInfo) -> NDArray[Any]:
        if given.fed_by is None:
            return given.array
        position = position_of(given.fed_by, model.outputs, "output")
        if last is None:
            return given.array
        source, array = model.outputs[position], last[position]
        is_alike = source[2:5] == info[2:5]  # They have one type, scale and zero point.
        return array if is_alike else from_real(real_values(source, array), info)

    def frames() -> Iterator[tuple[Any, ...]]:
        for each in every:
            if model.stateful and not (is_fed_back or each.case.window[0]):
                model.reset_state()
            sent.append(each)
            yield tuple(map(value_of, each.inputs, model.inputs))

    for last in model.map(frames(), ahead=not is_fed_back):
        yield Inference(*sent.popleft(), last)


def _in_batches(model: Model, every: Iterator[Prepared]) -> Iterator[Inference]:
    """Fill a fixed batch with cases, and the last batch with copies of its last case."""
    sent: deque[list[Prepared]] = deque()
    size = max(each.shape[0] for each in model.inputs if each.shape)

    def joined(values: Sequence[Input], info: TensorInfo) -> NDArray[Any]:
        if not values[0].is_row_of(info):
            return values[0].array
        return np.concatenate([each.array for each in [*values, *[values[-1]] * size][:size]])

    def frames() -> Iterator[tuple[Any, ...]]:
        while batch := list(itertools.islice(every, size)):
            if model.stateful:
                model.reset_state()
            sent.append(batch)
            yield tuple(map(joined, zip(*(each.inputs for each in batch)), model.inputs))

    for outputs in model.map(frames(), ahead=True):
        for info, array in zip(model.outputs, outputs):
            if array.shape[:1] != (size,):
                raise AmbiguityError(
                    f"the model takes a batch of {size}, but output {info} has no row for each"
                )
        for row, each in enumerate(sent.popleft()):
            yield Inference(*each, outputs_class(model.outputs)(x[row : row + 1] for x in outputs))


def _is_worth_staging(model: Model, first: Prepared, step_for: StepFor | None) -> bool:
    if model.stateful or any(map(holds_strings, model.inputs + model.outputs)):
        return False
    saves = any(x.encoding and x.values.size >= _LARGE_PICTURE for x in first.inputs)
    reduces = bool(step_for and step_for(frame_of(first.inputs)))
    return (saves or reduces) and not any(each.fed_by for each in first.inputs)


def _staged(
    model: Model, first: Prepared, every: Iterable[Prepared], step_for: StepFor | None
) -> Iterator[Inference]:
    """Send pixels, which the board encodes, and fetch only what a step leaves of the outputs."""
    host, encodings = model.module._host, [each.encoding for each in first.inputs]
    staged = host.get_function(STAGE)(model.module["infer"], [x and tuple(x) for x in encodings])
    sent: deque[tuple[Prepared, Step | None]] = deque()

    def calls() -> Iterator[tuple[Any, ...]]:
        for each in every:
            step = step_for(frame_of(each.inputs)) if step_for else None
            are_pixels = [
                bool(x.encoding) and x.encoding is y for x, y in zip(each.inputs, encodings)
            ]
            values = (
                x.values if is_pixels else x.array for x, is_pixels in zip(each.inputs, are_pixels)
            )
            sent.append((each, step))
            yield step and tuple(step), are_pixels, *values

    for tensors in host.map(host.fetching(staged), calls(), lambda: True):
        (each, step), arrays = sent.popleft(), map(np.asarray, tensors)
        yield Inference(*each, list(arrays) if step else outputs_class(model.outputs)(arrays))
