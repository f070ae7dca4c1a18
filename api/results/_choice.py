"""Which of a sweep's rows to ship: the Pareto front, and the best that is within the limits."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Optional

import msgspec

from packcall._text import milliseconds
from packcall.results._benchmark import Benchmark
from packcall.results._document import Document, Table
from packcall.results._evaluation import shown, title

if TYPE_CHECKING:
    from packcall.results._screen import Screen

_MIB = 1 << 20


class Criteria(NamedTuple):
    statistic: str = "median"  # Of the latency.
    max_latency: float | None = None
    max_memory: float | None = None
    max_size: float | None = None
    least: Mapping[str, float] = {}
    baseline: Sequence[str] = ()  # Words, each of which must be among a row's names.


class Candidate(msgspec.Struct):
    row: int  # Its position among the results.
    name: str
    latency_ms: float
    accuracy: Optional[float]
    interval: Optional[tuple[float, float]]
    size_mb: float
    peak_rss_mb: float
    unmet: list[str]  # The limits that it is beyond.
    pareto: bool = False  # No other is as fast and as accurate, and better in one.
    ratio: Optional[float] = None  # Its latency over the baseline's.


class Ranking(msgspec.Struct):
    """The candidates of one board, the fastest first."""

    board: str
    metric: Optional[str]
    candidates: list[Candidate]
    best: Optional[int] = None  # A row, like `baseline`.
    baseline: Optional[int] = None
    verdict: str = ""


class Choice(Document, kw_only=True):
    """It is true if a candidate meets the limits, on any board."""

    statistic: str
    rankings: list[Ranking]
    passed: bool
    warnings: list[str]

    def __bool__(self) -> bool:
        return self.passed

    def _summary(self) -> str:
        return " ".join(each.verdict for each in self.rankings)

    def _show(self, screen: Screen) -> None:
        for ranking in self.rankings:
            heading, titles, rows = self._table(ranking)
            screen.heading(heading)
            screen.table(titles, rows)
            screen.line()
            screen.line((ranking.verdict, "bold"))

    def _table(self, ranking: Ranking) -> Table:
        metric = ranking.metric or ""

        def line(each: Candidate) -> Sequence[str]:
            marks = {"best": ranking.best, "baseline": ranking.baseline}
            notes = [word for word, row in marks.items() if row == each.row]
            return (
                each.name,
                milliseconds(each.latency_ms),
                "" if each.ratio is None else f"{each.ratio:.2f}",
                "" if each.accuracy is None else shown(metric, each.accuracy),
                " to ".join(shown(metric, x) for x in each.interval or ()),
                "*" * each.pareto,
                f"{each.size_mb:.3g} MiB",
                f"{each.peak_rss_mb:.0f} MiB",
                ", ".join([*notes, *(f"misses {_subject(limit)}" for limit in each.unmet)]),
            )

        titles = "candidate", f">{self.statistic}", ">ratio", f">{title(metric)}", "95% interval"
        titles_too = "Pareto", ">size", ">memory", "notes"
        return f"On {ranking.board}", (*titles, *titles_too), list(map(line, ranking.candidates))


class Named(NamedTuple):
    position: int
    row: Benchmark
    names: Sequence[str]  # Its model, and then whatever else tells it from the others.
    words: Sequence[str]  # All that --baseline may call it by.


def choose(rows: Iterable[Named], criteria: Criteria) -> Choice:
    """A key whose boards shared the cells counts as one board, with a warning."""
    rankings: dict[tuple[str, str | None], Ranking] = {}
    seen: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    baselines: dict[str, Candidate] = {}
    for position, row, names, words in rows:
        is_pooled = row.cell and row.cell.on and not row.cell.board
        board = row.cell.on if row.cell and is_pooled else row.board.name
        metric = _metric(row, criteria)
        candidate = _candidate(position, ", ".join(filter(None, names)), row, metric, criteria)
        rankings.setdefault((board, metric), Ranking(board, metric, [])).candidates.append(
            candidate
        )
        seen[board, "boards"][row.board.name] = None
        if row.accuracy:
            data = f"{row.accuracy.samples} samples of {os.path.basename(row.accuracy.data)}"
            seen[board, "data"][data] = None
        if criteria.baseline and set(criteria.baseline) <= set(words):
            baselines.setdefault(board, candidate)

    warnings = [
        f"On {board}, the candidates are ranked together though they had different {what}: "
        f"{', '.join(found)}.{' For one ranking a board, give --each-board.' * (what == 'boards')}"
        for (board, what), found in seen.items()
        if len(found) > 1
    ]
    if criteria.baseline and not baselines:
        warnings.append(f"No result is the --baseline {','.join(criteria.baseline)}.")
    for ranking in rankings.values():
        _rank(ranking, criteria)
        if baseline := baselines.get(ranking.board) or next(iter(baselines.values()), None):
            ranking.baseline = baseline.row
            for each in ranking.candidates if baseline.latency_ms else ():
                each.ratio = each.latency_ms / baseline.latency_ms
            if ranking.board not in baselines:
                other = next(iter(baselines))
                warnings.append(f"The ratios on {ranking.board} are to a baseline on {other}.")
    return Choice(
        statistic=criteria.statistic,
        rankings=list(rankings.values()),
        passed=any(each.best is not None for each in rankings.values()),
        warnings=warnings,
    )


def _subject(limit: str) -> str:
    """Such as "latency" for "--max-latency 33", or "top1" for "--min top1=0.9"."""
    return re.split("[ =]", re.sub("^--(max-|min )?", "", limit))[0]


def _metric(row: Benchmark, criteria: Criteria) -> str | None:
    """The first that has a limit, or else the task's first."""
    metrics = row.accuracy.metrics if row.accuracy else {}
    return next((each for each in (*criteria.least, *metrics) if each in metrics), None)


