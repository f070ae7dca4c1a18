"""One output of a run: a summary of it, and its best classes. Also, saving outputs."""

from __future__ import annotations

import os
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from packcall.runtime.tflite import TensorInfo

MAX_LISTED_VALUES = 16


class Score(msgspec.Struct):
    index: int
    label: str | None
    score: float


class Output(msgspec.Struct, omit_defaults=True):
    """One output. Its numbers are dequantised; `dtype` is what the model stored them as."""

    name: str
    signature_name: str
    shape: tuple[int, ...]
    dtype: str
    scale: float
    zero_point: int
    min: float | None = None  # These three leave out NaN and infinity.
    max: float | None = None
    mean: float | None = None
    not_finite: int = 0
    values: list[float] | None = None  # Flattened; only for a small output.
    top: list[Score] | None = None  # Only for class scores.
    labels: str | None = None  # Where the labels in `top` came from.


def real_values(info: TensorInfo, array: NDArray[Any]) -> NDArray[Any]:
    return info.dequantize(array) if info.scale and array.dtype.kind in "iu" else array


def summarize(info: TensorInfo, array: NDArray[Any]) -> Output:
    output = Output(
        info.name, info.signature_name, array.shape, array.dtype.name, info.scale, info.zero_point
    )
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


def holds_scores(info: TensorInfo, array: NDArray[Any]) -> bool:
    """Whether it is one row of real numbers. Plain wide integers are indices or counts instead."""
    one_row = array.size > 1 and array.size == max(array.shape)
    real = array.dtype.kind == "f" or bool(info.scale) or array.dtype in (np.uint8, np.int8)
    return one_row and real


def best_classes(info: TensorInfo, array: NDArray[Any], count: int) -> list[Score]:
    """The `count` highest scores, the best first. Ties keep their order, and NaN comes last."""
    scores = real_values(info, array).ravel().astype(np.float64)
    best = np.argsort(-scores, kind="stable")[:count]
    return [Score(int(index), None, float(scores[index])) for index in best]


def save_outputs(
    path: str, infos: Sequence[TensorInfo], arrays: Sequence[NDArray[Any]]
) -> list[str]:
    """Write an .npz archive and return its keys: the outputs' names, if those are distinct."""
    keys = [info.name for info in infos]
    if len(set(filter(None, keys))) != len(keys):
        keys = [f"arr_{position}" for position in range(len(keys))]
    target = os.path.realpath(path)
    try:  # Until the new file is whole, an old one stays.
        with tempfile.TemporaryDirectory(dir=os.path.dirname(target)) as folder:
            draft = os.path.join(folder, "outputs.npz")
            _write_archive(draft, dict(zip(keys, arrays)))
            os.replace(draft, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from error
    return keys


def _write_archive(path: str, arrays: Mapping[str, NDArray[Any]]) -> None:
    # numpy.savez takes names as keyword arguments, so it cannot save an output called "file".
    with zipfile.ZipFile(path, "w") as archive:
        for key, array in arrays.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
