"""The result of timing a model, and a sweep's record of a cell that failed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Optional, Union

import msgspec
import numpy as np

from packcall import runtime
from packcall._text import count, large, milliseconds, shapes
from packcall.results._document import Document, InputFacts, ModelFacts, port_text
from packcall.results._evaluation import Evaluation
from packcall.runtime import Placement
from packcall.runtime._measure._conditions import Conditions
from packcall.runtime._measure._sustained import Point, Sustained
from packcall.runtime._measure._timing import Latency, Plan
from packcall.runtime._model._graph import Graph

if TYPE_CHECKING:
    from packcall.results._screen import Screen

_BINS = 8
_SLOWEST = 10
_STRETCHES = 10


class BoardFacts(msgspec.Struct):
    name: str
    machine: str
    system: str
    cores: int  # Those that the process may use.
    backend: str
    versions: dict[str, str]
    host_name: str = ""  # The first release sometimes recorded this as `name`.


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

    @classmethod
    def of(cls, profile: runtime.Profile, graph: Graph | None, is_resized: bool) -> Profile:
        """The file's shapes do not hold for a model whose inputs were resized."""
        types = [TypeTime(**each._asdict()) for each in profile.types]
        operators = [OperatorTime(**each._asdict()) for each in profile.operators]
        for step, layer in zip(operators, graph.layers_of(profile.operators) if graph else ()):
            step.name = layer.name if layer else None
            if layer and not is_resized:
                step.input_shapes = [each.shape for each in layer.inputs]
                step.output_shapes = [each.shape for each in layer.outputs]
                step.macs = layer.macs
        return cls(profile.runs, profile.total_ms, types, operators)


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
    signature: Optional[str]
    inputs: list[InputFacts]
    board: BoardFacts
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
    redone: bool = False  # It replaces the earlier rows of its cell.
    conditions: Optional[Conditions] = None  # An older board does not report them.
    warnings: list[str]
    samples_ms: list[float]  # Of a sustained load, up to 2,048 that are evenly spaced.

    def _summary(self) -> str:
        median = milliseconds(self.latency_ms.median)
        verdict = f". {self.sustained.verdict}" if self.sustained else ""
        over = count(self._runs, "run")
        return f"{self.model.name} on {self.board.name}: median {median} over {over}{verdict}"

    @property
    def _runs(self) -> int:
        return self.sustained.models[0].frames if self.sustained else len(self.samples_ms)

    def _show(self, screen: Screen) -> None:
        screen.line(
            f"{self.model.name}: ",
            (f"median {milliseconds(self.latency_ms.median)}", "bold"),
            f" over {count(self._runs, 'run')}",
        )
        if self.sustained:
            screen.line((self.sustained.verdict, "bold"))
        screen.line()
        screen.fields(list(facts(self)))
        if self.sustained:
            _show_load(self.sustained, screen)
        elif self.latency_ms.min < self.latency_ms.max:
            rows = list(histogram(self.samples_ms))
            tallest = max(runs for _, runs in rows)
            screen.line()
            screen.bars((heading, runs / tallest, str(runs)) for heading, runs in rows)
        if self.profile:
            _show_profile(self.profile, screen)


class Cause(msgspec.Struct):
    type: str
    message: str

    def __str__(self) -> str:
        return f"{self.type}: {' '.join(self.message.splitlines())}"


class Failure(Document, kw_only=True):
    """A cell of a sweep that has no timing, and why."""

    cell: Cell
    model: ModelFacts
    error: Cause
    board_name: Optional[str] = None  # None if the cell never had a board.

    def _summary(self) -> str:
        return f"{self.model.name}: {self.error}"

    def _show(self, screen: Screen) -> None:
        screen.line(self._summary())


Row = Union[Benchmark, Failure]


def facts(result: Benchmark) -> Iterator[tuple[str, str]]:
    board, latency = result.board, result.latency_ms
    spread = {"min": latency.min, "p90": latency.p90, "p99": latency.p99, "max": latency.max}
    yield "latency", ", ".join(f"{name} {milliseconds(ms)}" for name, ms in spread.items())
    yield "mean", f"{milliseconds(latency.mean)}, std {milliseconds(latency.std)}"
    yield "load", milliseconds(result.load_ms)
    yield "first run", milliseconds(result.first_run_ms)
    yield "peak memory", f"{result.peak_rss_mb:.0f} MiB for the whole worker process"
    yield "board", f"{board.name}, {board.machine}, {count(board.cores, 'core')}"
    if result.pinned:
        yield "pinned", f"to {','.join(map(str, result.pinned.cpus))}: {result.pinned.kind}"
    if (load := result.sustained) and load.power_w and load.energy_mj:
        drawn = f"{load.power_w:.3g} W, or {load.energy_mj:.3g} mJ a frame"
        yield "power", f"{drawn}, from {load.power_source}"
    if result.conditions:
        yield "conditions", ", ".join(_conditions(result.conditions))
    threads = count(result.threads, "thread") + ", without XNNPACK" * (not result.xnnpack)
    yield "engine", f"{result.engine} ({result.engine_version}), {threads}"
    if result.placement:
        yield "ran", str(result.placement)
    elif result.engine_note:
        yield "", result.engine_note
    if result.tag:
        yield "tag", result.tag
    if result.signature:
        yield "signature", result.signature
    for each in result.inputs:
        yield "input", f"{port_text(each)}, {each.source}"


