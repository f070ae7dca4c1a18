"""What a client may ask of a worker by name, before it has any handles."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from packcall.ffi import get_global_func
from packcall.ffi._native import NativeModule, NativeTensor, as_array
from packcall.rpc._board._cache import Cache, mismatch
from packcall.rpc._board._files import SessionFolder
from packcall.rpc._calls._arrays import numpy_dtype
from packcall.rpc._calls._packer import Held
from packcall.rpc._wire._payload import Inflow


def services(root: Path, cache: Cache) -> dict[str, Callable[..., Any]]:
    folder = SessionFolder(root, cache)

    def recall(digest: str) -> Held | None:
        try:
            return Held(b"".join(cache.get(digest)))
        except KeyError:
            return None

    def remember(digest: str, data: bytes) -> Held:
        if hashlib.sha256(data).hexdigest() != digest:
            raise mismatch("the data")
        cache.put(digest, len(data), [data])
        return Held(data)

    return {
        "get_function": get_global_func,
        "find": NativeModule._find,
        "read_tensor": _view,
        "write_tensor": _write_tensor,
        "upload": lambda name, digest, stream: folder.upload(name, digest, stream.rest()),
        "restore": folder.restore,
        "download": folder.download,
        "remove": folder.remove,
        "listdir": folder.listdir,
        "load_module": folder.load_module,
        "recall": recall,
        "remember": remember,
    }


def _view(tensor: NativeTensor) -> Any:
    try:
        return as_array(tensor)
    except TypeError:  # NumPy has yet to learn of bfloat16.
        numpy_dtype(tensor.dtype)
        return as_array(tensor)


def _write_tensor(tensor: NativeTensor, stream: Inflow) -> None:
    target = _view(tensor)
    if not target.flags.writeable:
        raise ValueError("cannot copy into a read-only tensor")
    if stream.remaining != target.nbytes:
        raise ValueError(f"cannot copy {stream.remaining:,} bytes into {tensor}")
    stream.read_into(target)
