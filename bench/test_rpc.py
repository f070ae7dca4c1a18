"""RPC on loopback, beside a raw socket, Apache TVM and grpcio.

Both ends share one core, unless a figure says otherwise.
TVM runs in the Python that PACKCALL_TVM_PYTHON names, as it needs its own tvm-ffi.
"""

import contextlib
import functools
import os
import subprocess
import sys
import time
import timeit
from pathlib import Path

import numpy as np
import psutil
import pytest

import modelgen
import packcall
from packcall import rpc
from packcall.runtime import tflite
from peers import rpc_grpc, rpc_socket
from ratios import Measured
from support.boards import Board, churn, peak_memory, reset_peak_memory
from support.proxy import Proxy

pytestmark = pytest.mark.timeout(300)

OTHER_CORE, BOARD_CORE = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))
MIB = 1 << 20
IMAGE = 224 * 224 * 3
CALLS = 10_000
JOBS = {
    "Small call": ("call", 0),
    "Send a 150 KB tensor": ("send", IMAGE),
    "Send a 64 MiB tensor": ("send", 64 * MIB),
    "Fetch a 64 MiB tensor": ("fetch", 64 * MIB),
}
# Unlike a copy into a tensor, these allocate on the board, and look for writes to send back.
ARGUMENTS = {
    "Pass a 150 KB array to a function": ("pass", IMAGE),
    "Pass a 64 MiB array to a function": ("pass", 64 * MIB),
}
OVER_A_RAW_SOCKET = {**dict.fromkeys(JOBS, 1.5), "Small call": 1.7, "Send a 150 KB tensor": 1.3}


@contextlib.contextmanager
def on_core(core):
    """Pin this thread, and the threads and processes that it starts meanwhile."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {core})
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


@pytest.fixture(scope="module", autouse=True)
def _pinned():
    """Unpinned, a round trip varies threefold with scheduling."""
    with on_core(BOARD_CORE):
        yield


@pytest.fixture(scope="module")
def board(tmp_path_factory):
    with Board(tmp_path_factory.mktemp("board")) as running:
        yield running


@pytest.fixture
def remote(board):
    with board.connect() as session:
        yield session


@contextlib.contextmanager
def port_of(peer, *args):
    with subprocess.Popen([sys.executable, peer.__file__, *args], stdout=subprocess.PIPE) as server:
        try:
            yield int(server.stdout.readline())
        finally:
            server.kill()


@pytest.fixture(scope="module")
def raw():
    with port_of(rpc_socket) as port:
        yield rpc_socket.Client(port, None)


@pytest.fixture(scope="module")
def with_tls(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    rpc.keygen(credentials := str(folder / "lab.pem"))
    with (
        Board(folder, f"--credentials={credentials}") as board,
        board.connect(credentials=credentials) as session,
        port_of(rpc_socket, credentials) as port,
    ):
        yield session, rpc_socket.Client(port, credentials)


@pytest.fixture(scope="module")
def grpcio():
    with port_of(rpc_grpc) as port, (client := rpc_grpc.Client(port)).channel:
        yield client


class TvmJob:
    def __init__(self, driver, job, size=0):
        self._driver, self._request = driver, f"{job} {size}"

    def timeit(self, number):
        print(self._request, number, file=self._driver.stdin, flush=True)
        return float(self._driver.stdout.readline())


@pytest.fixture(scope="module")
def tvm():
    if not (python := os.environ.get("PACKCALL_TVM_PYTHON")):
        pytest.skip("set PACKCALL_TVM_PYTHON to a Python that has apache-tvm")
    command = [python, Path(__file__).parent / "peers" / "rpc_tvm.py"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as driver:
        yield functools.partial(TvmJob, driver)


@pytest.fixture
def job(name, quick):
    kind, size = {**JOBS, **ARGUMENTS}[name]
    return kind, min(size, 5 * MIB) if quick else size


def ours(remote, kind, size):
    if kind == "call":
        return functools.partial(remote.get_function("board.echo"), 1)
    array = np.ones(size, "uint8")
    if kind == "pass":
        return functools.partial(remote.get_function("board.ignore"), array)
    tensor = packcall.tensor(array, remote.cpu(0))
    return tensor.numpy if kind == "fetch" else functools.partial(tensor.copyfrom, array)


def theirs(client, kind, size):
    if kind == "call":
        return client.call
    if kind == "fetch":
        return functools.partial(client.fetch, size)
    return functools.partial(client.send, np.ones(size, "uint8"))


@pytest.mark.parametrize("name", [*JOBS, *ARGUMENTS])
def test_beside_a_raw_socket(ratio, remote, raw, name, job):
    most = OVER_A_RAW_SOCKET.get(name)
    ratio(name, ours(remote, *job), theirs(raw, *job), peer_name="raw socket", at_most=most)


@pytest.mark.skipif(OTHER_CORE == BOARD_CORE, reason="needs two cores")
@pytest.mark.parametrize(("name", "most"), [("Small call", None), ("Send a 150 KB tensor", 1.4)])
def test_on_two_cores(ratio, remote, raw, name, job, most):
    sides = ours(remote, *job), theirs(raw, *job)
    with on_core(OTHER_CORE):
        ratio(f"{name}, on two cores", *sides, peer_name="raw socket", at_most=most)


@pytest.mark.parametrize("name", JOBS)
def test_beside_a_raw_tls_socket(ratio, with_tls, name, job):
    session, raw = with_tls
    most = None if job[0] == "call" else 1.3
    ratio(name, ours(session, *job), theirs(raw, *job), peer_name="raw TLS socket", at_most=most)


@pytest.mark.parametrize("name", JOBS)
def test_beside_grpcio(ratio, remote, grpcio, name, job):
    ratio(name, ours(remote, *job), theirs(grpcio, *job), peer_name="grpcio")


@pytest.mark.parametrize("name", JOBS)
def test_beside_tvm(ratio, remote, tvm, name, job):
    most = 1.2 if job[0] == "call" else None
    ratio(name, ours(remote, *job), tvm(*job), peer_name="TVM", at_most=most)


@pytest.mark.parametrize("source", ["list", "generator"])
def test_many_small_calls(ratio, remote, tvm, source):
    echo, calls = remote.get_function("board.echo"), [(number,) for number in range(CALLS)]
    assert list(echo.map(calls)) == list(range(CALLS))
    ratio(
        f"{CALLS:,} small calls through map, from a {source}",
        lambda: list(echo.map(calls if source == "list" else (args for args in calls))),
        Measured(functools.partial(tvm("call").timeit, CALLS)),
        peer_name="TVM, one by one",
        at_most=0.35,
    )


@pytest.fixture(scope="module")
def for_tvm(tmp_path_factory):
    with Board(tmp_path_factory.mktemp("for_tvm"), "--tvm-compat") as running:
        yield running


def test_a_tvm_clients_call(ratio, for_tvm, tvm):
    """It has no target: the call is relayed, so that a crash has a name, and TVM's is not."""
    name, to_us = "A TVM client's small call", tvm("call_packcall", for_tvm.port)
    ratio(name, to_us, tvm("call"), peer_name="TVM's server")


