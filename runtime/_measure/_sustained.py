"""A sustained load, as its caller sees it: what was offered, what was served, and when.

The board sends cumulative counts, and the timeline is their differences. It has a bounded number of
points, which are joined in pairs as the load goes on, so an hour takes the memory of a minute.
Field names are JSON keys.
"""

# msgspec evaluates the annotations, and Python 3.9 cannot evaluate `X | None`.
# ruff: noqa: UP045
from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Optional

import msgspec
import numpy as np

from packcall.ffi import Error, Function, ModelError
from packcall.runtime._measure._conditions import SETTING, Conditions, Reading
from packcall.runtime._measure._streams import BUCKETS_PER_OCTAVE, SMALLEST_SECONDS
from packcall.runtime._measure._timing import WARMUP_SHARE, Latency, Measurement, Plan

if TYPE_CHECKING:
    from packcall.ffi._host import Host

MAX_SECS = 7 * 24 * 3600
MAX_RATE = 1_000_000
MAX_STREAMS = 64

_MAX_POINTS = 120
_POLL_SECS = 0.1, 1.0  # The least and the most.


class Work(NamedTuple):
    """A function to call from several threads at once, each at `rate`, or flat out with None."""

    name: str
    invoke: Function
    rate: float | None = None
    streams: int = 1
    set_input: Function | None = None
    inputs: Sequence[Any] = ()


class Tails(msgspec.Struct):
    """Percentiles of every frame, to within 0.3%."""

    median: float
    p90: float
    p99: float
    p999: float
    max: float


class Served(msgspec.Struct):
    """How one model fared, over all of its streams."""

    name: str
    rate: Optional[float]  # The frames a second offered to each stream, or None for no limit.
    streams: int
    fps: float
    frames: int
    late: int  # The frames that ended after the next was due.
    unserved: int  # Frames that were overdue at the end, and had not run.
    latency_ms: Tails  # These count from when a frame was due.
    run_ms: Tails  # These count from when a frame started to run.


class Point(msgspec.Struct):
    """The stretch of the timeline that ends at `secs`. Its latencies are the first model's."""

    secs: float
    fps: float
    late: int
    median_ms: Optional[float]
    p99_ms: Optional[float]
    run_ms: Optional[float]  # The median time of a run, without any wait before it.
    temperature_c: Optional[float]
    mhz: Optional[float]
    power_w: Optional[float]
    flags: list[str]


class Sustained(msgspec.Struct, kw_only=True):
    """What a sustained load measured. The counts are over all streams of all models."""

    duration: float  # The duration that was asked for, in seconds.
    secs: float  # The duration that was measured, in seconds.
    cut_short: Optional[str]  # Why it ended early, if it did.
    fps: float
    frames: int
    late: int
    unserved: int
    kept_up: Optional[bool] = None  # It is None if no rate was given.
    slowed_at_secs: Optional[float] = None
    verdict: str = ""
    scope: str = "It times the model alone, without decoding or resizing."
    power_w: Optional[float]
    power_source: Optional[str]
    energy_mj: Optional[float]  # All the energy that was measured, divided by the frames.
    models: list[Served]
    timeline: list[Point]


class Outcome(NamedTuple):
    measurement: Measurement  # Of the first model. Its samples are evenly thinned.
    latency: Latency
    sustained: Sustained
    peak_rss_mb: float


class _Counts(msgspec.Struct):
    frames: list[int]  # For each stream.
    late: int
    sum: float
    sum_of_squares: float
    least: float
    most: float
    latencies: bytes
    run_times: bytes
    samples: bytes
    first_run_secs: float
    warmup_runs: int


class _Snapshot(msgspec.Struct):
    secs: float
    done: bool
    groups: list[_Counts]
    reading: Reading
    watts: Optional[float]
    power_source: Optional[str]
    peak_rss_mb: float
    joules: float = 0  # Since the start.
    flags: set[str] = msgspec.field(default_factory=set)  # Since the last point of the timeline.


