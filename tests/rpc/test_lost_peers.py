"""One end dies, freezes or is cut off. The other finds out, and nothing is left behind."""

import contextlib
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from packcall import rpc
from packcall.rpc._client import _control
from support.boards import Board, eventually, is_gone, signal_all, within


def try_connect(board):
    with contextlib.suppress(rpc.BoardBusyError):
        return board.connect()


def litter(remote):
    remote.upload(b"data", "file")
    return [psutil.Process(pid) for pid in remote.get_function("board.litter")()]


def test_a_frozen_board_is_lost_within_the_heartbeat_limit(board):
    remote = board.connect(heartbeat_timeout=0.5)
    frozen = board.processes()
    try:
        with within(1.5), pytest.raises(rpc.ConnectionLostError) as caught:
            remote.get_function("board.hang")(lambda: signal_all(frozen, signal.SIGSTOP))
        with within(0.1):
            remote.close()
        with within(1.5), pytest.raises(rpc.ConnectionLostError, match=r"silent for 0.3 s"):
            board.connect(heartbeat_timeout=0.3)
    finally:
        signal_all(frozen, signal.SIGCONT)
    assert caught.match(r'in "board.hang" after .* silent for 0.5 s \(heartbeat_timeout\)')
    eventually(lambda: try_connect(board)).close()


@pytest.mark.parametrize("argument", [1, np.zeros(64 << 20, "uint8")], ids=["waiting", "sending"])
@pytest.mark.parametrize("new_thread", [False, True])
def test_an_unplugged_board_is_lost_wherever_the_call_is(proxy, argument, new_thread):
    remote = rpc.connect("127.0.0.1", proxy.port, heartbeat_timeout=0.4)
    echo = remote.get_function("board.echo")
    proxy.freeze()
    with ThreadPoolExecutor(1) as pool:
        call = (lambda value: pool.submit(echo, value).result()) if new_thread else echo
        with within(1.5), pytest.raises(rpc.ConnectionLostError, match=r"silent for 0.4 s"):
            call(argument)


@pytest.mark.parametrize("which", [slice(None), slice(0, 1), slice(1, 2)], ids=str)
def test_a_cut_connection_ends_the_session_and_frees_the_board(board, proxy, which):
    remote = rpc.connect("127.0.0.1", proxy.port, heartbeat_timeout=0.5)
    with (
        within(1.5),
        pytest.raises(rpc.ConnectionLostError, match=r'lost pi4-a .* in "board.hang"'),
    ):
        remote.get_function("board.hang")(lambda: proxy.cut(which))
    board.connect().close()


def test_a_long_heartbeat_limit_does_not_prolong_a_cut_call(proxy, monkeypatch):
    monkeypatch.setattr(_control, "_TIMEOUT", 0.2)
    remote = rpc.connect("127.0.0.1", proxy.port, heartbeat_timeout=5)
    with within(3), pytest.raises(rpc.ConnectionLostError, match="a call's connection failed"):
        remote.get_function("board.hang")(lambda: proxy.cut(slice(1, 2)))


def test_no_server_is_said_plainly():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(
            rpc.ConnectionLostError, match=r"cannot reach .* refused.*packcall serv"
        ):
            rpc.connect(*unused.getsockname())


def test_a_client_killed_mid_call_frees_the_board_at_once(board, client):
    holder = client(board, 'remote.get_function("board.hang")(lambda: print("in"))')
    assert holder.stdout.readline() == "in\n"
    holder.kill()
    holder.wait()
    with within(1):
        board.connect().close()


def test_a_forked_child_neither_holds_the_board_nor_disturbs_its_parent(board, client):
    holder = client(
        board,
        """
        echo = remote.get_function("board.echo")
        if os.fork() == 0:
            try:
                echo(1)
            except rpc.RPCError as error:
                print(error)
            remote.close()
            sys.exit()
        os.wait()
        print(echo("still here"))
        if os.fork() == 0:
            print("child")
        sys.stdin.read()
        """,
    )
    assert "belongs to the parent process" in holder.stdout.readline()
    assert [holder.stdout.readline() for _ in range(2)] == ["still here\n", "child\n"]
    holder.kill()
    holder.wait()
    board.connect().close()


