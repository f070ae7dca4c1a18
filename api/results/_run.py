"""What one run found: class scores, detection boxes, or only a summary of each output."""

from __future__ import annotations

from typing import TYPE_CHECKING, Optional, Union

import msgspec
import numpy as np

from packcall._text import count, number
from packcall.results._document import Document, InputFacts, ModelFacts, port_text
from packcall.runtime import Outputs, Placement

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from packcall.results._screen import Screen

_SCORE_COLUMNS = ">score", ">class", "label"


class Score(msgspec.Struct):
    index: int
    label: Optional[str]
    score: float


class Output(msgspec.Struct, omit_defaults=True):
    """One output. Its numbers are dequantised; `dtype` is what the model stored them as."""

    name: str
    signature_name: str
    shape: tuple[int, ...]
    dtype: str
    scale: float
    zero_point: int
    min: Optional[float] = None  # These three leave out NaN and infinity.
    max: Optional[float] = None
    mean: Optional[float] = None
    not_finite: int = 0
    values: Optional[list[Union[float, str]]] = None  # Flattened; only for a small output.
    top: Optional[list[Score]] = None  # Only for class scores.
    labels: Optional[str] = None  # Where the labels in `top` came from.


class Box(msgspec.Struct):
    left: float
    top: float
    right: float
    bottom: float

    def in_pixels(self, width: int, height: int) -> Box:
        """The part of this box, given in fractions, that lies within an image."""
        fractions = np.nan_to_num([self.left, self.top, self.right, self.bottom]).clip(0, 1)
        return Box(*np.rint(fractions * [width, height, width, height]).astype(int).tolist())


class Detection(msgspec.Struct):
    index: int
    label: Optional[str]
    score: float
    box: Box  # In fractions of the original picture, and not clipped to it.
    box_px: Optional[Box]  # In the upright image file, if the input was one.


class Detections(msgspec.Struct):
    outputs: list[str]  # The names of those that hold the boxes, classes, scores and count.
    min_score: float
    best_score: Optional[float]  # Even if it is below `min_score`.
    objects: list[Detection]
    labels: Optional[str] = None  # Where the labels came from.


class Region(msgspec.Struct):
    index: int
    label: Optional[str]
    share: float  # Of the picture's pixels.


class Mask(msgspec.Struct):
    output: str
    classes: list[Region]  # The largest first.
    labels: Optional[str]  # Where the labels came from.


class Keypoint(msgspec.Struct):
    index: int
    label: Optional[str]
    score: float
    x: float  # In fractions of the original picture.
    y: float
    x_px: Optional[int] = None
    y_px: Optional[int] = None


class Pose(msgspec.Struct):
    keypoints: list[Keypoint]


class Poses(msgspec.Struct):
    outputs: list[str]
    min_score: float
    people: list[Pose]


class Run(Document, kw_only=True):
    """What `packcall.run` found."""

    model: ModelFacts
    signature: Optional[str]
    engine: str
    placement: Optional[Placement] = None
    inputs: list[InputFacts]
    outputs: list[Output]
    task: Optional[str] = None  # What the outputs were taken for.
    detections: Optional[Detections] = None
    mask: Optional[Mask] = None
    poses: Optional[Poses] = None
    warnings: list[str]

    @property
    def arrays(self) -> Outputs:
        """The outputs as the model stored them, by position or name. `Runs` keeps none."""
        arrays: Outputs = vars(self)["_arrays"]
        return arrays

    @property
    def classes_by_pixel(self) -> NDArray[np.int32] | None:
        """A segmenter's class at each pixel of the original, or -1 outside a crop."""
        return vars(self).get("_classes_by_pixel")

    def _summary(self) -> str:
        return f"{self.model.name}: {self._findings()}"

    def _findings(self) -> str:
        found: list[Score | Detection] = [each.top[0] for each in self.outputs if each.top]
        found += self.detections.objects if self.detections else []
        best = [f"{each.label or f'class {each.index}'} {each.score:.3g}" for each in found]
        regions = self.mask.classes if self.mask else []
        best += (f"{each.label or f'class {each.index}'} {each.share:.0%}" for each in regions)
        best += [count(len(self.poses.people), "pose")] if self.poses else []
        return ", ".join(best[:3]) or count(len(self.outputs), "output")

    def _show(self, screen: Screen) -> None:
        if self.placement:
            screen.line(("ran     ", "dim"), str(self.placement))
        for each in self.inputs:
            screen.line(("input   ", "dim"), port_text(each))
            screen.line("        ", (each.source, "dim"))
        decoded = [name for x in (self.detections, self.poses) if x for name in x.outputs]
        for output in self.outputs:
            screen.line(
                ("output  ", "dim"),
                port_text(output),
                (", dequantised" * bool(output.scale), "dim"),
            )
            if output.name not in decoded:
                _show_output(output, screen)
        if self.detections:
            _show_detections(self.detections, screen)
        if self.mask:
            screen.line()
            rows = ((f"{x.share:.1%}", str(x.index), x.label or "") for x in self.mask.classes)
            screen.table((">pixels", ">class", "label"), rows)
        if self.poses:
            _show_poses(self.poses, screen)
        _show_saved(self, screen)


