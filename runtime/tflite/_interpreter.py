"""The `interpreter` engine: the Python `Interpreter` of ai-edge-litert or of tflite-runtime.

This is the only file that touches either package, and it imports one at the first load. Every
failure of theirs leaves here as a `ModelError`.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import re
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packcall.ffi import Error, ModelError
from packcall.runtime.tflite._file import ModelFile
from packcall.runtime.tflite._ports import TensorInfo

_PACKAGES = ("ai_edge_litert", "tflite_runtime")  # in order of preference
_BUNDLED_CUSTOM_OPS = {"AudioSpectrogram", "Mfcc", "NumericVerify", "TFLite_Detection_PostProcess"}
_FAILURES = (RuntimeError, ValueError)
_UNRESOLVED = re.compile(r"unresolved custom op: (.+?)\.\n|(Select TensorFlow op)")


class Engine:
    """A loaded model. It makes any number of interpreters, which share the model's bytes."""

    name = "interpreter"

    def __init__(self, file: ModelFile, num_threads: int) -> None:
        self.file = file
        self._num_threads = num_threads
        self._interpreter_class, self.version = _runtime()

        start = time.perf_counter()
        first = self._build()
        self.load_ms = (time.perf_counter() - start) * 1e3

        # A detection model knows the shapes of its outputs only now that it is prepared.
        inputs, outputs = first.get_input_details(), first.get_output_details()
        self.inputs = [_info(details) for details in inputs]
        self.outputs = [_info(details) for details in outputs]
        self.input_ids = [int(details["index"]) for details in inputs]
        self.output_ids = [int(details["index"]) for details in outputs]
        self._unused = [first]
        if file.custom_ops - _BUNDLED_CUSTOM_OPS:
            self._check_custom_ops()

    def interpreter(self) -> Any:
        """An interpreter that has never run. The first caller gets the one built at load."""
        try:
            return self._unused.pop()
        except IndexError:
            return self._build()

    def invoke(self, interpreter: Any) -> None:
        try:
            interpreter.invoke()
        except _FAILURES as error:
            raise self._explain(error, "failed to run") from None

    def read(self, interpreter: Any, tensor_id: int) -> NDArray[Any]:
        """A copy of a tensor."""
        try:
            array: NDArray[Any] = interpreter.get_tensor(tensor_id)
        except ValueError as error:
            # A tensor with no elements has no storage, which `get_tensor` takes for a mistake.
            for details in interpreter.get_input_details() + interpreter.get_output_details():
                if details["index"] == tensor_id and 0 in details["shape"]:
                    return np.empty(details["shape"], details["dtype"])
            raise self._explain(error, "left a tensor unwritten") from None
        return array

    def _build(self) -> Any:
        try:
            interpreter = self._interpreter_class(
                model_content=self.file.data, num_threads=self._num_threads
            )
            interpreter.allocate_tensors()
        except _FAILURES as error:
            raise self._explain(error, "cannot be loaded") from None
        return interpreter

    def _check_custom_ops(self) -> None:
        """Run once: operators that follow a tensor of unknown shape are resolved only by a run."""
        trial = self._build()
        for tensor_id, info in zip(self.input_ids, self.inputs):
            trial.set_tensor(tensor_id, np.zeros(info.shape, info.dtype))
        try:
            trial.invoke()
        except _FAILURES as error:
            if _UNRESOLVED.search(str(error)):  # any other failure may be down to the zeros
                raise self._explain(error, "cannot be loaded") from None

    def _explain(self, error: Exception, what: str) -> ModelError:
        name = self.file.name
        unresolved = _UNRESOLVED.search(str(error))
        if not unresolved:
            return ModelError(f"{name} {what} on {self.version}: {' '.join(str(error).split())}")
        if unresolved[1] == "edgetpu-custom-op":
            return ModelError(
                f"{name} is compiled for the Edge TPU ('edgetpu-custom-op') and cannot run on the "
                "CPU. Use the model that it was compiled from."
            )
        needed = f"the custom op {unresolved[1]!r}" if unresolved[1] else "TensorFlow (Flex) ops"
        return ModelError(
            f"{name} needs {needed}, which {self.version} does not have. "
            "Convert the model with built-in operators only."
        )


def _info(details: dict[str, Any]) -> TensorInfo:
    scale, zero_point = details["quantization"]
    shape = tuple(details["shape"].tolist())
    return TensorInfo(details["name"], shape, np.dtype(details["dtype"]), scale, zero_point)


@functools.cache
def _runtime() -> tuple[Any, str]:
    """The `Interpreter` class, and the name and version of the package that it is from."""
    package = next(filter(importlib.util.find_spec, _PACKAGES), None)
    if package is None:
        raise Error(
            "no TFLite runtime is installed. Run `pip install ai-edge-litert`, "
            "or `pip install tflite-runtime 'numpy<2'` on an older board."
        )
    if package == "tflite_runtime" and not np.__version__.startswith("1."):
        raise Error(
            f"tflite-runtime does not work with NumPy {np.__version__}. "
            "Run `pip install 'numpy<2'` or `pip install ai-edge-litert`."
        )
    interpreter = importlib.import_module(f"{package}.interpreter")
    version = importlib.import_module(package).__version__
    return interpreter.Interpreter, f"{package.replace('_', '-')} {version}"
