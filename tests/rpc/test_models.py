"""What a model costs on the wire. tests/runtime/tflite runs the model contract over a session."""

import itertools
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import packcall
from modelgen import tiny
from packcall import rpc
from packcall.rpc._calls._peer import Peer
from packcall.rpc._calls._pipeline import MAX_IN_FLIGHT
from packcall.runtime import tflite
from support.boards import eventually


def frames(count, shape=(1, 4)):
    return (np.full(shape, number, "float32") for number in range(count))


def firsts(results):
    return [int(outputs[0].flat[0]) for outputs in results]


@pytest.fixture
def echo(remote):
    return tflite.create(tiny.identity(), remote.cpu(0))


def test_a_call_is_one_round_trip(proxy):
    with rpc.connect("127.0.0.1", proxy.port, heartbeat_timeout=0) as remote:
        model = tflite.create(tiny.sum_and_difference(), remote.cpu(0))
        turns = []
        for _ in range(3):  # A heartbeat may fall within one of them.
            proxy.traffic.clear()
            model(*frames(2, (2, 3)))
            turns.append([upward for upward, _ in proxy.traffic])
    assert [True, False] in turns


def test_a_short_benchmark_of_a_cached_model_is_six_calls(board, monkeypatch):
    def counting(peer, target, *args, call=Peer.call):
        if peer.thread.channel:  # Without one, it opens one and calls itself.
            calls.append(target)
        return call(peer, target, *args)

    monkeypatch.setattr(Peer, "call", counting)
    for _ in range(2):
        calls = []
        result = packcall.bench(tiny.affine(), on=f"127.0.0.1:{board.port}")
    assert (len(calls), len(result.samples_ms)) == (6, 100)


def test_a_second_session_does_not_send_the_model_again(proxy):
    data = tiny.running_total(200)
    for most in len(data) + 2000, 2000:
        proxy.traffic.clear()
        with rpc.connect("127.0.0.1", proxy.port) as remote:
            tflite.create(data, remote.cpu(0))
        assert most - 2000 < proxy.sent() < most


def test_an_uploaded_model_loads_as_a_module(remote):
    remote.upload(tiny.affine(), "affine.tflite")
    model = tflite.Model(remote.load_module("affine.tflite")["default"](remote.cpu(0)))
    assert firsts(model.map(frames(3))) == [1, 3, 5]


def test_map_works_a_bounded_way_ahead(remote, echo):
    worker = psutil.Process(remote.get_function("board.getpid")())
    taken, ahead = [], []

    def endless():
        for number, frame in enumerate(frames(10**9)):
            ahead.append(number - len(taken))
            if number == MAX_IN_FLIGHT - 1:  # All these were sent with no answer.
                worker.resume()
            yield frame

    worker.suspend()
    taken.extend(itertools.islice(echo.map(endless(), ahead=True), 100))
    assert firsts(taken) == list(range(100))
    assert max(ahead) == MAX_IN_FLIGHT - 1


@pytest.mark.parametrize("kind", [list, tuple, np.stack])
def test_frames_that_are_ready_are_sent_without_waiting_for_results(proxy, kind):
    shape = (1, 1000)
    with rpc.connect("127.0.0.1", proxy.port) as remote, ThreadPoolExecutor(1) as pool:
        model = tflite.create(tiny.identity(shape), remote.cpu(0))
        pool.submit(model, *frames(1, shape)).result()
        worker = psutil.Process(remote.get_function("board.getpid")())
        worker.suspend()
        proxy.traffic.clear()
        results = pool.submit(firsts, model.map(kind([*frames(20, shape)])))
        try:
            eventually(lambda: proxy.sent() > MAX_IN_FLIGHT * 4000)
        finally:
            worker.resume()
        assert results.result() == list(range(20))


@pytest.mark.slow
def test_map_of_frames_too_large_for_the_sockets_does_not_deadlock(either):
    board, options = either
    shape = (1, 3 << 20)
    with board.connect(**options) as remote:
        model = tflite.create(tiny.identity(shape), remote.cpu(0))
        assert firsts(model.map(frames(10, shape), ahead=True)) == list(range(10))


def test_a_source_may_reuse_its_buffer(echo):
    def camera():
        buffer = np.zeros((1, 4), "float32")
        for buffer[...] in range(30):
            yield buffer

    assert firsts(echo.map(camera(), ahead=True)) == list(range(30))


def test_an_error_comes_in_its_turn(remote, echo):
    def broken():
        yield from frames(3)
        raise OSError("the camera")

    for source, error in (
        (broken(), OSError),
        ([*frames(3), np.zeros(2), *frames(3)], TypeError),
        ([*frames(3), np.array(["not a tensor"])], TypeError),
    ):
        results = echo.map(source, ahead=True)
        assert firsts(itertools.islice(results, 3)) == [0, 1, 2]
        with pytest.raises(error):
            next(results)
        assert remote.listdir() == []


def test_other_calls_and_other_maps_may_come_between_frames(remote, echo):
    affine = tflite.create(tiny.affine(), remote.cpu(0))
    uploaded = (packcall.tensor(frame, remote.cpu(0)) for frame in frames(20))
    chained = affine.map((each[0] for each in echo.map(uploaded, ahead=True)), ahead=True)
    assert firsts(echo(outputs[0]) for outputs in chained) == [2 * n + 1 for n in range(20)]


def test_a_map_may_be_abandoned_or_move_to_another_thread(remote, echo):
    next(echo.map([*frames(100)]))
    results = echo.map([*frames(30)])
    head = [next(results)]
    with ThreadPoolExecutor(1) as pool:
        middle = pool.submit(list, itertools.islice(results, 10)).result()
    assert firsts([*head, *middle, *results]) == list(range(30))


def test_a_crash_during_a_map_is_named(remote, echo):
    worker = psutil.Process(remote.get_function("board.getpid")())
    results = echo.map(frames(10**9), ahead=True)
    next(results)
    worker.send_signal(signal.SIGSEGV)
    with pytest.raises(rpc.WorkerCrashedError, match="SIGSEGV"):
        list(results)


def test_a_map_names_a_crash_that_another_call_met_first(remote):
    crash, sleep = (remote.get_function(f"board.{name}") for name in ("crash", "sleep"))
    calls = [(sleep, 0.2), (crash, "abort"), *[(sleep, 0)] * 20]
    results = remote._peer.map(remote.get_function("board.apply"), calls, lambda: True)
    next(results)
    with pytest.raises(rpc.WorkerCrashedError):
        remote.listdir()
    with pytest.raises(rpc.WorkerCrashedError, match="SIGABRT"):
        next(results)
