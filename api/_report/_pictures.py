"""The sections of pictures that are particular to one kind of result."""

from __future__ import annotations

import base64
import io
from collections import Counter
from collections.abc import Iterator

from packcall._render._blocks import Table
from packcall._render._findings import metric_title
from packcall._render._html import Html, join, left_out, note, table, tag
from packcall._render._timings import ranking_table, recipe_table
from packcall._report import _plots
from packcall._report._digest import MAX_LISTED
from packcall.results import Choice, Evaluation, OutputComparison, Quantization, Sweep

_MOST_BOARDS = 16
_MOST_CLASSES = 20
_THUMBNAIL = 320


def pictures(result: object) -> Iterator[tuple[str, Html]]:
    if isinstance(result, OutputComparison) and result.layers:
        names = [each.name for each in result.layers]
        worst = names.index(result.worst_layer) if result.worst_layer else None
        plot = _plots.layers([each.sqnr_db for each in result.layers], worst)
        caption = "" if worst is None else f"Most error enters at the dot: {result.worst_layer}."
        figure = tag("figure", plot, tag("figcaption", f"Higher is closer. {caption}"))
        yield "Error by layer", tag("div", figure, class_="pair")
    if isinstance(result, (Sweep, Quantization)) and result.choice is not None:
        yield "Which to ship", join(_rankings(result.choice))
    if isinstance(result, Evaluation):
        yield "Precision and recall", join(_thresholds(result))
        yield "Confusion matrix", join(_matrix(result))
        yield "The worst, in pictures", join(_worst(result))


def _rankings(choice: Choice) -> Iterator[Html]:
    for ranking in choice.rankings[:_MOST_BOARDS]:
        titles, rows, *_ = ranking_table(choice, ranking)
        numbered = [(str(rank), *row) for rank, row in enumerate(rows, 1)]
        yield tag("p", tag("b", ranking.verdict), class_="verdict")
        if ranking.metric:
            plot = _plots.trade_off(
                ranking, f"{choice.statistic} (ms)", metric_title(ranking.metric)
            )
            caption = (
                "Each dot has its number in the table, and a bar for its 95% interval. The line is "
                "the Pareto front, and a hollow dot is beyond a limit."
            )
            yield tag("div", tag("figure", plot, tag("figcaption", caption)), class_="pair")
        yield table(Table((">#", *titles), numbered[:MAX_LISTED]))
        yield left_out(len(numbered) - MAX_LISTED, "candidates, which are slower")
        if (recipes := recipe_table(ranking)).rows:
            yield tag("h4", "Recipes")
            yield table(recipes._replace(rows=recipes.rows[:MAX_LISTED]))
    yield left_out(len(choice.rankings) - _MOST_BOARDS, "boards")
    yield from (tag("p", text, class_="warning") for text in choice.warnings)


def _matrix(result: Evaluation) -> Iterator[Html]:
    """Only a classifier's diagonal is known. The classes are those that are most confused."""
    cells = {(each.truth, each.predicted): each.count for each in result.confusions}
    weights: Counter[str] = Counter()
    for pair, times in cells.items():
        weights.update(dict.fromkeys(pair, times))
    if not weights:
        return
    if result.task == "classification":
        cells |= {(x.label, x.label): round(x.count * x.score) for x in result.classes}
    known = [each.label for each in result.classes]
    chosen = {name for name, _ in weights.most_common(_MOST_CLASSES)}
    everything = list(dict.fromkeys([*known, *weights]))
    names = [each for each in everything if each in chosen or len(everything) <= _MOST_CLASSES]
    counts = [[cells.get((truth, said), 0) for said in names] for truth in names]
    yield tag("figure", _plots.matrix(names, counts), class_="matrix")
    if len(names) < len(everything):
        yield note(f"These are the {len(names)} most confused of {len(everything):,} classes.")


def _thresholds(result: Evaluation) -> Iterator[Html]:
    if not result.thresholds:
        return
    best = max(
        result.thresholds, key=lambda x: x.precision * x.recall / (x.precision + x.recall or 1)
    )
    caption = (
        "A box is right if it has the class of an object and overlaps it by 0.5. The best balance "
        f"(F1) is at a threshold of {best.score:g}, with a precision of {best.precision:.1%} and a "
        f"recall of {best.recall:.1%}."
    )
    plot = _plots.thresholds(result.thresholds)
    yield tag("div", tag("figure", plot, tag("figcaption", caption)), class_="pair")


def _worst(result: Evaluation) -> Iterator[Html]:
    """Other tasks than classification draw the truth beside the prediction, at a size to read."""
    is_pair, figures = result.task != "classification", []
    for mistake, draw in zip(result.worst, result.pictures):
        if picture := draw():
            if not is_pair:
                picture.thumbnail((_THUMBNAIL, _THUMBNAIL))
            picture.save(file := io.BytesIO(), "JPEG", quality=85)
            source = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
            caption = tag("figcaption", tag("b", mistake.what), " ", mistake.sample)
            figures.append(tag("figure", Html(f'<img alt="" src="{source}">'), caption))
    if figures and is_pair:
        yield note("The truth is on the left, and the prediction on the right.")
    if figures:
        yield tag("div", *figures, class_="tiles wide-tiles" if is_pair else "tiles")
