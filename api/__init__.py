"""Find out which of your models is fast enough and accurate enough on a real board.

Each command has a function here, whose keywords are its flags and whose result is in
`packcall.results`. Beneath them, `packcall.runtime` has the models, and `packcall.rpc` the boards.
"""

import importlib
import sys
from typing import TYPE_CHECKING

try:
    # From deeper in the stack, CPython 3.11 maps and unmaps a chunk of frames some 1,700 times in
    # NumPy's import, which is a fifth slower for it.
    import numpy as _numpy  # noqa: F401

    from packcall import runtime
except ImportError as error:
    # `python -m packcall` comes here before it has a handler, as with a bad PACKCALL_BACKEND.
    if sys.argv[:1] == ["-m"] and "packcall" in getattr(sys, "orig_argv", ["packcall"]):
        sys.exit(f"Error: {error}")
    raise
from packcall.ffi import (
    DataType,
    Device,
    DeviceUnavailableError,
    Error,
    Function,
    ModelError,
    Module,
    Pointer,
    Tensor,
    Timings,
    backend,
    cpu,
    device,
    empty,
    from_dlpack,
    get_global_func,
    list_global_func_names,
    load_module,
    register_func,
    remove_global_func,
    tensor,
)

__version__ = "0.2.0"

# `inspect` is left out, as `from packcall import *` would hide the standard module.
__all__ = [
    "Board",
    "DataType",
    "Device",
    "DeviceUnavailableError",
    "Error",
    "Function",
    "ModelError",
    "Module",
    "Pointer",
    "Tensor",
    "Timings",
    "TuningRunner",
    "backend",
    "bench",
    "compare_outputs",
    "compare_timings",
    "cpu",
    "deploy",
    "device",
    "doctor",
    "empty",
    "evaluate",
    "from_dlpack",
    "get_global_func",
    "list_global_func_names",
    "load_module",
    "load_results",
    "quantize",
    "recipe",
    "register_func",
    "remove_global_func",
    "results",
    "run",
    "runtime",
    "sweep",
    "tensor",
    "write_report",
]

# These are imported on first use, which keeps `import packcall` quick, and a worker small.
_LATE = {
    "Board": "_places",
    "TuningRunner": "_tuning",
    "bench": "_bench",
    "compare_outputs": "_compare._outputs",
    "compare_timings": "_compare._timings",
    "deploy": "_deploy._deployment",
    "doctor": "_doctor",
    "evaluate": "_eval._verbs",
    "inspect": "_inspect",
    "load_results": "_sweep._choose",
    "quantize": "_quantize._verb",
    "recipe": "_eval._verbs",
    "run": "_run",
    "sweep": "_sweep._sweep",
    "write_report": "_report",
}

if TYPE_CHECKING:
    from packcall import results
    from packcall._bench import bench
    from packcall._compare._outputs import compare_outputs
    from packcall._compare._timings import compare_timings
    from packcall._deploy._deployment import deploy
    from packcall._doctor import doctor
    from packcall._eval._verbs import evaluate, recipe
    from packcall._inspect import inspect as inspect
    from packcall._places import Board
    from packcall._quantize._verb import quantize
    from packcall._report import write_report
    from packcall._run import run
    from packcall._sweep._choose import load_results
    from packcall._sweep._sweep import sweep
    from packcall._tuning import TuningRunner
else:

    def __getattr__(name: str) -> object:
        if name in ("results", "rpc"):
            return importlib.import_module(f"packcall.{name}")
        if name not in _LATE:
            raise AttributeError(f"module 'packcall' has no attribute {name!r}")
        return getattr(importlib.import_module(f"packcall.{_LATE[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LATE, "results"})
