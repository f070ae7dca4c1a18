"""A benchmark's facts in words, for the terminal and the report alike."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from packcall.cli._text import count, milliseconds, port

if TYPE_CHECKING:
    from packcall._result import Benchmark
    from packcall.runtime._measure._conditions import Conditions


def facts(result: Benchmark) -> Iterator[tuple[str, str]]:
    board, latency = result.board, result.latency_ms
    spread = {"min": latency.min, "p90": latency.p90, "p99": latency.p99, "max": latency.max}
    yield "latency", ", ".join(f"{name} {milliseconds(ms)}" for name, ms in spread.items())
    yield "mean", f"{milliseconds(latency.mean)}, std {milliseconds(latency.std)}"
    yield "load", milliseconds(result.load_ms)
    yield "first run", milliseconds(result.first_run_ms)
    yield "peak memory", f"{result.peak_rss_mb:.0f} MiB for the whole worker process"
    yield "board", f"{board.name}, {board.machine}, {count(board.cores, 'core')}"
    if result.conditions:
        yield "conditions", ", ".join(_conditions(result.conditions))
    yield "engine", f"{result.engine} ({result.engine_version}), {count(result.threads, 'thread')}"
    if result.placement:
        yield "ran", str(result.placement)
    elif result.engine_note:
        yield "", result.engine_note
    if result.signature:
        yield "signature", result.signature
    for each in result.inputs:
        yield "input", f"{port(each)}, {each.source}"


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
