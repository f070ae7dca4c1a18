"""A CSV file of samples and their labels."""

from __future__ import annotations

import contextlib
import csv
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from packcall._data._folders import input_suffixes

_MAX_TITLE_ROWS = 20
_LABEL_HEADINGS = "label", "labels", "class", "category", "target"


class Table(NamedTuple):
    rows: list[tuple[int, str, str]]  # Each is a line's number, its file and its label.
    notes: list[str]


def read_table(path: Path, asked: str | int | None) -> Table:
    """Whatever comes before the first row that names a sample's file is its heading."""
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    for separator in ",;\t ":
        tried = csv.reader(lines, delimiter=separator, skipinitialspace=separator != "\t")
        stripped = ([cell.strip() for cell in row] for row in tried)
        rows = [(tried.line_num, x) for x in stripped if any(x) and not x[0].startswith("#")]
        starts = (
            (start, position)
            for start, (_, row) in enumerate(rows[:_MAX_TITLE_ROWS])
            for position, cell in enumerate(row)
            if len(row) > 1 and Path(cell).suffix.lower() in input_suffixes()
        )
        if found := next(starts, None):
            break
    else:
        raise ValueError(f"{path} has no rows with a sample's file and its label")
    start, files = found
    headings = [[cell.lower() for cell in row] for _, row in rows[:start]]
    width = max(i for _, row in rows[start:] for i, cell in enumerate(row) if cell) + 1
    labels = _label_column(path, asked, headings, [i for i in range(width) if i != files])
    padded = ((number, row + [""] * width) for number, row in rows[start:])
    notes = [f"Labels are in column {labels + 1} of {width}."] * (width > 2 and asked is None)
    return Table([(number, row[files], _plain(row[labels])) for number, row in padded], notes)


def _label_column(
    path: Path, asked: str | int | None, headings: Sequence[list[str]], others: Sequence[int]
) -> int:
    """The one asked for, or else one with a usual heading, or else the last."""
    if not others:
        raise ValueError(f"{path} has files, and no labels")
    by_name = {row[i]: i for row in headings for i in others if i < len(row) and row[i]}
    if asked is None:
        return next((by_name[each] for each in _LABEL_HEADINGS if each in by_name), others[-1])
    known = {**{str(i + 1): i for i in others}, **by_name}
    if (name := str(asked).lower()) not in known:
        raise ValueError(f"{path} has no column {asked!r}. Give one of {', '.join(known)}.")
    return known[name]


def _plain(label: str) -> str:
    """A class's index may have been saved as 3.0 or 3e+00."""
    with contextlib.suppress(ValueError):
        if "." in label or "+" in label or not label.isascii():
            return str(int(number)) if (number := float(label)).is_integer() else label
    return label
