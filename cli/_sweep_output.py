"""What a sweep shows and exports. Rows are read once and let go, as there may be many."""

from __future__ import annotations

import csv
import re
import sys
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import click
import msgspec

from packcall._result import SCHEMA_VERSION, Latency
from packcall._results_file import Failure, Row
from packcall.cli._terminal import Screen
from packcall.cli._text import milliseconds, printable

if TYPE_CHECKING:
    from packcall._bench import OnProgress

_QUIET_SECS = 1.0  # A shorter wait is only the gap between two cells.
_COLUMNS = [
    *("cell", "model", "on", "board", "target", "threads", "status"),
    *(f"{name}_ms" for name in Latency.__struct_fields__),
    *("runs", "load_ms", "first_run_ms", "peak_rss_mb", "engine", "machine", "started"),
    *("sha256", "warnings", "error_type", "error"),
]
# Where a spreadsheet may start a cell, with whichever separator, and see a formula.
_FORMULA = re.compile(r"(^|;)(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")
_VALUE = re.compile(r"\s*(\d+([.,/:-]\d+){0,2}(e[+-]?\d+)?%?|true|false)\s*", re.IGNORECASE)


class Progress:
    """A line on standard error for each cell and, on a terminal, a bar below them."""

    def __init__(self, done: int, total: int, draw: OnProgress) -> None:
        self._done, self._total, self._draw = done, total, draw
        self._last_row = time.monotonic()
        self._told: set[str] = set()
        draw("Sweeping", done, total)

    def on_row(self, row: Row) -> None:
        self._done += 1
        self._last_row = time.monotonic()
        outcome = _cause(row) if isinstance(row, Failure) else milliseconds(row.latency_ms.median)
        self._say(f"[{self._done}/{self._total}] {_label(row)}: {outcome}")

    def on_idle(self, waits: list[str]) -> None:
        if time.monotonic() - self._last_row > _QUIET_SECS:
            gists = {re.sub(r"[\d.]+ (s|min|h)\b", "", each): each for each in waits}
            for gist in gists.keys() - self._told:
                self._say(gists[gist])
            self._told = set(gists)

    def _say(self, text: str) -> None:
        print(printable(text), file=sys.stderr, flush=True)  # Unlike click.echo, above the bar.
        self._draw("Sweeping", self._done, self._total)


def show_table(rows: Iterable[Row]) -> None:
    lines: list[tuple[str, str, Sequence[str]]] = []
    notes: dict[str, int] = {}
    digests: dict[str, set[str]] = {}
    for row in rows:
        if isinstance(row, Failure):
            figures, said = ["failed", "", "", ""], [_cause(row)]
        else:
            times = row.latency_ms.median, row.latency_ms.p90, row.load_ms
            figures, said = [*map(milliseconds, times), f"{row.peak_rss_mb:.0f} MiB"], row.warnings
        marks = ",".join(str(notes.setdefault(each, len(notes) + 1)) for each in said)
        where = _on(row), _board(row), _target(row), str(_threads(row))
        digests.setdefault(row.model.name, set()).add(row.model.sha256)
        lines.append((row.model.name, row.model.sha256[:8], (*where, *figures, marks)))
    screen = Screen()
    titles = "model", "sha256", "on", "board", "target", ">threads", ">median", ">p90", ">load"
    screen.table(
        (*titles, ">memory", "notes"),
        ((name, digest * (len(digests[name]) > 1), *rest) for name, digest, rest in lines),
    )
    if notes:
        screen.line()
        screen.fields([(str(number), note) for note, number in notes.items()])


def print_document(counts: dict[str, int], rows: Iterable[Row]) -> None:
    head = msgspec.json.encode({"schema_version": SCHEMA_VERSION, **counts})
    click.echo(head[:-1] + b',"results":[', nl=False)
    for position, row in enumerate(rows):
        click.echo(b"," * bool(position) + msgspec.json.encode(row), nl=False)
    click.echo(b"]}")


def write_csv(path: str, rows: Iterable[Row]) -> None:
    """Excel takes a file for UTF-8 only if it starts with the mark."""
    with open(path, "w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, _COLUMNS)
        writer.writeheader()
        for row in rows:
            writer.writerow({name: _as_text(value) for name, value in _fields(row).items()})


def _fields(row: Row) -> dict[str, object]:
    fields: dict[str, object] = {
        "cell": row.cell and row.cell.id,
        "model": row.model.name,
        "on": _on(row),
        "board": _board(row),
        "target": _target(row),
        "threads": _threads(row),
        "sha256": row.model.sha256,
    }
    if isinstance(row, Failure):
        cause = {"error_type": row.error.type, "error": " ".join(row.error.message.splitlines())}
        return {**fields, "status": "failed", **cause}
    return {
        **fields,
        "status": "ok",
        **{f"{name}_ms": ms for name, ms in msgspec.structs.asdict(row.latency_ms).items()},
        "runs": len(row.samples_ms),
        "load_ms": row.load_ms,
        "first_run_ms": row.first_run_ms,
        "peak_rss_mb": row.peak_rss_mb,
        "engine": row.engine,
        "machine": row.board.machine,
        "started": row.started,
        "warnings": " ".join(row.warnings),
    }


def _as_text(value: object) -> object:
    """An apostrophe keeps a spreadsheet from taking a name for a formula, a number or a date."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if _VALUE.fullmatch(text) else _FORMULA.sub(r"\1'", text)


def _label(row: Row) -> str:
    threads = f"{_threads(row)} thread{'s' * (_threads(row) != 1)}"
    return ", ".join(filter(None, [row.model.name, _board(row) or _on(row), _target(row), threads]))


def _cause(row: Failure) -> str:
    return f"{row.error.type}: {' '.join(row.error.message.splitlines())}"


def _on(row: Row) -> str:
    return row.cell.on if row.cell else ""


def _board(row: Row) -> str:
    return (row.board_name or row.cell.board or "") if isinstance(row, Failure) else row.board.name


def _target(row: Row) -> str:
    """What was asked for, unless that would pass a delegate's time off as the CPU's."""
    asked = row.cell.target if row.cell else "cpu"
    if asked == "cpu" and not isinstance(row, Failure) and row.placement:
        return row.placement.target
    return asked


def _threads(row: Row) -> int:
    return row.cell.threads if isinstance(row, Failure) else row.threads
