"""Which package gives the `interpreter` engine its `Interpreter`.

This is the only file that imports ai-edge-litert or tflite-runtime, and it does so late.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import re
import sys
from typing import Any, NamedTuple

import numpy as np

from packcall.ffi import ModelError
from packcall.runtime._pairings import NEWEST_LITERT

PACKAGES = ("ai_edge_litert", "tflite_runtime")  # In order of preference.
GET_LITERT = f"`pip install 'ai-edge-litert<={NEWEST_LITERT}'`"
_NEWEST_PYTHON = 3, 14  # The last for which that release has a wheel.


class Runtime(NamedTuple):
    package: str
    version: str
    module: Any  # It has `Interpreter` and `load_delegate`.

    @property
    def description(self) -> str:
        return f"{self.package.replace('_', '-')} {self.version}"


@functools.cache
def load(packages: tuple[str, ...] = PACKAGES) -> Runtime:
    """Import the first of `packages` that is installed and works."""
    faults = []
    for package in filter(importlib.util.find_spec, packages):
        try:
            return _import(package)
        except ModelError as error:
            faults.append(str(error))
    raise ModelError(" ".join(faults) or f"no TFLite runtime is installed. {_how_to_install()}")


def _how_to_install() -> str:
    if sys.version_info[:2] <= _NEWEST_PYTHON:
        return f"Run {GET_LITERT}, or `pip install tflite-runtime 'numpy<2'` on an older board."
    return (
        "ai-edge-litert {} has no wheel for Python {}.{}. Run models on a board, with --on, or "
        "install packcall on Python {}.{}."
    ).format(NEWEST_LITERT, *sys.version_info[:2], *_NEWEST_PYTHON)


def _import(package: str) -> Runtime:
    if package == "tflite_runtime" and not np.__version__.startswith("1."):
        has_litert = importlib.util.find_spec("ai_edge_litert")
        alternative = "" if has_litert else f" or {GET_LITERT}"
        raise ModelError(
            f"tflite-runtime does not work with NumPy {np.__version__}. "
            f"Run `pip install 'numpy<2'`{alternative}."
        )
    try:
        module = importlib.import_module(f"{package}.interpreter")
    except (ImportError, OSError) as error:
        raise ModelError(_explain(package.replace("_", "-"), str(error))) from error
    return Runtime(package, importlib.import_module(package).__version__, module)


def _explain(name: str, failure: str) -> str:
    """core/litert.c says the same for the native engine."""
    needed = re.search(r"version `((?:GLIBC|GLIBCXX|CXXABI)_[\d.]+)' not found", failure)
    if not needed:
        return f"{name} is installed but cannot be imported: {failure}"
    return (
        f"{name} needs {needed[1]}, which this system's libraries are too old to have. "
        "Use an older runtime instead: `pip install 'tflite-runtime<2.14' 'numpy<2'`."
    )


def has_googles_pycoral() -> bool:
    """PyPI's package of that name is unrelated. Neither is imported."""
    spec = importlib.util.find_spec("pycoral")
    folders = (spec and spec.submodule_search_locations) or []
    return any(os.path.isfile(f"{folder}/utils/edgetpu.py") for folder in folders)


def for_tpu() -> Runtime:
    """Google's pycoral came with the runtime that fits Google's libedgetpu, so prefer that one."""
    if has_googles_pycoral() and importlib.util.find_spec("tflite_runtime"):
        return load(("tflite_runtime",))
    return load()


def interpreter_options(module: Any, num_threads: int, plain_kernels: bool) -> dict[str, Any]:
    """The keywords for an `Interpreter`. With `plain_kernels`, it leaves XNNPACK out."""
    options = {"num_threads": num_threads}
    if plain_kernels:
        resolver = module.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        options["experimental_op_resolver_type"] = resolver
    return options
