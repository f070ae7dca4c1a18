"""The `interpreter` engine: the Python `Interpreter` of ai-edge-litert or of tflite-runtime.

core/interpreter.c calls this, as the `Engine` of _model/core/model.h describes, with arguments that
it has checked.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from packcall.ffi import ModelError, Tensor, register_func
from packcall.runtime._model import ModelBytes
from packcall.runtime._model._tensors import STRING, pack_strings, unpack_strings
from packcall.runtime.tflite import _runtime

if TYPE_CHECKING:
    from numpy.typing import NDArray

_FAILURES = (RuntimeError, ValueError)


class _Failures:
    """An `Interpreter` repeats all its earlier messages in each error, run together."""

    def __init__(self, diagnose: Callable[[str], str | None] = lambda _: None) -> None:
        self._earlier = ""
        self._diagnose = diagnose

    def latest(self, error: Exception) -> ModelError:
        message = str(error)
        if isinstance(error, RuntimeError):  # A ValueError is not made of those messages.
            self._earlier, message = message, message.removeprefix(self._earlier) or message
        message = re.sub(r"(?<=\S)(?=Node number \d)", " ", message)
        cause = self._diagnose(message)
        return ModelError(f"{cause} The runtime said: {message}" if cause else message)


@register_func("packcall.tflite.interpreter.version")
def _version() -> str:
    return _runtime.load().description


@register_func("packcall.tflite.interpreter.load")
def _load(data: bytes, num_threads: int) -> Callable[[bool], Callable[..., Any]]:
    def start(plain_kernels: bool) -> Callable[..., Any]:
        failures = _Failures()
        try:
            module = _runtime.load().module
            options = _runtime.interpreter_options(module, num_threads, plain_kernels)
            interpreter = module.Interpreter(model_content=data, **options)
        except _FAILURES as error:
            raise failures.latest(error) from None
        return functools.partial(
            _prepare, interpreter, None, failures, collections.defaultdict(_Variables)
        )

    return start


@register_func("packcall.tflite.interpreter.delegate")
def _delegate(
    data: bytes, name: str, engine: str, *asked: object
) -> tuple[str, Callable[..., Any], Callable[[], dict[str, Any]]]:
    """`asked` is the target, the delegate and its options."""
    from packcall.runtime._targets import _symptoms, parse
    from packcall.runtime.tflite._delegation import Delegation

    target = parse(*asked)
    target.check_engine(engine)
    delegation = Delegation(ModelBytes(name, data), target)
    placement: dict[str, Any] = {}

    def load(num_threads: int) -> Callable[[bool], Callable[..., Any]]:
        def start(plain_kernels: bool) -> Callable[..., Any]:
            failures = _Failures(_symptoms.diagnose)
            try:
                interpreter, check = delegation.interpreter(num_threads, plain_kernels)
            except _FAILURES as error:
                raise failures.latest(error) from None
            found = delegation.placement(interpreter)
            if placement and found != placement:
                raise ModelError(
                    f"this time the delegate took {found['delegated_operators']}, and at first "
                    f"{placement['delegated_operators']}. Its device may have room for only one "
                    "copy of the model: share one instance() between threads."
                )
            placement.update(found)
            return functools.partial(
                _prepare, interpreter, check, failures, collections.defaultdict(_Variables)
            )

        return start

    return delegation.pair.runtime.description, load, placement.copy


def _prepare(
    interpreter: Any,
    check: Callable[[], None] | None,
    failures: _Failures,
    variables: Mapping[int, _Variables],
    subgraph: int,
    inputs: Sequence[tuple[int, str, Tensor]],
    outputs: Sequence[tuple[int, str]],
    variable_ids: Sequence[int],
) -> tuple[list[list[int]], Callable[[bool], None], Callable[[int], NDArray[Any]]]:
    """Return a plan. Each port is a tensor's id and type. An input also has its memory."""
    if check:
        check()
    graph = _Subgraph(interpreter, subgraph) if subgraph else interpreter
    arrays = {tensor_id: np.asarray(tensor) for tensor_id, _, tensor in inputs}
    strings = {tensor_id for tensor_id, dtype, _ in inputs if dtype == STRING}

    def shape(tensor_id: int) -> list[int]:
        if isinstance(graph, _Subgraph):
            return graph.shape(tensor_id)
        ports = graph.get_input_details() + graph.get_output_details()
        return next(list(map(int, port["shape"])) for port in ports if port["index"] == tensor_id)

    def run(inputs_changed: bool) -> None:
        if check:
            check()
        try:
            if inputs_changed:
                for tensor_id, array in arrays.items():
                    if tensor_id in strings:
                        graph.set_tensor(tensor_id, unpack_strings(array))
                    elif array.size:
                        graph.set_tensor(tensor_id, array)
            graph.invoke()
        except _FAILURES as error:
            raise failures.latest(error) from None

    def read(output: int) -> NDArray[Any]:
        tensor_id, dtype = outputs[output]
        try:
            array = np.asarray(graph.get_tensor(tensor_id))
        except ValueError as error:
            if 0 not in shape(tensor_id):
                raise failures.latest(error) from None
            # An empty tensor has no storage, which the runtime counts as a mistake.
            array = np.empty(shape(tensor_id), object if dtype == STRING else dtype)
        return pack_strings(array) if dtype == STRING else array

    try:
        with variables[subgraph].kept(graph, variable_ids):
            for tensor_id, array in arrays.items():
                wanted = array.shape[:-1] if tensor_id in strings else array.shape
                if list(wanted) != shape(tensor_id):
                    graph.resize_tensor_input(tensor_id, np.array(wanted, np.int32))
            graph.allocate_tensors()
    except _FAILURES as error:
        raise failures.latest(error) from None
    return [shape(tensor_id) for tensor_id, _ in outputs], run, read


