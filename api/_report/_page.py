"""The page: the findings first, then what failed or casts doubt on them, then each result."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

from packcall._files import PAGE_START
from packcall._render import _comparisons, _findings, _quantization
from packcall._render._blocks import Table, summary
from packcall._render._html import Html, join, left_out, note, table, tag
from packcall._report import _plots
from packcall._report._detail import detail
from packcall._report._digest import MAX_LISTED, Digest, Entry, Groups
from packcall._report._pictures import pictures
from packcall._text import count, milliseconds, printable, shortened
from packcall.results import (
    Benchmark,
    Evaluation,
    OutputComparison,
    Quantization,
    Result,
    Sweep,
    TimingComparison,
)
from packcall.results._benchmark import Row

_MAX_LINES = 100  # Of the command's warnings, of boards, and of an evaluation's tables.
_FEW_KINDS = 8
_FEW_MEMBERS = 4
_TITLES = {"source": "from", "threads": ">threads", "sha256": "SHA-256"}


class _Contents(NamedTuple):
    """What a page is about."""

    title: str
    timings: Sequence[tuple[str, Iterable[Row]]] = ()  # Rows, with where they came from.
    verdict: tuple[str, Sequence[str]] = ("", ())  # A heading, and sentences under it.
    tables: Sequence[Table] = ()
    warnings: Sequence[str] = ()


def _contents(result: Result) -> _Contents:
    if isinstance(result, Benchmark):
        return _Contents(f"{result.model.name} on {result.board.name}", [("", [result])])
    if isinstance(result, Sweep):
        return _Contents(f"Sweep of {count(len(result), 'cell')}", [("", result)])
    if isinstance(result, Evaluation):
        facts = map(": ".join, _findings.evaluation_facts(result))
        tables = _findings.evaluation_tables(result, _MAX_LINES)
        tables += [_findings.trial_table(result.trial)] if result.trial else []
        title, verdict = f"{result.model.name} on {result.data}", [summary(result), *facts]
        return _Contents(title, (), ("Accuracy", verdict), tables, result.warnings)
    if isinstance(result, Quantization):
        facts = map(": ".join, _quantization.facts(result))
        verdict = [*result.failures, *facts, *result.notes]
        title = f"Quantising {result.model.name}"
        return _Contents(title, [("", result.rows)], ("Loss", verdict), (), result.warnings)
    assert isinstance(result, (OutputComparison, TimingComparison))
    if isinstance(result, OutputComparison):
        title, timings = f"{result.a.model.name} and {result.b.model.name}", []
    else:
        title = " and ".join(name or side for side, (name, _) in zip("AB", result.sides))
        timings = [(side, rows) for side, (_, rows) in zip("AB", result.sides)]
    # The page lists each result's own warnings itself.
    warnings = [text for text in result.warnings if not text.startswith(("In A:", "In B:"))]
    verdict = [_comparisons.verdict(result), *result.failures]
    return _Contents(title, timings, ("Verdict", verdict), _comparisons.tables(result), warnings)


def page(result: Result, title: str | None = None) -> str:
    contents = _contents(result)
    digest, title = Digest(contents.timings), title or contents.title
    fields, is_several = digest.telling_fields(), digest.results > 1
    choice = result.choice if isinstance(result, (Sweep, Quantization)) else None
    ratios = choice is None or all(each.baseline is None for each in choice.rankings)
    with _plots.style():
        sections = [
            (contents.verdict[0], join(_verdict(contents.verdict[1]))),
            *pictures(result),
            *((each.heading, join(_long_table(each))) for each in contents.tables),
            ("Comparison" if is_several else "Result", join(_comparison(digest, fields, ratios))),
            ("Trend", join(_trends(digest, fields))),
            ("Latency distributions", join(_distributions(digest, fields))),
            ("Failed cells", join(_groups(digest.failures, "failure", "failed cells"))),
            ("Warnings", join(_warnings(contents.warnings, digest))),
            ("Each result" if is_several else "Latency", join(_details(digest, fields))),
            ("Conditions", join(_conditions(digest))),
        ]
    shown = [(f"s{i}", heading, body) for i, (heading, body) in enumerate(sections) if body]
    links = (tag("a", heading, href=f"#{anchor}") for anchor, heading, _ in shown)
    body = [
        tag("h1", title),
        tag("p", " ".join(_summary(digest, fields))),
        tag("nav", *links) if is_several else Html(),
        *(tag("section", tag("h2", heading), body, id=anchor) for anchor, heading, body in shown),
    ]
    style = Path(__file__).with_name("style.css").read_text("utf-8")
    head = f'<link rel="icon" href="data:,"><style>{style}</style>{tag("title", title)}</head>'
    return f"{PAGE_START}{head}{tag('body', join(body, chr(10)))}</html>\n"


def _summary(digest: Digest, fields: Sequence[str]) -> Iterator[str]:
    if digest.results == 1:
        (only,) = digest.listed
        yield f"The median is {milliseconds(only.median_ms)}, over {count(only.runs, 'run')}."
    elif digest.results:
        best = digest.listed[0]
        yield f"{digest.results:,} results. The lowest median is {milliseconds(best.median_ms)}:"
        yield f"{best.name.words(fields)}."
    if digest.failures.total:
        yield f"{count(digest.failures.total, 'cell')} failed."


def _verdict(sentences: Sequence[str]) -> Iterator[Html]:
    if sentences:
        yield tag("p", tag("b", sentences[0]), class_="verdict")
        yield _folded([tag("p", text) for text in sentences[1:MAX_LISTED]])
        yield left_out(len(sentences) - MAX_LISTED, "rows")


def _long_table(block: Table) -> Iterator[Html]:
    if block.rows:
        yield table(block._replace(rows=block.rows[:MAX_LISTED]))
        yield left_out(len(block.rows) - MAX_LISTED, "rows")


def _comparison(digest: Digest, fields: Sequence[str], ratios: bool) -> Iterator[Html]:
    """The median and the names that vary come first, so that a phone shows them unscrolled."""
    if not digest.listed:
        return
    several = digest.results > 1
    plotted = {each.entry.arrival for each in digest.plotted}
    least = digest.listed[0].median_ms
    varying = _varying(fields, digest.listed)
    fields = sorted(fields, key=lambda each: each not in varying)

    def line(rank: int, entry: Entry) -> list[str]:
        linked = entry.arrival in plotted
        number = tag("a", str(rank), href=f"#r{entry.arrival}") if linked else str(rank)
        latency = entry.latency
        return [
            number if several else "",
            tag("b", _figure(entry.median_ms)),
            *(getattr(entry.name, each) for each in fields),
            f"{entry.median_ms / least:,.2f}" if several and ratios and least > 0 else "",
            *map(_figure, (latency.min, latency.p90, latency.p99, entry.load_ms)),
            f"{entry.peak_rss_mb:.0f}",
            f"{entry.runs:,}",
            str(entry.warnings or ""),
        ]

    titles = [">#", ">median", *(_TITLES.get(each, each) for each in fields), ">ratio", ">min"]
    titles += [">p90", ">p99", ">load", ">MiB", ">runs", ">warnings"]
    yield table(Table(titles, [line(*each) for each in enumerate(digest.listed, 1)]))
    ratio = " The ratio is to the lowest median." if several and ratios else ""
    yield note(f"Times are in ms. MiB is the peak memory of the whole worker process.{ratio}")
    yield left_out(digest.results - len(digest.listed), "results, which are slower")


def _varying(fields: Sequence[str], entries: Sequence[Entry]) -> list[str]:
    return [each for each in fields if len({getattr(e.name, each) for e in entries}) > 1]


def _figure(ms: float) -> str:
    return milliseconds(ms).removesuffix(" ms")


def _warnings(own: Sequence[str], digest: Digest) -> Iterator[Html]:
    yield _folded([tag("p", text, class_="warning") for text in own[:_MAX_LINES]])
    yield left_out(len(own) - _MAX_LINES, "warnings")
    yield from _groups(digest.warnings, "warning", "warnings", named=digest.results > 1)


def _groups(groups: Groups, kind: str, what: str, *, named: bool = True) -> Iterator[Html]:
    """Each group's first text, and whom it concerns. The rest of a large group is folded."""
    items = []
    for group in sorted(groups.by_gist.values(), key=lambda group: -group.size):
        lines = []
        for text, names in group.first.items():
            lines += [tag("p", text), *(note(name.words()) for name in names if named)]
        lines.append(left_out(group.size - sum(map(len, group.first.values())), "of this kind"))
        if group.size > _FEW_MEMBERS:
            summary = tag("summary", f"{group.size - 1:,} more like this")
            lines[2:] = [tag("details", summary, *lines[2:])]
        items.append(tag("div", *lines, class_=kind))
    yield _folded(items)
    yield left_out(groups.left_out, what)


