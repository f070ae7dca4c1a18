"""Private modules that a release named in its pickles, and where their classes are now.

Such pickles are stored results and errors, and the jobs that a sweep sends to a Dask cluster.
Each old module can be imported, and holds only what is listed here.
"""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

#: For each old module and each name in it, the module that has it now. All are under `packcall`.
MOVED: dict[str, dict[str, str]] = {
    "rpc._deploy": {},
    "rpc._deploy._errors": {"DeployError": "_deploy._errors"},
    "rpc._lab": {"TrackerSession": "rpc"},
    "rpc._runner._direct": {"DirectSource": "_sweep._places"},
    "rpc._runner._stop": {"Stop": "rpc._runner._run"},
    "rpc._ssh": {"Destination": "rpc._client._ssh"},
    "rpc._sweep": {},
    "rpc._sweep._dask": dict.fromkeys(["_Parcel", "_run_shipped"], "_sweep._dask"),
    "rpc._tracker_call": {"Route": "rpc._client._waiter"},
    "runtime._images": {"NotAnImageError": "_data._images"},
    "runtime.tflite._inspect": dict.fromkeys(["ModelInfo", "Signature"], "runtime._model"),
    "runtime.tflite._placement": {"Placement": "runtime._model"},
    "runtime.tflite._profile": dict.fromkeys(
        ["OperatorTime", "Profile", "TypeTime"], "runtime._model"
    ),
    "runtime.tflite._tensors": dict.fromkeys(
        ["Outputs", "TensorInfo", "_restore_outputs"], "runtime._model._tensors"
    ),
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
