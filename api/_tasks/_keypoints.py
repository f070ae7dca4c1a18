"""Keypoints, as MoveNet, PoseNet and YOLO's pose models give them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from packcall._data._preparation import Frame
from packcall._tasks import _task
from packcall._tasks._boxes import YoloHead, suppress
from packcall._tasks._task import Agreement, Disagreement, Evidence, Task
from packcall.results._run import Keypoint, Pose, Poses, Run

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from PIL.Image import Image

    from packcall._tasks._task import Arrays

MIN_SCORE = 0.3

_JOINTS = "eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle"
_NAMES = ["nose", *(f"{side} {joint}" for joint in _JOINTS for side in ("left", "right"))]
_COUNT = len(_NAMES)
_BONES = [
    (5, 6),
    (11, 12),
    *((a + s, b + s) for s in (0, 1) for a, b in [(5, 7), (7, 9), (5, 11), (11, 13), (13, 15)]),
]
_NEAR = 0.03  # Of the picture's side.


class Keypoints(Task):
    """Its prediction is poses x keypoints x (x, y, score), in fractions of the original."""

    name = "keypoints"
    measure = f"of the keypoints lie within {_NEAR:.0%} of the picture's side"

    def __init__(
        self,
        evidence: Evidence,
        outputs: list[int],
        in_input: Callable[..., NDArray[Any]],
        count: int,
    ) -> None:
        super().__init__(evidence, outputs, count)
        self._in_input = in_input
        self.names = self.names or (dict(enumerate(_NAMES)) if count == _COUNT else {})

    @classmethod
    def recognise(cls, evidence: Evidence) -> Task | None:
        if not (image := evidence.image):
            return None
        shapes = [each.shape for each in evidence.arrays]
        for i, shape in enumerate(shapes):
            is_single = len(shape) == 4 and shape[:2] == (1, 1) and shape[3] == 3
            if is_single and (shape[2] == _COUNT or evidence.asked):
                return cls(evidence, [i], lambda x: x[0][..., [1, 0, 2]], shape[2])
            if shape == (1, 6, 3 * _COUNT + 5):
                return cls(evidence, [i], _multipose, _COUNT)
            if (
                len(shape) == 4
                and shape[3] == _COUNT
                and (offsets := (*shape[:3], 2 * _COUNT)) in shapes
            ):
                return cls(
                    evidence, [i, shapes.index(offsets)], lambda *x: _posenet(image, *x), _COUNT
                )
        head = YoloHead.find(evidence)
        if head and head.kind == "v8" and head.columns > 5 and (head.columns - 5) % 3 == 0:
            said = evidence.packed.ultralytics_task
            is_usual = head.columns == 5 + 3 * _COUNT and not (
                said or evidence.label_files(head.output)
            )
            if evidence.asked or said == "pose" or is_usual:
                return cls(
                    evidence._replace(labels=None),
                    [head.output],
                    lambda x: _yolo(head, x),
                    (head.columns - 5) // 3,
                )
        return None

    def decode(self, arrays: Arrays, frame: Frame | None) -> NDArray[Any]:
        poses = self._in_input(*self.real(arrays)).astype(np.float64)
        if frame:
            poses[..., :2] = frame.to_original(poses[..., :2])
        return poses

    def describe(
        self, run: Run, arrays: Arrays, frame: Frame | None, top: int | None, floor: float | None
    ) -> None:
        floor = MIN_SCORE if floor is None else floor
        poses = [
            Pose(
                [
                    Keypoint(
                        i,
                        self.names.get(i),
                        score,
                        x,
                        y,
                        *(
                            (round(x * frame.width), round(y * frame.height))
                            if frame
                            else (None, None)
                        ),
                    )
                    for i, (x, y, score) in enumerate(np.nan_to_num(pose).tolist())
                    if score >= floor
                ]
            )
            for pose in self.decode(arrays, frame)[:top]
        ]
        sources = [self.evidence.infos[each].name for each in self.outputs]
        run.poses = Poses(sources, floor, [each for each in poses if each.keypoints])

    def draw(self, image: Image, prediction: Any, floor: float | None = None) -> Image:
        from PIL import ImageDraw

        pen, width = ImageDraw.Draw(image), _task.pen_width(image)
        for number, pose in enumerate(prediction):
            shown = pose[:, 2] >= (MIN_SCORE if floor is None else floor)
            points = pose[:, :2] * image.size
            for a, b in _BONES if len(pose) == _COUNT else ():
                if shown[a] and shown[b]:
                    pen.line([*points[a], *points[b]], _task.colour(number), width)
            for point in points[shown]:
                pen.ellipse(
                    [*(point - 1.5 * width), *(point + 1.5 * width)], "white", _task.colour(number)
                )
        return image

    def compare(self, a: Any, b: Any) -> Agreement:
        """Each pose is held against the nearest of the other side's that is still free."""
        same, found, free = 0, [], list(b)
        nobody = np.full((self.class_count, 3), np.nan)
        pairs = []
        for pose in a:
            gaps = [np.linalg.norm(pose[:, :2] - other[:, :2], axis=1).mean() for other in free]
            pairs.append((pose, free.pop(int(np.argmin(gaps))) if free else nobody))
        for ours, theirs in [*pairs, *((nobody, each) for each in free)]:
            for i in (np.fmax(ours[:, 2], theirs[:, 2]) >= MIN_SCORE).nonzero()[0].tolist():
                if np.linalg.norm(ours[i, :2] - theirs[i, :2]) <= _NEAR:
                    same += 1
                else:
                    places = (
                        "" if x is nobody else "{:.3f} {:.3f}".format(*x[i]) for x in (ours, theirs)
                    )
                    found.append(Disagreement(self.called(i), *places))
        return Agreement(same, same + len(found), found)


def _multipose(output: NDArray[Any]) -> NDArray[Any]:
    """Each row is y, x and a score for each keypoint, a box, and the person's score."""
    people = output[0][output[0, :, -1] >= MIN_SCORE]
    return people[:, : 3 * _COUNT].reshape(-1, _COUNT, 3)[..., [1, 0, 2]]  # type: ignore[no-any-return]


def _posenet(image: tuple[int, int], heat: NDArray[Any], offsets: NDArray[Any]) -> NDArray[Any]:
    """One person: each keypoint's hottest cell, moved by that cell's offset in pixels."""
    _, height, width, count = heat.shape
    joints = np.arange(count)
    rows, columns = np.divmod(heat[0].reshape(-1, count).argmax(axis=0), width)
    x = columns * (image[0] - 1) / max(width - 1, 1) + offsets[0, rows, columns, joints + count]
    y = rows * (image[1] - 1) / max(height - 1, 1) + offsets[0, rows, columns, joints]
    scores = heat[0, rows, columns, joints]
    if heat.min() < 0:  # They are logits.
        scores = (1 + np.tanh(scores / 2)) / 2
    return np.stack([x / image[0], y / image[1], scores], axis=1)[None]


def _yolo(head: YoloHead, output: NDArray[Any]) -> NDArray[Any]:
    rows, boxes = head.rows(output)
    scores = np.where(rows[:, 4] >= MIN_SCORE, rows[:, 4], 0)
    poses = rows[suppress(boxes, np.zeros(len(rows)), scores), 5:].reshape(
        -1, (head.columns - 5) // 3, 3
    )
    if poses[..., :2].max(initial=0) > 4:  # Some exports leave these in pixels, even if not boxes.
        poses[..., :2] /= head.image
    return poses
