"""Where two models part: the signal-to-noise ratio of each inner tensor that both have.

Error that has entered spoils every later tensor, so the worst tensor says little. A layer is blamed
by how much more noise leaves it than came in. What rounding its output adds is allowed for, and so
is what is negligible beside the worst tensor's noise. So no fixed threshold is needed.
"""

from __future__ import annotations

import difflib
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from packcall._compare._cases import aligned, alike
from packcall._tasks._outputs import real_values
from packcall._workload import Workload
from packcall.results._comparison import LayerDifference
from packcall.runtime import TensorInfo
from packcall.runtime._model._graph import UNKNOWN_SHAPE, Graph

if TYPE_CHECKING:
    from numpy.typing import NDArray

MAX_CASES = 8  # One picture gives megabytes of tensors.

_MAX_DB = 200.0  # That of equal tensors, as JSON has no infinity.
_ROUNDINGS = 30  # A healthy quantised layer adds up to so many times the noise of one rounding.
_NEGLIGIBLE = 0.01  # Of the worst tensor's noise. Without it, any first error would be blamed.
_CONVERSIONS = "QUANTIZE", "DEQUANTIZE", "QuantizeLinear", "DequantizeLinear", "Transpose"


class LayerTally:
    def __init__(self, a: Workload, b: Workload) -> None:
        self._graphs = a.graph("--layers"), b.graph("--layers")
        self._pairs = _pair(*self._graphs)
        if not self._pairs:
            raise ValueError("--layers found no inner tensor that both models have")
        self._signal, self._noise = np.zeros((2, len(self._pairs)))
        self._sizes = np.zeros(len(self._pairs))

    def names(self, side: int) -> list[str]:
        return [pair[side].name for pair in self._pairs]

    def positions(self, side: int) -> list[int]:
        """Where each of those tensors is among the outputs of a model that exposes them."""
        graph, names = self._graphs[side], self.names(side)
        outputs = [*(each.name for each in graph.outputs), *graph.extra(names)]
        return list(map(outputs.index, names))

    def add(self, position: int, ours: NDArray[Any], theirs: NDArray[Any]) -> None:
        a, b = self._pairs[position]
        x, y = real_values(a, ours).astype(np.float64), real_values(b, theirs).astype(np.float64)
        y = aligned(y, x.shape) if alike(y.shape, x.shape) else y
        with np.errstate(all="ignore"):
            noise = np.square(x.ravel() - y.ravel()).sum() if x.size == y.size else math.inf
            self._signal[position] += np.square(x).sum()
        self._noise[position] += noise
        self._sizes[position] += x.size

    def result(self) -> tuple[list[LayerDifference], str | None]:
        """The layers in running order, and the name of the one where most error enters."""
        with np.errstate(all="ignore"):
            signal = np.maximum(self._signal, 1e-30)
            shares = np.nan_to_num(self._noise / signal, nan=1e20).clip(1e-20, 1e20)
        negligible = _NEGLIGIBLE * min(shares.max(), 1)
        measured = {a.name: i for i, (a, _) in enumerate(self._pairs)}
        carried: dict[str, float] = {}  # The share of noise in each tensor, or in its sources.
        found = []
        for layer in self._graphs[0].layers:
            came_in = max((carried.get(each.name, 0) for each in layer.inputs), default=0)
            for tensor in layer.outputs:
                if (i := measured.get(tensor.name)) is None:
                    carried[tensor.name] = came_in
                    continue
                carried[tensor.name] = share = float(shares[i])
                a, b = self._pairs[i]
                rounding = (a.scale**2 + b.scale**2) / 12 * self._sizes[i] / signal[i]
                allowed = min(came_in, 1) + _ROUNDINGS * rounding + negligible
                added = 10 * math.log10(max(min(share, 1) / allowed, 1e-20))
                sqnr = min(-10 * math.log10(share), _MAX_DB)
                found.append(LayerDifference(a.name, layer.operator, sqnr, added, b.name))
        worst = max(found, key=lambda each: each.added_db)
        differs = any(each.sqnr_db < _MAX_DB for each in found)
        return found, worst.name if differs else None


def _pair(a: Graph, b: Graph) -> list[tuple[TensorInfo, TensorInfo]]:
    """Pair tensors by name, and between those by position, where the shapes run alike."""
    ours, theirs = _tensors(a), _tensors(b)
    by_name = {each.name: each for each in theirs}
    shared = {x.name for x in ours if (y := by_name.get(x.name)) and _sizes(x) == _sizes(y)}
    if any("#" in name for name in shared) and len(ours) != len(theirs):
        shared = {name for name in shared if "#" not in name}  # Those are only indices.
    pairs = {x.name: by_name[x.name] for x in ours if x.name in shared}
    ours_keys, theirs_keys = (
        [each.name if each.name in shared else _likeness(each) for each in side]
        for side in (ours, theirs)
    )
    matcher = difflib.SequenceMatcher(None, ours_keys, theirs_keys, autojunk=False)
    for i, j, length in matcher.get_matching_blocks():
        pairs.update({x.name: y for x, y in zip(ours[i : i + length], theirs[j:])})
    return [(each, pairs[each.name]) for each in ours if each.name in pairs]


def _tensors(graph: Graph) -> list[TensorInfo]:
    """The real numbers that layers give. A change of type or layout is no layer of the other."""
    return [
        each
        for layer in graph.layers
        if layer.operator not in _CONVERSIONS
        for each in layer.outputs
        if each.shape and not isinstance(each.dtype, str)
        if each.dtype.kind == "f" or each.scale
    ]


def _likeness(info: TensorInfo) -> object:
    """A tensor of unknown shape is like no other, so only its name can pair it."""
    return object() if info.shape == UNKNOWN_SHAPE else _sizes(info)


def _sizes(info: TensorInfo) -> Sequence[int]:
    return tuple(sorted(size for size in info.shape if abs(size) != 1))
