"""`--report out.html`: one page that needs no network and runs no script.

This module and `_file` are light. The rest, and matplotlib, are imported to write a page.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from packcall._report import _file
from packcall._report._file import report_option

if TYPE_CHECKING:
    from packcall._results_file import Row

__all__ = ["report_option", "write_report"]


def write_report(
    path: str,
    title: str,
    rows: Iterable[Row | tuple[str, Row]],
    tables: Iterable[tuple[str, Sequence[str], Iterable[Sequence[str]]]] = (),
    warnings: Iterable[str] = (),
) -> None:
    """Write the page. Print or store the result first, as a failure here ends the command.

    `rows` is read once, and few samples are kept, so it may be a generator over a large file.
    A row may be paired with the name of where it came from, to tell like rows apart.
    Each table is a heading, titles and rows of text. A title's leading > aligns its column right.
    A table of one column is shown as sentences, of which the first is the verdict.
    """
    try:
        from packcall._report._page import page
    except (ImportError, ValueError) as error:  # The second is for a bad $MPLBACKEND.
        raise _file.unwritten(path, f"matplotlib does not load: {error}") from error
    _file.write(path, page(title, rows, tables, warnings))
