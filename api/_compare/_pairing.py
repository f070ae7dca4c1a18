"""Which inner tensor of one model stands for which of another.

Converters rename tensors, reorder layers, fuse activations and insert conversions, but they keep
the products: the convolutions, matrix products and recurrent cells. So pairing has three steps.

1. Products pair by their place in the graph and the work that they do.
2. Layers that do the same thing take the same operands, so a walk back from the products and the
   outputs pairs the other tensors.
3. Names add to that and correct it, unless they prove to be only numbering.

Each step takes time in proportion to the graphs' size.
"""

from __future__ import annotations

import functools
import math
import re
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from packcall.runtime import TensorInfo
from packcall.runtime._model._graph import Graph, Layer

# These patterns match an operator's name in capitals, without underscores. They put the operators
# of every format, and their quantised forms, into kinds.
_KINDS = {
    "conversion": "(DYNAMIC|DE)?QUANTIZE(LINEAR)?|TRANSPOSE|PAD(V2)?",
    "product": ".*(CONV(?!ERT)|MATMUL|GEMM|FULLYCONNECTED|LSTM|RNN|GRU).*",
    "activation": "RELU(6|N1TO1|0TO1)?|CLIP",
    "sigmoid": "SIGMOID|LOGISTIC",
    "reshape": "RESHAPE|FLATTEN|(UN)?SQUEEZE|EXPANDDIMS",
    "concat": "CONCAT(ENATION)?",
    "max pool": "MAXPOOL(2D)?",
    "average pool": "(GLOBAL)?AVERAGEPOOL(2D)?|(REDUCE)?MEAN",
    "resize": "RESIZE.*|UPSAMPLE",
    "split": "SPLITV?",
    "slice": "(STRIDED)?SLICE",
}
_MOST_FUSED = 16  # One layer may do the work of up to so many of the other model.


class _Tensor(NamedTuple):
    """What a layer gives."""

    name: str
    info: TensorInfo  # This describes the tensor that is read for it, which may be quantised.


@dataclass(eq=False, repr=False)
class _Node:
    """A tensor, with what the graph says of the layer that gives it."""

    tensor: _Tensor
    float_name: str  # A model and its quantised twin have this in common.
    kind: str = "input"
    operands: list[_Node] = field(default_factory=list)
    macs: int = 0
    weights_sample: bytes = b""
    readers: int = 0
    depth: int = 0  # This counts the products on the longest path from an input.
    height: int = 0  # This counts those on the longest path to an output.
    fusible: int = 0  # So many layers in a row, up to this one, could be fused into the one before.
    anchor: int = -1  # This numbers the last paired product that the tensor depends on.

    @property
    def sizes(self) -> list[int]:
        """The sizes of its axes, whatever their order, without those that are 1 or dynamic."""
        return sorted(size for size in self.tensor.info.shape if abs(size) != 1)

    @property
    def elements(self) -> int:
        return math.prod(self.sizes)


_Pairs = dict[_Node, _Node]


def pair_tensors(a: Graph, b: Graph) -> list[tuple[_Tensor, _Tensor]]:
    """Pair the tensors of real numbers that both models compute, in the order of `a`'s layers."""
    (ours, our_outputs), (theirs, their_outputs) = _nodes(a), _nodes(b)
    products = _pair_products(ours, theirs)
    _set_anchors(ours, list(products))
    _set_anchors(theirs, list(products.values()))

    starts = [(x.operands, y.operands) for x, y in products.items()]
    starts.append((our_outputs, their_outputs))
    pairs = _walk_back(starts, {})
    if named := _pair_by_name(ours, theirs, pairs):
        pairs = _walk_back(starts, named)

    activated = {
        operand
        for node in (*ours, *theirs)
        for operand in node.operands[:1]
        if node.kind == "activation" and operand.readers == 1
    }
    return [
        (x.tensor, y.tensor)
        for x in ours
        if (y := pairs.get(x)) and x.sizes == y.sizes and _is_real(x) and _is_real(y)
        # A quantiser that keeps an activation gives its input the range of its output. What that
        # cuts off is no error, as the activation would have cut it off too.
        if bool(x.tensor.info.scale) == bool(y.tensor.info.scale) or activated.isdisjoint((x, y))
    ]