class _Variables:
    """Carries a subgraph's variable tensors over a change of shape, which would clear them."""

    def __init__(self) -> None:
        self._allocated = False
        self._values: dict[int, NDArray[Any]] = {}

    @contextlib.contextmanager
    def kept(self, graph: Any, tensor_ids: Sequence[int]) -> Iterator[None]:
        """If the allocation fails, the values wait here for one that succeeds."""
        if self._allocated:
            self._values = {tensor_id: graph.get_tensor(tensor_id) for tensor_id in tensor_ids}
        self._allocated = False
        yield
        for tensor_id, value in self._values.items():
            graph.set_tensor(tensor_id, value)
        self._allocated = True


class _Subgraph:
    """The methods of `Interpreter`, which reach only the first subgraph, for any other.

    The public way there, a signature runner, cannot set, run and read in separate steps, and bars
    all other use of its interpreter.
    """

    def __init__(self, interpreter: Any, index: int) -> None:
        self._interpreter = interpreter
        self._index = index

    def _call(self, method: str, *args: Any) -> Any:
        return getattr(self._interpreter._interpreter, method)(*args, self._index)

    def shape(self, tensor_id: int) -> list[int]:
        """Before 2.12, only a tensor's value tells its shape. [-1] stands for one that has none."""
        with contextlib.suppress(TypeError):
            return list(map(int, self._call("TensorSize", tensor_id)))
        with contextlib.suppress(ValueError):
            return list(self.get_tensor(tensor_id).shape)
        return [-1]

    def resize_tensor_input(self, tensor_id: int, shape: NDArray[np.int32]) -> None:
        self._call("ResizeInputTensor", tensor_id, shape, False)

    def allocate_tensors(self) -> None:
        self._call("AllocateTensors")

    def set_tensor(self, tensor_id: int, array: NDArray[Any]) -> None:
        self._call("SetTensor", tensor_id, array)

    def invoke(self) -> None:
        self._call("Invoke")

    def get_tensor(self, tensor_id: int) -> Any:
        return self._call("GetTensor", tensor_id)
