"""The rows of a sweep, as a sequence, a table and a CSV file."""

from __future__ import annotations

import functools
import os
import tempfile
import weakref
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import compress
from typing import TYPE_CHECKING, Any, NamedTuple, Union, overload

import msgspec

from packcall._files import csv_writer
from packcall._text import count, milliseconds
from packcall.results._benchmark import Benchmark, Failure, Row
from packcall.results._choice import Choice, Criteria, Named, choose
from packcall.results._document import SCHEMA_VERSION, Result
from packcall.results._file import decode, read_results
from packcall.runtime._measure._timing import Latency

if TYPE_CHECKING:
    from packcall.results._screen import Screen

_COLUMNS = [
    *("cell", "model", "on", "board", "target", "threads", "status"),
    *(f"{name}_ms" for name in Latency.__struct_fields__),
    *("runs", "load_ms", "first_run_ms", "peak_rss_mb", "engine", "machine", "started"),
    *("sha256", "warnings", "error_type", "error", "settings", "tag", "fps", "late"),
    *("size_bytes", "metric", "accuracy", "accuracy_low", "accuracy_high", "pareto"),
]


class RowStore:
    """Rows in a temporary file, so that memory does not grow with their samples."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._end = 0
        weakref.finalize(self, self._file.close)

    def put(self, row: Row) -> slice:
        start, rest = self._end, memoryview(msgspec.json.encode(row))
        while rest:
            written = os.pwrite(self._file.fileno(), rest, self._end)
            self._end, rest = self._end + written, rest[written:]
        return slice(start, self._end)

    def get(self, span: slice) -> Row:
        return decode(os.pread(self._file.fileno(), span.stop - span.start, span.start), "a row")


class Sweep(Result, Sequence[Row]):
    """What `packcall.sweep` and `packcall.load_results` give: a `Benchmark` or `Failure` a cell.

    A row is read afresh each time that it is asked for.

    Attributes:
        ran, resumed: How many cells were timed now, and how many were already in the file.
        failed: How many rows are failures.
        choice: Which row to ship, if the rows have accuracy or there are limits. Or else None.
    """

    def __init__(self, rows: Iterable[Row], ran: int = 0, criteria: Criteria | None = None) -> None:
        self._store, self._criteria = RowStore(), criteria
        kept: dict[int, slice] = {}
        by_cell: dict[str, list[int]] = defaultdict(list)
        self.failed = 0
        for position, row in enumerate(rows):
            if isinstance(row, Failure):
                self.failed += 1
            elif row.cell:
                for earlier in by_cell.pop(row.cell.id, ()) if row.redone else ():
                    del kept[earlier]
                by_cell[row.cell.id].append(position)
                self._criteria = self._criteria or (
                    Criteria() if row.accuracy is not None else None
                )
            kept[position] = self._store.put(row)
        self._spans = list(kept.values())
        self.ran, self.resumed = ran, len(self) - ran

    @functools.cached_property
    def choice(self) -> Choice | None:
        if not self._criteria:
            return None
        names = self._names()
        varies = [len({each[i] for each, _ in names}) > 1 for i in (3, 4)]
        versions = Counter(name for name, _ in {(x.model.name, x.model.sha256) for x in self})

        def named() -> Iterator[Named]:
            for position, (row, (name, telling)) in enumerate(zip(self, names)):
                if isinstance(row, Benchmark):
                    more = compress((name.target, count(name.threads, "thread")), varies)
                    words = [*map(str, name), os.path.basename(name.model), row.tag or ""]
                    version = row.model.sha256[:8] * (versions[row.model.name] > 1)
                    yield Named(
                        position, row, (name.model, version, *more, telling), [*words, version]
                    )

        return choose(named(), self._criteria)

    def __len__(self) -> int:
        return len(self._spans)

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | list[Row]:
        if isinstance(index, slice):
            return list(map(self._store.get, self._spans[index]))
        return self._store.get(self._spans[index])

    def __reduce__(self) -> tuple[Any, ...]:
        return Sweep, (list(self), self.ran, self._criteria)

    def to_dict(self) -> dict[str, Any]:
        return {**self._counts(), "results": [row.to_dict() for row in self]}

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write the table for a spreadsheet. An old file is replaced only by a whole one."""
        ranked = {
            each.row: {
                "metric": ranking.metric,
                "accuracy": each.accuracy,
                **dict(zip(("accuracy_low", "accuracy_high"), each.interval or ())),
                "pareto": int(each.pareto),
            }
            for ranking in (self.choice.rankings if self.choice is not None else ())
            for each in ranking.candidates
            if ranking.metric
        }
        with csv_writer(path, _COLUMNS) as write:
            for position, (row, (_, telling)) in enumerate(zip(self, self._names())):
                fields = {**_fields(row), "settings": telling, **ranked.get(position, {})}
                write([fields.get(name) for name in _COLUMNS])

    def _json(self) -> Iterator[bytes]:
        yield msgspec.json.encode(self._counts())[:-1] + b',"results":['
        for position, row in enumerate(self):
            yield b"," * bool(position) + msgspec.json.encode(row)
        yield b"]}"

    def _counts(self) -> dict[str, Any]:
        counts: dict[str, Any] = {"ran": self.ran, "resumed": self.resumed, "failed": self.failed}
        counts["choice"] = None if self.choice is None else self.choice.to_dict()
        return {"schema_version": SCHEMA_VERSION, "cells": len(self), **counts}

    def _names(self) -> list[tuple[RowName, str]]:
        """Each row's name, and the settings that tell it from others of that name."""
        described = [(RowName.of(row), settings_of(row)) for row in self]
        return list(zip((name for name, _ in described), telling_apart(described)))

    def _summary(self) -> str:
        cells = f"of {count(len(self), 'cell')}" + f", {self.failed} failed" * bool(self.failed)
        return cells if self.choice is None else f"{cells}. {self.choice._summary()}"

    def _remarks(self) -> list[tuple[str, str]]:
        return [] if self.choice is None else self.choice._remarks()

    def _show(self, screen: Screen) -> None:
        lines: list[tuple[str, str, Sequence[str]]] = []
        notes: dict[str, int] = {}
        digests: dict[str, set[str]] = defaultdict(set)
        for row, (name, telling) in zip(self, self._names()):
            if isinstance(row, Failure):
                figures, said = ["failed", "", "", ""], [str(row.error)]
            else:
                times = row.latency_ms.median, row.latency_ms.p90, row.load_ms
                figures = [*map(milliseconds, times), f"{row.peak_rss_mb:.0f} MiB"]
                said = [*([row.sustained.verdict] if row.sustained else []), *row.warnings]
                said += row.accuracy.warnings if row.accuracy is not None else []
            marks = ",".join(str(notes.setdefault(each, len(notes) + 1)) for each in said)
            where = name.on, name.board, name.target, str(name.threads), telling
            digests[name.model].add(row.model.sha256)
            lines.append((name.model, row.model.sha256[:8], (*where, *figures, marks)))
        titles = "model", "sha256", "on", "board", "target", ">threads", "settings"
        screen.table(
            (*titles, ">median", ">p90", ">load", ">memory", "notes"),
            ((model, digest * (len(digests[model]) > 1), *rest) for model, digest, rest in lines),
        )
        if notes:
            screen.line()
            screen.fields([(str(number), note) for note, number in notes.items()])
        if self.choice is not None:
            self.choice._show(screen)


