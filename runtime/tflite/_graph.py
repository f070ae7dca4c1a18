"""A TFLite model's layers, read from its FlatBuffer. The slots are those of LiteRT's schema.fbs."""

from __future__ import annotations

import math
import struct
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from packcall.runtime._model._graph import SAMPLE_BYTES, Graph, Layer
from packcall.runtime._model._profile import OperatorTime
from packcall.runtime._model._tensors import TensorInfo
from packcall.runtime.tflite._flatbuffer import Table, root
from packcall.runtime.tflite._operators import builtin_name

_TYPES = """
float32 float16 int32 uint8 int64 string bool int16 complex64 int8 float64 complex128 uint64
resource variant uint32 uint16 int4 bfloat16 int2 uint4 float8_e4m3fn float8_e5m2
""".split()  # noqa: SIM905
_SUBGRAPH_OUTPUTS, _SIGNATURE_OUTPUTS = 2, 1
#: The file's operators that each of XNNPACK's may stand for, where more than case differs.
_XNNPACK = {
    "CONVOLUTION": {"CONV_2D", "DEPTHWISE_CONV_2D"},
    "DEPTHWISE_CONVOLUTION": {"DEPTHWISE_CONV_2D", "CONV_2D"},
    "FULLY_CONNECTED": {"FULLY_CONNECTED", "CONV_2D"},
    "DYNAMIC_FULLY_CONNECTED": {"FULLY_CONNECTED"},
    "DECONVOLUTION": {"TRANSPOSE_CONV"},
    "BATCH_MATRIX_MULTIPLY": {"BATCH_MATMUL"},
    "AVERAGE_POOLING": {"AVERAGE_POOL_2D"},
    "MAX_POOLING": {"MAX_POOL_2D"},
    "MULTIPLY": {"MUL"},
    "SUBTRACT": {"SUB"},
    "DIVIDE": {"DIV"},
    "SIGMOID": {"LOGISTIC"},
    "HARDSWISH": {"HARD_SWISH"},
    "CONSTANT_PAD": {"PAD"},
    "STATIC_RESHAPE": {"RESHAPE", "SQUEEZE", "EXPAND_DIMS"},
    "CONCATENATE": {"CONCATENATION"},
    "CONVERT": {"QUANTIZE", "DEQUANTIZE"},
}
_PRODUCTS = {"CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV", "BATCH_MATMUL"}


class TfliteGraph(Graph):
    def __init__(self, content: bytes, signature: str | None) -> None:
        self._content, model = content, root(content)
        signatures = {each.text(2): each for each in model.tables(7)}
        usual = signatures.get("serving_default", next(iter(signatures.values()), None))
        self._signature = usual if signature is None else signatures.get(signature)
        self._graph = model.tables(2)[self._signature.number(4, "I") if self._signature else 0]
        tensors, buffers = self._graph.tables(0), model.tables(4)
        uses = Counter(each.text(3) for each in tensors)
        self._infos = infos = [_info(each, i, uses) for i, each in enumerate(tensors)]
        self.inputs, self.outputs = (
            [infos[i] for i in self._graph.numbers(s, "i")] for s in (1, 2)
        )

        filled = {i for i, data in enumerate(buffers) if data.length(0) or data.number(2, "Q")}
        constants = {i for i, each in enumerate(tensors) if each.number(2, "I") in filled}
        operators = self._graph.tables(3)
        # The scales and zero points of blocks of weights are constants that no operator takes.
        operands = {i for operator in operators for i in operator.numbers(1, "i")}
        self.weights = _parameters(infos[i] for i in constants & operands)

        self.layers, codes = [], model.tables(1)
        for operator in operators:
            code = codes[operator.number(0, "I")]
            name = code.text(1) or builtin_name(max(code.number(0, "b"), code.number(3, "i")))
            inputs, outputs = ([i for i in operator.numbers(s, "i") if i >= 0] for s in (1, 2))
            if name in ("DEQUANTIZE", "DENSIFY") and constants.issuperset(inputs):
                constants.update(outputs)  # It unpacks weights, once.
                continue
            fixed = [i for i in inputs if i in constants]
            taken, given, matrices = ([infos[i].shape for i in x] for x in (inputs, outputs, fixed))
            data = buffers[tensors[fixed[0]].number(2, "I")] if fixed else None
            layer = Layer(
                operator=name,
                inputs=tuple(infos[i] for i in inputs if i not in constants),
                outputs=tuple(infos[i] for i in outputs),
                macs=_macs(name, operator, taken, given, matrices),
                weights_sample=data.first_bytes(0, SAMPLE_BYTES) if data else b"",
            )
            self.layers.append(layer)

    def exposing(self, names: Sequence[str]) -> bytes:
        """An offset may point anywhere ahead, so longer lists of outputs go at the file's end."""
        index = {info.name: i for i, info in enumerate(self._infos)}
        extra = [(name, index[name]) for name in self.extra(names)]
        file = bytearray(self._content)
        outputs = [*self._graph.numbers(_SUBGRAPH_OUTPUTS, "i"), *(i for _, i in extra)]
        _point_at_end(file, self._graph.position(_SUBGRAPH_OUTPUTS))
        file += struct.pack(f"<I{len(outputs)}i", len(outputs), *outputs)
        if self._signature:
            old = [
                (x.text(0), x.number(1, "I")) for x in self._signature.tables(_SIGNATURE_OUTPUTS)
            ]
            taken = dict(old)
            maps = old + [(f"{name}'" if name in taken else name, i) for name, i in extra]
            start = _point_at_end(file, self._signature.position(_SIGNATURE_OUTPUTS))
            file += struct.pack("<I", len(maps)) + bytes(4 * len(maps))
            for position, (name, tensor) in enumerate(maps):
                file += bytes(-len(file) % 4) + struct.pack("<4H", 8, 12, 4, 8)  # The vtable.
                _point_at_end(file, start + 4 + 4 * position)
                text = name.encode()
                file += struct.pack("<iIII", 8, 8, tensor, len(text)) + text + b"\0"
        return bytes(file)

    def layers_of(self, steps: Sequence[OperatorTime]) -> list[Layer | None]:
        """XNNPACK names no tensor, but keeps the order, and has a step for each product.

        So the products anchor the match, and another step is named if it alone fits between them.
        """
        found: list[Layer | None] = [None] * len(steps)
        layers = self._running_order(Counter(each.type for each in steps if not each.delegated))
        kinds = [_stands_for(each) for each in steps]
        ours = [i for i, each in enumerate(kinds) if each & _PRODUCTS]
        theirs = [i for i, each in enumerate(layers) if each.operator in _PRODUCTS]
        fits = all(layers[j].operator in kinds[i] for i, j in zip(ours, theirs))
        if not (layers and fits and len(ours) == len(theirs)):
            return found
        anchors = [(-1, -1), *zip(ours, theirs), (len(steps), len(layers))]
        for (i, j), (next_i, next_j) in zip(anchors, anchors[1:]):
            if i >= 0:
                found[i] = layers[j]
            between = range(i + 1, next_i)
            for step in between:
                alike = [each for each in between if kinds[each] == kinds[step]]
                rivals = [each for each in layers[j + 1 : next_j] if each.operator in kinds[step]]
                if len(alike) == len(rivals):
                    found[step] = rivals[alike.index(step)]
        return found

    def _running_order(self, undelegated: Counter[str]) -> list[Layer]:
        """TFLite runs all that is ready on one side of the delegate before it crosses over."""
        counts = Counter(each.operator for each in self.layers)
        if any(0 < uses < counts[name] for name, uses in undelegated.items()):
            links = zip(self.layers, self.layers[1:])  # Which ones stayed is unknown.
            return self.layers if all(set(x.outputs) & set(y.inputs) for x, y in links) else []
        unmade = {each.name for layer in self.layers for each in layer.outputs}
        order, waiting = [], self.layers
        while waiting:
            side, later = waiting[0].operator in undelegated, []
            for layer in waiting:
                is_ready = layer is waiting[0] or unmade.isdisjoint(x.name for x in layer.inputs)
                if is_ready and (layer.operator in undelegated) == side:
                    order.append(layer)
                    unmade.difference_update(each.name for each in layer.outputs)
                else:
                    later.append(layer)
            waiting = later
        return order


