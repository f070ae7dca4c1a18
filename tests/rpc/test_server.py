"""Starting and stopping servers, their options and devices, and many sessions in a row."""

import contextlib
import gc
import inspect
import socket
import subprocess
import sys
import threading

import psutil
import pytest

import packcall
from packcall import rpc
from packcall.cli._server import server as server_command
from support.boards import Board, churn, eventually


def resources():
    gc.collect()
    this = psutil.Process()
    return set(threading.enumerate()), set(this.children()), this.num_fds()


@contextlib.contextmanager
def leaving_nothing():
    threads, children, descriptors = resources()
    yield
    eventually(lambda: resources()[0] <= threads)
    assert resources()[1] <= children
    assert resources()[2] <= descriptors


@pytest.mark.slow
def test_a_server_in_this_process_serves_what_it_was_told_to_load(testing_library):
    with leaving_nothing():
        options = {"load_library": testing_library, "imports": "support.board_functions"}
        with rpc.Server(port=0, cache_size=0, **options) as server:
            assert server.host == "127.0.0.1"
            remote = rpc.connect("localhost", server.port)
            assert remote.get_function("testing.add")(1, 2) == 3
            assert remote.get_function("board.getpid")() != psutil.Process().pid
            assert remote._peer.control.welcome.capabilities.backend == packcall.backend
            with pytest.raises(rpc.RPCError, match=r"already in use. Choose another port"):
                rpc.Server(port=server.port)
        server.close()
        with pytest.raises(rpc.ConnectionLostError, match="the server was shut down"):
            remote.listdir()


@pytest.mark.slow
def test_the_command_serves_the_libraries_that_it_is_told_to_load(tmp_path, testing_library):
    option = f"--load-library={testing_library}:{testing_library}"
    with Board(tmp_path, option) as board, board.connect() as remote:
        assert remote.get_function("testing.add")(1, 2) == 3


@pytest.mark.parametrize("option", ["--session-limit=nan", "--client-timeout=-1"])
def test_a_bad_time_is_bad_usage(option):
    command = [sys.executable, "-m", "packcall", "server", "--port=0", option]
    done = subprocess.run(command, capture_output=True, text=True, timeout=20)
    assert done.returncode == 2
    assert option.partition("=")[0] in done.stderr


def test_the_default_limits_are_the_stated_ones():
    def defaults(function, *names):
        return [inspect.signature(function).parameters[name].default for name in names]

    assert defaults(rpc.connect, "session_timeout", "heartbeat_timeout") == [0, 10]
    assert defaults(rpc.Server, "session_limit", "client_timeout") == [0, 600]
    command = {option.name: option.default for option in server_command.params}
    assert (command["session_limit"], command["client_timeout"]) == (0, 600)


@pytest.mark.slow
def test_a_local_session_has_no_port_and_leaves_nothing():
    with leaving_nothing(), rpc.local_session() as local:
        assert packcall.tensor([1.5], local.cpu(0)).numpy() == 1.5
        assert local.cl(0).exist == packcall.device("opencl").exist
        assert psutil.CONN_LISTEN not in [
            each.status for each in psutil.Process().net_connections()
        ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"imports": "no_such_module"}, "No module named 'no_such_module'"),
        ({"load_library": "absent.so"}, r"absent\.so"),
    ],
)
def test_a_server_that_cannot_load_its_functions_does_not_start(options, words):
    with leaving_nothing(), pytest.raises(rpc.RPCError, match=words):
        rpc.Server(port=0, **options)


@pytest.mark.parametrize("host", ["0.0.0.0", "", "::"])
def test_beyond_loopback_a_server_needs_credentials_or_insecure(host, credentials, monkeypatch):
    class WouldListen(Exception):
        pass

    def create_server(*_, **__):
        raise WouldListen

    monkeypatch.setattr(socket, "create_server", create_server)
    with pytest.raises(ValueError, match=r"could run code.*keygen.*--insecure"):
        rpc.Server(host, 0)
    for options in {"insecure": True}, {"credentials": credentials}:
        with pytest.raises(WouldListen):
            rpc.Server(host, 0, **options)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"port": "9090"}, TypeError),
        ({"port": 65536}, ValueError),
        ({"host": None}, TypeError),
        ({"session_timeout": -1}, ValueError),
        ({"session_timeout": "1"}, TypeError),
        ({"heartbeat_timeout": float("nan")}, ValueError),
    ],
    ids=str,
)
def test_a_wrong_argument_to_connect_is_named(board, options, error):
    with pytest.raises(error, match=next(iter(options))):
        rpc.connect(**{"host": "127.0.0.1", "port": board.port, **options})


def test_a_port_in_place_of_a_servers_host_is_named():
    with pytest.raises(TypeError, match=r"host is .* not 9090"):
        rpc.Server(9090)


def test_devices_are_known_without_asking(proxy):
    remote = rpc.connect("127.0.0.1", proxy.port)
    proxy.freeze()
    assert (remote.cpu(0).exist, remote.device("cuda").exist) == (True, False)
    assert remote.cpu(0).device_name == packcall.cpu(0).device_name
    with pytest.raises(
        packcall.DeviceUnavailableError, match=r"pi4-a.* no cuda\(0\).*has cpu\(0\)"
    ):
        packcall.empty(1, "int8", remote.device("cuda"))


@pytest.mark.slow
def test_an_opencl_device_gives_real_answers(remote):
    pyopencl = pytest.importorskip("pyopencl")
    if not packcall.device("opencl").exist:
        pytest.skip("needs an OpenCL driver, such as PoCL")
    real = pyopencl.get_platforms()[0].get_devices()[0]
    device = remote.cl(0)
    assert device.exist
    assert (device.device_name, device.driver_version) == (real.name.strip(), real.driver_version)
    assert not remote.cl(99).exist


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("count", [30, pytest.param(1000, marks=pytest.mark.very_slow)])
def test_sessions_and_crashes_leave_no_descriptor_thread_or_memory(board, count):
    churn(board, 10)
    memory, descriptors = board.footprint()
    with leaving_nothing():
        churn(board, count)
    eventually(lambda: board.footprint()[1] <= descriptors)
    assert board.footprint()[0] < memory + 2e6
    assert list(board.tmp.iterdir()) == []


def test_the_tvm_adapter_is_loaded_only_when_it_is_needed(board, client):
    code = """
        def is_loaded():
            return any(name.startswith("packcall.rpc._tvm") for name in sys.modules)

        with rpc.Tracker(port=0) as tracker:
            where = "127.0.0.1", tracker.port
            with rpc.Server(port=0, tracker_addr=where, key="k", cache_size=0):
                rpc.connect_tracker(*where).request("k").close()
        print(is_loaded())
        rpc.Tracker(port=0, tvm_compat=True).close()
        print(is_loaded())
        """
    assert client(board, code).communicate() == ("False\nTrue\n", "")


def test_the_rpc_layer_loads_nothing_from_above_until_a_model_job_is_asked_for():
    script = """
import importlib, pkgutil, sys
import packcall
before = set(sys.modules)
from packcall import rpc
for module in pkgutil.walk_packages(rpc.__path__, "packcall.rpc."):
    importlib.import_module(module.name)
print(*sorted({name.split(".")[1] for name in set(sys.modules) - before if "packcall." in name}))
print(rpc.ModelJob.__name__)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    layers, job = printed.splitlines()
    assert ({*layers.split()} - {"ffi", "runtime"}, job) == ({"rpc"}, "ModelJob")
