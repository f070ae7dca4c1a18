"""What ONNX Runtime's quantiser does to a graph, in its QDQ and its QOperator form."""

from __future__ import annotations

import contextlib
import math
import re
import sys
from collections.abc import Container, Sequence
from typing import Any

import onnx

# Inference knows none of ONNX Runtime's quantised operators. Each has the shape that this plain
# operator gives for these of its inputs.
_PLAIN_TWINS = {
    "QuantizeLinear": ("QuantizeLinear", slice(3)),  # It has its own two for 4 and 16 bits.
    "DequantizeLinear": ("DequantizeLinear", slice(3)),
    "QGemm": ("Gemm", slice(0, 4, 3)),
    "QLinearAdd": ("Add", slice(0, 4, 3)),
    "QLinearMul": ("Mul", slice(0, 4, 3)),
    "QLinearConcat": ("Concat", slice(2, None, 3)),
    "QLinearAveragePool": ("AveragePool", slice(1)),
    "QLinearGlobalAveragePool": ("GlobalAveragePool", slice(1)),
    "QLinearLeakyRelu": ("Identity", slice(1)),
    "QLinearSigmoid": ("Identity", slice(1)),
    "QLinearSoftmax": ("Identity", slice(1)),
}
PACKED_PRODUCTS = "MatMulNBits", "MatMulBnb4"  # Their attributes give their weights' shape.
# These inputs of each quantised operator may be weights or biases. The others only scale them.
_VALUES_AT: dict[str, Container[int]] = {
    "QuantizeLinear": [0],
    "DequantizeLinear": [0],
    "ConvInteger": [0, 1],
    "MatMulInteger": [0, 1],
    "MatMulIntegerToFloat": [0, 1, 6],
    "DynamicQuantizeMatMul": [0, 1, 4],
    "DynamicQuantizeLSTM": range(8),
    "GatherBlockQuantized": [0],
    "MatMulBnb4": [1],
    "MatMulNBits": [1, 5],
    "QAttention": [1, 2],
    "QEmbedLayerNormalization": range(7),
    "QGemm": [0, 3, 6],
    "QLinearAdd": [0, 3],
    "QLinearConcat": range(2, sys.maxsize, 3),
    "QLinearConv": [0, 3, 8],
    "QLinearMatMul": [0, 3],
    "QLinearMul": [0, 3],
    "QLinearWhere": [1, 4],
    "QMoE": [2, 4, 5, 7, 8, 10],
}
# These inputs pack several weights into each uint8. The attribute gives their bits, by default 4.
_PACKED_AT = {
    "GatherBlockQuantized": ([0], "bits"),
    "MatMulBnb4": ([1], ""),
    "MatMulNBits": ([1], "bits"),
    "QMoE": ([2, 5, 8], "expert_weight_bits"),
}
_TAKE_SCALES = "QuantizeLinear", "DequantizeLinear", "QGemm"  # So does each QLinear operator.
_QUANTISED_TYPES = {getattr(onnx.TensorProto, x) for x in ("INT8", "UINT8", "INT16", "UINT16")}
_QUANTISER_SUFFIX = re.compile("_quantized$|_QuantizeLinear_Input$")


def float_name(name: str) -> str:
    return _QUANTISER_SUFFIX.sub("", name)


def scales(
    nodes: Sequence[Any], constants: dict[str, Any], types: dict[str, int]
) -> dict[str, tuple[float, int]]:
    """The scale and zero point of each quantised tensor. They follow it among a node's inputs."""

    def number(name: str) -> Any:
        tensor = constants.get(name)
        if tensor and math.prod(tensor.dims) == 1 and not tensor.data_location:
            with contextlib.suppress(ValueError, TypeError, KeyError):  # It may be damaged.
                return onnx.numpy_helper.to_array(tensor).item()
        return None

    found = {}
    for node in reversed(nodes):
        names, result = [*node.input, "", ""], next(iter(node.output), "")
        if node.op_type == "QuantizeLinear":
            names[0] = result
        if node.op_type in _TAKE_SCALES or node.op_type.startswith("QLinear"):
            for name, scale, zero in zip(names, map(number, names[1:]), names[2:]):
                zero_point = number(zero) if zero else 0
                if types.get(name) in _QUANTISED_TYPES and scale and zero_point is not None:
                    found[name] = float(scale), int(zero_point)
        elif result in found and types.get(names[0]) == types[result]:
            found.setdefault(names[0], found[result])  # It only moves values, as MaxPool does.
    return found


def scale_inputs(nodes: Sequence[Any]) -> set[str]:
    """Name the tensors that are read only as scales or zero points."""
    found_in_run = {
        x for node in nodes if node.op_type == "DynamicQuantizeLinear" for x in node.output
    }
    found, values = set(), set()
    for node in nodes:
        places = _VALUES_AT.get(node.op_type, [0] if node.op_type.startswith("QLinear") else None)
        if node.op_type == "Mul" and found_in_run.intersection(node.input):
            places = []  # It multiplies the weights' scale by the one that was found for an input.
        for place, name in enumerate(node.input):
            if places is None or place in places:
                values.add(name)
            else:
                found.add(name)
    return found - values


def packed(nodes: Sequence[Any], constants: dict[str, Any]) -> dict[str, tuple[str, int]]:
    """Return the type and number of the weights in each constant that packs them into bytes."""
    found = {}
    for node in (each for each in nodes if each.op_type in _PACKED_AT):
        places, attribute = _PACKED_AT[node.op_type]
        given = _integers(node)
        bits = given.get(attribute) or 4
        kind = "float4" if node.op_type == "MatMulBnb4" else f"int{bits}"
        for name in (node.input[place] for place in places if place < len(node.input)):
            if name in constants and constants[name].data_type == onnx.TensorProto.UINT8:
                with_padding = math.prod(constants[name].dims) * 8 // bits
                found[name] = kind, given.get("K", 0) * given.get("N", 0) or with_padding
    return found


def _integers(node: Any) -> dict[str, int]:
    return {each.name: each.i for each in node.attribute}


def quantised_at_once(graph: Any) -> dict[str, str]:
    """For each tensor that only a QuantizeLinear reads, what that gives."""
    found: dict[str, str] = {}
    others = {each.name for each in graph.output}
    for node in graph.node:
        if node.op_type == "QuantizeLinear":
            found.update(zip(node.input[:1], node.output))
        else:
            others.update(node.input)
    return {name: quantised for name, quantised in found.items() if name not in others}


def use_plain_twin(node: Any, graph: Any) -> None:
    """Turn a quantised operator into one whose shape can be inferred."""
    given = _integers(node)
    gives_floats = node.op_type == "QGemm" and len(node.input) < 8
    if node.op_type in PACKED_PRODUCTS:
        name, shape = f"unpacked {len(graph.initializer)}", [given.get("K", 0), given.get("N", 0)]
        graph.initializer.add(name=name, dims=shape, data_type=onnx.TensorProto.FLOAT)
        node.op_type, node.domain, node.input[1:] = "MatMul", "", [name]
    elif node.op_type in _PLAIN_TWINS and not (gives_floats or given.get("channels_last")):
        node.op_type, inputs = _PLAIN_TWINS[node.op_type]
        node.domain, node.input[:] = "", node.input[inputs]
