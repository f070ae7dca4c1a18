"""A description of a model's input or output, for tests that need no model."""

import numpy as np

from packcall.runtime.tflite import TensorInfo


def info(shape, dtype="float32", *, name="x", scale=0.0, zero_point=0):
    return TensorInfo(
        name=name, shape=shape, dtype=np.dtype(dtype), scale=scale, zero_point=zero_point
    )
