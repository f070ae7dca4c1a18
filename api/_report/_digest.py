"""One pass over the results, which keeps only what the page will show."""

from __future__ import annotations

import heapq
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from packcall._report import _samples
from packcall._text import count
from packcall.results._benchmark import Benchmark, Failure, Row
from packcall.results._markup import shortened
from packcall.results._sweep import settings_of
from packcall.runtime._measure._timing import Latency

MAX_LISTED = 2_000
MAX_PLOTTED = 16
_MAX_WINNERS = 12
_MAX_SLOWED = MAX_PLOTTED - _MAX_WINNERS
_SLOWED = 1.15
_MAX_TRENDS = 24
_MAX_GROUPS = 50
_MAX_MEMBERS = 20
_LONGEST_NAME = 160
_LONGEST_CAUSE = 1_500


class Name(NamedTuple):
    """All that may tell one result from another."""

    source: str
    model: str
    board: str
    target: str
    threads: str
    engine: str = ""
    signature: str = ""
    inputs: str = ""
    tag: str = ""
    sha256: str = ""
    plan: str = ""
    started: str = ""

    def words(
        self, fields: Iterable[str] = ("source", "model", "board", "target", "threads")
    ) -> str:
        named = self._replace(threads=count(int(self.threads), "thread"))
        return ", ".join(filter(None, (getattr(named, each) for each in fields)))


class Entry(NamedTuple):
    """A line of the comparison. Entries sort fastest first."""

    median_ms: float
    arrival: int
    name: Name
    latency: Latency
    runs: int
    load_ms: float
    peak_rss_mb: float
    warnings: int


class Plotted(NamedTuple):
    entry: Entry
    result: Benchmark  # Without its samples.
    quantiles: list[float]
    distribution: _samples.Distribution
    course: _samples.Course


@dataclass
class Group:
    """The results that share a warning, or the cells that share a cause."""

    size: int = 0
    first: dict[str, list[Name]] = field(default_factory=dict)  # By their exact text.


class Groups:
    """Texts that differ only in their figures are one group, so none crowds out a rare one."""

    def __init__(self) -> None:
        self.by_gist: dict[str, Group] = {}
        self.total = 0

    def add(self, text: str, name: Name) -> None:
        self.total += 1
        text = shortened(text, _LONGEST_CAUSE)
        gist = re.sub(r"[0-9][0-9.]*", "0", text)
        if gist in self.by_gist or len(self.by_gist) < _MAX_GROUPS:
            group = self.by_gist.setdefault(gist, Group())
            group.size += 1
            if group.size <= _MAX_MEMBERS:
                group.first.setdefault(text, []).append(name)

    @property
    def left_out(self) -> int:
        return self.total - sum(group.size for group in self.by_gist.values())


@dataclass
class Setting:
    """What one board went through, over all of its results."""

    mhz: list[float] = field(default_factory=list)  # Each is the least and the most, or empty.
    temperature_c: list[float] = field(default_factory=list)
    tpu_temperature_c: list[float] = field(default_factory=list)
    load: list[float] = field(default_factory=list)
    governors: set[str] = field(default_factory=set)
    flags: set[str] = field(default_factory=set)

    def add(self, result: Benchmark) -> None:
        if not result.conditions:
            return
        before, after = result.conditions.before, result.conditions.after
        self.flags.update(set(after.past_flags) - set(before.past_flags))
        for reading in (before, after):
            _widen(self.mhz, max((c.mhz for c in reading.clocks if c.mhz), default=None))
            _widen(self.temperature_c, reading.temperature_c)
            _widen(self.load, reading.load)
            for tpu in reading.tpus:
                _widen(self.tpu_temperature_c, tpu.temperature_c)
            self.governors.update(clock.governor for clock in reading.clocks if clock.governor)
            self.flags.update(reading.flags)


def _widen(span: list[float], value: float | None) -> None:
    if value is not None:
        span[:] = min([*span, value]), max([*span, value])


