"""What is inside a model: its size, its inner tensors, and where two models part."""

import numpy as np
import pytest

import packcall
from modelgen import tiny
from modelgen._builder import Builder
from packcall.runtime import _formats
from packcall.runtime.tflite._flatbuffer import root

pytestmark = pytest.mark.one_binding


def dense(names=("h1", "h2", "y"), factors=(1, 1, 1), signature=False):
    """Three layers of 4 by 4 weights and 4 biases."""
    model = Builder()
    graph = model.graph()
    first = x = graph.input("x", (2, 4))
    for layer, (name, factor) in enumerate(zip(names, factors)):
        weights = factor * np.random.default_rng(layer).normal(size=(4, 4)).astype("float32")
        y = graph.output(name, (2, 4)) if layer == 2 else graph.tensor((2, 4), name=name)
        operands = [x, graph.constant(weights), graph.constant(np.zeros(4, "float32"))]
        graph.op("FULLY_CONNECTED", operands, [y], "FullyConnectedOptions")
        x = y
    if signature:
        graph.signature("serving_default", {"in": first}, {"out": x})
    return model.build()


def spoiled(content, layer):
    """Shuffle the weights of one operator, and return the model and that layer's name."""
    model = root(content)
    graph = model.tables(2)[0]
    operator, tensors = graph.tables(3)[layer], graph.tables(0)
    weights = tensors[operator.numbers(1, "i")[1]]
    start, size = model.tables(4)[weights.number(2, "I")]._vector(0)
    file = bytearray(content)
    values = np.frombuffer(file, np.uint8, size, start)
    np.random.default_rng(0).shuffle(values if weights.number(1, "B") else values.view("float32"))
    return bytes(file), tensors[operator.numbers(2, "i")[0]].text(3)


def test_inspect_counts_parameters_and_multiply_accumulates():
    found = packcall.inspect(dense(), layers=True)
    assert (found.parameters, found.macs, found.weights) == (60, 96, {"float32": 60})
    assert [(each.name, each.macs) for each in found.layers] == [("h1", 32), ("h2", 32), ("y", 32)]


def test_the_counts_of_a_real_model_are_the_published_ones(real_models):
    found = packcall.inspect(real_models / "mobilenet_v1_0.25_224_quant.tflite")
    assert (round(found.parameters / 1e6, 2), round(found.macs / 1e6)) == (0.47, 41)
    assert next(iter(found.weights)) == "uint8"


def test_a_dynamic_range_model_does_not_look_like_float32():
    model = Builder()
    graph = model.graph()
    operands = [graph.input("x", (1, 4)), graph.constant(np.ones((4, 4), "int8"), scale=0.1)]
    graph.op("FULLY_CONNECTED", operands, [graph.output("y", (1, 4))], "FullyConnectedOptions")
    assert "are float32, but its weights are int8" in str(packcall.inspect(model.build()))


@pytest.mark.parametrize("signature", [False, True])
@pytest.mark.parametrize("engine", ["auto", "interpreter"])
def test_extra_outputs_come_after_the_models_own(on, engine, signature):
    content, x = dense(signature=signature), np.ones((2, 4), "float32")
    model = packcall.runtime.load(content, on.cpu(0), engine=engine, extra_outputs=["h1", "y"])
    assert [each.name for each in model.outputs] == ["y", "h1"]
    first = np.random.default_rng(0).normal(size=(4, 4))
    np.testing.assert_allclose(model(x)["h1"], x @ first.T, rtol=1e-5)
    np.testing.assert_array_equal(model(x)["y"], packcall.runtime.load(content)(x)[0])
    with pytest.raises(ValueError, match="gives a tensor 'h9'"):
        packcall.runtime.load(content, extra_outputs=["h9"])


@pytest.mark.parametrize("names", [("h1", "h2", "y"), ("a", "b", "c"), ("", "", "y")])
def test_layers_pair_by_name_or_by_position(on, names):
    found = packcall.compare_outputs(
        dense(), dense(names, (1.001, 1.1 / 1.001, 1.01)), layers=True, on=on
    )
    assert [each.name for each in found.layers] == ["h1", "h2", "y"]
    assert (found.layers[1].sqnr_db, found.worst_layer) == (pytest.approx(20, abs=0.01), "h2")
    same = packcall.compare_outputs(dense(), dense(names), layers=True, on=on)
    assert same.worst_layer is None
    assert max(each.added_db for each in same.layers) <= 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("v1_0.25_224_quant", "v1_0.25_224_quant"),
        ("v1_0.25_224_float", "v1_0.25_224_float"),
        ("v1_0.25_224_float", "v1_0.25_224_quant"),
    ],
)
def test_a_spoiled_layer_is_named_at_every_depth(on, real_models, a, b):
    a, b = (real_models / f"mobilenet_{name}.tflite" for name in (a, b))
    for layer in 0, 3, 8, 14, 21, 26, 28:
        content, name = spoiled(b.read_bytes(), layer)
        found = packcall.compare_outputs(a, content, real_models / "burger.jpg", layers=True, on=on)
        assert {each.name_b for each in found.layers if each.name == found.worst_layer} == {name}


@pytest.mark.native
def test_a_profile_names_each_layer(on, real_models):
    path = real_models / "kws_ref_model.tflite"
    steps = packcall.bench(path, on=on, runs=2, profile=True).profile.operators
    layers = _formats.graph(_formats.read(path)).layers
    assert [(x.name, x.macs) for x in steps if x.macs] == [
        (x.name, x.macs) for x in layers if x.macs
    ]
    assert steps[0].output_shapes == [(1, 25, 5, 64)]
    resized = packcall.bench(tiny.affine(), on=on, runs=1, profile=True, shape=(3, 4))
    assert all(each.output_shapes is None for each in resized.profile.operators)
