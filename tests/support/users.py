"""Real processes of other users, which only root can start."""

import os
import shutil
import subprocess
import sys
import textwrap

import pytest

ANN, BOB = 61001, 61002  # A user needs no account to own a process.


def as_user(user, *, reads_everything=True):
    """Return what to put before a command to run it as that user.

    Python and the checkout may lie in root's home, so by default it keeps the right to read.
    """
    if os.geteuid() != 0 or not shutil.which("setpriv"):
        pytest.skip("needs root and setpriv, to start processes of other users")
    prefix = ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups"]
    if reads_everything:
        prefix += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    return [*prefix, "env", "TMPDIR=/tmp"]


def run_as(user, script, *args):
    """Run a script that has `rpc`, and return what it prints, with any error of a session."""
    body = textwrap.indent(textwrap.dedent(script).strip(), "    ")
    whole = f"""
import sys
from packcall import rpc
try:
{body}
except rpc.RPCError as error:
    print(f"{{type(error).__name__}}: {{error}}")
"""
    command = [*as_user(user), sys.executable, "-c", whole, *map(str, args)]
    return subprocess.check_output(command, text=True, timeout=50).strip()
