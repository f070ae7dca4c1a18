"""Which of a sweep's rows to ship: the Pareto front, and the best that is proven within limits."""

from __future__ import annotations

import functools
import os
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Union

from packcall._data._datasets import digest_of, read_dataset
from packcall._eval._gate import outcome_of
from packcall._options import Limits, Proof, Scoring
from packcall._options._declaring import changed
from packcall._render._findings import metric_text, metric_title, recipe_text
from packcall._sweep._watch import digest_of_path
from packcall._text import count, milliseconds
from packcall.results._benchmark import Benchmark, Failure, Row
from packcall.results._document import Result
from packcall.results._file import read_results
from packcall.results._sweep import Candidate, Choice, Ranking, RowName, Sweep, name_rows

#: A results file, one row, or several.
Results = Union[str, "os.PathLike[str]", Row, Iterable[Row]]

_MIB = 1 << 20
_OF_THE_DATA = "data", "limit"
_STALE = "its model or data has changed"
_SKIPPED, _UNDECIDED = "some data was left out", "undecided "


def load_results(results: Results) -> Sweep:
    """Read what `sweep` or `bench --json` stored. Cells that have only failures come last."""
    if isinstance(results, Sweep):
        return results
    if isinstance(results, (str, os.PathLike)):
        rows = Sweep(read_results(results))
    else:
        rows = Sweep(map(_checked, [results] if isinstance(results, Result) else results))
    rows.choice = choose(rows, Limits(), Proof())
    return rows


def _checked(row: object) -> Row:
    if not isinstance(row, (Benchmark, Failure)):
        raise TypeError(f"a row is a Benchmark or a Failure, not a {type(row).__name__}")
    return row


def choose(rows: Sweep, limits: Limits, proof: Proof, checks_files: bool = False) -> Choice | None:
    """Rank the rows of each board, if they have accuracy or there are limits.

    A key whose boards shared the cells counts as one board, with a warning. With `checks_files`,
    the data that each row was scored on is read again, if it is still there.
    """
    if not (changed(limits) or any(getattr(row, "accuracy", None) is not None for row in rows)):
        return None
    statistic = limits.max_latency.statistic if limits.max_latency else "median"
    stale, warnings = _stale(rows, checks_files)
    rankings: dict[tuple[str, str | None], Ranking] = {}
    seen: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    baselines: dict[str, Candidate] = {}
    served, failed = set(), {}
    for position, (row, name, words) in enumerate(_named(rows)):
        if isinstance(row, Failure):
            failed[row.cell.on, row.cell.board] = row.cell.board or row.cell.on or "this machine"
            continue
        served.add(row.cell and (row.cell.on, row.cell.board))
        board = row.cell.on if row.cell and row.cell.on and not row.cell.board else row.board.name
        metric = _metric(row, limits)
        candidate = _candidate(position, name, row, statistic, metric)
        candidate.unmet = (
            [_STALE] if position in stale else list(_unmet(row, candidate, limits, proof))
        )
        rankings.setdefault((board, metric), Ranking(board, metric, [])).candidates.append(
            candidate
        )
        seen[board, "boards"][row.board.name] = None
        if row.accuracy is not None and position not in stale:
            data = f"{row.accuracy.samples} samples of {os.path.basename(row.accuracy.data)}"
            seen[board, "data"][data] = None
        if limits.baseline and set(limits.baseline) <= words:
            baselines.setdefault(board, candidate)
    rankings |= {
        (x, None): Ranking(x, None, []) for place, x in failed.items() if place not in served
    }

    advice = {"boards": " For a ranking on each board, give --each-board.", "data": ""}
    warnings += [
        f"On {board}, the candidates are ranked together though they had different {what}: "
        f"{', '.join(found)}.{advice[what]}"
        for (board, what), found in seen.items()
        if len(found) > 1
    ]
    if limits.baseline and not baselines:
        warnings.append(f"No result is the --baseline {','.join(limits.baseline)}.")
    for ranking in rankings.values():
        _rank(ranking, limits)
        if checks_files and len(seen[ranking.board, "data"]) > 1 and not proof.allow_undecided:
            ranking.best = None
            ranking.verdict = (
                f"On {ranking.board}, no best is named, as the rows were scored on different data. "
                "Sweep them together, or give --allow-undecided."
            )
        warnings += _add_ratios(ranking, baselines)
    have_best = [each.best is not None for each in rankings.values()]
    return Choice(
        statistic=statistic,
        rankings=list(rankings.values()),
        passed=any(have_best) and (all(have_best) or proof.allow_undecided),
        warnings=warnings,
    )


