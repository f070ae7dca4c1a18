"""Finding what is open in a recipe, by trying the few candidates on some labelled samples.

A wrong recipe is seldom near chance, so accuracy on a few samples cannot tell it from the right
one. The candidates are therefore judged by a smooth merit, on the same samples, in rounds of
doubling size. A clear loser is dropped after each round. The normalisation and the head are settled
first, then the order of the channels, and then the resizing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from packcall._arguments import AmbiguityError, Progress, flag
from packcall._data._encoding import holds, implied_normalization
from packcall._data._folders import Case
from packcall._data._samples import CLASSES
from packcall._heads._head import SCORING
from packcall._inference import Inference
from packcall._recipe._sources import PRESETS, channels_of, is_open
from packcall._tasks._task import Scorer, Truth
from packcall.results._document import Recipe
from packcall.results._findings import Attempt
from packcall.runtime import TensorInfo
from packcall.runtime._model._metadata import Normalization, listed

SAMPLES = 250
_ROUNDS = 16, 32, 64, 128, SAMPLES
_RUNS_BY_STAGE = 740, 990, 1240  # The most runs by the end of each. That is under five passes.
_CLEAR = 3  # A loser is dropped once it is so many standard errors behind.
_LEAST_GAIN = 1e-3
_USUAL_CROP = 0.875

Fields = Mapping[str, Any]
#: Runs cases with these fields in the recipe, for one head, or with whole outputs for several.
Run = Callable[[Sequence[Case], Fields, Sequence[Scorer]], Iterable[Inference]]


@dataclass(eq=False)
class Candidate:
    fields: Fields
    scorer: Scorer
    title: str
    merits: list[float] = field(default_factory=list)  # NaN stands for a case that was left out.

    def varied(self, fields: Fields, title: str) -> Candidate:
        scorer = type(self.scorer)(self.scorer.task, self.scorer.truth)
        return Candidate({**self.fields, **fields}, scorer, f"{self.title} {title}".strip())


class Trial:
    def __init__(self, cases: Sequence[Case], run: Run, progress: Progress) -> None:
        order = np.random.default_rng(0).permutation(len(cases))
        self._cases, self._run, self._progress = [cases[i] for i in order], run, progress
        self._tried: list[Candidate] = []
        self._runs = 0
        self._sizes: set[tuple[int, int]] = set()  # Of the pictures.

    def settle(
        self, recipe: Recipe | None, info: TensorInfo | None, scorers: Sequence[Scorer]
    ) -> Candidate:
        """Return the best candidate. Its fields are all of those that were tried."""
        has_mean = not recipe or bool(recipe.mean and recipe.std)
        choices = {"": {}} if has_mean or not (recipe and info) else _normalizations(recipe, info)
        candidates: list[Candidate] = []
        for scorer in scorers:
            head = f" --head {scorer.task.head.name}" if len(scorers) > 1 else ""
            plain = Candidate({}, scorer, "")
            candidates += (plain.varied(fields, title + head) for title, fields in choices.items())
        best = self._race(candidates, 0)
        if recipe and info and is_open(recipe, "bgr") and channels_of(info) > 1:
            is_blue_first = best.fields.get("bgr", False)
            best.fields = {**best.fields, "bgr": is_blue_first}
            title = "--no-bgr" if is_blue_first else "--bgr"
            best = self._challenge(best, best.varied({"bgr": not is_blue_first}, title), 1, lead=2)
            if best.fields["bgr"]:  # Most normalisations have been tried only in the wrong order.
                plain = Candidate({}, best.scorer, "")
                others = (
                    plain.varied({**fields, "bgr": True}, f"{title} --bgr")
                    for title, fields in choices.items()
                    if {**fields, "bgr": True} != best.fields
                )
                best = self._race([best, *others], 2)
        if recipe and is_open(recipe, "resize") and (other := self._resizing(best, recipe)):
            best.fields = {**best.fields, "resize": recipe.resize}
            title = " ".join(f"{flag(name)} {value}" for name, value in other.items())
            best = self._challenge(best, best.varied({"resize": None, **other}, title), 2, lead=1)
        if len(candidates) > 1:
            self._check_above_chance(best)
        return best

    def attempts(self) -> list[Attempt]:
        """Return what was tried. Merits from fewer samples are shifted to compare fairly."""
        if len(self._tried) < 2:
            return []
        longest = max(self._tried, key=lambda each: len(each.merits))
        level = _mean(longest.merits)
        return [
            Attempt(x.title or "as stated", len(x.merits), level + _mean(_gains(x, longest)))
            for x in self._tried
        ]

    def _resizing(self, best: Candidate, recipe: Recipe) -> Fields:
        """Return the usual other way to resize, if it makes a difference to these pictures."""
        assert recipe.size
        if not self._sizes:
            self._extend([best], _ROUNDS[0])
        if best.scorer.task.head.task == CLASSES:
            return {"crop": _USUAL_CROP} if self._sizes - {recipe.size} else {}
        aspects = (math.log(x / y * recipe.size[1] / recipe.size[0]) for x, y in self._sizes)
        return {"resize": "letterbox"} if any(abs(each) > 0.02 for each in aspects) else {}

    def _challenge(self, usual: Candidate, other: Candidate, stage: int, lead: float) -> Candidate:
        """Keep the usual way, unless the other leads it by so many standard errors."""
        self._race([usual, other], stage)
        return other if _lead(other, usual) > lead else usual

    def _race(self, candidates: list[Candidate], stage: int) -> Candidate:
        for count in _ROUNDS:
            if len(candidates) < 2:
                break
            needed = {
                repr(x.fields): min(count, len(self._cases)) - len(x.merits) for x in candidates
            }
            if self._runs + sum(max(each, 0) for each in needed.values()) > _RUNS_BY_STAGE[stage]:
                break
            self._extend(candidates, count)
            leader = max(candidates, key=lambda each: _mean(each.merits[:count]))
            close = [each for each in candidates if _lead(leader, each) <= _CLEAR]
            # Of candidates that score alike on many samples, the first stands for all.
            alike = [x for x in close if count > _ROUNDS[0] and _is_alike(x, leader)]
            candidates = [each for each in close if each not in alike[1:]]
        return next(x for x in candidates if all(_mean(_gains(y, x)) < 1e-6 for y in candidates))

    def _extend(self, candidates: Sequence[Candidate], count: int) -> None:
        """Score candidates on the first cases. Those that differ only in the head share runs."""
        self._tried += (each for each in candidates if each not in self._tried)
        groups: dict[str, list[Candidate]] = {}
        for each in candidates:
            groups.setdefault(repr((each.fields, len(each.merits))), []).append(each)
        for group in groups.values():
            start = len(group[0].merits)
            if cases := self._cases[start:count]:
                for each in group:
                    each.merits += [math.nan] * len(cases)
                for found in self._run(cases, group[0].fields, [each.scorer for each in group]):
                    self._runs += 1
                    self._progress("Trying recipes", self._runs, None)
                    self._sizes.update([found.frame.size] if found.frame else [])
                    for each in group:
                        each.merits[start + found.position] = _merit(each.scorer, found, len(group))

    def _check_above_chance(self, best: Candidate) -> None:
        for count in _ROUNDS:
            if len(best.merits) < min(count, len(self._cases)):
                if best.scorer.pairs and best.scorer.is_above_chance():
                    return
                self._extend([best], count)
        if best.scorer.pairs and best.scorer.is_above_chance():
            return
        for each in self._tried:  # Labels that are shifted make the right recipe look worst.
            each.scorer.truth.classes.check_against(each.scorer.pairs)
        raise AmbiguityError(
            f"no recipe is clearly above chance on {len(best.merits)} samples, so there is no "
            f"score. These were tried: {'; '.join(each.title for each in self._tried)}. Check that "
            "the labels are those of this model's classes, or give --preset or --mean and --std."
        )


def _normalizations(recipe: Recipe, info: TensorInfo) -> dict[str, Fields]:
    """Return the usual normalisations that an input can take, by their flags."""
    choices = {f"--preset {name}": dict(fields) for name, fields in PRESETS.items()}
    if info.scale:
        own = implied_normalization(info)
        choices[f"--mean {listed(own.mean)} --std {listed(own.std)}"] = dict(vars(own))
    return {
        title: {name: value for name, value in fields.items() if is_open(recipe, name)}
        for title, fields in choices.items()
        if len(fields["mean"]) in (1, channels_of(info))
        and (not info.scale or holds(info, Normalization(fields["mean"], fields["std"])))
    }


def _merit(scorer: Scorer, run: Inference, heads: int) -> float:
    """Score one run. A head that cannot read the outputs is wrong. A bad label does not count."""
    head, truth = scorer.task.head, _truth_of(scorer.truth, run)
    if truth is None:
        return math.nan
    try:
        prediction = (head.read if heads == 1 else head.decode)(run.outputs, run.frame, SCORING)
    except ValueError:
        return -1e6
    try:
        return scorer.add(prediction, truth).merit
    except ValueError:
        return math.nan


def _truth_of(truth: Truth, run: Inference) -> Any:
    try:
        return truth.of(run.case.label, run.frame)
    except AmbiguityError:
        raise
    except (ValueError, OSError):
        return None


def _mean(values: Any) -> float:
    finite = np.asarray(values)[np.isfinite(values)]
    return float(finite.mean()) if finite.size else 0.0


def _gains(a: Candidate, b: Candidate) -> Any:
    gains = np.array([x - y for x, y in zip(a.merits, b.merits)])
    return gains[np.isfinite(gains)]


def _is_alike(a: Candidate, b: Candidate) -> bool:
    return bool(np.abs(_gains(a, b)).max(initial=0) < 1e-6)


def _lead(a: Candidate, b: Candidate) -> float:
    """Return by how many standard errors `a` is better than `b`, on the same samples."""
    gains = _gains(a, b)
    if gains.size < 2 or gains.mean() < _LEAST_GAIN:
        return 0
    return float(gains.mean() / max(gains.std(ddof=1) / math.sqrt(gains.size), 1e-9))
