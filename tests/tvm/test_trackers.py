"""Mixed labs: TVM's servers and clients on our tracker, and our servers on TVM's."""

import contextlib
import json
import random
import socket
import struct
import subprocess
import sys

import pytest

from packcall import rpc
from packcall.rpc._tvm import _codec, _tracker_protocol
from packcall.rpc._tvm import _tracker_wire as wire
from support.boards import eventually
from support.lab import Lab
from support.tvm import TvmError

pytestmark = [pytest.mark.one_binding, pytest.mark.slow]

HOST = "127.0.0.1"


class Peer:
    """One end of TVM's tracker protocol, by hand."""

    def __init__(self, port):
        self.sock = socket.create_connection((HOST, port), 20)
        self.sock.sendall(_codec.TRACKER_MAGIC)
        self.stream = self.sock.makefile("rb")
        self.magic = self.stream.read(4)

    def send(self, *message):
        self.send_body(json.dumps(message).encode())

    def send_body(self, body):
        self.sock.sendall(struct.pack("<i", len(body)) + body)

    def receive(self):
        """None if the tracker has hung up."""
        head = self.stream.read(4)
        return json.loads(self.stream.read(*struct.unpack("<i", head))) if head else None

    def ask(self, *message):
        self.send(*message)
        return self.receive()

    def queue(self, key="k"):
        return self.ask(6)[1]["queue_info"].get(key)

    def close(self):
        self.stream.close()
        self.sock.close()


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def peer(cleanup):
    return lambda port: cleanup.enter_context(contextlib.closing(Peer(port)))


@pytest.fixture
def board(cleanup):
    def start(port, name="ours", tvm_compat=True):
        options = {"key": "k", "name": name, "tvm_compat": tvm_compat, "cache_size": 0}
        return cleanup.enter_context(rpc.Server(port=0, tracker_addr=(HOST, port), **options))

    return start


@pytest.fixture
def ours():
    with rpc.Tracker(port=0, tvm_compat=True, grace=0) as tracker:
        yield tracker.port


def free_port():
    with socket.create_server((HOST, 0)) as probe:  # TVM cannot be given port 0.
        return probe.getsockname()[1]


def start_theirs(tvm, port):
    tvm(
        """
        import tvm.rpc.tracker
        their_tracker = tvm.rpc.tracker.Tracker("127.0.0.1", port, port + 1, silent=True)
        """,
        port=port,
    )


@pytest.fixture(scope="module")
def theirs(tvm):
    start_theirs(tvm, port := free_port())
    yield port
    tvm("their_tracker.terminate()")


def summary(port):
    return rpc.connect_tracker(HOST, port).summary()


def take(tvm, port, key="k"):
    code = "remote = tvm.rpc.connect_tracker('127.0.0.1', port).request(key); remote.cpu(0).exist"
    tvm(code, port=port, key=key)


# Our tracker


def test_a_lab_moves_one_board_at_a_time(tvm, tmp_path, board, cleanup):
    lab = cleanup.enter_context(Lab(tmp_path, "--tvm-compat", "--grace=0"))
    client = rpc.connect_tracker(HOST, lab.port)

    def states():
        return {each.name: each.state for each in client.summary().boards}

    code = """
        tvm_own = tvm.rpc.Server(
            "127.0.0.1", first, first + 99, tracker_addr=("127.0.0.1", port), key="k", silent=True
        )
    """
    tvm(code, first=free_port(), port=lab.port)
    cleanup.callback(tvm, "remote = None; tvm_own.terminate()")
    eventually(lambda: states() == {"tvm": "free"})
    with pytest.raises(rpc.NoBoardError, match=r"only Apache TVM servers.*packcall server"):
        client.request("k")

    board(lab.port, "new", tvm_compat=False)
    with client.request("k") as session:
        assert session.board_name == "new"
        with pytest.raises(rpc.NoBoardError, match="within 0 s"):  # Though TVM's is free.
            client.request("k", timeout=0)
    with pytest.raises(rpc.NoBoardError, match="only Apache TVM servers"):
        client.request("k", board="tvm")
    for _ in range(2):
        take(tvm, lab.port)
        eventually(lambda: states() == {"new": "free", "tvm": "busy"})
        tvm("remote = None")
        eventually(lambda: states()["tvm"] == "free")

    board(lab.port, "both")
    take(tvm, lab.port)
    tvm("first = remote")
    take(tvm, lab.port)
    assert states() == {"both": "busy", "new": "free", "tvm": "busy"}
    text = tvm("result = tvm.rpc.connect_tracker('127.0.0.1', port).text_summary()", port=lab.port)
    assert text.splitlines()[-2].split() == ["k", "2", "0", "0"]  # What query_rpc_tracker prints.
    tvm("first = None")

    command = [sys.executable, "-m", "packcall", "boards", "--tracker", lab.address]
    rows = [line.split() for line in subprocess.check_output(command, text=True).splitlines()]
    kinds = {row[0]: row[-1] for row in rows if row[1:2] == ["k"]}
    assert kinds == {"both": "packcall+tvm", "new": "packcall", "tvm": "tvm"}


