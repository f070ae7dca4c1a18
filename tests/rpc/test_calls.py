"""What is particular to a call that crosses a network. test_ffi_suite.py has the rest."""

import copy
import gc
import threading
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given

import packcall
from packcall import rpc
from support.boards import eventually, within
from support.proxy import Proxy
from support.values import same, values

BIG = np.arange(3 << 20, dtype="float32").reshape(3, 1024, 1024)


@pytest.mark.slow
def test_values_cross_tls_intact(secure_board, credentials):
    with secure_board.connect(credentials=credentials) as remote:
        apply = remote.get_function("board.apply")

        @given(values)
        def check(value):
            assert same(apply(lambda item: item, value), value)

        check()


@pytest.mark.slow
@pytest.mark.parametrize(
    "value",
    [BIG, BIG.T, BIG[::2, ::-1], BIG.reshape(1, -1)[:, ::2], b"\0" * (20 << 20), "é" * (10 << 20)],
    ids=["array", "transposed", "strided", "one long row", "bytes", "text"],
)
def test_a_value_larger_than_a_piece_crosses_intact(either, value):
    board, options = either
    with board.connect(**options) as remote:
        assert same(remote.get_function("board.echo")(value), value)


def test_too_many_plain_values_are_refused_and_the_session_goes_on(remote):
    echo = remote.get_function("board.echo")
    with pytest.raises(ValueError, match="limits are 16,777,216"):
        echo(["x" * 4000] * 5000)
    with pytest.raises(ValueError, match="17,179,869,184"):
        echo(np.broadcast_to(np.uint8(0), 1 << 35))
    assert echo(1) == 1


def test_a_write_reaches_a_strided_array_and_nothing_beside_it(lib):
    grid = np.zeros((2, 4), "float32")
    lib["fill"](grid[:, ::2], 7)
    assert grid.tolist() == [[7, 0, 7, 0]] * 2


def test_an_array_comes_back_only_if_it_was_changed(proxy):
    with rpc.connect("127.0.0.1", proxy.port) as remote:
        remote.get_function("board.ignore")(np.zeros(1 << 20, "uint8"))
    assert sum(len(data) for upward, data in proxy.traffic if not upward) < 2000


def test_a_callback_may_write_to_its_argument(lib):
    target = np.zeros(3, "float32")
    lib["apply"](lambda tensor: tensor.copyfrom(np.float32([1, 2, 3])) and None, target)
    assert target.tolist() == [1, 2, 3]


def test_a_remote_tensor_stays_on_the_board(remote, lib):
    tensor = packcall.tensor(np.float32([1, 2, 3]), remote.cpu(0))
    assert (tensor.shape, tensor.dtype, tensor.device) == ((3,), "float32", remote.cpu(0))
    assert lib["address"](tensor) == lib["address"](lib["echo"](tensor))
    lib["fill"](tensor, 5)
    assert tensor.numpy().tolist() == [5, 5, 5]
    assert tensor.numpy().flags.writeable
    assert lib["address"](np.zeros(3, "uint8")).address % 64 == 0
    with pytest.raises(TypeError, match="float64 values into a float32"):
        tensor.copyfrom(np.zeros(3))


def test_bfloat16_crosses(remote):
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    source = np.array([1, -2.5], bfloat16)
    assert same(packcall.tensor(source, remote.cpu(0)), source)


def test_a_device_is_the_sessions_own(remote, lib):
    assert lib["echo_device"](remote.cpu(0)) == remote.cpu(0) != packcall.cpu(0)
    with pytest.raises(ValueError, match=r"such as remote.cpu\(0\)"):
        lib["echo_device"](packcall.cpu(0))


def test_a_handle_is_for_its_own_session_only(remote, secure_board, credentials, testing_library):
    echo = remote.get_function("board.echo")
    with secure_board.connect(credentials=credentials) as other:
        with pytest.raises(ValueError, match=r"another session. Pass its numpy\(\)"):
            echo(packcall.empty(1, "int8", other.cpu(0)))
        assert remote.get_function("board.apply")(other.get_function("board.echo"), 5) == 5
    with pytest.raises(ValueError, match="Upload its file"):
        echo(packcall.load_module(testing_library))
    with pytest.raises(TypeError, match="cannot be pickled"):
        copy.copy(echo)


