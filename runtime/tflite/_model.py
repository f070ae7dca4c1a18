"""`create` and `Model`: the Python face of the module contract in `_module`.

Nothing here knows which engine runs the model, or in which process: it only passes FFI values.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packcall.ffi import Device, Module, Tensor, cpu
from packcall.runtime.tflite._file import HEADER_SIZE, check_header
from packcall.runtime.tflite._module import CREATE, UNNAMED
from packcall.runtime.tflite._ports import TensorInfo, from_value, positions

_LOCAL_CPU = cpu(0)


def create(
    path_or_bytes: str | os.PathLike[str] | bytes | bytearray | memoryview,
    dev: Device = _LOCAL_CPU,
    runtime_target: str = "cpu",
    num_threads: int = 1,
    engine: str = "auto",
) -> Model:
    """Load a TFLite model on `dev`, which may be remote. A path names a file on this machine.

    Raises `ModelError` if the file is not a whole model, or needs an operator that is missing.
    """
    if not isinstance(dev, Device):
        raise TypeError(f"dev must be a device, such as packcall.cpu(0), not {type(dev).__name__}")
    dev._require()
    name, data = _read(path_or_bytes)
    options = {
        "runtime_target": runtime_target,
        "num_threads": num_threads,
        "engine": engine,
        "name": name,
    }
    return Model(dev._host.get_function(CREATE)(data, dev, options))


def _read(source: object) -> tuple[str, bytes]:
    """A model's name and bytes. A file of another kind is refused before it is read or sent."""
    if isinstance(source, (bytes, bytearray, memoryview)):
        return UNNAMED, bytes(source)
    if not isinstance(source, (str, os.PathLike)):
        raise TypeError(f"a model is a path or bytes, not {type(source).__name__}")
    name = os.fsencode(source).decode(errors="replace")
    with open(source, "rb") as file:
        header = file.read(HEADER_SIZE)
        check_header(header, name)
        return name, header + file.read()


class Outputs(tuple[NDArray[Any], ...]):
    """The outputs of one run: a tuple of NumPy arrays that can also be indexed by name."""

    _positions: dict[str, int]

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            if key not in self._positions:
                raise KeyError(f"no output {key!r}: the model has {sorted(self._positions)}")
            key = self._positions[key]
        return super().__getitem__(key)


class Model:
    """A loaded model. Each thread that uses it has its own inputs and outputs.

    Attributes:
        module: The model's functions, for `time_evaluator` or to pass to native code.
        inputs, outputs: A `TensorInfo` for each, in the model's order.
        engine: The name of the engine that runs it.
        engine_version: The runtime behind that engine, such as "ai-edge-litert 2.4.1".
        load_ms: How long the runtime took to prepare the model, measured where it lives.
    """

    def __init__(self, module: Module) -> None:
        description = module["describe"]()
        self.module = module
        self.inputs: tuple[TensorInfo, ...] = tuple(map(from_value, description["inputs"]))
        self.outputs: tuple[TensorInfo, ...] = tuple(map(from_value, description["outputs"]))
        self.engine: str = description["engine"]
        self.engine_version: str = description["engine_version"]
        self.load_ms: float = description["load_ms"]
        self._output_positions = positions(self.outputs)
        self._set_input = module["set_input"]
        self._invoke = module["invoke"]
        self._get_input = module["get_input"]
        self._get_output = module["get_output"]
        self._infer = module["infer"]

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, infos)) for infos in (self.inputs, self.outputs))
        return f"<Model {inputs} -> {outputs}>"

    def __call__(self, *inputs: NDArray[Any] | Tensor) -> Outputs:
        """Set every input, run, and fetch every output, in one call."""
        outputs = Outputs(map(np.asarray, self._infer(*inputs)))
        outputs._positions = self._output_positions
        return outputs

    def map(self, frames: Iterable[Any]) -> Iterator[Outputs]:
        """Yield `model(frame)` for each frame, in order. A frame of several inputs is a tuple."""
        for frame in frames:
            yield self(*frame) if isinstance(frame, tuple) else self(frame)

    def set_input(self, index: int | str, value: NDArray[Any] | Tensor) -> None:
        """Copy in an input, by index or name. Its type and shape must be the model's."""
        self._set_input(index, value)

    def invoke(self) -> None:
        """Run the model on the inputs that this thread has set."""
        self._invoke()

    def get_input(self, index: int | str) -> Tensor:
        """A copy of an input, by index or name, on the model's device."""
        tensor: Tensor = self._get_input(index)
        return tensor

    def get_output(self, index: int | str) -> Tensor:
        """A copy of an output of this thread's last run, by index or name, on the model's device."""
        tensor: Tensor = self._get_output(index)
        return tensor

    def instance(self) -> Model:
        """The same model with one new state, which any thread may use, one at a time."""
        return Model(self.module["instance"]())

    def reset_state(self) -> None:
        """Forget earlier runs, in a model that keeps state. The inputs stay set."""
        self.module["reset_state"]()
