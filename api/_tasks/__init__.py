"""What a model's outputs mean. A task is one module that recognises, decodes, draws and scores."""

from __future__ import annotations

from packcall._arguments import UsageError
from packcall._tasks._boxes import Boxes
from packcall._tasks._classes import Classes
from packcall._tasks._keypoints import Keypoints
from packcall._tasks._masks import Masks
from packcall._tasks._task import Evidence, Task

#: In the order in which they are tried. Each `name` is also a value of --task.
TASKS: tuple[type[Task], ...] = Keypoints, Boxes, Masks, Classes
NAMES = *(each.name for each in TASKS), "none"


def check_task(name: str | None) -> None:
    if name not in (None, *NAMES):
        raise UsageError(f"--task must be one of {', '.join(NAMES)}, not {name!r}")


def metrics_of(*names: str | None) -> list[str]:
    """What evaluating these tasks gives."""
    scorers = (each.scorer for each in TASKS if each.scorer and each.name in names)
    return [metric for each in scorers for metric in each.metrics]


def recognise(evidence: Evidence) -> Task | None:
    """Find what the outputs of one run are. If a task was asked for, they must be its."""
    for kind in TASKS:
        if evidence.asked in (None, kind.name) and (task := kind.recognise(evidence)):
            return task
    if evidence.asked in (None, "none"):
        return None
    found = ", ".join(
        f"{info.dtype} {list(x.shape)}" for info, x in zip(evidence.infos, evidence.arrays)
    )
    raise ValueError(
        f"the model's outputs, {found}, are in no form that is known for {evidence.asked}. From "
        "Python, `evaluate` takes a decoder and a metric of your own."
    )
