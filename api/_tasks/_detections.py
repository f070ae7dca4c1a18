"""Detection boxes, from the four outputs of the operator TFLite_Detection_PostProcess.

Converters rename and reorder those outputs, and two of them have the same shape and type. So they
are told apart by following the graph back to the operator, never by their names or their values.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import numpy as np
from flatbuffers import flexbuffers

from packcall.runtime.tflite._flatbuffer import Table, root

if TYPE_CHECKING:
    from numpy.typing import NDArray

_OPERATOR = "TFLite_Detection_PostProcess"
_KEEP_VALUES = (6, 22, 53, 114)  # DEQUANTIZE, RESHAPE, CAST and QUANTIZE, in LiteRT's schema.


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
    label: str | None
    score: float
    box: Box  # In fractions of the image, as the model gave it.
    box_px: Box | None  # In the upright image file, if the input was one.


class Detector(NamedTuple):
    """The names of a detection model's outputs, and the number of classes that it knows."""

    boxes: str
    classes: str
    scores: str
    found: str
    class_count: int

    def detections(
        self, outputs: Mapping[str, NDArray[Any]], image_size: tuple[int, int] | None
    ) -> list[Detection]:
        """Everything that one run found, the best first. `outputs` are dequantised."""
        found = round(outputs[self.found].item())  # Rows beyond these are never written.
        boxes = outputs[self.boxes].reshape(-1, 4)[:found].tolist()
        classes, scores = (outputs[name].ravel().tolist() for name in (self.classes, self.scores))
        detections = []
        for (top, left, bottom, right), index, score in zip(boxes, classes, scores):
            box = Box(left, top, right, bottom)
            box_px = box.in_pixels(*image_size) if image_size else None
            detections.append(Detection(round(index), None, score, box, box_px))
        return sorted(detections, key=lambda detection: -detection.score)


def find_detector(content: bytes, outputs: list[str]) -> Detector | None:
    """The detector among the named outputs of a model, which a runtime has loaded."""
    model = root(content)
    codes = model.tables(1)
    if not any(code.text(1) == _OPERATOR for code in codes):
        return None
    for graph in model.tables(2):
        operators = [(codes[each.number(0, "I")], each) for each in graph.tables(3)]
        names = _names_as_outputs(graph, operators)
        for code, operator in operators:
            if code.text(1) == _OPERATOR:
                four = [names.get(tensor) for tensor in operator.numbers(2, "i")]
                if len(set(four) & set(outputs)) == len(four) == 4:
                    (options,) = operator.numbers(5, "s")
                    return Detector._make([*four, flexbuffers.Loads(options)["num_classes"]])
    return None


def _names_as_outputs(graph: Table, operators: list[tuple[Table, Table]]) -> dict[int, str]:
    """For each tensor whose values reach an output of the graph, that output's name."""
    tensors = graph.tables(0)
    names = {tensor: tensors[tensor].text(3) for tensor in graph.numbers(2, "i")}
    for code, operator in reversed(operators):
        if max(code.number(0, "b"), code.number(3, "i")) in _KEEP_VALUES:
            source, result = operator.numbers(1, "i")[0], operator.numbers(2, "i")[0]
            if result in names:
                names.setdefault(source, names[result])
    return names
