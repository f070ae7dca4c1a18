"""The layers of an ONNX model. Few files store the shapes inside, so `onnx` infers them."""

from __future__ import annotations

import contextlib
import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from packcall.runtime._model._graph import SAMPLE_BYTES, UNKNOWN_SHAPE, Graph, Layer
from packcall.runtime._model._profile import OperatorTime
from packcall.runtime._model._tensors import STRING, TensorInfo
from packcall.runtime.onnx import _quantisation

_WEIGHTS_AT = {"Conv": 1, "ConvInteger": 1, "FusedConv": 1, "QLinearConv": 3, "ConvTranspose": 1}
_PRODUCTS = (
    "MatMul",
    "MatMulInteger",
    "QLinearMatMul",
    "Gemm",
    "QGemm",
    *_quantisation.PACKED_PRODUCTS,
)
_RECURRENT = "LSTM", "GRU", "RNN"
_COUNTED = *_WEIGHTS_AT, *_PRODUCTS, *_RECURRENT
_PREFIX = re.compile("^(Fused|Nhwc|QLinear|Q(?=Gemm))")  # Of the kernels for a plain operator.
_LARGEST_SHAPE = 1024  # Inference reads the values of small constants, such as a Reshape's.
_LONGEST_VECTOR = 1 << 20


class OnnxGraph(Graph):
    """A dynamic batch counts as 1. Any other size that cannot be inferred is -1."""

    def __init__(self, content: bytes) -> None:
        self._content = content
        try:
            model = onnx.load_model_from_string(content)
        except DecodeError as error:
            raise ValueError(str(error)) from None
        tensors = {each.name: each for each in model.graph.initializer}
        constants = {name: tuple(each.dims) for name, each in tensors.items()}
        for node in model.graph.node:
            if node.op_type == "Constant":
                values = (each.t for each in node.attribute if each.name == "value")
                tensors.update(zip(node.output, values))
        self.weights = _parameters(model.graph.node, tensors)
        self._samples = {name: each.raw_data[:SAMPLE_BYTES] for name, each in tensors.items()}

        graph = model.graph
        inferred = _inferred(model).graph
        ports = (*inferred.value_info, *inferred.input, *inferred.output)
        self._types = {each.name: each.type.tensor_type.elem_type for each in ports}
        self._shapes = {each.name: _shape(each) for each in ports} | constants
        self._scales = _quantisation.scales(graph.node, tensors, self._types)
        self._quantised = _quantisation.quantised_at_once(graph)
        self.inputs = [self._info(each.name) for each in graph.input if each.name not in constants]
        self.layers = []
        self._by_name: dict[str, Layer] = {}
        fixed = set(constants)
        for node in graph.node:
            self._add(node, fixed)
        self.outputs = [self._info(each.name) for each in graph.output]

    def _add(self, node: Any, fixed: set[str]) -> None:
        inputs = [name for name in node.input if name and name not in fixed]
        is_branching = any(each.HasField("g") for each in node.attribute)
        if not inputs and not is_branching and not node.op_type.startswith("Random"):
            fixed.update(node.output)
            return
        for name in node.output:  # Inference knows no runtime's own operators, which keep the type.
            if name not in self._types and node.domain and inputs:
                self._types[name] = self._types.get(inputs[0], 0)
        outputs = [name for name in node.output if name and self._types.get(name)]
        shapes = [[self._shapes.get(x, ()) for x in side] for side in (node.input, node.output)]
        ports = (tuple(map(self._info, names)) for names in (inputs, outputs))
        sample = next((self._samples[x] for x in node.input if x in self._samples), b"")
        layer = Layer(node.op_type, next(ports), next(ports), _macs(node, *shapes), sample)
        self.layers.append(layer)
        self._by_name.update(dict.fromkeys(filter(None, [node.name, *outputs]), layer))

    def _info(self, name: str) -> TensorInfo:
        shape = self._shapes.get(name, UNKNOWN_SHAPE)
        scale, zero_point = self._scales.get(name, (0, 0))
        return TensorInfo(name, shape, _dtype(self._types.get(name, 0)), scale, zero_point)

    def total_macs(self) -> int | None:
        is_known = all(each.macs for each in self.layers if each.operator in _COUNTED)
        return super().total_macs() if is_known else None

    def passed_on(self, tensor: TensorInfo) -> TensorInfo:
        """A quantiser drops a Relu, and leaves its work to the range of the QuantizeLinear."""
        name = self._quantised.get(tensor.name)
        return self._info(name) if name and name in self._scales else tensor

    def float_name(self, tensor: TensorInfo) -> str:
        return _quantisation.float_name(tensor.name)

    def exposing(self, names: Sequence[str]) -> bytes:
        """Protobuf joins two messages that follow each other, so the weights are left alone."""
        further = onnx.ModelProto()
        for name in self.extra(names):
            further.graph.output.add(name=name).type.tensor_type.elem_type = self._types[name]
        addition: bytes = further.SerializeToString()
        return self._content + addition

    def layers_of(self, steps: Sequence[OperatorTime]) -> list[Layer | None]:
        """A step is named after its node or, once it is fused, after the last tensor of it."""
        makers = {each.name: layer for layer in self.layers for each in layer.outputs}
        found = []
        for step in steps:
            name = re.sub(r"^fused |_nchwc$", "", step.kernel.partition(" (")[2][:-1])
            kind = _PREFIX.sub("", step.type)
            if kind != step.type:  # A change of layout numbers the nodes that it remakes.
                name = re.sub(r"_token_\d+$", "", name)
            layer = self._by_name.get(name)
            while layer and _PREFIX.sub("", layer.operator) != kind:
                sources = [makers.get(each.name) for each in layer.inputs]
                layer = sources[0] if len(sources) == 1 and not layer.macs else None
            found.append(layer)
        return found


