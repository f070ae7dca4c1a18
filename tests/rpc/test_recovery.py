"""Some connections freeze, or a process is stuck, while the rest goes on."""

import json
import logging
import os
import select
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from packcall import rpc
from packcall.rpc._client._recovery import _tell
from packcall.rpc._log import log
from packcall.rpc._server._occupancy import Lease
from support.boards import TESTS, eventually, within
from support.lab_peers import Peers
from support.proxy import Proxy

pytestmark = pytest.mark.one_binding

HOST = "127.0.0.1"
CALL = slice(1, 2)  # This is the second connection that a session opens.
STALLED = r"carried nothing for 0.3 s \(heartbeat_timeout\)"


@pytest.mark.parametrize("argument", [1, np.zeros(32 << 20, "uint8")], ids=["small", "large"])
def test_a_call_whose_connection_stalls_fails_though_heartbeats_go_on(either, argument):
    board, options = either
    with Proxy(board.port) as proxy:
        remote = rpc.connect(HOST, proxy.port, heartbeat_timeout=0.3, **options)
        echo = remote.get_function("board.echo")
        proxy.stall(CALL)
        with within(3), pytest.raises(rpc.ConnectionLostError, match=f"board.echo.*{STALLED}"):
            echo(argument)
        board.connect(**options).close()


def test_a_reply_that_stalls_is_noticed_while_other_threads_call(proxy):
    remote = rpc.connect(HOST, proxy.port, heartbeat_timeout=0.3)
    apply = remote.get_function("board.apply")

    def keep_calling():
        while True:
            remote.listdir()

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(keep_calling)
        with within(3), pytest.raises(rpc.ConnectionLostError, match=STALLED):
            apply(lambda: proxy.stall(CALL))
        assert isinstance(other.exception(), rpc.ConnectionLostError)


def test_a_connection_that_never_reaches_the_worker_is_noticed(either):
    board, options = either
    with Proxy(board.port) as proxy:
        remote = rpc.connect(HOST, proxy.port, heartbeat_timeout=0.3, **options)
        proxy.stalls_new = True
        with within(3), pytest.raises(rpc.ConnectionLostError, match=STALLED):
            remote.listdir()


def test_long_calls_and_long_callbacks_are_not_stalls(board):
    with board.connect(heartbeat_timeout=0.3) as remote:
        sleep, apply = map(remote.get_function, ["board.sleep", "board.apply"])
        assert sleep(0.7) is None
        assert apply(lambda: time.sleep(0.7) or 1) == 1
        assert list(remote._peer.map(sleep, [(0.7,), (0,)], lambda: True)) == [None, None]


def test_a_slow_link_is_not_a_stall(proxy):
    with rpc.connect(HOST, proxy.port, heartbeat_timeout=0.3) as remote:
        echo = remote.get_function("board.echo")
        proxy.bytes_per_second = 100_000
        assert echo(data := os.urandom(80_000)) == data


def test_a_client_whose_connections_all_freeze_gets_its_board_back(proxy):
    remote = rpc.connect(HOST, proxy.port, heartbeat_timeout=0.3)
    proxy.stall()
    with pytest.raises(rpc.ConnectionLostError, match="silent"):
        remote.get_function("board.hang")()
    rpc.connect(HOST, proxy.port).close()


@pytest.mark.slow
def test_a_client_that_asks_a_tracker_after_an_outage_gets_its_board_back():
    with rpc.Tracker(port=0) as tracker, Proxy(None) as proxy:
        where = {"tracker_addr": (HOST, tracker.port), "custom_addr": f"{HOST}:{proxy.port}"}
        with rpc.Server(port=0, key="k", cache_size=0, **where) as server:
            proxy.target = server.port
            lab = rpc.connect_tracker(HOST, tracker.port, heartbeat_timeout=0.3)
            remote = lab.request("k")
            proxy.stalls_new = True
            proxy.stall()
            with pytest.raises(rpc.ConnectionLostError):
                remote.listdir()
            eventually(lambda: len(proxy.connections) >= 4)  # Its first tries come to nothing.
            proxy.stalls_new = False
            assert lab.request("k", timeout=10).listdir() == []


