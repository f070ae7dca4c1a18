"""The cells of a results file, and which of another file's each stands for."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import product

from packcall._compare._noise import Estimate, estimates
from packcall._text import count, shapes
from packcall.results._benchmark import Benchmark, Failure, Row
from packcall.results._sweep import RowName
from packcall.runtime._measure._timing import Plan

# Results of `bench` that differ only in these are repeats.
_REPEATABLE = *Plan.__struct_fields__, "input"


@dataclass(eq=False)
class Series:
    """All that a file says of one cell, without the samples."""

    model: str
    sha256: str
    place: str
    target: str
    threads: int
    cell_id: str | None = None
    variant: tuple[str, ...] = ()  # What only a row that ran records, such as shapes.
    engine: str = ""
    settings: frozenset[tuple[str, str]] = frozenset()  # Its recorded options, but for the tag.
    telling: str = ""  # The settings that tell it from the others of its name in the file.
    boards: set[str] = field(default_factory=set)  # Every name that its board goes by.
    tag: str | None = None
    host_name: str = ""
    latest: tuple[str, int] = ("", 0)  # When its last row was started, and where that row is.
    is_superseded: bool = False  # The file has a newer model of its name.
    error: str | None = None
    marks: set[Hashable] = field(default_factory=set)  # One for each measurement.
    repeats: list[dict[str, Estimate]] = field(default_factory=list)
    medians_ms: list[float] = field(default_factory=list)
    figures: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    conditions: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    temperatures_c: list[float] = field(default_factory=list)
    warnings: dict[str, None] = field(default_factory=dict)

    def __str__(self) -> str:
        parts = self.model, self.place, self.target, count(self.threads, "thread"), self.telling
        return ", ".join(filter(None, parts))


def gather(rows: Iterable[Row], name: str) -> list[Series]:
    cells: dict[Hashable, Series] = {}
    newest = ""
    for position, row in enumerate(rows):
        new = _series(row)
        identity = new.cell_id or (
            str(new),
            new.sha256,
            new.tag,
            new.settings,
            new.variant,
            new.engine,
        )
        series = cells.setdefault(identity, new)
        series.boards |= new.boards
        if isinstance(row, Failure):
            series.error = f"{row.error.type}: {row.error.message}"
            series.latest = max(series.latest, (newest, position))  # It records no time.
            continue
        if not row.samples_ms or min(row.samples_ms) < 0:
            raise ValueError(f"{name} has no usable samples_ms for {series}")
        newest = max(newest, row.started)
        series.latest = max(series.latest, (row.started, position))
        # A line that was copied twice is not a second measurement.
        if (mark := (row.started, hash(tuple(row.samples_ms)))) not in series.marks:
            series.marks.add(mark)
            _add(series, row, new.settings)
    if not cells:
        raise ValueError(f"{name} has no results")
    found = list(cells.values())
    _mark_superseded(found)
    alike: dict[Hashable, list[Series]] = defaultdict(list)
    for series in found:
        alike[str(series), series.is_superseded].append(series)
    for group in alike.values():
        traits = [{*(text for _, text in x.settings), *x.variant, x.engine} for x in group]
        shared = set.intersection(*traits)
        for series, own in zip(group, traits):
            parts = sorted(own - shared)
            if series.is_superseded:
                parts.append(f"older version {series.tag or series.sha256[:8]}")
            series.telling = ", ".join(filter(None, parts))
    return found


def _mark_superseded(cells: Sequence[Series]) -> None:
    """A file that is kept between builds holds several versions of a model, and the last counts."""
    newest: dict[Hashable, Series] = {}
    for series in sorted(cells, key=lambda each: each.latest):
        newest.update({(series.model, series.target, board): series for board in series.boards})
    for series in cells:
        rivals = (newest[series.model, series.target, board] for board in series.boards)
        last = max(rivals, key=lambda each: each.latest)
        is_retagged = last.repeats and series.repeats and last.tag != series.tag
        series.is_superseded = bool(last.sha256 != series.sha256 or is_retagged)


def _series(row: Row) -> Series:
    if row.cell:
        place = "/".join(filter(None, (row.cell.on, row.cell.board)))
        target, threads = row.cell.target, row.cell.threads
    else:
        assert isinstance(row, Benchmark)
        place, threads = row.board.name, row.threads
        target = row.placement.target.partition(":")[0] if row.placement else "cpu"
    series = Series(row.model.name, row.model.sha256, place, target, threads)
    # A tag tells versions apart, and so must not keep two from pairing.
    unwanted = ["tag"] if row.cell else ["tag", *_REPEATABLE]
    series.settings = frozenset(x for x in RowName.of(row).settings if x[0] not in unwanted)
    series.cell_id = row.cell.id if row.cell else None
    series.boards = {place}
    if isinstance(row, Benchmark):
        if not (row.cell and row.cell.on and ":" not in place and "/" not in place):
            series.boards.add(row.board.name)  # A key's cells go to any of its boards.
        series.host_name = row.board.host_name
        series.tag = row.tag
        delegate = row.placement.options if row.placement else {}
        series.variant = (
            row.signature or "",
            shapes(each.shape for each in row.inputs),
            *sorted(f"{key}={value}" for key, value in delegate.items()),
        )
        series.engine = row.engine
    return series


def figures_of(result: Benchmark) -> dict[str, float]:
    """Return what can be limited besides its time, by the end of the limit's flag."""
    return {"memory": result.peak_rss_mb, "size": result.model.size_bytes, "load": result.load_ms}


