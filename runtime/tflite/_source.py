"""A model as the user gives it: a path, or bytes."""

from __future__ import annotations

import os
from typing import Union

from packcall.ffi import get_global_func
from packcall.runtime.tflite._library import INSPECT

Source = Union[str, "os.PathLike[str]", bytes, bytearray, memoryview]

_MARK = slice(4, 8)


def read(source: Source) -> tuple[str, bytes]:
    """Return what messages should call a model, and its bytes."""
    if isinstance(source, (bytes, bytearray, memoryview)):
        return "the model", bytes(source)
    if not isinstance(source, (str, os.PathLike)):
        raise TypeError(f"a model is a path or bytes, not {type(source).__name__}")
    name = os.fsencode(source).decode(errors="replace")
    with open(source, "rb") as file:
        header = file.read(_MARK.stop)
        if header[_MARK] != b"TFL3":  # Have it refused before a large file is read or sent.
            get_global_func(INSPECT)(header, name)
        return name, header + file.read()
