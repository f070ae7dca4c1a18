import concurrent.futures
import contextlib
import gc
import json
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import textwrap
import tracemalloc
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import packcall
from modelgen import tiny
from packcall import rpc
from support.boards import eventually, signal_all, within
from support.lab import Lab
from support.witness import SOURCE, Witness

pytestmark = pytest.mark.one_binding

NAMES = "a", "b", "c", "d"


@pytest.fixture(scope="module")
def shelf(tmp_path_factory):
    """Four boards, which the tests that harm none of them share."""
    with Lab(tmp_path_factory.mktemp("shelf"), "--grace=0") as running:
        running.add_boards(*NAMES)
        yield running


@pytest.fixture
def own_lab(tmp_path):
    with Lab(tmp_path, "--grace=0") as running:
        yield running


@pytest.fixture
def witness(build_library, tmp_path):
    return Witness(build_library(SOURCE), tmp_path)


@pytest.fixture
def runner_of():
    """Make runners, which are closed even if the test fails with jobs at the gate."""
    with contextlib.ExitStack() as cleanup:

        def make(lab, key="coral", heartbeat_timeout=10, **options):
            runner = rpc.Runner(key, lab.connect(heartbeat_timeout=heartbeat_timeout), **options)
            cleanup.callback(runner.close)
            return runner

        yield make


@pytest.fixture(scope="module")
def processes():
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        yield pool


class LikeDask(concurrent.futures.Executor):
    """It pickles a task at once. The future can be cancelled while the task runs on."""

    def __init__(self, pool):
        self._pool = pool

    def submit(self, *call):
        def finish(task):
            if future.set_running_or_notify_cancel():
                error = task.exception()
                future.set_exception(error) if error else future.set_result(task.result())

        future = concurrent.futures.Future()
        self._pool.submit(*pickle.loads(pickle.dumps(call))).add_done_callback(finish)
        return future


@pytest.fixture(params=["default", "threads", "processes", "like-dask"])
def executor(request):
    if request.param in ("threads", "like-dask"):
        with ThreadPoolExecutor(2) as pool:
            yield pool if request.param == "threads" else LikeDask(pool)
    else:
        yield request.getfixturevalue("processes") if request.param == "processes" else None


def await_visits(witness, count):
    eventually(lambda: len(witness.visits()) >= count)


def holder(lab):
    (name,) = eventually(lambda: [name for name, state in lab.states().items() if state == "busy"])
    return name


def outline(value):
    if isinstance(value, dict):
        return {key: outline(each) for key, each in value.items()}
    return [*map(outline, value)] if isinstance(value, list) else type(value)


def test_a_model_job_gives_the_document_of_bench(shelf, runner_of, tmp_path):
    model, a, b = tmp_path / "m.tflite", tmp_path / "a.npy", tmp_path / "b.npy"
    model.write_bytes(tiny.sum_and_difference())
    for path in a, b:
        np.save(path, np.ones((2, 3), "float32"))
    job = rpc.ModelJob(model, {"b": b, "a": a}, threads=2, runs=7, warmup=1)
    result = runner_of(shelf).submit(job).result()

    options = f"bench {model} {a} {b} --threads=2 --runs=7 --warmup=1 --json".split()
    printed = json.loads(subprocess.check_output([sys.executable, "-m", "packcall", *options]))
    printed["options"]["input"] = {"a": "a.npy", "b": "b.npy"}
    assert outline(result.document) == outline(printed)
    printed["board"]["name"] = result.board  # A private worker has only its host name.
    for key in "schema_version", "model", "inputs", "board", "plan", "threads", "engine":
        assert result.document[key] == printed[key]
    assert result.timings.median * 1e3 == pytest.approx(result.document["latency_ms"]["median"])
    assert (result.board in NAMES, result.attempts) == (True, 1)


def test_a_library_job_passes_tensors_and_scalars(shelf, runner_of, witness):
    args = [([2, 3], np.float32), np.int32(7), (5, "int8"), 0.5]
    job = rpc.LibraryJob(witness.library.read_bytes(), "expect", args, repeat=4)
    result = runner_of(shelf, board="c").submit(job).result()
    assert (result.board, len(result.timings.results), result.document) == ("c", 4, None)


