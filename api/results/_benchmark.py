"""The result of timing a model, and a sweep's record of a cell that failed."""

from __future__ import annotations

from typing import Any, Optional, Union

import msgspec

from packcall.results._document import Builds, Document, InputFacts, ModelFacts, Recipe
from packcall.results._findings import Evaluation
from packcall.runtime import Placement
from packcall.runtime._measure._conditions import Conditions
from packcall.runtime._measure._sustained import Sustained
from packcall.runtime._measure._timing import Latency, Plan


class BoardFacts(msgspec.Struct):
    name: str
    machine: str
    system: str
    cores: int  # Those that the process may use.
    backend: str
    versions: dict[str, str]
    host_name: str = ""


class OperatorTime(msgspec.Struct):
    index: int  # In the order of running.
    type: str
    kernel: str
    delegated: bool
    mean_ms: float
    share: float
    # The rest are of the file's layer that it ran, where that is certain.
    name: Optional[str] = None
    input_shapes: Optional[list[tuple[int, ...]]] = None
    output_shapes: Optional[list[tuple[int, ...]]] = None
    macs: Optional[int] = None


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


class Pinned(msgspec.Struct):
    cpus: list[int]
    kind: str  # Such as "Cortex-A76".


class Benchmark(Document, kw_only=True):
    """What `packcall.bench` measured. Times are in milliseconds."""

    cell: Optional[Cell] = None  # Only in a sweep.
    started: str  # ISO 8601, by the client's clock: a board's is often wrong.
    tag: Optional[str] = None  # The user's name for this build, such as a commit.
    model: ModelFacts
    options: Optional[dict[str, Any]] = None  # Those not at their default. Version 0.1 gave None.
    signature: Optional[str]
    recipe: Optional[Recipe] = None  # Only if an input was a picture.
    inputs: list[InputFacts]
    board: BoardFacts
    builds: Optional[Builds] = None
    engine: str
    engine_version: str
    engine_note: str  # Why the preferred engine did not run the model, if it did not.
    placement: Optional[Placement] = None  # What ran on a TPU or a delegate, if there was one.
    threads: int
    xnnpack: bool = True  # False if it was turned off.
    pinned: Optional[Pinned] = None
    plan: Plan
    load_ms: float
    first_run_ms: float
    warmup_runs: int
    latency_ms: Latency
    peak_rss_mb: float  # Of the whole process that ran the model, in MiB.
    profile: Optional[Profile]
    sustained: Optional[Sustained] = None
    accuracy: Optional[Evaluation] = None  # Only in a sweep with data.
    digests: dict[str, str] = {}  # Of the data and other files that its accuracy rests on, by path.
    redone: bool = False  # It replaces the earlier rows of its cell.
    redoing: list[str] = []  # The first row of a --redo lists the cells that it set aside.
    conditions: Optional[Conditions] = None
    warnings: list[str]
    samples_ms: list[float]  # Of a sustained load, up to 2,048 that are evenly spaced.

    @property
    def runs(self) -> int:
        """How many runs, or frames of a sustained load, were timed."""
        return self.sustained.models[0].frames if self.sustained else len(self.samples_ms)


class Cause(msgspec.Struct):
    type: str
    message: str

    def __str__(self) -> str:
        return f"{self.type}: {' '.join(self.message.splitlines())}"


class Failure(Document, kw_only=True):
    """A cell of a sweep that has no timing, and why."""

    cell: Cell
    model: ModelFacts
    options: Optional[dict[str, Any]] = None
    error: Cause
    board_name: Optional[str] = None  # None if the cell never had a board.
    redone: bool = False  # It replaces the earlier rows of its cell.
    redoing: list[str] = []  # The first row of a --redo lists the cells that it set aside.


Row = Union[Benchmark, Failure]
