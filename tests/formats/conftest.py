import subprocess

import pytest

import packcall
from packcall import rpc
from packcall.ffi import _paths
from support import formats, native
from support.fixtures import ROOT


@pytest.fixture(scope="module")
def environment():
    """The variables that a file's tests need, here and in every worker. A file may override it."""
    return {}


@pytest.fixture(scope="module", autouse=True)
def _in_environment(environment):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="module")
def session(_in_environment):
    with rpc.local_session() as opened:
        yield opened


@pytest.fixture(params=["local", "remote"])
def dev(request):
    local = request.param == "local"
    return packcall.cpu(0) if local else request.getfixturevalue("session").cpu(0)


@pytest.fixture(scope="session")
def relax(request):
    return formats.relax_models(request.config)


@pytest.fixture(scope="session")
def threads_program(tmp_path_factory):
    source, program = ROOT / "tests/formats/threads.cpp", tmp_path_factory.mktemp("cxx") / "threads"
    command = [*native.compiler_for(source), "-pthread", *_paths.cflags(), source, "-o", program]
    subprocess.run([*command, *_paths.ldflags()], check=True)
    return program
