"""The cells of a results file, and which of another file's each stands for."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import product

from packcall._compare._noise import Estimate, estimate
from packcall._text import count
from packcall.results._benchmark import Benchmark, Failure, Row
from packcall.results._sweep import settings_of, telling_apart


@dataclass(eq=False)
class Series:
    """All that a file says of one cell, without the samples."""

    model: str
    sha256: str
    place: str
    target: str
    threads: int
    cell_id: str | None = None
    variant: tuple[str, ...] = ()  # Signature and shapes, which a failure does not record.
    engine: str = ""  # With the delegate and its options.
    settings: dict[str, str] = field(default_factory=dict)
    telling: str = ""  # The settings that tell it from the others of its name in the file.
    boards: set[str] = field(default_factory=set)  # Every name that its board goes by.
    tag: str | None = None
    host_name: str = ""
    latest: tuple[str, int] = ("", 0)  # When its last row was started, and where that row is.
    is_superseded: bool = False  # The file has a newer model of its name.
    error: str | None = None
    marks: set[Hashable] = field(default_factory=set)  # One for each measurement.
    repeats: list[Estimate] = field(default_factory=list)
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
        identity = new.cell_id or (str(new), new.sha256, new.tag, new.variant, new.engine)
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
            _add(series, row)
    if not cells:
        raise ValueError(f"{name} has no results")
    found = list(cells.values())
    _mark_superseded(found)
    described = [((str(each), each.is_superseded), each.settings) for each in found]
    for series, telling in zip(found, telling_apart(described)):
        older = f"older version {series.tag or series.sha256[:8]}" * series.is_superseded
        series.telling = ", ".join(filter(None, (telling, older)))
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
    series.cell_id, series.settings = row.cell.id if row.cell else None, settings_of(row)
    series.boards = {place}
    if isinstance(row, Benchmark):
        if not (row.cell and row.cell.on and ":" not in place and "/" not in place):
            series.boards.add(row.board.name)  # A key's cells go to any of its boards.
        series.host_name = row.board.host_name
        series.tag = row.tag
        del series.settings[
            "tag"
        ]  # It tells versions apart, and so must not keep two from pairing.
        series.variant = row.signature or "", *(str(each.shape) for each in row.inputs)
        series.variant += tuple(series.settings[key] for key in ("load", "cpus", "xnnpack"))
        series.engine = row.engine
        if placed := row.placement:
            series.engine += f" {placed.library} {sorted(placed.options.items())}"
    return series


def figures_of(result: Benchmark) -> dict[str, float]:
    """What can be limited besides its time, by the end of the limit's flag."""
    return {"memory": result.peak_rss_mb, "size": result.model.size_bytes, "load": result.load_ms}


def _add(series: Series, result: Benchmark) -> None:
    series.repeats.append(estimate(result.samples_ms))
    series.medians_ms.append(result.latency_ms.median)
    for name, figure in figures_of(result).items():
        series.figures[name].append(figure)
    series.warnings.update(dict.fromkeys(result.warnings))
    for name, value in _conditions(result).items():
        if value:
            series.conditions[name].add(str(value))
    if result.conditions and result.conditions.before.temperature_c is not None:
        series.temperatures_c.append(result.conditions.before.temperature_c)


def _conditions(result: Benchmark) -> dict[str, object]:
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
        **{name: settings_of(result)[name] for name in ("load", "cpus", "xnnpack")},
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
    models += [lambda s: (s.model, s.sha256), lambda s: s.model] * by_name
    models.append(lambda s: one_model or (s.sha256, by_name or s.tag))
    details: list[Callable[[Series], Hashable]] = [
        lambda s: s.cell_id or s,
        lambda s: tuple(s.settings.items()),
        lambda s: tuple(item for item in s.settings.items() if item[0] != "engine"),
        lambda s: (s.variant, s.engine),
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
