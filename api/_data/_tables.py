"""A CSV file of samples and their labels."""

from __future__ import annotations

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from packcall._arguments import AmbiguityError
from packcall._data._folders import is_sample, locate
from packcall._data._samples import CLASSES, Dataset, Sample, faulty, of_files
from packcall._files import read_text

_MAX_TITLE_ROWS = 20
_SEPARATORS = ",;\t "
_LABEL_HEADINGS = "label", "labels", "class", "category", "target", "truth"
_BOX_HEADING = re.compile(r"[xy][_ ]?(min|max|[12]|cent(er|re))|bbox.*|region_shape.*")
_FILE = re.compile(r"\w\.[A-Za-z]\w{1,4}$")
_MISSING = "", "nan", "na", "n/a", "#n/a", "<na>", "null"

Row = tuple[int, list[str]]  # The number of its first line, and its cells.


def read_table(path: Path, asked: str | None) -> Dataset:
    """Read a table. Whatever comes before the first row that names a sample is its heading."""
    rows, start, files = _rows_and_files(path)
    headings, rows = [row for _, row in rows[:start]], rows[start:]
    width = max(i for _, row in rows for i, cell in enumerate(row) if cell) + 1
    rows = [(number, row + [""] * width) for number, row in rows]
    if not (others := [i for i in range(width) if i != files]):
        raise ValueError(f"{path} has files, and no labels")
    cells = [(i, row[i]) for row in headings for i in others if i < len(row) and row[i]]
    titles, by_title = dict(cells), {title.lower(): i for i, title in cells}
    if any(map(_BOX_HEADING.fullmatch, by_title)) and asked is None:
        raise ValueError(
            f"{path} is a table of boxes. Give them as COCO's JSON, a YOLO set or Pascal VOC's XML."
        )

    notes: list[str] = []
    if asked is None and not by_title.keys() & {*_LABEL_HEADINGS} and _is_one_hot(rows, others):
        names = [titles.get(column, position) for position, column in enumerate(others)]
        labels = [_marked(path, number, [row[i] for i in others], names) for number, row in rows]
        notes.append(f"Each of the table's {len(others)} columns of 0 and 1 is a class.")
    else:
        column = _label_column(path, asked, by_title, rows, others)
        labels = _labels(path, [(number, row[column]) for number, row in rows])
        if width > 2 and asked is None:
            notes.append(f"Labels are in column {column + 1} of {width}.")
    _check_one_label_each(path, [row[files] for _, row in rows], labels)
    located = locate(path, [row[files] for _, row in rows])
    samples = list(map(Sample, located, located, labels))
    return of_files(path, CLASSES, samples, files=[str(path)], notes=notes)


def names_samples(path: Path, files: Sequence[str]) -> bool:
    """Return whether a table names samples, and not just classes.

    A name without an extension may be a class's number by chance, so most of `files` must have one.
    """
    text, stems = read_text(path), [Path(each).stem for each in files if is_sample(each)]
    cells = {cell.strip("\"' \r") for cell in re.split(r"[,;\t\n]", text)}
    names = {re.split(r"[/\\]", cell)[-1] for cell in cells} | set(text.split())
    return any(map(is_sample, names)) or 2 * len(names.intersection(stems)) > len(stems)


def _rows_and_files(path: Path) -> tuple[list[Row], int, int]:
    """Return the rows, the position of the first sample's, and the column of files."""
    text = read_text(path)

    def is_beside(cell: str) -> bool:
        return bool(cell) and any(map(is_sample, locate(path, [cell], must_find=False)))

    for names_a_file in is_sample, is_beside:
        for separator in _SEPARATORS:
            head = _rows(path, text, separator, _MAX_TITLE_ROWS)
            for start, (_, row) in enumerate(head):
                files = [i for i, cell in enumerate(row) if len(row) > 1 and names_a_file(cell)]
                if files:
                    # A row may name a file that packcall cannot read, and is no heading for that.
                    above = (x[files[0] : files[0] + 1] for _, x in reversed(head[:start]))
                    unread = itertools.takewhile(lambda x: x and _FILE.search(x[0]), above)
                    return _rows(path, text, separator), start - len(list(unread)), files[0]
    raise ValueError(f"{path} has no rows with a sample's file and its label")


