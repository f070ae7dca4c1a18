"""When the conditions, or a trend in the samples, make a figure doubtful.

A warning that is often wrong is soon ignored, so each rule wants evidence of slower runs.
Heat, a high load and a changing clock are only recorded: a healthy board shows all three.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from packcall.runtime._measure._conditions import Clock, Conditions, Reading, TpuHeat
from packcall.runtime._measure._timing import Latency, Plan

HEAT_FLAGS = {"frequency_capped", "throttled", "soft_temperature_limit", "thermal_cap"}
SLOWER = 1.15  # Runs have slowed down once they take this many times as long.
_SELF_GOVERNING = "intel_pstate", "amd-pstate-epp"  # Their "powersave" speeds up under load.
_LIMIT_FELL = 0.95
_HELD_LOW = 0.6  # Of the top speed. Turning off a boost clock takes away less than this.
_WAITING_SHARE = 0.1
_WAITING_MS = 20  # Waking up for each call takes a few.
_DRIFT_SAMPLES = 30
_DRIFT_MS = 100  # In less time than this, a trend is one passing disturbance.
_FEW_SAMPLES = 20
_WIDE_SPREAD = 1.5  # p90 over the median.

POWER_REMEDY = "Use a stronger power supply or a shorter cable, and a powered hub for USB devices."
HEAT_REMEDY = "Let it cool, or fit a heat sink or a fan."


def measurement_warnings(
    conditions: Conditions | None,
    samples_ms: Sequence[float],
    threads: int = 1,
    tpu_path: str | None = None,
) -> Iterator[str]:
    """`tpu_path` is that of the Edge TPU that ran the model, if one did."""
    if conditions:
        before, after = conditions.before, conditions.after
        new = set(after.past_flags) - set(before.past_flags)
        yield from throttling({*before.flags, *after.flags, *new}, after)
        if not {*before.flags, *after.flags} & HEAT_FLAGS:
            yield from _fallen_limit(before, after) or slow_clocks(after)
        yield from hot_tpus(tpu for tpu in after.tpus + before.tpus if tpu.device == tpu_path)[:1]
        # More threads than cores always contend, and get a warning of their own.
        if threads <= conditions.cores:
            yield from _contention(conditions)
    yield from drift(samples_ms)


def throttling(flags: set[str], reading: Reading) -> list[str]:
    if "under_voltage" in flags:  # The firmware then throttles too, however cool it is.
        return [f"The board's supply voltage was too low, which slows its CPU. {POWER_REMEDY}"]
    if flags & HEAT_FLAGS:
        at = "" if reading.temperature_c is None else f", at {reading.temperature_c:.0f} C"
        return [f"The CPU was throttled for heat{at}. {HEAT_REMEDY}"]
    return []


def _fallen_limit(before: Reading, after: Reading) -> list[str]:
    return [
        f"The CPU's clock limit fell from {old.limit_mhz:.0f} to {new.limit_mhz:.0f} MHz during "
        "the runs. The board may be hot, or saving power."
        for old, new in zip(before.clocks, after.clocks)
        if old.cpus == new.cpus
        if old.limit_mhz and new.limit_mhz and new.limit_mhz < _LIMIT_FELL * old.limit_mhz
    ][:1]


def slow_clocks(reading: Reading) -> list[str]:
    return list(filter(None, map(_held_low, reading.clocks)))[:1]


def _held_low(clock: Clock) -> str | None:
    if not clock.max_mhz:
        return None
    fixed = clock.governor in ("powersave", "userspace") and clock.driver not in _SELF_GOVERNING
    if fixed and clock.mhz and clock.mhz < _HELD_LOW * clock.max_mhz:
        return (
            f"The {clock.governor} governor holds the CPU at {clock.mhz:.0f} of "
            f"{clock.max_mhz:.0f} MHz. For full speed, run `echo performance | sudo tee "
            "/sys/devices/system/cpu/cpufreq/policy*/scaling_governor`."
        )
    if clock.limit_mhz and clock.limit_mhz < _HELD_LOW * clock.max_mhz:
        return (
            f"The CPU is limited to {clock.limit_mhz:.0f} of {clock.max_mhz:.0f} MHz. For full "
            "speed, raise scaling_max_freq or choose a faster power mode."
        )
    return None


def hot_tpus(tpus: Iterable[TpuHeat]) -> list[str]:
    return [
        f"The Edge TPU {tpu.device} was at {tpu.temperature_c:.0f} C, and halves its clock from "
        f"{tpu.throttles_at_c:.0f} C. {HEAT_REMEDY}"
        for tpu in tpus
        if tpu.temperature_c and tpu.throttles_at_c and tpu.temperature_c >= tpu.throttles_at_c
    ]


def waiting_share(conditions: Conditions) -> float | None:
    """How much of their time the worker's threads waited for a core, if that was notable."""
    before, after = conditions.before, conditions.after
    running = (after.running_ms or 0) - (before.running_ms or math.inf)
    waiting = (after.waiting_ms or 0) - (before.waiting_ms or 0)
    notable = running > 0 and waiting >= max(_WAITING_MS, _WAITING_SHARE * (running + waiting))
    return waiting / (running + waiting) if notable else None


