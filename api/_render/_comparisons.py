"""The views of comparisons."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from packcall._render._blocks import GAP, Block, Fields, Table, bold, remarks, summary, view
from packcall._render._findings import port_text, recipe_text
from packcall._render._markdown import MarkdownBlock
from packcall._text import count, milliseconds
from packcall.results._comparison import (
    CaseDifference,
    CellComparison,
    Change,
    Comparison,
    OutputComparison,
    Timing,
    TimingComparison,
)

#: The title and the unit of each figure, by the name of its field and the end of its flag.
_FIGURES: dict[str, tuple[str, str, Callable[[float], str]]] = {
    "median": ("slower", "median time", milliseconds),
    "mean": ("slower", "mean time", milliseconds),
    "memory": ("memory", "peak memory", "{:.1f} MiB".format),
    "size": ("size", "file size", "{:,.0f} bytes".format),
    "load": ("load", "load time", milliseconds),
}


@summary.register(Comparison)
def _summary(result: Comparison) -> str:
    return " ".join([verdict(result), *result.failures])


@view.register(Comparison)
def _comparison(result: Comparison) -> Iterator[Block]:
    yield from tables(result)
    yield from (GAP, bold(verdict(result)))


def verdict_first(result: Comparison) -> list[MarkdownBlock]:
    return [bold(verdict(result)), Fields(remarks(result)), *tables(result)]


def verdict(result: Comparison) -> str:
    if result.outcome in ("failed", "incomplete"):
        return "Failed."
    if not isinstance(result, TimingComparison):
        if result.outcome == "undecided":
            return "Undecided: these inputs do not show whether the outputs agree."
        return "Passed: the outputs agree within the limits."
    if not (limits := _limits(result)):
        verdicts = Counter(cell.verdict for cell in result.cells)
        cells = ", ".join(f"{count(n, 'cell')} {word}" for word, n in verdicts.items())
        return f"{cells}. To fail on a slowdown, give --fail-slower."
    shown = " and ".join(f"--fail-{name} {share * 100:g}%" for name, share in limits.items())
    if result.outcome == "undecided":
        return f"Undecided: the noise hides whether B is within {shown}."
    return f"Passed: B is within {shown}."


def tables(result: Comparison) -> list[Table]:
    if isinstance(result, TimingComparison):
        return list(_timing_tables(result))
    assert isinstance(result, OutputComparison)
    return list(_output_tables(result))


def _output_tables(result: OutputComparison) -> Iterator[Table]:
    sides = ("A", result.a), ("B", result.b)
    models = [
        (name, side.model.name, side.board, side.target, side.engine, str(side.threads or ""))
        for name, side in sides
    ]
    yield Table(("side", "model", "board", "target", "engine", ">threads"), models, "Models")
    fed = [(name, port_text(each), each.source) for name, side in sides for each in side.fed]
    yield Table(("side", "input", "from"), fed, "What the first run was fed")
    if recipes := [(name, recipe_text(side.recipe)) for name, side in sides if side.recipe]:
        yield Table(("side", "recipe"), recipes, "Recipes")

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
    heading = f"Differences over {count(result.inputs, 'input')}, after dequantising"
    yield Table(("output", *measures, ">faults"), differences, heading)

    if found := result.found:
        rows = list(found.first)
        if rest := found.disagreements - len(rows):
            rows.append((f"and {rest} more: see --disagreements", "", "", ""))
        heading = f"{found.task.capitalize()}: {found.agreement:.1%} {found.measure}"
        yield Table(("input", "differs", "A", "B"), rows, heading)
    if result.layers:
        worst = result.worst_layer
        layers = [
            (
                f"{x.sqnr_db:.1f}",
                f"{x.added_db:+.1f}",
                "<--" if x.name == worst else "",
                x.operator,
                x.name,
            )
            for x in result.layers
        ]
        heading = f"Layers. Most error enters at {worst}" if worst else "Layers. None differs"
        yield Table((">SQNR dB", ">added dB", "", "operator", "layer"), layers, heading)
    titles = ">max diff", ">cosine", "best class", "input", "fault"
    for each in filter(lambda output: output.worst, result.outputs):
        yield Table(titles, list(map(_case_row, each.worst)), f"The worst inputs for {each.name}")


def _case_row(case: CaseDifference) -> Sequence[str]:
    names = zip(case.top1 or (), case.labels or (None, None))
    classes = " -> ".join(dict.fromkeys(f"{index} {name or ''}".strip() for index, name in names))
    largest = "" if case.fault else _text(case.max_diff)
    return largest, _text(case.cosine, ".6f"), classes, case.input, case.fault or ""


def _limits(result: TimingComparison) -> dict[str, float]:
    shares = {name: getattr(result, f"fail_{name}") for name, _, _ in _FIGURES.values()}
    return {name: share for name, share in shares.items() if share is not None}


def _timing_tables(result: TimingComparison) -> Iterator[Table]:
    names = [f" ({name})" if name else "" for name, _ in result.sides] or ["", ""]
    heading = "Run times in A{} and B{}".format(*names)
    if result.rounds:
        heading += f", in turns over {result.rounds} rounds"
    interval = f"{result.confidence:.0%} interval"
    titles = ">A p10", ">B p10", ">B/A", interval, "verdict", ">medians", ">results", "cell"
    # The heading of two models already says all that their one cell's name would.
    cells = [(*_cell_row(each), "" if result.rounds else each.name) for each in result.cells]
    yield Table(titles, cells, heading)
    is_one, limits = len(result.cells) == 1, _limits(result)
    rows = [
        (show(x.a), show(x.b), f"{x.ratio:.3f}", _interval(x), title, "" if is_one else cell.name)
        for field, (limit, title, show) in _FIGURES.items()
        for cell in result.cells
        if limit in limits and (x := getattr(cell, field))
    ]
    if rows:
        yield Table((">A", ">B", ">B/A", interval, "figure", "cell"), rows, "Other figures")


def _cell_row(cell: CellComparison) -> Sequence[str]:
    sides = cell.a, cell.b
    return (
        *(_time(side, "p10_ms") for side in sides),
        _text(cell.ratio, ".3f"),
        _interval(cell),
        cell.verdict,
        " / ".join(_time(side, "median_ms") for side in sides),
        " / ".join(str(side.results if side else 0) for side in sides),
    )


def _interval(found: CellComparison | Change) -> str:
    low, high = found.ratio_low, found.ratio_high
    return f"{low:.3f} to {high:.3f}" if low != high else ""


def _time(side: Timing | None, field: str) -> str:
    value = getattr(side, field, None)
    return "-" if value is None else milliseconds(value)


def _text(value: float | None, form: str = ".4g") -> str:
    return "" if value is None else format(value, form)
