"""The state of a model on the `interpreter` engine, and who may use it.

A `State` is used by one thread at a time: either it is that thread's own (`PerThread`), or a second
user is turned away (`Exclusive`). A lock around each call would not do, since another thread could
set its inputs between this one's `set_input` and `invoke`.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packcall.ffi import ModelError, Tensor
from packcall.runtime.tflite._interpreter import Engine
from packcall.runtime.tflite._ports import Ports


class State:
    """One interpreter, and what has been done to it. The methods are the module's functions."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._inputs = Ports("input", engine.inputs)
        self._outputs = Ports("output", engine.outputs)
        self._interpreter = engine.interpreter()
        self._unset = set(range(len(engine.inputs)))
        self._has_outputs = False  # they come from a successful run on the present inputs

    def set_input(self, key: object, value: object) -> None:
        position = self._inputs.find(key)
        self._write(position, self._inputs.accept(position, value))

    def get_input(self, key: object) -> NDArray[Any]:
        position = self._inputs.find(key)
        if position in self._unset:
            raise self._not_set(position)
        return self._engine.read(self._interpreter, self._engine.input_ids[position])

    def invoke(self) -> None:
        if self._unset:
            raise self._not_set(min(self._unset))
        self._has_outputs = False
        self._engine.invoke(self._interpreter)
        self._has_outputs = True

    def get_output(self, key: object, out: object = None) -> object:
        position = self._outputs.find(key)
        if not self._has_outputs:
            raise ModelError(
                "there is no output yet: call invoke() after set_input(), from the same thread. "
                "A run that fails leaves none."
            )
        array = self._engine.read(self._interpreter, self._engine.output_ids[position])
        if out is None:
            return array
        if not isinstance(out, Tensor):
            raise TypeError(f"out must be a NumPy array or a tensor, not {type(out).__name__}")
        target = np.asarray(out)
        if (target.dtype, target.shape) != (array.dtype, array.shape):
            raise (TypeError if target.dtype != array.dtype else ValueError)(
                f"output {key!r} is {array.dtype} {list(array.shape)}, "
                f"but out is {target.dtype} {list(target.shape)}"
            )
        target[...] = array
        return None

    def infer(self, *values: object) -> list[NDArray[Any]]:
        self._has_outputs = False
        if len(values) != len(self._inputs.infos):
            raise TypeError(
                f"the model takes {len(self._inputs.infos)} input(s) and was given {len(values)}. "
                f"Its inputs are {self._inputs}."
            )
        arrays = [self._inputs.accept(position, value) for position, value in enumerate(values)]
        for position, array in enumerate(arrays):
            self._write(position, array)
        self.invoke()
        return [self._engine.read(self._interpreter, i) for i in self._engine.output_ids]

    def reset_state(self) -> None:
        self._has_outputs = False
        if not self._engine.file.stateful:
            return
        # `reset_all_variables` leaves resource variables as they are, so start afresh.
        kept = {i: self.get_input(i) for i in range(len(self._inputs.infos)) if i not in self._unset}
        self._interpreter = self._engine.interpreter()
        for position, array in kept.items():
            self._write(position, array)

    def _write(self, position: int, array: NDArray[Any]) -> None:
        self._has_outputs = False
        self._interpreter.set_tensor(self._engine.input_ids[position], array)
        self._unset.discard(position)

    def _not_set(self, position: int) -> ModelError:
        return ModelError(
            f"input {self._inputs.infos[position]} has not been set: call set_input() first, from "
            "the same thread. Use instance() for a state that moves between threads."
        )


class PerThread:
    """Gives each calling thread its own state, which ends with the thread or with this object."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._local = threading.local()
        self._claim = threading.Lock()  # taken for good by the thread that uses a stateful model

    def bind(self, method: Callable[..., object]) -> Callable[..., object]:
        local = self._local

        def call(*args: object) -> object:
            return method(getattr(local, "state", None) or self._start(), *args)

        return call

    def _start(self) -> State:
        file = self._engine.file
        if file.stateful and not self._claim.acquire(blocking=False):
            raise ModelError(
                f"{file.name} keeps state between runs, and another thread has used it. Use "
                "instance(): one for each stream of inputs, which may move between threads."
            )
        state = self._local.state = State(self._engine)
        return state


class Exclusive:
    """Holds one state, for any thread, and refuses a call while another is under way."""

    def __init__(self, engine: Engine) -> None:
        self._state = State(engine)
        self._busy = threading.Lock()

    def bind(self, method: Callable[..., object]) -> Callable[..., object]:
        def call(*args: object) -> object:
            if not self._busy.acquire(blocking=False):
                raise ModelError(
                    "this instance is in use by another thread. "
                    "Take turns, or give each thread its own instance()."
                )
            try:
                return method(self._state, *args)
            finally:
                self._busy.release()

        return call
