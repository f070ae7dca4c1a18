"""The views of a benchmark, of a sweep, and of its choice."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean

import numpy as np

from packcall._render._blocks import (
    GAP,
    Bars,
    Block,
    Fields,
    Line,
    Table,
    bold,
    dim,
    remarks,
    summary,
    view,
)
from packcall._render._findings import metric_text, metric_title, port_text, recipe_text
from packcall._text import count, large, milliseconds, shapes, size
from packcall.results._benchmark import Benchmark, Failure, OperatorTime, Profile
from packcall.results._sweep import Candidate, Choice, Ranking, Sweep, name_rows
from packcall.runtime._measure._conditions import Conditions
from packcall.runtime._measure._sustained import Point, Sustained

_BINS = 8
_SLOWEST = 10
_STRETCHES = 10


@summary.register(Benchmark)
def _benchmark_summary(result: Benchmark) -> str:
    median, runs = milliseconds(result.latency_ms.median), count(result.runs, "run")
    text = f"{result.model.name} on {result.board.name}: median {median} over {runs}"
    return f"{text}. {result.sustained.verdict}" if result.sustained else text


@view.register(Benchmark)
def _benchmark(result: Benchmark) -> Iterator[Block]:
    median = f"median {milliseconds(result.latency_ms.median)}"
    yield Line(f"{result.model.name}: ", (median, "bold"), f" over {count(result.runs, 'run')}")
    if result.sustained:
        yield bold(result.sustained.verdict)
    yield from (GAP, Fields(list(facts(result))), GAP)
    if result.sustained:
        yield from _load(result.sustained)
    elif result.latency_ms.min < result.latency_ms.max:
        bins = list(histogram(result.samples_ms))
        tallest = max(runs for _, runs in bins)
        yield Bars([(heading, runs / tallest, str(runs)) for heading, runs in bins])
    if result.profile:
        yield from _profile(result.profile)


@summary.register(Failure)
def _failure_summary(result: Failure) -> str:
    return f"{result.model.name}: {result.error}"


def facts(result: Benchmark) -> Iterator[tuple[str, str]]:
    board, latency = result.board, result.latency_ms
    spread = {"min": latency.min, "p90": latency.p90, "p99": latency.p99, "max": latency.max}
    yield "latency", ", ".join(f"{name} {milliseconds(ms)}" for name, ms in spread.items())
    yield "mean", f"{milliseconds(latency.mean)}, std {milliseconds(latency.std)}"
    yield "load", milliseconds(result.load_ms)
    yield "first run", milliseconds(result.first_run_ms)
    yield "peak memory", f"{result.peak_rss_mb:.0f} MiB for the whole worker process"
    yield "board", f"{board.name}, {board.machine}, {count(board.cores, 'core')}"
    conditions = result.conditions
    if conditions and (android := conditions.versions.get("android")):
        phone = conditions.board_model, conditions.chip, f"Android {android}"
        yield "phone", ", ".join(filter(None, phone))
    if result.pinned:
        yield "pinned", f"to {','.join(map(str, result.pinned.cpus))}: {result.pinned.kind}"
    elif conditions and conditions.after.core:
        yield "core", f"ended on {conditions.after.core}. Choose the cores with --cpus."
    if (load := result.sustained) and load.power_w and load.energy_mj:
        drawn = f"{load.power_w:.3g} W, or {load.energy_mj:.3g} mJ a frame"
        yield "power", f"{drawn}, from {load.power_source}"
    if conditions:
        yield "conditions", ", ".join(_conditions(conditions))
    engine = f"{result.engine} ({result.engine_version}), {count(result.threads, 'thread')}"
    yield "engine", engine if result.xnnpack else f"{engine}, without XNNPACK"
    if result.placement:
        yield "ran", str(result.placement)
    elif result.engine_note:
        yield "", result.engine_note
    if conditions and conditions.scope:
        yield "", conditions.scope
    if result.tag:
        yield "tag", result.tag
    if result.signature:
        yield "signature", result.signature
    for each in result.inputs:
        yield "input", f"{port_text(each)}, {each.source}"
    if result.recipe:
        yield "recipe", recipe_text(result.recipe)


def _conditions(conditions: Conditions) -> Iterator[str]:
    """The fastest clock stands for all: it is most likely that of the core that ran the model."""
    ends = conditions.before, conditions.after
    yield conditions.cpu
    yield from dict.fromkeys(f"{c.governor} governor" for c in ends[1].clocks if c.governor)
    yield from _change("{} MHz", [max((c.mhz or 0 for c in e.clocks), default=None) for e in ends])
    yield from _change("{} C", [end.temperature_c for end in ends])
    for tpus in zip(*(end.tpus for end in ends)):
        yield from _change("TPU {} C", [tpu.temperature_c for tpu in tpus])
    batteries = [end.battery for end in ends if end.battery]
    yield from _change("battery {}%", [each.percent for each in batteries])
    yield from _change("battery {} C", [each.temperature_c for each in batteries])
    if ends[0].load is not None:
        yield f"load {ends[0].load:.2f}"


def _change(form: str, values: Sequence[float | None]) -> Iterator[str]:
    if shown := dict.fromkeys(f"{value:.0f}" for value in values if value is not None):
        yield form.format(" to ".join(shown))


def histogram(samples_ms: Sequence[float]) -> Iterator[tuple[str, int]]:
    """Yield each bin's lower edge and count. Far outliers share a last row, to keep the scale."""
    samples = np.asarray(samples_ms)
    low_quartile, high_quartile = np.percentile(samples, [25, 75])
    fence = high_quartile + 3 * (high_quartile - low_quartile)
    usual = samples[samples <= fence]
    low, high = usual.min(), usual.max()
    bins = min(_BINS, len(set(usual.tolist())))
    step = (high - low) / bins or high or 1
    decimals = max(0, -int(np.floor(np.log10(step / 2))))  # Enough to tell the edges apart.
    for position, runs in enumerate(np.histogram(usual, bins)[0].tolist()):
        yield f"{low + position * step:.{decimals}f} ms", runs
    if len(usual) < len(samples):
        yield f"> {high:.{decimals}f} ms", len(samples) - len(usual)


