"""The writer for HTML, in which every plain `str` is text. Only `Html` is markup."""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence

from packcall._render._blocks import Bars, Block, Fields, Heading, Line, Table
from packcall._render._terminal import BAR_WIDTH
from packcall._text import printable, shortened, without_folders


class Html(str):
    pass


def join(parts: Iterable[str], between: str = "") -> Html:
    return Html(between.join(part if isinstance(part, Html) else _text(part) for part in parts))


def _text(text: str) -> str:
    return html.escape("\n".join(map(printable, shortened(without_folders(text)).split("\n"))))


def tag(name: str, *children: str, **attributes: str) -> Html:
    """Make an element. An attribute's trailing _ is dropped, and so is an empty attribute."""
    pairs = (f' {key.rstrip("_")}="{_text(value)}"' for key, value in attributes.items() if value)
    return Html(f"<{name}{''.join(pairs)}>{join(children)}</{name}>")


def note(text: str) -> Html:
    return tag("p", text, class_="note")


def left_out(how_many: int, what: str) -> Html:
    return note(f"Left out: {how_many:,} more {what}.") if how_many > 0 else Html()


def bar(share: float) -> Html:
    return tag("span", tag("span", style=f"width:{min(max(share, 0), 1):.1%}"), class_="bar")


def table(block: Table, *, inline: bool = False) -> Html:
    """Write a table without its heading. An `inline` one needs no style sheet."""
    titles, shown = block.titles, block.columns()

    def line(cell: str, texts: Sequence[str]) -> Html:
        return tag("tr", *(tag(cell, texts[i], **look(i, texts[i])) for i in shown))

    def look(column: int, text: str) -> dict[str, str]:
        right = titles[column].startswith(">")
        if inline:
            return {"style": f"text-align: {'right' if right else 'left'}"}
        long = len(text) > 24 and not isinstance(text, Html)
        return {"class_": "n" if right else "long" if long else ""}

    names = [title.lstrip(">") for title in titles]
    head = tag("thead", line("th", names)) if any(names) else Html()
    body = tag("tbody", join((line("td", row) for row in block.rows), "\n"))
    return tag("div", tag("table", head, body), class_="scroll", tabindex="0")


def notebook_html(blocks: Iterable[Block]) -> Html:
    """Write blocks as a notebook's output, which the notebook's own style sheet draws."""
    return tag("div", *map(_inline, blocks))


def _inline(block: Block) -> Html:
    if isinstance(block, Heading):
        return tag("div", tag("b", block.text)) if block.text else Html()
    if isinstance(block, Line):
        line = join(tag("b", text) if "bold" in style else text for text, style in block.parts)
        return tag("div", line, style="white-space: pre-wrap") if line else Html()
    if isinstance(block, Fields):
        block = Table(("", ""), block.rows)
    elif isinstance(block, Bars):
        rows = [(head, "█" * round(length * BAR_WIDTH), tail) for head, length, tail in block.rows]
        block = Table((">", "", ">"), rows)
    return join([_inline(Heading(block.heading)), table(block, inline=True)])