INTERRUPTED = "it was interrupted"


def sustain(
    host: Host,
    works: Sequence[Work],
    seconds: float,
    plan: Plan,
    progress: Callable[[str, int, int | None], object],
    partial: bool = True,
) -> Outcome:
    """Run the load. If `partial`, Ctrl-C or a lost board ends it with what has been measured."""
    start = host.get_function("packcall.measure.start_streams")
    setting = host.get_function(SETTING)()
    fields = [{**work._asdict(), "rate": work.rate or 0} for work in works]
    progress("Warming up", 0, None)
    take_snapshot = start(fields, seconds, plan.warmup, plan.max_secs * WARMUP_SHARE)
    history, cut_short = _History(), None
    pause = min(max(seconds / _MAX_POINTS, _POLL_SECS[0]), _POLL_SECS[1])
    try:
        while not (history.last and history.last.done):
            left = seconds - history.last.secs if history.last else 0
            time.sleep(pause if history.last and left > pause else max(left, _POLL_SECS[0] / 2))
            if last := history.add(take_snapshot(False)):
                late = sum(each.late for each in last.groups)
                frames = sum(sum(each.frames) for each in last.groups)
                stage = f"{frames / last.secs:.1f} fps, {late} late"
                progress(stage, int(min(last.secs, seconds)), math.ceil(seconds))
    except BaseException as error:
        with contextlib.suppress(Error):
            history.add(take_snapshot(True))
        ends_early = isinstance(error, (KeyboardInterrupt, Error))
        if not (partial and ends_early and history.has_frames) or isinstance(error, ModelError):
            raise
        cut_short = str(error) if isinstance(error, Error) else INTERRUPTED
    if not history.has_frames:
        raise Error(f"no frame was served in {seconds:g} s. Give a longer --duration.")
    return history.outcome(works, seconds, setting, cut_short)


class _History:
    def __init__(self) -> None:
        self.last: _Snapshot | None = None
        self._first: _Snapshot | None = None
        self._points: list[_Snapshot] = []
        self._stride = 1
        self._pending = 0  # Snapshots since the last point.

    @property
    def has_frames(self) -> bool:
        return self.last is not None and sum(self.last.groups[0].frames) > 0

    def add(self, fields: dict[str, Any] | None) -> _Snapshot | None:
        if fields is None:
            return None
        new, old = msgspec.convert(fields, _Snapshot), self.last
        self._first = self._first or new
        new.flags = set(new.reading.flags) | (old.flags if old and self._pending else set())
        watts = new.watts if new.watts is not None or not old else old.watts
        new.joules = (old.joules if old else 0) + (watts or 0) * (
            new.secs - (old.secs if old else 0)
        )
        if old:
            for counts in old.groups:
                counts.samples = b""
        self.last, self._pending = new, (self._pending + 1) % self._stride
        if not self._pending:
            self._points.append(new)
        if len(self._points) == _MAX_POINTS:
            for dropped, kept in zip(self._points[::2], self._points[1::2]):
                kept.flags |= dropped.flags
            self._points, self._stride = self._points[1::2], 2 * self._stride
        return new

    def outcome(
        self, works: Sequence[Work], seconds: float, setting: dict[str, Any], cut_short: str | None
    ) -> Outcome:
        assert self._first
        assert self.last
        last = self.last
        models = [_served(work, counts, last.secs) for work, counts in zip(works, last.groups)]
        frames = sum(each.frames for each in models)
        ends = self._ends()
        powered = last.power_source is not None
        sustained = Sustained(
            duration=seconds,
            secs=last.secs,
            cut_short=cut_short,
            fps=frames / last.secs,
            frames=frames,
            late=sum(each.late for each in models),
            unserved=sum(each.unserved for each in models),
            power_w=last.joules / last.secs if powered else None,
            power_source=last.power_source,
            energy_mj=1e3 * last.joules / frames if powered else None,
            models=models,
            timeline=list(map(_point, [None, *ends], ends)),
        )
        conditions = msgspec.convert(setting, Conditions)
        conditions.before, conditions.after = self._first.reading, last.reading
        counts, tails, served = last.groups[0], models[0].latency_ms, models[0].frames
        mean = counts.sum / served
        std = math.sqrt(max(counts.sum_of_squares / served - mean**2, 0))
        spread = tails.median, 1e3 * mean, tails.p90, tails.p99, tails.max, 1e3 * std
        samples = np.round(1e3 * np.frombuffer(counts.samples), 6).tolist() or [tails.median]
        measured = Measurement(1e3 * counts.first_run_secs, counts.warmup_runs, samples, conditions)
        return Outcome(measured, Latency(1e3 * counts.least, *spread), sustained, last.peak_rss_mb)

    def _ends(self) -> list[_Snapshot]:
        """A sliver at either end would have a meaningless rate, so it joins its neighbour."""
        assert self.last
        least = self.last.secs / (len(self._points) + 1) / 2
        inner = [each for each in self._points if least <= each.secs <= self.last.secs - least]
        return [*inner, self.last]


