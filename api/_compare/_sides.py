"""The two sides of a comparison, and which of their ports correspond.

A side is a model on a board, or an archive of stored outputs.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from packcall._arguments import UsageError
from packcall._data._archives import Archive
from packcall._data._folders import Case
from packcall._data._given import suffix_of
from packcall._files import sha256_of
from packcall._inference import Inference, Prepared
from packcall._job import Job, Workload
from packcall._options import OF_A_SIDE
from packcall._options._declaring import TWIN, given_in, overlay
from packcall._places import Key, Place, places_of
from packcall.results._comparison import Side
from packcall.results._document import ModelFacts
from packcall.runtime import TensorInfo

_CLUES: list[Callable[[TensorInfo], object]] = [
    lambda info: info.signature_name or info.name,
    lambda info: info.name,
    lambda info: info.shape,
]


def is_stored(side: object) -> bool:
    return suffix_of(side) == ".npz"


def own_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords that B has of its own, under the names that A's have."""
    return given_in({name: keywords.get(name + TWIN) for name in OF_A_SIDE})


def two_sides(
    models: Sequence[Any], inputs: Any, keywords: Mapping[str, Any]
) -> tuple[list[Place], list[Workload]]:
    own = own_keywords(keywords)
    first, second = places_of([keywords.get("on"), own.get("on", keywords.get("on"))], keywords)
    if "board" in own and not isinstance(second, Key):
        raise UsageError("--board-b applies only to a key: give --on-b KEY")
    # If B has its own key, --board names one of A's.
    if isinstance(second, Key) and ("board" in own or ("on" in own and isinstance(first, Key))):
        second = dataclasses.replace(
            second, board=own.get("board", getattr(own.get("on"), "board", None))
        )
    for name, value in own.items():
        OF_A_SIDE[name].parse(name + TWIN, value)  # An error then names B's flag.
    a = Workload(Job.of(models[0], inputs, keywords, first))
    b = Workload(Job.of(models[1], inputs, overlay(OF_A_SIDE, keywords, own), second))
    if b.file.info.edge_tpu and b.job.load.processor.on_cpu:
        raise UsageError(
            f"{b.file.source.name} is compiled for the Edge TPU: give --target-b edge_tpu"
        )
    return [first, second], [a.checked(), b.checked()]


class Pairing(NamedTuple):
    """`b` is in A's order, and `positions` says where model B has each."""

    a: Sequence[TensorInfo]
    b: Sequence[TensorInfo]
    positions: list[int]
    warning: str | None


def pair_ports(a: Workload, b: Workload) -> tuple[Pairing, Pairing]:
    """Pair the inputs and the outputs from the files alone, or say why they cannot be paired."""
    (inputs_a, outputs_a), (inputs_b, outputs_b) = _ports(a), _ports(b)
    inputs, outputs = pair("input", inputs_a, inputs_b), pair("output", outputs_a, outputs_b)
    is_batch_alike = all(x.shape[:1] == y.shape[:1] for x, y in zip(inputs.a, inputs.b))
    are_final = is_batch_alike and not a.job.load.shape
    for ours, theirs in zip(outputs.a, outputs.b):
        # A file may leave an output's shape empty, to be found by a run.
        known = all(info.shape and -1 not in info.shape for info in (ours, theirs))
        if known and are_final and not alike(ours.shape, theirs.shape):
            raise ValueError(
                f"the outputs cannot be compared: A gives {ours}, and B gives {theirs}."
            )
    return inputs, outputs


def alike(a: Sequence[int], b: Sequence[int]) -> bool:
    """Return whether two shapes differ only in sizes of 1, or in where their channels are."""
    return _axes(a, b) is not None


def aligned(array: NDArray[Any], shape: Sequence[int]) -> NDArray[Any]:
    """Lay an array out in a shape that is alike."""
    return np.ascontiguousarray(array.transpose(_axes(array.shape, shape))).reshape(shape)


def _axes(shape: Sequence[int], wanted: Sequence[int]) -> Sequence[int] | None:
    orders: list[Sequence[int]] = [range(len(shape))]
    if len(shape) == len(wanted) == 4:
        orders += (0, 2, 3, 1), (0, 3, 1, 2)
    sizes = [size for size in wanted if size != 1]
    return next((x for x in orders if [shape[i] for i in x if shape[i] != 1] == sizes), None)


