"""`load_module("m.tflite")["default"](dev)`"""

import gc

import pytest

import packcall
from modelgen import tiny
from packcall import rpc
from packcall.runtime import tflite
from support.oracle import assert_same, noise

X = noise((1, 4))


def test_each_call_of_the_factory_gives_a_model_of_its_own(saved, engine):
    path = saved(tiny.resource_total(4))
    factory = packcall.load_module(path)
    path.write_bytes(b"")
    create = factory["default"]
    assert "other" not in factory
    del factory
    gc.collect()
    first, second = (tflite.Model(create(packcall.cpu(0), {"engine": engine})) for _ in range(2))
    first(X)
    assert_same([*first(X), *second(X)], [X + X, X])
    assert first.engine == engine


def test_a_program_need_import_only_packcall(python, saved):
    code = """
        import sys, numpy, packcall
        model = packcall.load_module(sys.argv[1])["default"](packcall.cpu(0))
        print(model["infer"](numpy.array([0, 1, 0, 1], bool))[0].numpy().tolist())
    """
    assert python(code, saved(tiny.nonzero())) == "[[1], [3]]\n"


def test_the_factory_on_a_board(saved):
    with rpc.local_session() as board:
        board.upload(saved(tiny.affine()))
        model = tflite.Model(board.load_module("model.tflite")["default"](board.cpu(0)))
        assert_same(model(X), [2 * X + 1])


def test_wrong_arguments(saved):
    create = packcall.load_module(saved(tiny.affine()))["default"]
    for args, error, message in [
        ((), TypeError, "takes a device"),
        ((packcall.device("opencl", 0),), ValueError, "needs a cpu device"),
        ((packcall.cpu(1),), packcall.DeviceUnavailableError, r"no cpu\(1\)"),
        ((packcall.cpu(0), {"threads": 2}), ValueError, "unknown option 'threads'"),
    ]:
        with pytest.raises(error, match=message):
            create(*args)
