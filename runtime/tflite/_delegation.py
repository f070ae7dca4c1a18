"""Putting a model on an Edge TPU, or on any other external delegate."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from packcall.ffi import ModelError
from packcall.runtime._model._info import EDGE_TPU_OP, ModelBytes, Placement
from packcall.runtime._targets import Target
from packcall.runtime._targets._library import Library, library
from packcall.runtime.tflite import _claims, _runtime
from packcall.runtime.tflite._format import inspect
from packcall.runtime.tflite._plugin import Delegate, split_operators
from packcall.runtime.tflite._trial import Pair


class Delegation:
    """A model with a delegate that has been found, tried and opened. It keeps a TPU locked."""

    def __init__(self, model: ModelBytes, target: Target) -> None:
        started = time.perf_counter()
        self._model = model
        self._info = inspect(model)
        target.check_model(model.name, self._info)
        if target.kind == "cpu" and target.delegate is not None:
            found = Library(target.delegate)
        else:
            found = library(target.delegate)
        self._next_delegate: Callable[[], Delegate]
        if found.is_edge_tpu:  # Even when it is named as any other delegate, it needs the lock.
            target = target.for_tpu()
            target.check_model(model.name, self._info)
            self.pair, shared = _claims.claim(found, _runtime.for_tpu(), target, model.content)
            self._next_delegate = lambda: shared
        else:
            pair = self.pair = Pair(found, _runtime.load(), target.options, None)
            pair.ensure_safe(model.content)
            first = [pair.open()]  # Most delegates can serve only one interpreter.
            self._next_delegate = lambda: first.pop() if first else pair.open()
        self._open_ms = (time.perf_counter() - started) * 1e3

    def interpreter(self, num_threads: int, plain_kernels: bool) -> tuple[Any, Callable[[], None]]:
        """Make an `Interpreter`, and a check to call before each use of it."""
        delegate = self._next_delegate()

        def check() -> None:
            if delegate.inherited:
                raise ModelError(_claims.AFTER_FORK)

        check()
        module = self.pair.runtime.module
        options = _runtime.interpreter_options(module, num_threads, plain_kernels)
        return delegate.interpreter(module, self._model.content, **options), check

    def placement(self, interpreter: Any) -> dict[str, Any]:
        """Say what runs where, from an interpreter that is not yet allocated."""
        found, _, options, tpu = self.pair
        taken, left = split_operators(interpreter)
        if self._info.edge_tpu and not tpu and EDGE_TPU_OP not in taken:
            raise ModelError(
                f"it is compiled for the Edge TPU, and {found.path} does not take that part. Use "
                "the target edge_tpu, or the model that it was compiled from."
            )
        if not taken:
            raise ModelError(
                f"the delegate {found.path} took none of its operators "
                f"({', '.join(left)}), so all would run on the CPU. Convert the model to operators "
                "and types that the delegate supports, or leave the delegate out."
            )
        if tpu:  # The file tells of every subgraph.
            left = self._info.cpu_operators
            taken = {name: n for name, n in self._info.operators.items() if name not in left}
        where, path = (f"edge_tpu:{tpu.name}", tpu.path) if tpu else ("delegate", None)
        return Placement(
            where, path, found.path, found.version, options, taken, left, self._open_ms
        )._fields_set()