def _candidate(
    position: int, name: str, row: Benchmark, metric: str | None, criteria: Criteria
) -> Candidate:
    latency, size = getattr(row.latency_ms, criteria.statistic), row.model.size_bytes / _MIB
    most = [
        ("--max-latency", criteria.max_latency, latency),
        ("--max-memory", criteria.max_memory, row.peak_rss_mb),
        ("--max-size", criteria.max_size, size),
    ]
    unmet = [f"{flag} {limit:g}" for flag, limit, value in most if limit and not value <= limit]
    metrics = row.accuracy.metrics if row.accuracy else {}
    is_partial = row.accuracy and row.accuracy._is_partial
    for each, limit in criteria.least.items():
        if is_partial or each not in metrics or metrics[each] < limit:
            unmet.append(f"--min {each}={limit:g}")
    if row.sustained and row.sustained.kept_up is False:
        unmet.append("--rate")
    interval = row.accuracy.intervals[metric] if row.accuracy and metric else None
    accuracy = metrics[metric] if metric else None
    return Candidate(position, name, latency, accuracy, interval, size, row.peak_rss_mb, unmet)


def _rank(ranking: Ranking, criteria: Criteria) -> None:
    """The best is the most accurate or, given --min without --max-latency, the fastest."""
    candidates, highest = ranking.candidates, -1.0
    candidates.sort(key=lambda each: (each.latency_ms, -(each.accuracy or 0)))
    for each in candidates:
        if each.accuracy is not None and each.accuracy > highest:
            each.pareto, highest = True, each.accuracy
    if not (within := [each for each in candidates if not each.unmet]):
        ranking.verdict = " ".join(_shortfalls(ranking))
        return
    by_speed = not ranking.metric or (criteria.least and not criteria.max_latency)
    best = within[0] if by_speed else max(within, key=lambda each: each.accuracy or 0)
    is_limited = any((*criteria[1:5], len(within) < len(candidates)))
    ranking.best = best.row
    ranking.verdict = (
        f"On {ranking.board}, the {'fastest' if by_speed else 'most accurate'}"
        f"{' within the limits' * is_limited} is {_described(best, ranking)}."
    )
    low = best.interval[0] if best.interval else 1
    if (rival := next(x for x in within if x is best or (x.accuracy or 0) >= low)) is not best:
        ranking.verdict += f" Faster, and within its interval, is {_described(rival, ranking)}."


def _shortfalls(ranking: Ranking) -> Iterator[str]:
    candidates = ranking.candidates
    hopeless = [x for x in candidates[0].unmet if all(x in each.unmet for each in candidates)]
    if hopeless:
        yield f"On {ranking.board}, nothing meets {' or '.join(hopeless)}."
    else:
        limits = dict.fromkeys(limit for each in candidates for limit in each.unmet)
        yield f"On {ranking.board}, nothing meets {' and '.join(limits)} at once."
    fewest = min(len(each.unmet) for each in candidates)
    near = [each for each in candidates if len(each.unmet) == fewest]
    by_accuracy = near[0].unmet[0].startswith("--min")
    nearest = max(near, key=lambda each: each.accuracy or 0) if by_accuracy else near[0]
    yield f"Nearest is {_described(nearest, ranking)}."


def _described(candidate: Candidate, ranking: Ranking) -> str:
    figures = [milliseconds(candidate.latency_ms), f"{candidate.peak_rss_mb:.0f} MiB"]
    if ranking.metric and candidate.accuracy is not None:
        figures.insert(1, f"{title(ranking.metric)} {shown(ranking.metric, candidate.accuracy)}")
    return f"{candidate.name} ({', '.join(figures)})"
