"""The cells of a results file, and which of another file's each stands for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from packcall._compare._noise import Estimate, estimate
from packcall._result import Benchmark
from packcall._results_file import Failure, Row


@dataclass(eq=False)
class Series:
    """All that a file says of one cell, without the samples."""

    model: str
    sha256: str
    place: str
    target: str
    threads: int
    variant: tuple[str, ...] = ()  # Signature and shapes, which a failure does not record.
    engine: str = ""  # With the delegate and its options.
    error: str | None = None
    marks: set[Hashable] = field(default_factory=set)  # One for each measurement.
    repeats: list[Estimate] = field(default_factory=list)
    medians_ms: list[float] = field(default_factory=list)
    conditions: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    temperatures_c: list[float] = field(default_factory=list)
    warnings: dict[str, None] = field(default_factory=dict)

    def __str__(self) -> str:
        threads = f"{self.threads} thread{'s' * (self.threads != 1)}"
        return ", ".join(filter(None, (self.model, self.place, self.target, threads)))


def gather(rows: Iterable[Row], name: str) -> list[Series]:
    cells: dict[Hashable, Series] = {}
    for row in rows:
        new = _series(row)
        identity = row.cell.id if row.cell else (str(new), new.sha256, new.variant, new.engine)
        series = cells.setdefault(identity, new)
        if isinstance(row, Failure):
            series.error = f"{row.error.type}: {row.error.message}"
            continue
        if not row.samples_ms or min(row.samples_ms) < 0:
            raise ValueError(f"{name} has no usable samples_ms for {series}")
        # A line that was copied twice is not a second measurement.
        if (mark := (row.started, hash(tuple(row.samples_ms)))) not in series.marks:
            series.marks.add(mark)
            _add(series, row)
    if not cells:
        raise ValueError(f"{name} has no results")
    return list(cells.values())


def _series(row: Row) -> Series:
    if row.cell:
        place = "/".join(filter(None, (row.cell.on, row.cell.board)))
        target, threads = row.cell.target, row.cell.threads
    else:
        assert isinstance(row, Benchmark)
        place, threads = row.board.name, row.threads
        target = row.placement.target.partition(":")[0] if row.placement else "cpu"
    series = Series(row.model.name, row.model.sha256, place, target, threads)
    if isinstance(row, Benchmark):
        series.variant = row.signature or "", *(str(each.shape) for each in row.inputs)
        series.engine = row.engine
        if placed := row.placement:
            series.engine += f" {placed.library} {sorted(placed.options.items())}"
    return series


def _add(series: Series, result: Benchmark) -> None:
    series.repeats.append(estimate(result.samples_ms))
    series.medians_ms.append(result.latency_ms.median)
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
    """Pair cells by ever looser keys, and only where a key has one cell on each side.

    The place is ignored only if the files share none, and the model only if each file has one. So
    a cell that is missing is never covered by some other cell.
    """
    if len(a) == len(b) == 1:
        return {a[0]: b[0]}
    same_places = bool({each.place for each in a} & {each.place for each in b})
    one_model = all(len({each.model for each in side}) == 1 for side in (a, b))
    keys: list[Callable[[Series], Hashable]] = [
        lambda s: (s.model, s.sha256, s.variant, s.engine),
        lambda s: (s.model, s.variant, s.engine),
        lambda s: (s.model, s.variant),
        lambda s: s.model,
        lambda s: one_model or s.sha256,
    ]
    pairs: dict[Series, Series] = {}
    for key in keys:
        taken = {*pairs, *pairs.values()}
        groups: dict[Hashable, tuple[list[Series], list[Series]]] = defaultdict(lambda: ([], []))
        for side, cells in enumerate((a, b)):
            for each in cells:
                if each not in taken:
                    setting = same_places and each.place, each.target, each.threads
                    groups[key(each), setting][side].append(each)
        pairs.update((x[0], y[0]) for x, y in groups.values() if len(x) == len(y) == 1)
    return pairs
