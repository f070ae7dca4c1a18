"""The module that `tvm.tflite_runtime.create` gave until TVM 0.23, over a packcall model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from packcall.ffi import Device, Error, Function, Module
from packcall.rpc._errors import RPCError
from packcall.runtime import tflite

_RUNNING = ("invoke", "run", "infer")


class OldRuntime(Module):
    """It has all the model's functions, and `set_num_threads`.

    A model's threads are fixed when it is loaded, so that function loads it again. A client keeps
    the functions that it has looked up, so each is a `Forwarder`.
    """

    def __init__(self, runtime_target: str, model: memoryview, dev: Device) -> None:
        if not isinstance(model, memoryview):
            raise TypeError(f"expected the model's bytes, not {type(model).__name__}")
        self._source = bytes(model), dev, runtime_target
        self._threads = 1
        self._has_run = False
        self._functions: dict[str, Function] = {}
        self.model = tflite.create(*self._source)
        self._host = dev._host

    @property
    def name(self) -> str:
        return self.model.module.name

    def find(self, name: str) -> Callable[..., Any] | None:
        if name == "set_num_threads":
            return self._set_num_threads
        return Forwarder(self, name) if name in self.model.module else None

    def _find(self, name: str) -> Function | None:
        """Return the function of the model as it is now, for a call that is about to be made."""
        self._has_run |= name in _RUNNING
        if name not in self._functions and (function := self.model.module._find(name)):
            self._functions[name] = function
        return self._functions.get(name)

    def _set_num_threads(self, count: int) -> None:
        threads = 1 if count in (-1, 0) else count  # TFLite reads them so.
        if threads == self._threads:
            return
        if self.model.stateful and self._has_run:
            raise ValueError(
                "set_num_threads loads the model again, which would lose the state of its runs so "
                "far. Call it before the first invoke."
            )
        model = tflite.create(*self._source, num_threads=threads)
        for index in range(len(model.inputs)):
            try:
                value = self.model.get_input(index)
            except RPCError:
                raise
            except (Error, RuntimeError, ValueError):
                continue  # It has yet to be set.
            model.set_input(index, value)
        self.model, self._threads, self._functions = model, threads, {}


class Forwarder:
    def __init__(self, runtime: OldRuntime, name: str) -> None:
        self._runtime = runtime
        self._name = name

    def __call__(self, *args: Any) -> Any:
        return self._runtime[self._name](*map(for_worker, args))


def for_worker(value: Any) -> Any:
    """An argument as the worker can take it. Nothing of the adapter's is lent to it."""
    if isinstance(value, memoryview):
        return bytes(value)
    if isinstance(value, OldRuntime):
        return value.model.module
    if callable(value) and not isinstance(value, Function):
        raise TypeError("a function of the TVM adapter's cannot be passed as an argument")
    return value
