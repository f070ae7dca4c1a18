"""Any number of samples, reduced to the few hundred numbers that a plot can show."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_BINS = 40
_DOTS = 400
_STRETCHES = 150
_LEAST_STRETCH = 10  # Runs. The median of fewer is as noisy as they are.

Floats = NDArray[np.float64]


class Distribution(NamedTuple):
    edges: Floats
    counts: NDArray[np.intp]
    beyond: int  # Slow runs, which would squeeze the others into one bin.


class Course(NamedTuple):
    """Consecutive stretches of runs. A time is the sum of the runs until then, in seconds."""

    times: Floats
    lows: Floats
    medians: Floats
    highs: Floats
    dots: tuple[Floats, Floats] | None  # Each run's time and latency, if there are few.
    top: float  # Of the scale.
    beyond: int


def usable(samples_ms: Sequence[float]) -> Floats:
    """A results file may have been edited."""
    samples = np.asarray(samples_ms, dtype=np.float64)
    return samples[(samples >= 0) & (samples < 1e12)]


def quantiles(samples: Floats) -> list[float]:
    """The least, the quartiles and p99."""
    return [float(each) for each in np.percentile(samples, [0, 25, 50, 75, 99])]


def slowing(samples: Floats) -> float:
    """The median of the last third over that of the first."""
    third = len(samples) // 3
    first = np.median(samples[:third]) if third else 0
    return float(np.median(samples[-third:]) / first) if first else 1.0


def distribution(samples: Floats) -> Distribution:
    low, p95 = np.percentile(samples, [0, 95])
    usual = samples[samples <= p95 + 1.5 * (p95 - low)]
    high = usual.max()
    margin = 0 if high - low > 1e-9 * high else high / 100 or 1e-6
    bins = min(_BINS, max(9, 2 * int(len(usual) ** 0.5)))
    counts, edges = np.histogram(usual, bins, (low - margin, high + margin))
    return Distribution(edges, counts, len(samples) - len(usual))


def course(samples: Floats) -> Course:
    times = np.cumsum(samples) / 1e3
    stretches = min(_STRETCHES, max(1, len(samples) // _LEAST_STRETCH))
    middles = np.array([each.mean() for each in np.array_split(times, stretches)])
    parts = np.array_split(samples, stretches)
    lows, medians, highs = np.array([(p.min(), np.median(p), p.max()) for p in parts]).T
    top = 1.08 * min(samples.max(), 2.5 * max(medians.max(), np.percentile(samples, 90))) or 1e-6
    dots = (times, samples) if len(samples) <= _DOTS else None
    return Course(middles, lows, medians, highs, dots, top, int((samples > top).sum()))
