"""An end runs out of something. The error says which and doing what, and the session goes on."""

import errno
import resource
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from modelgen import tiny
from packcall import rpc
from packcall.rpc._calls import _values
from packcall.runtime import tflite
from support.boards import eventually

pytestmark = pytest.mark.one_binding

WORKER = r"the worker on pi4-a \(127.0.0.1:\d+\)"


def limit(remote, kind, value):
    worker = psutil.Process(remote.get_function("board.getpid")())
    worker.rlimit(kind, (value(worker), worker.rlimit(kind)[1]))
    return worker


def test_a_file_that_is_too_large_for_the_board(remote):
    limit(remote, resource.RLIMIT_FSIZE, lambda _: 1000)
    words = rf"{WORKER} reached its limit on a file's size .* in \"upload big.bin\""
    with pytest.raises(OSError, match=words) as caught:
        remote.upload(bytes(9 << 20), "big.bin")
    assert caught.value.errno == errno.EFBIG
    assert remote.listdir() == []


def test_a_full_disk_keeps_its_number_and_its_file(remote):
    with pytest.raises(OSError, match=rf"{WORKER} ran out of disk space") as caught:
        remote.get_function("board.throw")("OSError", errno.ENOSPC, "No space", "out.bin")
    assert (caught.value.errno, caught.value.filename) == (errno.ENOSPC, "out.bin")


@pytest.mark.unemulated(reason="qemu ignores limits on memory")
@pytest.mark.parametrize("make", [bytes, lambda size: np.zeros(size, "uint8")])
def test_a_board_without_memory_says_so_and_leaks_no_handle(remote, make):
    ignore = remote.get_function("board.ignore")
    limit(remote, resource.RLIMIT_AS, lambda worker: worker.memory_info().vms + (16 << 20))
    words = rf'{WORKER} ran out of memory in "board.ignore": it was sent 134,217,728 bytes'
    before, after = object(), lambda: None
    with pytest.raises(MemoryError, match=words):
        ignore([before], make(128 << 20), {"after": after})
    remote.listdir()
    assert [*map(remote._peer.exports.holds, (before, after))] == [False, False]


def test_a_client_without_memory_says_so_and_leaks_no_handle(remote, monkeypatch):
    def refuse(*_):
        raise MemoryError

    tracked, echo = map(remote.get_function, ["board.tracked", "board.between_tracked"])
    monkeypatch.setitem(_values._UNPACK, _values.wire.Blob, refuse)
    with pytest.raises(MemoryError, match=r"this machine ran out of memory receiving 3 .* pi4-a"):
        echo(b"abc")
    assert tracked() == 0


def test_one_thread_more_than_the_board_has_descriptors_for_fails_alone(either):
    board, options = either
    with board.connect(**options) as remote:
        echo = remote.get_function("board.echo")
        model = tflite.create(tiny.identity(), remote.cpu(0))
        worker = limit(remote, resource.RLIMIT_NOFILE, lambda worker: worker.num_fds() + 3)
        together = threading.Barrier(12)

        def call(number):
            try:
                return echo(number)
            except OSError as error:
                return error
            finally:
                together.wait(20)

        with ThreadPoolExecutor(12) as pool, ThreadPoolExecutor(1) as late:
            outcomes = list(pool.map(call, range(12)))
            frames = [np.ones((1, 4), "float32")] * 20
            for refused in (lambda: echo(bytes(8 << 20)), lambda: list(model.map(frames))):
                with pytest.raises(OSError, match=rf"{WORKER} reached its limit on open files"):
                    late.submit(refused).result()
            assert echo("still here") == "still here"
            descriptors = worker.num_fds()
            pool.shutdown()
            eventually(lambda: worker.num_fds() <= descriptors - 3)
            assert late.submit(echo, 7).result() == 7
    errors = [each for each in outcomes if isinstance(each, OSError)]
    assert [error.errno for error in errors] == [errno.EMFILE] * 9


def test_a_callback_that_the_board_has_no_descriptor_for_fails_alone(remote, lib):
    apply = lib["apply_in_thread"]
    limit(remote, resource.RLIMIT_NOFILE, psutil.Process.num_fds)
    with pytest.raises(OSError, match=rf"{WORKER} reached its limit on open files"):
        apply(lambda: None)
    assert remote.get_function("board.echo")(1) == 1


def test_a_client_without_descriptors_says_that_it_is_the_one(board, client):
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        try:
            remote.listdir()
        except OSError as error:
            print(error)
        """
    output, _ = client(board, code).communicate()
    assert "this machine reached its limit on open files (ulimit -n) connecting a thread" in output


@pytest.mark.parametrize("start", [rpc.Server, rpc.Tracker, rpc.connect, rpc.connect_tracker])
def test_credentials_on_a_python_without_tls_1_3(monkeypatch, board, credentials, start):
    monkeypatch.setattr(ssl, "HAS_TLSv1_3", False)
    with pytest.raises(rpc.AuthenticationError, match=r"need TLS 1.3, which this Python .* lacks"):
        start("127.0.0.1", 0 if isinstance(start, type) else board.port, credentials=credentials)
