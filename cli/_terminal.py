"""Tables, bars and progress. Markup is off throughout: names and labels are only ever text."""

from __future__ import annotations

import operator
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, repeat
from typing import TYPE_CHECKING

import click
from rich.cells import cell_len
from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from packcall.cli._text import printable

if TYPE_CHECKING:
    from packcall._bench import OnProgress
    from packcall.rpc import QueueStatus

_BAR_WIDTH = 30
_LEAST_ROOM = 20


class Screen:
    """Standard output. Nothing is ever cut, and in a file or a pipe nothing is wrapped."""

    def __init__(self) -> None:
        self._console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)

    def line(self, *parts: str | tuple[str, str]) -> None:
        """Print the parts on one line. Each is text, or text and its style."""
        line = Text()
        for part in parts:
            text, style = (part, "") if isinstance(part, str) else part
            line.append(self._safe(text), style)
        line.rstrip()
        self._console.print(line)

    def heading(self, title: str) -> None:
        self.line()
        self.line((title, "bold"))

    def fields(self, rows: Sequence[tuple[str, str]]) -> None:
        """Print names and their values. On a terminal, a long value wraps under itself."""
        width = max((len(name) for name, _ in rows), default=0)
        room = max(self._console.width - width - 4, _LEAST_ROOM)
        for name, value in rows:
            lines = [self._safe(value)]
            if self._console.is_terminal:
                lines = textwrap.wrap(
                    lines[0], room, break_long_words=False, break_on_hyphens=False
                )
            for title, line in zip(chain([name], repeat("")), lines):
                self.line("  ", (title.ljust(width), "dim"), "  ", line)

    def table(
        self, titles: Sequence[str], rows: Iterable[Sequence[str]], *, bold_first: bool = False
    ) -> None:
        """Print rows in columns, leaving out empty ones. A title's leading > aligns it right."""
        columns = []
        for title, *cells in zip(titles, *rows):
            if any(cells):
                texts = [self._safe(text) for text in (title.lstrip(">"), *cells)]
                width = max(map(cell_len, texts))
                gaps = [" " * (width - cell_len(text)) for text in texts]
                halves = (gaps, texts) if title.startswith(">") else (texts, gaps)
                columns.append(map(operator.add, *halves))
        styles = chain(["dim", "bold" if bold_first else ""], repeat(""))
        for row, style in zip(zip(*columns), styles):
            if (text := "  ".join(row)).strip():
                self.line("  ", (text, style))

    def bars(self, rows: Iterable[tuple[str, float, str]]) -> None:
        """Chart rows of a heading, a length from 0 to 1, and a caption."""
        rows = list(rows)
        width = max(len(heading) for heading, _, _ in rows)
        block = "#" if self._console.options.ascii_only else "█"
        for heading, length, caption in rows:
            bar = block * max(round(length * _BAR_WIDTH), length > 0)
            self.line(
                "  ", heading.rjust(width), " ", (bar.ljust(_BAR_WIDTH), "cyan"), " ", caption
            )

    def _safe(self, text: str) -> str:
        encoding = self._console.encoding
        return printable(text).encode(encoding, "backslashreplace").decode(encoding)


@contextmanager
def progress_bar(stage: str) -> Iterator[OnProgress]:
    """Show a stage on standard error, if that is a terminal, and give a function that moves it on.

    The bar is drawn only in that function: a drawing thread would compete with a local model.
    """
    if not sys.stderr.isatty():
        yield lambda stage, done, total: None
        return

    def draw(stage: str, done: int, total: int | None) -> None:
        row = Table.grid(padding=(0, 1))
        if total is None:
            row.add_row(Text(stage and f"{stage}..."))
        else:
            row.add_row(stage, ProgressBar(total, done, _BAR_WIDTH), f"{done}/{total}")
        live.update(row, refresh=True)

    with Live(console=Console(stderr=True), auto_refresh=False, transient=True) as live:
        draw(stage, 0, None)
        yield draw


def queue_notice(on_progress: OnProgress) -> Callable[[QueueStatus], None]:
    """Show a wait on standard error: in place on a terminal, and in a log once for each change."""
    shown: object = None

    def show(status: QueueStatus) -> None:
        nonlocal shown
        holders = [(each.board, each.holder) for each in status.holdings]
        gist = status.tracker_away or (status.place, status.boards, holders, status.trouble)
        if sys.stderr.isatty():
            on_progress(str(status).removesuffix("."), 0, None)
        elif gist != shown:
            click.echo(str(status), err=True)
        shown = gist

    return show
