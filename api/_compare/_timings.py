"""`compare_timings`: two models timed in turns, or two sets of results, cell by cell."""

from __future__ import annotations

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean, median
from typing import Any

from packcall import _arguments, rpc
from packcall._arguments import Progress, StrPath, UsageError, flag, quiet, take, usage
from packcall._compare import _alternation, _noise
from packcall._compare._alternation import Alternated, alternate
from packcall._compare._cases import KEYWORDS, two_sides
from packcall._compare._cells import Series, gather, match
from packcall._data._given import Inputs
from packcall._files import distinct_names
from packcall._job import one_run
from packcall._report import check_report, save_report
from packcall.results._comparison import CellComparison, Change, Timing, TimingComparison
from packcall.results._sweep import Results, load_results

#: How each limit is exceeded, by the end of its flag.
_MORE = {
    "slower": "B is {} slower",
    "memory": "B needs {} more memory",
    "size": "B's file is {} larger",
    "load": "B takes {} longer to load",
}
_REPEAT = "add repeated results to both files, or compare the models themselves"
_WARMER_C = 15
_UNEVEN = 1.15  # The ratio of the medians, over that of the fast runs.


def compare_timings(
    a: Results | bytes,
    b: Results | bytes,
    *inputs: Inputs,
    fail_slower: float | str | None = None,
    fail_memory: float | str | None = None,
    fail_size: float | str | None = None,
    fail_load: float | str | None = None,
    allow_unmatched: bool = False,
    report: StrPath | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> TimingComparison:
    """Give the ratio of B's time to A's. The result is true unless B is shown to fail a limit.

    Its `outcome` tells "passed" from "undecided", where the noise hides the answer.

    Args:
        a, b: Two models, which are timed in turns on one board: that is by far the surer way. Or
            two sets of results, each a file, a list of rows, or what `bench`, `sweep` or
            `load_results` returned. Several results for one cell are repeats.
        inputs: For models, as for `run`. Without any, the values are random.
        fail_slower: Fail if B is slower by more than this, as 0.05 or "5%", beyond the noise.
        fail_memory, fail_size, fail_load: The same, for its peak memory, file and load time. With
            any limit, a failed or unmatched cell fails too.
        allow_unmatched: Only warn of a cell that one side lacks, or that failed in A.
        report: An HTML page to write as well.
        options: For models, `max_secs` (60), `cpus`, and the keywords of `compare_outputs` that
            choose one board, and load and feed each model.
    """
    _arguments.check_keywords("compare_timings", options, (*KEYWORDS, "max_secs", "cpus"))
    limits = {}
    for name, value in zip(_MORE, (fail_slower, fail_memory, fail_size, fail_load)):
        if value is not None:
            with usage(f"--fail-{name}"):
                limits[name] = _arguments.share(value)
    if allow_unmatched and not limits:
        raise UsageError("--allow-unmatched applies only with a limit, such as --fail-slower")
    report = check_report(report, [a, b, inputs, options])
    names = [os.fspath(each) if isinstance(each, (str, os.PathLike)) else "" for each in (a, b)]
    sides: Any = a, b
    alternated = None
    if not are_results(a, b):
        alternated = _time_models(sides, inputs, limits, progress or quiet, options)
        sides = alternated.rows
    elif unused := ["INPUT"] * bool(inputs) + list(map(flag, take(dict(options), options))):
        raise UsageError(f"{unused[0]} applies only to two models")
    rows = list(map(load_results, sides))
    before, after = (gather(each, name or side) for each, name, side in zip(rows, names, "AB"))
    result = _compare(before, after, limits, allow_unmatched, alternated)
    result._sides.extend(zip(names, rows))
    return save_report(result, report)


def are_results(a: object, b: object) -> bool:
    """Whether the two sides are results, and not models."""
    kinds = [_is_results(each) for each in (a, b)]
    if set(kinds) == {True, False}:
        results, other = (a, b) if kinds[0] else (b, a)
        ours, theirs = (x if isinstance(x, (str, os.PathLike)) else "one" for x in (results, other))
        raise UsageError(
            f"give two models or two results files: {ours} holds results, and {theirs} does not"
        )
    return False not in kinds


def _is_results(side: object) -> bool | None:
    """None for a pipe, which a look would use up."""
    if not isinstance(side, (str, os.PathLike)):
        return not isinstance(side, (bytes, bytearray, memoryview))
    if os.path.exists(side) and not (os.path.isfile(side) or os.path.isdir(side)):
        return None
    with open(side, "rb") as file:
        start = file.read(64)
    is_json = start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{")
    is_named_so = os.fspath(side).lower().endswith((".json", ".jsonl"))
    return start[4:8] != b"TFL3" and (is_json or is_named_so)


def _time_models(
    models: Sequence[Any],
    inputs: Sequence[Any],
    limits: dict[str, float],
    progress: Progress,
    options: dict[str, Any],
) -> Alternated:
    for name in take(dict(options), ["on_b", "board_b"]):
        raise UsageError(f"two models are timed in turns on one board, so leave out {flag(name)}")
    (where, _), workloads = two_sides(models[0], models[1], one_run(inputs), options)
    if "memory" in limits and isinstance(where, rpc.Session):
        raise UsageError("an open session has one peak of memory for both models: give its Board")
    for workload, name in zip(workloads, distinct_names([x.file.source.name for x in workloads])):
        workload.checked().file.facts.name = name
    return alternate(workloads, where, limits, workloads[0].job.max_secs, progress)


def _compare(
    a: Sequence[Series],
    b: Sequence[Series],
    limits: dict[str, float],
    allow_unmatched: bool,
    alternated: Alternated | None,
) -> TimingComparison:
    matched = match(a, b)
    taken = set(matched.values())
    older = [x for x in (*a, *b) if x.is_superseded and x not in matched and x not in taken]
    pairs: list[tuple[Series | None, Series | None]]
    pairs = [(x, matched.get(x)) for x in a if x in matched or not x.is_superseded]
    pairs += [(None, y) for y in b if y not in taken and not y.is_superseded]
    timed = sum(bool(x.repeats and y.repeats) for x, y in matched.items())

    cells, exceeded, gaps, undecided = [], [], [], False
    notes: dict[str, list[str]] = defaultdict(list)
    for x, y in pairs:
        cell = CellComparison("", _timing(x) if x else None, _timing(y) if y else None)
        cells.append(cell)
        if not (x and y and x.repeats and y.repeats):
            cell.verdict, cause = _gap(x, y)
            broke = x and y and x.repeats
            if limits and (broke or not allow_unmatched):
                hint = "" if broke else " To pass without it, give --allow-unmatched."
                gaps.append(f"{cell.name}: {cause}{hint}")
            else:
                notes[cause].append(cell.name)
            continue
        ratios = _fill_in(cell, x, y, timed, alternated)
        for name, limit in limits.items():
            ratio, low, high = ratios[name]
            span = f" ({low - 1:.1%} to {high - 1:.1%})" * (low < high)
            if low > 1 + limit:
                found = _MORE[name].format(f"{ratio - 1:.1%}")
                exceeded.append(
                    f"{cell.name}: {found}{span}, and --fail-{name} allows {limit * 100:g}%."
                )
            elif high > 1 + limit:
                undecided = True
                if ratio > 1 + limit:
                    how = "give a longer --max-secs" if alternated else _REPEAT
                    found = _MORE[name].format(f"{ratio - 1:.1%}")
                    notes[f"{found}, but that is within the noise. To tell, {how}."].append(
                        cell.name
                    )
        for text in _warnings(x, y, ratios["slower"][0], bool(alternated)):
            notes[text].append(cell.name)
    if not timed:
        gaps.append("No cell has a result in both files, so nothing was compared.")
    warnings = [text + _where(names, len(cells)) for text, names in notes.items()]
    if older:
        warnings.append(
            "Where a file has several versions of a model, the newest is compared. Left out: "
            f"{older[0]}{f'; and {len(older) - 1} more' * (len(older) > 1)}."
        )
    outcome = "undecided" if undecided else "passed"
    return TimingComparison(
        passed=not (exceeded or gaps),
        outcome="failed" if exceeded else "incomplete" if gaps else outcome,
        confidence=_alternation.CONFIDENCE if alternated else _noise.CONFIDENCE,
        rounds=sum(map(len, alternated.rows)) if alternated else None,
        **{f"fail_{name}": limits.get(name) for name in _MORE},  # type: ignore[arg-type]
        cells=cells,
        failures=exceeded + gaps,
        warnings=warnings,
    )


def _fill_in(
    cell: CellComparison, a: Series, b: Series, cells: int, alternated: Alternated | None
) -> dict[str, tuple[float, float, float]]:
    """Set a cell's ratios, and return each with its bounds, by the name of its limit."""
    ratios = {"slower": _noise.ratio(_noise.combine(a.repeats), _noise.combine(b.repeats), cells)}
    for name, spread in _noise.SPREADS.items():
        ours, theirs = (_noise.of_figures(each.figures[name], spread) for each in (a, b))
        ratios[name] = _noise.ratio(ours, theirs, cells)
    if alternated:
        ratios = alternated.ratios
    cell.ratio, cell.ratio_low, cell.ratio_high = _, low, high = ratios["slower"]
    cell.verdict = "slower" if low > 1 else "faster" if high < 1 else "within noise"
    for name in _noise.SPREADS:
        setattr(cell, name, Change(median(a.figures[name]), median(b.figures[name]), *ratios[name]))
    return ratios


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


def _warnings(a: Series, b: Series, ratio: float, alternated: bool) -> Iterator[str]:
    yield from _differences(a, b, alternated)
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
    if new > _UNEVEN * max(ratio, 1) * old and not alternated:
        yield (
            "B's median rose by more than its fast runs, which the ratio is of. Its board was "
            "busier or throttled, or only some runs are slower."
        )


def _where(names: Sequence[str], total: int) -> str:
    if total == 1:
        return ""
    return f" ({names[0]}{f'; and {len(names) - 1} more' * (len(names) > 1)})"
