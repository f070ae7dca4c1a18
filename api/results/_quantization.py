"""What `packcall.quantize` tried, and what it chose."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Optional, cast

import msgspec

from packcall.results._benchmark import Benchmark
from packcall.results._document import Builds, Document, ModelFacts, Recipe
from packcall.results._sweep import Choice


class Measured(msgspec.Struct):
    """How the original or a candidate did on the board, on the samples that are used to choose."""

    name: str
    size_bytes: int
    latency_ms: float  # The median.
    metrics: dict[str, float]
    loss: float  # The original's metric minus its own. Of several metrics, it is the largest.
    float_layers: list[str]  # The layers that were left in float, as they added most error.


class Loss(msgspec.Struct):
    """How much the chosen candidate loses of one metric."""

    metric: str
    held_out: float  # The loss on the samples that were not used to calibrate or to choose.
    interval: tuple[float, float]  # The 95% interval of the loss on new data.
    whole_set: float
    original: float  # The original's metric on the whole set.


class Split(msgspec.Struct):
    calibration: int  # The number of samples that calibrate. They also count in `choice`.
    choice: int  # The number of samples that are used to choose a candidate.
    held_out: int  # The number of samples that are used only to measure the loss.


class Quantization(Document, kw_only=True):
    """What `packcall.quantize` found. It is true if a model passed its checks, and was written.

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
    choice: Choice  # The original and the candidates, ranked as in a sweep.
    chosen: Optional[Measured] = None  # The candidate that was written, or None.
    nearest: Optional[Measured] = None  # The nearest candidate, if none was chosen.
    losses: list[Loss] = []  # The losses of the fastest candidate within the limit, if any.
    speed: Optional[str] = None  # The chosen one is "faster", "no faster" or "slower".
    file: Optional[str] = None
    skipped: list[str] = []
    outcome: str = "failed"  # It is "passed", "undecided", "failed" or "incomplete".
    passed: bool = False
    notes: list[str] = []
    failures: list[str] = []
    warnings: list[str] = []

    rows = cast("Sequence[Benchmark]", ())

    def __bool__(self) -> bool:
        return self.passed