def load_table(load: Sustained) -> Table:
    titles = "model", ">streams", ">offered", ">fps", ">frames", ">late", ">unserved"
    rows = [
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
    return Table((*titles, ">median", ">p99", ">p99.9", ">max"), rows)


def _load(load: Sustained) -> Iterator[Block]:
    step = -(-len(load.timeline) // _STRETCHES)
    stretches = (load.timeline[i : i + step] for i in range(0, len(load.timeline), step))
    titles = ">until", ">fps", ">late", ">worst p99", ">C", ">MHz", ">W", "slowed by"
    timeline = Table(titles, list(map(_stretch_row, stretches)))
    yield from (load_table(load), GAP, timeline, GAP, dim(load.scope))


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


def _profile(profile: Profile) -> Iterator[Block]:
    runs = count(profile.runs, "profiled run")
    heading = f"By operator type: {milliseconds(profile.total_ms)} in all, the mean of {runs}"
    rows = [(f"{t.mean_ms:.4f}", f"{t.share:.1%}", str(t.count), t.type) for t in profile.types]
    yield Table((">ms", ">share", ">count", "type"), rows, heading)
    if any(each.delegated for each in profile.operators):
        yield dim("  Names in mixed case are XNNPACK's, which fuses and rewrites operators:")
        yield dim("  a 1x1 CONV_2D, for one, may run as Fully Connected.")
    heading = "By operator"
    if len(profile.operators) > _SLOWEST:
        heading = f"The slowest {_SLOWEST} of {len(profile.operators)} operators (--json has all)"
    yield slowest_operators(profile.operators, _SLOWEST)._replace(heading=heading)


def slowest_operators(steps: Sequence[OperatorTime], most: int) -> Table:
    rows = [
        (
            f"{each.mean_ms:.4f}",
            f"{each.share:.1%}",
            str(each.index),
            each.type,
            shapes(each.output_shapes),
            large(each.macs) if each.macs else "",
            each.name or "",
            each.kernel,
        )
        for each in sorted(steps, key=lambda each: -each.mean_ms)[:most]
    ]
    return Table((">ms", ">share", ">index", "type", "output", ">MACs", "layer", "kernel"), rows)


@summary.register(Sweep)
def _sweep_summary(rows: Sweep) -> str:
    text = f"of {count(len(rows), 'cell')}" + (f", {rows.failed} failed" if rows.failed else "")
    return text if rows.choice is None else f"{text}. {summary(rows.choice)}"


@remarks.register(Sweep)
def _sweep_remarks(rows: Sweep) -> list[tuple[str, str]]:
    return [] if rows.choice is None else remarks(rows.choice)


@view.register(Sweep)
def _sweep(rows: Sweep) -> Iterator[Block]:
    lines: list[tuple[str, str, Sequence[str]]] = []
    notes: dict[str, int] = {}
    versions: dict[str, set[str]] = defaultdict(set)
    for row, name in zip(rows, name_rows(rows)):
        if isinstance(row, Failure):
            figures, said = ["failed", "", "", ""], [str(row.error)]
        else:
            times = row.latency_ms.median, row.latency_ms.p90, row.load_ms
            figures = [*map(milliseconds, times), f"{row.peak_rss_mb:.0f} MiB"]
            said = [*([row.sustained.verdict] if row.sustained else []), *row.warnings]
            said += row.accuracy.warnings if row.accuracy is not None else []
            said += [row.conditions.scope] if row.conditions and row.conditions.scope else []
        marks = ",".join(str(notes.setdefault(each, len(notes) + 1)) for each in said)
        where = name.on, name.board, name.target, str(name.threads), name.settings_text
        versions[name.model].add(row.model.sha256)
        lines.append((name.model, row.model.sha256[:8], (*where, *figures, marks)))
    titles = "model", "sha256", "on", "board", "target", ">threads", "settings"
    yield Table(
        (*titles, ">median", ">p90", ">load", ">memory", "notes"),
        [(model, sha if len(versions[model]) > 1 else "", *rest) for model, sha, rest in lines],
    )
    yield from (GAP, Fields([(str(number), note) for note, number in notes.items()]))
    if rows.choice is not None:
        yield from view(rows.choice)


@summary.register(Choice)
def _choice_summary(choice: Choice) -> str:
    return " ".join(each.verdict for each in choice.rankings)


@view.register(Choice)
def _choice(choice: Choice) -> Iterator[Block]:
    for ranking in choice.rankings:
        yield from (ranking_table(choice, ranking), GAP, recipe_table(ranking))
        yield from (GAP, bold(ranking.verdict))


def ranking_table(choice: Choice, ranking: Ranking) -> Table:
    metric = ranking.metric or ""

    def line(each: Candidate) -> Sequence[str]:
        marks = {"best": ranking.best, "baseline": ranking.baseline}
        notes = [word for word, row in marks.items() if row == each.row]
        return (
            each.name,
            milliseconds(each.latency_ms),
            "" if each.ratio is None else f"{each.ratio:.2f}",
            "" if each.accuracy is None else metric_text(metric, each.accuracy),
            " to ".join(metric_text(metric, x) for x in each.interval or ()),
            "*" if each.pareto else "",
            size(round(each.size_mb * 2**20)),
            f"{each.peak_rss_mb:.0f} MiB",
            ", ".join([*notes, *map(_shortfall, each.unmet)]),
        )

    titles = "candidate", f">{choice.statistic}", ">ratio", f">{metric_title(metric)}"
    more = "95% interval", "Pareto", ">size", ">memory", "notes"
    return Table((*titles, *more), list(map(line, ranking.candidates)), f"On {ranking.board}")


def recipe_table(ranking: Ranking) -> Table:
    """List each recipe once, with the candidates that have it."""
    names: dict[str, list[str]] = defaultdict(list)
    for each in ranking.candidates:
        if each.recipe:
            names[each.recipe].append(each.name)
    if [len(each) for each in names.values()] == [len(ranking.candidates)]:
        return Table(("candidate", "recipe"), [("all", *names)])
    return Table(("candidate", "recipe"), [(x, text) for text, each in names.items() for x in each])


def _shortfall(unmet: str) -> str:
    """Shorten a limit such as "--max-latency 33" to "misses latency". Other reasons are words."""
    limit = re.match(r"--(?:max-|min )?([^ =]+)", unmet)
    return f"misses {limit[1]}" if limit else unmet
