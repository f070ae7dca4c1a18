"""`write_report`: one HTML page that needs no network and runs no script.

This module is light. The rest, and matplotlib, are imported only to write a page: their memory and
threads would otherwise be there during a local measurement.
"""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Iterable
from typing import TypeVar

from packcall._arguments import StrPath, UsageError
from packcall._files import saving, start_of, writable
from packcall._text import count
from packcall.ffi import Error
from packcall.results._benchmark import Benchmark, Row
from packcall.results._comparison import Comparison, OutputComparison, TimingComparison
from packcall.results._document import Result, Table
from packcall.results._evaluation import Evaluation
from packcall.results._markup import DOCTYPE
from packcall.results._sweep import Results, load_results
from packcall.runtime._atomic import replacing

_MOST_ROWS = 100
_R = TypeVar("_R", bound=Result)


def write_report(
    results: Results | Comparison | Evaluation, path: StrPath, title: str | None = None
) -> None:
    """Write a page of tables and plots, which works offline. This needs the `report` extra.

    `results` is what `bench`, `sweep`, `load_results`, `evaluate` or a comparison returned, a list
    of rows, or a results file. An older page is replaced only by a whole one, and no other kind of
    file is.
    """
    path = check_report(path, [results]) or ""
    rows: Iterable[Row | tuple[str, Row]] = ()
    tables: list[Table] = []
    warnings = []
    if isinstance(results, Comparison):
        verdict = [[text] for text in (results._verdict(), *results.failures)]
        tables = [("Verdict", ["finding"], verdict), *results._tables()]
        # The page lists each result's own warnings itself.
        warnings = [text for text in results.warnings if not text.startswith(("In A:", "In B:"))]
    if isinstance(results, TimingComparison):
        sides = list(zip("AB", results._sides))
        rows = ((side, row) for side, (_, each) in sides for row in each)
        usual = " and ".join(name or side for side, (name, _) in sides)
    elif isinstance(results, OutputComparison):
        usual = f"{results.a.model.name} and {results.b.model.name}"
    elif isinstance(results, Evaluation):
        verdict = [[text] for text in (results._summary(), *map(": ".join, results._facts()))]
        tables = [("Accuracy", ["finding"], verdict), *results._tables(_MOST_ROWS)]
        usual, warnings = f"{results.model.name} on {results.data}", results.warnings
    elif isinstance(results, Benchmark):
        rows, usual = [results], f"{results.model.name} on {results.board.name}"
    else:
        rows = results = load_results(results)  # type: ignore[arg-type]
        usual = f"Sweep of {count(len(results), 'cell')}"
    try:
        from packcall._report._page import page
    except (ImportError, ValueError) as error:  # The second is for a bad $MPLBACKEND.
        raise Error(f"matplotlib does not load: {error}") from error
    text = page(title or usual, rows, tables, warnings, results)
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def check_report(name: StrPath | None, others: object) -> str | None:
    """Return a verb's `report` as a path, if it can be written and is none of `others`."""
    if name is None:
        return None
    # This also guards the inputs that are named only by their folder.
    start, text = start_of(os.path.expanduser(name), len(DOCTYPE)), os.fspath(name)
    is_page = text.lower().endswith((".html", ".htm")) or start.lower() in (b"", DOCTYPE.encode())
    if not is_page or b"\0" in start:
        raise UsageError(f"--report {text!r} exists and is not a web page, so it is not replaced")
    path = writable("--report", name, others)
    if not importlib.util.find_spec("matplotlib"):
        raise Error(
            "--report needs matplotlib. Install packcall's `report` extra, "
            "or run `pip install matplotlib`."
        )
    return path


def save_report(result: _R, path: str | None) -> _R:
    if path:
        with saving(result, path):
            write_report(result, path)  # type: ignore[arg-type]
    return result
