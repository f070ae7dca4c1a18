"""What a model's file says, what it found in a run, and how accurate it was on a labelled set."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Optional, Union, cast

import msgspec
import numpy as np

from packcall.results._document import Builds, Document, InputFacts, ModelFacts, Recipe
from packcall.runtime import Outputs, Placement
from packcall.runtime._model._metadata import Normalization

#: How each of the built-in metrics is written. All of them are shares.
METRIC_TITLES = {
    "top1": "top-1",
    "top5": "top-5",
    "map": "mAP",
    "map50": "mAP50",
    "map75": "mAP75",
    "mask_map": "mask mAP",
    "mask_map50": "mask mAP50",
    "keypoint_map": "keypoint mAP",
    "keypoint_map50": "keypoint mAP50",
    "miou": "mIoU",
    "pixel_accuracy": "pixel accuracy",
    "agreement": "agreement",  # With the original model, where a set has no labels.
}


class Port(msgspec.Struct, omit_defaults=True):
    name: str
    signature_name: str
    shape: tuple[int, ...]  # A dynamic size is -1.
    dtype: str
    scale: float
    zero_point: int
    normalization: Optional[Normalization] = None  # What the model's metadata states for images.


class Signature(msgspec.Struct):
    inputs: list[Port]
    outputs: list[Port]


class LabelFile(msgspec.Struct):
    file: str
    count: int
    first: list[str]


class LayerFacts(msgspec.Struct):
    name: str  # The name of its output tensor, as `extra_outputs` takes it.
    operator: str
    input_shapes: list[tuple[int, ...]]  # The shapes of its inputs, other than weights.
    output_shapes: list[tuple[int, ...]]
    macs: int


class Inspection(Document, kw_only=True):
    """What `packcall.inspect` read."""

    model: ModelFacts
    description: str  # The description that the converter wrote.
    about: dict[str, str]  # What the author wrote in the metadata.
    inputs: list[Port]
    outputs: list[Port]
    signatures: dict[str, Signature]
    parameters: Optional[int]  # This, `macs` and `weights` are None for a compiled model.
    macs: Optional[int]  # Multiply-accumulates in a run, at the shapes stored in the file.
    weights: Optional[dict[str, int]]  # The number of parameters of each type.
    layers: Optional[list[LayerFacts]]  # Only if they were asked for.
    operators: dict[str, int]
    custom_ops: list[str]
    stateful: bool
    edge_tpu: bool
    cpu_operators: dict[str, int]
    labels: list[LabelFile]
    warnings: list[str]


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
    min: Optional[float] = None  # This, `max` and `mean` leave out NaN and infinity.
    max: Optional[float] = None
    mean: Optional[float] = None
    not_finite: int = 0
    values: Optional[list[Union[float, str]]] = None  # A small output's values, flattened.
    top: Optional[list[Score]] = None  # The best classes, if the output is class scores.
    labels: Optional[str] = None  # Where the labels in `top` came from.


class Box(msgspec.Struct):
    left: float
    top: float
    right: float
    bottom: float

    def in_pixels(self, width: int, height: int) -> Box:
        """Return the part of this box, given in fractions, that lies within an image."""
        fractions = np.nan_to_num([self.left, self.top, self.right, self.bottom]).clip(0, 1)
        return Box(*np.rint(fractions * [width, height, width, height]).astype(int).tolist())


class Detection(msgspec.Struct):
    index: int
    label: Optional[str]
    score: float
    box: Box  # The box in fractions of the original picture. It may extend past the edges.
    box_px: Optional[Box]  # The box in pixels of the upright picture, if the input was a file.
    corners: Optional[list[tuple[float, float]]] = None  # An oriented box's corners, in fractions.
    mask_share: Optional[float] = None  # The share of the picture that its mask covers.


class Detections(msgspec.Struct):
    outputs: list[str]  # The names of the outputs with the boxes, classes, scores and count.
    min_score: float
    best_score: Optional[float]  # The highest score, even if it is below `min_score`.
    objects: list[Detection]
    labels: Optional[str] = None  # Where the labels came from.


class Region(msgspec.Struct):
    index: int
    label: Optional[str]
    share: float  # The share of the picture's pixels that have this class.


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
    """What `packcall.run` found.

    Attributes:
        arrays: The outputs as the model stored them, by position or name.
        classes_by_pixel: A segmenter's class at each pixel of the original, or -1 outside a crop.
        masks: For each of the detections, whether each pixel of the original is in its mask.

    The runs of a `Runs` keep none of these three, so that memory does not grow with a folder.
    """

    model: ModelFacts
    signature: Optional[str]
    engine: str
    placement: Optional[Placement] = None
    builds: Optional[Builds] = None
    recipe: Optional[Recipe] = None  # It is None unless an input was a picture.
    inputs: list[InputFacts]
    outputs: list[Output]
    task: Optional[str] = None  # The task as which the outputs were read.
    detections: Optional[Detections] = None
    mask: Optional[Mask] = None
    poses: Optional[Poses] = None
    saved: Optional[Saved] = None
    warnings: list[str]

    arrays = Outputs()
    classes_by_pixel = cast(Any, None)
    masks = cast(Any, None)


class Saved(msgspec.Struct):
    """The files that a run wrote."""

    drawing: Optional[str]  # The file or folder of `draw`.
    outputs: Optional[str]  # The archive of `output`.
    keys: list[str]  # The names of the outputs in that archive.


class Runs(Document, kw_only=True):
    """What `packcall.run` found in several files, or in each window of a long recording.

    It is a sequence of `Run`.
    """

    names: list[str]  # The name of each run's input.
    runs: list[Run]
    recipe: Optional[Recipe] = None
    skipped: list[str]  # Each input that was left out, with the reason.
    saved: Optional[Saved] = None
    warnings: list[str]

    def __len__(self) -> int:
        return len(self.runs)

    def __getitem__(self, index: int) -> Run:
        return self.runs[index]


class ClassScore(msgspec.Struct):
    index: int  # The class's index in the model's output.
    label: str
    count: int  # The number of its samples, its objects, or the pictures that it is in.
    score: float  # Its top-1, AP or IoU.


class Confusion(msgspec.Struct):
    truth: str
    predicted: str
    count: int  # The number of samples, boxes or pixels.


class Mistake(msgspec.Struct):
    sample: str
    what: str


class Threshold(msgspec.Struct):
    """How a detector does if it keeps the boxes of this score or more, at an overlap of 0.5."""

    score: float
    precision: float
    recall: float


class Attempt(msgspec.Struct):
    """One recipe that was tried on labelled data."""

    recipe: str  # The flags that set this recipe apart from the others.
    samples: int  # The number that it ran on. A clearly worse recipe is dropped early.
    merit: float  # A smooth score on those samples, which is higher for a better recipe.


class Evaluation(Document, kw_only=True):
    """What `packcall.evaluate` found. It is true unless a `min` was not shown to be met.

    Attributes:
        pictures: For each of `worst`, a function that draws it, or returns None.
    """

    task: str
    model: ModelFacts
    data: str
    board: str
    engine: str
    placement: Optional[Placement] = None
    builds: Optional[Builds] = None
    recipe: Optional[Recipe] = None  # It is None unless the samples were pictures.
    trial: list[Attempt] = []  # The recipes that were tried, if there was a trial.
    inputs: list[InputFacts]  # What the first sample became.
    samples: int  # The number of samples that were scored.
    is_subset: bool = False  # Whether `limit` left some of the set out.
    metrics: dict[str, float]
    intervals: dict[str, tuple[float, float]]  # The 95% interval of each metric.
    classes: list[ClassScore]
    confusions: list[Confusion]  # The commonest first.
    thresholds: list[Threshold] = []  # Only for a detector.
    worst: list[Mistake]
    skipped: list[str]  # Each sample, file or class that was left out, with the reason.
    notes: list[str]  # What was assumed.
    outcome: Optional[str] = None  # It is "passed", "undecided", "failed" or "incomplete".
    passed: bool
    failures: list[str]
    warnings: list[str]

    pictures = cast("Sequence[Callable[[], Any]]", ())

    def __bool__(self) -> bool:
        return self.passed


class SavedRecipe(Document, kw_only=True):
    """What `packcall.recipe` settled."""

    model: ModelFacts
    builds: Optional[Builds] = None
    recipe: Recipe
    labels: Optional[list[str]]  # The name of each class, if they are known.
    trial: list[Attempt]
    file: Optional[str]  # Where it was saved.
    warnings: list[str]