def test_a_tvm_client_is_told_why_there_is_no_board(tvm, ours, board):
    board(ours, "new", tvm_compat=False)
    with pytest.raises(TvmError, match="--tvm-compat on 'new'"):
        take(tvm, ours)


def test_both_kinds_wait_in_one_queue(ours, board, peer):
    server = board(ours)
    client = rpc.connect_tracker(HOST, ours)
    low, dead, high = peer(ours), peer(ours), peer(ours)
    held = client.request("k")
    for each, priority in (low, 0), (dead, 9), (high, 5):
        each.send(4, "k", "", priority)
    eventually(lambda: len(client.summary().waiters) == 3)
    dead.close()
    eventually(lambda: [each.priority for each in client.summary().waiters] == [5, 0])

    def let_go(status):
        if status.place == 2:
            held.close()
            code, (host, port, match_key) = high.receive()
            assert (code, host, port) == (0, HOST, server.port)
            assert len(bytes.fromhex(match_key.removeprefix("k:"))) == 16
            raise InterruptedError

    with pytest.raises(InterruptedError):
        client.request("k", priority=1, on_wait=let_go)
    with pytest.raises(rpc.BoardBusyError, match="promised it to a TVM client"):
        rpc.connect(HOST, server.port)


def test_each_offer_is_handed_out_once(ours, peer):
    server, first, second = peer(ours), peer(ours), peer(ours)
    assert server.ask(5, {"key": "server:k", "addr": [None, "9090"]}) == 0  # As C++ and Java do.
    assert server.ask(3, "k", [9090, "k:1"]) == 0
    assert server.ask(7) == ["k:1"]
    assert first.ask(4, "k", "", 1) == [0, [HOST, 9090, "k:1"]]
    assert server.ask(7) == []
    second.send(4, "k", "", 1)
    second.send(4, "k", "", 1)  # As after Ctrl-C. It takes the place of the first.
    assert second.queue() == {"free": 0, "pending": 1}
    assert server.ask(3, "k", [9090, "k:2"], None) == 0
    assert second.receive() == [0, [HOST, 9090, "k:2"]]
    server.close()
    eventually(lambda: not summary(ours).boards)
    first.send(4, "k", "", 1)  # Its server is restarting, so the key is not yet unknown.
    assert first.queue() == {"free": 0, "pending": 1}


def test_a_request_for_a_key_that_has_yet_to_register_is_queued(ours, peer, board):
    client = peer(ours)
    client.send(4, "k", "", 1)
    assert client.queue() == {"free": 0, "pending": 1}
    server = board(ours)
    code, (host, port, _) = client.receive()
    assert (code, host, port) == (0, HOST, server.port)


def test_a_server_that_calls_again_replaces_itself(ours, peer):
    old, new = peer(ours), peer(ours)
    assert old.ask(3, "k", [1, "k:1"], "pi") == new.ask(3, "k", [1, "k:2"], "pi") == 0
    assert old.receive() is None
    assert peer(ours).ask(4, "k", "", 1) == [0, ["pi", 1, "k:2"]]