def _parameters(nodes: Sequence[Any], constants: dict[str, Any]) -> dict[str, int]:
    """Count weights by type, without the scales and zero points that quantise them."""
    left_out, packed = _quantisation.scale_inputs(nodes), _quantisation.packed(nodes, constants)
    counts: Counter[str] = Counter()
    for name, tensor in constants.items():
        is_shape_or_axis = tensor.data_type == onnx.TensorProto.INT64
        if name not in left_out and not is_shape_or_axis:
            kind, count = packed.get(name) or (_dtype(tensor.data_type), math.prod(tensor.dims))
            counts[str(kind)] += count
    return dict(counts.most_common())


def _inferred(original: Any) -> Any:
    for each in original.graph.initializer:
        if math.prod(each.dims) > _LARGEST_SHAPE:
            each.ClearField("raw_data")
    model = onnx.ModelProto()
    model.CopyFrom(original)
    for node in model.graph.node:
        _quantisation.use_plain_twin(node, model.graph)
    for each in model.graph.input:
        sizes = each.type.tensor_type.shape.dim
        if len(sizes) > 1 and sizes[0].dim_value < 1:
            sizes[0].dim_value = 1
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        inferred = onnx.shape_inference.infer_shapes(model)
        if _has_long_vector(inferred.graph):
            return inferred
        return onnx.shape_inference.infer_shapes(model, data_prop=True)
    return model


def _has_long_vector(graph: Any) -> bool:
    """To follow computed shapes, older releases of onnx take 150 bytes for each vector's item."""
    shapes = map(_shape, (*graph.input, *graph.value_info))
    return any(len(shape) == 1 and shape[0] > _LONGEST_VECTOR for shape in shapes)


def _shape(value: Any) -> tuple[int, ...]:
    if not value.type.tensor_type.HasField("shape"):
        return UNKNOWN_SHAPE
    sizes = value.type.tensor_type.shape.dim
    return tuple(each.dim_value if each.HasField("dim_value") else -1 for each in sizes)


def _dtype(code: int) -> Any:
    if code == onnx.TensorProto.STRING:
        return STRING
    try:
        return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        return "unknown"


def _macs(node: Any, inputs: list[tuple[int, ...]], outputs: list[tuple[int, ...]]) -> int:
    """It is 0 where a size is not known."""
    kind, sizes = node.op_type, [0]
    with contextlib.suppress(IndexError):
        if kind in _WEIGHTS_AT and outputs[0]:
            each_of = inputs[0] if kind == "ConvTranspose" else outputs[0]
            sizes = [*each_of, *inputs[_WEIGHTS_AT[kind]][1:]]
        elif kind in _PRODUCTS:
            is_turned = any(each.name == "transA" and each.i for each in node.attribute)
            sizes = [*outputs[0], inputs[0][0 if is_turned else -1]]
        elif kind in _RECURRENT:
            sizes = [*inputs[0][:2], math.prod(inputs[1]) + math.prod(inputs[2])]
    return math.prod(sizes) if min(sizes, default=0) > 0 else 0
