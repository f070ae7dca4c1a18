"""The interface of a task, and what tasks share."""

from __future__ import annotations

import abc
import colorsys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from packcall._data._labels import Labels, Naming, PackedLabels
from packcall._data._preparation import Frame
from packcall._tasks._outputs import real_values
from packcall.results._evaluation import ClassScore, Confusion
from packcall.results._run import Run
from packcall.runtime import TensorInfo
from packcall.runtime._model._metadata import Metadata

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from PIL.Image import Image

    Arrays = Sequence[NDArray[Any]]

CONFIDENCE = 0.95


class Evidence(NamedTuple):
    """All that may tell what a model's outputs are."""

    infos: Sequence[TensorInfo]
    arrays: Arrays  # Of one run, since a file may not give their shapes.
    image: tuple[int, int] | None  # The width and height of its input, if that is a picture.
    metadata: Metadata
    packed: PackedLabels
    labels: Labels | None  # The user's.
    asked: str | None

    def label_files(self, output: int) -> list[Labels]:
        return [self.labels] if self.labels else self.packed.for_output(self.infos[output].name)


class Disagreement(NamedTuple):
    """One thing on which two models differ, in words."""

    what: str
    a: str
    b: str


class Agreement(NamedTuple):
    """How much of what two models found in one input is the same."""

    same: float
    total: float
    disagreements: list[Disagreement]


class Scores(NamedTuple):
    metrics: dict[str, float]
    intervals: dict[str, tuple[float, float]]
    classes: list[ClassScore]
    confusions: list[Confusion]
    warnings: list[str]


class Scorer(abc.ABC):
    """Takes each prediction with its truth, in the model's class indices, and keeps little."""

    metrics: ClassVar[tuple[str, ...]]  # The first is the one to rank by.

    def __init__(self, task: Task) -> None:
        self.task = task

    @staticmethod
    def check_installed() -> Any:
        """Raise if a library that it needs is missing."""
        return None

    @abc.abstractmethod
    def add(self, prediction: Any, truth: Any, frame: Frame | None) -> tuple[float, str]:
        """Return how wrong the prediction is, where 0 is right, and in what way."""

    @abc.abstractmethod
    def scores(self) -> Scores: ...


class Task(abc.ABC):
    """It reads `outputs`, by position. Its predictions are in the original picture's frame."""

    name: ClassVar[str]
    scorer: ClassVar[type[Scorer] | None] = None
    measure: ClassVar[str] = ""  # What agreement is, in words, if values are no guide to it.

    def __init__(self, evidence: Evidence, outputs: Sequence[int], class_count: int) -> None:
        self.evidence = evidence._replace(arrays=())
        self.outputs, self.class_count = list(outputs), class_count
        self.naming = naming_for(evidence, outputs[0], class_count)
        self.names: Mapping[int, str] = self.naming.names if self.naming else {}

    @classmethod
    @abc.abstractmethod
    def recognise(cls, evidence: Evidence) -> Task | None: ...

    @abc.abstractmethod
    def decode(self, arrays: Arrays, frame: Frame | None) -> Any: ...

    @abc.abstractmethod
    def describe(
        self, run: Run, arrays: Arrays, frame: Frame | None, top: int | None, floor: float | None
    ) -> None:
        """Put the best `top` findings that score `floor` or more in the result."""

    @abc.abstractmethod
    def draw(self, image: Image, prediction: Any, floor: float | None = None) -> Image: ...

    @abc.abstractmethod
    def compare(self, a: Any, b: Any) -> Agreement: ...

    def real(self, arrays: Arrays) -> list[NDArray[Any]]:
        """This task's outputs, dequantised."""
        return [real_values(self.evidence.infos[i], arrays[i]) for i in self.outputs]

    def called(self, index: int) -> str:
        return self.names.get(index) or f"class {index}"


def naming_for(evidence: Evidence, output: int, class_count: int) -> Naming | None:
    """The first labels that fit. The user's serve even if they do not, as they may know better."""
    namings = [each.for_classes(class_count) for each in evidence.label_files(output)]
    return next((x for x in namings if evidence.labels or not x.warning), None)


def resamplings(count: int, times: int) -> Iterator[NDArray[np.intp]]:
    """For each round of a bootstrap, how often it draws each sample."""
    rng = np.random.default_rng(0)
    return (np.bincount(rng.integers(count, size=count), minlength=count) for _ in range(times))


def bootstrap(
    count: int, score: Callable[[NDArray[np.intp]], Mapping[str, float]], times: int = 200
) -> tuple[dict[str, float], dict[str, tuple[float, float]]]:
    """Return the metrics of all samples, and their intervals. `score` takes each one's weight."""
    metrics = {name: float(value) for name, value in score(np.ones(count, np.intp)).items()}
    drawn = list(map(score, resamplings(count, times)))
    intervals = {}
    for name, value in metrics.items():
        values = [each[name] for each in drawn if np.isfinite(each.get(name, np.nan))] or [value]
        low, high = np.quantile(values, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]).tolist()
        intervals[name] = min(low, value), max(high, value)
    return metrics, intervals


def near_chance(metric: str, value: float) -> str:
    return (
        f"With {metric} at {value:.1%}, the model does little better than guessing. That is "
        "usually its preprocessing (--mean, --std, --bgr, --resize) or the order of its classes."
    )


def colour(index: int) -> tuple[int, int, int]:
    """Hues a golden angle apart stay distinct, however many there are."""
    red, green, blue = colorsys.hsv_to_rgb((0.58 + index * 0.381966) % 1, 0.85, 0.85)
    return round(255 * red), round(255 * green), round(255 * blue)


def pen_width(image: Image) -> int:
    return max(2, round(max(image.size) / 300))


def write_on(image: Image, left: float, top: float, text: str, index: int) -> int:
    """Write on a patch of a class's colour, kept inside the picture. Return the patch's height."""
    from PIL import ImageDraw, ImageFont

    pen, font = ImageDraw.Draw(image), ImageFont.load_default(6 * pen_width(image))
    _, _, width, height = (int(each) + 3 for each in pen.textbbox((0, 0), text, font))
    left, top = max(min(left, image.width - width), 0), max(min(top, image.height - height), 0)
    pen.rectangle((left, top, left + width, top + height), colour(index))
    pen.text((left + 2, top), text, "white", font)
    return height