def test_a_forked_childs_call_does_not_write_to_the_files_it_has_opened(
    secure_board, credentials, client, monkeypatch, tmp_path
):
    monkeypatch.setenv("PACKCALL_CREDENTIALS", str(credentials))
    (path := tmp_path / "innocent").touch()
    holder = client(
        secure_board,
        f"""
        echo = remote.get_function("board.echo")
        if os.fork() == 0:
            files = [open({str(path)!r}, "ab") for _ in range(10)]
            try:
                echo(1)
            except rpc.RPCError as error:
                print(error)
            os._exit(0)
        os.wait()
        print(echo("still here"))
        """,
    )
    refusal, answer = holder.communicate()[0].splitlines()
    assert "belongs to the parent process" in refusal
    assert (answer, path.read_bytes()) == ("still here", b"")


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["close", "kill"])
def test_a_forked_child_does_not_keep_its_parents_server(board, client, ending):
    owner = client(
        board,
        """
        import signal
        server = rpc.Server(port=0, cache_size=0)
        session = rpc.connect("127.0.0.1", server.port)
        session.listdir()
        if os.fork() == 0:
            signal.alarm(20)
            server.close()
            print(server.port, os.getpid())
            signal.pause()
        input()
        server.close()
        """,
    )
    port, pid = map(int, owner.stdout.readline().split())
    child = psutil.Process(pid)
    try:
        helpers = set(psutil.Process(owner.pid).children(recursive=True)) - {child}
        assert len(helpers) == 2
        owner.kill() if ending == "kill" else print(file=owner.stdin, flush=True)
        owner.wait(10)
        eventually(lambda: all(map(is_gone, helpers)), within=5)
        socket.create_server(("127.0.0.1", port)).close()
    finally:
        child.kill()


@pytest.mark.slow
def test_a_frozen_client_loses_the_board_and_is_told_why(tmp_path, client):
    with Board(tmp_path, "--client-timeout=0.5") as board:
        holder = client(board, 'print("in"); input(); remote.listdir()')
        assert holder.stdout.readline() == "in\n"
        holder.send_signal(signal.SIGSTOP)
        with within(2):
            eventually(lambda: try_connect(board)).close()
        holder.send_signal(signal.SIGCONT)
        error = holder.communicate("\n")[1].splitlines()[-1]
    assert "ConnectionLostError" in error
    assert "the client was silent for 0.5 s" in error
    assert "--client-timeout" in error


def test_a_client_that_holds_the_gil_past_its_own_heartbeat_limit_keeps_the_board(board, client):
    busy = client(
        board,
        """
        import ctypes
        remote.close()
        remote = rpc.connect("127.0.0.1", int(sys.argv[1]), heartbeat_timeout=0.4)
        ctypes.PyDLL(None).usleep(1_200_000)
        print(remote.listdir())
        """,
    )
    assert busy.communicate() == ("[]\n", "")


@pytest.mark.parametrize("call", ["hang(started)", "list(hang.map([(started,)] * 3))"])
def test_ctrl_c_returns_at_once_and_leaves_the_board_free(board, client, call):
    holder = client(
        board,
        f"""
        hang = remote.get_function("board.hang")
        def started():
            threading.Timer(0.1, print, ["in"]).start()
        try:
            {call}
        except KeyboardInterrupt:
            print("interrupted")
        try:
            hang()
        except rpc.RPCError as error:
            print(error)
        sys.stdin.read()
        """,
    )
    assert holder.stdout.readline() == "in\n"
    with within(1):
        holder.send_signal(signal.SIGINT)
        assert holder.stdout.readline() == "interrupted\n"
        board.connect().close()
    assert 'KeyboardInterrupt interrupted it in "board.hang"' in holder.stdout.readline()