def _rows(path: Path, text: str, separator: str, most: int | None = None) -> list[Row]:
    """A quoted cell may have several lines. One that swallows other rows has a stray quote."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=separator != "\t")
    rows: list[Row] = []
    while len(rows) != most:
        number = reader.line_num + 1
        try:
            cells = next(reader)
            has_stray_quote = any(_holds_rows(cell, separator) for cell in cells if "\n" in cell)
        except StopIteration:
            break
        except csv.Error:
            cells, has_stray_quote = [], True
        if has_stray_quote:
            raise ValueError(
                f"{path} has a quote in line {number} that is not closed there, and would hide "
                "the rows after it. Remove the quote, or double it inside a quoted cell."
            )
        cells = [cell.strip() for cell in cells]
        if any(cells) and not _is_comment(path, cells[0]):
            rows.append((number, cells))
    return rows


def _is_comment(path: Path, cell: str) -> bool:
    return cell.startswith("#") and not (is_sample(cell) and locate(path, [cell], must_find=False))


def _holds_rows(cell: str, separator: str) -> bool:
    """Return whether a cell's later lines name samples, or all have the separator, as rows do."""
    later = [line for line in cell.split("\n")[1:] if line.strip()]
    has_file = any(is_sample(part.strip()) for line in later for part in line.split(separator))
    is_unspaced = re.compile(rf"\S{re.escape(separator)}\S").search
    return has_file or (separator != " " and bool(later) and all(map(is_unspaced, later)))


def _label_column(
    path: Path, asked: str | None, by_title: dict[str, int], rows: list[Row], others: list[int]
) -> int:
    """Return the one asked for, or else one with a usual heading, or else the only one."""
    if asked is not None:
        known = {**{str(i + 1): i for i in others}, **by_title}
        if asked.lower() not in known:
            raise ValueError(f"{path} has no column {asked!r}. Give one of {', '.join(known)}.")
        return known[asked.lower()]
    if usual := [by_title[each] for each in _LABEL_HEADINGS if each in by_title]:
        return usual[0]
    able = [i for i in others if _may_be_labels([row[i] for _, row in rows])]
    if len(able) > 1:
        titles = {i: title for title, i in by_title.items()}
        raise AmbiguityError(
            f"{path} has several columns that may be the labels. Give --label-column "
            f"{' or '.join(titles.get(i, str(i + 1)) for i in able)}."
        )
    return (able or others)[-1]


def _may_be_labels(cells: list[str]) -> bool:
    """Fractions are a confidence or a weight. A constant and a count of the rows say nothing."""
    counts = ([str(first + i) for i in range(len(cells))] for first in (0, 1))
    has_fraction = any(re.fullmatch(r"\d*[.,]\d*[1-9]\d*", each) for each in cells)
    return not (has_fraction or len(set(cells)) == 1 or cells in counts)


def _is_one_hot(rows: list[Row], columns: list[int]) -> bool:
    values = [[_plain(row[i]) for i in columns] for _, row in rows]
    is_binary = all(cell in ("0", "1") for row in values for cell in row)
    return is_binary and len(columns) > 1 and 2 * sum(x.count("1") == 1 for x in values) > len(rows)


def _marked(
    path: Path, number: int, cells: list[str], names: Sequence[str | int]
) -> str | int | Callable[[], None]:
    marked = [name for name, cell in zip(names, cells) if _plain(cell) == "1"]
    return (
        marked[0]
        if len(marked) == 1
        else faulty(f"line {number} of {path} marks {len(marked)} classes")
    )


def _labels(path: Path, cells: list[tuple[int, str]]) -> list[str | int | Callable[[], None]]:
    """Among numbers, a word such as NaN is a missing label. Among names, it may be a class."""
    texts = [_plain(cell) for _, cell in cells]
    are_numbers = all(re.fullmatch(r"-?\d+", x) or x.lower() in _MISSING for x in texts)
    missing = _MISSING if are_numbers else [""]
    return [
        faulty(f"line {number} of {path} gives it no label") if text.lower() in missing else text
        for (number, _), text in zip(cells, texts)
    ]


def _check_one_label_each(path: Path, files: list[str], labels: Sequence[object]) -> None:
    seen: dict[str, object] = {}
    for file, label in zip(files, labels):
        if not callable(label) and seen.setdefault(file, label) != label:
            raise AmbiguityError(
                f"{path} gives {file} two labels, {seen[file]} and {label}. Give the column of "
                "classes with --label-column, or give boxes as COCO's JSON or a YOLO set."
            )


def _plain(label: str) -> str:
    """A class's index may have been saved as 3.0 or 3e+00."""
    with contextlib.suppress(ValueError):
        if "." in label or "+" in label or not label.isascii():
            return str(int(number)) if (number := float(label)).is_integer() else label
    return label