def _add(series: Series, result: Benchmark, settings: Iterable[tuple[str, str]]) -> None:
    series.repeats.append(estimates(result.samples_ms))
    series.medians_ms.append(result.latency_ms.median)
    for name, figure in figures_of(result).items():
        series.figures[name].append(figure)
    series.warnings.update(dict.fromkeys(result.warnings))
    for name, value in _conditions(result, settings).items():
        if value:
            series.conditions[name].add(str(value))
    if result.conditions and result.conditions.before.temperature_c is not None:
        series.temperatures_c.append(result.conditions.before.temperature_c)


def _conditions(result: Benchmark, settings: Iterable[tuple[str, str]]) -> dict[str, object]:
    board, placement = result.board, result.placement
    found: dict[str, object] = {
        "board": board.name,
        "machine": board.machine,
        "system": board.system,
        "number of cores": board.cores,
        "number of threads": result.threads,
        "engine": f"{result.engine} {result.engine_version}",
        "packcall version": board.versions.get("packcall"),
        "target": placement.target if placement else "cpu",
        "signature": result.signature,
        "set of options": ", ".join(sorted(text for _, text in settings)) or "none",
        "input shape": " ".join(str(list(each.shape)) for each in result.inputs),
    }
    if placement:
        found["delegate"] = f"{placement.library} {placement.library_version} {placement.options}"
    if conditions := result.conditions:
        before, after = conditions.before, conditions.after
        found["CPU"] = conditions.cpu
        found["board model"] = conditions.board_model
        found["governor"] = " ".join(sorted({clock.governor for clock in after.clocks}))
        found["clock limit"] = " ".join(
            f"{clock.limit_mhz:.0f} MHz" for clock in after.clocks if clock.limit_mhz
        )
        found["throttling"] = " ".join(sorted({*before.flags, *after.flags})) or "none"
    return found


def match(a: Sequence[Series], b: Sequence[Series]) -> dict[Series, Series]:
    """Pair the cells of current models, and then what is left with the same model's older cells."""
    current_a, current_b = ([x for x in side if not x.is_superseded] for side in (a, b))
    if len(current_a) == len(current_b) == 1:
        pairs = {current_a[0]: current_b[0]}
    else:
        pairs = _pair(current_a, current_b, by_name=True)
    taken = set(pairs.values())
    rest = [y for y in b if y not in taken]
    return pairs | _pair([x for x in a if x.is_superseded], rest, by_name=False)


def _pair(a: Sequence[Series], b: Sequence[Series], by_name: bool) -> dict[Series, Series]:
    """Pair cells by ever looser keys, and only where a key has one cell on each side.

    The board is ignored only if the files share none, and the model only if each file has one. So
    a cell that is missing is never covered by some other cell.
    """
    one_model = by_name and all(len({each.model for each in side}) == 1 for side in (a, b))
    models: list[Callable[[Series], Hashable]] = [lambda s: (s.model, s.sha256, s.tag)]
    if by_name:
        models += lambda s: (s.model, s.sha256), lambda s: s.model
    models.append(lambda s: one_model or (s.sha256, by_name or s.tag))
    details: list[Callable[[Series], Hashable]] = [
        lambda s: s.cell_id or s,
        lambda s: (s.settings, s.variant, s.engine),
        lambda s: (s.settings, s.variant),
        lambda s: s.settings,
        lambda s: s.variant,
        lambda s: None,
    ]
    pairs: dict[Series, Series] = {}
    for board, model, detail in product(_board_keys(a, b), models, details):
        taken = {*pairs, *pairs.values()}
        groups: dict[Hashable, tuple[list[Series], list[Series]]] = defaultdict(lambda: ([], []))
        for side, cells in enumerate((a, b)):
            for each in cells:
                if each not in taken:
                    key = board(each), model(each), detail(each), each.target, each.threads
                    groups[key][side].append(each)
        pairs.update((x[0], y[0]) for x, y in groups.values() if len(x) == len(y) == 1)
    return pairs


def _board_keys(a: Sequence[Series], b: Sequence[Series]) -> list[Callable[[Series], Hashable]]:
    """A sweep knows a board by the way to it, and `bench` by its name or, once, its host name."""
    ways: list[Callable[[Series], set[str]]] = [
        lambda s: {s.place},
        lambda s: s.boards,
        lambda s: s.boards | {s.host_name} - {""},
    ]
    keys: list[Callable[[Series], Hashable]] = []
    for names in ways:
        ours, theirs = ({name for each in side for name in names(each)} for side in (a, b))
        if shared := ours & theirs:
            keys.append(functools.partial(_shared_names, names, shared))
    return keys or [lambda s: None]


def _shared_names(names: Callable[[Series], set[str]], shared: set[str], cell: Series) -> Hashable:
    return frozenset(names(cell) & shared) or cell