class Runs(Document, kw_only=True):
    """What `packcall.run` found in a folder, or in several files. It is a sequence of `Run`."""

    names: list[str]  # Of each run's input.
    runs: list[Run]
    skipped: list[str]  # Why each other input could not be used.
    warnings: list[str]

    def __len__(self) -> int:
        return len(self.runs)

    def __getitem__(self, index: int) -> Run:
        return self.runs[index]

    def _summary(self) -> str:
        return f"{self.runs[0].model.name}: {count(len(self), 'run')}"

    def _show(self, screen: Screen) -> None:
        screen.table(("input", "found"), zip(self.names, map(Run._findings, self.runs)))
        screen.line()
        for each in self.runs[0].inputs:
            screen.line((f"The first was {each.source}.", "dim"))
        _show_saved(self, screen)


def _show_saved(result: Run | Runs, screen: Screen) -> None:
    for line in vars(result).get("_saved", ()):
        screen.line(line)


def _show_poses(poses: Poses, screen: Screen) -> None:
    screen.line()
    rows = [
        (str(person), f"{x.score:.4f}", *_place(x), x.label or str(x.index))
        for person, pose in enumerate(poses.people, 1)
        for x in pose.keypoints
    ]
    screen.table((">pose", ">score", ">x", ">y", "keypoint"), rows)
    if not rows:
        screen.line(f"No keypoint scores {poses.min_score:g} or more.")


def _place(point: Keypoint) -> tuple[str, str]:
    if point.x_px is None:
        return f"{point.x:.3f}", f"{point.y:.3f}"
    return str(point.x_px), str(point.y_px)


def _show_output(output: Output, screen: Screen) -> None:
    if output.labels:
        screen.line("        ", (f"labels from {output.labels}", "dim"))
    elif output.values is not None:
        screen.line("        ", " ".join(map(number, output.values)) or "empty")
    elif output.min is not None and output.max is not None and output.mean is not None:
        low, high, mean = map(number, (output.min, output.max, output.mean))
        screen.line(f"        min {low}, max {high}, mean {mean}")
    if output.not_finite:
        screen.line("        ", (f"NaN or infinite values: {output.not_finite}", "yellow"))
    if output.top:
        screen.line()
        screen.table(_SCORE_COLUMNS, map(_score_row, output.top), bold_first=True)
        screen.line()
    elif output.top is not None:
        screen.line("        no class scores as much as --min-score")


def _show_detections(detections: Detections, screen: Screen) -> None:
    if detections.labels:
        screen.line("        ", (f"labels from {detections.labels}", "dim"))
    screen.line()
    if not detections.objects:
        best = detections.best_score
        hint = "" if best is None else f" The best scores {best:.3f}: see --min-score."
        screen.line(f"No detection scores {detections.min_score:g} or more.{hint}")
        return
    score, index, label = _SCORE_COLUMNS
    columns = score, index, ">left", ">top", ">right", ">bottom", label
    screen.table(columns, map(_detection_row, detections.objects), bold_first=True)
    in_pixels = detections.objects[0].box_px is not None
    screen.line()
    screen.line((f"Boxes are in {'pixels' if in_pixels else 'fractions'} of the image.", "dim"))


def _score_row(each: Score | Detection) -> tuple[str, str, str]:
    return f"{each.score:.4f}", str(each.index), each.label or ""


def _detection_row(each: Detection) -> tuple[str, ...]:
    score, index, label = _score_row(each)
    box, style = (each.box_px, "d") if each.box_px else (each.box, ".3f")
    edges = (format(edge, style) for edge in (box.left, box.top, box.right, box.bottom))
    return score, index, *edges, label
