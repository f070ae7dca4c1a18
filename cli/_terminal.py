"""Results on standard output, and warnings and progress on standard error."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import click

from packcall._arguments import Notice, Progress
from packcall._files import SaveError
from packcall._text import printable

if TYPE_CHECKING:
    from packcall.results import Result

R = TypeVar("R", bound="Result")

_BAR_WIDTH = 30
_REDRAW_SECS = 0.1  # Drawing the bar takes longer than running a small model.


def present(
    verb: Callable[..., R],
    *args: Any,
    as_json: bool,
    as_markdown: bool = False,
    stage: str | None = None,
    **options: Any,
) -> R:
    """Call a verb and print its result. With a first `stage`, its progress is shown too."""
    try:
        if stage is None:
            result = verb(*args, **options)
        else:
            with progress_bar(stage) as progress:
                result = verb(*args, progress=progress, **options)
    except SaveError as error:
        _show(error.result, as_json, as_markdown)
        raise
    _show(result, as_json, as_markdown)
    return result


def _show(result: Any, as_json: bool, as_markdown: bool) -> None:
    from packcall import _render
    from packcall.results import Sweep

    if as_markdown:
        click.echo(result.to_markdown())
    elif not as_json:
        _render.Terminal().write(_render.view(result))
    elif isinstance(result, Sweep):
        for piece in result.json_pieces():
            click.echo(piece, nl=False)
        click.echo()
    else:
        print_json(result.to_dict())
    for kind, text in _render.remarks(result):
        _remark(kind, text)


def print_json(document: object) -> None:
    click.echo(json.dumps(document, allow_nan=False))


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        _remark("Warning", warning)


def _remark(kind: str, text: str) -> None:
    lines = text.splitlines() if kind == "Error" else [text]
    heading = click.style(f"{kind}:", fg="yellow" if kind == "Warning" else "red")
    click.echo(heading + " " + "\n".join(map(printable, lines)), err=True)


def log_notices(stage: str, done: int, total: int | None) -> None:
    if isinstance(stage, Notice):
        print(printable(stage), file=sys.stderr, flush=True)  # Unlike click.echo, it clears a bar.


@contextmanager
def progress_bar(first_stage: str) -> Iterator[Progress]:
    """Give a `Progress` that draws on standard error, or logs notices if that is no terminal.

    The bar is drawn only in that function: a drawing thread would compete with a local model.
    """
    if not sys.stderr.isatty():
        yield log_notices
        return

    from rich.console import Console
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    shown, shown_at = None, 0.0

    def draw(stage: str, done: int, total: int | None) -> None:
        nonlocal shown, shown_at
        is_news = stage != shown or isinstance(stage, Notice)
        if not is_news and time.monotonic() < shown_at + _REDRAW_SECS:
            return
        shown, shown_at = stage, time.monotonic()
        row = Table.grid(padding=(0, 1))
        if total is None:
            row.add_row(Text(stage and f"{stage.removesuffix('.')}..."))
        else:
            log_notices(stage, done, total)
            title = first_stage if isinstance(stage, Notice) else stage
            row.add_row(Text(title), ProgressBar(total, done, _BAR_WIDTH), f"{done}/{total}")
        live.update(row, refresh=True)

    with Live(console=Console(stderr=True), auto_refresh=False, transient=True) as live:
        draw(first_stage, 0, None)
        yield draw
