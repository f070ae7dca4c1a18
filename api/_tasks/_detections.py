"""Detection boxes, from the four outputs of an operator that has decoded and sorted them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from packcall.results._run import Box, Detection
from packcall.runtime import TensorInfo
from packcall.runtime._model._metadata import Detector, Metadata

if TYPE_CHECKING:
    from numpy.typing import NDArray


def find_detector(metadata: Metadata, outputs: Sequence[TensorInfo]) -> Detector | None:
    names = {each.name for each in outputs}
    return next((each for each in metadata.detectors if names.issuperset(each[:4])), None)


def detections(
    detector: Detector, outputs: Mapping[str, NDArray[Any]], image_size: tuple[int, int] | None
) -> list[Detection]:
    """Everything that one run found, the best first. `outputs` are dequantised."""
    boxes = outputs[detector.boxes].reshape(-1, 4).tolist()
    classes, scores = (outputs[name].ravel() for name in (detector.classes, detector.scores))
    # No row is written beyond the count, nor for more classes of a box than there are.
    rows = range(min(round(outputs[detector.found].item()) * detector.rows_per_box, len(boxes)))
    found = []
    for row in rows:
        if row % detector.rows_per_box < detector.class_count:
            top, left, bottom, right = boxes[row]
            box = Box(left, top, right, bottom)
            box_px = box.in_pixels(*image_size) if image_size else None
            found.append(
                Detection(round(classes[row].item()), None, scores[row].item(), box, box_px)
            )
    return sorted(found, key=lambda detection: -detection.score)
