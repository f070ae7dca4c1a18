"""The report's file: checked before any work, and then replaced whole or not at all."""

from __future__ import annotations

import functools
import importlib.util
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click

from packcall.cli._parsing import parsed_by
from packcall.cli._text import printable

DOCTYPE = "<!doctype html>"


def report_option(command: Callable[..., None]) -> Callable[..., None]:
    """Add --report, and pass the command `report`: a path that can be written, or None."""

    @functools.wraps(command)
    def checked(report: str | None, **others: Any) -> None:
        if report is not None:
            given = {**click.get_current_context().params, "report": None}
            if any(_same_file(report, path) for path in _paths(tuple(given.values()))):
                raise click.BadParameter(
                    f"{report!r} is another of this command's files", param_hint="'--report'"
                )
            # Not imported yet: its memory and threads would be there during a local measurement.
            if not importlib.util.find_spec("matplotlib"):
                raise click.ClickException(
                    "--report needs matplotlib. Install packcall's `report` extra, "
                    "or run `pip install matplotlib`."
                )
        command(report=report, **others)

    return click.option(
        "--report",
        type=parsed_by(_writable),
        metavar="FILE.html",
        help="Also write a page of tables and plots, which works offline. Needs the report extra.",
    )(checked)


def _writable(text: str) -> str:
    if not text or text.startswith("-"):
        raise ValueError(f"{text!r} is not a file's name, such as out.html")
    path = Path(os.path.realpath(os.path.expanduser(text)))
    try:
        if text.endswith(os.sep) or (path.exists() and not path.is_file()):
            raise ValueError(f"{text!r} is a folder or a device. Name a file, such as out.html")
        if path.exists():
            # This also guards the inputs that are named only in a sweep file, or by their folder.
            if not _is_page(path):
                raise ValueError(f"{text!r} exists and is not a web page, so it is not replaced")
            path.open("ab").close()
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise ValueError(f"cannot write {text!r}: {error.strerror}") from None
    return os.path.expanduser(text)


def _is_page(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(len(DOCTYPE))
    if start[4:8] == b"TFL3":
        return False
    return path.suffix.lower() in (".html", ".htm") or start.lower() in (b"", DOCTYPE.encode())


def _paths(value: object) -> Iterator[str]:
    """All that might be a path among a command's values, the end of NAME=FILE included."""
    if isinstance(value, (str, os.PathLike)):
        text = os.fspath(value)
        yield from (text, text.partition("=")[2], text.rpartition("=")[2])
    elif isinstance(value, (tuple, list)):
        for item in value:
            yield from _paths(item)


def _same_file(one: str, other: str) -> bool:
    try:
        return os.path.samefile(one, other)
    except OSError:  # A results file may not be there yet.
        return os.path.realpath(one) == os.path.realpath(other)


def write(path: str, text: str) -> None:
    target = os.path.realpath(path)
    try:
        with tempfile.TemporaryDirectory(prefix=".packcall-", dir=os.path.dirname(target)) as near:
            draft = Path(near, "page")
            draft.write_text(text, encoding="utf-8")
            if os.path.exists(target):
                shutil.copymode(target, draft)
            draft.replace(target)
    except OSError as error:
        raise unwritten(path, error.strerror or str(error)) from error


def unwritten(path: str, cause: str) -> click.ClickException:
    message = f"the work is done, but the report {path} could not be written: {cause}"
    return click.ClickException(printable(message))
