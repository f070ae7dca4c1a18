"""MetaSchedule on packcall's boards: through TVM's own runner, and through `TuningRunner`."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys

import psutil
import pytest

from packcall import rpc
from packcall.rpc._client._ssh import INSTALL_DIR, Destination
from packcall.rpc._server._tunnel import ssh_session
from support.boards import Board, eventually, signal_all
from support.lab import Lab
from support.sshd import Sshd, write_program
from support.tvm import TvmError

pytestmark = [pytest.mark.one_binding, pytest.mark.slow, pytest.mark.timeout(400)]

# Each makes a `runner` for a key of the lab, with this `config` and time `limit`.
RUNNERS = {
    "TVM's": "runner = t.stock_runner(port, key, config, limit)",
    "ours": "runner = t.TuningRunner(key, config, session_timeout=limit, tracker=tracker)",
}
FLUSHING = "config = t.QUICK._replace(enable_cpu_cache_flush=True)"
LIMIT = 5  # A hang lasts this long. A sound trial must fit in it on a busy machine.


@pytest.fixture(scope="module")
def tuner(tvm):
    tvm.import_tuning()
    yield tvm
    tvm("runner = None")


@contextlib.contextmanager
def without_compiler():
    """The boards that start in this block find no program at all."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", "")
        yield


@pytest.fixture(scope="module")
def lab(tuner, tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("lab"), "--tvm-compat", "--grace=0") as running:
        running.add_board("pi4-a", "compiler", "--tvm-compat")
        with without_compiler():
            running.add_board("pi4-b", "bare", "--tvm-compat")
        tuner("", port=running.port, tracker=running.address)
        yield running
        assert not any("Traceback" in board.log() for board in running.boards.values())


def make_runner(tuner, whose, limit=60, key=None):
    key = key or ("bare" if whose == "ours" else "compiler")
    tuner(f"{FLUSHING}\n{RUNNERS[whose]}", key=key, limit=limit)


def are_timings(outcomes):
    return all(len(each) == 2 and 0 < min(each) < 1 for each in outcomes)


@pytest.mark.parametrize("whose", RUNNERS)
def test_a_whole_tuning_run(tuner, lab, whose):
    make_runner(tuner, whose)
    builder = "t.ms.builder.LocalBuilder(max_workers=1, timeout_sec=300)"
    reports = tuner(f"result = t.tune(runner, {builder}, 4)")
    assert ["GFLOPs" in report for report in reports] == [True] * 4, reports
    assert not any(list(board.cache.glob("*")) for board in lab.boards.values())


@pytest.mark.parametrize("whose", RUNNERS)
def test_a_crash_and_a_hang_are_named_and_tuning_goes_on(tuner, lab, whose):
    make_runner(tuner, whose, LIMIT)
    reports = tuner("result = t.tune(runner, t.Builder({1: t.crashing(), 3: t.hanging()}), 5)")
    assert ["GFLOPs" in report for report in reports] == [True, False, True, False, True], reports
    _, crash, _, hang, _ = reports
    assert "WorkerCrashedError: the worker on pi4-" in crash
    assert 'died of SIGSEGV in "main"' in crash
    assert ("limit of 5 s" if whose == "ours" else "Timeout, killed after 5 seconds") in hang
    assert "cleanup" not in crash + hang


def test_a_board_with_no_linker_says_so_each_time(tuner, lab):
    make_runner(tuner, "TVM's", key="bare")
    for error in tuner("result = t.outcomes(runner, *[t.trial(t.matmul())] * 2)"):
        assert "has no compiler" in error
        assert "packcall.TuningRunner" in error
        assert "cleanup" not in error


def test_the_evaluator_config_is_followed(tuner, lab):
    seconds, elapsed = tuner("""
        import time
        config = t.ms.runner.EvaluatorConfig(number=2, repeat=3, min_repeat_ms=100)
        runner, trial = t.TuningRunner("bare", config, tracker=tracker), t.trial(t.sleeping(0.01))
        start = time.monotonic()
        result = *t.outcomes(runner, trial), time.monotonic() - start
    """)
    assert len(seconds) == 3
    assert 0.01 <= min(seconds) < 0.1 <= elapsed / 3


def test_all_boards_of_a_key_serve_and_a_lost_ones_trial_moves(tuner, lab):
    lost, _ = lab.add_boards("c", "d", key="pair")
    tuner.begin("""
        runner = t.TuningRunner("pair", t.QUICK, tracker=tracker, session_timeout=60)
        result = t.outcomes(runner, *[t.trial(t.sleeping(0.6))] * 2)
    """)
    try:
        eventually(lambda: {("c", "busy"), ("d", "busy")} <= lab.states().items(), within=60)
        signal_all(lost.processes(), signal.SIGKILL)
    finally:
        outcomes = tuner.finish()
    assert [[secs >= 0.6 for secs in each] for each in outcomes] == [[True, True]] * 2


ROUND = """
    trials = t.trial(t.matmul()), t.trial(t.crashing()), t.trial(t.matmul(8))
    result = t.outcomes(runner, *trials)
"""


def check_a_round(tuner):
    first, crash, last = tuner(ROUND)
    assert are_timings([first, last])
    assert "died of SIGSEGV" in crash


def test_on_this_machine(tuner):
    tuner("runner = t.TuningRunner(evaluator_config=t.QUICK)")
    check_a_round(tuner)
    assert tuner("result = runner.run([t.trial(t.sleeping(0.1))])[0].done()")


