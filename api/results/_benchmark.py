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
    cores: int  # The number of cores that the process may use.
    backend: str  # The binding, which is "cython" or "ctypes".
    versions: dict[str, str]
    host_name: str = ""


class OperatorTime(msgspec.Struct):
    index: int  # Its position in the order in which the operators ran.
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
    mean_ms: float  # The time of all the operators of this type together, in one run.
    share: float


class Profile(msgspec.Struct):
    runs: int
    total_ms: float
    types: list[TypeTime]
    operators: list[OperatorTime]


class Cell(msgspec.Struct, frozen=True):
    """What a sweep asked for."""

    id: str  # A digest of the model, the inputs, the place and every setting.
    on: str  # The value of --on. "" is a private worker on the client's machine.
    board: Optional[str]  # The one board of that key that was asked for, if any.
    target: str
    threads: int


class Pinned(msgspec.Struct):
    cpus: list[int]
    kind: str  # The kind of those cores, such as "Cortex-A76".


class Benchmark(Document, kw_only=True):
    """What `packcall.bench` measured. Times are in milliseconds."""

    cell: Optional[Cell] = None  # What the sweep asked for, in a sweep's row.
    started: str  # When it began, in ISO 8601, by the client's clock. A board's may be wrong.
    tag: Optional[str] = None  # The user's name for this build, such as a commit.
    model: ModelFacts
    options: Optional[dict[str, Any]] = None  # The non-default options. None from version 0.1.
    signature: Optional[str]
    recipe: Optional[Recipe] = None  # It is None unless an input was a picture.
    inputs: list[InputFacts]
    board: BoardFacts
    builds: Optional[Builds] = None
    engine: str
    engine_version: str
    engine_note: str  # Why the preferred engine did not run the model, if it did not.
    placement: Optional[Placement] = None  # What ran on a GPU, a TPU or a delegate, if any.
    threads: int
    xnnpack: bool = True  # False if it was turned off.
    pinned: Optional[Pinned] = None  # The cores that --cpus chose.
    plan: Plan
    load_ms: float
    first_run_ms: float
    warmup_runs: int
    latency_ms: Latency
    peak_rss_mb: float  # The peak memory of the whole process that ran the model, in MiB.
    profile: Optional[Profile]
    sustained: Optional[Sustained] = None
    accuracy: Optional[Evaluation] = None  # The model's score, in a sweep with --data.
    digests: dict[str, str] = {}  # The hash of each file that its accuracy depends on, by path.
    redone: bool = False  # Whether it replaces the earlier rows of its cell.
    redoing: list[str] = []  # In the first row of a --redo, the cells to be measured again.
    conditions: Optional[Conditions] = None
    warnings: list[str]
    samples_ms: list[float]  # Each run's time. A sustained load keeps up to 2,048, evenly spaced.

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
    redone: bool = False  # Whether it replaces the earlier rows of its cell.
    redoing: list[str] = []  # In the first row of a --redo, the cells to be measured again.


Row = Union[Benchmark, Failure]