def test_jobs_and_results_pickle(shelf, runner_of, witness):
    jobs = [rpc.ModelJob(tiny.affine(), shapes={"x": [1, 4]}, runs=3), witness.job(0)]
    assert set(pickle.loads(pickle.dumps(jobs))) == set(jobs)
    for future in runner_of(shelf).submit_all(jobs):
        result = future.result()
        copy = pickle.loads(pickle.dumps(result))
        assert (repr(copy), copy.document) == (repr(result), result.document)
        assert copy.timings.results == result.timings.results


@pytest.mark.slow
def test_each_job_has_its_own_outcome_and_is_run_once(shelf, runner_of, witness, executor):
    jobs = {
        rpc.WorkerCrashedError: witness.job("crash", "crash"),
        rpc.SessionTimeoutError: witness.job("hang", "hang", session_timeout=1),
        ValueError: witness.job("throw", "throw"),
        packcall.ModelError: rpc.ModelJob(tiny.custom_op()),
        type(None): witness.job("work"),
    }
    with runner_of(shelf, executor=executor) as runner:
        futures = runner.submit_all(jobs.values())
    assert [type(future.exception(0)) for future in futures] == list(jobs)
    errors = [pickle.loads(pickle.dumps(future.exception())) for future in futures[:-1]]
    assert {(error.board in NAMES, error.attempts) for error in errors} == {(True, 1)}
    assert errors[0].signal == signal.SIGSEGV
    assert errors[0].board in str(errors[0])
    assert str(errors[2]) == "job throw is wrong"
    assert sorted(visit.job for visit in witness.visits()) == ["crash", "hang", "throw", "work"]


def test_a_job_that_raises_connection_lost_itself_is_not_retried(shelf, runner_of, monkeypatch):
    def fail(*_):
        raise rpc.ConnectionLostError("of some other connection")

    monkeypatch.setattr(rpc.Session, "cpu", fail)
    error = runner_of(shelf).submit(rpc.ModelJob(tiny.affine())).exception()
    assert (str(error), error.attempts) == ("of some other connection", 1)


def test_a_failed_clean_up_replaces_no_outcome(shelf, runner_of, witness, monkeypatch):
    def close_badly(session, close=rpc.Session.close):
        close(session)
        raise OSError("clean-up failed")

    monkeypatch.setattr(rpc.Session, "close", close_badly)
    good, bad = runner_of(shelf).submit_all([witness.job(0), witness.job(1, "throw")])
    assert good.result().attempts == 1
    assert str(bad.exception()) == "job 1 is wrong"


@pytest.mark.parametrize(
    ("kind", "words", "make"),
    [
        (TypeError, "path or bytes", lambda: rpc.ModelJob(3)),
        (TypeError, "list of paths", lambda: rpc.ModelJob("m", "cat.jpg")),
        (ValueError, "threads", lambda: rpc.ModelJob("m", threads=0)),
        (TypeError, "runs", lambda: rpc.ModelJob("m", runs=1.5)),
        (ValueError, "runs", lambda: rpc.ModelJob("m", runs=0)),
        (ValueError, "engine", lambda: rpc.ModelJob("m", engine="fast")),
        (ValueError, "native", lambda: rpc.ModelJob("m", engine="interpreter", profile=True)),
        (TypeError, "signature", lambda: rpc.ModelJob("m", signature=3)),
        (TypeError, "shapes", lambda: rpc.ModelJob("m", shapes=(1, 4))),
        (ValueError, "session_timeout", lambda: rpc.ModelJob("m", session_timeout=-1)),
        (TypeError, "argument 0", lambda: rpc.LibraryJob("l", "f", [(2, 3)])),
        (TypeError, "argument 1", lambda: rpc.LibraryJob("l", "f", [1, np.ones(2)])),
        (TypeError, "argument 0", lambda: rpc.LibraryJob("l", "f", [((2,), "real")])),
        (ValueError, "below zero", lambda: rpc.LibraryJob("l", "f", [((-1,), "int8")])),
        (ValueError, "64 bits", lambda: rpc.LibraryJob("l", "f", [2**70])),
        (TypeError, "args is a list", lambda: rpc.LibraryJob("l", "f", "x")),
        (ValueError, "repeat", lambda: rpc.LibraryJob("l", "f", repeat=0)),
        (TypeError, "key", lambda: rpc.Runner(None)),
        (TypeError, "connect_tracker", lambda: rpc.Runner("coral", "127.0.0.1:1")),
        (ValueError, "retries", lambda: rpc.Runner("coral", retries=-1)),
        (TypeError, "Executor", lambda: rpc.Runner("coral", executor=4)),
    ],
)
def test_a_wrong_argument_is_refused_at_once(kind, words, make):
    with pytest.raises(kind, match=words):
        make()


