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
