"""Models with several signatures, and models that keep state."""

import numpy as np
import pytest

from modelgen import Builder, tiny
from packcall import ModelError
from packcall.runtime import tflite
from support.oracle import assert_same, noise

A, B = noise((2,), seed=1), noise((2,), seed=2)
STEP = np.float32([[1, 2]])


def test_the_first_signature_is_the_default(load):
    model = load(tiny.calculator())
    assert (model.signatures, model.signature_key) == (("add", "negate"), "add")
    assert_same([model(a=A, b=B)["sum"]], [A + B])
    assert (load(tiny.affine()).signatures, load(tiny.affine()).signature_key) == ((), None)


def test_a_signature_is_chosen_at_load_or_later(load):
    later = load(tiny.calculator()).signature("negate")
    for model in load(tiny.calculator(), signature="negate"), later, later.instance():
        assert [info.signature_name for info in model.inputs + model.outputs] == ["x", "negated"]
        assert_same([model(x=A)["negated"]], [-A])
    with pytest.raises(ValueError, match=r"no signature 'subtract'. It has 'add', 'negate'"):
        later.signature("subtract")


def test_signatures_keep_their_own_inputs_and_outputs(load):
    add = load(tiny.calculator((-1,)))
    negate = add.signature("negate")
    for length in 2, 300, 1:
        a, x = noise((length,)), noise((length + 1,))
        add(a, a)
        negate(x)
        add.invoke()
        assert_same([add.get_output(0), negate.get_output(0)], [a + a, -x])


def test_two_signatures_of_one_subgraph(load):
    builder = Builder()
    graph = builder.graph()
    x, y = graph.input("x", (2,)), graph.output("y", (2,))
    graph.op("NEG", [x], [y])
    graph.signature("old", {"p": x}, {"q": y})
    graph.signature("serving_default", {"r": x}, {"s": y})
    new = load(builder.build())
    old = new.signature("old")
    assert new.signature_key == "serving_default"
    new(r=A)
    assert_same([old(p=B)["q"]], [-B])
    new.invoke()
    assert_same([new.get_output("s")], [-A])


def test_signatures_share_variables(load):
    store = load(tiny.register())
    recall = store.signature("recall")
    store(STEP)
    assert_same(recall(STEP), [2 * STEP])
    assert_same(recall.instance()(STEP), [STEP])
    store(5 * STEP)
    assert_same(recall(STEP), [6 * STEP])
    store.reset_state()
    assert_same(recall(STEP), [STEP])


def check_running_total(model):
    assert model.stateful
    other = model.instance()
    for count in 1, 2, 3:
        assert_same(model(STEP), [count * STEP])
    assert_same(other(STEP), [STEP])
    model.reset_state()
    with pytest.raises(ModelError, match="no output yet"):
        model.get_output(0)
    model.invoke()
    assert_same([model.get_output(0), *other(STEP)], [STEP, 2 * STEP])


def test_state_in_resource_variables(load):
    check_running_total(load(tiny.resource_total()))


def test_state_in_variable_tensors(dev):
    check_running_total(tflite.create(tiny.running_total(), dev))


@pytest.mark.parametrize("subgraph", [0, 1])
def test_variable_tensors_outlast_a_change_of_shape(dev, subgraph):
    builder = Builder()
    graph = [builder.graph() for _ in range(subgraph + 1)][-1]
    x, totals = graph.input("x", (-1, -1, 2)), graph.output("totals", (-1, -1, 2))
    unit, bias = graph.constant(np.eye(2, dtype="f")), graph.constant(np.zeros(2, "f"))
    inputs = [x, unit, unit, bias, graph.tensor((1, 2), variable=True)]
    graph.op("UNIDIRECTIONAL_SEQUENCE_RNN", inputs, [totals], "SequenceRNNOptions")
    graph.signature("stream", {"x": x}, {"totals": totals})
    model = tflite.create(builder.build(), dev)

    def total_after(steps, batch=1):
        return model(np.ones((batch, steps, 2), np.float32))[0][0, -1, 0]

    assert [total_after(steps) for steps in (1, 1, 300, 2)] == [1, 2, 302, 304]
    with pytest.raises(ModelError, match="cannot be prepared"):
        total_after(1, batch=2)
    assert total_after(3) == 307
    model.reset_state()
    assert total_after(4) == 4


def test_resetting_a_model_without_state_is_harmless(load):
    model = load(tiny.calculator())
    model(A, B)
    model.reset_state()
    model.invoke()
    assert not model.stateful
    assert_same([model.get_output(0)], [A + B])


@pytest.mark.parametrize("shape", [(2,), (1, -1)], ids=["fixed", "dynamic"])
def test_a_missing_operator_is_reported_as_soon_as_its_signature_is_chosen(load, shape):
    builder = Builder()
    plain, custom = builder.graph("plain"), builder.graph("custom")
    x, y = plain.input("x", (2,)), plain.output("y", (2,))
    plain.op("NEG", [x], [y])
    plain.signature("plain", {"x": x}, {"y": y})
    x, y = custom.input("x", shape), custom.output("y", shape)
    custom.custom_op("my-op", [x], [y])
    custom.signature("custom", {"x": x}, {"y": y})
    with pytest.raises(ModelError, match="needs the custom op 'my-op'"):
        load(builder.build(), signature="custom")
    model = load(builder.build())
    with pytest.raises(ModelError, match="needs the custom op 'my-op'"):
        model.signature("custom")
    assert_same(model(A), [-A])