def test_a_command_that_exits_on_losing_its_board_frees_it(board, proxy, client):
    code = f"""
        remote.close()
        remote = rpc.connect("127.0.0.1", {proxy.port}, heartbeat_timeout=0.3)
        print("in")
        remote.get_function("board.hang")()
        """
    holder = client(board, code)
    assert holder.stdout.readline() == "in\n"
    proxy.stall()
    assert "ConnectionLostError" in holder.communicate()[1]
    board.connect().close()


def test_only_its_own_ticket_ends_a_session(remote):
    assert _tell(remote._peer.control._dialer, bytes(16))
    assert remote.listdir() == []


def test_a_time_out_is_reported_though_the_worker_does_not_die(board):
    """A fork server that is stopped reaps nothing, as when a driver holds the worker."""
    remote = board.connect(session_timeout=1)
    worker = psutil.Process(remote.get_function("board.getpid")())
    fork_server = worker.parent()
    fork_server.suspend()
    try:
        with within(3), pytest.raises(rpc.SessionTimeoutError, match="has yet to die"):
            remote.get_function("board.hang")()
        assert worker.is_running()
    finally:
        fork_server.resume()
    board.connect().close()


@pytest.mark.slow
def test_a_fault_in_the_supervisor_is_named_and_frees_the_board(monkeypatch):
    async def broken(*_):
        raise KeyError("a bug")

    with rpc.Server(port=0, cache_size=0) as server:
        with monkeypatch.context() as patch:
            patch.setattr(Lease, "serve", broken)
            with pytest.raises(rpc.RPCError, match=r"its server failed with KeyError\('a bug'\)"):
                rpc.connect(HOST, server.port).listdir()
        with rpc.connect(HOST, server.port) as remote:
            assert remote.listdir() == []


@pytest.mark.slow
@pytest.mark.parametrize("command", ["server", "tracker"])
def test_a_log_that_nobody_reads_stops_neither_heartbeats_nor_exit(command):
    reading, writing = os.pipe()
    arguments = [sys.executable, "-m", "packcall", command, "--port=0", "--json"]
    arguments += ["--import=support.board_functions", "--cache-size=0"] * (command == "server")
    with subprocess.Popen(arguments, cwd=TESTS, stdout=subprocess.PIPE, stderr=writing) as child:
        try:
            port = json.loads(child.stdout.readline())["port"]
            if command == "server":
                with rpc.connect(HOST, port, heartbeat_timeout=0.5) as remote:
                    assert remote.get_function("board.system")("seq 500000") == 0
                    remote.get_function("board.sleep")(0.7)
            else:
                lab = rpc.connect_tracker(HOST, port, heartbeat_timeout=2)
                with Peers(port) as peers:
                    for _ in range(200):  # Each is logged twice, with its long name.
                        peers.board("x" * 256).close()
                eventually(lambda: not lab.summary().boards)
            assert not select.select([], [writing], [], 0)[1]
            child.terminate()
            assert child.wait(10) == 0
        finally:
            child.kill()
            os.close(reading)
            os.close(writing)


def test_a_log_that_is_read_again_says_what_it_dropped():
    class Paused(logging.Handler):
        def emit(self, record):
            resumed.wait()
            messages.append(record.getMessage())

    resumed, messages, handler = threading.Event(), [], Paused()
    log.addHandler(handler)
    try:
        with within(2):
            for _ in range(1030):
                log.warning("%s", "x" * 1024)
        resumed.set()
        eventually(lambda: len(messages) == 1025)
    finally:
        resumed.set()
        log.removeHandler(handler)
    assert messages[-1] == "dropped 6 messages while nothing read this log"
