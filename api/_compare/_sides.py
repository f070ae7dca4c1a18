"""Where each side's outputs come from: a model on a board, or an archive of stored outputs."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from packcall import rpc
from packcall._compare._cases import pair
from packcall._data._archives import Archive
from packcall._data._folders import Case
from packcall._data._given import is_path
from packcall._data._inputs import Feedback, Input
from packcall._files import sha256_of
from packcall._workload import Loaded, Workload
from packcall.results._comparison import Side
from packcall.results._document import ModelFacts
from packcall.runtime import TensorInfo


def is_stored(side: object) -> bool:
    return is_path(side) and os.fspath(side).lower().endswith(".npz")  # type: ignore[call-overload]


class Running:
    """A model on its board. State is reset between inputs, unless outputs are fed back."""

    def __init__(self, workload: Workload, session: rpc.Session, inner: Sequence[str] = ()) -> None:
        self.model = workload.create(session.cpu(0), inner)
        self._workload, self._board = workload, session.board_name
        self._feedback = Feedback(self.model)
        self._first: list[Input] = []

    def outputs(self, position: int, inputs: list[Input]) -> Sequence[NDArray[Any]]:
        self._first = self._first or inputs
        if self.model.stateful and not any(each.fed_by for each in inputs):
            self.model.reset_state()
        return self._feedback.run(inputs)

    def side(self) -> Side:
        job, file, model = self._workload.job, self._workload.file, self.model
        target = model.placement.target if model.placement else "cpu"
        fed = Loaded(job, file, model, self._first).input_facts()
        return Side(file.facts, self._board, target, model.engine, job.threads, fed)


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
        """Its own, for when neither side takes inputs."""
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

    def outputs(self, position: int, inputs: list[Input]) -> Sequence[NDArray[Any]]:
        arrays = next(row for index, row in self._rows if index == position)
        return [array.reshape(info.shape) for array, info in zip(arrays, self.infos)]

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
