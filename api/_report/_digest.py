"""A reading of the results that keeps only what the page will show."""

from __future__ import annotations

import heapq
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from packcall._report import _samples
from packcall._text import count, shortened
from packcall.results._benchmark import Benchmark, Failure, Row
from packcall.results._sweep import RowName, name_rows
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
_USUAL_FIELDS = "source", "model", "board", "target", "threads", "settings"


class Name(NamedTuple):
    """All that may tell one result from another."""

    source: str
    model: str
    board: str
    target: str
    threads: str
    settings: str = ""
    tag: str = ""
    sha256: str = ""
    started: str = ""

    def words(self, fields: Iterable[str] = _USUAL_FIELDS) -> str:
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
    def __init__(self, timings: Sequence[tuple[str, Iterable[Row]]]) -> None:
        """`timings` has rows, which can be read twice, with where they came from."""
        self.results = 0
        self.listed: list[Entry] = []
        self.warnings = Groups()
        self.failures = Groups()
        self.settings: dict[tuple[str, str, str, str, str], Setting] = {}
        self.trends: dict[Name, dict[str, list[float]]] = {}  # The medians of each tag, in order.
        self._first: list[Plotted] = []
        self._winners: dict[str, Plotted] = {}
        self._slowed: list[tuple[float, Plotted]] = []  # A heap.
        names = iter(name_rows(row for _, rows in timings for row in rows))
        for source, rows in timings:
            for row in rows:
                name = _name(source, row, next(names))
                if isinstance(row, Failure):
                    self.failures.add(f"{row.error.type}: {row.error.message}", name)
                else:
                    self._add(name, row)
        kept = [*self._winners.values(), *(each for _, each in self._slowed), *self._first]
        unique = list({each.entry.arrival: each for each in kept}.values())
        self.plotted = sorted(unique[:MAX_PLOTTED], key=lambda each: each.entry)
        entries = [*(each.entry for each in self.plotted), *sorted(self.listed)]
        self.listed = sorted(list({each.arrival: each for each in entries}.values())[:MAX_LISTED])

    def telling_fields(self) -> list[str]:
        """The usual fields of a name, and as many more as tell the listed results apart."""
        fields = list(_USUAL_FIELDS)
        for size, extra in list(enumerate(Name._fields))[len(fields) :]:
            before, after = ({e.name[:n] for e in self.listed} for n in (size, size + 1))
            has_tags = extra == "tag" and len({each.name.tag for each in self.listed}) > 1
            if has_tags or len(after) > len(before):
                fields.append(extra)
        return fields

    def _add(self, name: Name, result: Benchmark) -> None:
        self.results += 1
        latency = result.latency_ms
        figures = result.runs, result.load_ms, result.peak_rss_mb, len(result.warnings)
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


def _name(source: str, row: Row, name: RowName) -> Name:
    """The tag stands apart from the other settings, as a trend runs over it."""
    settings = ", ".join(text for key, text in name.settings if key != "tag")
    parts = [name.board or name.on or "this machine", name.target, str(name.threads), settings]
    if isinstance(row, Benchmark):
        parts += [row.tag or "", row.model.sha256[:8], row.started]
    return Name(*(shortened(part, _LONGEST_NAME) for part in (source, name.model, *parts)))


def _board(name: Name, result: Benchmark) -> tuple[str, str, str, str, str]:
    """Its source, name, hardware, system and software. A change in any is a new line."""
    board, conditions = result.board, result.conditions
    hardware = [conditions.board_model, conditions.cpu] if conditions else []
    hardware += [board.machine, count(board.cores, "core")]
    versions = {**board.versions, **(conditions.versions if conditions else {})}
    software = ", ".join(f"{package} {version}" for package, version in versions.items())
    return name.source, name.board, ", ".join(filter(None, hardware)), board.system, software
