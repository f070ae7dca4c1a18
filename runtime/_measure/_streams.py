"""The board's side of a sustained load: a thread for each stream, and a snapshot when asked.

Each thread sets its own inputs, and so has a model state of its own, as a camera's thread would.
It then stays in core/stream.c, without the GIL, until the end. A slow link delays only snapshots.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from packcall.ffi import Function, load_module
from packcall.ffi._paths import LIB_DIR
from packcall.runtime._measure._sensors import find_meter, reading
from packcall.runtime._system import peak_rss_bytes

if TYPE_CHECKING:
    from numpy.typing import NDArray

# These repeat the layout of core/stream.c.
SMALLEST_SECONDS, BUCKETS_PER_OCTAVE = 1e-7, 128
_STOP, _FRAMES, _LATE, _SUM, _SUM_OF_SQUARES, _LEAST, _MOST, _LAST_END, _KEPT, _TOTALS = range(10)

_BUCKETS = 44 * BUCKETS_PER_OCTAVE  # They reach 20 days.
_SAMPLES = 2048
_SLOW_SENSOR_SECS = 5
_LEAD_SECS = 0.01  # Every thread leaves the barrier within this time.


def _now() -> float:
    return time.clock_gettime(time.CLOCK_MONOTONIC)


class _Stream:
    def __init__(self, work: dict[str, Any]) -> None:
        self.work = work
        self.totals, self.samples = np.zeros(_TOTALS), np.zeros(_SAMPLES)
        self.latencies, self.run_times = np.zeros(_BUCKETS), np.zeros(_BUCKETS)
        self.first_run_secs, self.warmup_runs = 0.0, 0
        self.has_ended = False

    def warm_up(self, runs: int, seconds: float) -> None:
        for position, value in enumerate(self.work["inputs"]):
            self.work["set_input"](position, value)
        began = _now()
        self.work["invoke"]()
        self.first_run_secs = _now() - began
        deadline = _now() + (seconds or math.inf)
        while self.warmup_runs < runs and _now() < deadline and not self.totals[_STOP]:
            self.work["invoke"]()
            self.warmup_runs += 1


class Streams:
    """Each of `works` has `invoke`, `set_input`, `inputs`, `rate` (0 is flat out) and `streams`."""

    def __init__(
        self, works: Sequence[dict[str, Any]], seconds: float, warmup: int, warmup_secs: float
    ) -> None:
        self._groups = [[_Stream(work) for _ in range(work["streams"])] for work in works]
        self._streams = [stream for group in self._groups for stream in group]
        self._seconds, self._start = float(seconds), math.inf
        self._errors: list[Exception] = []
        self._meter = find_meter()
        self._ready = threading.Barrier(len(self._streams), self._begin)
        self._stopped = threading.Event()
        run = load_module(f"{LIB_DIR}/libpackcall_measure.so")["run"]
        self._threads = [
            threading.Thread(target=self._run, args=(run, each, warmup, warmup_secs), daemon=True)
            for each in self._streams
        ]
        try:
            for thread in self._threads:
                thread.start()
        except BaseException:
            self._stop()
            raise

    def snapshot(self, stop: bool) -> dict[str, Any] | None:
        """Return the fields of a `Snapshot`, or None during the warm-up. `stop` ends the load."""
        if self._errors:
            self._stop()
            raise self._errors[0]
        done = all(stream.has_ended for stream in self._streams)
        elapsed = _now() - self._start
        if done:
            last_end = max(stream.totals[_LAST_END] for stream in self._streams)
            elapsed = max(self._seconds, last_end - self._start)
        groups = [_sum_up(group) for group in self._groups]
        found = {
            "secs": float(elapsed),
            "done": done,
            "groups": groups,
            "reading": reading(0 if done else _SLOW_SENSOR_SECS),
            "watts": self._meter.watts() if self._meter else None,
            "power_source": self._meter.source if self._meter else None,
            "peak_rss_mb": peak_rss_bytes() / 2**20,
        }
        if stop or done:
            self._stop()
        return found if elapsed > 0 else None

    def _begin(self) -> None:
        self._start = _now() + _LEAD_SECS

    def _run(self, run: Function, stream: _Stream, warmup: int, warmup_secs: float) -> None:
        try:
            stream.warm_up(warmup, warmup_secs)
            self._ready.wait()
            period = 1 / stream.work["rate"] if stream.work["rate"] else 0.0
            arrays = stream.totals, stream.samples, stream.latencies, stream.run_times
            run(stream.work["invoke"], self._start, period, self._start + self._seconds, *arrays)
            stream.has_ended = True
        except threading.BrokenBarrierError:
            return
        except Exception as error:
            self._errors.append(error)
            self._ready.abort()
        # The kernel forgets a thread's waits for a core once it ends, and a snapshot needs them.
        self._stopped.wait(60)

    def _stop(self) -> None:
        for stream in self._streams:
            stream.totals[_STOP] = 1
        self._ready.abort()
        self._stopped.set()


def _sum_up(group: Sequence[_Stream]) -> dict[str, Any]:
    totals = np.array([stream.totals for stream in group])
    first = group[0]
    return {
        "frames": [int(each) for each in totals[:, _FRAMES]],
        "late": int(totals[:, _LATE].sum()),
        "sum": float(totals[:, _SUM].sum()),
        "sum_of_squares": float(totals[:, _SUM_OF_SQUARES].sum()),
        "least": float(min(totals[totals[:, _FRAMES] > 0, _LEAST], default=0)),
        "most": float(totals[:, _MOST].max()),
        "latencies": _sparse([stream.latencies for stream in group]),
        "run_times": _sparse([stream.run_times for stream in group]),
        "samples": first.samples[: int(totals[0, _KEPT])].tobytes(),
        "first_run_secs": first.first_run_secs,
        "warmup_runs": first.warmup_runs,
    }


def _sparse(histograms: Sequence[NDArray[np.float64]]) -> bytes:
    """Pairs of a bucket and its count, as int64."""
    counts = np.sum(histograms, axis=0).astype(np.int64)
    (buckets,) = counts.nonzero()
    return np.column_stack([buckets.astype(np.int64), counts[buckets]]).tobytes()
