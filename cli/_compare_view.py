"""A comparison as tables, which the terminal and the report both show."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from packcall._compare._differences import CaseDifference
from packcall._compare._outputs import OutputComparison
from packcall._compare._timings import CellComparison, Timing, TimingComparison
from packcall._results_file import Row
from packcall.cli._terminal import Screen
from packcall.cli._text import count, milliseconds

Table = tuple[str, Sequence[str], Sequence[Sequence[str]]]


def show(tables: Sequence[Table], last_line: str, screen: Screen) -> None:
    for heading, titles, rows in tables:
        screen.line((heading, "bold"))
        screen.table(titles, rows)
        screen.line()
    screen.line((last_line, "bold"))


def verdict(result: OutputComparison | TimingComparison) -> str:
    if not result.passed:
        return "Failed."
    if isinstance(result, OutputComparison):
        return "Passed: the outputs agree within the limits."
    if result.fail_slower is None:
        verdicts = Counter(cell.verdict for cell in result.cells)
        cells = ", ".join(f"{count(n, 'cell')} {word}" for word, n in verdicts.items())
        return f"{cells}. To fail on a slowdown, give --fail-slower."
    return f"Passed: no slowdown of more than {result.fail_slower * 100:g}% is beyond the noise."


def verdict_table(result: OutputComparison | TimingComparison) -> Table:
    return "Verdict", ["finding"], [[text] for text in (verdict(result), *result.failures)]


def labelled(files: Sequence[Iterable[Row]]) -> Iterator[tuple[str, Row]]:
    return ((side, row) for side, rows in zip("AB", files) for row in rows)


def output_tables(result: OutputComparison) -> list[Table]:
    models = [
        (name, side.model.name, side.board, side.target, side.engine, str(side.threads))
        for name, side in (("A", result.a), ("B", result.b))
    ]
    differences = [
        (
            each.name or "(no name)",
            *(_text(value) for value in (each.max_diff, each.mean_diff, each.tolerance)),
            *(_text(value, ".6f") for value in (each.min_cosine, each.mean_cosine)),
            _text(each.top1_agreement, ".1%"),
            str(each.faults or ""),
        )
        for each in result.outputs
    ]
    measures = ">max diff", ">mean diff", ">tolerance", ">min cosine", ">mean cosine", ">top-1"
    tables: list[Table] = [
        ("Models", ("side", "model", "board", "target", "engine", ">threads"), models),
        (
            f"Differences over {count(result.inputs, 'input')}, after dequantising",
            ("output", *measures, ">faults"),
            differences,
        ),
    ]
    titles = ">max diff", ">cosine", "best class", "input", "fault"
    return tables + [
        (f"The worst inputs for {each.name}", titles, list(map(_case_row, each.worst)))
        for each in result.outputs
        if each.worst
    ]


def _case_row(case: CaseDifference) -> Sequence[str]:
    classes = " -> ".join(map(str, dict.fromkeys(case.top1 or ())))
    largest = "" if case.fault else _text(case.max_diff)
    return largest, _text(case.cosine, ".6f"), classes, case.input, case.fault or ""


def timing_tables(result: TimingComparison, a: str, b: str) -> list[Table]:
    interval = f"{result.confidence:.0%} interval"
    titles = ">A p10", ">B p10", ">B/A", interval, "verdict", ">medians", ">results", "cell"
    return [(f"Run times in A ({a}) and B ({b})", titles, list(map(_cell_row, result.cells)))]


def _cell_row(cell: CellComparison) -> Sequence[str]:
    sides = cell.a, cell.b
    interval = f"{cell.ratio_low:.3f} to {cell.ratio_high:.3f}" if cell.ratio else ""
    return (
        *(_time(side, "p10_ms") for side in sides),
        _text(cell.ratio, ".3f"),
        interval,
        cell.verdict,
        " / ".join(_time(side, "median_ms") for side in sides),
        " / ".join(str(side.results if side else 0) for side in sides),
        cell.name,
    )


def _time(side: Timing | None, field: str) -> str:
    value = getattr(side, field, None)
    return "-" if value is None else milliseconds(value)


def _text(value: float | None, form: str = ".4g") -> str:
    return "" if value is None else format(value, form)
