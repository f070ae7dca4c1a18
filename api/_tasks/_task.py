"""The interface of a task, and the statistics that tasks share."""

from __future__ import annotations

import abc
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from packcall._data._classes import ClassMap
from packcall._data._images import Frame
from packcall._data._samples import Dataset, Label
from packcall._heads._head import Detail, Head
from packcall._options import Scoring
from packcall._text import count
from packcall.results._findings import ClassScore, Confusion, Run, Threshold

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from PIL.Image import Image

    from packcall._heads._head import Arrays

CONFIDENCE = 0.95
UNKNOWN_CLASS_COUNT = 1 << 16  # It stands in where neither the head nor the set gives a count.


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


class Verdict(NamedTuple):
    """How one prediction fared."""

    merit: float  # It rises smoothly with quality, so a few samples can tell two recipes apart.
    badness: float = 0  # It is 0 for a prediction that is right.
    fault: str = ""


class Scores(NamedTuple):
    metrics: dict[str, float]
    intervals: dict[str, tuple[float, float]]
    classes: list[ClassScore] = []  # noqa: RUF012
    thresholds: list[Threshold] = []  # noqa: RUF012


class Truth(abc.ABC):
    """Turns the labels of a set into what a task's scorer takes, in the model's classes."""

    def __init__(self, task: Task, dataset: Dataset, options: Scoring) -> None:
        head = task.head
        self.class_count = head.class_count or _class_count(dataset, options)
        self.classes = ClassMap(dataset, self.class_count, head.naming, options)
        self.dataset, self.notes = dataset, self.classes.notes
        self.unmatched: Counter[Label] = Counter()  # How much of each such label was left out.
        task.name_classes(self.classes.names)

    @abc.abstractmethod
    def of(self, label: Any, frame: Frame | None) -> Any:
        """Return a sample's truth, or None if it is to be ignored. Raise if it is at fault."""

    def left_out(self, unit: str) -> list[str]:
        names = self.dataset.classes
        return [
            f"the class {names.get(label) or label!r}, with {count(how_many, unit)}, matches no "
            "label of the model"
            for label, how_many in self.unmatched.items()
        ]


def _class_count(dataset: Dataset, options: Scoring) -> int:
    """Stand in for a head that does not show how many classes it has."""
    if any(name or not str(key).isdecimal() for key, name in dataset.classes.items()):
        return len(dataset.classes) + max(options.label_offset or 0, 0)
    return UNKNOWN_CLASS_COUNT


class Scorer(abc.ABC):
    """Takes each prediction with its truth, and keeps little of either."""

    def __init__(self, task: Task, truth: Truth) -> None:
        self.task, self.truth = task, truth
        self.pairs: Counter[tuple[int, int]] = Counter()  # Each truth, with the class it was given.
        self.warnings: list[str] = []

    @abc.abstractmethod
    def add(self, prediction: Any, truth: Any) -> Verdict: ...

    @abc.abstractmethod
    def scores(self) -> Scores: ...

    @abc.abstractmethod
    def weighted(self, weights: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """Return the main metric of each kind of finding, for each row of weights.

        A row says how often each sample counts. So two models can be scored on the same draws.
        """

    @abc.abstractmethod
    def is_above_chance(self) -> bool: ...

    def confusions(self) -> list[Confusion]:
        called = self.task.called
        wrong = ((x, times) for x, times in self.pairs.most_common() if x[0] != x[1] >= 0)
        return [Confusion(called(truth), called(said), times) for (truth, said), times in wrong]


class Task(abc.ABC):
    truth: ClassVar[type[Truth]]
    scorer: ClassVar[type[Scorer]]
    unit: ClassVar[str]  # What has a class.
    measure: ClassVar[str] = ""  # Its agreement's caption. If it is empty, values are compared.

    def __init__(self, head: Head) -> None:
        self.head = head
        self.names: dict[int, str] = {}
        self.name_classes(head.naming.names if head.naming else {})

    @staticmethod
    @abc.abstractmethod
    def metrics_for(shapes: frozenset[str]) -> list[str]:
        """Return the metrics of objects that have these shapes. The first is the one to rank by."""

    @abc.abstractmethod
    def describe(
        self, run: Run, arrays: Arrays, frame: Frame | None, top: int | None, floor: float | None
    ) -> Any:
        """Put in a run the best `top` findings from `floor` up. Return the prediction."""

    @abc.abstractmethod
    def draw(self, image: Image, prediction: Any, floor: float | None = None) -> Image:
        """Draw a prediction, or a truth, on the original picture or a resized copy of it."""

    @abc.abstractmethod
    def compare(self, a: Any, b: Any) -> Agreement: ...

    def predict(self, arrays: Arrays, frame: Frame | None) -> Any:
        return self.head.decode(arrays, frame, Detail())

    def name_classes(self, names: Mapping[int, str]) -> None:
        """Give these names to the classes that have none."""
        self.names = {**names, **self.names}
        self._uses = Counter(self.names.values())

    def called(self, index: int) -> str:
        """Return a class's name, with its index if another has that name too."""
        name = self.names.get(index) or f"class {index}"
        return f"{name} ({index})" if self._uses[name] > 1 else name

    @property
    def labels_source(self) -> str | None:
        return self.head.naming.source if self.head.naming else None


def resamplings(samples: int, times: int) -> Iterator[NDArray[np.intp]]:
    """Yield, for each round of a bootstrap, how often it draws each sample."""
    rng = np.random.default_rng(0)
    for _ in range(times):
        yield np.bincount(rng.integers(samples, size=samples), minlength=samples)


def bootstrap(
    samples: int, score: Callable[[NDArray[np.intp]], Mapping[str, float]], times: int = 200
) -> tuple[dict[str, float], dict[str, tuple[float, float]]]:
    """Return the metrics of all samples, and their intervals. `score` takes each one's weight."""
    metrics = {name: float(value) for name, value in score(np.ones(samples, np.intp)).items()}
    drawn = list(map(score, resamplings(samples, times)))
    intervals = {}
    for name, value in metrics.items():
        values = [each[name] for each in drawn if np.isfinite(each.get(name, np.nan))] or [value]
        low, high = np.quantile(values, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]).tolist()
        intervals[name] = min(low, value), max(high, value)
    return metrics, intervals