def _conditions(conditions: Conditions) -> Iterator[str]:
    """The fastest clock stands for all: it is most likely that of the core that ran the model."""
    ends = conditions.before, conditions.after
    yield conditions.cpu
    yield from dict.fromkeys(f"{c.governor} governor" for c in ends[1].clocks if c.governor)
    yield from _change("{} MHz", [max((c.mhz or 0 for c in e.clocks), default=None) for e in ends])
    yield from _change("{} C", [end.temperature_c for end in ends])
    for tpus in zip(*(end.tpus for end in ends)):
        yield from _change("TPU {} C", [tpu.temperature_c for tpu in tpus])
    if ends[0].load is not None:
        yield f"load {ends[0].load:.2f}"


def _change(form: str, values: Sequence[float | None]) -> Iterator[str]:
    if shown := dict.fromkeys(f"{value:.0f}" for value in values if value is not None):
        yield form.format(" to ".join(shown))


def load_table(load: Sustained) -> tuple[Sequence[str], list[Sequence[str]]]:
    titles = "model", ">streams", ">offered", ">fps", ">frames", ">late", ">unserved"
    return (*titles, ">median", ">p99", ">p99.9", ">max"), [
        (
            each.name,
            str(each.streams),
            f"{each.rate * each.streams:g}" if each.rate else "",
            f"{each.fps:.4g}" if each.fps < 1000 else f"{each.fps:.0f}",
            f"{each.frames:,}",
            f"{each.late:,}" if each.rate else "",
            f"{each.unserved:,}" if each.unserved else "",
            *(milliseconds(getattr(each.latency_ms, x)) for x in ("median", "p99", "p999", "max")),
        )
        for each in load.models
    ]


def _show_load(load: Sustained, screen: Screen) -> None:
    screen.line()
    screen.table(*load_table(load))
    step = -(-len(load.timeline) // _STRETCHES)
    stretches = (load.timeline[i : i + step] for i in range(0, len(load.timeline), step))
    screen.line()
    titles = ">until", ">fps", ">late", ">worst p99", ">C", ">MHz", ">W", "slowed by"
    screen.table(titles, list(map(_stretch_row, stretches)))
    screen.line()
    screen.line((load.scope, "dim"))


def _stretch_row(points: Sequence[Point]) -> Sequence[str]:
    def shown(name: str, combine: Callable[[list[float]], float], form: str) -> str:
        values = [value for each in points if (value := getattr(each, name)) is not None]
        return format(combine(values), form) if values else ""

    worst = max(each.p99_ms or 0 for each in points)
    return (
        f"{points[-1].secs:.1f} s",
        shown("fps", fmean, ".1f"),
        str(sum(each.late for each in points) or ""),
        milliseconds(worst) if worst else "",
        shown("temperature_c", max, ".0f"),
        shown("mhz", min, ".0f"),
        shown("power_w", fmean, ".2f"),
        ", ".join(sorted({flag for each in points for flag in each.flags})).replace("_", " "),
    )


def _show_profile(profile: Profile, screen: Screen) -> None:
    screen.heading(
        f"By operator type: {milliseconds(profile.total_ms)} in all, "
        f"the mean of {count(profile.runs, 'profiled run')}"
    )
    rows = [(*_cost(t.mean_ms, t.share), str(t.count), t.type) for t in profile.types]
    screen.table((">ms", ">share", ">count", "type"), rows)
    if any(each.delegated for each in profile.operators):
        screen.line(
            ("  Names in mixed case are XNNPACK's, which fuses and rewrites operators:", "dim")
        )
        screen.line(("  a 1x1 CONV_2D, for one, may run as Fully Connected.", "dim"))

    slowest = sorted(profile.operators, key=lambda each: -each.mean_ms)[:_SLOWEST]
    hidden = len(slowest) < len(profile.operators)
    screen.heading(
        f"The slowest {len(slowest)} of {len(profile.operators)} operators (--json has all)"
        if hidden
        else "By operator"
    )
    screen.table(*operator_table(slowest))


def operator_table(steps: Sequence[OperatorTime]) -> tuple[Sequence[str], list[Sequence[str]]]:
    return (">ms", ">share", ">index", "type", "output", ">MACs", "layer", "kernel"), [
        (
            *_cost(each.mean_ms, each.share),
            str(each.index),
            each.type,
            shapes(each.output_shapes),
            large(each.macs) if each.macs else "",
            each.name or "",
            each.kernel,
        )
        for each in steps
    ]


def _cost(mean_ms: float, share: float) -> tuple[str, str]:
    return f"{mean_ms:.4f}", f"{share:.1%}"


def histogram(samples_ms: Sequence[float]) -> Iterator[tuple[str, int]]:
    """Yield each bin's lower edge and count. Far outliers share a last row, to keep the scale."""
    samples = np.asarray(samples_ms)
    low_quartile, high_quartile = np.percentile(samples, [25, 75])
    fence = high_quartile + 3 * (high_quartile - low_quartile)
    usual = samples[samples <= fence]
    low, high = usual.min(), usual.max()
    bins = min(_BINS, len(np.unique(usual)))
    step = (high - low) / bins or high or 1
    decimals = max(0, -int(np.floor(np.log10(step / 2))))  # Enough to tell the edges apart.
    for position, runs in enumerate(np.histogram(usual, bins)[0].tolist()):
        yield f"{low + position * step:.{decimals}f} ms", runs
    if len(usual) < len(samples):
        yield f"> {high:.{decimals}f} ms", len(samples) - len(usual)