def test_a_bad_job_takes_no_board(shelf, runner_of, tmp_path):
    np.save(doubles := tmp_path / "x.npy", np.ones((1, 4)))
    cases = [
        (FileNotFoundError, "gone", rpc.ModelJob(tmp_path / "gone.tflite")),
        (packcall.ModelError, "the model", rpc.ModelJob(tiny.affine()[:100])),
        (ValueError, "no signature", rpc.ModelJob(tiny.affine(), signature="s")),
        (ValueError, "no input 'z'", rpc.ModelJob(tiny.affine(), shapes={"z": (1, 4)})),
        (FileNotFoundError, "gone", rpc.ModelJob(tiny.affine(), [tmp_path / "gone.npy"])),
        (ValueError, "float64", rpc.ModelJob(tiny.affine(), [doubles])),
        (FileNotFoundError, "gone", rpc.LibraryJob(tmp_path / "gone.so", "f")),
        (OSError, "not a shared library", rpc.LibraryJob(doubles, "f")),
    ]
    runner = runner_of(shelf, "absent", wait_for_key=True)  # To ask for a board is to hang.
    for kind, words, job in cases:
        with pytest.raises(kind, match=words) as caught:
            runner.submit(job).result(10)
        assert (caught.value.board, caught.value.attempts) == (None, 0)
    with pytest.raises(TypeError, match="not str"):
        runner.submit_all([rpc.ModelJob(tiny.affine()), "m.tflite"])
    assert "0 unfinished" in repr(runner)


def test_an_unknown_key_fails_each_job(shelf, runner_of, witness):
    for future in runner_of(shelf, "corral").submit_all(map(witness.job, range(9))):
        with pytest.raises(rpc.NoBoardError, match="'coral'"):
            future.result(10)


def test_every_board_works_at_once(shelf, runner_of, witness):
    futures = runner_of(shelf).submit_all(witness.job(n, "gate") for n in range(20))
    await_visits(witness, 4)
    shelf.await_waiters(4)  # The rest of the batch is not in other users' way.
    witness.open_gate()
    assert {future.result().board for future in futures} == set(NAMES)


@pytest.mark.slow
def test_boards_that_join_later_are_used(own_lab, runner_of, witness):
    runner = runner_of(own_lab, wait_for_key=True)
    futures = runner.submit_all(witness.job(n, "gate") for n in range(5))
    own_lab.await_waiters(4)
    own_lab.add_boards(*"vwxyz")
    await_visits(witness, 5)
    witness.open_gate()
    assert {future.result().board for future in futures} == set("vwxyz")


@pytest.mark.slow
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_lost_board_means_a_retry_elsewhere(own_lab, runner_of, witness, fate):
    own_lab.add_boards("a", "b")
    future = runner_of(own_lab, heartbeat_timeout=1.5).submit(witness.job(0, "gate"))
    await_visits(witness, 1)
    lost = holder(own_lab)
    own_lab.boards[lost].supervisor.send_signal(fate)
    await_visits(witness, 2)
    own_lab.boards[lost].supervisor.resume()
    witness.open_gate()
    assert ({future.result().board, lost}, future.result().attempts) == ({"a", "b"}, 2)


