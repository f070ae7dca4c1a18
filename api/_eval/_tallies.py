"""What an evaluation does with each sample's outputs: a task's scorer, or a caller's metric."""

from __future__ import annotations

import functools
import heapq
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from packcall._data._arrays import real_values
from packcall._data._given import Window, values_of
from packcall._data._inputs import first_picture, shown
from packcall._data._objects import Annotations
from packcall._data._samples import CLASSES, read_label
from packcall._heads._head import SCORING
from packcall._heads._own import Decode
from packcall._inference import Inference
from packcall._tasks._task import Scorer, Scores, Task, bootstrap
from packcall.results._findings import Mistake
from packcall.runtime import Model

if TYPE_CHECKING:
    from PIL.Image import Image

WORST = 12
_LEAST_TO_JUDGE = 10
_PANEL = 560  # The longer side of a drawing of the truth, and of the prediction beside it.


class Hooks(NamedTuple):
    """A caller's own functions, as `evaluate` describes them."""

    preprocess: Callable[[Any], Any] | None = None
    decode: Decode | None = None
    metric: Callable[[list[Any], list[Any]], Any] | None = None


class _Wrong(NamedTuple):
    badness: float
    earliness: int  # Of two that are as bad, the earlier is kept.
    mistake: Mistake
    draw: Callable[[], Image | None]


def _weights(windows: Sequence[Inference]) -> list[float]:
    parts = (x for each in windows for x in values_of(each.case.given) if isinstance(x, Window))
    return [each.share for each in parts]


class Tally:
    """Gives each sample to a task's scorer, and keeps the worst."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer
        self._worst: list[_Wrong] = []  # A heap.

    def add(self, windows: Sequence[Inference], is_reduced: bool) -> bool:
        """Score a sample, and return whether it counts."""
        scorer, run = self._scorer, windows[0]
        if (truth := scorer.truth.of(run.case.label, run.frame)) is None:
            return False
        read = scorer.task.head.read if is_reduced else scorer.task.head.decode
        prediction, *others = (read(each.outputs, each.frame, SCORING) for each in windows)
        if others and not isinstance(prediction, np.ndarray):
            raise ValueError("it is longer than the model's input, and only scores can be averaged")
        if others:
            prediction = np.average([prediction, *others], axis=0, weights=_weights(windows))
        _, badness, fault = scorer.add(prediction, truth)
        if badness and (len(self._worst) < WORST or badness > self._worst[0].badness):
            picture = first_picture(run.inputs)
            draw = functools.partial(
                _drawn, scorer.task, picture and picture.original, truth, prediction
            )
            wrong = _Wrong(badness, -run.position, Mistake(run.case.name, fault), draw)
            (heapq.heappush if len(self._worst) < WORST else heapq.heapreplace)(self._worst, wrong)
        return True

    def worst(self) -> list[_Wrong]:
        return sorted(self._worst, reverse=True)

    def scores(self) -> Scores:
        self._scorer.truth.classes.check_against(self._scorer.pairs)
        return self._scorer.scores()

    def warnings(self, done: int) -> list[str]:
        if done < _LEAST_TO_JUDGE or self._scorer.is_above_chance():
            return self._scorer.warnings
        doubt = (
            "The model does little better than guessing. That is usually its recipe (--preset, "
            "--bgr, --resize) or the order of its classes."
        )
        return [*self._scorer.warnings, doubt]


def _drawn(task: Task, original: Any, truth: Any, prediction: Any) -> Image | None:
    """Draw a sample. For boxes and masks, the truth is on the left and the prediction beside it."""
    from PIL import Image, ImageOps

    try:
        picture = None if original is None else shown(original)
    except (ValueError, OSError):  # The file may have gone since.
        return None
    if not picture or task.head.task == CLASSES:
        return picture
    picture = ImageOps.contain(picture, (_PANEL, _PANEL))
    both = Image.new("RGB", (2 * picture.width + 8, picture.height), "white")
    both.paste(task.draw(picture.copy(), truth))
    both.paste(task.draw(picture, prediction), (picture.width + 8, 0))
    return both


class OwnMetric:
    """Keeps every prediction, since a caller's metric takes them all at once."""

    def __init__(self, hooks: Hooks, model: Model) -> None:
        assert hooks.metric
        self._metric, self._decode, self._infos = hooks.metric, hooks.decode, model.outputs
        self._pairs: list[tuple[Any, Any]] = []

    def add(self, windows: Sequence[Inference], is_reduced: bool) -> bool:
        label, frame = read_label(windows[0].case.label), windows[0].frame
        if isinstance(label, Annotations) and frame:
            found = label.in_frame(frame, [0] * len(label.objects), frozenset())
            label = [
                (x.label, *box, int(x.is_crowd))
                for x, box in zip(label.objects, found.boxes.tolist())
            ]
        predictions = [(self._decode or self._real)(each.outputs) for each in windows]
        is_one = len(predictions) == 1
        self._pairs.append(
            (predictions[0] if is_one else np.average(predictions, 0, _weights(windows)), label)
        )
        return True

    def _real(self, arrays: Sequence[Any]) -> Any:
        """Return each output, dequantised and without its batch axis. A single one stands alone."""
        real = map(real_values, self._infos, arrays)
        found = tuple(each[0] if each.shape[:1] == (1,) else each for each in real)
        return found[0] if len(found) == 1 else found

    def worst(self) -> list[_Wrong]:
        return []

    def warnings(self, done: int) -> list[str]:
        return []

    def scores(self) -> Scores:
        return Scores(*bootstrap(len(self._pairs), self._score))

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
