"""Classification: a row of scores, or one probability."""

from __future__ import annotations

import math
from collections import Counter
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import numpy as np

from packcall._data._preparation import Frame
from packcall._tasks import _task
from packcall._tasks._outputs import best_classes, class_scores
from packcall._tasks._task import Agreement, Disagreement, Evidence, Scorer, Scores, Task
from packcall.results._evaluation import ClassScore, Confusion
from packcall.results._run import Run

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from PIL.Image import Image

    from packcall._tasks._task import Arrays

TOP_CLASSES = 5

_LEAST_TO_JUDGE = 10


class _TopK(Scorer):
    metrics = "top1", "top5"

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._pairs: Counter[tuple[int, int]] = Counter()  # Of the truth and the best class.
        self._in_top5 = 0

    def add(self, prediction: Any, truth: Any, frame: Frame | None) -> tuple[float, str]:
        """A tie goes to the lower index, as it does for `argmax`."""
        scores, best = prediction, int(prediction.argmax())
        if math.isnan(scores[best]):
            scores = np.where(np.isnan(scores), -np.inf, scores)
            best = int(scores.argmax())
        self._pairs[truth, best] += 1
        if best == truth:
            self._in_top5 += 1
            return 0, ""
        own = scores[truth] if 0 <= truth < len(scores) else -np.inf
        self._in_top5 += own > -np.inf and (scores > own).sum() + (scores[:truth] == own).sum() < 5
        said = f"{self.task.called(truth)}, taken for {self.task.called(best)} ({scores[best]:.3g})"
        return max(float(scores[best] - own), 1e-9) if own > -np.inf else math.inf, said

    def scores(self) -> Scores:
        pairs, called = self._pairs, self.task.called
        totals: Counter[int] = Counter()
        for (truth, _), times in pairs.items():
            totals[truth] += times
        count = sum(totals.values())
        right = {"top1": sum(pairs[each, each] for each in totals), "top5": int(self._in_top5)}
        metrics = {name: hits / count for name, hits in right.items()}
        intervals = {name: wilson(hits, count) for name, hits in right.items()}
        classes = [
            ClassScore(i, called(i), totals[i], pairs[i, i] / totals[i]) for i in sorted(totals)
        ]
        confusions = [
            Confusion(called(truth), called(best), times)
            for (truth, best), times in pairs.most_common()
            if truth != best
        ]
        # A model that gives one class for everything scores as much as that class is common.
        chance = max(max(totals.values()) / count * (len(totals) > 1), 1 / self.task.class_count)
        warnings = offset_warnings(pairs)
        if (
            not warnings
            and count >= _LEAST_TO_JUDGE
            and metrics["top1"] <= chance + 0.1 * (1 - chance)
        ):
            warnings.append(_task.near_chance("top-1", metrics["top1"]))
        return Scores(metrics, intervals, classes, confusions, warnings)


class Classes(Task):
    """Its prediction is the first such output's scores. `describe` covers each of them."""

    name = "classification"
    scorer = _TopK

    @classmethod
    def recognise(cls, evidence: Evidence) -> Task | None:
        sizes = {
            position: scores.size
            for position, port in enumerate(zip(evidence.infos, evidence.arrays))
            if (scores := class_scores(*port, has_two_classes(evidence, position))) is not None
        }
        # The output that the labels fit is the one to score.
        fits = {i: _task.naming_for(evidence, i, size) for i, size in sizes.items()}
        order = sorted(sizes, key=lambda i: not ((fit := fits[i]) and not fit.warning))
        return cls(evidence, order, sizes[order[0]]) if order else None

    def decode(self, arrays: Arrays, frame: Frame | None) -> NDArray[np.float64]:
        return self._scores(arrays, self.outputs[0])

    def describe(
        self, run: Run, arrays: Arrays, frame: Frame | None, top: int | None, floor: float | None
    ) -> None:
        for position in self.outputs:
            scores, output = self._scores(arrays, position), run.outputs[position]
            best = best_classes(scores, top or TOP_CLASSES)
            output.top = [each for each in best if floor is None or each.score >= floor]
            naming = _task.naming_for(self.evidence, position, scores.size)
            if naming and (not naming.warning or (self.naming and self.naming.warning)):
                output.labels = naming.source
                for each in output.top:
                    each.label = naming.names.get(each.index)

    def draw(self, image: Image, prediction: Any, floor: float | None = None) -> Image:
        top = 0
        for each in best_classes(prediction, 3):
            if not top or each.score >= (floor or 0.05):
                text = f"{self.called(each.index)} {each.score:.2f}"
                top += _task.write_on(image, 0, top, text, each.index)
        return image

    def compare(self, a: Any, b: Any) -> Agreement:
        (ours,), (theirs,) = best_classes(a, 1), best_classes(b, 1)
        if ours.index == theirs.index:
            return Agreement(1, 1, [])
        said = (f"{self.called(each.index)} {each.score:.3g}" for each in (ours, theirs))
        return Agreement(0, 1, [Disagreement("best class", *said)])

    def _scores(self, arrays: Arrays, position: int) -> NDArray[np.float64]:
        scores = class_scores(self.evidence.infos[position], arrays[position], two_classes=True)
        if scores is None:
            raise ValueError(f"output {self.evidence.infos[position]} is no longer class scores")
        return scores


def has_two_classes(evidence: Evidence, output: int) -> bool:
    """Whether an output of one number would be the probability of the second of two classes."""
    is_sigmoid = evidence.infos[output].name in evidence.metadata.sigmoids
    has_two_labels = any(len(each) == 2 for each in evidence.label_files(output))
    return is_sigmoid or has_two_labels or evidence.asked == Classes.name


def wilson(hits: int, count: int) -> tuple[float, float]:
    """An interval for a share, which holds near 0 and 1 too."""
    z = NormalDist().inv_cdf((1 + _task.CONFIDENCE) / 2)
    centre = (hits + z * z / 2) / (count + z * z)
    margin = z * math.sqrt(hits * (count - hits) / count + z * z / 4) / (count + z * z)
    return max(min(centre - margin, hits / count), 0), min(max(centre + margin, hits / count), 1)


def offset_warnings(pairs: Counter[tuple[int, int]]) -> list[str]:
    """`pairs` counts each truth with what the model said of it."""
    count = sum(pairs.values())
    shares = {
        shift: sum(times for (truth, said), times in pairs.items() if said == truth + shift) / count
        for shift in ((0, 1, -1) if count else ())
    }
    return [
        f"The labels look off by one, as when only one side has a background class: {share:.0%} "
        f"would be right with {shift:+d} added to each, and {shares[0]:.0%} are. Add that to "
        "--label-offset."
        for shift, share in shares.items()
        if shift and share > max(3 * shares[0], 0.3) and len({truth for truth, _ in pairs}) > 1
    ]
