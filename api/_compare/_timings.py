"""`compare_timings`: two models timed in turns, or two sets of results, cell by cell."""

from __future__ import annotations

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, median
from typing import TYPE_CHECKING, Any

from packcall import _options
from packcall._arguments import Progress, UsageError, flag, is_path, quiet
from packcall._bench import Timed
from packcall._compare import _alternation, _noise
from packcall._compare._alternation import Alternated, alternate
from packcall._compare._cells import Series, gather, match
from packcall._compare._sides import own_keywords, two_sides
from packcall._data._given import Inputs, one_run
from packcall._files import distinct_names
from packcall._options import ComparingTimings, Proof, Reporting, TimingLimits
from packcall._options._declaring import (
    TWIN,
    changed,
    check_files,
    given_in,
    options_of,
    parse,
    takes,
)
from packcall._places import OpenSession
from packcall._report import save_report
from packcall._sweep._choose import Results, load_results
from packcall._text import and_more
from packcall.results._comparison import CellComparison, Change, Timing, TimingComparison
from packcall.results._document import worst_outcome

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from packcall._options.keywords import CompareTimingsKeywords

#: For each figure, the keyword that limits it, and how to say that B has more.
_FIGURES = {
    "fast": ("fail_slower", "B is {} slower"),
    "median": ("fail_slower", "B's median run is {} slower"),
    "mean": ("fail_slower", "B is {} slower on average"),
    "memory": ("fail_memory", "B needs {} more memory"),
    "size": ("fail_size", "B's file is {} larger"),
    "load": ("fail_load", "B takes {} longer to load"),
}
_FOR_RESULTS = {*options_of(TimingLimits, Proof, Reporting), "allow_unmatched"}
_REPEAT = "add repeated results to both files, or compare the models themselves"
_WARMER_C = 15


@takes(_options.COMPARE_TIMINGS)
def compare_timings(
    a: Results | bytes,
    b: Results | bytes,
    *inputs: Inputs,
    progress: Progress | None = None,
    **keywords: Unpack[CompareTimingsKeywords],
) -> TimingComparison:
    """Give the ratio of B's time to A's. The result is true if B is shown to meet any limits.

    Args:
        a, b: Two models or two sets of results. Models are timed in turns on one board, which is
            far more precise. A set of results is a file, a list of rows, or what `bench`, `sweep`
            or `load_results` returned. Several results for one cell are repeats.
        inputs: For models, as for `run`. Without any, the values are random.
    """
    options, limits = parse(ComparingTimings, keywords), parse(TimingLimits, keywords)
    if options.allow_unmatched and not changed(limits):
        raise UsageError("--allow-unmatched applies only with a limit, such as --fail-slower")
    sides: Any = a, b
    names, alternated = [os.fspath(each) if is_path(each) else "" for each in sides], None
    if are_results(a, b):
        for name in (
            *(["INPUT"] if inputs else []),
            *map(flag, given_in(keywords).keys() - _FOR_RESULTS),
        ):
            raise UsageError(f"{name} applies only to two models")
        check_files(options, lambda: filter(None, names))
    else:
        alternated = _time_models(sides, one_run(inputs), keywords, progress or quiet)
        sides = alternated.rows
    rows = list(map(load_results, sides))
    before, after = (gather(each, name or side) for each, name, side in zip(rows, names, "AB"))
    result = _compare(
        before, after, limits, options.allow_unmatched, parse(Proof, keywords), alternated
    )
    result.sides = list(zip(names, rows))
    return save_report(result, options)


def are_results(a: object, b: object) -> bool:
    """Return whether the two sides are results, and not models."""
    kinds = [_is_results(each) for each in (a, b)]
    if set(kinds) == {True, False}:
        results, other = (a, b) if kinds[0] else (b, a)
        ours, theirs = (x if isinstance(x, (str, os.PathLike)) else "one" for x in (results, other))
        raise UsageError(
            f"give two models or two results files: {ours} holds results, and {theirs} does not"
        )
    return False not in kinds