class Digest:
    def __init__(self, rows: Iterable[Row | tuple[str, Row]]) -> None:
        self.results = 0
        self.listed: list[Entry] = []
        self.warnings = Groups()
        self.failures = Groups()
        self.settings: dict[tuple[str, str, str, str, str], Setting] = {}
        self.trends: dict[Name, dict[str, list[float]]] = {}  # The medians of each tag, in order.
        self._first: list[Plotted] = []
        self._winners: dict[str, Plotted] = {}
        self._slowed: list[tuple[float, Plotted]] = []  # A heap.
        for each in rows:
            source, row = each if isinstance(each, tuple) else ("", each)
            if isinstance(row, Failure):
                self.failures.add(f"{row.error.type}: {row.error.message}", _name(source, row))
            else:
                self._add(_name(source, row), row)
        kept = [*self._winners.values(), *(each for _, each in self._slowed), *self._first]
        unique = list({each.entry.arrival: each for each in kept}.values())
        self.plotted = sorted(unique[:MAX_PLOTTED], key=lambda each: each.entry)
        entries = [*(each.entry for each in self.plotted), *sorted(self.listed)]
        self.listed = sorted(list({each.arrival: each for each in entries}.values())[:MAX_LISTED])

    def telling_fields(self) -> list[str]:
        """The usual fields of a name, and as many more as tell the listed results apart."""
        fields = list(Name._fields[:5])
        for size, extra in enumerate(Name._fields[5:], 5):
            before, after = ({e.name[:n] for e in self.listed} for n in (size, size + 1))
            if len(after) > len(before):
                fields.append(extra)
        return fields

    def _add(self, name: Name, result: Benchmark) -> None:
        self.results += 1
        latency = result.latency_ms
        figures = result._runs, result.load_ms, result.peak_rss_mb, len(result.warnings)
        entry = Entry(latency.median, self.results, name, latency, *figures)
        self.listed.append(entry)
        if len(self.listed) > 2 * MAX_LISTED:
            self.listed = heapq.nsmallest(MAX_LISTED, self.listed)
        for warning in result.warnings:
            self.warnings.add(warning, name)
        self.settings.setdefault(_board(name, result), Setting()).add(result)
        self._consider(entry, result)
        series = name._replace(tag="", sha256="", started="")
        if result.tag and (series in self.trends or len(self.trends) < _MAX_TRENDS):
            self.trends.setdefault(series, {}).setdefault(result.tag, []).append(latency.median)

    def _consider(self, entry: Entry, result: Benchmark) -> None:
        """Keep the first results, the fastest models' best, and those that slowed down most."""
        samples = _samples.usable(result.samples_ms)
        if not len(samples):
            return
        rival = self._winners.get(_model(entry))
        if not rival and len(self._winners) == _MAX_WINNERS:
            rival = max(self._winners.values(), key=lambda each: each.entry)
        wins = not rival or entry < rival.entry
        slowing = _samples.slowing(samples)
        slowed = slowing > (self._slowed[0][0] if len(self._slowed) == _MAX_SLOWED else _SLOWED)
        early = len(self._first) < MAX_PLOTTED
        if not (wins or slowed or early):
            return
        plotted = Plotted(
            entry,
            msgspec.structs.replace(result, samples_ms=[]),
            _samples.quantiles(samples),
            _samples.distribution(samples),
            _samples.course(samples),
        )
        if early:
            self._first.append(plotted)
        if wins:
            if rival:
                del self._winners[_model(rival.entry)]
            self._winners[_model(entry)] = plotted
        if slowed:
            heapq.heappush(self._slowed, (slowing, plotted))
            if len(self._slowed) > _MAX_SLOWED:
                heapq.heappop(self._slowed)


def _model(entry: Entry) -> str:
    """Two files of one name are two models."""
    return entry.name.model + entry.name.sha256


def _name(source: str, row: Row) -> Name:
    if isinstance(row, Failure):
        board = row.board_name or row.cell.board or row.cell.on or "this machine"
        parts = [board, row.cell.target, str(row.cell.threads)]
    else:
        target = row.placement.target if row.placement else "cpu"
        inputs = ", ".join("\N{MULTIPLICATION SIGN}".join(map(str, i.shape)) for i in row.inputs)
        parts = [row.board.name, target, str(row.threads), row.engine, row.signature or ""]
        told = settings_of(row)
        plan = ["load"] if row.sustained else ["runs", "warmup", "max_secs"]
        plan += ["cpus"] * bool(row.pinned) + ["xnnpack"] * (not row.xnnpack)
        parts += [
            inputs,
            row.tag or "",
            row.model.sha256[:8],
            ", ".join(map(told.__getitem__, plan)),
        ]
        parts.append(row.started)
    return Name(*(shortened(part, _LONGEST_NAME) for part in (source, row.model.name, *parts)))


def _board(name: Name, result: Benchmark) -> tuple[str, str, str, str, str]:
    """Its source, name, hardware, system and software. A change in any is a new line."""
    board, conditions = result.board, result.conditions
    hardware = [conditions.board_model, conditions.cpu] if conditions else []
    hardware += [board.machine, count(board.cores, "core")]
    versions = {**board.versions, **(conditions.versions if conditions else {})}
    software = ", ".join(f"{package} {version}" for package, version in versions.items())
    return name.source, name.board, ", ".join(filter(None, hardware)), board.system, software
