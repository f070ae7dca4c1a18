"""The writer for a terminal, a pipe or a string."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator
from itertools import chain, repeat
from typing import IO

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from packcall._render._blocks import GAP, Bars, Block, Fields, Heading, Line, Table, bold
from packcall._text import printable

BAR_WIDTH = 30
_LEAST_ROOM = 20


class Terminal:
    """Writes blocks, by default on standard output. Nothing is cut, and only a terminal wraps."""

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

    def write(self, blocks: Iterable[Block]) -> None:
        """A gap is written only between two lines, and never twice."""
        is_first, wants_gap = True, False
        for line in chain.from_iterable(map(self._lines, blocks)):
            if line is GAP:
                wants_gap = not is_first
                continue
            text = Text.assemble(*((self._safe(part), style) for part, style in line.parts))
            text.rstrip()
            self._console.print(Text("\n") + text if wants_gap else text)
            is_first = wants_gap = False

    def _lines(self, block: Block) -> Iterable[Line]:
        if isinstance(block, Heading):
            return GAP, bold(block.text)
        if isinstance(block, Fields):
            return self._fields(block)
        if isinstance(block, Table):
            return self._table(block)
        return self._bars(block) if isinstance(block, Bars) else [block]

    def _fields(self, fields: Fields) -> Iterator[Line]:
        """On a terminal, a long value wraps under itself."""
        width = max((len(name) for name, _ in fields.rows), default=0)
        room = max(self._console.width - width - 4, _LEAST_ROOM)
        for name, value in fields.rows:
            lines = [self._safe(value)]
            if self._console.is_terminal:
                lines = textwrap.wrap(
                    lines[0], room, break_long_words=False, break_on_hyphens=False
                )
            for title, line in zip(chain([name], repeat("")), lines):
                yield Line("  ", (title.ljust(width), "dim"), "  ", line)

    def _table(self, table: Table) -> Iterator[Line]:
        if table.heading:
            yield from self._lines(Heading(table.heading))
        columns = []
        for position in table.columns():
            title, cells = table.titles[position], (row[position] for row in table.rows)
            texts = [self._safe(text) for text in (title.lstrip(">"), *cells)]
            width = max(map(cell_len, texts))
            padded = [(" " * (width - cell_len(text)), text) for text in texts]
            columns.append(["".join(x if title.startswith(">") else x[::-1]) for x in padded])
        styles = chain(["dim", "bold" if table.bold_first else ""], repeat(""))
        for row, style in zip(zip(*columns), styles):
            if (text := "  ".join(row)).strip():
                yield Line("  ", (text, style))

    def _bars(self, bars: Bars) -> Iterator[Line]:
        width = max(len(heading) for heading, _, _ in bars.rows)
        block = "#" if self._console.options.ascii_only else "█"
        for heading, length, caption in bars.rows:
            bar = block * max(round(length * BAR_WIDTH), 1) if length else ""
            yield Line(
                "  ", heading.rjust(width), " ", (bar.ljust(BAR_WIDTH), "cyan"), " ", caption
            )

    def _safe(self, text: str) -> str:
        encoding = self._console.encoding
        return printable(text).encode(encoding, "backslashreplace").decode(encoding)