def _named(rows: Sweep) -> Iterator[tuple[Row, str, set[str]]]:
    """Yield each row, what tells it from the others, and all that --baseline may call it."""
    names = name_rows(rows)
    shas = [row.model.sha256[:8] for row in rows]
    versions = Counter(model for model, _ in {(x.model, sha) for x, sha in zip(names, shas)})
    has_targets, has_threads = (len({x[i] for x in names}) > 1 for i in (3, 4))
    for row, name, sha in zip(rows, names, shas):
        parts = [name.model, sha if versions[name.model] > 1 else ""]
        parts += [
            name.target if has_targets else "",
            count(name.threads, "thread") if has_threads else "",
        ]
        words = {
            *map(str, name[:5]),
            os.path.basename(name.model),
            getattr(row, "tag", None) or "",
            sha,
        }
        yield row, ", ".join(filter(None, [*parts, name.settings_text])), words


class _Reading(NamedTuple):
    """A file, with all that its digest depends on. Only a labelled set has `scoring`."""

    path: str
    scoring: Scoring | None = None
    task: str | None = None

    def digest_now(self) -> str:
        if self.scoring:
            return digest_of(read_dataset(self.path, self.scoring, self.task))
        return digest_of_path(self.path)


def _stale(rows: Sweep, checks_files: bool) -> tuple[set[int], list[str]]:
    """Return the rows whose model, data or labels have changed since. Also return any warnings.

    A later row of the same name and settings may show that, by its model or by a file's digest. Of
    two such rows that were both scored, the cell's id shows it too.
    """
    models: dict[Hashable, str] = {}
    cells: dict[Hashable, str] = {}
    digests: dict[_Reading, str] = {}
    timed, scored, warnings = [], [], []
    for position, row in enumerate(rows):
        if isinstance(row, Benchmark) and row.cell:
            name = RowName.of(row)
            settings = frozenset(each for each in name.settings if each[0] not in _OF_THE_DATA)
            slot = (*name[:2], row.cell.board, *name[3:5], settings)
            models[slot] = row.model.sha256
            timed.append((position, slot, row.model.sha256))
            if row.accuracy is None:
                continue
            own = {_reading(path, row.options or {}): x for path, x in row.digests.items()}
            cells[slot] = row.cell.id
            digests.update(own)
            scored.append((position, slot, row.cell.id, own))
    for reading in digests if checks_files else ():
        try:
            digests[reading] = reading.digest_now()
        except (OSError, ValueError):  # The files may be another machine's.
            missing = os.path.basename(reading.path)
            warnings.append(f"{missing} is no longer where it was scored, and may have changed.")
    replaced = {position for position, slot, model in timed if models[slot] != model}
    outdated = {
        position
        for position, slot, cell, own in scored
        if cells[slot] != cell or any(digests[key] != each for key, each in own.items())
    }
    return replaced | outdated, list(dict.fromkeys(warnings))


def _reading(path: str, options: Mapping[str, Any]) -> _Reading:
    """Return how a row with these options read a file."""
    if os.path.basename(path) != options.get("data"):
        return _Reading(path)
    scoring = Scoring(limit=options.get("limit"), label_column=options.get("label_column"))
    return _Reading(path, scoring, options.get("task"))


def _metric(row: Benchmark, limits: Limits) -> str | None:
    """Return the first that has a limit, or else the task's first."""
    metrics = {} if row.accuracy is None else row.accuracy.metrics
    return next((each for each in (*limits.min, *metrics) if each in metrics), None)


def _candidate(
    position: int, name: str, row: Benchmark, statistic: str, metric: str | None
) -> Candidate:
    scored = row.accuracy if metric else None
    return Candidate(
        position,
        name,
        getattr(row.latency_ms, statistic),
        None if scored is None else scored.metrics[metric or ""],
        None if scored is None else scored.intervals[metric or ""],
        row.model.size_bytes / _MIB,
        row.peak_rss_mb,
        unmet=[],
        recipe=recipe_text(scored.recipe) if scored is not None and scored.recipe else None,
    )


