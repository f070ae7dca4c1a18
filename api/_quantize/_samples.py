"""The samples that judge a candidate, and what it loses on them.

They are split once, at random but always alike. One part calibrates and chooses. The other is held
out, and is run only by the original and by the one candidate that was chosen.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from packcall import rpc
from packcall._arguments import Progress
from packcall._data import _datasets
from packcall._data._inputs import PixelCache
from packcall._data._samples import Sample
from packcall._eval._evaluator import Evaluator
from packcall._heads._head import Head
from packcall._inference import Prepared
from packcall._job import Workload
from packcall._tasks._task import CONFIDENCE, resamplings
from packcall._text import count
from packcall.results._document import Recipe
from packcall.results._findings import Evaluation
from packcall.results._quantization import Loss
from packcall.runtime import Model, TensorInfo

if TYPE_CHECKING:
    from numpy.typing import NDArray

_MAIN_METRICS = "top1", "map", "mask_map", "keypoint_map", "miou", "agreement"

_LEAST_SAMPLES = 4
_MOST_CALIBRATING = 64
_MOST_CHOOSING = 2000
_ROUNDS = 200
_DIGITS = 9  # In floats, 0.804 - 0.784 is over a limit of 0.02.


class Scored(NamedTuple):
    evaluation: Evaluation
    names: Sequence[str]  # Those of the samples that counted, in the order of their weights.
    weighted: Callable[[NDArray[Any]], dict[str, NDArray[Any]]]  # See `Scorer.weighted`.
    is_above_chance: Callable[[], bool] = lambda: True


class Samples(abc.ABC):
    """Making one checks all that needs no board.

    Attributes:
        calibrating, choosing, held_out, everything: The names of the samples in each part.
    """

    is_subset = False
    _least_loss = -1.0

    def __init__(self, data: Path, names: Iterable[str]) -> None:
        self.data, unique = data, list(dict.fromkeys(names))
        if len(unique) < _LEAST_SAMPLES:
            raise ValueError(
                f"{data} has only {count(len(unique), 'sample')}, which is too few to calibrate "
                "on some and to measure on others. Give a few hundred."
            )
        # NumPy promises never to change the older generator's numbers.
        shuffled = [unique[i] for i in np.random.RandomState(0).permutation(len(unique))]
        half = min(len(unique) // 2, _MOST_CHOOSING)
        self.calibrating = set(shuffled[: min(half, _MOST_CALIBRATING)])
        self.choosing, self.held_out = set(shuffled[:half]), shuffled[half:]
        self.everything = set(unique)

    @abc.abstractmethod
    def files(self) -> list[Any]:
        """Return every file of the data."""

    @abc.abstractmethod
    def digest(self) -> str: ...

    @abc.abstractmethod
    def settle(self, model: Model, progress: Progress) -> tuple[Recipe | None, Head | None]:
        """Find the original's recipe and head, without the samples that are held out."""

    @abc.abstractmethod
    def calibration(self, infos: Sequence[TensorInfo]) -> Iterator[Prepared]:
        """Yield the inputs that calibrate, once the recipe is settled."""

    @abc.abstractmethod
    def score(
        self,
        workload: Workload,
        session: rpc.Session,
        model: Model,
        names: Collection[str],
        progress: Progress,
    ) -> Scored:
        """Score the original or a candidate on the samples of these names."""

    def notes(self) -> list[str]:
        return []

    def losses(self, original: Scored, candidate: Scored) -> list[Loss]:
        """Return the loss of each main metric, from two scores of the whole set.

        The interval is from a bootstrap in which both models get the same draws. Its variance is
        raised as if one more sample had been lost and one gained, as Bonett and Price do for paired
        shares. Otherwise a few samples on which the models agree would pass for certainty.
        """
        both = set(original.names) & set(candidate.names)
        if not (held_out := [each for each in self.held_out if each in both]):
            raise ValueError(f"none of the samples of {self.data} that were held out can be scored")
        size, columns = len(held_out), {name: i for i, name in enumerate(held_out)}
        draws = np.zeros((1 + _ROUNDS, size + 1), np.float32)  # Any other sample has the last.
        draws[0, :size], draws[1:, :size] = 1, list(resamplings(size, _ROUNDS))
        ours, theirs = (
            each.weighted(draws[:, [columns.get(name, size) for name in each.names]])
            for each in (original, candidate)
        )
        z, losses = NormalDist().inv_cdf((1 + CONFIDENCE) / 2), []
        for metric in ours:
            value, *drawn = (ours[metric] - theirs[metric]).tolist()
            if np.isnan(value):
                raise ValueError(f"the samples of {self.data} that were held out have no object")
            margin = z * float(np.sqrt(np.nanvar(drawn) + 2 / size**2))
            interval = max(value - margin, self._least_loss), min(value + margin, 1)
            whole = loss_of(original.evaluation, candidate.evaluation, [metric])
            reference = original.evaluation.metrics[metric]
            losses.append(Loss(metric, round(value, _DIGITS), interval, whole, reference))
        return losses


def loss_of(
    original: Evaluation, candidate: Evaluation, metrics: Sequence[str] = _MAIN_METRICS
) -> float:
    """Return the most that a candidate loses of any of these metrics."""
    losses = (original.metrics[x] - candidate.metrics[x] for x in metrics if x in original.metrics)
    return round(max(losses), _DIGITS)


@dataclass
class _Some:
    """Those of a set's samples that have these names. They are read anew each time."""

    samples: Iterable[Sample]
    names: Collection[str]

    def __iter__(self) -> Iterator[Sample]:
        return (each for each in self.samples if each.name in self.names)


class Labelled(Samples):
    def __init__(self, original: Workload, data: Path) -> None:
        self._cache = PixelCache()
        self._original = Evaluator(original, data, cache=self._cache)
        self._dataset, self.is_subset = self._original.dataset, self._original.dataset.is_subset
        super().__init__(data, (each.name for each in self._dataset.samples))

    def files(self) -> list[Any]:
        return _datasets.files_of(self._dataset)

    def digest(self) -> str:
        return _datasets.digest_of(self._dataset)

    def settle(self, model: Model, progress: Progress) -> tuple[Recipe | None, Head | None]:
        self._limited(self._original, self.choosing).settle(model, progress)
        return self._original.recipe, self._original.head

    def calibration(self, infos: Sequence[TensorInfo]) -> Iterator[Prepared]:
        return self._limited(self._original, self.calibrating).prepared(infos)

    def score(
        self,
        workload: Workload,
        session: rpc.Session,
        model: Model,
        names: Collection[str],
        progress: Progress,
    ) -> Scored:
        evaluator = self._limited(Evaluator(workload, self._dataset, cache=self._cache), names)
        evaluation = evaluator.run(session, model, progress)
        scorer = evaluator.scorer
        assert scorer
        return Scored(evaluation, evaluator.scored, scorer.weighted, scorer.is_above_chance)

    def _limited(self, evaluator: Evaluator, names: Collection[str]) -> Evaluator:
        if len(names) < len(self.everything):
            some = _Some(self._dataset.samples, names)
            evaluator.dataset = self._dataset._replace(
                samples=some, size=len(names), is_subset=True
            )
        return evaluator