def _ports(workload: Workload) -> tuple[Sequence[TensorInfo], Sequence[TensorInfo]]:
    ports, name = workload.ports, workload.file.facts.name
    for port in *ports.inputs, *ports.outputs:
        if isinstance(port.dtype, str) or port.dtype.kind not in "biuf":
            raise ValueError(f"only real numbers can be compared, and {name} has {port}.")
    return ports.inputs, ports.outputs


def pair(noun: str, a: Sequence[TensorInfo], b: Sequence[TensorInfo]) -> Pairing:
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
    warning = (
        f"Neither names nor shapes tell which {noun}s correspond, so they are paired in order."
    )
    return Pairing(a, b, list(range(len(a))), warning if len(a) > 1 else None)


class Stored:
    """The outputs of `run --output`, or of a training framework, with a row for each case."""

    def __init__(self, path: Any) -> None:
        self._archive = Archive(os.fspath(path))
        arrays = self._archive.arrays.values()
        self.infos = [each for each in arrays if each.dtype.kind in "biuf"]
        self.warnings: list[str] = []
        if not self.infos:
            raise ValueError(f"{path} holds no arrays of numbers")

    def cases(self) -> list[Case]:
        """Return its own cases, for when neither side takes inputs."""
        firsts = {each.shape[:1] for each in self.infos}
        count = max(self.infos[0].shape[:1], default=1) if len(firsts) == 1 else 1
        return [Case(name) for name in self._names() or (f"row {i}" for i in range(count))]

    def match(self, cases: Sequence[Case], like: Sequence[TensorInfo] | None) -> None:
        """Check that it has a row for each case, and put its arrays in the order of `like`."""
        path, count = self._archive.path, len(cases)
        ours, theirs = (
            [Path(x).name for x in each] for each in (self._names(), (c.name for c in cases))
        )
        if ours and ours != theirs and sorted(ours) == sorted(theirs):
            raise ValueError(f"{path} has these inputs in another order, from {ours[0]}")
        for stored, given in zip(ours, theirs):
            if Path(stored).stem != Path(given).stem and Path(stored).suffix and Path(given).suffix:
                self.warnings.append(f"{path} was made from other files: {stored}, not {given}.")
                break
        for position, info in enumerate(self.infos):
            if info.shape[:1] != (count,) and (count > 1 or len(ours) > 1):
                raise ValueError(
                    f"{path} has {info}, which is not a row for each of {count} inputs"
                )
            if info.shape[:1] == (count,):
                self.infos[position] = info._replace(shape=info.shape[1:])
        if like:
            batched = [
                x._replace(shape=(1, *x.shape)) if (1, *x.shape) in [y.shape for y in like] else x
                for x in self.infos
            ]
            pairing = pair("output", like, batched)
            self.infos = list(map(self._scaled, like, pairing.b))
            self.warnings += filter(None, [pairing.warning])
        self._rows = enumerate(zip(*(self._archive.rows(each.name, count) for each in self.infos)))

    def infer(self, prepared: Iterable[Prepared]) -> Iterator[Inference]:
        for each in prepared:
            arrays = next(row for index, row in self._rows if index == each.position)
            yield Inference(*each, [x.reshape(info.shape) for x, info in zip(arrays, self.infos)])

    def side(self) -> Side:
        path = Path(self._archive.path)
        facts = ModelFacts(path.name, path.stat().st_size, sha256_of(path), "")
        return Side(facts, "", "stored", "", 0, [])

    def _names(self) -> list[str]:
        names = self._archive.arrays.get("samples")
        if not (names and names.dtype.kind == "U" and len(names.shape) == 1):
            return []
        return list(map(str, self._archive.rows("samples", names.shape[0])))

    def _scaled(self, model: TensorInfo, info: TensorInfo) -> TensorInfo:
        if info.scale or info.dtype.kind == "f" or not (model.scale or model.dtype.kind == "f"):
            return info
        if info.dtype != model.dtype:
            raise ValueError(
                f"{self._archive.path} has {info} with no scale. Save it as real numbers."
            )
        self.warnings.append(
            f"{self._archive.path} gives no scale for {info}, so the model's is used."
        )
        return info._replace(scale=model.scale, zero_point=model.zero_point)
