"""One sentence on a sustained load: whether it kept up, when it began to slow, and likely why."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import median

from packcall.runtime._measure._conditions import Conditions
from packcall.runtime._measure._sustained import Point, Served, Sustained
from packcall.runtime._measure._warnings import (
    HEAT_FLAGS,
    SLOWER,
    hot_tpus,
    is_slower,
    waiting_share,
)

_LATE_SHARE = 0.01  # MLPerf's stream scenarios allow the same.
_LEAST_POINTS = 3
_CLOCK_FELL = 0.95


def judge(load: Sustained, conditions: Conditions, threads: int) -> None:
    """Fill in `kept_up`, `slowed_at_secs` and `verdict`. `threads` counts over all streams."""
    paced = [each for each in load.models if each.rate]
    behind = [each for each in paced if _missed(each) > _LATE_SHARE * _offered(each)]
    load.kept_up = not behind if paced else None
    span = _duration(load.secs)
    if load.cut_short:
        span += f" of {_duration(load.duration)}"
    if not paced:
        sentence = f"It ran at {load.fps:.4g} fps for {span}"
    else:
        rates = " and ".join(_rate(each, len(load.models) > 1) for each in behind or paced)
        missed, offered = (sum(map(count, behind or paced)) for count in (_missed, _offered))
        sentence = f"It {'did not keep' if behind else 'kept'} up with {rates} for {span}"
        sentence += f", with {missed:,} of {offered:,} frames late"

    early, slow = _split(load.timeline)
    if slow:
        load.slowed_at_secs = early[-1].secs
        sentence += (
            f"; after {_duration(early[-1].secs)}, a run slowed from {_run_ms(early):.3g} to "
            f"{_run_ms(slow):.3g} ms"
        )
    if slow or behind:
        sentence += f", {_cause(load, early, slow, behind, conditions, threads)}"
    load.verdict = sentence + "."


def _missed(model: Served) -> int:
    return model.late + model.unserved


def _offered(model: Served) -> int:
    return model.frames + model.unserved


def _rate(model: Served, named: bool) -> str:
    streams = f"{model.streams} streams of " if model.streams > 1 else ""
    name = f" for {model.name}" if named else ""
    return f"{streams}{model.rate:g} fps{name}"


def _duration(secs: float) -> str:
    return f"{secs:.3g} s" if secs < 120 else f"{secs / 60:.3g} min"


def _run_ms(points: Sequence[Point]) -> float:
    return median(each.run_ms for each in points if each.run_ms)


def _split(timeline: Sequence[Point]) -> tuple[list[Point], list[Point]]:
    """Part the points where runs became slower for good. A passing stall does not count."""
    points = [each for each in timeline if each.run_ms]
    times = [each.run_ms for each in timeline if each.run_ms]
    least = max(_LEAST_POINTS, len(points) // 20)
    for start in range(least, len(points) - least + 1):
        begins_here = min(times[start : start + 2]) > SLOWER * median(times[:least])
        if begins_here and is_slower(times[start:], times[:least]):
            return points[:start], points[start:]
    return points, []


def _cause(
    load: Sustained,
    early: Sequence[Point],
    slow: Sequence[Point],
    behind: Sequence[Served],
    conditions: Conditions,
    threads: int,
) -> str:
    points = slow or load.timeline
    flags = {flag for each in points for flag in each.flags}
    hottest = max((each.temperature_c for each in points if each.temperature_c), default=None)
    heat = f", at up to {hottest:.0f} C" if hottest else ""
    before, after = ([each.mhz for each in part if each.mhz] for part in (early, slow))
    if "under_voltage" in flags:
        return "probably because the supply voltage was too low"
    if flags & HEAT_FLAGS:
        return f"probably because the CPU was throttled for heat{heat}"
    if hot_tpus(conditions.after.tpus):
        return "probably because the Edge TPU was throttled for heat"
    if before and after and median(after) < _CLOCK_FELL * median(before):
        return f"as the clock fell from {median(before):.0f} to {median(after):.0f} MHz{heat}"
    if waiting_share(conditions) and not (threads > conditions.cores and slow):
        if threads > conditions.cores:
            return f"probably because {threads} threads shared {conditions.cores} cores"
        return "probably because other programs took the cores"
    for model in behind if not slow else ():
        period_ms = 1e3 / (model.rate or 1)
        if model.run_ms.median > 0.9 * period_ms:
            return (
                f"because a run takes {model.run_ms.median:.3g} ms and a frame is due every "
                f"{period_ms:.3g} ms"
            )
        return f"because single runs stalled, for up to {model.run_ms.max:.3g} ms"
    return f"for a reason that the sensors do not show{heat}"
