"""The TPUs that this process has open.

All the models and threads on one TPU share a delegate, and libedgetpu has them take turns. The
device is closed, and then unlocked, when the last of them is gone.
"""

from __future__ import annotations

import functools
import os
import threading
import weakref

from packcall.ffi import DeviceUnavailableError, ModelError
from packcall.runtime._child import quoting
from packcall.runtime._targets import Target, _lock
from packcall.runtime._targets._devices import Tpu, matching
from packcall.runtime._targets._library import Library, library
from packcall.runtime._targets._symptoms import CLOSED, OPENED, log
from packcall.runtime.tflite._plugin import Delegate
from packcall.runtime.tflite._runtime import Runtime, for_tpu
from packcall.runtime.tflite._trial import BrokenTpuError, Pair, Verdict, recall, verdict_file

AFTER_FORK = (
    "the delegate was opened before this process was forked, and only the parent can use it. Load "
    "models after the fork, or start processes with 'spawn'."
)

_open: weakref.WeakValueDictionary[str, Delegate] = weakref.WeakValueDictionary()
_pairs: dict[str, Pair] = {}
_mutexes: dict[int, threading.RLock] = {}
_closed: dict[tuple[int, str], threading.Event] = {}  # By process and path.
_CLOSING_SECS = 60


def mutex() -> threading.RLock:
    """Held while a TPU is chosen, tried and opened. A forked child gets its own."""
    return _mutexes.setdefault(os.getpid(), threading.RLock())


def is_open(tpu: Tpu) -> bool:
    return tpu.path in _open


def lock(tpu: Tpu) -> None:
    """Lock a TPU that is not open here. Another thread may still be closing it, with the lock."""
    closed = _closed.get((os.getpid(), tpu.path))
    if closed and not closed.wait(_CLOSING_SECS):
        raise DeviceUnavailableError(
            f"libedgetpu has not closed the Edge TPU {tpu.name} after {_CLOSING_SECS} s. Plug it "
            "in again, and restart this program."
        )
    _lock.acquire(tpu)


def claim(
    library: Library, runtime: Runtime, target: Target, model: bytes
) -> tuple[Pair, Delegate]:
    """Take a TPU that the target allows: one that is open here, or else the first that opens."""
    with mutex():
        refusals = []
        tpus = _able(library, target, matching(target.device, library))
        for tpu in sorted(tpus, key=lambda each: not is_open(each)):
            pair = Pair(library, runtime, target.options, tpu)
            if delegate := _open.get(tpu.path):
                if not (conflict := _conflict(delegate, _pairs[tpu.path], pair)):
                    return _pairs[tpu.path], delegate
                refusals.append(f"the Edge TPU {tpu.name} cannot be shared: {conflict}")
                continue
            try:
                lock(tpu)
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
        return AFTER_FORK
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
    return recall(verdict_file(library(), for_tpu(), {}))


def self_test(tpu: Tpu, model: bytes = b"") -> None:
    """Open a TPU in a child process, and run `model` on it, which renews the verdict.

    Only a compiled model can prove the pair. A failure is raised, with its cause and remedy.
    """
    with mutex():
        if is_open(tpu):
            raise DeviceUnavailableError(f"the Edge TPU {tpu.name} is in use by this process.")
        lock(tpu)
        try:
            failure = Pair(library(), for_tpu(), {}, tpu).attempt(model)
        finally:
            _lock.release(tpu)
    if failure is not None:
        raise ModelError(f"the model did not run on the Edge TPU {tpu.name}.{quoting(failure)}")