def _contention(conditions: Conditions) -> Iterator[str]:
    """The scheduler's own count is exact. The load lags a minute, and includes earlier runs."""
    before, after = conditions.before, conditions.after
    remedy = "Stop the board's other programs, and measure again."
    if before.running_ms and after.running_ms:
        if share := waiting_share(conditions):
            yield f"The runs spent {share:.0%} of their time waiting for a core. {remedy}"
    elif before.load and before.load > conditions.cores + 1:
        yield f"The load was {before.load:.1f}, with {conditions.cores} cores. {remedy}"


def is_slower(these_ms: Sequence[float], those_ms: Sequence[float]) -> bool:
    """Whether the first runs took clearly longer, and by more than the runs' own spread."""
    low, median = np.percentile(these_ms, [10, 50])
    other_median, other_high = np.percentile(those_ms, [50, 90])
    return bool(median > SLOWER * other_median and low > other_high)


def drift(samples_ms: Sequence[float]) -> Iterator[str]:
    """Warn if the last third of the runs was slower or faster than the first."""
    if len(samples_ms) < _DRIFT_SAMPLES or sum(samples_ms) < _DRIFT_MS:
        return
    third = len(samples_ms) // 3
    first, last = samples_ms[:third], samples_ms[-third:]
    change = (
        f"the median went from {np.median(first):.3g} ms in the first third to "
        f"{np.median(last):.3g} ms in the last"
    )
    if is_slower(last, first):
        yield f"Runs slowed down: {change}. The board may be heating up, or busy."
    elif is_slower(first, last):
        yield f"Runs sped up: {change}. The warm-up may be short, or the board busy."


def sample_warnings(
    plan: Plan, warmup_runs: int, samples_ms: Sequence[float], threads: int, cores: int
) -> Iterator[str]:
    """What is wrong with the runs themselves, whatever the conditions were."""
    latency, count = Latency.of(samples_ms), len(samples_ms)
    limit = f"The {plan.max_secs:g} s limit (--max-secs)"
    if warmup_runs < plan.warmup:
        yield f"{limit} ended the warm-up after {warmup_runs} of {plan.warmup} runs."
    if count < plan.runs:
        yield f"{limit} ended the timing after {count} of {plan.runs} runs."
    if count < _FEW_SAMPLES:
        yield f"Too few samples ({count}) for steady percentiles. Take {_FEW_SAMPLES} or more."
    elif latency.p90 > _WIDE_SPREAD * latency.median > 0:
        yield (
            f"Run times vary widely: p90 is {latency.p90 / latency.median:.1f} times the median. "
            "The board may be busy or throttling."
        )
    if threads > cores:
        yield (
            f"There are more threads ({threads}) than cores ({cores}), "
            "which usually slows a model down."
        )