def _info(tensor: Table, index: int, uses: Counter[str]) -> TensorInfo:
    name, code, quantization = tensor.text(3), tensor.number(1, "B"), tensor.table(4)
    kind = _TYPES[code] if code < len(_TYPES) else f"type {code}"
    scales = quantization.numbers(2, "f") if quantization else ()
    zeros = quantization.numbers(3, "q") if quantization else ()
    return TensorInfo(
        name if name and uses[name] == 1 else f"{name}#{index}",
        tensor.numbers(0, "i"),
        np.dtype(kind) if kind in np.sctypeDict else kind,  # type: ignore[arg-type]
        scales[0] if scales else 0.0,
        zeros[0] if zeros else 0,
    )


def _parameters(constants: Iterable[TensorInfo]) -> dict[str, int]:
    """Count weights by type. A shape counts the weights, however many of them share a byte."""
    counts: Counter[str] = Counter()
    for info in constants:
        is_shape_or_axis = (
            str(info.dtype) in ("int32", "int64", "bool", "string") and not info.scale
        )
        if not is_shape_or_axis:
            counts[str(info.dtype)] += math.prod(info.shape)
    return dict(counts.most_common())


def _macs(
    name: str,
    operator: Table,
    inputs: Sequence[Sequence[int]],
    outputs: Sequence[Sequence[int]],
    constants: Sequence[Sequence[int]],
) -> int:
    if len(inputs) < 2 or not outputs or not inputs[1]:
        return 0
    x, weights, size = inputs[0] or (1,), inputs[1], math.prod(outputs[0])
    if name in ("CONV_2D", "FULLY_CONNECTED"):
        return size * math.prod(weights[1:])
    if name in ("DEPTHWISE_CONV_2D", "CONV_3D"):
        return size * math.prod(weights[:-1])
    if name == "TRANSPOSE_CONV" and len(inputs) > 2:
        return math.prod(inputs[2]) * math.prod(weights[:-1])
    if name == "BATCH_MATMUL" and len(x) > 1:
        options = operator.table(4)
        return size * x[-2 if options and options.number(0, "B") else -1]
    if name.endswith(("LSTM", "RNN", "SVDF")):
        return math.prod(x[:-1]) * sum(math.prod(each) for each in constants if len(each) == 2)
    return 0


def _stands_for(step: OperatorTime) -> set[str]:
    name = step.type.upper().replace(" ", "_")
    return _XNNPACK.get(name, {name}) if step.delegated else {step.type}


def _point_at_end(file: bytearray, offset_at: int) -> int:
    """Make an offset refer to whatever is appended next, and return where that will be."""
    file += bytes(-len(file) % 4)
    struct.pack_into("<I", file, offset_at, len(file) - offset_at)
    return len(file)