def test_silence_drops_a_free_server_but_not_a_busy_one(peer, monkeypatch):
    monkeypatch.setattr(_tracker_protocol, "_LEAST_TIMEOUT", 0)
    with rpc.Tracker(port=0, tvm_compat=True, heartbeat_timeout=0.5) as tracker:
        client, busy, free = (peer(tracker.port) for _ in range(3))
        client.send(4, "k", "", 1)
        busy.ask(3, "k", [1, "k:1"])
        client.receive()
        free.ask(3, "k", [2, "k:2"])
        assert free.receive() is None
        assert busy.ask(1) == 0


def test_stop_is_refused(ours, peer):
    assert peer(ours).ask(2, "") == -1
    assert peer(ours).ask(1) == 0


def test_it_is_off_by_default(tvm, caplog):
    with rpc.Tracker(port=0) as tracker, pytest.raises(TvmError, match="is not RPC Tracker"):
        take(tvm, tracker.port)
    assert "needs --tvm-compat" in caplog.text


def test_it_is_no_way_round_credentials(tmp_path):
    path = tmp_path / "lab.pem"
    subprocess.run([sys.executable, "-m", "packcall", "keygen", path], check=True)
    with pytest.raises(ValueError, match="way round the credentials"):
        rpc.Tracker(port=0, tvm_compat=True, credentials=path, insecure=True)


def test_connections_are_limited(ours, peer, monkeypatch):
    monkeypatch.setattr(_tracker_protocol, "MAX_CONNECTIONS", 1)
    assert peer(ours).ask(1) == 0
    with contextlib.suppress(ConnectionResetError):
        assert not peer(ours).magic
    assert not summary(ours).boards


@pytest.mark.parametrize("size", [-1, 0, wire.MAX_MESSAGE + 1, 2**31 - 1])
def test_sizes_are_limited(ours, peer, size):
    caller = peer(ours)
    caller.sock.sendall(struct.pack("<i", size))
    assert "the limit is 16,384" in caller.receive()[1]
    assert caller.receive() is None


def test_fuzzing_harms_nobody_else(ours, peer, caplog):
    bystander, rng = peer(ours), random.Random(8)
    bystander.ask(3, "mine", [1, "mine:1"])
    good = [[1], [2, ""], [3, "k", [2, "k:1"], None], [4, "k", "", 1], [5, {"key": "k"}], [6], [7]]
    odd = [
        None,
        True,
        -1,
        2**70,
        1e308,
        float("nan"),
        "",
        "\ud800",
        "\0",
        "x" * 300,
        [],
        {},
        [0, 0],
    ]
    bodies = [b"[1," + b"[" * 16000, b'[4,"k","",1e999]', b'[3,"\xff",[1,""]]']
    for _ in range(1500):
        message = list(rng.choice(good))
        if rng.random() < 0.5:
            message[rng.randrange(len(message))] = rng.choice(odd)
        body = bytearray(json.dumps(message).encode())
        if rng.random() < 0.5:
            at = rng.randrange(len(body))
            body[at : at + rng.randrange(3)] = rng.randbytes(rng.randrange(3))
        bodies.append(body)
    for body in bodies:
        with contextlib.closing(Peer(ours)) as caller:
            caller.send_body(body)
            caller.sock.shutdown(socket.SHUT_WR)
            caller.stream.read()
        assert bystander.ask(7) == ["mine:1"]
    lab = summary(ours)
    assert ([each.key for each in lab.boards], lab.waiters) == (["mine"], [])
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_a_packcall_server_is_sent_back_to_its_own_protocol(ours, peer):
    assert peer(ours).ask(5, {"key": "server:k", "packcall": True}) == -1


# TVM's tracker


def test_joining_it_needs_the_flag(theirs, board):
    with pytest.raises(rpc.ProtocolError, match=r"Apache TVM tracker.*--tvm-compat"):
        board(theirs, tvm_compat=False)


