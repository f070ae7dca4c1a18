"""What ONNX Runtime's quantiser does to a graph, in its QDQ and its QOperator form."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Sequence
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


def use_plain_twin(node: Any) -> None:
    """Turn a quantised operator into one whose shape can be inferred."""
    gives_floats = node.op_type == "QGemm" and len(node.input) < 8
    is_channels_last = any(each.name == "channels_last" and each.i for each in node.attribute)
    if node.op_type in _PLAIN_TWINS and not (gives_floats or is_channels_last):
        node.op_type, inputs = _PLAIN_TWINS[node.op_type]
        node.domain, node.input[:] = "", node.input[inputs]