def test_a_missing_function_is_named(remote, lib):
    with pytest.raises(ValueError, match=r"Did you mean 'board.echo'"):
        remote.get_function("board.ech")
    with pytest.raises(ValueError, match="has no function 'absent'"):
        lib["absent"]
    assert "add" in lib


def test_timing_leaves_out_the_network(board, testing_library):
    with Proxy(board.port, 0.05) as slow, rpc.connect("127.0.0.1", slow.port) as remote:
        remote.upload(testing_library)
        lib = remote.load_module(testing_library.name)
        timings = lib.time_evaluator("sleep_ms", remote.cpu(0), number=1, repeat=5)(2)
        with pytest.raises(ValueError, match="no good"):
            lib.time_evaluator("fail", remote.cpu(0))("ValueError", "no good")
    assert len(timings.results) == 5
    assert 0.002 <= timings.min < 0.025


# ---- Exceptions ----------------------------------------------------------------------------------


@pytest.mark.parametrize(
    "error",
    [
        ValueError("é\0"),
        KeyError("key"),
        FileNotFoundError(2, "No such file", "name"),
        BrokenPipeError(32, "not the session's"),
        EOFError("nor this"),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
        StopIteration(),
    ],
    ids=lambda error: type(error).__name__,
)
def test_a_built_in_exception_keeps_its_type_and_its_traceback(remote, error):
    with pytest.raises(type(error)) as caught:
        remote.get_function("board.throw")(type(error).__name__, *error.__reduce__()[1])
    assert (caught.type, str(caught.value)) == (type(error), str(error))
    shown = "".join(traceback.format_exception(caught.type, caught.value, caught.tb))
    assert "raised on pi4-a" in shown
    assert 'board_functions.py", line' in shown
    assert remote.listdir() == []


@pytest.mark.parametrize("name", [name for name in rpc.__all__ if name.endswith("Error")])
def test_a_traceback_shows_the_public_name(name):
    kind = getattr(rpc, name)
    assert traceback.format_exception_only(kind, kind("why")) == [f"packcall.rpc.{name}: why\n"]


def test_nothing_else_is_public(remote):
    assert {name for name in dir(rpc) if not name.startswith("_")} == set(rpc.__all__)
    manual = "".join(map(Path.read_text, Path(__file__).parents[2].glob("docs/**/*.md")))
    for name in *rpc.__all__, *dir(remote), *dir(rpc.Server):
        assert name.startswith("_") or name in manual


def test_another_exception_becomes_its_built_in_base_or_a_remote_error(remote):
    with pytest.raises(ValueError, match="JSONDecodeError: Expecting value"):
        remote.get_function("board.loads")("")
    with pytest.raises(rpc.RemoteError, match="Homemade: mine"):
        remote.get_function("board.throw_own")()


@pytest.mark.parametrize("kind", ["SystemExit", "KeyboardInterrupt"])
def test_the_board_cannot_stop_the_client(remote, kind):
    with pytest.raises(rpc.RemoteError, match=kind):
        remote.get_function("board.throw")(kind)


@pytest.mark.parametrize("caller", ["apply", "apply_in_thread"])
@pytest.mark.parametrize("kind", [type("Mine", (Exception,), {}), KeyboardInterrupt])
def test_a_callbacks_exception_comes_back_as_itself(lib, caller, kind):
    sent = kind("mine")

    def culprit():
        raise sent

    with pytest.raises(kind) as caught:
        lib[caller](lambda: lib[caller](culprit))
    assert caught.value is sent
    assert lib["add"](1, 2) == 3


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit])
def test_ctrl_c_in_a_callback_is_not_swallowed_as_an_ordinary_error(remote, kind):
    def interrupted():
        raise kind

    attempt = remote.get_function("board.attempt")
    attempt(lambda: 1 / 0)
    with pytest.raises(kind):
        attempt(interrupted)