def test_over_tls(tuner, tmp_path):
    rpc.keygen(pem := tmp_path / "board.pem")
    with without_compiler():
        board = Board(tmp_path, f"--credentials={pem}")
    with board:
        on = f"127.0.0.1:{board.port}"
        tuner("runner = t.TuningRunner(on, t.QUICK, credentials=pem)", on=on, pem=pem)
        check_a_round(tuner)
        tuner("runner = t.TuningRunner(on)")
        with pytest.raises(TvmError, match=r"^AuthenticationError"):
            tuner(ROUND)


@pytest.fixture
def sshd(tuner, tmp_path, monkeypatch):
    with Sshd(tmp_path) as running:
        program = f'exec {shlex.quote(sys.executable)} -m packcall "$@"'
        write_program(running.home / INSTALL_DIR / "current/bin/packcall", program)
        usual, set_path = os.environ["PATH"], "import os; os.environ['PATH'] = path"
        monkeypatch.setenv("PATH", running.environment["PATH"])
        tuner(set_path, path=running.environment["PATH"])
        yield running
        tuner(set_path, path=usual)


def test_ssh_logs_in_once_and_frees_the_board_between_rounds(tuner, sshd):
    tuner("runner = t.TuningRunner('ssh://board', t.QUICK)")
    check_a_round(tuner)
    ssh_session(Destination.parse("board"), max_wait=20).close()
    check_a_round(tuner)
    kept, _ = sshd.connections

    signal_all([psutil.Process(kept.pid), *psutil.Process(kept.pid).children()], signal.SIGKILL)
    check_a_round(tuner)
    _, _, again = sshd.connections
    assert again.poll() is None
    tuner("runner = None")
    again.wait(20)


@pytest.mark.parametrize(
    ("options", "trial", "error"),
    [
        ("'none', tracker=tracker", "", "^NoBoardError.*no board with the key 'none'"),
        ("'bare', tracker=tracker", "t.AARCH64", "^DeviceUnavailableError.*pi4-b.*mtriple"),
        ("'bare', tracker=tracker", "device_type='opencl'", "^DeviceUnavailableError.*opencl"),
    ],
    ids=["no board", "another processor", "a GPU"],
)
def test_what_would_fail_every_trial_stops_the_tuning(tuner, lab, options, trial, error):
    with pytest.raises(TvmError, match=error):
        tuner(f"t.outcomes(t.TuningRunner({options}), t.trial(t.matmul(), {trial}))")


def test_a_wait_and_a_failure_are_logged(tuner, lab):
    make_runner(tuner, "ours")
    with lab.connect().request("bare"):
        code = """
            import logging.handlers, queue, threading
            from unittest import mock
            handler = logging.handlers.QueueHandler(records := queue.SimpleQueue())
            logging.getLogger("packcall.tuning").addHandler(handler)
            with mock.patch("packcall._tuning._NOTICE_SECS", 0.1):
                (future,) = runner.run([t.trial(t.crashing())])
                (asking := threading.Thread(target=future.result)).start()
                result = records.get().getMessage()
        """
        waiting = tuner(code)
    assert "pi4-b" in waiting
    assert f"pid {os.getpid()}" in waiting
    last = tuner("asking.join(); result = [records.get().msg for _ in range(records.qsize())][-1]")
    assert last.startswith("A trial failed. WorkerCrashedError")


def test_a_library_that_the_builder_linked_is_taken_as_it_is(tuner, lab, tmp_path):
    make_runner(tuner, "ours")
    code = """
        tvm.tirx.build(t.matmul(), target=t.HOST).export_library(path)
        arguments = t.ms.arg_info.ArgInfo.from_prim_func(t.matmul())
        result = t.outcomes(runner, t.ms.runner.RunnerInput(path, "cpu", arguments))
    """
    assert are_timings(tuner(code, path=tmp_path / "linked.so"))


def test_ctrl_c_frees_the_board_and_the_runner_serves_again(tuner, lab):
    make_runner(tuner, "ours", limit=0)
    tuner("futures = runner.run([t.trial(t.hanging())] * 8)")
    eventually(lambda: lab.states()["pi4-b"] == "busy")
    assert tuner("""
        import signal, threading
        main = threading.main_thread().ident
        try:
            threading.Timer(0.5, signal.pthread_kill, (main, signal.SIGINT)).start()
            futures[0].result()
        except KeyboardInterrupt:
            result = all(future.done() for future in futures)
    """)
    check_a_round(tuner)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ("timeout_sec=5", "TypeError.*timeout_sec"),
        ("evaluator_config={}", "TypeError.*EvaluatorConfig"),
        ("evaluator_config=t.QUICK._replace(repeat=0)", "ValueError: repeat"),
        ("session_timeout=-1", "ValueError: session_timeout"),
        ("packcall.rpc.local_session()", "TypeError.*a session of its own"),
    ],
)
def test_a_wrong_argument_is_refused_at_once(tuner, arguments, error):
    with pytest.raises(TvmError, match=error):
        tuner(f"t.TuningRunner({arguments})")


def test_tvm_is_needed_only_to_make_a_runner():
    code = "import sys; sys.modules['tvm'] = None; import packcall._tuning as t; t.TuningRunner()"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "packcall.Error: TuningRunner needs tvm" in done.stderr
