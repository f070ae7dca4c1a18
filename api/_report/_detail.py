"""One result's part of the page: its plots, its facts and its operators."""

from __future__ import annotations

from collections.abc import Iterator

from packcall._render._blocks import Table
from packcall._render._html import Html, bar, join, left_out, note, table, tag
from packcall._render._timings import facts, load_table, slowest_operators
from packcall._report import _plots
from packcall._report._digest import Plotted
from packcall._text import count, milliseconds, size
from packcall.results._benchmark import Profile
from packcall.runtime._measure._sustained import Sustained

_MAX_TYPES = 30
_MAX_OPERATORS = 15
_MAX_FACTS = 40
_TIMELINES = [
    ("Frames served", "fps", {"": "fps"}),
    ("Latency", "ms", {"median": "median_ms", "p99": "p99_ms"}),
    ("Temperature", "°C", {"": "temperature_c"}),
    ("Clock", "MHz", {"": "mhz"}),
    ("Power", "W", {"": "power_w"}),
]


def detail(plotted: Plotted, heading: str, *, alone: bool) -> Iterator[Html]:
    """Among others, a result repeats its warnings, and folds away all but its plots."""
    result = plotted.result
    if not alone:
        yield tag("h3", heading)
        yield join(tag("p", text, class_="warning") for text in result.warnings[:_MAX_FACTS])
    if load := result.sustained:
        yield tag("p", tag("b", load.verdict))
        yield table(load_table(load))
        yield note(load.scope)
    yield tag("div", *(_timelines(load) if load else _figures(plotted)), class_="pair")
    parts = [("Details", _facts(plotted))]
    if result.profile:
        parts.append(("Operator profile", join(_profile(result.profile))))
    for title, body in parts:
        yield (
            join([tag("h2", title), body]) if alone else tag("details", tag("summary", title), body)
        )


def _timelines(load: Sustained) -> Iterator[Html]:
    secs = [point.secs for point in load.timeline]
    for title, unit, fields in _TIMELINES:
        lines = {label: [getattr(x, name) for x in load.timeline] for label, name in fields.items()}
        if any(value is not None for values in lines.values() for value in values):
            plot = _plots.timeline(secs, unit, lines, load.slowed_at_secs)
            yield tag("figure", tag("h4", title), plot)


def _figures(plotted: Plotted) -> Iterator[Html]:
    entry, _, quantiles, distribution, course = plotted

    def figure(title: str, caption: str, beyond: int, plot: Html) -> Html:
        if beyond:
            caption += f" Runs off the scale: {beyond:,}, up to {milliseconds(entry.latency.max)}."
        return tag("figure", tag("h4", title), plot, tag("figcaption", caption))

    yield figure(
        "Latency distribution",
        f"{count(entry.runs, 'run')}. The line is the median, {milliseconds(entry.median_ms)}.",
        distribution.beyond,
        _plots.histogram(distribution, quantiles[2]),
    )
    each = f"{round(entry.runs / len(course.times)):,}"
    caption = "A dot is a run." if course.dots else "The band is from fastest to slowest."
    if len(course.times) > 1:
        caption += f" The line is the median of each {each} runs, and throttling makes it rise."
    yield figure("Latency over time", caption, course.beyond, _plots.over_time(course))


def _facts(plotted: Plotted) -> Html:
    result = plotted.result
    model = result.model
    rows = [
        ("model", f"{model.name}, {size(model.size_bytes)}, SHA-256 {model.sha256[:16]}"),
        ("started", result.started),
        *facts(result),
    ]
    items = (join([tag("dt", name), tag("dd", value)]) for name, value in rows[:_MAX_FACTS])
    return join([tag("dl", *items), left_out(len(rows) - _MAX_FACTS, "inputs")])


def _profile(profile: Profile) -> Iterator[Html]:
    runs = count(profile.runs, "profiled run")
    text = f"{milliseconds(profile.total_ms)} in all, the mean of {runs}."
    if any(each.delegated for each in profile.operators):
        text += " Names in mixed case are XNNPACK's, which fuses and rewrites operators."
    yield note(text)
    types = [
        (t.type, f"{t.share:.1%}", bar(t.share), f"{t.mean_ms:.4f}", str(t.count))
        for t in profile.types[:_MAX_TYPES]
    ]
    yield tag("h4", "By type")
    yield table(Table(("type", ">share", "", ">ms", ">count"), types))
    yield left_out(len(profile.types) - _MAX_TYPES, "types")
    slowest = slowest_operators(profile.operators, _MAX_OPERATORS)
    operators = count(len(profile.operators), "operator")
    yield tag("h4", f"The slowest {len(slowest.rows)} of {operators}")
    yield table(slowest)
