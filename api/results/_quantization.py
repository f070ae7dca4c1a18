"""What `packcall.quantize` tried, and what it chose."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Optional, cast

import msgspec

from packcall.results._benchmark import Benchmark
from packcall.results._document import Builds, Document, ModelFacts, Recipe
from packcall.results._sweep import Choice


class Measured(msgspec.Struct):
    """The original or a candidate, on the board and on the samples that choose."""

    name: str
    size_bytes: int
    latency_ms: float  # The median.
    metrics: dict[str, float]
    loss: float  # The original's metric minus its own. Of several metrics, it is the largest.
    float_layers: list[str]  # Those that were left in float for the error that entered there.


class Loss(msgspec.Struct):
    """How much the chosen candidate loses of one metric."""

    metric: str
    held_out: float  # On the samples that neither calibrated nor chose.
    interval: tuple[float, float]  # It holds the loss on new data with 95% confidence.
    whole_set: float
    original: float  # The original's metric on the whole set.


class Split(msgspec.Struct):
    calibration: int  # These are among the samples that choose.
    choice: int
    held_out: int


class Quantization(Document, kw_only=True):
    """It is true if a model was shown to be within the limit, and so was written.

    Attributes:
        rows: The `Benchmark` of the original, and then that of each candidate.
    """

    model: ModelFacts
    data: str
    board: str
    builds: Optional[Builds]
    recipe: Optional[Recipe]
    max_loss: float
    samples: Split
    original: Measured
    candidates: list[Measured]  # In the order in which they were tried.
    choice: Choice  # The same, ranked as a sweep ranks its rows.
    chosen: Optional[Measured] = None  # It is None unless it was written.
    nearest: Optional[Measured] = None  # It is None if one was chosen.
    losses: list[Loss] = []  # Those of the fastest candidate that was within the limit, if any.
    speed: Optional[str] = None  # The chosen one is "faster", "no faster" or "slower".
    file: Optional[str] = None
    skipped: list[str] = []
    outcome: str = "failed"  # Or "passed", "undecided" or "incomplete".
    passed: bool = False
    notes: list[str] = []
    failures: list[str] = []
    warnings: list[str] = []

    rows = cast("Sequence[Benchmark]", ())

    def __bool__(self) -> bool:
        return self.passed
