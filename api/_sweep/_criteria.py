"""The limits and the baseline by which a sweep chooses."""

from __future__ import annotations

import math
from typing import Any

from packcall._arguments import as_list, split_list, take, usage
from packcall._evaluate import minimums
from packcall._tasks import NAMES, metrics_of
from packcall.results._choice import Criteria

KEYWORDS = "max_latency", "max_memory", "max_size", "min", "baseline"

_STATISTICS = "median", "mean", "p90", "p99", "max"


def take_criteria(asked: dict[str, Any]) -> Criteria | None:
    if not (given := take(asked, KEYWORDS)):
        return None
    statistic, _, latency = str(given.get("max_latency", "")).rpartition("=")
    with usage("--max-latency"):
        if statistic and statistic not in _STATISTICS:
            raise ValueError(f"{statistic!r} is not one of {', '.join(_STATISTICS)}")
    return Criteria(
        statistic or "median",
        _amount("--max-latency", latency, "ms") if "max_latency" in given else None,
        _amount("--max-memory", given.get("max_memory"), "MiB"),
        _amount("--max-size", given.get("max_size"), "MiB"),
        minimums(given.get("min"), metrics_of(*NAMES)),
        [word for each in as_list(given.get("baseline")) for word in split_list(str(each))],
    )


def _amount(flag: str, value: Any, unit: str) -> float | None:
    if value is None:
        return None
    with usage(f"{flag} is a number of {unit}"):
        if not 0 < (amount := float(str(value).lower().removesuffix(unit.lower()))) < math.inf:
            raise ValueError(f"{value} is not above 0")
    return amount
