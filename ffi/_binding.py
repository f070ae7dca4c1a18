"""The one place where the binding is chosen."""

from __future__ import annotations

import importlib
import importlib.util
import os
from typing import TYPE_CHECKING


def _choose() -> str:
    wanted = os.environ.get("PACKCALL_BACKEND") or "auto"
    if wanted not in ("auto", "cython", "ctypes"):
        raise ImportError(f"PACKCALL_BACKEND must be auto, cython or ctypes, not {wanted!r}")
    if wanted != "ctypes" and importlib.util.find_spec("packcall.ffi._cython_binding"):
        return "cython"
    if wanted == "cython":
        raise ImportError(
            "PACKCALL_BACKEND is cython, but this packcall was built without that binding. Unset "
            "it, or install Python's headers (python3-dev) and then reinstall packcall."
        )
    return "ctypes"


backend = _choose()

if TYPE_CHECKING:
    from packcall.ffi import _ctypes_binding as binding
else:
    binding = importlib.import_module(f"packcall.ffi._{backend}_binding")

builtins = binding.builtins()
"""The core's and the bridge's operations, by name. Their C sources say what each takes."""

__all__ = ["backend", "binding", "builtins"]
