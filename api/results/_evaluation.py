"""How accurate a model was on a labelled set, and where it went wrong."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Optional

import msgspec

from packcall._text import count
from packcall.results._document import Document, InputFacts, ModelFacts, Table, port_text
from packcall.runtime import Placement

if TYPE_CHECKING:
    from PIL.Image import Image

    from packcall.results._screen import Screen

_SHOWN = 10
_MOST_SKIPPED = 0.05
#: Each metric that is a share, and what each class's score is for its task.
_TITLES = {
    "top1": "top-1", "top5": "top-5", "map": "mAP", "map50": "mAP50", "map75": "mAP75",
    "miou": "mIoU", "pixel_accuracy": "pixel accuracy",
}  # fmt: skip
_BY_CLASS = {"classification": "top-1", "detection": "AP", "segmentation": "IoU"}


class ClassScore(msgspec.Struct):
    index: int  # The model's.
    label: str
    count: int  # Its samples, its objects, or the pictures that it is in.
    score: float  # Its top-1, AP or IoU.


class Confusion(msgspec.Struct):
    truth: str
    predicted: str
    count: int  # Of samples, boxes or pixels.


class Mistake(msgspec.Struct):
    sample: str
    what: str


class Evaluation(Document, kw_only=True):
    """What `packcall.evaluate` found. It is true unless a metric is below its `min`."""

    task: str
    model: ModelFacts
    data: str
    board: str
    engine: str
    placement: Optional[Placement] = None
    inputs: list[InputFacts]  # What the first sample became.
    samples: int  # Those that were scored.
    metrics: dict[str, float]
    intervals: dict[str, tuple[float, float]]  # Each holds with 95% confidence.
    classes: list[ClassScore]
    confusions: list[Confusion]  # The commonest first.
    worst: list[Mistake]
    skipped: list[str]  # Why each other sample could not be used.
    notes: list[str]  # What was assumed.
    passed: bool
    failures: list[str]
    warnings: list[str]

    def __bool__(self) -> bool:
        return self.passed

    @property
    def _is_partial(self) -> bool:
        """Whether so many samples were left out that no limit can be said to be met."""
        return len(self.skipped) > _MOST_SKIPPED * (self.samples + len(self.skipped))

    @property
    def _pictures(self) -> Sequence[Callable[[], Image | None]]:
        """For each of `worst`, what draws it."""
        return vars(self).get("_drawers", ())  # type: ignore[no-any-return]

    def _headline(self, metric: str | None = None) -> str:
        name = metric or next(iter(self.metrics))
        value, low, high = (shown(name, x) for x in (self.metrics[name], *self.intervals[name]))
        return f"{title(name)} {value} ({low} to {high})"

    def _summary(self) -> str:
        over = f"{self.model.name}: {self._headline()} over {count(self.samples, 'sample')}."
        return " ".join([over, *self.failures])

    def _facts(self) -> list[tuple[str, str]]:
        facts = [("data", self.data), ("board", f"{self.board}, {self.engine}")]
        facts += [("ran", str(self.placement))] if self.placement else []
        facts += (("input", f"{port_text(each)}, {each.source}") for each in self.inputs)
        return facts + [("assumed", each) for each in self.notes]

    def _show(self, screen: Screen) -> None:
        screen.line(
            f"{self.model.name}: ",
            (self._headline(), "bold"),
            f" over {count(self.samples, 'sample')}",
        )
        screen.line()
        screen.fields(self._facts())
        for heading, titles, rows in self._tables(_SHOWN):
            screen.heading(heading)
            screen.table(titles, rows)

    def _tables(self, most: int) -> list[Table]:
        metrics = [
            (
                title(name),
                shown(name, value),
                " to ".join(shown(name, x) for x in self.intervals[name]),
            )
            for name, value in self.metrics.items()
        ]
        weakest = sorted(self.classes, key=lambda each: each.score)[:most]
        some = f"The weakest {most} of {len(self.classes)} classes" * (len(self.classes) > most)
        tables: list[Table] = [
            ("Metrics", ("metric", ">value", "95% interval"), metrics),
            (
                some or "By class",
                (f">{_BY_CLASS.get(self.task)}", ">count", "class"),
                [(f"{each.score:.1%}", str(each.count), each.label) for each in weakest],
            ),
            (
                "Confusions",
                (">count", "truth", "taken for"),
                [(f"{x.count:,}", x.truth, x.predicted) for x in self.confusions[:most]],
            ),
            ("Worst samples", ("sample", "fault"), [(x.sample, x.what) for x in self.worst[:most]]),
        ]
        return [each for each in tables if each[2]]


def title(metric: str) -> str:
    return _TITLES.get(metric, metric)


def shown(metric: str, value: float) -> str:
    return f"{value:.1%}" if metric in _TITLES else f"{value:.4g}"
