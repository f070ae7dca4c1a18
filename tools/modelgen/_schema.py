"""LiteRT's schema module. It is plain Python, so any installation's copy will do.

tflite-runtime has none. To test on it, set MODELGEN_SCHEMA to a `schema_py_generated.py`.
"""

import importlib
import os
import runpy
from types import SimpleNamespace
from typing import Any

schema: Any
if _path := os.environ.get("MODELGEN_SCHEMA"):
    schema = SimpleNamespace(**runpy.run_path(_path))
else:
    schema = importlib.import_module("ai_edge_litert.schema_py_generated")