def test_a_board_is_on_offer_only_while_it_is_free(tvm, theirs, board, peer):
    server, watcher = board(theirs), peer(theirs)
    assert watcher.queue()["free"] == 1
    with rpc.connect(HOST, server.port):
        eventually(lambda: watcher.queue()["free"] == 0)
        eventually(lambda: len(watcher.ask(6)[1]["server_info"]) == 1)
    for _ in range(3):
        take(tvm, theirs)
        assert watcher.queue()["free"] == 0
        with pytest.raises(rpc.BoardBusyError):
            rpc.connect(HOST, server.port)
        tvm("remote = None")
    eventually(lambda: watcher.queue()["free"] == 1)


def test_a_client_that_comes_too_late_is_refused_so_that_it_asks_again(tvm, theirs, board, peer):
    board(theirs)
    _, late = peer(theirs).ask(4, "k", "", 1)
    tvm("remote = tvm.rpc.connect(*late)", late=late)
    code = """
        try:
            tvm.rpc.connect(*late)
        except RuntimeError as error:  # What TVM's `request` tries again after.
            result = str(error)
        remote = None
    """
    assert "busy" in tvm(code)


def test_an_unused_offer_is_made_again(theirs, board, peer, monkeypatch):
    monkeypatch.setattr("packcall.rpc._tvm._registration._POLL", 0.05)
    monkeypatch.setattr("packcall.rpc._tvm._registration._GRANT_TIMEOUT", 0.1)
    board(theirs)
    client = peer(theirs)
    assert client.ask(4, "k", "", 1) != client.ask(4, "k", "", 1)


def test_a_board_follows_its_tracker_from_one_kind_to_the_other(tvm, theirs, board, peer):
    server = board(theirs)
    tvm("their_tracker.terminate()")
    with rpc.Tracker(port=theirs, tvm_compat=True):
        (entry,) = eventually(lambda: summary(theirs).boards)
        assert entry.facts.protocols == ["packcall", "tvm"]
        session = rpc.connect_tracker(HOST, theirs).request("k")
    with session:
        start_theirs(tvm, theirs)
        watcher = peer(theirs)
        eventually(lambda: watcher.ask(6)[1]["server_info"])
        assert not watcher.queue()
    assert watcher.ask(4, "k", "", 1)[1][:2] == [HOST, server.port]


@pytest.mark.parametrize("kind", ["ours", "theirs"])
def test_tvm_compiles_runs_and_times_a_kernel(tvm, request, board, tmp_path, kind):
    board(port := request.getfixturevalue(kind))
    total, seconds = tvm(
        """
        from tvm import te
        a, b = te.placeholder((1024,), name="a"), te.placeholder((1024,), name="b")
        c = te.compute((1024,), lambda i: a[i] + b[i], name="c")
        add = te.create_prim_func([a, b, c]).with_attr("global_symbol", "add")
        tvm.compile(add, target="llvm").export_library(path)

        remote = tvm.rpc.connect_tracker("127.0.0.1", port).request("k", session_timeout=60)
        remote.upload(path)
        module, cpu = remote.load_module("add.so"), remote.cpu(0)
        arrays = [tvm.runtime.tensor(np.arange(1024, dtype="float32"), cpu) for _ in range(3)]
        module["add"](*arrays)
        timing = module.time_evaluator("add", cpu, number=10, repeat=3)(*arrays)
        result = arrays[2].numpy().tolist(), list(timing.results)
        del remote, module, cpu, arrays
        """,
        port=port,
        path=tmp_path / "add.so",
    )
    assert total == list(range(0, 2048, 2))
    assert len(seconds) == 3
    assert all(0 < each < 0.1 for each in seconds)


def test_tvms_client_is_told_that_a_tracker_is_no_server(tvm):
    with rpc.Tracker(port=0) as tracker, pytest.raises(TvmError, match="tracker, not a server"):
        tvm("tvm.rpc.connect('127.0.0.1', port).cpu(0).exist", port=tracker.port)
