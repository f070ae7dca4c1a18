"""What is done with a head's predictions. A task describes, draws, compares and scores them."""

from __future__ import annotations

from packcall._data._samples import CLASSES, MASKS, OBJECTS, Dataset
from packcall._heads._head import KEYPOINTS, Head
from packcall._tasks._classification import Classification
from packcall._tasks._detection import Detection, Keypoints
from packcall._tasks._segmentation import Segmentation
from packcall._tasks._task import Task

_TASKS: dict[str, type[Task]] = {
    CLASSES: Classification,
    OBJECTS: Detection,
    KEYPOINTS: Keypoints,
    MASKS: Segmentation,
}


def task_of(head: Head) -> Task:
    return _TASKS[head.task](head)


def metrics_of(dataset: Dataset) -> list[str]:
    """Return every metric that a model could be given on a set."""
    return _TASKS[dataset.task].metrics_for(dataset.shapes)
