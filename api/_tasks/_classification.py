"""Classification. A prediction is a score for each class or, from a caller's `decode`, a class."""

from __future__ import annotations

import math
from collections import Counter
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import numpy as np

from packcall._data._images import Frame
from packcall._data._samples import class_of, read_label
from packcall._heads._classes import Classes, are_probabilities
from packcall._tasks._drawing import write_on
from packcall._tasks._task import (
    CONFIDENCE,
    Agreement,
    Disagreement,
    Scorer,
    Scores,
    Task,
    Truth,
    Verdict,
)
from packcall._text import count
from packcall.results._findings import ClassScore, Run, Score
from packcall.runtime._steps import NO_CLASS

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from PIL.Image import Image

    from packcall._heads._head import Arrays

_TOP_CLASSES = 5
_LEAST_MERIT = math.log(1e-4)  # So that one hopeless sample cannot decide between two recipes.


class _ClassTruth(Truth):
    def of(self, label: Any, frame: Frame | None) -> int | None:
        if (index := self.classes.index(name := class_of(read_label(label)))) is None:
            raise ValueError(f"its class {name!r} matches no label of the model")
        return None if index == NO_CLASS else index


class _TopK(Scorer):
    def __init__(self, task: Task, truth: Truth) -> None:
        super().__init__(task, truth)
        self._in_top5 = self._not_numbers = 0
        self._hits = bytearray()  # For each sample, whether its best class was right.

    def add(self, prediction: Any, truth: Any) -> Verdict:
        """A tie goes to the lower index, as it does for `argmax`. NaN is always wrong."""
        if isinstance(prediction, int):
            self.pairs[truth, prediction] += 1
            self._in_top5 += prediction == truth
            self._hits.append(prediction == truth)
            if prediction == truth:
                return Verdict(0)
            return Verdict(-1, 1, self._taken(truth, prediction))
        best = int(prediction.argmax())
        self._hits.append(best == truth and not math.isnan(prediction[best]))
        if math.isnan(prediction[best]):
            self.pairs[truth, NO_CLASS] += 1
            self._not_numbers += 1
            return Verdict(
                _LEAST_MERIT, math.inf, f"{self.task.called(truth)}, for which it gave NaN"
            )
        self.pairs[truth, best] += 1
        own, merit = prediction[truth], _log_probability(prediction, truth)
        if best == truth:
            self._in_top5 += 1
            return Verdict(merit)
        ahead = np.count_nonzero(prediction > own) + np.count_nonzero(prediction[:truth] == own)
        self._in_top5 += bool(own > -np.inf and ahead < 5)
        fault = f"{self._taken(truth, best)} ({prediction[best]:.3g})"
        return Verdict(merit, max(float(prediction[best] - own), 1e-9), fault)

    def _taken(self, truth: int, said: int) -> str:
        return f"{self.task.called(truth)}, taken for {self.task.called(said)}"

    def scores(self) -> Scores:
        totals, called = self._totals(0), self.task.called
        samples = sum(totals.values())
        right = {"top1": sum(self.pairs[each, each] for each in totals), "top5": self._in_top5}
        if self._not_numbers:
            self.warnings.append(
                f"The model gave NaN for {count(self._not_numbers, 'sample')}, scored as wrong."
            )
        return Scores(
            {name: hits / samples for name, hits in right.items()},
            {name: wilson(hits, samples) for name, hits in right.items()},
            [ClassScore(i, called(i), n, self.pairs[i, i] / n) for i, n in sorted(totals.items())],
        )

    def weighted(self, weights: NDArray[Any]) -> dict[str, NDArray[Any]]:
        return {"top1": weights @ np.array(self._hits, float) / weights.sum(axis=1)}

    def is_above_chance(self) -> bool:
        """Chance is what its answers would score if they were dealt to the samples at random."""
        truths, answers = self._totals(0), self._totals(1)
        samples = sum(truths.values())
        chance = sum(n * answers[each] for each, n in truths.items()) / samples**2
        chance = max(chance if len(truths) > 1 else 0, 1 / self.truth.class_count)
        hits = sum(self.pairs[each, each] for each in truths)
        if hits == samples:  # However few they are, no recipe could do better.
            return chance < 1
        return wilson(hits, samples)[0] > chance and hits / samples > chance + 0.05 * (1 - chance)

    def _totals(self, side: int) -> Counter[int]:
        totals: Counter[int] = Counter()
        for pair, times in self.pairs.items():
            totals[pair[side]] += times
        return totals


def _log_probability(scores: NDArray[np.float64], index: int) -> float:
    if are_probabilities(scores):
        return max(math.log(scores[index] or 1e-99), _LEAST_MERIT)
    with np.errstate(all="ignore"):
        shifted = scores - scores.max()
        return float(np.fmax(shifted[index] - np.log(np.exp(shifted).sum()), _LEAST_MERIT))


def wilson(hits: int, samples: int) -> tuple[float, float]:
    """Return an interval for a share, which holds near 0 and 1 too."""
    z, share = NormalDist().inv_cdf((1 + CONFIDENCE) / 2), hits / samples
    centre = (hits + z * z / 2) / (samples + z * z)
    margin = z * math.sqrt(hits * (1 - share) + z * z / 4) / (samples + z * z)
    return max(min(centre - margin, share), 0), min(max(centre + margin, share), 1)


def best_classes(scores: NDArray[np.float64], most: int) -> list[Score]:
    """Return the highest scores, the best first. Ties keep their order, and NaN comes last."""
    best = np.argsort(-scores, kind="stable")[:most]
    return [Score(int(index), None, float(scores[index])) for index in best]


class Classification(Task):
    truth, scorer, unit = _ClassTruth, _TopK, "sample"

    @staticmethod
    def metrics_for(shapes: frozenset[str]) -> list[str]:
        return ["top1", "top5"]

    def describe(
        self, run: Run, arrays: Arrays, frame: Frame | None, top: int | None, floor: float | None
    ) -> Any:
        """Each output that is a row of scores is described."""
        assert isinstance(self.head, Classes)
        for position in self.head.outputs:
            scores, output = self.head.scores(arrays, position), run.outputs[position]
            best = best_classes(scores, top or _TOP_CLASSES)
            output.top = [each for each in best if floor is None or each.score >= floor]
            is_first = position == self.head.outputs[0]
            naming = (
                self.head.naming if is_first else self.head.evidence.naming(position, scores.size)
            )
            output.labels = naming.source if naming else None
            if naming:
                for each in output.top:
                    each.label = naming.names.get(each.index)
        return self.predict(arrays, frame)

    def draw(self, image: Image, prediction: Any, floor: float | None = None) -> Image:
        top = 0
        for each in best_classes(prediction, 3):
            if not top or each.score >= (floor or 0.05):
                text = f"{self.called(each.index)} {each.score:.2f}"
                top += write_on(image, 0, top, text, each.index)
        return image

    def compare(self, a: Any, b: Any) -> Agreement:
        (ours,), (theirs,) = best_classes(a, 1), best_classes(b, 1)
        if ours.index == theirs.index:
            return Agreement(1, 1, [])
        said = (f"{self.called(each.index)} {each.score:.3g}" for each in (ours, theirs))
        return Agreement(0, 1, [Disagreement("best class", *said)])
