"""Timing a model, and the conditions that the timing depends on.

The board's side is global functions. What only some of them need is imported when they are called.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from packcall.ffi import register_func
from packcall.runtime._measure._sensors import cpu_kind


@register_func("packcall.measure.start_streams")
def _start_streams(*args: Any) -> Callable[[bool], Any]:
    from packcall.runtime._measure._streams import Streams

    return Streams(*args).snapshot


@register_func("packcall.measure.time")
def _time(*args: Any) -> Any:
    from packcall.runtime._measure._timing import time_step

    return time_step(*args)


@register_func("packcall.measure.pin")
def _pin(cpus: Sequence[int]) -> tuple[list[int], str]:
    """Keep every thread of this process, and so those that they start, to these cores.

    Return the cores that it had before, and what kind the new ones are.
    """
    if sys.platform != "linux":
        raise ValueError("--cpus needs a board that runs Linux")
    before = sorted(os.sched_getaffinity(0))
    try:
        os.sched_setaffinity(0, cpus)
        granted = os.sched_getaffinity(0)  # The kernel leaves out cores in silence.
    except OSError:
        granted = set()
    if missing := sorted(set(cpus) - granted):
        os.sched_setaffinity(0, before)
        raise ValueError(f"--cpus: the board has no core {missing[0]} to use. It has {before}.")
    for thread in os.listdir("/proc/self/task"):
        try:
            os.sched_setaffinity(int(thread), cpus)
        except ProcessLookupError:
            continue
    return before, cpu_kind(cpus)
