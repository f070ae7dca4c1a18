"""The ratio of two timings, with an interval that allows for three kinds of noise.

Runs within a result are not independent, so they are resampled in blocks. A result differs from the
next by more than its own runs show, so some spread is assumed until repeats measure it. Repeats
made together share the machine's drift, so a part of that spread never shrinks.

There are three statistics. Other programs only ever add time, so the 10th percentile is the surest.
But it is blind to a slowdown in only some of the runs, so the median and the mean are held to the
same limit. All sums are on logarithms. bench/test_compare.py measures the error rates.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean
from typing import Any, NamedTuple

import numpy as np

CONFIDENCE = 0.95
STATISTICS = "fast", "median", "mean"
#: The least that is assumed of how much each of a result's other figures differs from the next's.
SPREADS = {"memory": 0.01, "size": 0.0, "load": 0.2}

_BLOCKS = 10
_RESAMPLES = 200
_MOST_SAMPLES = 1000  # Thinning to these can only widen the interval.
_ONE_RUN = 0.10  # The least spread of one run: a few runs cannot show their own.
_BETWEEN_RESULTS = 0.026
_ASSUMED_REPEATS = 4  # The weight of that assumption against real repeats.
_DRIFT = 0.015
_TRIMMED = 0.2  # Of the repeats, from each end.
_TICK_MS = 1e-6


class Estimate(NamedTuple):
    log_ms: float
    variance: float


def statistics(samples_ms: Any) -> Any:
    """Return the logarithm of each of `STATISTICS`, along the last axis.

    The mean counts no run as longer than the 99th percentile, since one stall proves nothing.
    """
    samples = np.maximum(samples_ms, _TICK_MS)
    fast, median = np.percentile(samples, [10, 50], axis=-1)
    longest = np.percentile(samples, 99, axis=-1, keepdims=True, method="lower")
    return np.log([fast, median, np.minimum(samples, longest).mean(axis=-1)])


def estimates(samples_ms: Sequence[float]) -> dict[str, Estimate]:
    """Return one result's statistics, with their variances by a circular block bootstrap."""
    samples, rng = np.asarray(samples_ms), np.random.default_rng(0)
    kept = samples[np.sort(rng.permutation(samples.size)[:_MOST_SAMPLES])]
    length = math.ceil(kept.size / _BLOCKS)
    starts = rng.integers(kept.size, size=(_RESAMPLES, math.ceil(kept.size / length), 1))
    resampled = kept[(starts + np.arange(length)) % kept.size].reshape(_RESAMPLES, -1)
    variances = np.maximum(statistics(resampled).var(axis=1), _ONE_RUN**2 / samples.size)
    return dict(zip(STATISTICS, map(Estimate, statistics(samples).tolist(), variances.tolist())))


def combine(repeats: Sequence[Estimate]) -> Estimate:
    """Return a trimmed mean with Yuen's variance, which withstands one bad result in five."""
    count = len(repeats)
    cut = int(count * _TRIMMED)
    ordered = np.sort([each.log_ms for each in repeats])
    kept = ordered[cut : count - cut]
    spread = _BETWEEN_RESULTS**2 + float(np.median([each.variance for each in repeats]))
    if count > 1:
        seen = float(ordered.clip(kept[0], kept[-1]).var(ddof=1)) * (count / kept.size) ** 2
        weighed = fmean([spread] * _ASSUMED_REPEATS + [seen] * (count - 1))
        spread = max(seen, weighed)
    return Estimate(float(kept.mean()), spread / count + _DRIFT**2)


def of_figures(values: Sequence[float], spread: float) -> Estimate:
    """Estimate a figure of which each result has one, such as its load time."""
    logs = np.log(np.maximum(values, _TICK_MS))
    seen = float(logs.var(ddof=1)) if logs.size > 1 and spread else 0
    return Estimate(float(np.median(logs)), max(seen, spread**2) / logs.size)


def ratio(
    a: Estimate, b: Estimate, cells: int, confidence: float = CONFIDENCE
) -> tuple[float, float, float]:
    """Return B over A, and its bounds. These hold for all the `cells` at once (Bonferroni)."""
    z = NormalDist().inv_cdf(1 - (1 - confidence) / (2 * cells))
    centre, margin = b.log_ms - a.log_ms, z * math.sqrt(a.variance + b.variance)
    return math.exp(centre), math.exp(centre - margin), math.exp(centre + margin)