@pytest.mark.slow
def test_a_board_that_shuts_down_is_lost_and_no_crash(own_lab, runner_of, witness):
    own_lab.add_boards("a", "b")
    future = runner_of(own_lab).submit(witness.job(0, "gate"))
    await_visits(witness, 1)
    signal_all(reversed(own_lab.boards[holder(own_lab)].processes()), signal.SIGTERM)
    await_visits(witness, 2)
    witness.open_gate()
    assert future.result().attempts == 2


@pytest.mark.slow
def test_retries_are_bounded(own_lab, runner_of, witness):
    own_lab.add_boards("a", "b", "c")
    future = runner_of(own_lab, retries=1).submit(witness.job(0, "hang"))
    lost = []
    for attempt in 1, 2:
        await_visits(witness, attempt)
        lost.append(holder(own_lab))
        own_lab.boards[lost[-1]].supervisor.kill()
    with pytest.raises(rpc.ConnectionLostError, match=f"2 attempts, on {', '.join(lost)}"):
        future.result(10)
    assert (future.exception().board, future.exception().attempts) == (lost[-1], 2)


@pytest.mark.slow
def test_a_batch_outlasts_its_only_board_and_its_tracker(own_lab, runner_of, witness):
    own_lab.add_board("a")
    runner = runner_of(own_lab)
    runner.submit(witness.job("first")).result()
    futures = [runner.submit(witness.job("cut", "gate"))]
    await_visits(witness, 2)
    own_lab.boards["a"].supervisor.kill()
    own_lab.kill()
    futures += runner.submit_all(map(witness.job, range(6)))
    witness.open_gate()
    own_lab.start()
    own_lab.await_waiters(5)
    own_lab.add_board("a")
    assert [future.result().attempts for future in futures] == [2, 1, 1, 1, 1, 1, 1]


@pytest.mark.slow
def test_a_job_with_no_board_left_names_the_one_it_lost(own_lab, runner_of, witness):
    own_lab.add_board("a")
    future = runner_of(own_lab, wait_timeout=1).submit(witness.job(0, "hang"))
    await_visits(witness, 1)
    own_lab.boards["a"].supervisor.kill()
    with pytest.raises(rpc.NoBoardError, match=r"within 1 s.*lost a "):
        future.result(10)


def test_a_job_does_not_time_out_behind_its_own_batch(shelf, runner_of, witness):
    runner = runner_of(shelf, board="a", wait_timeout=0.5)
    futures = runner.submit_all(witness.job(n, "work", 200) for n in range(4))
    assert [future.result(10).attempts for future in futures] == [1] * 4
    with shelf.connect().request("coral", board="a"), pytest.raises(rpc.NoBoardError):
        runner.submit(witness.job(4)).result(10)


@pytest.mark.slow
def test_a_key_that_served_only_a_failed_job_is_waited_for(own_lab, runner_of, witness):
    own_lab.add_board("a")
    runner = runner_of(own_lab, retries=0)
    first = runner.submit(witness.job(0, "hang"))
    await_visits(witness, 1)
    own_lab.boards["a"].supervisor.kill()
    assert isinstance(first.exception(10), rpc.ConnectionLostError)
    eventually(lambda: not own_lab.states())
    second = runner.submit(witness.job(1))
    own_lab.add_board("a")
    assert second.result(10).attempts == 1


@pytest.mark.slow
def test_a_model_job_is_retried_too(own_lab, runner_of, monkeypatch):
    def lose_the_first(session, index, cpu=rpc.Session.cpu):
        if not lost:
            lost.append(session.board_name)
            own_lab.boards[session.board_name].supervisor.kill()
            eventually(lambda: "ended" in repr(session))
        return cpu(session, index)

    lost = []
    own_lab.add_boards("a", "b")
    monkeypatch.setattr(rpc.Session, "cpu", lose_the_first)
    result = runner_of(own_lab).submit(rpc.ModelJob(tiny.affine(), runs=3)).result(10)
    assert ({result.board, *lost}, result.attempts) == ({"a", "b"}, 2)


