"""The real Apache TVM. It needs its own tvm-ffi, so it has an environment and a process apart."""

import json
import os
import subprocess
import textwrap

import pytest

from support.fixtures import ROOT

_LOOP = """
import json, os, sys, traceback
replies = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
import numpy as np
import tvm, tvm.rpc
names = {"np": np, "tvm": tvm}
for line in sys.stdin:
    code, given = json.loads(line)
    names.update(given, result=None)
    try:
        exec(code, names)
        reply = json.dumps([None, names["result"]])
    except Exception as error:
        traceback.print_exc()
        reply = json.dumps([type(error).__name__, str(error)])
    print(reply, file=replies, flush=True)
"""


def tvm_python():
    python = os.environ.get("PACKCALL_TVM_PYTHON") or ROOT / ".venv/tvm/bin/python"
    if not os.path.exists(python):
        pytest.skip("needs Apache TVM: run `make .venv/tvm/installed`")
    return python


class TvmError(Exception):
    """What a snippet raised, as `Type: message`."""


class Tvm:
    """Runs snippets that have `np`, `tvm`, and whatever earlier ones defined."""

    def __init__(self, python=None):
        self.process = subprocess.Popen(
            [python or tvm_python(), "-c", _LOOP],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def __call__(self, code, **given):
        """Return the snippet's `result`. It, and the `given` names, travel as JSON."""
        self.begin(code, **given)
        return self.finish()

    def begin(self, code, **given):
        request = json.dumps([textwrap.dedent(code), given], default=os.fspath)
        print(request, file=self.process.stdin, flush=True)

    def finish(self):
        failure, value = json.loads(self.process.stdout.readline())
        if failure:
            raise TvmError(f"{failure}: {value}")
        return value

    def import_tuning(self):
        """Give the snippets tvm_tuning.py as `t`, and `packcall`, which is installed beside TVM."""
        if not self("import importlib.util; result = bool(importlib.util.find_spec('packcall'))"):
            pytest.skip("needs packcall beside Apache TVM: run `make .venv/tvm/installed`")
        self("import sys; sys.path.append(tests)", tests=ROOT / "tests")
        self("import packcall; from support import tvm_tuning as t")
        return self

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.process:
            os.killpg(self.process.pid, 9)  # TVM's servers and trackers are its children.
