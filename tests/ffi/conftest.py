import subprocess
import sys
import textwrap

import pytest

import packcall

PRELUDE = """
import gc, os, sys, threading, weakref
import numpy as np
import packcall
lib = packcall.load_module(sys.argv[1])
"""


@pytest.fixture(scope="session")
def lib(testing_library):
    return packcall.load_module(testing_library)


@pytest.fixture
def in_child(testing_library):
    """Run a script that has `lib` in a process of its own, which must exit cleanly and in time."""

    def run(script, options=("-X", "dev"), timeout=45, before_import=""):
        source = textwrap.dedent(before_import) + PRELUDE + textwrap.dedent(script)
        command = [sys.executable, *options, "-c", source]
        child = subprocess.run(
            [*command, testing_library], capture_output=True, text=True, timeout=timeout
        )
        assert (child.returncode, child.stderr) == (0, "")
        return child.stdout.splitlines()

    return run
