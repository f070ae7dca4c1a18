"""The layouts of models' outputs. To add one, write its `Head` and list it in `HEADS`."""

from __future__ import annotations

from packcall._arguments import AmbiguityError, UsageError
from packcall._heads import _detectors, _poses, _yolo
from packcall._heads._classes import Classes, Logit
from packcall._heads._head import Evidence, Head
from packcall._heads._mask import Mask

HEADS: tuple[type[Head], ...] = (
    Classes,
    Logit,
    *_yolo.HEADS,
    _detectors.Ssd,
    _detectors.Detr,
    _detectors.SigmoidDetr,
    _detectors.RtDetr,
    _detectors.YoloNas,
    _detectors.YoloV7Nms,
    Mask,
    _poses.MoveNet,
    _poses.PoseNet,
)


def check_name(name: str | None) -> None:
    if name not in (None, *(each.name for each in HEADS)):
        names = ", ".join(each.name for each in HEADS)
        raise UsageError(f"--head must be one of {names}, not {name!r}")


def fitting(evidence: Evidence) -> list[Head]:
    """Return each head that these outputs may be. If a task or a head was asked for, one must."""
    if evidence.task == "none":
        return []
    if found := _fitting(evidence):
        return found
    if evidence.labels:  # They may be all that is in the way.
        for head in _fitting(
            evidence._replace(labels=None, stated={**evidence.stated, "names": ""})
        ):
            raise ValueError(evidence.labels.misfit(head.class_count))
    if wanted := evidence.head or evidence.task:
        ports = zip(evidence.infos, evidence.arrays)
        outputs = ", ".join(f"{info.dtype} {list(array.shape)}" for info, array in ports)
        raise ValueError(
            f"the model's outputs, {outputs}, are in no form that is known for {wanted}, with its "
            "number of classes. From Python, `evaluate` takes a `decode` of your own."
        )
    return []


def only(evidence: Evidence) -> Head | None:
    """Return the one head that fits, or None. If several do, the user must choose."""
    first, *others = fitting(evidence) or [None]  # type: ignore[list-item]
    if others:
        raise AmbiguityError(
            f"the model's outputs can be read in several ways. Give --head {first.name} or "
            f"{' or '.join(each.name for each in others)}, or --task none for their values. With "
            "labelled data, `packcall recipe MODEL --data DATA` finds out."
        )
    return first


def _fitting(evidence: Evidence) -> list[Head]:
    kinds = (x for x in HEADS if evidence.head in (None, x.name) and x.serves(evidence.task))
    found = [head for kind in kinds if (head := kind.fit(evidence))]
    # A detector may also have a row of scores, or a grid, among its outputs.
    most = max((len(each.outputs) for each in found if each.task != Classes.task), default=0)
    return [x for x in found if not most or (x.task != Classes.task and len(x.outputs) == most)]
