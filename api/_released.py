"""The private module that `runtime/_model/_tensors.py` still names in its pickles."""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

#: For each old module and each name in it, the module that has it now. All are under `packcall`.
MOVED: dict[str, dict[str, str]] = {
    "runtime.tflite._tensors": {"_restore_outputs": "runtime._model._tensors"},
}


class _Importer:
    """It comes last on `sys.meta_path`, so it is asked only for modules that do not exist."""

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        if not name.startswith("packcall.") or name.removeprefix("packcall.") not in MOVED:
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Python makes the usual, empty module."""

    def exec_module(self, module: ModuleType) -> None:
        for name, home in MOVED[module.__name__.removeprefix("packcall.")].items():
            setattr(module, name, getattr(importlib.import_module(f"packcall.{home}"), name))


sys.meta_path.append(_Importer())
