"""The two sides of a comparison, which of their ports correspond, and the inputs that they get.

Each case gives both models the same real numbers. It is made again for each side, so a folder of
any size needs the memory of one file.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from packcall import _board
from packcall._arguments import StrPath, UsageError, take
from packcall._data._folders import Case
from packcall._data._images import real_range
from packcall._data._inputs import Input, load_inputs, random_inputs
from packcall._job import LOADING, job_from
from packcall._tasks._outputs import real_values
from packcall._workload import Workload
from packcall.runtime import TensorInfo

#: The keywords of which B can have its own, with `_b` added.
OF_EACH_SIDE = (
    *("on", "board", "target", "delegate", "delegate_option", "threads", "engine"),
    *("mean", "std", "resize", "bgr"),
)
KEYWORDS = *_board.KEYWORDS, *LOADING, *(f"{name}_b" for name in OF_EACH_SIDE)

_NOTABLE_SHARE = 0.02  # Of an input's range.
_CLUES: list[Callable[[TensorInfo], object]] = [
    lambda info: info.signature_name or info.name,
    lambda info: info.name,
    lambda info: info.shape,
]


def two_sides(
    a: StrPath | bytes, b: StrPath | bytes, inputs: Any, options: dict[str, Any]
) -> tuple[list[_board.Place], tuple[Workload, Workload]]:
    given = take(options, [f"{name}_b" for name in OF_EACH_SIDE])
    own = {name.removesuffix("_b"): value for name, value in given.items()}
    if "target" in own or "delegate" in own:
        own = {"target": None, "delegate": None, "delegate_option": None, **own}
    on = options.pop("on", None)
    places = _board.places([on, own.get("on", on)], take(options, _board.KEYWORDS))
    first, second = places
    is_key = [isinstance(each, _board.Board) and each._kind == "key" for each in places]
    if "board" in own and not is_key[1]:
        raise UsageError("--board-b applies only to a key: give --on-b KEY")
    # If B has its own key, --board names one of A's.
    if isinstance(second, _board.Board) and ("board" in own or ("on" in own and all(is_key))):
        kept = getattr(own.get("on"), "board", None)
        places[1] = second = second._with(board=own.get("board", kept))
    take(own, ["on", "board"])
    jobs = job_from(a, inputs, first, options), job_from(b, inputs, second, {**options, **own})
    workloads = Workload(jobs[0]), Workload(jobs[1])
    if workloads[1].file.info.edge_tpu and jobs[1]._target().on_cpu:
        name = workloads[1].file.source.name
        raise UsageError(f"{name} is compiled for the Edge TPU: give --target-b edge_tpu")
    for each in workloads:
        each.job._target().check_model(each.file.source.name, each.file.info)
    return places, workloads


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
    for ours, theirs in zip(outputs.a, outputs.b):
        # A file may leave an output's shape empty, to be found by a run.
        known = all(info.shape and -1 not in info.shape for info in (ours, theirs))
        if known and not a.job.shapes and not alike(ours.shape, theirs.shape):
            raise ValueError(
                f"the outputs cannot be compared: A gives {ours}, and B gives {theirs}."
            )
    return inputs, outputs


def alike(a: Sequence[int], b: Sequence[int]) -> bool:
    """Whether two shapes differ only in sizes of 1, or in where their channels are."""
    return _axes(a, b) is not None


def aligned(array: NDArray[Any], shape: Sequence[int]) -> NDArray[Any]:
    """Lay an array out in a shape that is alike."""
    return np.ascontiguousarray(array.transpose(_axes(array.shape, shape))).reshape(shape)


def _axes(shape: Sequence[int], wanted: Sequence[int]) -> Sequence[int] | None:
    orders = [range(len(shape)), *[(0, 2, 3, 1), (0, 3, 1, 2)] * (len(shape) == len(wanted) == 4)]
    sizes = [size for size in wanted if size != 1]
    return next((x for x in orders if [shape[i] for i in x if shape[i] != 1] == sizes), None)


def _ports(workload: Workload) -> tuple[Sequence[TensorInfo], Sequence[TensorInfo]]:
    ports, name = workload.ports(), workload.file.facts.name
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


class Feeder:
    """Makes each case's inputs. `loaded` are A's, with the sizes that they have once loaded."""

    def __init__(
        self, workloads: Sequence[Workload], pairing: Pairing, loaded: Sequence[TensorInfo]
    ) -> None:
        a, b = workloads
        self.warnings: dict[str, None] = {}
        self._asked = a.asked, b.asked
        # B's inputs take A's names, which are those that files and archives go by.
        theirs = [
            info._replace(
                name=ours.name,
                signature_name=ours.signature_name,
                shape=_sized(info, ours),
                dynamic_axes=tuple(set(info.dynamic_axes) & set(ours.dynamic_axes)),
            )
            for ours, info in zip(loaded, pairing.b)
        ]
        self._infos = list(loaded), theirs
        self._stated = a.stated, {x.name: b.stated[y.name] for x, y in zip(loaded, pairing.b)}
        self._last: tuple[Case, list[tuple[Input, Input]]] | None = None

    def inputs(self, case: Case) -> list[tuple[Input, Input]]:
        """For each of A's inputs, what A gets and what B gets."""
        if not (self._last and self._last[0] is case):  # A pipe can be read only once.
            self._last = case, self._read(case) if case.given else self._random(case.seed)
        return self._last[1]

    def _random(self, seed: int) -> list[tuple[Input, Input]]:
        """Draw in the coarser type, whose values the finer can hold, within what both can hold."""
        pairs = list(zip(*self._infos))
        sources = [max(each, key=_coarseness) for each in pairs]
        inputs = []
        for (a, b), source, drawn in zip(pairs, sources, random_inputs(sources, seed)):
            if a.scale and b.scale:
                steps = np.round(np.array([real_range(a), real_range(b)]) / source.scale, 6)
                low = math.ceil(steps[:, 0].max()) + source.zero_point
                high = math.floor(steps[:, 1].min()) + source.zero_point
                values = low + (drawn.array.astype(np.int64) - low) % max(high - low + 1, 1)
                drawn = drawn._replace(array=np.asarray(values, source.dtype))
            inputs.append((self._convert(drawn, source, a), self._convert(drawn, source, b)))
        return inputs

    def _read(self, case: Case) -> list[tuple[Input, Input]]:
        ours = self._load(case, 0)
        is_same = all(each[0] == each[1] for each in (self._infos, self._asked, self._stated))
        theirs = ours if is_same else self._load(case, 1)
        if not isinstance(ours, ValueError) and not isinstance(theirs, ValueError):
            return list(map(self._reconcile, *self._infos, ours, theirs))
        # An array has the type of one side, and is converted for the other.
        for side, (read, other) in enumerate([(ours, theirs), (theirs, ours)]):
            if not isinstance(read, ValueError):
                if isinstance(other, ValueError) and any(each.frame for each in read):
                    raise other
                return [
                    (self._convert(each, source, a), self._convert(each, source, b))
                    for each, source, a, b in zip(read, self._infos[side], *self._infos)
                ]
        assert isinstance(ours, ValueError)
        raise ours

    def _load(self, case: Case, side: int) -> list[Input] | ValueError:
        try:
            inputs = load_inputs(
                self._infos[side], case.given, self._asked[side], self._stated[side]
            )
        except ValueError as error:
            return error
        self.warnings.update({each.warning: None for each in inputs if each.warning})
        return inputs

    def _reconcile(
        self, a: TensorInfo, b: TensorInfo, ours: Input, theirs: Input
    ) -> tuple[Input, Input]:
        """Both sides could read the file. Each takes an image at its own size and in its own way.

        A float input that nothing describes takes what the pixels mean to the quantised one.
        """
        if not ours.frame:
            return ours, self._convert(ours, a, b)
        told = [
            x.normalization or y[a.name].normalization for x, y in zip(self._asked, self._stated)
        ]
        if (
            a.shape == b.shape
            and ours.frame == theirs.frame
            and self._asked[0].bgr == self._asked[1].bgr
        ):
            if a.scale and b.dtype.kind == "f" and not told[1]:
                return ours, self._borrow("B", theirs, b, ours, a)
            if b.scale and a.dtype.kind == "f" and not told[0]:
                return self._borrow("A", ours, a, theirs, b), theirs
        return ours, theirs

    def _borrow(
        self, side: str, own: Input, info: TensorInfo, twins: Input, twin: TensorInfo
    ) -> Input:
        borrowed = self._convert(twins, twin, info)
        if np.abs(borrowed.array - own.array).max() > 2 * twin.scale:
            low, high = real_range(twin)
            self.warnings[
                f"{side} states no normalisation, so it got the numbers that the pixels stand for "
                f"in the quantised model, from {low:.3g} to {high:.3g}. `packcall run` gives it "
                f"-1 to 1, unless given the quantised model as --like."
            ] = None
        return borrowed

    def _convert(self, value: Input, source: TensorInfo, to: TensorInfo) -> Input:
        if not alike(source.shape, to.shape):
            raise ValueError(
                f"the models take different shapes, {list(source.shape)} and {list(to.shape)}, "
                f"for input {to.signature_name or to.name!r}. Only images can be given to both."
            )
        array = value.array if source.shape == to.shape else aligned(value.array, to.shape)
        if (source.dtype, source.scale, source.zero_point) == (to.dtype, to.scale, to.zero_point):
            return value._replace(array=array)
        real = real_values(source, array)
        if to.scale:
            low, high = real_range(to)
            slack = max(to.scale, _NOTABLE_SHARE * (high - low))
            if ((real < low - slack) | (real > high + slack)).any():
                text = f"Values were clipped for input {to}, which holds {low:.3g} to {high:.3g}."
                self.warnings[text] = None
            converted = to.quantize(real.clip(low, high))
        else:
            with np.errstate(all="ignore"):
                converted = real.astype(to.dtype)
            if to.dtype.kind != "f" and (converted != real).any():
                raise ValueError(f"input {to} is not quantised, and cannot hold the other's values")
        how = f"converted from the other model's {source.dtype}"
        return value._replace(array=converted, source=f"{value.source}, {how}")


def _sized(info: TensorInfo, like: TensorInfo) -> tuple[int, ...]:
    """B's shape, with A's sizes where it has none."""
    if len(info.shape) != len(like.shape):
        return info.shape
    return tuple(other if size < 0 else size for size, other in zip(info.shape, like.shape))


def _coarseness(info: TensorInfo) -> tuple[float, int]:
    return info.scale or float(info.dtype.kind != "f"), -info.dtype.itemsize
