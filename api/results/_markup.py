"""HTML and Markdown in which every plain `str` is text. Only `Html` is markup."""

from __future__ import annotations

import html
import re
from collections.abc import Iterable, Sequence

from packcall._text import printable

DOCTYPE = "<!doctype html>"

_LONGEST = 2_000


class Html(str):
    pass


def shortened(text: str, most: int) -> str:
    """Cut from the middle, as names and messages often differ only at their ends."""
    half = (most - 1) // 2
    return text if len(text) <= most else f"{text[:half]}\N{HORIZONTAL ELLIPSIS}{text[-half:]}"


def join(parts: Iterable[str], between: str = "") -> Html:
    return Html(between.join(part if isinstance(part, Html) else _text(part) for part in parts))


def _text(text: str) -> str:
    lines = shortened(text, _LONGEST).split("\n")
    return html.escape("\n".join(line if line.isprintable() else printable(line) for line in lines))


def tag(name: str, *children: str, **attributes: str) -> Html:
    """An element. An attribute's trailing _ is dropped, as in `class_`, and so is an empty one."""
    pairs = (f' {key.rstrip("_")}="{_text(value)}"' for key, value in attributes.items() if value)
    return Html(f"<{name}{''.join(pairs)}>{join(children)}</{name}>")


def note(text: str) -> Html:
    return tag("p", text, class_="note")


def left_out(how_many: int, what: str) -> Html:
    return note(f"Left out: {how_many:,} more {what}.") if how_many > 0 else Html()


def table(titles: Sequence[str], rows: Sequence[Sequence[str]], *, inline: bool = False) -> Html:
    """As on the terminal: empty columns are left out, and a title's leading > aligns it right.

    An `inline` table carries its own alignment, for a page that lacks our style sheet.
    """
    used = [i for i in range(len(titles)) if any(i < len(row) and row[i] for row in rows)]

    def line(cell: str, texts: Sequence[str]) -> Html:
        padded = [*texts, *[""] * (len(titles) - len(texts))]
        return tag("tr", *(tag(cell, padded[i], **look(i, padded[i])) for i in used))

    def look(column: int, text: str) -> dict[str, str]:
        right = titles[column].startswith(">")
        if inline:
            return {"style": f"text-align: {'right' if right else 'left'}"}
        long = len(text) > 24 and not isinstance(text, Html)
        return {"class_": "n" if right else "long" if long else ""}

    names = [title.lstrip(">") for title in titles]
    head = tag("thead", line("th", names)) if any(names) else Html()
    body = tag("tbody", join((line("td", row) for row in rows), "\n"))
    return tag("div", tag("table", head, body), class_="scroll", tabindex="0")


def bar(share: float) -> Html:
    return tag("span", tag("span", style=f"width:{min(max(share, 0), 1):.1%}"), class_="bar")


def markdown(text: str) -> str:
    """A word joiner keeps GitHub from taking @name for a mention, or #1 for a link."""
    escaped = re.sub(r"[\\`*_\[\]<>|~&$!]", r"\\\g<0>", printable(shortened(text, _LONGEST)))
    return re.sub(r"[@#]|:(?=\S)|(?<=www)\.", "\\g<0>\N{WORD JOINER}", escaped)


def markdown_table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    used = [i for i in range(len(titles)) if any(row[i] for row in rows)]
    lines = [
        [markdown(titles[i].lstrip(">")) for i in used],
        ["--:" if titles[i].startswith(">") else "---" for i in used],
        *([markdown(row[i]) for i in used] for row in rows),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
