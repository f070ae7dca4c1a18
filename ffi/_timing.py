"""Timing a function on its own host, in the core's loop."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from packcall.ffi._binding import builtins
from packcall.ffi._function import Function
from packcall.ffi._host import Host
from packcall.ffi._registry import get_global_func, register_func

_TIME = "packcall.time"
FILL = "packcall.fill_for_timing"
FLUSH_CACHES = "cache_flush_cpu_non_first_arg"  # This is TVM's name for it, as an `f_preproc`.


class Timings:
    """What a time evaluator measured, in seconds per call. `results` has a figure per repeat."""

    def __init__(self, results: Iterable[float]) -> None:
        self.results = tuple(results)
        self.mean = float(np.mean(self.results))
        self.median = float(np.median(self.results))
        self.min = min(self.results)
        self.max = max(self.results)
        self.std = float(np.std(self.results))

    def __repr__(self) -> str:
        return f"Timings({self.results})"

    def __str__(self) -> str:
        figures = ("mean", "median", "min", "max", "std")
        return ", ".join(f"{name} {getattr(self, name) * 1e3:.4g} ms" for name in figures)


class Plan(NamedTuple):
    """How to time. `Module.time_evaluator` explains the fields that it shares."""

    number: int
    repeat: int
    warmup: int = 1
    min_repeat_ms: float = 0
    limit_zero_time_iterations: int = 100
    cooldown_interval_ms: float = 0
    repeats_to_cooldown: int = 1
    cache_flush_bytes: int = 0
    f_preproc: str = ""
    max_secs: float = 0
    """Start no repeat after this long; 0 for no limit."""

    def checked(self) -> Plan:
        for name, (kind, least, most) in _RANGES.items():
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, kind):
                expected = "an int" if kind is numbers.Integral else "a number"
                raise TypeError(f"{name} must be {expected}, not {value!r}")
            if not least <= value <= most:
                raise ValueError(f"{name} must be from {least} to {most:,}, not {value}")
        return self


_RANGES: dict[str, tuple[Any, int, int]] = {
    "number": (numbers.Integral, 1, 10**12),
    "repeat": (numbers.Integral, 1, 10**7),
    "warmup": (numbers.Integral, 0, 10**12),
    "min_repeat_ms": (numbers.Real, 0, 10**9),
    "limit_zero_time_iterations": (numbers.Integral, 0, 10**9),
    "cooldown_interval_ms": (numbers.Real, 0, 10**9),
    "repeats_to_cooldown": (numbers.Integral, 1, 10**7),
    "cache_flush_bytes": (numbers.Integral, 0, 2**32),
    "max_secs": (numbers.Real, 0, 10**9),
}


def measure(host: Host, function: Function, args: Sequence[Any], **plan: Any) -> list[float]:
    """Return the seconds per call in each repeat. The keywords are the fields of `Plan`."""
    fields = Plan(**plan).checked()._asdict()
    seconds: list[float] = host.get_function(_TIME)(function, list(args), fields)
    return seconds


@register_func(_TIME)
def _time(function: Function, args: list[Any], fields: dict[str, Any]) -> Any:
    plan = Plan(**fields).checked()
    return builtins["time_calls"](
        function,
        args,
        plan.number,
        plan.repeat,
        plan.warmup,
        plan.repeats_to_cooldown,
        plan.limit_zero_time_iterations,
        plan.min_repeat_ms / 1e3,
        plan.cooldown_interval_ms / 1e3,
        float(plan.max_secs),
        _let_signal_handlers_run,
        _preparation(plan, args),
    )


@register_func(FILL)
def _fill(*tensors: Any) -> None:
    for each in tensors:
        builtins["fill_for_timing"](each)


@register_func(FLUSH_CACHES)
def _flush_caches(*args: Any) -> None:
    """Flush all but the first argument. In a model, the layer before has just written that one."""
    builtins["flush_from_caches"](*args[1:])


def _let_signal_handlers_run() -> None:
    """Entering Python is enough: if Ctrl-C was pressed, KeyboardInterrupt is raised here."""


def _preparation(plan: Plan, args: list[Any]) -> Callable[[], None] | None:
    if not (plan.f_preproc or plan.cache_flush_bytes):
        return None
    preprocess = get_global_func(plan.f_preproc) if plan.f_preproc else None
    scratch = np.zeros(plan.cache_flush_bytes, np.uint8)

    def prepare() -> None:
        if preprocess is not None:
            preprocess(*args)
        np.invert(scratch, out=scratch)

    return prepare
