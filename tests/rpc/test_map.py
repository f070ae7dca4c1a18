"""`model.map` behaves alike on a local and on a remote device, whatever its source."""

import itertools
import queue
import threading

import numpy as np
import pytest

import packcall
from modelgen import tiny
from packcall import rpc
from packcall.runtime import tflite
from support.proxy import Proxy

pytestmark = pytest.mark.one_binding


@pytest.fixture(params=["local", "remote"])
def dev(request):
    """The remote one has a delay, so that no result is back before the next frame is due."""
    if request.param == "local":
        yield packcall.cpu(0)
        return
    with (
        Proxy(request.getfixturevalue("board").port, round_trip=0.004) as slow,
        rpc.connect("127.0.0.1", slow.port) as remote,
    ):
        yield remote.cpu(0)


def frame(value, length=4):
    return np.full((1, length), value, "float32")


def first(outputs):
    return int(outputs[0].flat[0])


@pytest.mark.parametrize("kind", [list, tuple, np.stack, iter, lambda each: (x for x in each)])
@pytest.mark.parametrize("ahead", [False, True])
def test_every_kind_of_source_gives_its_results_in_order(dev, kind, ahead):
    results = tflite.create(tiny.affine(), dev).map(kind([*map(frame, range(20))]), ahead=ahead)
    assert [*map(first, results)] == [2 * number + 1 for number in range(20)]


def test_each_result_comes_before_a_lazy_source_is_asked_again(dev):
    events = []

    def camera():
        for number in range(3):
            events.append(("frame", number, threading.get_ident()))
            yield frame(number)

    for outputs in tflite.create(tiny.identity(), dev).map(camera()):
        events.append(("result", first(outputs), threading.get_ident()))
    assert events == [
        *zip(["frame", "result"] * 3, [0, 0, 1, 1, 2, 2], [threading.get_ident()] * 6)
    ]


def test_a_live_source_may_wait_for_the_last_result(dev):
    frames, seen = queue.SimpleQueue(), []
    frames.put(frame(0))
    results = tflite.create(tiny.affine(), dev).map(frames.get(timeout=5) for _ in range(4))
    for outputs in results:
        seen.append(first(outputs))
        frames.put(outputs[0])
    assert seen == [1, 3, 7, 15]


def test_a_list_may_grow_by_its_own_results(dev):
    frames = [frame(0), frame(10)]
    for outputs in tflite.create(tiny.affine(), dev).map(frames):
        if len(frames) < 6:
            frames.append(outputs[0])
    assert [int(each.flat[0]) for each in frames] == [0, 10, 1, 21, 3, 43]


def test_an_iterator_loses_no_frame_to_a_map_that_stops(dev):
    frames = iter([*map(frame, range(10))])
    model = tflite.create(tiny.identity(), dev)
    assert [*map(first, itertools.islice(model.map(frames), 3))] == [0, 1, 2]
    assert first([model.get_output(0).numpy()]) == 2
    assert [*map(first, model.map(frames))] == [*range(3, 10)]


@pytest.mark.parametrize("ahead", [False, True])
def test_a_stateful_model_runs_only_the_frames_whose_results_are_taken(dev, ahead):
    model = tflite.create(tiny.running_total(), dev)
    results = model.map([frame(1, 2)] * 20, ahead=ahead)
    assert [*map(first, itertools.islice(results, 3))] == [1, 2, 3]
    assert first(model(frame(0, 2))) == 3
    model.reset_state()
    assert first(next(results)) == 1


def test_a_stateful_model_runs_nothing_after_a_bad_frame(dev):
    model = tflite.create(tiny.running_total(), dev)
    with pytest.raises(TypeError):
        list(model.map([frame(1, 2), np.zeros((1, 2), "int8"), frame(5, 2)]))
    assert first(model(frame(0, 2))) == 1
