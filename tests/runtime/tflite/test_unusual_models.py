"""Valid models and inputs that LiteRT runs, though they are not images in and scores out."""

import numpy as np
import pytest

from modelgen import Builder, tiny
from packcall import ModelError, rpc, runtime
from support.oracle import assert_same, noise

WORDS = ["caf\xe9", b"\0\xff\0", ""]


@pytest.mark.parametrize("batch", [1, -1], ids=["at load", "at the first run"])
def test_a_model_that_xnnpack_fails_on_runs_without_it(load, engine, batch):
    model = load(tiny.dense((1, batch, 1, 1, 1, 1, 6)))
    ones = np.ones((1, 1, 1, 1, 1, 1, 6), np.float32)
    assert_same(model(ones), [6 * ones[..., :2]])
    assert_same(model.instance()(ones), [6 * ones[..., :2]])
    assert model.engine == engine
    is_claimed = "litert" in model.engine_version  # tflite-runtime's XNNPACK leaves it alone.
    assert ("runs without XNNPACK" in model.engine_note) == is_claimed


def test_a_model_that_xnnpack_runs_has_no_note(load):
    model = load(tiny.dense((1, 6)))
    model(noise((1, 6)))
    assert model.engine_note == ""


def test_an_input_with_no_rows(load):
    model, past, x = load(tiny.growing_cache()), np.empty((1, 0, 4), np.float32), noise((1, 1, 4))
    if (model.engine, model.engine_version) == ("native", "ai-edge-litert 2.1.6"):
        with pytest.raises(ModelError, match=r"for float32 \[1, 0, 4\].* on ai-edge-litert 2.1.6"):
            model(past, x)  # That release's C interface takes no size of 0.
        return
    for rows in 1, 2:
        (past,) = model(past, x)
        assert_same([past], [x.repeat(rows, axis=1)])
    assert load(tiny.growing_cache(), shapes={"past": (1, 0, 4)}).outputs[0].shape == (1, 1, 4)


def test_strings_in_every_way_of_running(dev):
    model, indices = runtime.load(tiny.pick_words(), dev), np.int32([1, 0])
    expected = [b"\0\xff\0", "caf\xe9".encode()]
    assert (model.inputs[0].dtype, model.outputs[0].dtype) == ("string", "string")
    for outputs in model(WORDS, indices), *model.map([{"words": WORDS, "indices": indices}]):
        assert outputs["picked"].dtype == object
        assert (outputs["picked"].tolist(), outputs["twice"].tolist()) == (expected, [2, 0])

    model.set_input("words", np.array(["a", "bc"]))
    model.invoke()
    assert model.get_input(0).tolist() == [b"a", b"bc"]
    assert model.get_output("picked").tolist() == [b"bc", b"a"]
    assert model.get_output(1).numpy().tolist() == [2, 0]


def test_what_is_not_strings_is_refused_and_unset(dev):
    model = runtime.load(tiny.pick_words(), dev)
    model(WORDS, np.int32([0, 0]))
    with pytest.raises(TypeError, match="takes str or bytes, not int"):
        model.set_input(0, np.zeros((3, 4), np.uint8))
    with pytest.raises(ModelError, match="has not been set"):
        model.invoke()
    with pytest.raises(ValueError, match=r"string \[-1\]\) was given string \[1, 3\]"):
        model([WORDS], np.int32([0, 0]))


@pytest.mark.parametrize("rank", [17, 32])
def test_many_dimensions(dev, rank):
    builder, shape = Builder(), (1,) * (rank - 1) + (2,)
    graph = builder.graph()
    graph.op("NEG", [graph.input("x", shape)], [graph.output("y", shape)])
    x = noise((2,)).reshape(shape)
    assert_same(runtime.load(builder.build(), dev)(x), [-x])


@pytest.mark.parametrize("engine_name", ["auto", "interpreter"])
def test_a_workers_peak_memory_holds_the_model_once(engine_name):
    def peak(session, content):
        runtime.load(content, session.cpu(0), engine=engine_name)(noise((1, 4)))
        return session.get_function("packcall.board_facts")()["peak_rss_mb"]

    with rpc.local_session() as session:
        small = peak(session, tiny.affine())
        assert peak(session, tiny.affine() + bytes(64 << 20)) - small == pytest.approx(64, abs=8)
        assert peak(session, tiny.affine()) == pytest.approx(small, abs=8)
