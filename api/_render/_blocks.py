"""The blocks that a view is made of. Their text is only ever text, and never markup."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Union

from packcall.results._document import Result


class Line:
    """Its parts are each a text, or a text and its style. A line with none is a gap."""

    def __init__(self, *parts: str | tuple[str, str]) -> None:
        self.parts = [(part, "") if isinstance(part, str) else part for part in parts]


class Heading(NamedTuple):
    text: str


class Fields(NamedTuple):
    """Names and their values."""

    rows: Sequence[tuple[str, str]]


class Table(NamedTuple):
    """A title's leading > aligns its column right. A column with nothing in it is left out."""

    titles: Sequence[str]
    rows: Sequence[Sequence[str]]
    heading: str = ""
    bold_first: bool = False

    def columns(self) -> list[int]:
        """Return the positions of the columns that are shown."""
        return [i for i in range(len(self.titles)) if any(i < len(x) and x[i] for x in self.rows)]


class Bars(NamedTuple):
    """Each row is a heading, a length from 0 to 1, and a caption."""

    rows: Sequence[tuple[str, float, str]]


Block = Union[Line, Heading, Fields, Table, Bars]
GAP = Line()


def dim(text: str) -> Line:
    return Line((text, "dim"))


def bold(text: str) -> Line:
    return Line((text, "bold"))


@functools.singledispatch
def view(result: Result) -> Iterator[Block]:
    """Yield all that a command shows of a result. By default, that is its summary."""
    yield Line(summary(result))


@functools.singledispatch
def summary(result: Result) -> str:
    """Sum a result up in a line."""
    raise NotImplementedError


@functools.singledispatch
def remarks(result: Result) -> list[tuple[str, str]]:
    """Return the warnings and failures, which a command prints on standard error."""
    kinds = ("Warning", "warnings"), ("Failed", "failures")
    return [(kind, text) for kind, name in kinds for text in getattr(result, name, ())]
