"""Which inner tensor of one model stands for which of another."""

from __future__ import annotations

import difflib
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from packcall.runtime import TensorInfo
from packcall.runtime._model._graph import UNKNOWN_SHAPE, Graph

_CONVERSIONS = "QUANTIZE", "DEQUANTIZE", "QuantizeLinear", "DequantizeLinear", "Transpose"
_ACTIVATIONS = "RELU", "RELU6", "RELU_N1_TO_1", "Relu", "Clip"  # These are often fused.


class _Tensor(NamedTuple):
    """What a layer gives."""

    name: str
    float_name: str  # A model and its quantised twin have this in common.
    info: TensorInfo  # Of the tensor that is read for it.


def pair_tensors(a: Graph, b: Graph) -> list[tuple[_Tensor, _Tensor]]:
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
