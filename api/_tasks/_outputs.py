"""One output of a run: a summary of it, and its best classes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from packcall.results._run import Output, Score
from packcall.runtime import TensorInfo

if TYPE_CHECKING:
    from numpy.typing import NDArray

MAX_LISTED_VALUES = 16


def real_values(info: TensorInfo, array: NDArray[Any]) -> NDArray[Any]:
    return info.dequantize(array) if info.scale and array.dtype.kind in "iu" else array


def summarize(info: TensorInfo, array: NDArray[Any]) -> Output:
    output = Output(
        info.name, info.signature_name, array.shape, str(info.dtype), info.scale, info.zero_point
    )
    if array.dtype.hasobject and array.size <= MAX_LISTED_VALUES:
        output.values = [each.decode(errors="backslashreplace") for each in array.flat]
    if array.dtype.kind not in "biuf":
        return output
    real = real_values(info, array).ravel()
    finite = real[np.isfinite(real)]
    output.not_finite = real.size - finite.size
    if finite.size:
        output.min, output.max = finite.min().item(), finite.max().item()
        output.mean = float(finite.mean(dtype=np.float64))
    if real.size <= MAX_LISTED_VALUES:
        output.values = real.tolist()
    return output


def class_scores(
    info: TensorInfo, array: NDArray[Any], two_classes: bool = False
) -> NDArray[np.float64] | None:
    """A score for each class, if the output is one row of real numbers.

    Plain wide integers are indices or counts instead. With `two_classes`, a single number is the
    probability of class 1.
    """
    real = array.dtype.kind == "f" or bool(info.scale) or array.dtype in (np.uint8, np.int8)
    if not real or array.size != max(array.shape, default=1) or array.size < 2 - two_classes:
        return None
    scores = real_values(info, array).ravel().astype(np.float64)
    if scores.size > 1:
        return scores
    return np.concatenate([1 - scores, scores]) if 0 <= scores[0] <= 1 else None


def best_classes(scores: NDArray[np.float64], count: int) -> list[Score]:
    """The `count` highest scores, the best first. Ties keep their order, and NaN comes last."""
    best = np.argsort(-scores, kind="stable")[:count]
    return [Score(int(index), None, float(scores[index])) for index in best]
