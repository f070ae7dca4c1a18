"""Comparisons of two models' outputs, and of two sets of timings."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Optional, cast

import msgspec

from packcall.results._benchmark import Row
from packcall.results._document import Builds, Document, InputFacts, ModelFacts, Recipe, render


class Comparison(Document, kw_only=True):
    """A comparison is true if it passed, so `assert` takes it and shows why it did not."""

    kind: str
    outcome: str  # It is "passed", "undecided", "failed", or "incomplete" if something is missing.
    passed: bool
    failures: list[str]
    warnings: list[str]

    def __bool__(self) -> bool:
        return self.passed

    def to_markdown(self) -> str:
        """Return the outcome as the summary of a pull request would have it."""
        return str(render().as_markdown(self))


class CaseDifference(msgspec.Struct):
    input: str
    max_diff: float
    cosine: Optional[float] = None
    top1: Optional[tuple[int, int]] = None
    fault: Optional[str] = None
    labels: Optional[list[Optional[str]]] = None  # The names of `top1`'s classes.


class Difference(msgspec.Struct):
    """How one output differs. Inputs with a fault count only in `faults`, not in the figures."""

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
    name: str  # The name of its output tensor in A.
    operator: str
    sqnr_db: float  # The ratio of A's signal to the difference. Equal tensors have 200.
    added_db: float  # How far the noise in its output exceeds the expected noise.
    name_b: str  # The name of the same tensor in B.


class TaskAgreement(msgspec.Struct):
    """How far two models found the same boxes, masks or keypoints."""

    task: str
    agreement: float
    measure: str  # What `agreement` measures, in words.
    disagreements: int
    first: list[tuple[str, str, str, str]]  # Each has an input, what differs, A's value and B's.


class Side(msgspec.Struct):
    model: ModelFacts
    board: str
    target: str
    engine: str
    threads: int
    fed: list[InputFacts]  # The inputs of its first run.
    recipe: Optional[Recipe] = None  # It is None unless an input was a picture.
    builds: Optional[Builds] = None


class OutputComparison(Comparison, kw_only=True):
    """What `packcall.compare_outputs` found."""

    kind: str = "outputs"
    a: Side
    b: Side
    inputs: int
    skipped: list[str]  # Each input that was left out, with the reason.
    outputs: list[Difference]
    found: Optional[TaskAgreement] = None
    layers: Optional[list[LayerDifference]] = None  # In running order.
    worst_layer: Optional[str] = None  # Where most error enters. None if no layer differs.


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
    ratio: Optional[float] = None  # The 10th percentile of B's time, divided by A's.
    ratio_low: Optional[float] = None
    ratio_high: Optional[float] = None
    median: Optional[Change] = None  # In ms.
    mean: Optional[Change] = None  # In ms.
    memory: Optional[Change] = None  # In MiB.
    size: Optional[Change] = None  # In bytes.
    load: Optional[Change] = None  # In ms.

    @property
    def name(self) -> str:
        return " -> ".join(dict.fromkeys(side.cell for side in (self.a, self.b) if side))


class TimingComparison(Comparison, kw_only=True):
    """What `packcall.compare_timings` found.

    Attributes:
        sides: The name and the rows of A, and of B.
    """

    kind: str = "timings"
    confidence: float
    rounds: Optional[int]  # The number of rounds, if two models were timed in turns.
    fail_slower: Optional[float]
    fail_memory: Optional[float]
    fail_size: Optional[float]
    fail_load: Optional[float]
    cells: list[CellComparison]

    sides = cast("Sequence[tuple[str, Iterable[Row]]]", ())
