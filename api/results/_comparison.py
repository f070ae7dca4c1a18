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
    recipe: Optional[Recipe] = None  # Only if an input was a picture.
    builds: Optional[Builds] = None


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
    ratio: Optional[float] = None  # B's time over A's, in their fast runs.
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
    rounds: Optional[int]  # Of two models that were timed in turns.
    fail_slower: Optional[float]
    fail_memory: Optional[float]
    fail_size: Optional[float]
    fail_load: Optional[float]
    cells: list[CellComparison]

    sides = cast("Sequence[tuple[str, Iterable[Row]]]", ())
