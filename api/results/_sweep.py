"""The rows of a sweep, what each is called, and which one to ship."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Optional, overload

import msgspec

from packcall._files import Spool
from packcall._text import count, shapes
from packcall.results._benchmark import Failure, Row
from packcall.results._document import SCHEMA_VERSION, Document, Result, render
from packcall.results._file import decode
from packcall.runtime._measure._timing import Plan


class Candidate(msgspec.Struct):
    row: int  # Its position among the results.
    name: str
    latency_ms: float
    accuracy: Optional[float]
    interval: Optional[tuple[float, float]]
    size_mb: float
    peak_rss_mb: float
    unmet: list[str]  # The limits that it is beyond, or is not shown to be within.
    pareto: bool = False  # Whether it is on the Pareto front of latency and accuracy.
    ratio: Optional[float] = None  # Its latency divided by the baseline's.
    recipe: Optional[str] = None  # How its pictures were prepared, in words.


class Ranking(msgspec.Struct):
    """The candidates of one board, the fastest first."""

    board: str
    metric: Optional[str]
    candidates: list[Candidate]
    best: Optional[int] = None  # The `row` of the best candidate.
    baseline: Optional[int] = None  # The `row` of the baseline.
    verdict: str = ""


class Choice(Document, kw_only=True):
    """A sweep's ranking. It is true if each board has a candidate shown to meet the limits."""

    statistic: str
    rankings: list[Ranking]
    passed: bool
    warnings: list[str]

    def __bool__(self) -> bool:
        return self.passed


class Sweep(Result, Sequence[Row]):
    """What `packcall.sweep` and `packcall.load_results` give: a `Benchmark` or `Failure` a cell.

    The rows are in a temporary file, and each is read afresh when it is asked for.

    Attributes:
        ran, resumed: How many cells were timed now, and how many were already in the file.
        failed: How many rows are failures.
        choice: Which row to ship, if the rows have accuracy or there are limits. Or else None.
    """

    def __init__(self, rows: Iterable[Row], ran: int = 0, choice: Choice | None = None) -> None:
        self._spool = Spool()
        kept: dict[int, tuple[slice, bool]] = {}
        by_cell: dict[str, list[int]] = defaultdict(list)
        for position, row in enumerate(rows):
            if row.cell:
                for earlier in by_cell.pop(row.cell.id, ()) if row.redone else ():
                    del kept[earlier]
                by_cell[row.cell.id].append(position)
            kept[position] = self._spool.put(encode(row)), isinstance(row, Failure)
        self._spans = [span for span, _ in kept.values()]
        self.failed = sum(is_failure for _, is_failure in kept.values())
        self.ran, self.resumed, self.choice = ran, len(self) - ran, choice

    def __len__(self) -> int:
        return len(self._spans)

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | list[Row]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        return decode(self._spool.get(self._spans[index]), "a row")

    def __reduce__(self) -> tuple[Any, ...]:
        return Sweep, (list(self), self.ran, self.choice)

    def to_dict(self) -> dict[str, Any]:
        return {**self._counts(), "results": [row.to_dict() for row in self]}

    def to_csv(self, path: str | os.PathLike[str], *, force: bool = False) -> None:
        """Write the table for a spreadsheet. Only with `force` is another's file replaced."""
        render().write_csv(self, path, force)

    def json_pieces(self) -> Iterator[bytes]:
        """Yield the JSON of `to_dict` a row at a time, as the rows may not all fit in memory."""
        yield msgspec.json.encode(self._counts())[:-1] + b',"results":['
        for position, span in enumerate(self._spans):
            yield (b"," if position else b"") + self._spool.get(span)
        yield b"]}"

    def _counts(self) -> dict[str, Any]:
        return {
            "schema_version": SCHEMA_VERSION,
            "cells": len(self),
            "ran": self.ran,
            "resumed": self.resumed,
            "failed": self.failed,
            "choice": None if self.choice is None else self.choice.to_dict(),
        }


def encode(row: Row) -> bytes:
    try:
        return msgspec.json.encode(row)
    except UnicodeEncodeError:  # A file's name is not UTF-8, which the slower way spells out.
        return msgspec.json.encode(row.to_dict())


