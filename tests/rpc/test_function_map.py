"""`Function.map` gives what a loop would, here or on a board, and there in few round trips."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import packcall
from packcall import rpc
from packcall.rpc._calls import _batches
from packcall.rpc._calls._batches import MAX_CALLS
from support.boards import within
from support.values import same

EITHER_SOURCE = pytest.mark.parametrize("kind", [list, iter])


@pytest.fixture(params=["local", "remote"])
def anywhere(request, testing_library):
    is_local = request.param == "local"
    return packcall.load_module(testing_library) if is_local else request.getfixturevalue("lib")


@pytest.fixture
def batches(remote, monkeypatch):
    """The number of calls in each batch that the session sends."""
    sizes, call = [], remote._peer.call

    def counting(target, name, args, flags=0):
        if target == "map":
            sizes.append(len(args[1]))
        return call(target, name, args, flags)

    monkeypatch.setattr(remote._peer, "call", counting)
    return sizes


@EITHER_SOURCE
def test_results_come_in_order(anywhere, kind):
    results = anywhere["add"].map(kind([(n, n) for n in range(2500)]))
    assert (next(results), list(results)) == (0, [*range(2, 5000, 2)])
    assert list(anywhere["count"].map(kind([(), [1, 2], (None,), ()]))) == [0, 2, 1, 0]
    assert list(anywhere["count"].map(kind([]))) == []


@EITHER_SOURCE
def test_any_value_may_be_an_argument_and_a_result(anywhere, kind):
    values = [1.5, "é\udc80", b"bytes", [1, {"a": (2,)}], np.eye(2), "x" * 5000, None]
    assert all(map(same, anywhere["echo"].map(kind([*zip(values)])), values))
    assert list(anywhere["echo"].map(kind([(opaque := object(),)]))) == [opaque]


@pytest.mark.parametrize("item", [1, "ab", np.zeros(2), {"a": 1}], ids=lambda x: type(x).__name__)
def test_only_a_tuple_or_a_list_is_taken_apart(anywhere, item):
    with pytest.raises(TypeError, match=rf"not {type(item).__name__}. .* zip\(values\)"):
        list(anywhere["count"].map([item]))


def test_input_that_is_not_iterable_is_refused_at_once(anywhere):
    with pytest.raises(TypeError, match="not iterable"):
        anywhere["count"].map(5)


@EITHER_SOURCE
@pytest.mark.parametrize(
    ("bad", "error"), [((1,), TypeError), ((2**70,), OverflowError), (7, TypeError)], ids=str
)
def test_an_error_comes_in_its_turn_and_no_later_call_is_made(anywhere, kind, bad, error):
    ticket = anywhere["next_ticket"]
    first = ticket()
    results = ticket.map(kind([(), (), bad, (), ()]))
    assert [next(results), next(results)] == [first + 1, first + 2]
    with pytest.raises(error):
        next(results)
    assert (list(results), ticket()) == ([], first + 3)


def test_an_error_of_the_source_comes_after_the_results_before_it(anywhere):
    results = anywhere["echo"].map((6 // n,) for n in (3, 2, 0, 1))
    assert [next(results), next(results)] == [2, 3]
    with pytest.raises(ZeroDivisionError):
        next(results)


@pytest.mark.parametrize("error", [KeyError("mine"), KeyboardInterrupt()], ids=repr)
def test_a_callback_runs_on_this_thread_and_its_error_comes_back(anywhere, error):
    def culprit():
        raise error

    assert list(anywhere["apply"].map([(threading.get_ident,)] * 2)) == [threading.get_ident()] * 2
    with pytest.raises(type(error)) as caught:
        list(anywhere["apply"].map([(int,), (culprit,), (pytest.fail,)]))
    assert caught.value is error
    assert anywhere["add"](1, 2) == 3


def test_stop_iteration_from_a_call_does_not_pass_for_the_end(anywhere):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(anywhere["fail"].map([("StopIteration", "")]))


@EITHER_SOURCE
def test_each_call_sees_what_the_last_wrote_to_an_array(anywhere, kind):
    def add(tensors, amount):
        return tensors[0].copyfrom(tensors[0].numpy() + amount).numpy().item()

    total, amounts = np.zeros(1), [0, 0, 1, 2, 0, 0, 0, 3]
    calls = kind([(add, [total], amount) for amount in amounts])
    assert list(anywhere["apply"].map(calls)) == [*itertools.accumulate(amounts)]
    assert total.item() == 6


def test_a_lazy_source_may_reuse_its_buffer(anywhere):
    def camera():
        buffer = np.zeros(1, "float32")
        for buffer[0] in range(5):
            yield (buffer,)

    assert list(anywhere["sum"].map(camera())) == [*range(5)]


def test_a_list_may_grow_by_its_own_results(anywhere):
    calls = [(1, 1)]
    for result in anywhere["add"].map(calls):
        if result < 8:
            calls.append((result, result))
    assert calls == [(1, 1), (2, 2), (4, 4)]


def test_a_map_may_be_chained_abandoned_or_moved_to_another_thread(anywhere):
    add, echo = anywhere["add"], anywhere["echo"]
    next(echo.map(zip(itertools.count())))
    results = echo.map(zip(add.map((n, 1) for n in range(2100))))
    first = add(next(results), 0)
    with ThreadPoolExecutor(1) as pool:
        assert [first, *pool.submit(list, results).result()] == [*range(1, 2101)]


# ---- Only on a board -----------------------------------------------------------------------------


@pytest.fixture
def no_hurry(monkeypatch):
    """A busy machine must not make this end's batches smaller."""
    monkeypatch.setattr(_batches, "_MAX_SECS", 60)


