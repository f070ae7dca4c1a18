"""ONNX models, beside `InferenceSession.run` of the same ONNX Runtime."""

import os

import numpy as np
import pytest

from packcall import runtime
from support import formats

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It must be set before ONNX Runtime loads.
models = formats.onnx_models()

MODELS = {
    "two operators": (models.affine, 0.6),
    "eight convolutions": (lambda: models.convnet(size=56, channels=64, depth=8), 1.02),
}


@pytest.mark.parametrize("name", MODELS)
def test_one_call(ratio, name):
    import onnxruntime

    make, target = MODELS[name]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    model, run = runtime.load(make()), onnxruntime.InferenceSession(make(), options).run
    (port,) = model.inputs
    x = np.random.default_rng(0).uniform(-1, 1, port.shape).astype(port.dtype)
    feed = {port.name: x}
    assert model(x)[0].tobytes() == run(None, feed)[0].tobytes()
    ratio(
        f"model(x), ONNX, {name}",
        lambda: model(x),
        lambda: run(None, feed),
        peer_name="InferenceSession.run",
        at_most=target,
    )
