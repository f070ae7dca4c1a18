"""`compare_timings`: two sets of results, cell by cell."""

from __future__ import annotations

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean, median

from packcall import _arguments
from packcall._arguments import StrPath, UsageError, usage
from packcall._compare import _noise
from packcall._compare._cells import Series, gather, match
from packcall._report import check_report, save_report
from packcall.results._comparison import CellComparison, Timing, TimingComparison
from packcall.results._sweep import Results, load_results

_WARMER_C = 15
_UNEVEN = 1.15  # The ratio of the medians, over that of the fast runs.


def compare_timings(
    a: Results,
    b: Results,
    *,
    fail_slower: float | str | None = None,
    allow_unmatched: bool = False,
    report: StrPath | None = None,
) -> TimingComparison:
    """Give the ratio of B's time to A's for each cell. The result is true unless B fails the limit.

    Args:
        a, b: Each is a results file, or what `bench`, `sweep` or `load_results` returned, or a list
            of rows. Several results for one cell are repeats, which narrow its interval.
        fail_slower: Fail if B is slower by more than this, as 0.05 or "5%", beyond the noise. A
            failed or unmatched cell then fails too.
        allow_unmatched: Only warn of a cell that one side lacks, or that failed in A.
        report: An HTML page to write as well.
    """
    with usage("--fail-slower"):
        limit = None if fail_slower is None else _arguments.share(fail_slower)
    if allow_unmatched and limit is None:
        raise UsageError("--allow-unmatched applies only with --fail-slower")
    report = check_report(report, [a, b])
    names = [os.fspath(each) if isinstance(each, (str, os.PathLike)) else "" for each in (a, b)]
    rows = load_results(a), load_results(b)
    cells = (gather(each, name or side) for each, name, side in zip(rows, names, "AB"))
    result = _compare(*cells, fail_slower=limit, allow_unmatched=allow_unmatched)
    result._sides.extend(zip(names, rows))
    return save_report(result, report)


def _compare(
    *sides: Sequence[Series], fail_slower: float | None, allow_unmatched: bool
) -> TimingComparison:
    a, b = sides
    matched = match(a, b)
    taken = set(matched.values())
    older = [x for x in (*a, *b) if x.is_superseded and x not in matched and x not in taken]
    pairs: list[tuple[Series | None, Series | None]]
    pairs = [(x, matched.get(x)) for x in a if x in matched or not x.is_superseded]
    pairs += [(None, y) for y in b if y not in taken and not y.is_superseded]
    timed = sum(bool(x.repeats and y.repeats) for x, y in matched.items())

    cells, failures = [], []
    notes: dict[str, list[str]] = defaultdict(list)
    for x, y in pairs:
        cell = CellComparison("", _timing(x) if x else None, _timing(y) if y else None)
        cells.append(cell)
        if x and y and x.repeats and y.repeats:
            ends = _noise.combine(x.repeats), _noise.combine(y.repeats)
            cell.ratio, cell.ratio_low, cell.ratio_high = ratio, low, high = _noise.ratio(
                *ends, timed
            )
            cell.verdict = "slower" if low > 1 else "faster" if high < 1 else "within noise"
            if fail_slower is not None and low > 1 + fail_slower:
                failures.append(
                    f"{cell.name}: B is {ratio - 1:.1%} slower ({low - 1:.1%} to {high - 1:.1%}), "
                    f"and --fail-slower allows {fail_slower * 100:g}%."
                )
            for text in (*_differences(x, y), *_warnings(x, y, ratio, low, fail_slower)):
                notes[text].append(cell.name)
            continue
        cell.verdict, cause = _gap(x, y)
        broke = x and y and x.repeats
        if fail_slower is not None and (broke or not allow_unmatched):
            hint = "" if broke else " To pass without it, give --allow-unmatched."
            failures.append(f"{cell.name}: {cause}{hint}")
        else:
            notes[cause].append(cell.name)
    if not timed:
        failures.append("No cell has a result in both files, so nothing was compared.")
    warnings = [text + _where(names, len(cells)) for text, names in notes.items()]
    if older:
        warnings.append(
            "Where a file has several versions of a model, the newest is compared. Left out: "
            f"{older[0]}{f'; and {len(older) - 1} more' * (len(older) > 1)}."
        )
    return TimingComparison(
        passed=not failures,
        confidence=_noise.CONFIDENCE,
        fail_slower=fail_slower,
        cells=cells,
        failures=failures,
        warnings=warnings,
    )


def _timing(series: Series) -> Timing:
    if not series.repeats:
        return Timing(str(series), series.sha256, 0, None, None, series.error)
    fast = math.exp(_noise.combine(series.repeats).log_ms)
    return Timing(
        str(series), series.sha256, len(series.repeats), fast, median(series.medians_ms), None
    )


def _gap(a: Series | None, b: Series | None) -> tuple[str, str]:
    """The verdict on a cell that has no ratio, and a sentence about it."""
    for side, series in ("B", b), ("A", a):
        if series and not series.repeats:
            verdict = f"failed in {'both' if a and b and not (a.repeats or b.repeats) else side}"
            return verdict, f"It {verdict}. {series.error}".rstrip(".") + "."
    here, there = "AB" if a else "BA"
    return f"only in {here}", f"It has no match in {there}, or more than one."


def _differences(a: Series, b: Series) -> Iterator[str]:
    if a.sha256 != b.sha256:
        yield "The model files differ."
    for name, ours in a.conditions.items():
        if (theirs := b.conditions.get(name)) and theirs != ours:
            old, new = (" or ".join(sorted(values)) for values in (ours, theirs))
            yield f"The {name} differs: {old} in A, {new} in B."
    if a.temperatures_c and b.temperatures_c:
        old_c, new_c = fmean(a.temperatures_c), fmean(b.temperatures_c)
        if abs(old_c - new_c) >= _WARMER_C:
            yield f"The temperature differs: {old_c:.0f} C in A, {new_c:.0f} C in B."


def _warnings(a: Series, b: Series, ratio: float, low: float, limit: float | None) -> Iterator[str]:
    if a.marks & b.marks:
        yield (
            "A and B hold the same measurement, which hides any change. A sweep measures nothing "
            "that its results file already has, so give it a new file."
        )
    for side, series in ("A", a), ("B", b):
        if series.warnings:
            first, *others = series.warnings
            yield f"In {side}: {first}" + f" The file has {len(others)} more." * bool(others)
    old, new = median(a.medians_ms), median(b.medians_ms)
    if new > _UNEVEN * max(ratio, 1) * old:
        yield (
            "B's median rose by more than its fast runs, which the ratio is of. Its board was "
            "busier or throttled, or only some runs are slower."
        )
    if limit is not None and low <= 1 + limit < ratio:
        yield (
            f"B may be more than {limit * 100:g}% slower, but that is within the noise. To tell, "
            "add repeated results to both files."
        )


def _where(names: Sequence[str], total: int) -> str:
    if total == 1:
        return ""
    return f" ({names[0]}{f'; and {len(names) - 1} more' * (len(names) > 1)})"
