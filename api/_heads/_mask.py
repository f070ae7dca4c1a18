"""The head of a segmenter: a class, or a score for each class, at every pixel."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from packcall._data._images import Frame
from packcall._data._samples import MASKS
from packcall._heads._classes import are_probabilities
from packcall._heads._head import Detail, Evidence, Head
from packcall.runtime._steps import Step

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from packcall._heads._head import Arrays

_LEAST_SIDE = 16
_MOST_DISTORTION = 0.1


class RunLengthMask(NamedTuple):
    """The class of each pixel of a picture, as runs of equal pixels, row after row."""

    values: NDArray[Any]
    ends: NDArray[Any]
    size: tuple[int, int]

    def lengths(self) -> NDArray[Any]:
        return np.diff(self.ends, prepend=0)

    def pixels(self) -> NDArray[np.int32]:
        return self.values.astype(np.int32).repeat(self.lengths()).reshape(self.size[::-1])


class Mask(Head):
    name, task = "mask", MASKS

    def __init__(
        self, evidence: Evidence, output: int, count: int, axis: int, threshold: float | None = None
    ) -> None:
        super().__init__(evidence, [output], count)
        shape = (*evidence.arrays[output].shape, 1)[1:4]
        self._grid_size = (shape[2], shape[1]) if axis == 0 else (shape[1], shape[0])
        self._axis, self._threshold = axis, threshold

    @classmethod
    def fit(cls, evidence: Evidence) -> Head | None:
        """One or three channels are as likely a picture, so they need labels or a sigmoid too."""
        is_asked = bool(evidence.task or evidence.head) or evidence.stated.get("task") == "semantic"
        is_another = (
            evidence.stated.get("task", "semantic") != "semantic" or len(evidence.arrays) > 1
        )
        if not evidence.picture or (is_another and not is_asked):
            return None
        for output, (info, array) in enumerate(zip(evidence.infos, evidence.arrays)):
            if array.ndim not in (3, 4) or len(array) != 1 or array.dtype.kind not in "iuf":
                continue
            shape = (*array.shape, 1)[1:4]
            if (axis := _axis_of_classes(evidence, shape, is_asked)) is None:
                continue
            channels, is_sigmoid = shape[axis], info.name in evidence.metadata.sigmoids
            if channels == 1 and array.dtype.kind in "iu" and not info.scale:
                if array.dtype.itemsize > 1 or is_asked or evidence.label_files(output):
                    return cls(evidence, output, evidence.class_count(output), axis)
                continue
            count = max(channels, 2)
            is_likely = is_asked or evidence.naming(output, count) or channels not in (1, 3)
            if (is_likely or (channels == 1 and is_sigmoid)) and evidence.allows(output, count):
                level = 0.5 if is_sigmoid or are_probabilities(evidence.real(output)) else 0.0
                stored = level / info.scale + info.zero_point if info.scale else level
                return cls(evidence, output, count, axis, stored if channels == 1 else None)
        return None

    def step(self, frame: Frame | None, detail: Detail) -> Step:
        frame = frame or Frame.whole(self._grid_size)
        arguments = {"axis": self._axis, "threshold": self._threshold}
        return Step(
            "class_runs", self.outputs[0], {**arguments, "size": frame.size, "window": frame.window}
        )

    def read(self, arrays: Arrays, frame: Frame | None, detail: Detail) -> RunLengthMask:
        return RunLengthMask(arrays[-2], arrays[-1], frame.size if frame else self._grid_size)


def _axis_of_classes(evidence: Evidence, shape: tuple[int, ...], is_asked: bool) -> int | None:
    """Return the axis, first or last, without which the others are most like the picture's."""
    assert evidence.picture
    aspect, distortions = evidence.picture.width / evidence.picture.height, {}
    for axis in (0, 2) if evidence.picture.channels_first else (2, 0):
        height, width = (size for each, size in enumerate(shape) if each != axis)
        if min(height, width) >= (2 if is_asked else _LEAST_SIDE):
            distortions[axis] = abs(math.log(width / height / aspect))
    best = min(distortions, key=distortions.__getitem__, default=None)
    return best if best is not None and distortions[best] < _MOST_DISTORTION else None
