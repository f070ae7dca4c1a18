"""Putting a model on an Edge TPU, or on any other external delegate.

All the models and threads on one TPU share a delegate, and libedgetpu has them take turns. The
device is closed, and then unlocked, when the last of them is gone.
"""

from __future__ import annotations

import functools
import os
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from packcall.ffi import DeviceUnavailableError, ModelError
from packcall.runtime._child import quoting
from packcall.runtime._model._info import EDGE_TPU_OP, ModelBytes, Placement
from packcall.runtime._targets import Target, _lock
from packcall.runtime._targets._devices import Tpu, matching
from packcall.runtime._targets._library import Library, library
from packcall.runtime._targets._symptoms import CLOSED, OPENED, log
from packcall.runtime.tflite import _runtime
from packcall.runtime.tflite._format import inspect
from packcall.runtime.tflite._plugin import Delegate, split_operators
from packcall.runtime.tflite._runtime import Runtime
from packcall.runtime.tflite._trial import BrokenTpuError, Pair, Verdict, recall, verdict_file

_AFTER_FORK = (
    "the delegate was opened before this process was forked, and only the parent can use it. Load "
    "models after the fork, or start processes with 'spawn'."
)

_open: weakref.WeakValueDictionary[str, Delegate] = weakref.WeakValueDictionary()
_pairs: dict[str, Pair] = {}
_mutexes: dict[int, threading.RLock] = {}
_closed: dict[tuple[int, str], threading.Event] = {}  # By process and path.
_CLOSING_SECS = 60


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
            self.pair, shared = _claim(found, _runtime.for_tpu(), target, model.content)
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
                raise ModelError(_AFTER_FORK)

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
        facts = where, path, found.path, found.version, options, taken, left, self._open_ms
        return asdict(Placement(*facts))


def _mutex() -> threading.RLock:
    """Held while a TPU is chosen, tried and opened. A forked child gets its own."""
    return _mutexes.setdefault(os.getpid(), threading.RLock())


def _is_open(tpu: Tpu) -> bool:
    return tpu.path in _open


def _take_lock(tpu: Tpu) -> None:
    """Lock a TPU that is not open here. Another thread may still be closing it, with the lock."""
    closed = _closed.get((os.getpid(), tpu.path))
    if closed and not closed.wait(_CLOSING_SECS):
        raise DeviceUnavailableError(
            f"libedgetpu has not closed the Edge TPU {tpu.name} after {_CLOSING_SECS} s. Plug it "
            "in again, and restart this program."
        )
    _lock.acquire(tpu)


def _claim(
    library: Library, runtime: Runtime, target: Target, model: bytes
) -> tuple[Pair, Delegate]:
    """Take a TPU that the target allows: one that is open here, or else the first that opens."""
    with _mutex():
        refusals = []
        tpus = _able(library, target, matching(target.device, library))
        for tpu in sorted(tpus, key=lambda each: not _is_open(each)):
            pair = Pair(library, runtime, target.options, tpu)
            if delegate := _open.get(tpu.path):
                if not (conflict := _conflict(delegate, _pairs[tpu.path], pair)):
                    return _pairs[tpu.path], delegate
                refusals.append(f"the Edge TPU {tpu.name} cannot be shared: {conflict}")
                continue
            try:
                _take_lock(tpu)
                return pair, _start(pair, tpu, model)
            except _lock.BusyError as error:
                refusals.append(f"{error} Stop that process, or wait for it.")
            except BrokenTpuError as error:
                log.info("The Edge TPU %s failed to open, and is passed over.", tpu.name)
                refusals.append(str(error))
        raise DeviceUnavailableError(" Also, ".join(refusals))


def _able(library: Library, target: Target, tpus: list[Tpu]) -> list[Tpu]:
    """Leave out those on which libedgetpu would silently ignore an option."""
    if usb_options := [key for key in target.options if key.startswith("Usb.")]:
        tpus = [each for each in tpus if each.kind == "usb"]
        if not tpus:
            raise DeviceUnavailableError(f"{usb_options[0]} applies only to an Edge TPU on USB")
    if target.options.get("Performance") == "Max" and library.is_throttled:
        tpus = [each for each in tpus if each.kind != "usb"]
        if not tpus:
            raise DeviceUnavailableError(
                f"{library.path} is the throttled build, which cannot run a USB device at "
                "Performance=Max. Ask for High, or install libedgetpu1-max."
            )
    return tpus


def _conflict(delegate: Delegate, present: Pair, wanted: Pair) -> str | None:
    if delegate.inherited:
        return _AFTER_FORK
    if present.library.path != wanted.library.path:
        return f"this process has it open through {present.library.path}."
    if not wanted.options.items() <= present.options.items():
        return (
            f"this process has it open with {present.options or 'no options'}, and libedgetpu "
            "would ignore new ones. Drop the models that use it first."
        )
    return None


def _start(pair: Pair, tpu: Tpu, model: bytes) -> Delegate:
    try:
        pair.ensure_safe(model)
        delegate = pair.open()
    except BaseException:
        _lock.release(tpu)
        raise
    log.info("%s %s, through %s", OPENED, tpu.name, pair)
    delegate.after_closing(functools.partial(_lock.release, tpu))
    delegate.after_closing(functools.partial(log.info, "%s %s", CLOSED, tpu.name))
    closed = _closed[os.getpid(), tpu.path] = threading.Event()
    delegate.after_closing(closed.set)
    _open[tpu.path], _pairs[tpu.path] = delegate, pair
    return delegate


def verdict() -> Verdict | None:
    """What is remembered of this libedgetpu with this runtime. None if they were never tried."""
    return recall(verdict_file(library(), _runtime.for_tpu(), {}))


def self_test(tpu: Tpu, model: bytes = b"") -> None:
    """Open a TPU in a child process, and run `model` on it, which renews the verdict.

    Only a compiled model can prove the pair. A failure is raised, with its cause and remedy.
    """
    with _mutex():
        if _is_open(tpu):
            raise DeviceUnavailableError(f"the Edge TPU {tpu.name} is in use by this process.")
        _take_lock(tpu)
        try:
            failure = Pair(library(), _runtime.for_tpu(), {}, tpu).attempt(model)
        finally:
            _lock.release(tpu)
    if failure is not None:
        raise ModelError(f"the model did not run on the Edge TPU {tpu.name}.{quoting(failure)}")
