import contextlib
import subprocess
import sys
import textwrap

import pytest

from packcall import rpc
from support.boards import Board
from support.proxy import Proxy

PRELUDE = """
import os, sys, threading
from packcall import rpc
remote = rpc.connect("127.0.0.1", int(sys.argv[1]))
"""


@pytest.fixture(scope="session", autouse=True)
def _no_credentials_of_the_users():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PACKCALL_CREDENTIALS", raising=False)
        yield


@pytest.fixture(scope="session")
def board(tmp_path_factory):
    """A server that the tests share. That each finds it free and sound is itself a check."""
    folder = tmp_path_factory.mktemp("board")
    with Board(folder, "--cache-size=16") as running:
        yield running
    assert "Traceback" not in running.log()


@pytest.fixture(scope="session")
def credentials(tmp_path_factory):
    path = tmp_path_factory.mktemp("credentials") / "lab.pem"
    rpc.keygen(path)
    return path


@pytest.fixture(scope="session")
def secure_board(tmp_path_factory, credentials):
    with Board(tmp_path_factory.mktemp("secure"), f"--credentials={credentials}") as running:
        yield running
    assert "Traceback" not in running.log()


@pytest.fixture
def remote(board):
    with board.connect() as session:
        yield session


@pytest.fixture(params=["plain", "tls"])
def either(request):
    """A board, and the options to connect to it with: without TLS, and then with it."""
    if request.param == "plain":
        return request.getfixturevalue("board"), {}
    options = {"credentials": request.getfixturevalue("credentials")}
    return request.getfixturevalue("secure_board"), options


@pytest.fixture
def lib(remote, testing_library):
    remote.upload(testing_library)
    return remote.load_module(testing_library.name)


@pytest.fixture
def proxy(board):
    with Proxy(board.port) as between:
        yield between


@pytest.fixture
def client():
    """Run a script that has `remote`, a session with a board, in a process of its own."""
    with contextlib.ExitStack() as cleanup:

        def start(board, script):
            command = [sys.executable, "-u", "-c", PRELUDE + textwrap.dedent(script)]
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            child = subprocess.Popen([*command, str(board.port)], text=True, **pipes)
            cleanup.enter_context(child)
            cleanup.callback(child.kill)
            return child

        yield start