def test_nothing_outlives_a_closed_session(board):
    with board.connect() as remote:
        processes = litter(remote)
        assert len(list(board.tmp.rglob("*"))) >= 4
    assert all(map(is_gone, processes))
    assert list(board.tmp.iterdir()) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    ["mkdir -p a/b && touch a/b/c && chmod 500 a/b && chmod 0 a", "mkdir -p " + "a/" * 1500],
    ids=["read-only", "deep"],
)
def test_nothing_outlives_a_session_that_made_awkward_folders(tmp_path, command):
    as_a_user = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.getuid() == 0 else []
    (outside := tmp_path / "outside").mkdir(mode=0o500)
    with Board(tmp_path, prefix=as_a_user) as board:
        with board.connect(heartbeat_timeout=30) as remote:  # It bounds the wait in close().
            assert remote.get_function("board.system")(f"ln -s {outside} link && {command}") == 0
        assert list(board.tmp.iterdir()) == []
        board.connect().close()
    assert outside.stat().st_mode & 0o777 == 0o500


def test_nothing_outlives_a_crash_though_children_hold_its_output_open(board, remote):
    processes = litter(remote)
    with within(1), pytest.raises(rpc.WorkerCrashedError):
        remote.get_function("board.crash")("segfault")
    assert all(map(is_gone, processes))
    assert list(board.tmp.iterdir()) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "words"), [(signal.SIGKILL, "lost pi4-a"), (signal.SIGTERM, "server was shut down")]
)
def test_nothing_outlives_the_supervisor(tmp_path, number, words):
    with Board(tmp_path) as board:
        remote = board.connect()
        processes = litter(remote) + board.processes()
        with within(1), pytest.raises(rpc.ConnectionLostError, match=words):
            remote.get_function("board.hang")(lambda: board.supervisor.send_signal(number))
        assert board.wait() == (0 if number == signal.SIGTERM else -number)
        eventually(lambda: all(map(is_gone, processes)))
        assert list(board.tmp.iterdir()) == []


def test_the_server_replaces_any_other_of_its_processes(board):
    (fork_server,) = board.supervisor.children()
    spare = eventually(fork_server.children)[0]
    spare.kill()
    eventually(lambda: not spare.is_running())
    with board.connect() as remote:
        worker, child, daemon = litter(remote)
        with pytest.raises(rpc.WorkerCrashedError, match="SIGKILL"):
            remote.get_function("board.hang")(fork_server.kill)
    daemon.kill()  # Only the fork server could have known of it.
    eventually(lambda: is_gone(worker) and is_gone(child))
    assert list(board.tmp.iterdir()) == []
    with board.connect() as remote:
        assert remote.listdir() == []


def test_a_local_session_goes_with_a_program_that_is_killed(board, client):
    owner = client(
        board,
        """
        local = rpc.local_session()
        print(local.listdir())
        sys.stdin.read()
        """,
    )
    assert owner.stdout.readline() == "[]\n"
    helpers = psutil.Process(owner.pid).children(recursive=True)
    assert len(helpers) == 2
    owner.kill()
    eventually(lambda: all(map(is_gone, helpers)))


@pytest.mark.slow
@pytest.mark.parametrize("lacking", ["open files", "new thread"])
def test_a_client_that_cannot_take_a_callback_says_so(board, client, testing_library, lacking):
    holder = client(
        board,
        f"""
        import resource
        remote.upload({str(testing_library)!r}, "lib.so")
        apply = remote.load_module("lib.so")["apply_in_thread"]
        def refuse(_):
            raise RuntimeError("can't start new thread")
        if {lacking!r} == "open files":
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        else:
            threading.Thread.start = refuse
        try:
            apply(lambda: None)
        except rpc.RPCError as error:
            print(error)
        """,
    )
    output, errors = holder.communicate(timeout=10)
    assert ("could not take a callback" in output, lacking in output, errors) == (True, True, "")
