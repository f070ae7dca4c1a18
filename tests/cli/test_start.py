"""What goes wrong while `packcall` is still being imported."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from modelgen import tiny

pytestmark = pytest.mark.one_binding

START = Path(__file__).parents[2] / "cli" / "_start" / "__init__.py"
CTRL_C_IN_NUMPY = """
import signal, sys
sys.addaudithook(
    lambda event, args: event == "import" and "multiarray" in args[0] and signal.raise_signal(2)
)
"""


def start(before="", arguments=("--version",), **environment):
    script = f"{before}\nimport runpy; runpy.run_path({str(START)!r})['main']()"
    command = [sys.executable, "-c", script, *arguments]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    return done.returncode, done.stderr


def test_it_starts():
    assert start() == (0, "")


@pytest.mark.parametrize(("name", "status"), [("m.tflite", 0), ("missing", 1)])
def test_a_local_command_starts_no_other_python_and_leaves_nothing(tmp_path, name, status):
    """A process that was left would keep standard error open, and so this waiting."""
    (tmp_path / "m.tflite").write_bytes(tiny.affine())
    before = "import subprocess; subprocess.Popen.__init__ = None"
    assert start(before, ["run", tmp_path / name, "zeros"])[0] == status


def test_a_worker_that_was_forked_early_loses_no_output_in_a_crash():
    script = """
import ctypes, os, packcall.rpc
from packcall.rpc._worker._fork_server import fork_early
packcall.register_func("crash", lambda: (ctypes.CDLL(None).puts(b"last words"), os.abort()))
fork_early()
packcall.rpc.local_session().get_function("crash")()
"""
    environment = {**os.environ, "PYTHONUNBUFFERED": ""}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    _, _, error = done.stderr.rpartition(b"WorkerCrashedError")
    assert b"SIGABRT" in error
    assert b"last words" in error


def test_a_bad_backend_is_one_line():
    message = "Error: PACKCALL_BACKEND must be auto, cython or ctypes, not 'fast'\n"
    assert start(PACKCALL_BACKEND="fast") == (1, message)


def test_ctrl_c_is_one_line():
    assert start(CTRL_C_IN_NUMPY) == (130, "Interrupted.\n")
