"""Making sense of a model's outputs: a summary of each, class scores, and saving them."""

from __future__ import annotations

import zipfile
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from packcall.runtime._labels import Labels

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from packcall.runtime.tflite import TensorInfo

MAX_LISTED_VALUES = 16


class Score(msgspec.Struct):
    index: int
    label: str | None
    score: float


class Output(msgspec.Struct, omit_defaults=True):
    """One output. Scores are dequantised; the other numbers are as the model stored them."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    min: float | None = None  # These three leave out NaN and infinity.
    max: float | None = None
    mean: float | None = None
    not_finite: int = 0
    values: list[float] | None = None  # Flattened; only for a small output.
    top: list[Score] | None = None  # Only for class scores.


def summarize(info: TensorInfo, array: NDArray[Any], top: int) -> Output:
    """Describe `array`, with its `top` best classes if it looks like class scores."""
    output = Output(info.name, array.shape, array.dtype.name)
    if array.dtype.kind not in "biuf":
        return output
    finite = array[np.isfinite(array)]
    output.not_finite = array.size - finite.size
    if finite.size:
        output.min, output.max = finite.min().item(), finite.max().item()
        output.mean = float(finite.mean(dtype=np.float64))
    if array.size <= MAX_LISTED_VALUES:
        output.values = array.ravel().tolist()
    if _holds_scores(info, array):
        scores = array.ravel().astype(np.float64)
        if info.scale and array.dtype.kind != "f":
            scores = (scores - info.zero_point) * info.scale
        best = np.argsort(-scores, kind="stable")[:top]  # NaN sorts last.
        output.top = [Score(int(index), None, float(scores[index])) for index in best]
    return output


def _holds_scores(info: TensorInfo, array: NDArray[Any]) -> bool:
    """One row of real numbers. Plain wide integers are indices or counts instead."""
    one_row = array.size > 1 and array.size == max(array.shape)
    return one_row and (array.dtype.kind == "f" or bool(info.scale) or array.dtype == np.uint8)


def apply_labels(outputs: Sequence[Output], labels: Labels) -> list[str]:
    """Name the classes with labels that the user chose, and return any warnings."""
    if apply_fitting_labels(outputs, [labels]):
        return []
    scored = [output for output in outputs if output.top]
    if not scored:
        return [f"{labels.source} was not used: no output holds class scores."]
    first, count = scored[0], max(scored[0].shape)
    _name_classes(first, labels.for_classes(count).names)
    hint = " Is a first 'background' line missing?" if len(labels) == count - 1 else ""
    return [
        f"The {len(labels)} labels in {labels.source} do not match the {count} classes of "
        f"{first.name!r}, so the names may be wrong.{hint}"
    ]


def apply_fitting_labels(outputs: Sequence[Output], candidates: Sequence[Labels]) -> bool:
    """Give each output the first labels that fit its class count. Return whether any did."""
    applied = False
    for output in outputs:
        for labels in candidates if output.top else ():
            try:
                naming = labels.for_classes(max(output.shape))
            except ValueError:  # Malformed for this count, so not this output's labels.
                continue
            if naming.fits:
                _name_classes(output, naming.names)
                applied = True
                break
    return applied


def _name_classes(output: Output, names: dict[int, str]) -> None:
    for score in output.top or ():
        score.label = names.get(score.index)


def save_outputs(path: str, infos: Sequence[TensorInfo], arrays: Sequence[NDArray[Any]]) -> None:
    """Write an .npz archive keyed by output name, or by position if the names are not distinct."""
    keys = [info.name for info in infos]
    if len(set(filter(None, keys))) != len(keys):
        keys = [f"arr_{position}" for position in range(len(keys))]
    # numpy.savez takes names as keyword arguments, so it cannot save an output called "file".
    with zipfile.ZipFile(path, "w") as archive:
        for key, array in zip(keys, arrays):
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
