"""Without credentials, a server or a tracker is for its own user and root. So is its cache."""

import hashlib
import os
import socket
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from modelgen import tiny
from packcall import rpc, runtime
from packcall.rpc._wire import _peer_user
from packcall.rpc._wire._codec import CALLS, CONNECTION_NUMBER, Preamble, Role
from packcall.rpc._wire._messages import Call
from packcall.rpc._worker._services import Cache
from support.boards import Board
from support.sshd import write_program
from support.tvm import Tvm, TvmError, tvm_python
from support.users import ANN, BOB, as_user, run_as

pytestmark = pytest.mark.one_binding

HOST = "127.0.0.1"
VISIT = 'print(rpc.connect("127.0.0.1", int(sys.argv[1])).listdir())'
ASK = 'print(rpc.connect_tracker("127.0.0.1", int(sys.argv[1])).summary().boards)'
REFUSAL = "admits only the user who started it, and root"


@pytest.mark.slow
def test_a_server_admits_its_own_user_and_root_and_no_other(tmp_path):
    with Board(tmp_path, "--cache-size=0", prefix=as_user(ANN)) as board:
        refused = run_as(BOB, VISIT, board.port)
        assert refused.startswith(f"AuthenticationError: {HOST}:{board.port} has no credentials")
        assert all(words in refused for words in (REFUSAL, "--credentials", "--insecure"))
        assert f"it is from another user, {BOB}" in board.log()
        assert "session opened" not in board.log()
        assert run_as(ANN, VISIT, board.port) == "[]"
        with board.connect() as remote:
            assert remote.listdir() == []


@pytest.mark.slow
def test_insecure_opens_a_server_to_a_client_that_does_nothing_more(tmp_path):
    with Board(tmp_path, "--cache-size=0", "--insecure", prefix=as_user(ANN)) as board:
        assert run_as(BOB, VISIT, board.port) == "[]"


def test_credentials_admit_any_user_who_has_them(secure_board, credentials):
    visit = 'print(rpc.connect("127.0.0.1", int(sys.argv[1]), credentials=sys.argv[2]).listdir())'
    assert run_as(BOB, visit, secure_board.port, credentials) == "[]"


def test_another_user_reaches_no_worker_even_with_the_ticket(board, remote):
    welcome = remote._peer.control.welcome
    call = Preamble(Role.CALL, False, welcome.route).pack() + welcome.ticket
    call += CONNECTION_NUMBER.pack(99) + CALLS.encode(Call([], "listdir", [], 0))
    script = """
        import contextlib, socket
        sock, answer = socket.create_connection(("127.0.0.1", int(sys.argv[1]))), b""
        sock.sendall(bytes.fromhex(sys.argv[2]))
        with contextlib.suppress(ConnectionResetError):
            answer = sock.recv(100)
        print(bool(answer))
    """
    assert [run_as(user, script, board.port, call.hex()) for user in (0, BOB)] == ["True", "False"]


@pytest.mark.slow
def test_a_tracker_admits_another_user_neither_as_a_client_nor_as_a_board():
    join = 'rpc.Server(port=0, key="k", tracker_addr=("127.0.0.1", int(sys.argv[1]))); print("in")'
    with rpc.Tracker(port=0) as tracker:
        for script in ASK, join:
            refused = run_as(BOB, script, tracker.port)
            assert refused.startswith("AuthenticationError")
            assert REFUSAL in refused
    with rpc.Tracker(port=0, insecure=True) as tracker:
        assert [run_as(BOB, script, tracker.port) for script in (ASK, join)] == ["[]", "in"]


@pytest.mark.slow
def test_tvms_clients_of_another_user_are_told_why_not(tmp_path):
    write_program(tmp_path / "python", f'exec {" ".join(as_user(BOB))} "{tvm_python()}" "$@"')
    visit = "result = tvm.rpc.connect('127.0.0.1', port).get_function('packcall.time') is not None"
    ask = "result = tvm.rpc.connect_tracker('127.0.0.1', port).summary()['server_info'] == []"
    with Tvm(tmp_path / "python") as tvm:
        for kind, script in (rpc.Server, visit), (rpc.Tracker, ask):
            with kind(port=0, tvm_compat=True) as closed, pytest.raises(TvmError, match=REFUSAL):
                tvm(script, port=closed.port)
            with kind(port=0, tvm_compat=True, insecure=True) as opened:
                assert tvm(script, port=opened.port)


@pytest.mark.parametrize("kind", [rpc.Server, rpc.Tracker])
def test_where_users_cannot_be_told_apart_it_needs_credentials_or_insecure(
    kind, credentials, monkeypatch
):
    monkeypatch.setattr(_peer_user, "peer_user", lambda _: None)
    with pytest.raises(ValueError, match=r"does not say which user.*--credentials.*--insecure"):
        kind(port=0)
    for options in {"insecure": True}, {"credentials": credentials}:
        kind(port=0, **options).close()


