"""The document that a benchmark gives.

Field names are the keys of `packcall bench --json`, which other programs read and store. A new
field needs a default, so that stored results still load. Raise SCHEMA_VERSION to rename or remove
a field, or to change its meaning.
"""

# msgspec evaluates the annotations, and Python 3.9 cannot evaluate `X | None`.
# ruff: noqa: UP045
from __future__ import annotations

from collections.abc import Sequence
from typing import Optional

import msgspec
import numpy as np

from packcall.runtime._measure._conditions import Conditions
from packcall.runtime.tflite import Placement

SCHEMA_VERSION = 1
MAX_RUNS = 1_000_000  # Each is a sample in the document.
_MAX_SECS = 1_000_000


class Plan(msgspec.Struct, frozen=True):
    """How much to measure. `max_secs` covers the warm-up and the timed runs; 0 is no limit."""

    runs: int = 100
    warmup: int = 5
    max_secs: float = 60.0
    profile: bool = False

    def __post_init__(self) -> None:
        if not 1 <= self.runs <= MAX_RUNS or self.warmup < 0:
            raise ValueError(f"runs must be from 1 to {MAX_RUNS:,}, and warmup 0 or more")
        if not 0 <= self.max_secs <= _MAX_SECS:
            raise ValueError(f"the time limit must be from 0 to {_MAX_SECS:,} seconds")


class Latency(msgspec.Struct):
    min: float
    median: float
    mean: float
    p90: float
    p99: float
    max: float
    std: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> Latency:
        values = np.asarray(samples)
        low, median, p90, p99, high = np.percentile(values, [0, 50, 90, 99, 100]).tolist()
        return cls(low, median, float(values.mean()), p90, p99, high, float(values.std()))


class ModelFacts(msgspec.Struct):
    name: str
    size_bytes: int
    sha256: str


class InputFacts(msgspec.Struct):
    name: str
    signature_name: str
    shape: tuple[int, ...]
    dtype: str
    source: str


class BoardFacts(msgspec.Struct):
    name: str
    machine: str
    system: str
    cores: int  # Those that the process may use.
    backend: str
    versions: dict[str, str]


class OperatorTime(msgspec.Struct):
    index: int  # In the order of running.
    type: str
    kernel: str
    delegated: bool
    mean_ms: float
    share: float


class TypeTime(msgspec.Struct):
    type: str
    count: int
    mean_ms: float  # For all operators of the type together, in one run.
    share: float


class Profile(msgspec.Struct):
    runs: int
    total_ms: float
    types: list[TypeTime]
    operators: list[OperatorTime]


class Cell(msgspec.Struct, frozen=True):
    """What a sweep asked for."""

    id: str  # A digest of the model, the inputs, the place and every setting.
    on: str  # As --on takes it. "" is a private worker on the client's machine.
    board: Optional[str]  # The one board of that key that was asked for, if any.
    target: str
    threads: int


class Benchmark(msgspec.Struct, kw_only=True):
    schema_version: int = SCHEMA_VERSION
    cell: Optional[Cell] = None  # Only in a sweep.
    started: str  # ISO 8601, by the client's clock: a board's is often wrong.
    model: ModelFacts
    signature: Optional[str]
    inputs: list[InputFacts]
    board: BoardFacts
    engine: str
    engine_version: str
    engine_note: str  # Why the preferred engine did not run the model, if it did not.
    placement: Optional[Placement] = None  # What ran on a TPU or a delegate, if there was one.
    threads: int
    plan: Plan
    load_ms: float
    first_run_ms: float
    warmup_runs: int
    latency_ms: Latency
    peak_rss_mb: float  # Of the whole process that ran the model, in MiB.
    profile: Optional[Profile]
    conditions: Optional[Conditions] = None  # An older board does not report them.
    warnings: list[str]
    samples_ms: list[float]
