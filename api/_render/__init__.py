"""Showing results. Each kind has one view, a list of blocks, and each medium has one writer."""

from __future__ import annotations

import io

from packcall._render import _comparisons, _findings, _quantization, _setup, _timings  # noqa: F401
from packcall._render._blocks import Block, Line, remarks, summary, view
from packcall._render._csv import write_csv
from packcall._render._html import notebook_html
from packcall._render._markdown import markdown
from packcall._render._terminal import Terminal
from packcall._text import printable
from packcall.results._comparison import Comparison
from packcall.results._document import Result
from packcall.results._setup import Diagnosis

__all__ = [
    "Terminal",
    "as_html",
    "as_markdown",
    "as_text",
    "one_line",
    "remarks",
    "view",
    "write_csv",
]


def one_line(result: Result) -> str:
    return printable(summary(result))


def as_text(result: Result) -> str:
    Terminal(text := io.StringIO()).write(_with_remarks(result))
    return text.getvalue().rstrip()


def as_html(result: Result) -> str:
    return notebook_html(_with_remarks(result))


def as_markdown(result: Comparison | Diagnosis) -> str:
    """Return a text for others to read, in a pull request or an issue."""
    if isinstance(result, Diagnosis):
        return markdown(_setup.shareable(result))
    return markdown(_comparisons.verdict_first(result))


def _with_remarks(result: Result) -> list[Block]:
    return [*view(result), *(Line((f"{kind}: ", "bold"), text) for kind, text in remarks(result))]