def _served(work: Work, counts: _Counts, secs: float) -> Served:
    overdue = math.floor(secs * work.rate + 1e-6) if work.rate else 0
    latency = _percentiles(counts.latencies, b"", [50, 90, 99, 99.9])
    # A bucket's middle may lie beyond the frames that are in it.
    latency = np.clip(latency or [0] * 4, 1e3 * counts.least, 1e3 * counts.most).tolist()
    return Served(
        name=work.name,
        rate=work.rate,
        streams=work.streams,
        fps=sum(counts.frames) / secs,
        frames=sum(counts.frames),
        late=counts.late,
        unserved=sum(max(overdue - frames, 0) for frames in counts.frames),
        latency_ms=Tails(*latency, 1e3 * counts.most),  # type: ignore[call-arg]
        run_ms=Tails(*_percentiles(counts.run_times, b"", [50, 90, 99, 99.9, 100]) or [0] * 5),
    )


def _point(before: _Snapshot | None, after: _Snapshot) -> Point:
    def gained(count: Callable[[_Counts], int]) -> int:
        return sum(map(count, after.groups)) - (sum(map(count, before.groups)) if before else 0)

    new, old = after.groups[0], before.groups[0] if before else None
    secs, joules = after.secs, after.joules
    if before:
        secs, joules = secs - before.secs, joules - before.joules
    latency = _percentiles(new.latencies, old.latencies if old else b"", [50, 99])
    run = _percentiles(new.run_times, old.run_times if old else b"", [50])
    return Point(
        secs=round(after.secs, 3),
        fps=gained(lambda counts: sum(counts.frames)) / secs,
        late=gained(lambda counts: counts.late),
        median_ms=latency[0] if latency else None,
        p99_ms=latency[1] if latency else None,
        run_ms=run[0] if run else None,
        temperature_c=after.reading.temperature_c,
        mhz=max((clock.mhz for clock in after.reading.clocks if clock.mhz), default=None),
        power_w=joules / secs if after.power_source else None,
        flags=sorted(after.flags),
    )


def _percentiles(histogram: bytes, earlier: bytes, percents: Sequence[float]) -> list[float]:
    """In ms, of the frames that a sparse histogram has gained. There are none without frames."""
    buckets, counts = np.frombuffer(histogram, np.int64).reshape(-1, 2).T.copy()
    old_buckets, old_counts = np.frombuffer(earlier, np.int64).reshape(-1, 2).T
    counts[np.searchsorted(buckets, old_buckets)] -= old_counts
    if not counts.sum():
        return []
    ranks = np.ceil(np.array(percents) / 100 * counts.sum() - 1e-9)
    chosen = buckets[np.searchsorted(counts.cumsum(), ranks)]
    seconds = SMALLEST_SECONDS * 2 ** ((chosen + 0.5) / BUCKETS_PER_OCTAVE)
    return [float(f"{each * 1e3:.5g}") for each in seconds]
