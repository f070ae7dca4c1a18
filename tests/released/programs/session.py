"""Use all that a session offers: session.py PORT LIBRARY, with tests/ffi/testing.cpp as built."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import packcall
from packcall import rpc
from packcall.runtime import tflite

PORT, LIBRARY = int(sys.argv[1]), Path(sys.argv[2])
X = np.float32([[1, 2, 3, 4]])


def raised(kind, function, *args, **options):
    try:
        function(*args, **options)
    except kind as error:
        return error
    raise AssertionError(f"{function} did not raise {kind.__name__}")


def values(remote):
    echo = remote.get_function("board.echo")
    for value in None, True, -(2**63), 1.5, "né", b"\0\xff", {"a": [1, (2, "b")]}:
        assert echo(value) == value
    assert echo(packcall.DataType("int8")) == "int8"
    assert echo(remote.cpu(0)) == remote.cpu(0)
    assert echo(thing := object()) is thing
    large = np.arange(3_000_000, dtype="float32")
    assert np.array_equal(packcall.tensor(large, remote.cpu(0)).numpy(), large)
    assert np.array_equal(packcall.empty((1, 4), "float32", remote.cpu(0)).copyfrom(X).numpy(), X)


def callbacks(remote):
    apply, mine = remote.get_function("board.apply"), KeyError("mine")
    assert apply(lambda a: apply(lambda b: a + b, 2), 40) == 42

    def fail():
        raise mine

    assert raised(KeyError, apply, fail) is mine
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(remote.get_function("board.meet"), [3] * 3)) == [None] * 3


def errors(remote):
    throw = remote.get_function("board.throw")
    assert raised(ValueError, throw, "ValueError", "no", 2).args == ("no", 2)
    assert "mine" in str(raised(rpc.RemoteError, remote.get_function("board.throw_own")))
    raised(packcall.ModelError, remote.load_module, upload(remote, b"no model", "bad.tflite"))
    raised(packcall.DeviceUnavailableError, packcall.empty, (1,), "int8", remote.cl(9))
    raised(rpc.BoardBusyError, rpc.connect, "127.0.0.1", PORT)


def upload(remote, content, name):
    remote.upload(content, name)
    return name


def files(remote):
    upload(remote, b"cat\n", "labels.txt")
    assert (remote.listdir(), remote.download("labels.txt")) == (["labels.txt"], b"cat\n")
    remote.remove("labels.txt")
    assert remote.listdir() == []


def libraries(remote):
    lib = remote.load_module(upload(remote, LIBRARY, "lib.so"))
    assert lib["add"](40, 2) == 42
    for options in {}, {"min_repeat_ms": 1}, {"cache_flush_bytes": 1024}:
        timer = lib.time_evaluator("add", remote.cpu(0), number=2, repeat=3, **options)
        assert len(timer(1, 2).results) == 3


def models(remote):
    dev = remote.cpu(0)
    for engine in "native", "interpreter":
        model = tflite.create("affine.tflite", dev, engine=engine, num_threads=2)
        assert (model.engine, model.inputs[0].name, model.outputs[0].shape) == (engine, "x", (1, 4))
        assert model(X)["y"].tolist() == [[3, 5, 7, 9]]
        assert [each[0][0, 0] for each in model.map([X, X + 1])] == [3, 5]
        other = model.instance()
        other.set_input("x", packcall.tensor(-X, dev))
        other.invoke()
        assert other.get_output(0).numpy().tolist() == [[-1, -3, -5, -7]]
        assert len(other.module.time_evaluator("invoke", dev, number=2, repeat=3)().results) == 3
        other.reset_state()

    model = tflite.create("affine.tflite", dev, shapes={"x": (2, 4)})
    model.set_input(0, np.ones((2, 4), "float32"))
    assert model.profile(runs=2).operators
    negate = tflite.create("calculator.tflite", dev).signature("negate")
    assert negate(x=X[0, :2])["negated"].tolist() == [-1, -2]
    factory = remote.load_module(upload(remote, Path("affine.tflite"), "m.tflite"))
    assert tflite.Model(factory["default"](dev))(X)[0].tolist() == [[3, 5, 7, 9]]


def crashes(remote):
    error = raised(rpc.WorkerCrashedError, remote.get_function("board.crash"), "abort", "farewell")
    assert (error.signal, "farewell" in error.stderr) == (signal.SIGABRT, True)


for part in values, callbacks, errors, files, libraries, models, crashes:
    with rpc.connect("127.0.0.1", PORT) as session:
        part(session)
raised(
    rpc.SessionTimeoutError,
    lambda: rpc.connect("127.0.0.1", PORT, session_timeout=0.5).get_function("board.hang")(),
)
print("done")
