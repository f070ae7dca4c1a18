"""`write_report`: one HTML page that needs no network and runs no script.

This module is light. The rest, and matplotlib, are imported only to write a page: their memory and
threads would otherwise be there during a local measurement.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any, TypeVar

from packcall._arguments import StrPath, is_path
from packcall._files import saving
from packcall._options import Reporting
from packcall._options._declaring import check_files, parse
from packcall._sweep._choose import Results, load_results
from packcall.ffi import Error
from packcall.results._benchmark import Benchmark
from packcall.results._comparison import Comparison
from packcall.results._document import Result
from packcall.results._findings import Evaluation
from packcall.results._quantization import Quantization
from packcall.runtime._atomic import replacing

_R = TypeVar("_R", bound=Result)


def write_report(
    results: Results | Comparison | Evaluation | Quantization,
    path: StrPath,
    title: str | None = None,
    *,
    force: bool = False,
) -> None:
    """Write a page of tables and plots, which works offline. This needs the `report` extra.

    `results` is what `bench`, `sweep`, `load_results`, `evaluate`, `quantize` or a comparison
    returned, a list of rows, or a results file. An existing page stays until the new one is
    complete. A file that is not a page of packcall's is replaced only with `force`.
    """
    options = parse(Reporting, {"report": path, "force": force})
    check_files(options, lambda: [results] if is_path(results) else [])
    result: Any = results
    if not isinstance(results, (Comparison, Evaluation, Benchmark, Quantization)):
        result = load_results(results)
    _write(result, options.report or Path(path), title)


def save_report(result: _R, options: Reporting) -> _R:
    """Write a verb's report, if one was asked for, and return its result."""
    if options.report:
        with saving(result, options.report):
            _write(result, options.report)
    return result


def _write(result: Result, path: Path, title: str | None = None) -> None:
    try:
        from packcall._report._page import page
    except (ImportError, ValueError) as error:  # The second is for a bad $MPLBACKEND.
        raise Error(f"matplotlib does not load: {error}") from error
    text = page(result, title)
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")
