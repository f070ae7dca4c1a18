"""Whether the candidate that a search chose is proven to be within --max-loss.

As with --min in `eval`, the value on the whole set decides, and a part of the set decides only by
its interval. But leaving layers in float until a candidate passes flatters that value, so such a
candidate's loss must be within the limit on the samples held out too.

If the candidate fails, no other is tried, since those samples would then have helped to choose.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from packcall._options import Limits, Proof
from packcall._quantize._samples import Samples
from packcall._quantize._search import Search, Tried
from packcall._render._quantization import held_out_text, points, whole_set_text
from packcall._sweep._choose import choose
from packcall._text import and_more, count, milliseconds, size
from packcall.results._document import worst_outcome
from packcall.results._quantization import Loss, Measured, Quantization, Split
from packcall.results._sweep import Sweep


def judge(
    search: Search, samples: Samples, best: Tried | None, max_loss: float, proof: Proof
) -> Quantization:
    """Run the original and the best candidate on the whole set, and return the result."""
    result, limit = _result(search, samples, max_loss), _flag(max_loss)
    evaluations = [search.original.evaluation]
    doubts: list[tuple[str, str]] = []
    if best:
        scored = search.score_everything(best)
        result.losses, evaluations = samples.losses(*scored), [x.evaluation for x in scored]
        doubts += doubts_of(result.losses, max_loss, samples.is_subset, bool(best.in_float))
        if not scored[0].is_above_chance():
            text = (
                f"{search.original.name} is itself not clearly better than guessing, so {limit} is "
                "undecided. For a decision, check its recipe and the labels, or give more samples."
            )
            doubts.append(("undecided", text))
    elif search.candidates:
        doubts.append(("failed", f"No candidate is within {limit}, so nothing was written."))
    result.notes += evaluations[0].notes
    timings = (text for each in (search.original, best) if each for text in each.row.warnings)
    result.warnings += dict.fromkeys([*search.warnings, *evaluations[0].warnings, *timings])
    result.skipped = list(dict.fromkeys(x for each in evaluations for x in each.skipped))
    if result.skipped and not proof.allow_skipped:
        text = f"{limit} cannot be proven, as data was left out: {and_more(result.skipped)}"
        doubts.append(("incomplete", f"{text.rstrip('.')}. Mend it, or give --allow-skipped."))

    for outcome, text in doubts:
        if outcome == "undecided" and proof.allow_undecided:
            result.warnings.append(text)
        elif outcome == "undecided":
            result.failures.append(f"{text} To pass without one, give --allow-undecided.")
        else:
            result.failures.append(text)
    result.outcome = worst_outcome([outcome for outcome, _ in doubts])
    result.passed = not result.failures
    if not doubts:
        result.warnings += _unproven(result, limit)
    _conclude(result, search, best, limit)
    return result


def doubts_of(
    losses: Sequence[Loss], max_loss: float, is_subset: bool, was_rescued: bool
) -> Iterator[tuple[str, str]]:
    """Yield an outcome and its reason for each loss that is not shown to be within the limit."""
    limit = _flag(max_loss)
    for loss in losses:
        held_out, (low, high) = f"On the samples held out, {held_out_text(loss)}", loss.interval
        if low > max_loss:
            yield "failed", f"{held_out}, which is over {limit}."
        elif loss.whole_set > max_loss and not is_subset:
            yield "failed", f"On the whole set, {whole_set_text(loss)}, which is over {limit}."
        elif (is_subset and high > max_loss) or (was_rescued and loss.held_out > max_loss):
            advice = "raise --limit or leave it out" if is_subset else "give more samples"
            yield "undecided", f"{held_out}, so {limit} is undecided. For a decision, {advice}."


def _flag(max_loss: float) -> str:
    return f"--max-loss {max_loss * 100:g}%"


def _unproven(result: Quantization, limit: str) -> Iterator[str]:
    """Yield a warning if the limit was met only on the set, and may not be on new data."""
    if (most := max(each.interval[1] for each in result.losses)) > result.max_loss:
        yield (
            f"{limit} is met on this set. On new data the loss may be up to {points(most)}, as "
            f"far as the {count(result.samples.held_out, 'sample')} held out can tell."
        )


def _result(search: Search, samples: Samples, max_loss: float) -> Quantization:
    original = search.original.row
    rows = [original, *(each.row for each in search.candidates)]
    choice = choose(Sweep(rows), Limits(baseline=(original.model.name,)), Proof(allow_skipped=True))
    assert choice is not None
    result = Quantization(
        model=original.model,
        data=str(samples.data),
        board=original.board.name,
        builds=original.builds,
        recipe=original.recipe,
        max_loss=max_loss,
        samples=Split(len(samples.calibrating), len(samples.choosing), len(samples.held_out)),
        original=_measured(search.original),
        candidates=list(map(_measured, search.candidates)),
        choice=choice,
        notes=samples.notes(),
        warnings=list(search.faults),
    )
    if original.conditions and original.conditions.scope:
        result.notes.append(original.conditions.scope)
    result.rows = rows
    return result


def _measured(tried: Tried) -> Measured:
    return Measured(
        tried.name,
        tried.row.model.size_bytes,
        tried.row.latency_ms.median,
        tried.evaluation.metrics,
        tried.loss,
        list(tried.in_float),
    )


def _conclude(result: Quantization, search: Search, best: Tried | None, limit: str) -> None:
    """Name the chosen candidate or the nearest, in the result and in its ranking."""
    (ranking,), tried = result.choice.rankings, [search.original, *search.candidates]
    ranking.best, result.choice.passed = None, result.passed
    for each in ranking.candidates:
        each.unmet = [limit] if tried[each.row].loss > result.max_loss else []
    if best and result.passed:
        ranking.best, result.chosen = tried.index(best), _measured(best)
        result.speed = _speed(best, search.original)
        verdict = f"the fastest within {limit} is {best.name}. {gain_text(best, search.original)}"
    elif best:
        result.nearest = _measured(best)
        verdict = f"nothing is shown to meet {limit}. Nearest is {best.name}."
    elif result.candidates:
        result.nearest = nearest = min(result.candidates, key=lambda each: each.loss)
        verdict = (
            f"nothing meets {limit}. Nearest is {nearest.name}: it loses {points(nearest.loss)}."
        )
    else:
        verdict = "no candidate was made."
    ranking.verdict = f"On {ranking.board}, {verdict}"


def _speed(chosen: Tried, original: Tried) -> str:
    if original.is_slower_than(chosen):
        return "faster"
    return "slower" if chosen.is_slower_than(original) else "no faster"


def gain_text(chosen: Tried, original: Tried) -> str:
    """Say whether a candidate is smaller than the original, and whether it is faster."""
    rows, speed = (chosen.row, original.row), _speed(chosen, original)
    is_smaller = chosen.row.model.size_bytes < original.row.model.size_bytes
    sizes = " for ".join(size(each.model.size_bytes) for each in rows)
    times = " for ".join(milliseconds(each.latency_ms.median) for each in rows)
    joint = "and" if is_smaller == (speed == "faster") else "but"
    return f"It is {'smaller' if is_smaller else 'no smaller'} ({sizes}) {joint} {speed} ({times})."
