"""A metric of the user's own, as for anomaly scores, regression or embeddings."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from packcall._tasks._outputs import real_values
from packcall._tasks._task import Scores, bootstrap
from packcall.runtime import Model, Outputs


class OwnMetric:
    """It keeps every prediction, since the metric takes them all at once."""

    def __init__(self, metric: Callable[[list[Any], list[Any]], Any]) -> None:
        self._metric = metric
        self._pairs: list[tuple[Any, Any]] = []

    @staticmethod
    def real(model: Model, arrays: Outputs) -> Any:
        """Each output, dequantised and without its batch axis. A single one stands alone."""
        real = (real_values(*port) for port in zip(model.outputs, arrays))
        found = tuple(each[0] if each.shape[:1] == (1,) else each for each in real)
        return found[0] if len(found) == 1 else found

    def add(self, prediction: Any, label: Any) -> None:
        self._pairs.append((prediction, label))

    def scores(self) -> Scores:
        return Scores(*bootstrap(len(self._pairs), self._score), [], [], [])

    def _score(self, weights: Any) -> Mapping[str, float]:
        drawn = [self._pairs[each] for each in np.repeat(np.arange(len(weights)), weights)]
        try:
            found = self._metric(*map(list, zip(*drawn)))
        except (ValueError, ArithmeticError):
            if (weights == 1).all():
                raise
            return {}  # A resampling may leave out a class that the metric needs.
        name = getattr(self._metric, "__name__", "")
        return (
            found
            if isinstance(found, Mapping)
            else {name if name.isidentifier() else "metric": found}
        )
