"""Which input or output of model B stands for each of model A's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from packcall._job import Job
from packcall.runtime.tflite import TensorInfo

_CLUES: list[Callable[[TensorInfo], object]] = [
    lambda info: info.signature_name or info.name,
    lambda info: info.name,
    lambda info: info.shape,
]


class Pairing(NamedTuple):
    """`b` is in A's order, and `positions` says where model B has each."""

    a: Sequence[TensorInfo]
    b: Sequence[TensorInfo]
    positions: list[int]
    doubt: str | None


def pair_ports(a: Job, b: Job) -> tuple[Pairing, Pairing]:
    """Pair the inputs and the outputs from the files alone, or say why they cannot be paired."""
    (inputs_a, outputs_a), (inputs_b, outputs_b) = _ports(a), _ports(b)
    inputs, outputs = _pair("input", inputs_a, inputs_b), _pair("output", outputs_a, outputs_b)
    for ours, theirs in zip(outputs.a, outputs.b):
        # A file may leave an output's shape empty, to be found by a run.
        known = all(info.shape and -1 not in info.shape for info in (ours, theirs))
        if known and not a.shapes and squeezed(ours.shape) != squeezed(theirs.shape):
            raise ValueError(
                f"the outputs cannot be compared: A gives {ours}, and B gives {theirs}."
            )
    return inputs, outputs


def squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _ports(job: Job) -> tuple[Sequence[TensorInfo], Sequence[TensorInfo]]:
    info, name = job.file.info, job.file.facts.name
    ports = info if job.signature is None else info.signatures.get(job.signature)
    if ports is None:
        keys = ", ".join(map(repr, info.signatures)) or "none"
        raise ValueError(f"{name} has no signature {job.signature!r}. It has {keys}.")
    for port in *ports.inputs, *ports.outputs:
        if isinstance(port.dtype, str) or port.dtype.kind not in "biuf":
            raise ValueError(f"only real numbers can be compared, and {name} has {port}.")
    return ports.inputs, ports.outputs


def _pair(noun: str, a: Sequence[TensorInfo], b: Sequence[TensorInfo]) -> Pairing:
    if len(a) != len(b):
        ours, theirs = (", ".join(map(str, side)) or "none" for side in (a, b))
        raise ValueError(
            f"the models cannot be compared, as they have {len(a)} and {len(b)} {noun}s. "
            f"A has {ours}. B has {theirs}."
        )
    for clue in _CLUES:
        wanted, found = list(map(clue, a)), list(map(clue, b))
        if len(set(wanted)) == len(a) and set(wanted) == set(found):
            positions = list(map(found.index, wanted))
            return Pairing(a, [b[position] for position in positions], positions, None)
    doubt = f"Neither names nor shapes tell which {noun}s correspond, so they are paired in order."
    return Pairing(a, b, list(range(len(a))), doubt if len(a) > 1 else None)
