"""A delegate, in the form that an `Interpreter` takes.

The runtimes' `load_delegate` holds the GIL for the seconds that a USB device takes to open, prints
a second error from its finaliser after any failure, and can name a TPU only by a number that may
have changed by then. So this calls the same C functions itself.
"""

from __future__ import annotations

import ctypes
import os
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from ctypes import CFUNCTYPE, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

from packcall.runtime._targets._devices import Tpu
from packcall.runtime._targets._library import Library

_Report = CFUNCTYPE(None, c_char_p)
_CreatePlugin = CFUNCTYPE(c_void_p, c_void_p, c_void_p, c_size_t, _Report)
_CreateByPath = CFUNCTYPE(c_void_p, c_int, c_char_p, c_void_p, c_size_t)
_Destroy = CFUNCTYPE(None, c_void_p)

_interpreters: weakref.WeakSet[Any] = weakref.WeakSet()


class RefusedError(Exception):
    """The library made no delegate. The message is what it said, which is often nothing."""


class Delegate:
    def __init__(self, library: Library, options: Mapping[str, str], tpu: Tpu | None) -> None:
        said: list[bytes] = []
        report = _Report(lambda message: said.append(message or b""))
        if tpu and hasattr(library.dll, "edgetpu_create_delegate"):
            create, destroy = "edgetpu_create_delegate", "edgetpu_free_delegate"
            arguments = [_strings([text for pair in options.items() for text in pair])]
            self._pointer = _CreateByPath((create, library.dll))(
                tpu.kind == "usb", os.fsencode(tpu.path), *arguments, len(options)
            )
        else:
            create, destroy = "tflite_plugin_create_delegate", "tflite_plugin_destroy_delegate"
            if tpu:  # Without an index, libedgetpu would ignore the other options.
                options = {**options, "device": _number_now(library, tpu)}
            arguments = [_strings([*options]), _strings([*options.values()])]
            self._pointer = _CreatePlugin((create, library.dll))(*arguments, len(options), report)
        if not self._pointer:
            raise RefusedError(b" ".join(said).decode(errors="replace"))
        self._pid = os.getpid()
        self._afterwards: list[Callable[[], object]] = []
        free = _Destroy((destroy, library.dll))
        lent = arguments, report  # The library may have kept pointers to these.
        _when_gone(self, _close, self._pid, free, self._pointer, self._afterwards, lent)

    @property
    def inherited(self) -> bool:
        """Whether a fork has left the library's threads and its device behind."""
        return self._pid != os.getpid()

    def after_closing(self, action: Callable[[], object]) -> None:
        self._afterwards.append(action)

    def interpreter(self, module: Any, model: bytes, **options: Any) -> Any:
        """Make an `Interpreter` of a runtime's `module`. It keeps this delegate alive."""
        made = module.Interpreter.__new__(module.Interpreter)
        # Held from outside, the delegate is never in the same garbage, which is freed in any order.
        _when_gone(made, id, self)
        made.__init__(model_content=model, experimental_delegates=[self], **options)
        _interpreters.add(made)
        return made

    def _get_native_delegate_pointer(self) -> int:
        """All that an `Interpreter` asks of a delegate."""
        pointer: int = self._pointer
        return pointer


def _when_gone(owner: object, action: Callable[..., object], *args: object) -> None:
    weakref.finalize(owner, action, *args).atexit = False  # A thread may still be running a model.


def _close(
    pid: int, free: Callable[[int], None], pointer: int, then: list[Callable[[], object]], _: object
) -> None:
    if pid == os.getpid():
        free(pointer)
        for action in then:
            action()


def _strings(texts: list[str]) -> ctypes.Array[c_char_p]:
    return (c_char_p * len(texts))(*map(os.fsencode, texts))


def _number_now(library: Library, tpu: Tpu) -> str:
    paths = [path for kind, path in library.list_devices() if kind == tpu.kind]
    if tpu.path not in paths:
        raise RefusedError("it is no longer there")
    return f"{tpu.kind}:{paths.index(tpu.path)}"


def _abandon_in_child() -> None:
    """Freeing an interpreter would talk to the parent's device."""
    for each in _interpreters:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(each))


os.register_at_fork(after_in_child=_abandon_in_child)


def split_operators(interpreter: Any) -> tuple[dict[str, int], dict[str, int]]:
    """Count the first subgraph's operators that a delegate took, and those that it left.

    Call this before the tensors are allocated, which is when XNNPACK takes its share. The nodes
    that were replaced are still listed, and lie between the new node's inputs and its outputs.
    """
    nodes = interpreter._get_ops_details()
    originals = [node for node in nodes if node["op_name"] != "DELEGATE"]
    makers = {tensor: node for node in originals for tensor in node["outputs"]}
    replaced = set()
    for delegated in (node for node in nodes if node["op_name"] == "DELEGATE"):
        wanted, given = list(delegated["outputs"]), set(delegated["inputs"])
        while wanted:
            tensor = wanted.pop()
            node = None if tensor in given else makers.get(tensor)
            if node and node["index"] not in replaced:
                replaced.add(node["index"])
                wanted.extend(node["inputs"])
    taken = Counter(node["op_name"] for node in originals if node["index"] in replaced)
    left = Counter(node["op_name"] for node in originals) - taken
    return dict(taken.most_common()), dict(left.most_common())
