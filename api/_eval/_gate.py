"""Whether an evaluation proves that a model's metrics are at least what was asked."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from packcall._arguments import UsageError
from packcall._data._samples import CLASSES
from packcall._options import Proof
from packcall._render._findings import headline
from packcall.results._document import worst_outcome
from packcall.results._findings import METRIC_TITLES, Evaluation

_FEW = 20


def check_minimums(least: Mapping[str, float], metrics: Sequence[str] | None) -> None:
    """Check --min. A built-in metric is a share, so 90 is refused where 90% or 0.9 was meant."""
    for name, limit in least.items():
        if metrics and name not in metrics:
            raise UsageError(f"--min: there is no metric {name!r}. There are {', '.join(metrics)}.")
        if name in METRIC_TITLES and not 0 <= limit <= 1:
            raise UsageError(f"--min: {name} is from 0 to 1, or a percentage such as 90%")


def has_narrow_intervals(task: str, samples: int) -> bool:
    """Return whether there are too few samples for a bootstrap. A classifier needs none."""
    return samples < _FEW and task != CLASSES


def outcome_of(result: Evaluation, metric: str, limit: float) -> str:
    """Return "passed", "failed" or "undecided".

    On the whole set, the value itself decides. A part of the set decides only by its interval.
    """
    value = result.metrics.get(metric, float("nan"))
    if result.is_subset and has_narrow_intervals(result.task, result.samples):
        return "undecided"
    low, high = result.intervals.get(metric, (value, value)) if result.is_subset else (value, value)
    return "passed" if low >= limit else "undecided" if high >= limit else "failed"


def judge(result: Evaluation, least: Mapping[str, float], proof: Proof) -> None:
    """Set an evaluation's outcome, and say what stands between it and a pass."""
    outcomes = {name: outcome_of(result, name, limit) for name, limit in least.items()}
    for name, outcome in outcomes.items():
        found, limit = headline(result, name), f"--min {name}={least[name]:g}"
        if outcome == "failed":
            result.failures.append(f"{found} is below {limit}.")
        elif outcome == "undecided":
            remarks = result.warnings if proof.allow_undecided else result.failures
            remarks.append(
                f"{found} leaves {limit} undecided, on so few samples. For a decision, "
                "raise --limit or leave it out. To pass without one, give --allow-undecided."
            )
    is_incomplete = bool(least and result.skipped and not proof.allow_skipped)
    if is_incomplete:
        result.failures.append(
            f"--min is not proven, as data was left out: {result.skipped[0].rstrip('.')}. "
            "Mend the data, or give --allow-skipped."
        )
    result.outcome = worst_outcome(
        [*outcomes.values(), "incomplete" if is_incomplete else "passed"]
    )
    result.passed = not result.failures