def _unmet(row: Benchmark, candidate: Candidate, limits: Limits, proof: Proof) -> Iterator[str]:
    most = [
        ("--max-latency", limits.max_latency and limits.max_latency.ms, candidate.latency_ms),
        ("--max-memory", limits.max_memory, candidate.peak_rss_mb),
        ("--max-size", limits.max_size, candidate.size_mb),
    ]
    yield from (f"{flag} {limit:g}" for flag, limit, value in most if limit and not value <= limit)
    for metric, limit in limits.min.items():
        outcome = "failed" if row.accuracy is None else outcome_of(row.accuracy, metric, limit)
        if outcome == "failed":
            yield f"--min {metric}={limit:g}"
        elif outcome == "undecided" and not proof.allow_undecided:
            yield _UNDECIDED + metric
    if row.sustained and row.sustained.kept_up is False:
        yield "--rate"
    if row.accuracy is not None and row.accuracy.skipped and not proof.allow_skipped:
        yield _SKIPPED


def _add_ratios(ranking: Ranking, baselines: Mapping[str, Candidate]) -> Iterator[str]:
    """Give each candidate its ratio to a baseline, and yield any warning."""
    if baseline := baselines.get(ranking.board) or next(iter(baselines.values()), None):
        ranking.baseline = baseline.row
        for each in ranking.candidates if baseline.latency_ms else ():
            each.ratio = each.latency_ms / baseline.latency_ms
        if ranking.board not in baselines:
            yield f"The ratios on {ranking.board} are to a baseline on {next(iter(baselines))}."


def _rank(ranking: Ranking, limits: Limits) -> None:
    """The best is the most accurate or, given --min without --max-latency, the fastest."""
    ranking.candidates.sort(key=lambda each: (each.latency_ms, -(each.accuracy or 0)))
    candidates, highest = [each for each in ranking.candidates if _STALE not in each.unmet], -1.0
    for each in candidates:
        if each.accuracy is not None and each.accuracy > highest:
            each.pareto, highest = True, each.accuracy
    within = [each for each in candidates if not each.unmet]
    describe = functools.partial(_described, ranking)
    if not within or any(_SKIPPED in each.unmet for each in candidates):
        ranking.verdict = f"On {ranking.board}, {_why_none(ranking, candidates)}"
        return
    by_speed = not ranking.metric or (limits.min and not limits.max_latency)
    best = within[0] if by_speed else max(within, key=lambda each: each.accuracy or 0)
    is_limited = changed(limits).keys() - {"baseline"} or len(within) < len(candidates)
    ranking.best = best.row
    ranking.verdict = (
        f"On {ranking.board}, the {'fastest' if by_speed else 'most accurate'}"
        f"{' within the limits' if is_limited else ''} is {describe(best)}."
    )
    low = best.interval[0] if best.interval else 1
    if (rival := next(x for x in within if x is best or (x.accuracy or 0) >= low)) is not best:
        ranking.verdict += f" Faster, and within its interval, is {describe(rival)}."


def _why_none(ranking: Ranking, candidates: list[Candidate]) -> str:
    if not candidates:
        return (
            "each row's model or data has changed since it was scored. Sweep again."
            if ranking.candidates
            else "every cell failed."
        )
    if any(_SKIPPED in each.unmet for each in candidates):
        return (
            "no best is named, as some of the data was left out. Mend it, or give --allow-skipped."
        )
    for each in candidates:
        if all(limit.startswith(_UNDECIDED) for limit in each.unmet):
            return (
                f"it is undecided whether {_described(ranking, each)} meets --min, which is in "
                "its interval. For a decision, raise --limit or leave it out. To choose without "
                "one, give --allow-undecided."
            )
    missed = [[x for x in each.unmet if x.startswith("--")] for each in candidates]
    if hopeless := [x for x in missed[0] if all(x in each for each in missed)]:
        text = f"nothing meets {' or '.join(hopeless)}."
    else:
        flags = dict.fromkeys(x for each in missed for x in each)
        text = f"nothing meets {' and '.join(flags)} at once."
    fewest = min(len(each.unmet) for each in candidates)
    near = [each for each in candidates if len(each.unmet) == fewest]
    by_accuracy = near[0].unmet[0].startswith("--min")
    nearest = max(near, key=lambda each: each.accuracy or 0) if by_accuracy else near[0]
    return f"{text} Nearest is {_described(ranking, nearest)}."


def _described(ranking: Ranking, candidate: Candidate) -> str:
    figures = [milliseconds(candidate.latency_ms), f"{candidate.peak_rss_mb:.0f} MiB"]
    if (metric := ranking.metric) and candidate.accuracy is not None:
        figures.insert(1, f"{metric_title(metric)} {metric_text(metric, candidate.accuracy)}")
    return f"{candidate.name} ({', '.join(figures)})"