def _nodes(graph: Graph) -> tuple[list[_Node], list[_Node]]:
    """Return the layers' tensors in running order, and the outputs, seen through conversions."""
    by_name = {each.name: _Node(_Tensor(each.name, each), each.name) for each in graph.inputs}
    from_shapes: set[str] = set()  # The other model may hold these as constants.

    def find(tensors: Sequence[TensorInfo]) -> list[_Node]:
        names = (each.name for each in tensors if each.name not in from_shapes)
        return [by_name[name] for name in names if name in by_name]

    nodes = []
    for layer in graph.layers:
        kind, operands = _kind(layer.operator), find(layer.inputs)
        if kind == "SHAPE" or (layer.inputs and all(x.name in from_shapes for x in layer.inputs)):
            from_shapes.update(each.name for each in layer.outputs)
        for each in layer.outputs:
            if kind != "conversion":
                names = _Tensor(each.name, graph.passed_on(each)), graph.float_name(each)
                nodes.append(_Node(*names, kind, operands, layer.macs, layer.weights_sample))
                by_name[each.name] = nodes[-1]
            elif operands:
                by_name[each.name] = operands[0]
    outputs = find(graph.outputs)
    _measure(nodes, outputs)
    return nodes, outputs


def _measure(nodes: Sequence[_Node], outputs: Sequence[_Node]) -> None:
    """Fill in each tensor's place in its graph."""
    for node in nodes:
        node.depth = max((each.depth for each in node.operands), default=0) + _products_in(node)
        if node.kind != "product" and [x.elements for x in node.operands] == [node.elements]:
            node.fusible = node.operands[0].fusible + 1
    for node in reversed(nodes):
        for operand in node.operands:
            operand.height = max(operand.height, node.height + _products_in(node))
            operand.readers += 1
    for node in outputs:
        node.readers += 1


@functools.lru_cache
def _kind(operator: str) -> str:
    name = operator.upper().replace("_", "").removeprefix("QLINEAR")
    return next((kind for kind, pattern in _KINDS.items() if re.fullmatch(pattern, name)), name)


def is_product(layer: Layer) -> bool:
    """Return whether a layer is a convolution, a matrix product or a recurrent cell."""
    return _kind(layer.operator) == "product"


def _products_in(node: _Node) -> int:
    return 1 if node.kind == "product" else 0


def _pair_products(ours: Sequence[_Node], theirs: Sequence[_Node]) -> _Pairs:
    """Pair the products that can be told from all others, in our running order."""
    ours, theirs = ([each for each in side if each.kind == "product"] for side in (ours, theirs))
    pairs = _pair_unique(
        ours,
        theirs,
        lambda x: (x.elements, x.macs, x.depth, x.height, x.weights_sample),
        lambda x: (x.elements, x.macs, x.depth, x.height),
        lambda x: (x.elements, x.macs, x.weights_sample),
        lambda x: (x.elements, x.macs),
    )
    return {x: pairs[x] for x in ours if x in pairs}


def _set_anchors(nodes: Sequence[_Node], paired_products: Sequence[_Node]) -> None:
    """Number the tensors so that two can pair only if their numbers are equal."""
    numbers = {product: number for number, product in enumerate(paired_products)}
    for node in nodes:
        node.anchor = max([numbers.get(node, -1), *(each.anchor for each in node.operands)])


