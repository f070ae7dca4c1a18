"""A worker dies, or a session runs out of time. The client is told which, and the board goes on."""

import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import packcall
from packcall import rpc
from support.boards import Board, eventually, is_gone, within


@pytest.mark.parametrize(
    ("how", "number", "words"),
    [
        ("segfault", signal.SIGSEGV, "died of SIGSEGV"),
        ("abort", signal.SIGABRT, "died of SIGABRT"),
        (signal.SIGKILL, signal.SIGKILL, "died of SIGKILL"),
        (signal.SIGTERM, signal.SIGTERM, "died of SIGTERM"),
        ("exit", None, "exited with status 3"),
    ],
)
def test_a_crash_names_the_signal_the_function_and_the_last_output(either, how, number, words):
    board, options = either
    crash = board.connect(**options).get_function("board.crash")
    with within(1), pytest.raises(rpc.WorkerCrashedError) as caught:
        crash(how, "famous last words")
    assert (caught.value.signal, caught.value.stderr) == (number, "famous last words\n")
    assert caught.match(rf'on pi4-a \(127.0.0.1:{board.port}\) {words} in "board.crash" after')
    assert caught.match("Last output: famous last words")
    with board.connect(**options) as following:
        assert following.get_function("board.echo")(1) == 1


def test_the_last_output_is_bounded_and_cannot_drive_a_terminal(remote):
    with pytest.raises(rpc.WorkerCrashedError) as caught:
        remote.get_function("board.crash")("abort", "x\n" * 100_000 + "\x1b[2Jthe end")
    assert str(caught.value).endswith(r"\x1b[2Jthe end")
    assert len(str(caught.value)) < 500
    assert len(caught.value.stderr) == 4096


def test_a_crash_under_the_timer_names_the_function_being_timed(remote, lib):
    timer = lib.time_evaluator("apply", remote.cpu(0))
    with pytest.raises(rpc.WorkerCrashedError, match='SIGSEGV in "apply"'):
        timer(remote.get_function("board.crash"), "segfault")


def test_a_worker_killed_between_calls_is_reported_at_the_next(remote):
    getpid = remote.get_function("board.getpid")
    worker = psutil.Process(getpid())
    worker.kill()
    eventually(lambda: is_gone(worker))
    with pytest.raises(rpc.WorkerCrashedError, match="SIGKILL"):
        getpid()


def test_the_first_cause_sticks_and_clean_up_does_not_hide_it(remote):
    remote.upload(b"data", "file")
    tensor = packcall.empty(3, "int8", remote.cpu(0))
    echo = remote.get_function("board.echo")
    with pytest.raises(rpc.WorkerCrashedError) as first, remote:  # noqa: PT012
        try:
            remote.get_function("board.crash")("segfault")
        finally:
            remote.remove("file")
    with ThreadPoolExecutor(1) as other_thread:
        for later in (
            lambda: echo(1),
            tensor.numpy,
            remote.listdir,
            lambda: remote.upload(b"", "file"),
            lambda: packcall.empty(3, "int8", remote.cpu(0)),
            lambda: other_thread.submit(echo, 1).result(),
        ):
            with pytest.raises(rpc.WorkerCrashedError) as again:
                later()
            assert str(again.value) == str(first.value)
    copy = pickle.loads(pickle.dumps(first.value))
    assert (str(copy), copy.signal) == (str(first.value), signal.SIGSEGV)


def test_a_crash_wakes_every_waiting_thread(remote):
    apply, sleep = remote.get_function("board.apply"), remote.get_function("board.sleep")
    inside = threading.Barrier(4)
    with ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(apply, lambda: (inside.wait(), sleep(600))) for _ in range(3)]
        inside.wait()
        with pytest.raises(rpc.WorkerCrashedError):
            remote.get_function("board.crash")("abort")
        assert [call.exception(1).signal for call in calls] == [signal.SIGABRT] * 3


def test_a_session_limit_ends_a_worker_that_is_stuck_in_native_code(board):
    remote = board.connect(session_timeout=0.5)
    hang = remote.get_function("board.hang")
    for _ in range(2):
        with within(1.5), pytest.raises(rpc.SessionTimeoutError) as caught:
            hang()
        assert caught.match(r'limit of 0.5 s in "board.hang".*This client set it.*session_timeout')
        remote.remove("anything")
    board.connect().close()


@pytest.mark.slow
def test_a_servers_limit_says_that_it_is_the_servers(tmp_path):
    with Board(tmp_path, "--session-limit=0.3") as board:
        for asked, who in (0, "The server"), (60, "The server"), (0.1, "This client"):
            with pytest.raises(rpc.SessionTimeoutError, match=f"{who} set it") as caught:
                board.connect(session_timeout=asked).get_function("board.hang")()
            assert ("--session-limit" in str(caught.value)) == (who == "The server")


@pytest.mark.slow
def test_a_call_may_last_many_times_every_heartbeat_limit(tmp_path):
    with Board(tmp_path, "--client-timeout=0.5") as board:
        remote = board.connect(heartbeat_timeout=0.5)
        worker = psutil.Process(remote.get_function("board.getpid")())
        echo = remote.get_function("board.echo")
        worker.suspend()  # As silent as any computation can be.
        threading.Timer(2, worker.resume).start()
        assert echo("at last") == "at last"