#: A results file, one row, or several.
Results = Union[str, "os.PathLike[str]", Row, Iterable[Row]]


def load_results(results: Results) -> Sweep:
    """Read what `sweep` or `bench --json` stored: the results, then the cells that only failed."""
    if isinstance(results, Sweep):
        return results
    if isinstance(results, (str, os.PathLike)):
        return Sweep(read_results(results))
    return Sweep(map(_checked, [results] if isinstance(results, Result) else results))


def _checked(row: object) -> Row:
    if not isinstance(row, (Benchmark, Failure)):
        raise TypeError(f"a row is a Benchmark or a Failure, not a {type(row).__name__}")
    return row


class RowName(NamedTuple):
    """The axes of a sweep."""

    model: str
    on: str
    board: str
    target: str
    threads: int

    @classmethod
    def of(cls, row: Row) -> RowName:
        if isinstance(row, Failure):
            board = row.board_name or row.cell.board or ""
            return cls(row.model.name, row.cell.on, board, row.cell.target, row.cell.threads)
        on, target = (row.cell.on, row.cell.target) if row.cell else ("", "cpu")
        if target == "cpu" and row.placement:  # A delegate's time must not pass for the CPU's.
            target = row.placement.target
        return cls(row.model.name, on, row.board.name, target, row.threads)

    def __str__(self) -> str:
        parts = self.model, self.board or self.on, self.target, count(self.threads, "thread")
        return ", ".join(filter(None, parts))


