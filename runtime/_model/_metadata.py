"""What a model's file says beside its graph, in terms that every format shares."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

MAX_TEXT_BYTES = 16 << 20
_LEAST_LOG_ARGUMENT = 1e-16  # A score of 0 or 1 then has a finite logarithm.


@dataclass(frozen=True)
class Normalization:
    """A pixel from 0 to 255 stands for the real number `(pixel - mean) / std`.

    Each field has one value, or one for each channel. The default maps pixels to -1..1.
    """

    mean: tuple[float, ...] = (127.5,)
    std: tuple[float, ...] = (127.5,)

    def __post_init__(self) -> None:
        if not np.isfinite(self.mean + self.std).all() or min(self.std) <= 0:
            raise ValueError("the mean must be finite, and the std finite and above zero")

    def __str__(self) -> str:
        return f"(pixel - {listed(self.mean)}) / {listed(self.std)}"

    def apply(self, pixels: NDArray[Any]) -> NDArray[np.float64]:
        channels = pixels.shape[-1]
        for name, values in ("mean", self.mean), ("std", self.std):
            if len(values) not in (1, channels):
                raise ValueError(
                    f"the {name} has {len(values)} values, for a {channels}-channel input. "
                    "Give one value, or one for each channel."
                )
        return np.asarray((pixels - np.array(self.mean)) / np.array(self.std), np.float64)


@dataclass(frozen=True, eq=False)
class ScoreCalibration:
    """A sigmoid for each class, which makes the scores of different classes comparable.

    A score `x` above its class's `min_score` becomes `scale / (1 + exp(-(slope * g(x) + offset)))`,
    where `g` is the transform. Any other score becomes `default_score`.
    """

    sigmoids: NDArray[np.float32]
    """A row of scale, slope, offset and min_score for each class."""
    transform: str
    """One of "identity", "log" and "inverse_logistic"."""
    default_score: float

    def apply(self, scores: ArrayLike, classes: ArrayLike | None = None) -> NDArray[np.float32]:
        """Calibrate dequantised scores, whose last axis has one for each class.

        A detector has one score for each box instead, and `classes` gives the class of each.
        """
        x, count = np.asarray(scores, np.float32), len(self.sigmoids)
        if classes is None and x.shape[-1:] == (count - 1,) and self.sigmoids[-1, 3] == np.inf:
            count -= 1  # The file ends with a line break, which reads as a class with no sigmoid.
        if classes is None and x.shape[-1:] != (count,):
            raise ValueError(
                f"the model's metadata calibrates the scores of {count} classes, but its output "
                f"has the shape {list(x.shape)}."
            )
        rows = np.arange(count) if classes is None else np.asarray(classes, np.intp)
        if ((rows < 0) | (rows >= count)).any():
            raise ValueError(
                f"the model's metadata calibrates the scores of classes 0 to {count - 1}, but it "
                f"gave classes from {rows.min()} to {rows.max()}."
            )
        scale, slope, offset, min_score = np.moveaxis(self.sigmoids[rows], -1, 0)
        with np.errstate(over="ignore", invalid="ignore"):
            calibrated = scale / (1 + np.exp(-(slope * self._transformed(x) + offset)))
        return np.where(x <= min_score, self.default_score, calibrated).astype(np.float32)

    def _transformed(self, scores: NDArray[np.float32]) -> NDArray[np.float64]:
        x = scores.astype(np.float64)
        if self.transform == "identity":
            return x
        log, log_of_rest = np.log(np.maximum([x, 1 - x], _LEAST_LOG_ARGUMENT))
        return np.asarray(log if self.transform == "log" else log - log_of_rest)


class Detector(NamedTuple):
    """The names of the outputs of an operator that decodes boxes, and how it fills them."""

    boxes: str
    classes: str
    scores: str
    found: str  # How many boxes there are.
    class_count: int
    rows_per_box: int = 1  # A box has a row for each of its best classes.


@dataclass
class Metadata:
    """All of it is an extra: where a part is missing or unreadable, the model runs without it."""

    about: dict[str, str] = field(default_factory=dict)
    """Those of name, description, version, author and license that are filled in."""
    properties: Mapping[str, str] = field(default_factory=dict)
    """What the exporter stated, such as Ultralytics' `task` and `imgsz`.

    ONNX's `metadata_props` are as they were written. From the dictionary that is packed in a
    TFLite file, a string is itself and any other value is JSON.
    """
    normalizations: dict[str, Normalization] = field(default_factory=dict)
    """By the name of an input."""
    texts: dict[str, bytes] = field(default_factory=dict)
    """The packed files that may hold class names, by name, the likeliest first."""
    label_files: dict[str, str] = field(default_factory=dict)
    """By the name of an output, the packed file that its author tied to it."""
    score_calibrations: dict[str, ScoreCalibration] = field(default_factory=dict)
    """By the name of an output."""
    sigmoids: set[str] = field(default_factory=set)
    """The names of the outputs that a sigmoid gives."""
    detectors: list[Detector] = field(default_factory=list)


def listed(values: Iterable[float]) -> str:
    return ",".join(f"{value:g}" for value in values)
