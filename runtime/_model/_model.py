"""`Model`: the Python face of the module contract in core/module.h.

Nothing here knows which engine runs the model, or in which process: it only passes FFI values.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Union, cast

import numpy as np

from packcall.ffi import Device, Error, Function, Module, Tensor, cpu, register_func
from packcall.ffi._binding import binding
from packcall.ffi._device import check_device
from packcall.ffi._local import LOCAL
from packcall.ffi._native import as_array
from packcall.runtime._model._info import Format, ModelBytes, Placement
from packcall.runtime._model._profile import Profile, profile
from packcall.runtime._model._tensors import (
    STRING,
    Outputs,
    TensorInfo,
    infos,
    outputs_class,
    pack_strings,
    positions,
    unpack_strings,
)

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from packcall.runtime._targets import Target

LOCAL_CPU = cpu(0)
MAX_THREADS = 256  # core/options.c enforces it. This copy lets a caller refuse before it loads.
Shapes = Mapping[Union[int, str], Iterable[int]]

_REFUSALS = (TypeError, ValueError)
_OPEN = "packcall.model.open"


def load_as(
    kind: Format,
    model: ModelBytes,
    dev: Device,
    target: Target,
    threads: int,
    engine: str,
    signature: str | None,
    shapes: Shapes | None,
    xnnpack: bool = True,
) -> Model:
    """Load a model of a known format, in one call. The options are those of core/options.c."""
    host = check_device(dev)._host
    options: dict[str, object] = {
        "name": model.name,
        "runtime_target": str(target),
        "num_threads": threads,
        "engine": engine,
        "signature": signature,
        "shapes": None if shapes is None else plain_shapes(shapes),
        "xnnpack": bool(xnnpack),
    }
    if not target.on_cpu:
        options.update(delegate=target.delegate, delegate_options=target.options)
    if model.files:
        options["files"] = {name: host.cached(content) for name, content in model.files}
    create, open_model = host.get_function(f"packcall.{kind.name}.create"), host.get_function(_OPEN)
    try:
        module, parts = open_model(create, host.cached(model.content), dev, options)
        return Model(module, _parts=parts)
    except MemoryError as error:
        raise MemoryError(f"cannot load {model.name}: {error or 'out of memory'}") from error


@register_func(_OPEN)
def _open(create: Function, *args: Any) -> tuple[Module, dict[str, Any]]:
    module = create(*args)
    return module, _parts_of(module)


def _parts_of(module: Module) -> dict[str, Any]:
    names = "describe", "set_input", "invoke", "get_output", "infer"
    functions = {name: module[name] for name in names}
    return {**functions, "description": functions["describe"]()}


def plain_shapes(shapes: Shapes) -> dict[int | str, list[int]]:
    try:
        return {key: list(map(operator.index, shape)) for key, shape in shapes.items()}
    except (AttributeError, TypeError):
        raise TypeError(
            f"shapes must map inputs to shapes, like {{0: (1, 224, 224, 3)}}, not {shapes!r}"
        ) from None


def _call_remotely(infer: Function, inputs: tuple[Any, ...], cls: type[Outputs]) -> Outputs:
    return cls(map(np.asarray, infer(*inputs)))


def _is_string(info: TensorInfo) -> bool:
    return isinstance(info.dtype, str) and info.dtype == STRING


def _packed(ports: Sequence[TensorInfo], values: Sequence[Any]) -> tuple[Any, ...]:
    """A wrong number of values is left for the module to refuse."""
    packed = (pack_strings(x) if _is_string(port) else x for port, x in zip(ports, values))
    return (*packed, *values[len(ports) :])


def _unpacked(cls: type[Outputs], tensors: Iterable[Any]) -> Outputs:
    pairs = zip(cls._infos, tensors)
    return cls(unpack_strings(x) if _is_string(port) else np.asarray(x) for port, x in pairs)


def _call_with_strings(
    ports: Sequence[TensorInfo], infer: Function, inputs: tuple[Any, ...], cls: type[Outputs]
) -> Outputs:
    return _unpacked(cls, infer(*_packed(ports, inputs)))


class Model:
    """A loaded model. Each thread that uses it has its own inputs and outputs.

    `packcall.runtime.load` makes one. `Model(module)` wraps the module that a factory gave.

    Attributes:
        module: The model's functions, for `time_evaluator` or to pass to native code.
        inputs, outputs: A `TensorInfo` for each, in the model's order.
        signatures: The keys of all the model's signatures.
        signature_key: The one that this object runs, or None if the model names none.
        stateful: Whether a run may depend on the runs before it.
        engine: "native" or "interpreter" for TFLite, "onnxruntime", or "relax" for TVM.
        engine_version: The runtime behind that engine, such as "ai-edge-litert 2.4.1".
        load_ms: How long the runtime took to prepare the model, measured where it lives.
        placement: What runs on a GPU, an Edge TPU or a delegate, or None if all is on the CPU.
    """

    def __init__(self, module: Module, *, _parts: Mapping[str, Any] | None = None) -> None:
        if not isinstance(module, Module):
            raise TypeError(
                f"Model() wraps a model's module, not a {type(module).__name__}. "
                "Load a path or bytes with tflite.create()."
            )
        parts = _parts or _parts_of(module)
        description = parts["description"]
        self.module = module
        self.inputs: tuple[TensorInfo, ...] = infos(description["inputs"])
        self.outputs: tuple[TensorInfo, ...] = infos(description["outputs"])
        self.signatures: tuple[str, ...] = description["signatures"]
        self.signature_key: str | None = description["signature"]
        self.stateful: bool = description["stateful"]
        self.engine: str = description["engine"]
        self.engine_version: str = description["engine_version"]
        self._engine_note: str = description["engine_note"]
        self.load_ms: float = description["load_ms"]
        placement = description["placement"]
        self.placement: Placement | None = Placement(**placement) if placement else None

        self._describe = parts["describe"]
        self._set_input = parts["set_input"]
        self._invoke = parts["invoke"]
        self._get_output = parts["get_output"]
        self._infer = module._host.fetching(parts["infer"])
        self._input_positions: dict[Any, int] = {i: i for i in range(len(self.inputs))}
        self._input_positions.update(positions(self.inputs))
        self._outputs = outputs_class(self.outputs)
        local = module._host is LOCAL
        self._as_array: Callable[[Any], Any] = as_array if local else np.asarray
        self._call: Callable[..., Outputs] = binding.call_for_arrays if local else _call_remotely
        self._has_strings = any(map(_is_string, self.inputs + self.outputs))
        if self._has_strings:
            self._call = functools.partial(_call_with_strings, self.inputs)

    @property
    def engine_note(self) -> str:
        """Why "auto" passed over the native engine, and whether XNNPACK was left out; or ""."""
        with contextlib.suppress(Error):  # A run can add to it. A lost board leaves the last one.
            self._engine_note = self._describe()["engine_note"]
        return self._engine_note

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, each)) for each in (self.inputs, self.outputs))
        return f"<Model {inputs} -> {outputs}>"

    def __call__(
        self, /, *inputs: NDArray[Any] | Tensor, **named: NDArray[Any] | Tensor
    ) -> Outputs:
        """Set every input, run, and fetch every output, in one call."""
        try:
            if named:
                inputs = self._in_order(inputs, named)
            return self._call(self._infer, inputs, self._outputs)
        except _REFUSALS:
            self._unset(*range(len(self.inputs)))
            raise

    def map(self, frames: Iterable[Any], *, ahead: bool = False) -> Iterator[Outputs]:
        """Yield `model(frame)` for each frame, in order.

        A frame of several inputs is a tuple, or a dict by index or name. If `frames` is a list, a
        tuple or an array, a remote model sends several frames ahead, to hide the network's latency.
        From any other iterable it reads a frame only after it has yielded the previous result. Pass
        `ahead=True` to read ahead there too, if the iterable neither waits nor depends on the
        results. A stateful model never runs ahead.
        """
        source = iter(frames)
        stored = isinstance(frames, (Sequence, np.ndarray))

        def ready() -> bool:
            return not self.stateful and (
                operator.length_hint(source, ahead) > 0 if stored else ahead
            )

        try:
            for tensors in self.module._host.map(self._infer, map(self._arguments, source), ready):
                if self._has_strings:
                    yield _unpacked(self._outputs, tensors)
                else:
                    yield self._outputs(map(self._as_array, tensors))
        except _REFUSALS:
            self._unset(*range(len(self.inputs)))
            raise

    def set_input(self, index: int | str, value: NDArray[Any] | Tensor) -> None:
        """Copy in an input, by index or name. Nothing is cast, and its shape must fit."""
        try:
            strings = self._has_strings and self._holds_strings(self.inputs, index)
            self._set_input(index, pack_strings(value) if strings else value)
        except _REFUSALS:
            self._unset(index)
            raise

    def invoke(self) -> None:
        """Run the model on the inputs that this thread has set."""
        self._invoke()

    def get_input(self, index: int | str) -> Tensor:
        """Return a copy of an input, by index or name, on the model's device."""
        return self._given(self.inputs, index, self.module["get_input"](index))

    def get_output(self, index: int | str) -> Tensor:
        """Return a copy of an output of this thread's last run, on the model's device."""
        tensor: Tensor = self._get_output(index)
        return self._given(self.outputs, index, tensor) if self._has_strings else tensor

    def reset_state(self) -> None:
        """Forget earlier runs, in a model that keeps state. The inputs stay set."""
        self.module["reset_state"]()

    def instance(self) -> Model:
        """Return the same model with one new state, which any thread may use, one at a time."""
        return Model(self.module["instance"]())

    def signature(self, key: str) -> Model:
        """Return another of the model's signatures. It shares variables with this one."""
        return Model(self.module["signature"](key))

    def profile(self, runs: int = 50, max_secs: float = 10) -> Profile:
        """Time each operator, on a copy of the inputs that this thread has set.

        It stops after `runs` runs or `max_secs` seconds (0 for no limit). Only the engines
        native and onnxruntime have a profiler.
        """
        return profile(self.module, runs, max_secs)

    def _unset(self, *keys: int | str) -> None:
        """The module unsets an input that it refuses, but never sees one that Python refuses."""
        for key in keys:
            with contextlib.suppress(*_REFUSALS):
                self._set_input(key, None)

    def _arguments(self, frame: Any) -> tuple[Any, ...]:
        if isinstance(frame, dict):
            frame = self._in_order((), frame)
        values = frame if isinstance(frame, tuple) else (frame,)
        return _packed(self.inputs, values) if self._has_strings else values

    def _given(self, ports: Sequence[TensorInfo], key: int | str, tensor: Tensor) -> Tensor:
        """No `Tensor` holds strings, so those are given as a NumPy array of bytes."""
        value: Any = unpack_strings(tensor) if self._holds_strings(ports, key) else tensor
        return cast(Tensor, value)

    def _holds_strings(self, ports: Sequence[TensorInfo], key: int | str) -> bool:
        position = positions(ports).get(key) if isinstance(key, str) else key
        return any(_is_string(port) for i, port in enumerate(ports) if i == position)

    def _in_order(self, leading: Sequence[Any], named: Mapping[Any, Any]) -> tuple[Any, ...]:
        values = dict(enumerate(leading))
        for name, value in named.items():
            position = self._input_positions.get(name)
            if position is None:
                listed = ", ".join(map(str, self.inputs))
                raise ValueError(f"the model has no input {name!r}. Its inputs are {listed}.")
            if position in values:
                raise TypeError(f"input {self.inputs[position]} was given twice")
            values[position] = value
        for position, info in enumerate(self.inputs):
            if position not in values:
                raise TypeError(f"input {info} was not given")
        return tuple(values[position] for position in range(len(values)))
