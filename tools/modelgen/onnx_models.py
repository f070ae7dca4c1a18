"""Small ONNX models. Unlike the rest of this folder, they need the `onnx` package."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

node = helper.make_node


def port(name: str, shape: Sequence[int | str | None] | None, dtype: Any = "float32") -> Any:
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
    )


def model(
    nodes: Sequence[Any],
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    weights: Mapping[str, Any] | None = None,
    **properties: str,
) -> bytes:
    constants = [numpy_helper.from_array(value, name) for name, value in (weights or {}).items()]
    graph = helper.make_graph(nodes, "graph", inputs, outputs, constants)
    domains = {each.domain for each in nodes} - {""}
    sets = [helper.make_opsetid("", 17), *(helper.make_opsetid(each, 1) for each in domains)]
    made = helper.make_model(graph, opset_imports=sets, ir_version=8, producer_name="modelgen")
    helper.set_model_props(made, properties)
    content: bytes = made.SerializeToString()
    return content


def affine(shape: Sequence[int | str | None] = (1, 4)) -> bytes:
    """y = 2x + 1"""
    nodes = [node("Mul", ["x", "two"], ["doubled"]), node("Add", ["doubled", "one"], ["y"])]
    weights = {"two": np.array(2, "float32"), "one": np.array(1, "float32")}
    return model(nodes, [port("x", shape)], [port("y", shape)], weights)


def convnet(size: int = 8, channels: int = 8, depth: int = 2, **properties: str) -> bytes:
    """Scores for three classes, from a batch of NCHW images. Its weights are seeded."""
    rng = np.random.default_rng(0)
    weights, nodes, last, width = {}, [], "image", 3
    for i in range(depth):
        weights[f"w{i}"] = rng.normal(0, (4.5 * width) ** -0.5, (channels, width, 3, 3))
        nodes += [
            node("Conv", [last, f"w{i}"], [f"conv{i}"], f"Conv{i}", pads=[1] * 4),
            node("Relu", [f"conv{i}"], [f"relu{i}"], f"Relu{i}"),
        ]
        last, width = f"relu{i}", channels
    weights["dense"] = rng.normal(0, 1, (channels, 3))
    nodes += [
        node("GlobalAveragePool", [last], ["pooled"]),
        node("Flatten", ["pooled"], ["flat"]),
        node("MatMul", ["flat", "dense"], ["scores"], "Dense"),
    ]
    return model(
        nodes,
        [port("image", ["batch", 3, size, size])],
        [port("scores", ["batch", 3])],
        {name: value.astype("float32") for name, value in weights.items()},
        **properties,
    )


def mean_colour(height: int = 8, width: int = 8) -> bytes:
    """The mean of each colour of an NCHW image."""
    nodes = [node("ReduceMean", ["image"], ["mean"], axes=[2, 3], keepdims=0)]
    return model(nodes, [port("image", [1, 3, height, width])], [port("mean", [1, 3])])


def residual(spoilt: int | None = None) -> bytes:
    """Three convolutions of one image, with an Add between them. One may have other weights."""
    rng = np.random.default_rng(0)
    weights = {f"w{i}": rng.normal(0, 0.3, (3, 3, 3, 3)).astype("float32") for i in range(3)}
    if spoilt is not None:
        weights[f"w{spoilt}"] = weights[f"w{spoilt}"][::-1]
    nodes = [
        node("Conv", ["image", "w0"], ["conv0"], "Conv0", pads=[1] * 4),
        node("Relu", ["conv0"], ["relu0"], "Relu0"),
        node("MaxPool", ["relu0"], ["pooled"], "Pool", kernel_shape=[2, 2], strides=[2, 2]),
        node("Conv", ["pooled", "w1"], ["conv1"], "Conv1", pads=[1] * 4),
        node("Add", ["conv1", "pooled"], ["sum"], "Add"),
        node("Relu", ["sum"], ["relu1"], "Relu1"),
        node("Conv", ["relu1", "w2"], ["conv2"], "Conv2", pads=[1] * 4),
        node("Flatten", ["conv2"], ["y"], "Flatten"),
    ]
    return model(nodes, [port("image", [1, 3, 8, 8])], [port("y", [1, 48])], weights)


def save_with_external_weights(content: bytes, path: Any, location: str | None = None) -> None:
    """Without `location`, each tensor has a file of its own."""
    onnx.save_model(
        onnx.load_model_from_string(content),
        str(path),
        save_as_external_data=True,
        all_tensors_to_one_file=location is not None,
        location=location,
        size_threshold=0,
    )
