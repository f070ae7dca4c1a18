"""What a result is shown on. Markup is off throughout: names and labels are only ever text."""

from __future__ import annotations

import operator
import textwrap
from collections.abc import Iterable, Sequence
from itertools import chain, repeat
from typing import IO

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from packcall._text import printable
from packcall.results import _markup
from packcall.results._markup import Html, join, tag

_BAR_WIDTH = 30
_LEAST_ROOM = 20


class Screen:
    """Text, by default on standard output. Nothing is ever cut, and only a terminal wraps it."""

    def __init__(self, file: IO[str] | None = None) -> None:
        self._console = Console(
            file=file,
            markup=False,
            emoji=False,
            highlight=False,
            soft_wrap=True,
            force_jupyter=False,
            force_terminal=False if file else None,
        )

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


class HtmlScreen(Screen):
    """The same lines and tables as a notebook's output, which its own style sheet draws."""

    def __init__(self) -> None:
        self._parts: list[Html] = []

    def __str__(self) -> str:
        return str(tag("div", *self._parts))

    def line(self, *parts: str | tuple[str, str]) -> None:
        styled = ((part, "") if isinstance(part, str) else part for part in parts)
        texts = (tag("b", text) if "bold" in style else text for text, style in styled)
        if line := join(texts):
            self._parts.append(tag("div", line, style="white-space: pre-wrap"))

    def fields(self, rows: Sequence[tuple[str, str]]) -> None:
        self.table(("", ""), rows)

    def table(
        self, titles: Sequence[str], rows: Iterable[Sequence[str]], *, bold_first: bool = False
    ) -> None:
        self._parts.append(_markup.table(titles, list(rows), inline=True))

    def bars(self, rows: Iterable[tuple[str, float, str]]) -> None:
        lines = ((head, "█" * round(length * _BAR_WIDTH), tail) for head, length, tail in rows)
        self.table((">", "", ">"), lines)
