"""The heads of classifiers: a row of scores, one probability, or one logit."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from packcall._data._arrays import real_range, real_values
from packcall._data._images import Frame
from packcall._data._samples import CLASSES
from packcall._heads._head import Detail, Evidence, Head
from packcall.runtime import TensorInfo

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from packcall._heads._head import Arrays

_IMAGENET = 1000, 1001
_LEAST_SPREAD, _MOST_LOGIT = 2, 60  # A waveform spans at most 2, and coordinates reach further.
_FEW, _MOST_CLASSES = 16, 30_000


def row_of(info: TensorInfo, array: NDArray[Any]) -> NDArray[np.float64] | None:
    """Return an output that is one row of real numbers. Plain wide integers are indices."""
    is_real = array.dtype.kind == "f" or bool(info.scale) or array.dtype in (np.uint8, np.int8)
    if not (is_real and array.size == max(array.shape, default=1) > 0):
        return None
    return real_values(info, array).ravel().astype(np.float64)


def sigmoid(logits: NDArray[Any]) -> NDArray[Any]:
    return np.asarray((1 + np.tanh(logits / 2)) / 2)


def are_probabilities(scores: NDArray[Any]) -> bool:
    return bool(scores.min() >= 0 and scores.max() <= 1.001)


class Classes(Head):
    """A row of scores, or the probability of the second of two classes. The first output counts."""

    name, task = "classes", CLASSES

    @classmethod
    def fit(cls, evidence: Evidence) -> Head | None:
        rows = map(row_of, evidence.infos, evidence.arrays)
        counts = {
            position: max(row.size, 2)
            for position, row in enumerate(rows)
            if row is not None and cls._takes(evidence, position, row)
        }
        # The output that the labels fit is the one to score.
        order = sorted(counts, key=lambda each: not evidence.naming(each, counts[each]))
        is_allowed = order and evidence.allows(order[0], counts[order[0]])
        return cls(evidence, order, counts[order[0]]) if is_allowed else None

    @classmethod
    def _takes(cls, evidence: Evidence, output: int, row: NDArray[np.float64]) -> bool:
        info = evidence.infos[output]
        if row.size == 1:
            is_wanted = _is_wanted(evidence, output, 2) or info.name in evidence.metadata.sigmoids
            return is_wanted and not (row < 0).any() and not (row > 1.001).any()
        return (
            _is_wanted(evidence, output, row.size)
            or info.name in evidence.metadata.sigmoids
            or _looks_like_scores(info, row)
        )

    def read(self, arrays: Arrays, frame: Frame | None, detail: Detail) -> NDArray[np.float64]:
        return self.scores(arrays, self.outputs[0])

    def scores(self, arrays: Arrays, output: int) -> NDArray[np.float64]:
        info = self.evidence.infos[output]
        if (row := row_of(info, arrays[output])) is None:
            raise ValueError(f"output {info} is no longer class scores")
        if calibration := self.evidence.metadata.score_calibrations.get(info.name):
            row = calibration.apply(row).astype(np.float64)
        return row if row.size > 1 else np.concatenate([1 - (p := self._probability(row)), p])

    def _probability(self, value: NDArray[np.float64]) -> NDArray[np.float64]:
        if value < 0 or value > 1.001:
            raise ValueError(
                f"the model gave {value[0]:g}, which is no probability: see --head logit"
            )
        return value


class Logit(Classes):
    """One number with no sigmoid, which is above 0 for the second of two classes."""

    name = "logit"

    @classmethod
    def _takes(cls, evidence: Evidence, output: int, row: NDArray[np.float64]) -> bool:
        info = evidence.infos[output]
        is_bounded = info.name in evidence.metadata.sigmoids or _is_unit_range(info)
        has_row = any(array.size > 1 for array in evidence.arrays)
        is_likely = evidence.head or not (is_bounded or has_row)
        return bool(row.size == 1 and is_likely and _is_wanted(evidence, output, 2))

    def _probability(self, value: NDArray[np.float64]) -> NDArray[np.float64]:
        return sigmoid(value)


def _is_wanted(evidence: Evidence, output: int, count: int) -> bool:
    """Return whether the user, the labels or the maker say that an output is classes."""
    is_stated = evidence.stated.get("num_classes") == str(count)
    return bool(evidence.task or evidence.head or is_stated or evidence.naming(output, count))


def _is_unit_range(info: TensorInfo) -> bool:
    return bool(info.scale) and are_probabilities(np.array(real_range(info)))


def _looks_like_scores(info: TensorInfo, row: NDArray[np.float64]) -> bool:
    """Tell probabilities and logits from a waveform, coordinates or an embedding."""
    if row.size in _IMAGENET or (info.dtype in (np.uint8, np.int8) and not info.scale):
        return True
    if _is_unit_range(info) or (are_probabilities(row) and abs(row.sum() - 1) < 0.02):
        return True
    finite = row[np.isfinite(row)]
    is_bounded = np.abs(finite).max(initial=0) < _MOST_LOGIT
    if row.size <= _FEW:  # Places come in pairs, and are pixels or fractions.
        return row.size % 2 == 1 or row.size == 2 or bool(is_bounded and not are_probabilities(row))
    are_logits = is_bounded and finite.min(initial=0) < 0 and np.ptp(finite) > _LEAST_SPREAD
    return bool(are_logits and row.size <= _MOST_CLASSES)