# ---- Finding a peer's user -----------------------------------------------------------------------


@pytest.fixture(params=["_search_proc", "_ask_netlink"], ids=["netlink", "proc"])
def peer_user(request, monkeypatch):
    """The function, with only one of its two ways of asking the kernel."""
    monkeypatch.setattr(_peer_user, request.param, lambda *_: None)
    return _peer_user.peer_user


@pytest.mark.parametrize(
    ("listening", "dialled"), [(HOST, HOST), ("::1", "::1"), (HOST, f"::ffff:{HOST}")]
)
def test_a_peers_user_is_found(peer_user, listening, dialled):
    family = socket.AF_INET6 if ":" in listening else socket.AF_INET
    script = "import socket, sys; socket.create_connection(sys.argv[1:]).recv(1)"
    with socket.create_server((listening, 0), family=family) as listener:
        address = dialled, str(listener.getsockname()[1])
        command = [*as_user(BOB), sys.executable, "-ISc", script, *address]
        with subprocess.Popen(command), listener.accept()[0] as accepted:
            assert peer_user(accepted) == BOB


def test_a_peer_that_has_closed_does_not_pass_for_root(peer_user):
    with socket.create_server((HOST, 0)) as listener:
        client = socket.create_connection(listener.getsockname())
        with client, listener.accept()[0] as accepted:
            client.shutdown(socket.SHUT_WR)
            assert peer_user(accepted) == os.geteuid()
            client.close()
            assert peer_user(accepted) is None


def test_a_listener_on_the_peers_port_is_not_taken_for_the_peer(peer_user):
    class Vanished:
        family = socket.AF_INET

        def getsockname(self):
            return HOST, 1

    with socket.create_server((HOST, 0)) as listener:
        Vanished.getpeername = listener.getsockname
        assert peer_user(Vanished()) is None


# ---- The cache -----------------------------------------------------------------------------------


def digest(data):
    return hashlib.sha256(data).hexdigest()


def mode(path):
    return stat.S_IMODE(path.lstat().st_mode)


@pytest.fixture
def shared_folder():
    """A folder that every user can reach and write to, as /tmp is."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        os.chmod(name, 0o1777)
        yield Path(name)


def can_read(user, path):
    command = [*as_user(user, reads_everything=False), "cat", path]
    return subprocess.run(command, capture_output=True).returncode == 0


def test_no_other_user_can_read_what_is_cached_in_a_shared_folder(shared_folder):
    earlier, upload, model = b"from a laxer release", b"a secret", tiny.affine()
    for name, content in (digest(earlier), earlier), ("notes.txt", b""):
        (shared_folder / name).write_bytes(content)
        (shared_folder / name).chmod(0o644)
    with (
        rpc.Server(port=0, cache_dir=shared_folder) as server,
        rpc.connect(HOST, server.port) as remote,
    ):
        remote.upload(upload, "file")
        runtime.load(model, remote.cpu(0))
    entries = [shared_folder / digest(each) for each in (earlier, upload, model)]
    assert [mode(each) for each in (shared_folder, *entries)] == [0o1777, 0o600, 0o600, 0o600]
    assert [each.name for each in shared_folder.iterdir() if can_read(BOB, each)] == ["notes.txt"]


@pytest.mark.parametrize("planted", ["file", "link", "fifo"])
def test_nothing_in_an_entrys_place_is_written_to_or_waited_on(tmp_path, planted):
    data, theirs = b"a secret", tmp_path / "theirs"
    entry, cache = tmp_path / digest(data), Cache(tmp_path, 100)
    theirs.touch()
    {"file": os.link, "link": os.symlink, "fifo": lambda _, at: os.mkfifo(at)}[planted](
        theirs, entry
    )
    cache.put(digest(data), len(data), [data])
    assert (theirs.read_bytes(), entry.read_bytes(), mode(entry)) == (b"", data, 0o600)


def test_a_fifo_is_a_miss(tmp_path):
    os.mkfifo(tmp_path / digest(b""))
    with pytest.raises(KeyError):
        list(Cache(tmp_path, 100).get(digest(b"")))


def test_another_users_entries_are_left_alone(tmp_path):
    as_user(BOB)  # Only root can give a file away.
    theirs = tmp_path / digest(b"theirs")
    theirs.write_bytes(b"theirs")
    theirs.chmod(0o644)
    os.chown(theirs, BOB, BOB)
    cache = Cache(tmp_path, 4)
    cache.make_private()
    cache.put(digest(b"ours"), 4, [b"ours"])
    assert (mode(theirs), list(cache.get(digest(b"ours")))) == (0o644, [b"ours"])