@pytest.mark.slow
def test_endless_recursion_is_a_recursion_error(lib):
    def again():
        return lib["apply"](again)

    with pytest.raises(RecursionError):
        again()
    assert lib["add"](1, 2) == 3


# ---- Threads -------------------------------------------------------------------------------------


def test_client_threads_run_at_once_each_with_a_thread_of_its_own(either):
    board, options = either
    with board.connect(**options) as remote:
        meet, thread_id, threads = (
            remote.get_function(f"board.{name}")
            for name in ("meet", "get_native_id", "active_count")
        )
        before = threads()
        with ThreadPoolExecutor(16) as pool:
            seen = list(pool.map(lambda _: (thread_id(), meet(16), thread_id()), range(16)))
        assert all(first == last for first, _, last in seen)
        assert len(set(seen)) == 16
        eventually(lambda: threads() == before)


def test_native_threads_call_back_at_once(either, testing_library):
    board, options = either
    together = threading.Barrier(8)
    with board.connect(**options) as remote:
        remote.upload(testing_library)
        lib = remote.load_module(testing_library.name)

        def callback(thread, call):
            if call == 0:
                together.wait(20)
            return lib["add"](thread, call)

        total = lib["apply_in_threads"](callback, 8, 25)
    assert total == sum(thread + call for thread in range(8) for call in range(25))


def test_a_callback_runs_on_its_callers_thread_or_nests_across_others(lib):
    def descend(depth):
        below = lib["apply_in_thread"](descend, depth - 1) if depth else []
        return [threading.get_ident(), *below]

    assert lib["apply"](threading.get_ident) == threading.get_ident()
    assert len(set(descend(20))) == 21


def test_a_callback_may_come_when_no_call_is_in_progress(lib):
    called = threading.Event()
    lib["apply_detached"](called.set)
    assert called.wait(20)


# ---- Lifetime ------------------------------------------------------------------------------------


def test_a_dropped_handle_is_released_with_the_next_call(remote):
    track, tracked = remote.get_function("board.track"), remote.get_function("board.tracked")
    held = [track() for _ in range(100)]
    kept = remote.get_function("board.echo")(held[0])
    assert tracked() == 100
    del held
    assert tracked() == 1
    del kept
    assert tracked() == 0


def test_a_dropped_handle_is_released_without_a_call(board):
    with board.connect(heartbeat_timeout=1) as remote:
        worker = psutil.Process(remote.get_function("board.getpid")())
        tensor = packcall.tensor(np.ones(64 << 20, "uint8"), remote.cpu(0))
        full = worker.memory_info().rss
        del tensor
        eventually(lambda: worker.memory_info().rss < full - (60 << 20))


def test_the_board_keeps_a_callback_exactly_as_long_as_it_needs_it(lib):
    def callback():
        return "alive"

    alive = weakref.ref(callback)
    lib["keep"](callback)
    del callback
    assert lib["keep"](None)() == "alive"
    eventually(lambda: lib["add"](1, 2) and alive() is None)


def test_dropping_a_handle_never_waits(remote):
    handles = [remote.get_function("board.track")() for _ in range(1000)]
    worker = psutil.Process(remote.get_function("board.getpid")())
    worker.suspend()
    with within(1):
        del handles
    worker.resume()
    assert remote.get_function("board.tracked")() == 0


def test_a_session_lasts_as_long_as_anything_from_it(board):
    echo = board.connect().get_function("board.echo")
    gc.collect()
    assert echo(1) == 1
    with pytest.raises(rpc.BoardBusyError):
        board.connect()
    del echo
    board.connect().close()


def test_a_closed_session_says_so_and_lets_go_of_its_callbacks(remote, lib):
    def callback():
        pass

    alive, add = weakref.ref(callback), lib["add"]
    lib["keep"](callback)
    del callback
    remote.close()
    remote.close()
    assert alive() is None
    with pytest.raises(rpc.RPCError, match="is closed"):
        add(1, 2)


def test_closing_from_another_thread_ends_a_call(remote):
    hang = remote.get_function("board.hang")
    with pytest.raises(rpc.RPCError, match="is closed"):
        hang(threading.Thread(target=remote.close).start)