def test_a_tvm_clients_upload(figure, for_tvm, tvm, quick):
    tvm("call_packcall", for_tvm.port).timeit(1)
    before = reset_peak_memory(for_tvm.supervisor)
    tvm("upload", (8 if quick else 256) * MIB).timeit(1)
    extra = (peak_memory(for_tvm.supervisor) - before) / MIB
    figure("Extra memory in the supervisor for a TVM upload of 256 MiB", extra, "MiB", at_most=8)


def test_connecting(ratio, board, tvm):
    def connect():
        time.sleep(0.1)  # As TVM's gets, to be idle again.
        start = time.perf_counter()
        with board.connect() as remote:
            remote.get_function("board.echo")(1)
            return time.perf_counter() - start

    name = "Connect and make a first call"
    ratio(name, Measured(connect), tvm("connect"), peer_name="TVM", at_most=1.5)


@pytest.mark.parametrize(("how", "cores"), [("map", 1), ("map", 2), ("loop", 2)])
def test_a_model_over_a_slow_network(ratio, board, quick, how, cores):
    """With two cores, the client and the proxy take no time from the board, as in real use."""
    if cores == 2 and OTHER_CORE == BOARD_CORE:
        pytest.skip("needs two cores")
    data = modelgen.mobilenet_v2()
    local = tflite.create(data)
    frames = [np.ones(local.inputs[0].shape, local.inputs[0].dtype)] * (2 if quick else 50)

    def run_on_the_board():
        with on_core(BOARD_CORE):
            return timeit.timeit(lambda: list(map(local, frames)), number=1)

    with (
        on_core(BOARD_CORE if cores == 1 else OTHER_CORE),
        Proxy(board.port, 0.010) as proxy,
        rpc.connect("127.0.0.1", proxy.port) as remote,
    ):
        proxy.recording = False
        model = tflite.create(data, remote.cpu(0))
        run = model.map if how == "map" else functools.partial(map, model)
        where = "all on one core" if cores == 1 else "board on its own core"
        ratio(
            f"MobileNetV2 {how} of 50 frames, 10 ms round trip, {where}",
            lambda: list(run(frames)),
            Measured(run_on_the_board),
            peer_name="local",
            at_most=1.1 if how == "map" else None,
            seconds=15,
        )


def test_an_idle_server(figure, tmp_path):
    def own_memory(process):
        totals = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
        return int(totals.partition("Pss_Anon:")[2].split()[0]) << 10

    with Board(tmp_path) as board:
        board.footprint()  # This waits for the spare worker to be ready.
        memory = [each.memory_full_info() for each in board.processes()]
        once = sum(map(own_memory, board.processes())) + max(each.shared for each in memory)
    # An upper bound: only the pages that the worker was forked with are counted once.
    supervisor, fork_server, worker = memory
    total = supervisor.rss + fork_server.rss + worker.uss
    figure("Idle server, all 3 processes", total / 1e6, "MB", at_most=55)
    figure("Idle server, counting the libraries' pages once", once / 1e6, "MB")


def test_memory_while_sending(figure, remote, quick):
    array = np.ones((16 if quick else 1024) * MIB, "uint8")
    sides = {
        "client": psutil.Process(),
        "worker": psutil.Process(remote.get_function("board.getpid")()),
    }
    before = {name: reset_peak_memory(each) for name, each in sides.items()}
    before["worker"] += array.nbytes
    packcall.tensor(array, remote.cpu(0))
    remote.get_function("board.ignore")(array.reshape(1024, -1)[::-1])
    for name, each in sides.items():
        extra = (peak_memory(each) - before[name]) / MIB
        figure(f"Extra memory in the {name} to send 1 GiB", extra, "MiB", at_most=64)


def test_a_thousand_sessions(figure, tmp_path, quick):
    with Board(tmp_path) as board:  # A used one may give back memory, and so hide a leak.
        churn(board, 10)
        before = board.footprint()
        churn(board, 10 if quick else 1000)
        memory, descriptors = np.subtract(board.footprint(), before)
    name = "1,000 sessions, 100 of them crashing: growth of the server's"
    figure(f"{name} memory", memory / 1e6, "MB", at_most=2)
    figure(f"{name} descriptors", descriptors, "files", at_most=0)
