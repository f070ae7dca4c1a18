"""What a model should give: the answer of the Python `Interpreter`, driven with no packcall."""

import numpy as np

try:
    from ai_edge_litert.interpreter import Interpreter
except ModuleNotFoundError:
    from tflite_runtime.interpreter import Interpreter


class Oracle:
    """Called like a model. It keeps its state between calls."""

    def __init__(self, content, num_threads=1):
        self.interpreter = Interpreter(model_content=content, num_threads=num_threads)

    def __call__(self, *inputs):
        interpreter = self.interpreter
        ports = interpreter.get_input_details()
        for port, array in zip(ports, inputs):
            if tuple(port["shape"]) != array.shape:
                interpreter.resize_tensor_input(port["index"], array.shape)
        interpreter.allocate_tensors()
        for port, array in zip(ports, inputs):
            interpreter.set_tensor(port["index"], array)
        interpreter.invoke()
        return [interpreter.get_tensor(port["index"]) for port in interpreter.get_output_details()]


def assert_same(found, expected):
    """Byte for byte, for two sequences of arrays or tensors."""
    found, expected = ([np.asarray(each) for each in side] for side in (found, expected))
    assert [(a.dtype, a.shape) for a in found] == [(a.dtype, a.shape) for a in expected]
    for ours, theirs in zip(found, expected):
        if ours.tobytes() != theirs.tobytes():
            raise AssertionError(f"expected\n{theirs!r}\nbut found\n{ours!r}")


def noise(shape, dtype="float32", seed=0):
    """Seeded values: over the whole range of an integer type, or else from -1 to 1."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return np.asarray(rng.integers(limits.min, limits.max, shape, dtype, endpoint=True))
    real, imaginary = rng.uniform(-1, 1, (2, *shape))
    return np.asarray({"b": real > 0, "c": real + 1j * imaginary}.get(dtype.kind, real), dtype)


def inputs_for(model, seed=0):
    return [noise(info.shape, info.dtype, (seed, i)) for i, info in enumerate(model.inputs)]
