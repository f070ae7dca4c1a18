"""Loads the C library in `core/`, which holds the module contract, and tells it where LiteRT is."""

from __future__ import annotations

import importlib.util
import os

from packcall.ffi import load_module, register_func
from packcall.ffi._paths import LIB_DIR

CREATE = "packcall.tflite.create"
INSPECT = "packcall.tflite.inspect"

load_module(f"{LIB_DIR}/libpackcall_tflite.so")


@register_func("packcall.tflite.litert_package")
def _litert_package() -> bytes | None:
    """Return the path of the `__init__.py` of ai-edge-litert, without importing it."""
    spec = importlib.util.find_spec("ai_edge_litert")
    return os.fsencode(spec.origin) if spec and spec.origin else None
