"""Where two models part: the signal-to-noise ratio of each inner tensor that both have.

Error that has entered spoils every later tensor, so the worst tensor says little. A layer is blamed
by how much more noise leaves it than came in. What rounding its output adds is allowed for, and so
is what is negligible beside the worst tensor's noise. So no fixed threshold is needed.
"""

from __future__ import annotations

import difflib
import math
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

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
_MASKED = -1e30  # Attention hides a score with -inf or the least float, which is no signal.
_CONVERSIONS = "QUANTIZE", "DEQUANTIZE", "QuantizeLinear", "DequantizeLinear", "Transpose"
_ACTIVATIONS = "RELU", "RELU6", "RELU_N1_TO_1", "Relu", "Clip"  # These are often fused.


class _Tensor(NamedTuple):
    """What a layer gives."""

    name: str
    float_name: str  # A model and its quantised twin have this in common.
    info: TensorInfo  # Of the tensor that is read for it.


class LayerTally:
    def __init__(self, a: Workload, b: Workload) -> None:
        self._graphs = a.graph("--layers"), b.graph("--layers")
        self._pairs = _pair(*self._graphs)
        if not self._pairs:
            raise ValueError("--layers found no inner tensor that both models have")
        self._signal, self._noise = np.zeros((2, len(self._pairs)))
        self._sizes = np.zeros(len(self._pairs))

    def names(self, side: int) -> list[str]:
        return [pair[side].info.name for pair in self._pairs]

    def positions(self, side: int) -> list[int]:
        """Where each of those tensors is among the outputs of a model that exposes them."""
        graph, names = self._graphs[side], self.names(side)
        outputs = [*(each.name for each in graph.outputs), *graph.extra(names)]
        return list(map(outputs.index, names))

    def add(self, position: int, ours: NDArray[Any], theirs: NDArray[Any]) -> None:
        a, b = (each.info for each in self._pairs[position])
        x, y = real_values(a, ours).astype(np.float64), real_values(b, theirs).astype(np.float64)
        y = aligned(y, x.shape) if alike(y.shape, x.shape) else y
        x, y = x.ravel(), y.ravel()
        if x.size == y.size:
            is_masked = (x == y) & (x < _MASKED)
            x, y = x[~is_masked], y[~is_masked]
        with np.errstate(all="ignore"):
            noise = np.square(x - y).sum() if x.size == y.size else math.inf
            self._signal[position] += np.square(x).sum()
        self._noise[position] += noise
        self._sizes[position] += x.size

    def result(self) -> tuple[list[LayerDifference], str | None]:
        """The layers in running order, and the name of the one where most error enters."""
        with np.errstate(all="ignore"):
            signal = np.maximum(self._signal, 1e-30)
            shares = np.nan_to_num(self._noise / signal, nan=1e20).clip(1e-20, 1e20)
        negligible = max(_NEGLIGIBLE * min(shares.max(), 1), 1e-20)
        measured = {a.name: i for i, (a, _) in enumerate(self._pairs)}
        carried: dict[str, float] = {}  # The share of noise in each tensor, or in its sources.
        found, noisier = [], []
        for layer in self._graphs[0].layers:
            came_in = max((carried.get(each.name, 0) for each in layer.inputs), default=0)
            for tensor in layer.outputs:
                if (i := measured.get(tensor.name)) is None:
                    carried[tensor.name] = came_in
                    continue
                carried[tensor.name] = share = float(shares[i])
                a, b = self._pairs[i]
                rounding = (a.info.scale**2 + b.info.scale**2) / 12 * self._sizes[i] / signal[i]
                allowed = min(came_in, 1) + _ROUNDINGS * rounding + negligible
                added = 10 * math.log10(max(min(share, 1) / allowed, 1e-20))
                sqnr = min(-10 * math.log10(share), _MAX_DB)
                found.append(LayerDifference(a.name, layer.operator, sqnr, added, b.name))
                if share > 1.001 * came_in:  # A layer that only passes noise on is never blamed.
                    noisier.append(found[-1])
        worst = max(noisier or found, key=lambda each: each.added_db)
        differs = any(each.sqnr_db < _MAX_DB for each in found)
        return found, worst.name if differs else None


def _pair(a: Graph, b: Graph) -> list[tuple[_Tensor, _Tensor]]:
    """Pair tensors by name, and between those by position, where the shapes run alike."""
    ours, theirs = _tensors(a), _tensors(b)
    activated = _activated(a), _activated(b)
    if len(activated[0]) != len(activated[1]):
        ours, theirs = _fused(ours, activated[0], theirs), _fused(theirs, activated[1], ours)
    by_name = {each.float_name: each for each in theirs}
    shared = {
        x.float_name
        for x in ours
        if (y := by_name.get(x.float_name)) and _sizes(x.info) == _sizes(y.info)
    }
    if any("#" in name for name in shared) and len(ours) != len(theirs):
        shared = {name for name in shared if "#" not in name}  # Those are only indices.
    pairs = {x.name: by_name[x.float_name] for x in ours if x.float_name in shared}
    ours_keys, theirs_keys = (
        [x.float_name if x.float_name in shared else _likeness(x.info) for x in side]
        for side in (ours, theirs)
    )
    matcher = difflib.SequenceMatcher(None, ours_keys, theirs_keys, autojunk=False)
    for i, j, length in matcher.get_matching_blocks():
        pairs.update({x.name: y for x, y in zip(ours[i : i + length], theirs[j:])})
    # A quantiser that keeps an activation gives its input the range of its output. What that cuts
    # off is no error, as the activation would have cut it off too.
    inner_a, inner_b = (set(each.values()) for each in activated)
    return [
        (x, y)
        for x in ours
        if (y := pairs.get(x.name))
        if bool(x.info.scale) == bool(y.info.scale) or not (x.name in inner_a or y.name in inner_b)
    ]


def _tensors(graph: Graph) -> list[_Tensor]:
    """The real numbers that layers give. A change of type or layout is no layer of the other."""
    return [
        _Tensor(each.name, graph.float_name(each), graph.passed_on(each))
        for layer in graph.layers
        if layer.operator not in _CONVERSIONS
        for each in layer.outputs
        if each.shape and not isinstance(each.dtype, str)
        if each.dtype.kind == "f" or each.scale
    ]


def _activated(graph: Graph) -> dict[str, str]:
    """For each activation that alone reads its input, the names of its output and of that input."""
    readers = Counter(each.name for layer in graph.layers for each in layer.inputs)
    readers.update(each.name for each in graph.outputs)
    return {
        layer.name: layer.inputs[0].name
        for layer in graph.layers
        if layer.operator in _ACTIVATIONS and layer.inputs and readers[layer.inputs[0].name] == 1
    }


def _fused(ours: list[_Tensor], activated: dict[str, str], theirs: list[_Tensor]) -> list[_Tensor]:
    """Take a layer and its activation as one, which the other model may name after either."""
    known, inner = {each.float_name for each in theirs}, set(activated.values())
    return [
        each._replace(float_name=activated[each.name])
        if each.float_name not in known and activated.get(each.name) in known
        else each
        for each in ours
        if each.name not in inner
    ]


def _likeness(info: TensorInfo) -> object:
    """A tensor of unknown shape is like no other, so only its name can pair it."""
    return object() if info.shape == UNKNOWN_SHAPE else _sizes(info)


def _sizes(info: TensorInfo) -> Sequence[int]:
    return tuple(sorted(size for size in info.shape if abs(size) != 1))
