"""The files of `doctor --self-test`: one small network in three forms, and what NumPy makes of it.

From tools, `python -m modelgen.self_test` writes them into the package.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from modelgen._builder import Builder

FOLDER = Path(__file__).resolve().parents[2] / "api/_self_test"
_STEP = 1 / 32  # This is the scale of every int8 activation.
_WEIGHT_STEP = 1 / 128
_RELU, _VALID = 1, 1


def _integers(seed: int, *shape: int) -> NDArray[np.int8]:
    return np.random.RandomState(seed).randint(-63, 64, shape).astype(np.int8)


_FULL, _DEPTHWISE, _POINTWISE = (
    _integers(seed, *shape) for seed, shape in enumerate([(8, 3, 3, 3), (1, 3, 3, 8), (8, 1, 1, 8)])
)


def model(dtype: str) -> bytes:
    """A convolution, a depthwise one and a pointwise one, as in a MobileNet."""
    builder = Builder()
    graph, is_int8 = builder.graph(), dtype == "int8"
    scale = _STEP * is_int8
    x = graph.input("image", (1, 12, 12, 3), dtype, scale=scale)
    for weights, size in (_FULL, 10), (_DEPTHWISE, 8), (_POINTWISE, 8):
        real = (weights * _WEIGHT_STEP).astype(np.float32)
        kernel = graph.constant(weights, _WEIGHT_STEP) if is_int8 else graph.constant(real)
        bias = graph.constant(np.zeros(8, "int32" if is_int8 else dtype), scale * _WEIGHT_STEP)
        options = {"padding": _VALID, "strideW": 1, "strideH": 1}
        if weights is _POINTWISE:
            y = graph.output("features", (1, size, size, 8), dtype, scale=scale)
        else:
            y = graph.tensor((1, size, size, 8), dtype, scale=scale)
            options["fusedActivationFunction"] = _RELU
        if weights is _DEPTHWISE:
            options["depthMultiplier"] = 1
            graph.op(
                "DEPTHWISE_CONV_2D", [x, kernel, bias], [y], "DepthwiseConv2DOptions", **options
            )
        else:
            graph.op("CONV_2D", [x, kernel, bias], [y], "Conv2DOptions", **options)
        x = y
    return builder.build()


def onnx_model() -> bytes:
    """The same in float32, with the same inputs and outputs. ONNX convolves channels first."""
    from modelgen.onnx_models import model, node, port

    kernels = {
        "full": _FULL.transpose(0, 3, 1, 2),
        "depthwise": _DEPTHWISE.transpose(3, 0, 1, 2),
        "pointwise": _POINTWISE.transpose(0, 3, 1, 2),
    }
    nodes = [
        node("Transpose", ["image"], ["a"], perm=[0, 3, 1, 2]),
        node("Conv", ["a", "full"], ["b"]),
        node("Relu", ["b"], ["c"]),
        node("Conv", ["c", "depthwise"], ["d"], group=8),
        node("Relu", ["d"], ["e"]),
        node("Conv", ["e", "pointwise"], ["f"]),
        node("Transpose", ["f"], ["features"], perm=[0, 2, 3, 1]),
    ]
    weights = {name: (each * _WEIGHT_STEP).astype(np.float32) for name, each in kernels.items()}
    return model(nodes, [port("image", (1, 12, 12, 3))], [port("features", (1, 8, 8, 8))], weights)


def cases() -> dict[str, NDArray[Any]]:
    """Four images, in steps of `step`, and the real outputs for each."""
    images = _integers(3, 4, 12, 12, 3) // 2  # At this size, no int8 activation saturates.
    windows = sliding_window_view(images * _STEP, (3, 3), (1, 2))
    x = np.einsum("nhwcij,oijc->nhwo", windows, _FULL * _WEIGHT_STEP).clip(0)
    windows = sliding_window_view(x, (3, 3), (1, 2))
    x = np.einsum("nhwcij,ijc->nhwc", windows, _DEPTHWISE[0] * _WEIGHT_STEP).clip(0)
    x = x @ (_POINTWISE[:, 0, 0].T * _WEIGHT_STEP)
    return {"images": images, "step": np.array(_STEP), "outputs": x.astype(np.float32)}


if __name__ == "__main__":
    for name in "float32", "int8":
        (FOLDER / f"{name}.tflite").write_bytes(model(name))
    (FOLDER / "float32.onnx").write_bytes(onnx_model())
    arrays: dict[str, Any] = cases()
    np.savez(FOLDER / "cases.npz", **arrays)
