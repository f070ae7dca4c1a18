"""Plots, drawn by matplotlib as SVG to go inside the page.

Text stays text, so the browser's fonts draw it, in any script. Each plot is drawn at about the
width at which it is shown, so that its text is as large on a phone as on a desk.
"""

from __future__ import annotations

import io
import math
import re
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from packcall._render._html import Html, tag
from packcall._report._samples import Course, Distribution
from packcall._text import large, printable, shortened, without_folders
from packcall.results._findings import Threshold
from packcall.results._sweep import Ranking

_BLUE, _PALE, _ORANGE, _INK, _GREY = "#2563a8", "#a9c6e8", "#c2570c", "#1c2430", "#5b6675"
_STYLE: dict[str, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "packcall",  # The same results give the same page.
    "text.parse_math": False,
    "font.size": 12,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#aab2bd",
    "axes.labelcolor": _GREY,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-9, 12),
    "grid.color": "#e6e9ee",
    "xtick.color": _GREY,
    "ytick.color": _GREY,
}
_PLAIN = FuncFormatter(lambda value, _: f"{value:,.9f}".rstrip("0").rstrip("."))
_DRAWING = threading.Lock()
_MOST_DOTS = 100
_ROW_HEIGHT = 42
_LOG_FROM = 20  # The slowest over the fastest.


@contextmanager
def style() -> Iterator[None]:
    """Draw inside this. It sets aside the user's matplotlibrc, which might ask for TeX.

    matplotlib's settings belong to the whole process, so threads take turns.
    """
    with _DRAWING, matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def histogram(distribution: Distribution, median_ms: float) -> Html:
    figure, axes = _small("latency (ms)", "runs")
    axes.stairs(distribution.counts, distribution.edges, fill=True, color=_PALE)
    axes.stairs(distribution.counts, distribution.edges, color=_BLUE)
    axes.axvline(median_ms, color=_ORANGE, linewidth=1.8)
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True))
    return _svg(figure, "Histogram of latency")


def over_time(course: Course) -> Html:
    unit, scale = ("s", 1) if course.times[-1] >= 1 else ("ms", 1e3)
    figure, axes = _small(f"time spent in runs ({unit})", "latency (ms)")
    times = course.times * scale
    if course.dots:
        when, latency = course.dots
        axes.plot(when * scale, latency, ".", color=_BLUE, alpha=0.55, markersize=7, mew=0)
    else:
        axes.fill_between(times, course.lows, course.highs, color=_PALE, linewidth=0)
    axes.plot(times, course.medians, color=_ORANGE, linewidth=1.8)
    axes.set_xlim(left=0)
    axes.set_ylim(0, course.top)
    return _svg(figure, "Latency over time")


def timeline(
    secs: Sequence[float],
    unit: str,
    lines: Mapping[str, Sequence[float | None]],
    mark: float | None,
) -> Html:
    """One or two series over a sustained load, and a mark where it began to slow."""
    figure, axes = _small("time (s)", unit)
    for (label, values), colour in zip(lines.items(), (_BLUE, _ORANGE)):
        axes.plot(secs, np.array(values, float), color=colour, linewidth=1.6, label=label)
    if mark is not None:
        axes.axvline(mark, color=_GREY, linestyle=":")
    if len(lines) > 1:
        axes.legend(frameon=False, ncols=2, loc="lower right", bbox_to_anchor=(1, 0.97))
    axes.set_xlim(left=0)
    axes.set_ylim(0, axes.get_ylim()[1] * 1.08)
    return _svg(figure, f"{unit} over time")


def trend(tags: Sequence[str], values: Sequence[float]) -> Html:
    figure, axes = _small("", "median (ms)")
    axes.plot(values, "o-", color=_BLUE, linewidth=1.6, markersize=4)
    axes.axhline(values[0], color=_GREY, linestyle=":")
    ticks = np.unique(np.linspace(0, len(tags) - 1, 4).round().astype(int))
    axes.set_xticks(ticks, [_label(tags[each], 9) for each in ticks])
    axes.set_ylim(0, max(values) * 1.15 or 1)
    return _svg(figure, "Median latency by tag")


def trade_off(ranking: Ranking, across: str, up: str) -> Html:
    """Accuracy against latency. Each dot has its number in the table, and its interval."""
    figure, axes = _small(across, f"{up} (%)")
    front = [(x.latency_ms, 100 * (x.accuracy or 0)) for x in ranking.candidates if x.pareto]
    axes.step(*zip(*front), where="post", color=_ORANGE, linewidth=1.2)
    for rank, each in enumerate(ranking.candidates[:_MOST_DOTS], 1):
        x, y, colour = (
            each.latency_ms,
            100 * (each.accuracy or 0),
            _ORANGE if each.pareto else _BLUE,
        )
        axes.plot([x, x], np.multiply(each.interval or np.nan, 100), color=_PALE, zorder=1)
        axes.plot(x, y, "o", color=colour, markerfacecolor="white" if each.unmet else colour)
        axes.annotate(str(rank), (x, y), (5, -12), textcoords="offset points", color=_INK)
    axes.set_xlim(0, axes.get_xlim()[1] * 1.05)
    return _svg(figure, "Accuracy against latency")


