"""Detection, with or without masks, keypoints and angles. Predictions and truths are `Objects`."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from packcall._arguments import import_optional
from packcall._data._images import Frame
from packcall._data._objects import Objects, annotations_of
from packcall._data._samples import Dataset, read_label
from packcall._heads._head import Detail
from packcall._heads._poses import COCO_KEYPOINTS, Pose
from packcall._options import Scoring
from packcall._tasks import _coco
from packcall._tasks._drawing import colour, pen_width, tint, write_on
from packcall._tasks._task import Agreement, Disagreement, Scorer, Scores, Task, Truth, Verdict
from packcall.results import _findings
from packcall.runtime._steps import NO_CLASS

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from PIL.Image import Image

    from packcall._heads._head import Arrays

_SAME_BOX = 0.5
_SCORE_SLACK = 0.1  # A box that only just misses the least score on one side is no disagreement.
_NEAR = 0.03  # Of the picture's side.
_JOINTS = "eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle"
_COCO_NAMES = ["nose", *(f"{side} {joint}" for joint in _JOINTS for side in ("left", "right"))]
_LIMBS = (5, 7), (7, 9), (5, 11), (11, 13), (13, 15)
_BONES = [(5, 6), (11, 12), *((a + side, b + side) for side in (0, 1) for a, b in _LIMBS)]


class _ObjectTruth(Truth):
    def __init__(self, task: Task, dataset: Dataset, options: Scoring) -> None:
        super().__init__(task, dataset, options)
        self.shapes = task.head.shapes & dataset.shapes
        for shape in sorted(task.head.shapes - dataset.shapes):
            if isinstance(task.head, Pose):
                raise ValueError(f"the model finds keypoints, and {dataset.name} has none")
            self.notes.append(f"Only upright boxes are scored, as the objects lack {shape}.")
        if "masks" in self.shapes:
            import_optional("pycocotools.mask", "Scoring masks", "eval")

    def of(self, label: Any, frame: Frame | None) -> Objects:
        if frame is None:
            raise ValueError("objects can be scored only in a picture")
        marked = annotations_of(read_label(label))
        indices = [self.classes.index(each.label) for each in marked.objects]
        self.unmatched.update(x.label for x, i in zip(marked.objects, indices) if i is None)
        kept = [(x, i) for x, i in zip(marked.objects, indices) if i is not None and i != NO_CLASS]
        chosen = marked._replace(objects=[each for each, _ in kept])
        return chosen.in_frame(frame, [index for _, index in kept], self.shapes)


class _MeanAveragePrecision(Scorer):
    def __init__(self, task: Task, truth: Truth) -> None:
        super().__init__(task, truth)
        assert isinstance(truth, _ObjectTruth)
        self._tallies = {} if isinstance(task.head, Pose) else {"": _coco.AveragePrecision(100)}
        if "masks" in truth.shapes:
            self._tallies["mask_"] = _coco.AveragePrecision(100)
        if "keypoints" in truth.shapes:
            self._tallies["keypoint_"] = _coco.AveragePrecision(20)

    def add(self, prediction: Any, truth: Any) -> Verdict:
        measures = {
            "": _coco.box_overlaps,
            "mask_": _coco.mask_overlaps,
            "keypoint_": _coco.keypoint_overlaps,
        }
        overlaps = {kind: measures[kind](prediction, truth) for kind in self._tallies}
        verdicts = [
            tally.add(prediction, truth, overlaps[kind], _ignored(truth, kind))
            for kind, tally in self._tallies.items()
        ]
        first = next(iter(overlaps))
        return self._judge(prediction, truth, overlaps[first], verdicts[0], _ignored(truth, first))

    def _judge(
        self,
        found: Objects,
        truth: Objects,
        overlaps: NDArray[Any],
        verdicts: NDArray[Any],
        is_ignored: NDArray[np.bool_],
    ) -> Verdict:
        """The merit is an F1 in which each detection counts as much as it scores and overlaps."""
        is_sure, objects = found.scores >= Detection.min_score, int((~is_ignored).sum())
        is_hit, is_counted = verdicts["hits"] & 1 > 0, verdicts["ignored"] & 1 == 0
        for said, row in zip(found.classes[is_sure].tolist(), overlaps[is_sure]):
            if row.max(initial=0) >= _SAME_BOX:
                self.pairs[int(truth.classes[row.argmax()]), said] += 1
        quality = np.nan_to_num(overlaps[is_hit]).max(axis=1, initial=0) @ found.scores[is_hit]
        merit = 2 * quality / (objects + found.scores[is_counted].sum() + 1e-9)
        missed, false = objects - (is_sure & is_hit).sum(), (is_sure & is_counted & ~is_hit).sum()
        fault = f"{missed} missed and {false} false, scoring {Detection.min_score:g} or more"
        return Verdict(float(merit), float(missed + false), fault)

    def scores(self) -> Scores:
        first = next(iter(self._tallies.values()))
        if not len(first.objects):
            causes = self.truth.left_out(self.task.unit)[:1]
            raise ValueError(": ".join(["the data set has no object to find", *causes]))
        scores = Scores({}, {}, [], first.thresholds())
        for kind, tally in self._tallies.items():
            classes, precisions = tally.by_class()
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", RuntimeWarning)  # A round may have no object.
                means = np.nanmean(precisions, axis=0)
            by_name = {"map": means.mean(axis=0), "map50": means[0]}
            for name, rounds in (by_name if kind else {**by_name, "map75": means[5]}).items():
                scores.metrics[kind + name] = float(rounds[0])
                scores.intervals[kind + name] = tally.interval(rounds)
            if tally is first:
                counts, called = np.bincount(tally.objects[:, 0]), self.task.called
                scores.classes.extend(
                    _findings.ClassScore(i, called(i), int(counts[i]), float(each[:, 0].mean()))
                    for i, each in zip(classes.tolist(), precisions)
                )
        return scores

    def weighted(self, weights: NDArray[Any]) -> dict[str, NDArray[Any]]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # A row may have no object.
            return {
                f"{kind}map": np.nanmean(tally.weighted(weights)[1], axis=(0, 1))
                for kind, tally in self._tallies.items()
            }

    def is_above_chance(self) -> bool:
        _, precisions = next(iter(self._tallies.values())).by_class(rounds=0)
        return bool(precisions.size and precisions[:, 0].mean() >= 0.05)


def _ignored(truth: Objects, kind: str) -> NDArray[np.bool_]:
    """An object that lacks the shape that is being scored can be neither found nor missed."""
    assert truth.is_ignored is not None
    if kind == "keypoint_" and truth.keypoints is not None:
        return truth.is_ignored | ~(truth.keypoints[..., 2] > 0).any(axis=1)
    return truth.is_ignored


class Detection(Task):
    truth, scorer, unit = _ObjectTruth, _MeanAveragePrecision, "object"
    measure = f"of the boxes have one of their class that overlaps by {_SAME_BOX:g}"
    min_score = 0.4

    @staticmethod
    def metrics_for(shapes: frozenset[str]) -> list[str]:
        kinds = [each for each in ("mask", "keypoint") if f"{each}s" in shapes]
        return ["map", "map50", "map75", *(f"{x}_{y}" for x in kinds for y in ("map", "map50"))]

    def describe(
        self,
        run: _findings.Run,
        arrays: Arrays,
        frame: Frame | None,
        top: int | None,
        floor: float | None,
    ) -> Any:
        floor = self.min_score if floor is None else floor
        found: Objects = self.head.decode(arrays, frame, Detail(min(floor, Detail().least)))
        shown = found.take(np.flatnonzero(found.scores >= floor)[:top])
        best = float(found.scores[0]) if len(found.scores) else None
        outputs = [self.head.evidence.infos[each].name for each in sorted(self.head.outputs)]
        objects = [self._detection(shown, each, frame) for each in range(len(shown.scores))]
        run.detections = _findings.Detections(outputs, floor, best, objects, self.labels_source)
        if shown.masks is not None:
            run.masks = np.array([each().whole(shown.size) for each in shown.masks], bool)
        return shown

    def _detection(self, found: Objects, i: int, frame: Frame | None) -> _findings.Detection:
        box = _findings.Box(*(found.boxes[i] / np.tile(found.size, 2)).tolist())
        index = int(found.classes[i])
        box_px = box.in_pixels(*frame.size) if frame else None
        one = _findings.Detection(index, self.names.get(index), float(found.scores[i]), box, box_px)
        if found.corners is not None:
            one.corners = [(x, y) for x, y in (found.corners[i] / found.size).tolist()]
        if found.masks is not None:
            one.mask_share = found.masks[i]().area / (found.size[0] * found.size[1])
        return one

    def draw(self, image: Image, prediction: Any, floor: float | None = None) -> Image:
        from PIL import ImageDraw

        is_truth = prediction.is_crowd is not None
        shown = prediction.take(prediction.scores >= (self.min_score if floor is None else floor))
        scale, pen = np.divide(image.size, shown.size), ImageDraw.Draw(image)
        for i in reversed(range(len(shown.scores))):
            index = int(shown.classes[i])
            if shown.masks is not None:
                tint(image, shown.masks[i]().whole(shown.size), index)
            (left, top), (right, bottom) = (
                np.nan_to_num(shown.boxes[i]).reshape(2, 2).clip(0, shown.size) * scale
            )
            corners = [(left, top), (right, top), (right, bottom), (left, bottom)]
            if shown.corners is not None:
                corners = list(map(tuple, np.nan_to_num(shown.corners[i]) * scale))
            pen.line([*corners, corners[0]], colour(index), pen_width(image), "curve")
            caption = self.called(index)
            if not is_truth:
                caption += f" {shown.scores[i]:.2f}"
            elif shown.is_crowd[i]:
                caption += " crowd"
            write_on(image, *min(corners, key=sum), caption, index)
        if shown.keypoints is not None:
            _draw_keypoints(image, shown.keypoints * [*scale, 1], Keypoints.min_score)
        return image

    def compare(self, a: Any, b: Any) -> Agreement:
        """With masks, both the boxes and the masks must overlap."""
        a, b = (each.take(each.scores >= self.min_score - _SCORE_SLACK) for each in (a, b))
        b = b._replace(boxes=b.boxes * np.tile(np.divide(a.size, b.size), 2))
        b = b._replace(boxes=b.boxes.clip(0, np.tile(a.size, 2)))
        overlaps = np.nan_to_num(_coco.box_overlaps(a, b)) * (a.classes[:, None] == b.classes)
        if a.masks is not None and b.masks is not None and a.size == b.size:
            overlaps = np.minimum(overlaps, _coco.mask_overlaps(a, b))
        pairs = {}
        for i in range(len(a.boxes)) if len(b.boxes) else ():
            if overlaps[i, (j := int(overlaps[i].argmax()))] >= _SAME_BOX:
                pairs[i], overlaps[:, j] = j, 0
        same = sum(max(a.scores[i], b.scores[j]) >= self.min_score for i, j in pairs.items())
        found = [Disagreement("box only in A", x, "") for x in self._others(a, list(pairs))]
        found += [Disagreement("box only in B", "", x) for x in self._others(b, [*pairs.values()])]
        return Agreement(float(2 * same), float(2 * same + len(found)), found)

    def _others(self, found: Objects, matched: Sequence[int]) -> list[str]:
        rows = zip(found.boxes / np.tile(found.size, 2), found.classes.tolist(), found.scores)
        return [
            f"{self.called(index)} {score:.2f} at {' '.join(f'{edge:.3f}' for edge in box)}"
            for i, (box, index, score) in enumerate(rows)
            if i not in matched and score >= self.min_score
        ]


class Keypoints(Detection):
    measure = f"of the keypoints lie within {_NEAR:.0%} of the picture's side"
    min_score = 0.3

    def describe(
        self,
        run: _findings.Run,
        arrays: Arrays,
        frame: Frame | None,
        top: int | None,
        floor: float | None,
    ) -> Any:
        shown = super().describe(run, arrays, frame, top, floor)
        assert run.detections
        floor, people = run.detections.min_score, []
        for pose in np.nan_to_num(shown.keypoints).tolist():
            names, (width, height) = self._keypoint_names(len(pose)), shown.size
            points = [
                _findings.Keypoint(
                    *(i, names.get(i), score, x / width, y / height),
                    *((round(x), round(y)) if frame else (None, None)),
                )
                for i, (x, y, score) in enumerate(pose)
                if score >= floor
            ]
            people += [_findings.Pose(points)] if points else []
        run.poses = _findings.Poses(run.detections.outputs, floor, people)
        if isinstance(self.head, Pose):
            run.detections = None
        return shown

    def draw(self, image: Image, prediction: Any, floor: float | None = None) -> Image:
        if not isinstance(self.head, Pose):
            return super().draw(image, prediction, floor)
        floor = self.min_score if floor is None else floor
        points = prediction.keypoints[prediction.scores >= floor]
        _draw_keypoints(image, points * [*np.divide(image.size, prediction.size), 1], floor)
        return image

    def compare(self, a: Any, b: Any) -> Agreement:
        """Each pose is held against the other side's nearest of its class that is still free.

        If the model gives boxes too, the worse of the two agreements counts.
        """
        points = self._compare_keypoints(a, b)
        if isinstance(self.head, Pose):
            return points
        boxes = super().compare(a, b)
        worse = min(points, boxes, key=lambda each: each.same / each.total if each.total else 1)
        return Agreement(worse.same, worse.total, [*boxes.disagreements, *points.disagreements])

    def _compare_keypoints(self, a: Any, b: Any) -> Agreement:
        a, b = (each.take(each.scores >= self.min_score) for each in (a, b))
        ours, theirs = (each.keypoints / [*each.size, 1] for each in (a, b))
        nobody, free = np.full(ours.shape[1:], np.nan), list(range(len(theirs)))
        pairs = []
        for pose, index in zip(ours, a.classes):
            gaps = {
                j: np.abs(pose - theirs[j])[:, :2].mean() for j in free if b.classes[j] == index
            }
            nearest = min(gaps, key=gaps.__getitem__, default=None)
            free = [each for each in free if each != nearest]
            pairs.append((pose, nobody if nearest is None else theirs[nearest]))
        same, found, names = 0, [], self._keypoint_names(len(nobody))
        for one, other in [*pairs, *((nobody, theirs[each]) for each in free)]:
            for i in np.flatnonzero(np.fmax(one[:, 2], other[:, 2]) >= self.min_score).tolist():
                is_seen = min(one[i, 2], other[i, 2]) >= self.min_score - _SCORE_SLACK
                if is_seen and np.linalg.norm(one[i, :2] - other[i, :2]) <= _NEAR:
                    same += 1
                else:
                    places = (
                        "" if x is nobody else "{:.3f} {:.3f}".format(*x[i]) for x in (one, other)
                    )
                    found.append(Disagreement(names.get(i, f"keypoint {i}"), *places))
        return Agreement(same, same + len(found), found)

    def _keypoint_names(self, count: int) -> dict[int, str]:
        if isinstance(self.head, Pose) and self.head.keypoint_naming:
            return self.head.keypoint_naming.names
        return dict(enumerate(_COCO_NAMES)) if count == COCO_KEYPOINTS else {}


def _draw_keypoints(image: Image, poses: NDArray[Any], floor: float) -> None:
    from PIL import ImageDraw

    pen, width = ImageDraw.Draw(image), pen_width(image)
    for number, pose in enumerate(np.nan_to_num(poses)):
        points, is_shown = pose[:, :2], pose[:, 2] >= floor
        for a, b in _BONES if len(pose) == COCO_KEYPOINTS else ():
            if is_shown[a] and is_shown[b]:
                pen.line([*points[a], *points[b]], colour(number), width)
        for i in np.flatnonzero(is_shown).tolist():
            pen.ellipse([*(points[i] - 2 * width), *(points[i] + 2 * width)], colour(i), "white")
