"""The ratio of two timings, with an interval that allows for three kinds of noise.

Runs within a result are not independent, so they are resampled in blocks. A result differs from the
next by more than its own runs show, so some spread is assumed until repeats measure it. Repeats
made together share the machine's drift, so a part of that spread never shrinks.

The statistic is the 10th percentile: other programs only ever add time, and they move the median
about twice as much. All sums are on logarithms. bench/test_compare.py measures the error rates.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean
from typing import NamedTuple

import numpy as np

CONFIDENCE = 0.95
PERCENTILE = 10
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


def estimate(samples_ms: Sequence[float]) -> Estimate:
    """One result's figure, and its variance by a circular block bootstrap."""
    logs = np.log(np.maximum(samples_ms, _TICK_MS))
    kept = logs[:: math.ceil(logs.size / _MOST_SAMPLES)]
    length = math.ceil(kept.size / _BLOCKS)
    shape = _RESAMPLES, math.ceil(kept.size / length), 1
    starts = np.random.default_rng(0).integers(kept.size, size=shape)
    resampled = kept[(starts + np.arange(length)) % kept.size].reshape(_RESAMPLES, -1)
    variance = float(np.percentile(resampled, PERCENTILE, axis=1).var())
    return Estimate(float(np.percentile(logs, PERCENTILE)), max(variance, _ONE_RUN**2 / logs.size))


def combine(repeats: Sequence[Estimate]) -> Estimate:
    """A trimmed mean with Yuen's variance, so that one disturbed result in five does no harm."""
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
    """A figure of which each result has one, such as its load time."""
    logs = np.log(np.maximum(values, _TICK_MS))
    seen = float(logs.var(ddof=1)) if logs.size > 1 and spread else 0
    return Estimate(float(np.median(logs)), max(seen, spread**2) / logs.size)


def ratio(
    a: Estimate, b: Estimate, cells: int, confidence: float = CONFIDENCE
) -> tuple[float, float, float]:
    """B over A, and its bounds. These hold for all the `cells` at once (Bonferroni)."""
    z = NormalDist().inv_cdf(1 - (1 - confidence) / (2 * cells))
    centre, margin = b.log_ms - a.log_ms, z * math.sqrt(a.variance + b.variance)
    return math.exp(centre), math.exp(centre - margin), math.exp(centre + margin)
