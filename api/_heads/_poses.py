"""The heads that give keypoints, and no boxes of their own."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from packcall._data._images import Frame
from packcall._data._objects import Objects
from packcall._heads._boxes import Detector, best_first
from packcall._heads._classes import sigmoid
from packcall._heads._head import KEYPOINTS, Detail, Evidence, Head

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from packcall._heads._head import Arrays

COCO_KEYPOINTS = 17


class Pose(Detector):
    """Each person has the box around its keypoints. Any labels name the keypoints."""

    task, shapes = KEYPOINTS, frozenset({"keypoints"})

    def __init__(self, evidence: Evidence, outputs: list[int], keypoint_count: int) -> None:
        super().__init__(evidence, outputs, 0)
        self.keypoint_naming = evidence.naming(outputs[0], keypoint_count)

    def people(self, frame: Frame | None, points: NDArray[Any], scores: NDArray[Any]) -> Objects:
        """Make a prediction of keypoints that are each x and y in fractions, and a score."""
        points = points.astype(np.float64)
        places = points[..., :2] * self.size
        boxes = np.hstack([places.min(axis=1), places.max(axis=1)])
        points[..., :2] = self.to_original(places, frame)
        return self.objects(frame, boxes, np.zeros(len(points)), scores)._replace(keypoints=points)


class MoveNet(Pose):
    """For one person or for six: the y, the x and a score of each keypoint."""

    name = "movenet"

    @classmethod
    def fit(cls, evidence: Evidence) -> Head | None:
        is_asked = evidence.head or evidence.task == KEYPOINTS
        for output, array in enumerate(evidence.arrays if evidence.picture else ()):
            is_single = array.ndim == 4 and array.shape[:2] == (1, 1) and array.shape[3] == 3
            if is_single and (array.shape[2] == COCO_KEYPOINTS or is_asked):
                return cls(evidence, [output], array.shape[2])
            if array.shape == (1, 6, 3 * COCO_KEYPOINTS + 5):
                return cls(evidence, [output], COCO_KEYPOINTS)
        return None

    def read(self, arrays: Arrays, frame: Frame | None, detail: Detail) -> Objects:
        rows = self.real(arrays, self.outputs[0])[0]
        if rows.ndim == 3:
            return self.people(frame, rows[..., [1, 0, 2]], rows[..., 2].max(axis=1))
        rows = rows[best_first(rows[:, -1], detail.least)]  # A box and a score end each row.
        points = rows[:, :-5].reshape(-1, COCO_KEYPOINTS, 3)
        return self.people(frame, points[..., [1, 0, 2]], rows[:, -1])


class PoseNet(Pose):
    """One person: each keypoint's hottest cell, moved by that cell's offset in pixels."""

    name = "posenet"

    @classmethod
    def fit(cls, evidence: Evidence) -> Head | None:
        shapes = [each.shape for each in evidence.arrays if evidence.picture]
        for output, shape in enumerate(shapes):
            offsets = *shape[:3], 2 * COCO_KEYPOINTS
            if shape[3:] == (COCO_KEYPOINTS,) and offsets in shapes:
                return cls(evidence, [output, shapes.index(offsets)], COCO_KEYPOINTS)
        return None

    def read(self, arrays: Arrays, frame: Frame | None, detail: Detail) -> Objects:
        heat, offsets = (self.real(arrays, each)[0] for each in self.outputs)
        (height, width, count), (across, down) = heat.shape, self.size
        joints = np.arange(count)
        rows, columns = np.divmod(heat.reshape(-1, count).argmax(axis=0), width)
        x = columns * (across - 1) / max(width - 1, 1) + offsets[rows, columns, joints + count]
        y = rows * (down - 1) / max(height - 1, 1) + offsets[rows, columns, joints]
        scores = heat[rows, columns, joints]
        if heat.min() < 0:  # They are logits.
            scores = sigmoid(scores)
        points = np.stack([x / across, y / down, scores], axis=1)
        return self.people(frame, points[None], scores.max(keepdims=True))