def _folded(items: Sequence[Html]) -> Html:
    shown, rest = items[:_FEW_KINDS], items[_FEW_KINDS:]
    return join(
        [*shown, tag("details", tag("summary", f"{len(rest)} more"), *rest) if rest else ""]
    )


def _labels(digest: Digest, fields: Sequence[str]) -> list[tuple[int, str]]:
    """Each plotted result's number in the table, and its name."""
    ranks = {entry.arrival: rank for rank, entry in enumerate(digest.listed, 1)}
    return [(ranks[each.entry.arrival], each.entry.name.words(fields)) for each in digest.plotted]


def _trends(digest: Digest, fields: Sequence[str]) -> Iterator[Html]:
    """Steps that each pass a gate can add up to one that would not."""
    figures = []
    for name, by_tag in digest.trends.items():
        tags, values = list(by_tag), list(map(median, by_tag.values()))
        if len(tags) > 1 and min(values) > 0:
            steps = [new / old - 1 for old, new in zip(values, values[1:])]
            worst = max(range(len(steps)), key=steps.__getitem__)
            caption = (
                f"{values[-1] / values[0] - 1:+.1%} from {tags[0]} to {tags[-1]}, over {len(tags)} "
                f"tags. The worst step is {steps[worst]:+.1%}, at {tags[worst + 1]}."
            )
            title, plot = tag("h4", name.words(fields)), _plots.trend(tags, values)
            figures.append(tag("figure", title, plot, tag("figcaption", caption)))
    if figures:
        yield tag("div", *figures, class_="pair")


