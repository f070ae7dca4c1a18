"""A model as the user gives it: a path, or bytes."""

from __future__ import annotations

import os
from typing import NamedTuple, Union

from packcall.ffi import get_global_func
from packcall.runtime.tflite._library import INSPECT


class Read(NamedTuple):
    """A model that has been read. The commands pass this on, so they time the bytes they hashed."""

    name: str  # What messages should call it.
    content: bytes


Source = Union[str, "os.PathLike[str]", bytes, bytearray, memoryview, Read]

_MARK = slice(4, 8)


def read(source: Source) -> Read:
    if isinstance(source, Read):
        return source
    if isinstance(source, (bytes, bytearray, memoryview)):
        return Read("the model", bytes(source))
    if not isinstance(source, (str, os.PathLike)):
        raise TypeError(f"a model is a path or bytes, not {type(source).__name__}")
    name = os.fsencode(source).decode(errors="replace")
    with open(source, "rb") as file:
        header = file.read(_MARK.stop)
        if header[_MARK] != b"TFL3":  # Have it refused before a large file is read or sent.
            get_global_func(INSPECT)(header, name)
        return Read(name, header + file.read())
