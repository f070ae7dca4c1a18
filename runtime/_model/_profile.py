"""Time per operator. The runs are made and summed where the model lives, in one call."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from packcall.ffi import Module, register_func
from packcall.ffi._timing import Plan

_SAMPLE = "packcall.tflite.profile"
_CALLERS = {"CALL_ONCE", "STABLEHLO_COMPOSITE"}  # The operators that these run are listed too.

_Trace = Sequence[tuple[str, bool, float]]  # (kernel, delegated, microseconds) for each operator


class OperatorTime(NamedTuple):
    """One step of a run. XNNPACK may have fused several of the file's operators into it."""

    index: int  # type: ignore[assignment]  # It hides tuple.index, which nobody wants here.
    type: str
    """An operator of the format, as "SOFTMAX", or one of XNNPACK's, as "Convolution"."""
    kernel: str
    """The runtime's full name for it, as "Convolution (NHWC, QU8) IGEMM"."""
    delegated: bool
    """Whether XNNPACK ran it."""
    mean_ms: float
    share: float
    """Of the total, from 0 to 1."""


class TypeTime(NamedTuple):
    """All the operators of one type."""

    type: str
    count: int  # type: ignore[assignment]  # As above.
    mean_ms: float
    share: float


class Profile(NamedTuple):
    """Where a run's time goes. The runtime counts whole microseconds for each operator."""

    runs: int
    total_ms: float
    """The sum of the operators' means, which leaves out the time between them."""
    operators: tuple[OperatorTime, ...]
    """In the order in which they run."""
    types: tuple[TypeTime, ...]
    """The slowest first."""


def profile(module: Module, runs: int, max_secs: float) -> Profile:
    if isinstance(runs, bool) or not isinstance(runs, int):
        raise TypeError(f"runs must be an int, not {runs!r}")
    if runs < 1:
        raise ValueError(f"runs must be 1 or more, not {runs}")
    Plan(number=1, repeat=1, max_secs=max_secs).checked()
    return _summarise(*module._host.get_function(_SAMPLE)(module["_tracer"](), runs, max_secs))


@register_func(_SAMPLE)
def _sample(trace: Callable[..., _Trace], runs: int, max_secs: float) -> tuple[int, _Trace]:
    """Return how many runs were made, and their mean."""
    reports_each_run = trace() is not None  # The first run does work that later ones do not.
    start = time.monotonic()
    if not reports_each_run:
        done = 1
        while done < runs and not 0 < max_secs <= time.monotonic() - start:
            trace()
            done += 1
        return done, trace(True)
    first = trace()
    done, totals = 1, [elapsed for *_, elapsed in first]
    while done < runs and not 0 < max_secs <= time.monotonic() - start:
        totals = [total + elapsed for total, (*_, elapsed) in zip(totals, trace())]
        done += 1
    return done, [(*step[:2], total / done) for step, total in zip(first, totals)]


def _summarise(runs: int, mean: _Trace) -> Profile:
    steps = [(kernel, delegated, us / 1e3) for kernel, delegated, us in mean]
    steps = [step for step in steps if step[0] not in _CALLERS]
    total_ms = sum(ms for *_, ms in steps)

    def share(ms: float) -> float:
        return ms / total_ms if total_ms else 0.0

    operators = tuple(
        OperatorTime(index, _type_of(kernel), kernel, delegated, ms, share(ms))
        for index, (kernel, delegated, ms) in enumerate(steps)
    )
    types = []
    for kind, count in Counter(each.type for each in operators).items():
        ms = sum(each.mean_ms for each in operators if each.type == kind)
        types.append(TypeTime(kind, count, ms, share(ms)))
    return Profile(runs, total_ms, operators, tuple(sorted(types, key=lambda each: -each.mean_ms)))


def _type_of(kernel: str) -> str:
    return "Depthwise Convolution" if kernel.endswith("DWConv") else kernel.partition(" (")[0]