class RowName(NamedTuple):
    """What a row is called: the axes of a sweep, and the settings that tell it from the others."""

    model: str
    on: str
    board: str
    target: str
    threads: int
    settings: tuple[tuple[str, str], ...] = ()  # Each is an option's name, and its value in words.

    @classmethod
    def of(cls, row: Row) -> RowName:
        """Return a row's name, with all of its settings."""
        settings = tuple((x, _in_words(x, value)) for x, value in _options_of(row).items())
        if isinstance(row, Failure):
            where = row.cell.on, row.board_name or row.cell.board or ""
            return cls(row.model.name, *where, row.cell.target, row.cell.threads, settings)
        on, target = (row.cell.on, row.cell.target) if row.cell else ("", "cpu")
        if target == "cpu" and row.placement:  # A delegate's time must not pass for the CPU's.
            target = row.placement.target
        return cls(row.model.name, on, row.board.name, target, row.threads, settings)

    @property
    def settings_text(self) -> str:
        return ", ".join(text for _, text in self.settings)

    def __str__(self) -> str:
        where = self.board or self.on, self.target, count(self.threads, "thread")
        return ", ".join(filter(None, (self.model, *where, self.settings_text)))


def name_rows(rows: Iterable[Row]) -> list[RowName]:
    """Name each row, with each option in which any two rows differ.

    Rows that would have one name are also told apart by what ran, as an engine may be chosen.
    """
    named = [(RowName.of(row), _what_ran(row)) for row in rows]
    shared = set.intersection(*(set(name.settings) for name, _ in named)) if named else set()
    alike: dict[RowName, list[set[tuple[str, str]]]] = defaultdict(list)
    for name, facts in filter(lambda each: each[1], named):
        alike[name].append(set(facts))
    usual = {name: set.intersection(*facts) for name, facts in alike.items()}
    return [
        name._replace(
            settings=(
                *(each for each in name.settings if each not in shared),
                *(each for each in facts if each not in usual[name]),
            )
        )
        for name, facts in named
    ]


def _what_ran(row: Row) -> list[tuple[str, str]]:
    if isinstance(row, Failure):
        return []
    ran = {"engine ran": row.engine, "shapes ran": shapes(each.shape for each in row.inputs)}
    return [*ran.items(), *([("signature ran", row.signature)] if row.signature else [])]


def _options_of(row: Row) -> dict[str, Any]:
    """Return the options but for the target and the threads, which are axes."""
    options = _implied_options(row) if row.options is None else row.options
    return {name: value for name, value in options.items() if name not in ("target", "threads")}


def _implied_options(row: Row) -> dict[str, Any]:
    """Work out the options of a row that version 0.1 stored, from what it measured."""
    if isinstance(row, Failure):
        return {}
    plan, usual = (msgspec.structs.asdict(each) for each in (row.plan, Plan()))
    found: dict[str, Any] = {"tag": row.tag, "cpus": row.pinned and row.pinned.cpus}
    found["input"] = [
        os.path.basename(each.source.split(", ")[0])
        for each in row.inputs
        if not each.source.startswith("random")
    ]
    if placed := row.placement:
        found["delegate"] = placed.library if placed.target == "delegate" else None
        found["delegate_option"] = dict(placed.options)
    if load := row.sustained:
        first, *others = load.models
        found |= {"duration": load.duration, "rate": first.rate}
        found["streams"] = first.streams if first.streams > 1 else None
        found["beside"] = [[each.name, each.rate] for each in others]
    found = {name: value for name, value in found.items() if value}
    found |= {name: value for name, value in plan.items() if value != usual[name]}
    return found if row.xnnpack else {**found, "xnnpack": False}


def _in_words(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return name if value else f"no {name}"
    return _text(value) if name in ("tag", "input") else f"{name} {_text(value)}"


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return " ".join(f"{key}={_text(each)}" for key, each in value.items())
    if isinstance(value, (list, tuple)):
        return ",".join(_text(each) for each in value if each is not None)
    return f"{value:g}" if isinstance(value, float) else str(value)