def _walk_back(starts: Sequence[tuple[list[_Node], list[_Node]]], known: _Pairs) -> _Pairs:
    """Add to the known pairs those of each two lists of operands, and all that follow from them."""
    pairs, taken = dict(known), set(known.values())
    waiting = [*starts, *(_operands_of(x, y) for x, y in known.items())]
    for ours, theirs in waiting:  # The list grows as the walk goes on.
        for x, y in _pair_operands(ours, theirs).items():
            if x not in pairs and y not in taken:
                pairs[x] = y
                taken.add(y)
                waiting.append(_operands_of(x, y))
    return pairs


def _operands_of(x: _Node, y: _Node) -> tuple[list[_Node], list[_Node]]:
    """Return the operands of the last step that two equal tensors have in common, if any."""
    for _ in range(_MOST_FUSED):
        if (x.kind, len(x.operands)) == (y.kind, len(y.operands)):
            is_other_work = x.macs and y.macs and x.macs != y.macs
            return ([], []) if is_other_work else (x.operands, y.operands)
        if x.fusible > y.fusible:
            (x,) = x.operands
        elif y.fusible:
            (y,) = y.operands
    return [], []


def _pair_operands(ours: Sequence[_Node], theirs: Sequence[_Node]) -> _Pairs:
    """A converter may swap the operands of a sum, so their positions count last."""
    positions = {node: at for side in (ours, theirs) for at, node in enumerate(side)}
    return _pair_unique(
        list(dict.fromkeys(ours)),
        list(dict.fromkeys(theirs)),
        lambda x: (x.anchor, x.elements, x.kind, x.readers, x.weights_sample),
        lambda x: (x.anchor, x.elements, x.kind, x.readers),
        lambda x: (x.anchor, x.elements),
        lambda x: (x.anchor, x.elements, positions[x]),
    )


def _pair_by_name(ours: Sequence[_Node], theirs: Sequence[_Node], by_structure: _Pairs) -> _Pairs:
    """Pair tensors of one name, or none if the structure contradicts many of those pairs."""
    partners = by_structure | {y: x for x, y in by_structure.items()}

    def is_misnamed(node: _Node, namesake: _Node) -> bool:
        """Whether it stands for a tensor of another layer, or for its namesake's activation."""
        if not (partner := partners.get(node)):
            return False
        is_fused = partner.kind == "activation" and partner.operands == [namesake]
        return is_fused or partner.anchor != namesake.anchor

    # A name with a # is only the index of a tensor that has no name of its own.
    ours = [each for each in ours if "#" not in each.float_name]
    named = _pair_unique(ours, theirs, lambda x: (x.float_name, x.elements))
    contradicted = [
        x for x, y in named.items() if partners.get(x, y) != y or partners.get(y, x) != x
    ]
    if 2 * len(contradicted) >= len(named):
        return {}
    return {x: y for x, y in named.items() if not (is_misnamed(x, y) or is_misnamed(y, x))}


def _pair_unique(
    ours: Sequence[_Node], theirs: Sequence[_Node], *keys: Callable[[_Node], Hashable]
) -> _Pairs:
    """With each key in turn, pair the nodes that are left and alone have its value on each side."""
    pairs: _Pairs = {}
    for key in keys:
        candidates = _by_unique_key(theirs, key)
        for value, node in _by_unique_key(ours, key).items():
            if value in candidates:
                pairs[node] = candidates[value]
        taken = set(pairs.values())
        ours, theirs = [x for x in ours if x not in pairs], [y for y in theirs if y not in taken]
    return pairs


def _by_unique_key(nodes: Sequence[_Node], key: Callable[[_Node], Hashable]) -> dict[object, _Node]:
    values = list(map(key, nodes))
    counts = Counter(values)
    return {value: node for value, node in zip(values, nodes) if counts[value] == 1}


def _is_real(node: _Node) -> bool:
    """Whether a layer gives it, and it holds real numbers, be they quantised."""
    info = node.tensor.info
    if node.kind == "input" or not info.shape or isinstance(info.dtype, str):
        return False
    return info.dtype.kind == "f" or bool(info.scale)
