"""The interface of a head, and the evidence by which one is recognised."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from packcall._data._arrays import real_values
from packcall._data._images import Frame, Layout
from packcall._data._labels import Labels, Naming, PackedLabels
from packcall._data._samples import OBJECTS
from packcall.runtime import TensorInfo
from packcall.runtime._model._metadata import Metadata
from packcall.runtime._steps import Step

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Arrays = Sequence[NDArray[Any]]

KEYPOINTS = "keypoints"


class Evidence(NamedTuple):
    """All that may tell what a model's outputs are."""

    infos: Sequence[TensorInfo]
    arrays: Arrays  # Those of one run, since a file may not give their shapes.
    picture: Layout | None = None  # That of the model's input, if it is a picture.
    metadata: Metadata = Metadata()
    packed: PackedLabels = PackedLabels(Metadata())
    stated: Mapping[str, str] = {}  # What the exporter or the maker wrote, such as `task`.
    makers_labels: Labels | None = None
    # The rest is what the user asked for.
    labels: Labels | None = None
    task: str | None = None
    head: str | None = None

    def real(self, output: int) -> NDArray[Any]:
        return real_values(self.infos[output], self.arrays[output])

    def label_files(self, output: int) -> list[Labels]:
        if self.labels:
            return [self.labels]
        packed = self.packed.for_output(self.infos[output].name)
        return packed or list(filter(None, [self.makers_labels]))

    def naming(self, output: int, count: int) -> Naming | None:
        """Return the first labels that fit so many classes."""
        return next(filter(None, (x.for_classes(count) for x in self.label_files(output))), None)

    def class_count(self, output: int) -> int:
        """Return the number of classes that the labels give, or 0 if there are none."""
        return next((max(each.by_own_index()) + 1 for each in self.label_files(output)), 0)

    def allows(self, output: int, count: int) -> bool:
        """Return whether there may be so many classes. Other packed texts need not be labels."""
        is_named = self.labels or self.stated.get("names")
        return count > 0 and (not is_named or self.naming(output, count) is not None)


class Detail(NamedTuple):
    """How much of what a detector found is wanted."""

    least: float = 0.001  # The score below which a box is dropped.
    every_class: bool = False  # Whether a box counts once for each class, as for its maker's mAP.


SCORING = Detail(every_class=True)


class Head(abc.ABC):
    """One layout of outputs. It reads those at the positions `outputs`.

    A prediction is what its task takes: scores, `Objects` or a `RunLengthMask`, in the frame of the
    original picture. A `class_count` of 0 is unknown.
    """

    name: ClassVar[str]
    task: ClassVar[str]
    shapes: ClassVar[frozenset[str]] = frozenset()  # What its objects have besides boxes.

    def __init__(self, evidence: Evidence, outputs: Sequence[int], class_count: int) -> None:
        self.evidence = evidence._replace(arrays=())
        self.outputs, self.class_count = list(outputs), class_count
        self.naming = evidence.naming(outputs[0], class_count) if class_count else None
        picture = evidence.picture
        self.size = (picture.width, picture.height) if picture else (1, 1)

    @classmethod
    @abc.abstractmethod
    def fit(cls, evidence: Evidence) -> Head | None:
        """Return the head, if the outputs may be in its layout."""

    @classmethod
    def serves(cls, task: str | None) -> bool:
        return task in (None, cls.task) or (task, cls.task) == (OBJECTS, KEYPOINTS)

    def step(self, frame: Frame | None, detail: Detail) -> Step | None:
        """Return the first part of decoding, if a board can do it and so send less."""
        return None

    @abc.abstractmethod
    def read(self, arrays: Arrays, frame: Frame | None, detail: Detail) -> Any:
        """Return the prediction from outputs to which any `step` has been applied."""

    def decode(self, arrays: Arrays, frame: Frame | None, detail: Detail) -> Any:
        """Return the prediction from a run's whole outputs."""
        step = self.step(frame, detail)
        return self.read(step.apply(arrays) if step else arrays, frame, detail)

    def real(self, arrays: Arrays, output: int) -> NDArray[Any]:
        return real_values(self.evidence.infos[output], arrays[output])