def thresholds(points: Sequence[Threshold]) -> Html:
    figure, axes = _small("score threshold", "%")
    scores = [each.score for each in points]
    axes.plot(scores, [100 * x.precision for x in points], color=_BLUE, label="precision")
    axes.plot(scores, [100 * x.recall for x in points], color=_ORANGE, label="recall")
    axes.legend(frameon=False, ncols=2, loc="lower right", bbox_to_anchor=(1, 0.97))
    axes.set(xlim=(0, 1), ylim=(0, 102))
    return _svg(figure, "Precision and recall against the score threshold")


def layers(sqnr_db: Sequence[float], worst: int | None) -> Html:
    figure, axes = _small("layer, in running order", "SQNR (dB)")
    axes.plot(sqnr_db, ".-", color=_BLUE, linewidth=1.2)
    if worst is not None:
        axes.plot(worst, sqnr_db[worst], "o", color=_ORANGE, markersize=9)
    return _svg(figure, "Signal-to-noise ratio by layer")


def matrix(names: Sequence[str], counts: Sequence[Sequence[int]]) -> Html:
    """Mistakes are shaded apart from the diagonal, which would otherwise wash them out."""
    labels = [_label(each, 18) for each in names]
    margin, side = 34 + 7 * max(map(len, labels)), max(30 * len(names), 180)
    figure, axes = _figure(
        margin + side + 8, margin + side + 8, left=margin, right=8, bottom=margin, top=8
    )
    values, right = np.array(counts, float), np.eye(len(names), dtype=bool)
    edges = np.arange(len(names) + 1) - 0.5
    for part, colours in (right, "Blues"), (~right, "Oranges"):
        shown = np.ma.masked_where(~part | (values == 0), values)
        axes.pcolormesh(
            edges,
            edges,
            shown,
            cmap=colours,
            vmin=0,
            vmax=1.8 * max(values[part].max(initial=1), 1),
        )
    for (row, column), value in np.ndenumerate(values):
        if value:
            text = large(int(value)).replace(" ", "")
            axes.text(column, row, text, ha="center", va="center", color=_INK, fontsize=9)
    axes.set_xticks(range(len(names)), labels, rotation=90 if margin > 50 else 0)
    axes.set_yticks(range(len(names)), labels)
    axes.set(xlabel="taken for", ylabel="truth", ylim=(edges[-1], edges[0]))
    return _svg(figure, "Confusion matrix")


def boxes(labels: Sequence[str], quantiles: Sequence[Sequence[float]], width: int) -> Html:
    """A box for each result, under its label, on one scale."""
    height = _ROW_HEIGHT * len(labels) + 48
    figure, axes = _figure(width, height, left=14, right=18, bottom=44)
    statistics = [dict(zip(("whislo", "q1", "med", "q3", "whishi"), each)) for each in quantiles]
    for row, (label, each) in enumerate(zip(labels, statistics)):
        axes.hlines(row, each["whislo"], each["whishi"], color=_BLUE, linewidth=1.2)
        span = each["q3"] - each["q1"]
        axes.barh(row, span, 0.3, each["q1"], color=_PALE, edgecolor=_BLUE, zorder=2)
        axes.vlines(each["med"], row - 0.19, row + 0.19, color=_ORANGE, linewidth=2.2, zorder=3)
        if row % 2 == 0:
            axes.axhspan(row - 0.68, row + 0.32, color="#f3f6fa", linewidth=0, zorder=0)
        at = axes.get_yaxis_transform()
        axes.text(0.005, row - 0.3, _label(label), transform=at, color=_INK)
    low, high = min(each[0] for each in quantiles), max(each[-1] for each in quantiles)
    logarithmic = high > _LOG_FROM * low > 0
    if logarithmic:
        axes.set_xscale("log")
        axes.set_xlim(low / 1.3, high * 1.3)
        roomy = width / math.log10(high / low) > 150
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if roomy else (1,), numticks=8))
        axes.xaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_xlim(0, high * 1.03 or 1)
        axes.xaxis.set_major_locator(MaxNLocator(width // 90))
    axes.xaxis.set_major_formatter(_PLAIN)
    axes.set_xlabel("latency (ms, log scale)" if logarithmic else "latency (ms)")
    axes.set_ylim(len(labels) - 0.68, -0.68)
    axes.set_yticks([])
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x")
    return _svg(figure, "Latency of each result")


def _label(text: str, most: int = 200) -> str:
    return shortened(printable(without_folders(text)), most)


def _small(across: str, up: str) -> tuple[Figure, Axes]:
    figure, axes = _figure(400, 230, left=58, right=20, bottom=42, top=26)
    axes.set_xlabel(across)
    figure.text(0.005, 0.945, up, color=_GREY)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axis.set_major_formatter(_PLAIN)
    axes.grid(axis="y")
    return figure, axes


def _figure(
    width: int, height: int, *, left: int, right: int, bottom: int, top: int = 4
) -> tuple[Figure, Axes]:
    """Sizes are in points. Fixed margins take a third of the time of matplotlib's own layout."""
    figure = Figure((width / 72, height / 72))
    inner = (width - left - right) / width, (height - bottom - top) / height
    return figure, figure.add_axes((left / width, bottom / height, *inner))


def _svg(figure: Figure, description: str) -> Html:
    out = io.StringIO()
    figure.savefig(out, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    # Inside a page, the prologue has no use, and the groups' names would be repeated.
    head = re.search(r'<svg [^>]*viewBox="([^"]*)"[^>]*>', out.getvalue())
    assert head
    body = out.getvalue()[head.end() :].rpartition("</svg>")[0]
    body = re.sub(r'<g id="[^"]*"', "<g", body)
    return tag("svg", Html(body), viewBox=head[1], role="img", **{"aria-label": description})
