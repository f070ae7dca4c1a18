"""The view of a quantisation: a sweep's ranking with each loss, and then the proof."""

from __future__ import annotations

from collections.abc import Iterator

from packcall._render._blocks import GAP, Block, Fields, Table, bold, dim, summary, view
from packcall._render._findings import metric_title, recipe_text
from packcall._render._timings import ranking_table
from packcall._text import count
from packcall.results._quantization import Loss, Quantization

_SHOWN_LAYERS = 4


def points(share: float) -> str:
    return f"{_figure(share)} points"


def _figure(share: float) -> str:
    return f"{round(100 * share, 2) + 0.0:.2f}"  # Adding zero drops the sign of -0.0.


def held_out_text(loss: Loss) -> str:
    interval = " to ".join(map(_figure, loss.interval))
    return f"{metric_title(loss.metric)} loses {points(loss.held_out)} (95% interval {interval})"


def whole_set_text(loss: Loss) -> str:
    before, after = loss.original, loss.original - loss.whole_set
    return f"{metric_title(loss.metric)} goes from {before:.2%} to {after:.2%}"


@summary.register(Quantization)
def _summary(result: Quantization) -> str:
    return f"{result.model.name}: {summary(result.choice)}"


@view.register(Quantization)
def _quantization(result: Quantization) -> Iterator[Block]:
    yield from (_table(result), GAP, bold(summary(result.choice)))
    yield from (GAP, Fields(list(facts(result))), GAP)
    yield from map(dim, result.notes)


def _table(result: Quantization) -> Table:
    """Put each candidate's loss into a sweep's table, after its accuracy."""
    (ranking,) = result.choice.rankings
    titles, rows, heading, _ = ranking_table(result.choice, ranking)
    losses = ["", *(_figure(each.loss) for each in result.candidates)]
    at = titles.index("Pareto")
    return Table(
        (*titles[:at], ">loss", *titles[at:]),
        [(*x[:at], losses[each.row], *x[at:]) for each, x in zip(ranking.candidates, rows)],
        f"{heading}, with the {count(result.samples.choice, 'sample')} that choose",
    )


def facts(result: Quantization) -> Iterator[tuple[str, str]]:
    split, named = result.samples, result.chosen or result.nearest
    for title, text in ("held out", held_out_text), ("whole set", whole_set_text):
        yield from ((title, text(each)) for each in result.losses)
    parts = f"{split.choice:,} chose, of which {split.calibration:,} calibrated"
    yield "samples", f"{parts}, and {split.held_out:,} were held out"
    if named and named.float_layers:
        more = len(named.float_layers) - _SHOWN_LAYERS
        rest = [f"and {more} more, which --json lists"] if more > 0 else []
        yield "in float", ", ".join([*named.float_layers[:_SHOWN_LAYERS], *rest])
    if result.recipe:
        yield "recipe", recipe_text(result.recipe)
    if result.file:
        yield "saved", f"{result.file}, with its recipe beside it"
