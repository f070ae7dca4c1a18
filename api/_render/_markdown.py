"""The writer for Markdown, as GitHub reads it."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Union

from packcall._render._blocks import Fields, Heading, Line, Table
from packcall._text import printable, shortened, without_folders

MarkdownBlock = Union[Line, Heading, Fields, Table]


def markdown(blocks: Iterable[MarkdownBlock]) -> str:
    return "\n\n".join(filter(None, map(_block, blocks))) + "\n"


def _block(block: MarkdownBlock) -> str:
    if isinstance(block, Heading):
        return f"# {_text(block.text)}"
    if isinstance(block, Line):
        return "".join(
            f"**{_text(x)}**" if style == "bold" else _text(x) for x, style in block.parts
        )
    if isinstance(block, Fields):
        return "\n".join(f"- {_text(name)}: {_text(value)}" for name, value in block.rows)
    titles, shown = block.titles, block.columns()
    lines = [
        [_text(titles[i].lstrip(">")) for i in shown],
        ["--:" if titles[i].startswith(">") else "---" for i in shown],
        *([_text(row[i]) for i in shown] for row in block.rows),
    ]
    table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return f"#### {_text(block.heading)}\n\n{table}" if block.heading else table


def _text(text: str) -> str:
    """A word joiner keeps GitHub from taking @name for a mention, or #1 for a link."""
    plain = printable(shortened(without_folders(text)))
    escaped = re.sub(r"[\\`*_\[\]<>|~&$!]", r"\\\g<0>", plain)
    return re.sub(r"[@#]|:(?=\S)|(?<=www)\.", "\\g<0>\N{WORD JOINER}", escaped)