def _is_results(side: object) -> bool | None:
    """Return None for a pipe, which a look would use up."""
    if not isinstance(side, (str, os.PathLike)):
        return not isinstance(side, (bytes, bytearray, memoryview))
    if os.path.exists(side) and not (os.path.isfile(side) or os.path.isdir(side)):
        return None
    with open(side, "rb") as file:
        start = file.read(64)
    is_json = start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{")
    is_named_so = os.fspath(side).lower().endswith((".json", ".jsonl"))
    return start[4:8] != b"TFL3" and (is_json or is_named_so)


def _by_figure(limits: TimingLimits) -> dict[str, float]:
    given = changed(limits)
    return {figure: given[name] for figure, (name, _) in _FIGURES.items() if name in given}


def _time_models(
    models: Sequence[Any], inputs: Any, keywords: Mapping[str, Any], progress: Progress
) -> Alternated:
    options, limits = parse(ComparingTimings, keywords), parse(TimingLimits, keywords)
    for name in own_keywords(keywords).keys() & {"on", "board"}:
        raise UsageError(
            f"two models are timed in turns on one board, so leave out {flag(name + TWIN)}"
        )
    (place, _), workloads = two_sides(models, inputs, keywords)
    if isinstance(place, OpenSession) and changed(limits).keys() & {"fail_slower", "fail_memory"}:
        raise UsageError(
            "a limit on time or memory needs a fresh worker for each round, and an open session "
            "has only one. Give its Board or its address instead."
        )
    for workload, name in zip(workloads, distinct_names([x.file.source.name for x in workloads])):
        workload.job.check_for_timing()
        workload.file.facts.name = name
    jobs = list(map(Timed.of, workloads))
    check_files(options, lambda: [file for each in jobs for file in each.files()])
    return alternate(jobs, place, _by_figure(limits), options.max_secs, progress)


def _compare(
    a: Sequence[Series],
    b: Sequence[Series],
    limits: TimingLimits,
    allow_unmatched: bool,
    proof: Proof,
    alternated: Alternated | None,
) -> TimingComparison:
    matched, by_figure = match(a, b), _by_figure(limits)
    taken = set(matched.values())
    older = [x for x in (*a, *b) if x.is_superseded and x not in matched and x not in taken]
    pairs: list[tuple[Series | None, Series | None]]
    pairs = [(x, matched.get(x)) for x in a if x in matched or not x.is_superseded]
    pairs += [(None, y) for y in b if y not in taken and not y.is_superseded]
    timed = sum(bool(x.repeats and y.repeats) for x, y in matched.items())

    cells = []
    shortfalls: dict[str, list[str]] = {"failed": [], "incomplete": [], "undecided": []}
    notes: dict[str, list[str]] = defaultdict(list)
    for x, y in pairs:
        cell = CellComparison("", _timing(x) if x else None, _timing(y) if y else None)
        cells.append(cell)
        if x and y and x.repeats and y.repeats:
            for outcome, text in _beyond(_fill_in(cell, x, y, timed, alternated), by_figure):
                shortfalls[outcome].append(text if alternated else f"{cell.name}: {text}")
            if by_figure and y.marks <= x.marks:
                shortfalls["undecided"].append(f"{cell.name}: B has no measurement of its own.")
            for text in _warnings(x, y, bool(alternated)):
                notes[text].append(cell.name)
            continue
        cell.verdict, cause = _gap(x, y)
        if by_figure and x and y and x.repeats:
            shortfalls["incomplete"].append(f"{cell.name}: {cause}")
        elif by_figure and not allow_unmatched:
            shortfalls["incomplete"].append(
                f"{cell.name}: {cause} To pass without it, give --allow-unmatched."
            )
        else:
            notes[cause].append(cell.name)
    if not timed:
        shortfalls["incomplete"].append(
            "No cell has a result in both files, so nothing was compared."
        )

    warnings = [x if len(cells) == 1 else f"{x} ({and_more(names)})" for x, names in notes.items()]
    if older:
        newest = "Where a file has several versions of a model, the newest is compared."
        warnings.append(f"{newest} Left out: {and_more(older)}.")
    failures = shortfalls["failed"] + shortfalls["incomplete"]
    if undecided := shortfalls["undecided"]:
        advice = f"For a decision, {'give a longer --max-secs' if alternated else _REPEAT}."
        if proof.allow_undecided or failures:
            warnings += *undecided, advice
        else:
            failures += *undecided, f"{advice} To pass without one, give --allow-undecided."
    return TimingComparison(
        passed=not failures,
        outcome=worst_outcome([outcome for outcome, texts in shortfalls.items() if texts]),
        confidence=_alternation.CONFIDENCE if alternated else _noise.CONFIDENCE,
        rounds=sum(map(len, alternated.rows)) if alternated else None,
        **vars(limits),
        cells=cells,
        failures=failures,
        warnings=warnings,
    )


def _beyond(
    ratios: Mapping[str, tuple[float, float, float]], limits: Mapping[str, float]
) -> Iterator[tuple[str, str]]:
    """Yield the outcome of each limit that B is not shown to meet, and a sentence about it."""
    for name in dict.fromkeys(_FIGURES[each][0] for each in limits):
        figures = [each for each in limits if _FIGURES[each][0] == name]
        failed = [each for each in figures if ratios[each][1] > 1 + limits[each]]
        undecided = [each for each in figures if ratios[each][2] > 1 + limits[each]]
        for figure in (failed or undecided)[:1]:
            ratio, low, high = (each - 1 for each in ratios[figure])
            found = _FIGURES[figure][1].format(f"{ratio if failed else high:.1%}")
            span = f" ({low:.1%} to {high:.1%})" if low < high else ""
            allowed = f"{flag(name)} allows {limits[figure] * 100:g}%"
            if failed:
                yield "failed", f"{found}{span}, and {allowed}."
            else:
                yield "undecided", f"At worst, {found}{span}, and {allowed}."


def _fill_in(
    cell: CellComparison, a: Series, b: Series, cells: int, alternated: Alternated | None
) -> dict[str, tuple[float, float, float]]:
    """Set a cell's ratios, and return each with its bounds, by its figure."""
    estimates = {x: (_combined(a, x), _combined(b, x)) for x in _noise.STATISTICS}
    values = {x: [math.exp(each.log_ms) for each in both] for x, both in estimates.items()}
    for name, spread in _noise.SPREADS.items():
        ours, theirs = (_noise.of_figures(each.figures[name], spread) for each in (a, b))
        estimates[name], values[name] = (ours, theirs), [median(x.figures[name]) for x in (a, b)]
    ratios = (
        alternated.ratios
        if alternated
        else {x: _noise.ratio(*y, cells) for x, y in estimates.items()}
    )
    cell.ratio, cell.ratio_low, cell.ratio_high = ratios["fast"]
    is_slower = any(ratios[each][1] > 1 for each in _noise.STATISTICS)
    cell.verdict = "slower" if is_slower else "faster" if ratios["fast"][2] < 1 else "within noise"
    for name in ratios.keys() - {"fast"}:
        setattr(cell, name, Change(values[name][0], values[name][1], *ratios[name]))
    return ratios


def _combined(series: Series, statistic: str) -> _noise.Estimate:
    return _noise.combine([each[statistic] for each in series.repeats])


def _timing(series: Series) -> Timing:
    if not series.repeats:
        return Timing(str(series), series.sha256, 0, None, None, series.error)
    fast, middle = math.exp(_combined(series, "fast").log_ms), median(series.medians_ms)
    return Timing(str(series), series.sha256, len(series.repeats), fast, middle, None)


def _gap(a: Series | None, b: Series | None) -> tuple[str, str]:
    """Return the verdict on a cell that has no ratio, and a sentence about it."""
    for side, series in ("B", b), ("A", a):
        if series and not series.repeats:
            verdict = f"failed in {'both' if a and b and not (a.repeats or b.repeats) else side}"
            return verdict, f"It {verdict}. {series.error}".rstrip(".") + "."
    here, there = "AB" if a else "BA"
    return f"only in {here}", f"It has no match in {there}, or more than one."


def _differences(a: Series, b: Series, alternated: bool) -> Iterator[str]:
    if a.sha256 != b.sha256 and not alternated:
        yield "The model files differ."
    for name, ours in a.conditions.items():
        if (theirs := b.conditions.get(name)) and theirs != ours:
            old, new = (" or ".join(sorted(values)) for values in (ours, theirs))
            yield f"The {name} differs: {old} in A, {new} in B."
    if a.temperatures_c and b.temperatures_c:
        old_c, new_c = fmean(a.temperatures_c), fmean(b.temperatures_c)
        if abs(old_c - new_c) >= _WARMER_C:
            yield f"The temperature differs: {old_c:.0f} C in A, {new_c:.0f} C in B."


def _warnings(a: Series, b: Series, alternated: bool) -> Iterator[str]:
    yield from _differences(a, b, alternated)
    if a.marks & b.marks:
        yield (
            "A and B hold the same measurement, which hides any change. A sweep measures nothing "
            "that its results file already has, so give it a new file."
        )
    for side, series in ("A", a), ("B", b):
        if series.warnings:
            first, *others = series.warnings
            yield f"In {side}: {first}" + (f" The file has {len(others)} more." if others else "")