def settings_of(row: Row) -> dict[str, str]:
    """What else may tell two rows apart, in words. A failure records none of it."""
    if isinstance(row, Failure):
        return {}
    placed, load = row.placement, row.sustained
    offered = (
        [f"{x.name} {x.streams} x {x.rate or 'flat out'}" for x in load.models] if load else []
    )
    offered[:1] = [text.removeprefix(f"{load and load.models[0].name} ") for text in offered[:1]]
    return {
        "tag": row.tag or "no tag",
        "load": f"{' and '.join(offered)} for {load.duration:g} s" if load else "no load",
        "cpus": f"cpus {','.join(map(str, row.pinned.cpus))}" if row.pinned else "any cpu",
        "xnnpack": "XNNPACK" if row.xnnpack else "no XNNPACK",
        "engine": row.engine,
        "signature": row.signature or "no signature",
        "shapes": " ".join("x".join(map(str, each.shape)) for each in row.inputs),
        "delegate": " ".join([placed.library, *map("=".join, sorted(placed.options.items()))])
        if placed
        else "no delegate",
        "inputs": " ".join(os.path.basename(each.source.split(", ")[0]) for each in row.inputs),
        **{key: f"{key} {value}" for key, value in msgspec.to_builtins(row.plan).items()},
    }


def telling_apart(rows: Sequence[tuple[Hashable, Mapping[str, str]]]) -> list[str]:
    """For each name and its settings, those in which the rows of that name differ."""
    seen: dict[tuple[Hashable, str], set[str | None]] = defaultdict(set)
    keys = {key: None for _, settings in rows for key in settings}
    for name, settings in rows:
        for key in keys if settings else ():
            seen[name, key].add(settings.get(key))
    return [
        ", ".join(text for key, text in settings.items() if len(seen[name, key]) > 1)
        for name, settings in rows
    ]


def _fields(row: Row) -> dict[str, object]:
    name = RowName.of(row)
    fields: dict[str, object] = {
        "cell": row.cell and row.cell.id,
        "model": row.model.name,
        "on": name.on,
        "board": name.board,
        "target": name.target,
        "threads": name.threads,
        "sha256": row.model.sha256,
        "size_bytes": row.model.size_bytes,
    }
    if isinstance(row, Failure):
        cause = {"error_type": row.error.type, "error": " ".join(row.error.message.splitlines())}
        return {**fields, "status": "failed", **cause}
    return {
        **fields,
        "status": "ok",
        **{f"{key}_ms": ms for key, ms in msgspec.structs.asdict(row.latency_ms).items()},
        "runs": row._runs,
        "tag": row.tag,
        "fps": row.sustained and row.sustained.fps,
        "late": row.sustained and row.sustained.late + row.sustained.unserved,
        "load_ms": row.load_ms,
        "first_run_ms": row.first_run_ms,
        "peak_rss_mb": row.peak_rss_mb,
        "engine": row.engine,
        "machine": row.board.machine,
        "started": row.started,
        "warnings": " ".join(row.warnings),
    }