@pytest.mark.usefixtures("no_hurry")
@pytest.mark.parametrize(
    "calls",
    [[(1,)] * 500, zip(range(500)), zip(np.arange(500)), [(np.zeros(4),)] * 500],
    ids=["list", "lazy", "NumPy's numbers", "arrays"],
)
def test_small_calls_share_a_round_trip(lib, batches, calls):
    assert list(lib["count"].map(calls)) == [1] * 500
    assert batches[0] == 500
    assert len(batches) < 20  # There is one, unless the worker is held up.


@pytest.mark.usefixtures("no_hurry")
@pytest.mark.parametrize(
    ("args", "most"),
    [((1,), MAX_CALLS), ((bytes(1 << 20),), 4), (("x" * 4000,) * 100, 30)],
    ids=["numbers", "bytes", "strings"],
)
def test_an_endless_source_is_read_one_batch_ahead(lib, args, most):
    taken = itertools.count()
    assert next(lib["count"].map(args for _ in taken)) == len(args)
    assert next(taken) == most


def test_large_results_end_a_batch(remote, lib):
    made = []

    def make():
        made.append(None)
        return bytes(2 << 20)

    next(lib["apply"].map([(make,)] * 100))
    assert len(made) <= 2


def test_large_tensors_that_stay_on_the_board_end_a_batch(remote, batches):
    empty = remote.get_function("packcall.empty")
    calls = [((2 << 20,), packcall.DataType("uint8"), remote.cpu(0))] * 10
    assert [each.nbytes for each in empty.map(calls)] == [2 << 20] * 10
    assert max(batches[1:]) <= 2


def test_a_slow_source_or_function_does_not_hold_results_back(lib):
    with within(3):
        next(lib["sleep_ms"].map([(50,)] * 1000))
        next(lib["count"].map((time.sleep(0.05),) for _ in range(1000)))


def test_a_map_leaks_no_handle(remote, lib):
    track, tracked = map(remote.get_function, ["board.track", "board.tracked"])
    with pytest.raises(TypeError):
        list(track.map([(), (), (opaque := object(),)]))
    assert lib["count"](*lib["count"].map([(opaque,)] * 3)) == 3
    assert (tracked(), remote._peer.exports.holds(opaque)) == (0, False)


def test_a_crash_is_named(remote):
    with pytest.raises(rpc.WorkerCrashedError, match=r'SIGABRT in "board.crash" \(under "map"\)'):
        list(remote.get_function("board.crash").map([("abort",)] * 3))


def test_ctrl_c_between_round_trips_leaves_the_session(lib):
    def source():
        yield 1, 2
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        next(lib["add"].map(source()))
    assert lib["add"](1, 2) == 3