def test_closing_stops_what_runs_and_what_waits(shelf, runner_of, witness, executor):
    runner = runner_of(shelf, board="a", executor=executor)
    futures = runner.submit_all(witness.job(n, "hang") for n in range(30))
    await_visits(witness, 1)
    eventually(lambda: shelf.summary().waiters)
    with within(5):
        runner.close()
    assert not concurrent.futures.wait(futures, 0).not_done
    assert all(future.cancelled() for future in futures)
    shelf.await_waiters(0)
    shelf.await_free("a")
    with pytest.raises(RuntimeError, match="closed"):
        runner.submit(witness.job(0))
    assert runner_of(shelf, executor=executor).submit(witness.job(0)).result(10)


def test_cancelling_one_job_frees_its_board_for_the_next(shelf, runner_of, witness):
    runner = runner_of(shelf, board="a")
    stuck = runner.submit(witness.job(0, "hang"))
    await_visits(witness, 1)
    after = runner.submit(witness.job(1))
    assert stuck.cancel()
    assert after.result(10).board == "a"


@pytest.mark.slow
def test_closing_does_not_wait_for_a_frozen_lab(own_lab, runner_of, witness):
    board = own_lab.add_board("a")
    runner = runner_of(own_lab, heartbeat_timeout=50)
    runner.submit_all(witness.job(n, "hang") for n in range(3))
    await_visits(witness, 1)
    own_lab.freeze()
    board.supervisor.suspend()
    with within(5):
        runner.close()
    board.supervisor.resume()


def test_the_block_waits_for_jobs_that_callbacks_add(shelf, runner_of, witness):
    results = []

    def follow(future):
        results.append(future.result())
        if len(results) < 3:
            runner.submit(witness.job(len(results))).add_done_callback(follow)

    with runner_of(shelf) as runner:
        runner.submit(witness.job(0)).add_done_callback(follow)
    assert len(results) == 3


def test_an_executor_that_is_shut_down_fails_each_job(shelf, runner_of, witness):
    with ThreadPoolExecutor() as pool:
        runner = runner_of(shelf, executor=pool)
    with pytest.raises(RuntimeError, match="shutdown"):
        runner.submit(witness.job(0)).result(0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "pool", ["contextlib.nullcontext()", "ThreadPoolExecutor(3)", "ProcessPoolExecutor(3)"]
)
def test_ctrl_c_ends_the_program_and_frees_the_lab(shelf, witness, pool, tmp_path):
    script = f"""
        import contextlib, pickle, sys
        from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
        from packcall import rpc
        job = pickle.loads({pickle.dumps(witness.job(0, "hang"))!r})
        with {pool} as pool, rpc.Runner("coral", board="a", executor=pool) as runner:
            runner.submit_all([job] * 50)
    """
    (temporary := tmp_path / "tmp").mkdir()
    with subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(script)],
        env={**os.environ, "PACKCALL_TRACKER": shelf.address, "TMPDIR": str(temporary)},
        stderr=subprocess.PIPE,
        start_new_session=True,
    ) as child:
        try:
            await_visits(witness, 1)
            eventually(lambda: len(shelf.summary().waiters) >= 2)
            os.killpg(child.pid, signal.SIGINT)  # As a terminal does.
            assert child.communicate(timeout=10)[1].endswith(b"KeyboardInterrupt\n")
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
    shelf.await_waiters(0)
    shelf.await_free("a")
    assert not list(temporary.glob("packcall-*"))


@pytest.mark.slow
def test_futures_keep_no_job_s_files(shelf, runner_of, witness, tmp_path):
    (large := tmp_path / "large.so").write_bytes(witness.library.read_bytes() + bytes(2 << 20))
    jobs = [rpc.LibraryJob(large, name, witness.job(0).args) for name in ["act", "absent"] * 8]
    tracemalloc.start()
    try:
        with runner_of(shelf) as runner:
            futures = runner.submit_all(jobs)
        eventually(lambda: (gc.collect(), tracemalloc.get_traced_memory()[0])[1] < 2 << 20, 5)
    finally:
        tracemalloc.stop()
    assert sum(future.exception() is None for future in futures) == 8
