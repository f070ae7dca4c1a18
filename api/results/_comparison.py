"""Comparisons of two models' outputs, and of two sets of timings."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Optional

import msgspec

from packcall._text import count, milliseconds
from packcall.results import _markup
from packcall.results._benchmark import Row
from packcall.results._document import Document, InputFacts, ModelFacts, Table, port_text

if TYPE_CHECKING:
    from packcall.results._screen import Screen


_FIGURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "memory": ("Peak memory", "{:.1f} MiB".format),
    "size": ("File size", "{:,.0f} bytes".format),
    "load": ("Load time", milliseconds),
}


class Comparison(Document, kw_only=True):
    """A comparison is true if it passed, so `assert` takes it and shows why it did not."""

    kind: str
    passed: bool
    failures: list[str]
    warnings: list[str]

    def __bool__(self) -> bool:
        return self.passed

    def to_markdown(self) -> str:
        """Return the outcome as the summary of a pull request would have it."""
        blocks = [f"**{_markup.markdown(self._verdict())}**"]
        if remarks := [f"- {kind}: {_markup.markdown(text)}" for kind, text in self._remarks()]:
            blocks.append("\n".join(remarks))
        for heading, titles, rows in self._tables():
            blocks += [f"#### {_markup.markdown(heading)}", _markup.markdown_table(titles, rows)]
        return "\n\n".join(blocks) + "\n"

    def _summary(self) -> str:
        return " ".join([self._verdict(), *self.failures])

    def _show(self, screen: Screen) -> None:
        for heading, titles, rows in self._tables():
            screen.line((heading, "bold"))
            screen.table(titles, rows)
            screen.line()
        screen.line((self._verdict(), "bold"))

    def _verdict(self) -> str:
        raise NotImplementedError

    def _tables(self) -> list[Table]:
        raise NotImplementedError


class CaseDifference(msgspec.Struct):
    input: str
    max_diff: float
    cosine: Optional[float] = None
    top1: Optional[tuple[int, int]] = None
    fault: Optional[str] = None
    labels: Optional[list[Optional[str]]] = None  # The names of `top1`'s classes.


class Difference(msgspec.Struct):
    """Cases with a fault are counted in `faults`, and left out of the differences and cosines."""

    name: str
    max_diff: Optional[float]
    mean_diff: Optional[float]
    min_cosine: Optional[float]
    mean_cosine: Optional[float]
    top1_agreement: Optional[float]
    tolerance: Optional[float]
    faults: int
    worst: list[CaseDifference]


class LayerDifference(msgspec.Struct):
    name: str  # Of the tensor that it gives, in A.
    operator: str
    sqnr_db: float  # A's signal over the difference, after dequantising. Equal tensors have 200.
    added_db: float  # The noise that leaves it, over what came in and what is allowed for.
    name_b: str


class TaskAgreement(msgspec.Struct):
    """How far two models found the same boxes, masks or keypoints."""

    task: str
    agreement: float
    measure: str  # What that share is, in words.
    disagreements: int
    first: list[tuple[str, str, str, str]]  # Each is an input, what differs, A's and B's.


class Side(msgspec.Struct):
    model: ModelFacts
    board: str
    target: str
    engine: str
    threads: int
    fed: list[InputFacts]  # What its first run was given.


class OutputComparison(Comparison, kw_only=True):
    """What `packcall.compare_outputs` found."""

    kind: str = "outputs"
    a: Side
    b: Side
    inputs: int
    skipped: list[str]  # Why each input that is not counted could not be used.
    outputs: list[Difference]
    found: Optional[TaskAgreement] = None
    layers: Optional[list[LayerDifference]] = None  # In running order.
    worst_layer: Optional[str] = None  # Where most error enters. None if no layer differs.

    def _verdict(self) -> str:
        return "Passed: the outputs agree within the limits." if self.passed else "Failed."

    def _tables(self) -> list[Table]:
        models = [
            (name, side.model.name, side.board, side.target, side.engine, str(side.threads or ""))
            for name, side in (("A", self.a), ("B", self.b))
        ]
        fed = [
            (name, port_text(each), each.source)
            for name, side in (("A", self.a), ("B", self.b))
            for each in side.fed
        ]
        differences = [
            (
                each.name or "(no name)",
                *(_text(value) for value in (each.max_diff, each.mean_diff, each.tolerance)),
                *(_text(value, ".6f") for value in (each.min_cosine, each.mean_cosine)),
                _text(each.top1_agreement, ".1%"),
                str(each.faults or ""),
            )
            for each in self.outputs
        ]
        measures = ">max diff", ">mean diff", ">tolerance", ">min cosine", ">mean cosine", ">top-1"
        tables: list[Table] = [
            ("Models", ("side", "model", "board", "target", "engine", ">threads"), models),
            ("What the first run was fed", ("side", "input", "from"), fed),
            (
                f"Differences over {count(self.inputs, 'input')}, after dequantising",
                ("output", *measures, ">faults"),
                differences,
            ),
        ]
        if found := self.found:
            heading = f"{found.task.capitalize()}: {found.agreement:.1%} {found.measure}"
            rest = found.disagreements - len(found.first)
            more = [(f"and {rest} more: see --disagreements", "", "", "")] * (rest > 0)
            tables.append((heading, ("input", "differs", "A", "B"), [*found.first, *more]))
        if self.layers:
            worst = (
                f"Most error enters at {self.worst_layer}" if self.worst_layer else "None differs"
            )
            rows = [
                (
                    f"{x.sqnr_db:.1f}",
                    f"{x.added_db:+.1f}",
                    "<--" * (x.name == self.worst_layer),
                    x.operator,
                    x.name,
                )
                for x in self.layers
            ]
            tables.append(
                (f"Layers. {worst}", (">SQNR dB", ">added dB", "", "operator", "layer"), rows)
            )
        titles = ">max diff", ">cosine", "best class", "input", "fault"
        return tables + [
            (f"The worst inputs for {each.name}", titles, list(map(_case_row, each.worst)))
            for each in self.outputs
            if each.worst
        ]


class Timing(msgspec.Struct):
    cell: str
    sha256: str
    results: int
    p10_ms: Optional[float]
    median_ms: Optional[float]
    error: Optional[str]


class Change(msgspec.Struct):
    a: float
    b: float
    ratio: float
    ratio_low: float
    ratio_high: float


class CellComparison(msgspec.Struct):
    verdict: str
    a: Optional[Timing]
    b: Optional[Timing]
    ratio: Optional[float] = None  # B's time over A's.
    ratio_low: Optional[float] = None
    ratio_high: Optional[float] = None
    memory: Optional[Change] = None  # In MiB.
    size: Optional[Change] = None  # In bytes.
    load: Optional[Change] = None  # In ms.

    @property
    def name(self) -> str:
        return " -> ".join(dict.fromkeys(side.cell for side in (self.a, self.b) if side))


class TimingComparison(Comparison, kw_only=True):
    """What `packcall.compare_timings` found."""

    kind: str = "timings"
    outcome: str  # "passed", "undecided", "failed", or "incomplete" if a cell has no ratio.
    confidence: float
    rounds: Optional[int]  # Of two models that were timed in turns.
    fail_slower: Optional[float]
    fail_memory: Optional[float]
    fail_size: Optional[float]
    fail_load: Optional[float]
    cells: list[CellComparison]

    @property
    def _sides(self) -> list[tuple[str, Iterable[Row]]]:
        """The name and the rows of A and of B, which are not in the JSON."""
        return vars(self).setdefault("_rows", [])  # type: ignore[no-any-return]

    def _verdict(self) -> str:
        if not self.passed:
            return "Failed."
        if not (limits := self._limits()):
            verdicts = Counter(cell.verdict for cell in self.cells)
            cells = ", ".join(f"{count(n, 'cell')} {word}" for word, n in verdicts.items())
            return f"{cells}. To fail on a slowdown, give --fail-slower."
        shown = " and ".join(f"--fail-{name} {share * 100:g}%" for name, share in limits.items())
        if self.outcome == "undecided":
            return f"Undecided: the noise hides whether B is within {shown}."
        return f"Passed: B is within {shown}."

    def _limits(self) -> dict[str, float]:
        shares = {name: getattr(self, f"fail_{name}") for name in ("slower", *_FIGURES)}
        return {name: share for name, share in shares.items() if share is not None}

    def _tables(self) -> list[Table]:
        names = [f" ({name})" if name else "" for name, _ in self._sides] or ["", ""]
        heading = "Run times in A{} and B{}".format(*names)
        heading += f", in turns over {self.rounds} rounds" * bool(self.rounds)
        interval = f"{self.confidence:.0%} interval"
        titles = ">A p10", ">B p10", ">B/A", interval, "verdict", ">medians", ">results", "cell"
        tables: list[Table] = [(heading, titles, list(map(_cell_row, self.cells)))]
        for name in filter(self._limits().__contains__, _FIGURES):
            title, show = _FIGURES[name]
            rows = [
                (show(each.a), show(each.b), f"{each.ratio:.3f}", _interval(each), cell.name)
                for cell in self.cells
                if (each := getattr(cell, name))
            ]
            tables.append((title, (">A", ">B", ">B/A", interval, "cell"), rows))
        return tables


def _case_row(case: CaseDifference) -> Sequence[str]:
    names = zip(case.top1 or (), case.labels or (None, None))
    classes = " -> ".join(dict.fromkeys(f"{index} {name or ''}".strip() for index, name in names))
    largest = "" if case.fault else _text(case.max_diff)
    return largest, _text(case.cosine, ".6f"), classes, case.input, case.fault or ""


def _cell_row(cell: CellComparison) -> Sequence[str]:
    sides = cell.a, cell.b
    return (
        *(_time(side, "p10_ms") for side in sides),
        _text(cell.ratio, ".3f"),
        _interval(cell),
        cell.verdict,
        " / ".join(_time(side, "median_ms") for side in sides),
        " / ".join(str(side.results if side else 0) for side in sides),
        cell.name,
    )


def _interval(found: CellComparison | Change) -> str:
    low, high = found.ratio_low, found.ratio_high
    return f"{low:.3f} to {high:.3f}" if low != high else ""


def _time(side: Timing | None, field: str) -> str:
    value = getattr(side, field, None)
    return "-" if value is None else milliseconds(value)


def _text(value: float | None, form: str = ".4g") -> str:
    return "" if value is None else format(value, form)