def _distributions(digest: Digest, fields: Sequence[str]) -> Iterator[Html]:
    if len(digest.plotted) < 2:
        return
    varying = _varying(fields, [each.entry for each in digest.plotted])
    quantiles = [each.quantiles for each in digest.plotted]
    yield _choice(digest)
    yield note(
        "A box holds the middle half of the runs, and the mark is their median. "
        "The line is from the fastest run to p99."
    )
    for kind, width, letters in (("wide", 980, 130), ("narrow", 380, 50)):
        labels = [
            f"#{rank} {shortened(printable(name), letters)}"
            for rank, name in _labels(digest, varying or fields)
        ]
        yield tag("figure", _plots.boxes(labels, quantiles, width), class_=kind)


def _choice(digest: Digest) -> Html:
    if len(digest.plotted) == digest.results:
        return Html()
    return note(
        f"{len(digest.plotted)} of the {digest.results:,} results are plotted: the best of each of "
        "the fastest models, those that slowed down most as they ran, and then the first to arrive."
    )


def _details(digest: Digest, fields: Sequence[str]) -> Iterator[Html]:
    for plotted, (rank, name) in zip(digest.plotted, _labels(digest, fields)):
        parts = detail(plotted, f"#{rank} {name}", alone=digest.results == 1)
        kind = "div" if digest.results == 1 else "article"
        yield tag(kind, *parts, id=f"r{plotted.entry.arrival}")
    if digest.plotted and not any(each.result.profile for each in digest.plotted):
        yield note("There is no operator profile here. To take one, measure with --profile.")


def _conditions(digest: Digest) -> Iterator[Html]:
    if not digest.settings:
        return
    lines = [
        (
            source,
            board,
            ", ".join(sorted(setting.flags)).replace("_", " "),
            *map(_span, (setting.mhz, setting.temperature_c, setting.tpu_temperature_c)),
            _span(setting.load, decimals=1),
            ", ".join(sorted(setting.governors)),
            *rest,
        )
        for (source, board, *rest), setting in sorted(digest.settings.items())[:_MAX_LINES]
    ]
    titles = ["from", "board", "slowed by", ">MHz", ">°C", ">TPU °C", ">load", "governor"]
    yield table(Table([*titles, "hardware", "system", "software"], lines))
    yield note("A range covers the readings before and after each of the board's results.")
    yield left_out(len(digest.settings) - _MAX_LINES, "boards")


def _span(ends: Sequence[float], decimals: int = 0) -> str:
    return " to ".join(dict.fromkeys(f"{end:.{decimals}f}" for end in ends))
