"""What is inside a model: its size, its inner tensors, and where two models part."""

import random
import time
from types import SimpleNamespace

import numpy as np
import pytest

import packcall
from modelgen import tiny
from modelgen._builder import Builder
from modelgen._schema import schema
from packcall._compare._pairing import pair_tensors
from packcall.runtime import _formats
from packcall.runtime._model._graph import Layer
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


def test_four_bit_weights_count_one_each_and_their_blocks_scales_do_not():
    model = Builder()
    graph = model.graph()
    weights, scales = (
        graph.constant(np.ones(*x)) for x in [((4, 32), "int8"), ((4, 2), "float16")]
    )
    table, blocks = graph._graph.tensors[weights.id], schema.BlockwiseQuantizationT()
    blocks.scales, blocks.zeroPoints, blocks.blockSize = scales.id, -1, 32
    table.type, table.shape = schema.TensorType.INT4, [4, 64]
    table.quantization = schema.QuantizationParametersT()
    table.quantization.detailsType = schema.QuantizationDetails.BlockwiseQuantization
    table.quantization.details = blocks
    operands = [graph.input("x", (1, 64)), weights]
    graph.op("FULLY_CONNECTED", operands, [graph.output("y", (1, 4))], "FullyConnectedOptions")
    found = packcall.inspect(model.build())
    assert (found.parameters, found.weights) == (256, {"int4": 256})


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


def shortcut_block(names, shortcut_first=False, spoilt=None):
    """Two layers and a shortcut, all of one shape, whose results are added."""
    model = Builder()
    graph = model.graph()
    x, y = graph.input("x", (1, 4)), graph.output("y", (1, 4))
    first, second, shortcut = (graph.tensor((1, 4), name=name) for name in names)
    steps = [(0, x, first), (1, first, second), (2, x, shortcut)]
    for number, source, result in steps[2:] + steps[:2] if shortcut_first else steps:
        weights = np.random.default_rng([number, number == spoilt]).normal(size=(4, 4))
        operands = [source, graph.constant(weights.astype("float32"))]
        graph.op("FULLY_CONNECTED", operands, [result], "FullyConnectedOptions")
    graph.op("ADD", [shortcut, second] if shortcut_first else [second, shortcut], [y], "AddOptions")
    return model.build()


@pytest.mark.parametrize("names", ["pqr", "cab"])
def test_a_shortcut_that_is_renamed_and_moved_is_not_blamed(on, names):
    def worst(spoilt):
        pair = shortcut_block("abc"), shortcut_block(names, True, spoilt)
        found = packcall.compare_outputs(*pair, layers=True, on=on)
        assert [each.name_b for each in found.layers] == [*names, "y"]
        return found.worst_layer

    assert [worst(each) for each in (None, 0, 1, 2)] == [None, "a", "b", "c"]


def graph_of(lines):
    """A graph from lines such as "sum Add x y". Every tensor has one shape, and x is the input."""

    def info(name):
        return packcall.runtime.TensorInfo(name, (1, 4), np.dtype("float32"), 0.0, 0)

    layers = [
        Layer(operator, tuple(map(info, inputs)), (info(name),), 0, b"")
        for name, operator, *inputs in map(str.split, lines)
    ]
    ports = {"inputs": [info("x")], "outputs": layers[-1].outputs}
    return SimpleNamespace(
        layers=layers, passed_on=lambda x: x, float_name=lambda x: x.name, **ports
    )


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        pytest.param(
            "a Conv x, b BatchNormalization a, c Relu b, d Conv c, e Add d c, f Relu e",
            "p TRANSPOSE x, q PAD p, r CONV_2D q, s CONV_2D r, t ADD r s",
            "cr ds ft",
            id="fused in another format",
        ),
        pytest.param(
            "a Conv x, b Relu a, c Conv b, d Conv c, e Conv d",
            "a FusedConv x, c Conv a, d Conv c, e Conv d",
            "ba cc dd ee",
            id="named as it was before its activation",
        ),
        pytest.param(
            "1 Conv x, 2 Mul 1, 3 Sigmoid 2, 4 Exp 3",
            "0 Conv x, 1 Mul 0, 2 Sigmoid 1, 3 Exp 2",
            "10 21 32 43",
            id="numbered from another start",
        ),
        pytest.param(
            "a Exp x, b Mul a, c MatMul b, d Neg c, e Abs d",
            "a Exp x, c FusedMatMul a, d Neg c, e Abs d",
            "aa cc dd ee",
            id="a factor moved into a product",
        ),
        pytest.param(
            "q MatMul x, k MatMul x, v MatMul x, s MatMul q k, y MatMul s v",
            "V MatMul x, K MatMul x, Q MatMul x, S MatMul Q K, Y MatMul S V",
            "qQ kK vV sS yY",
            id="attention in another order",
        ),
        pytest.param(
            "a Conv x, b Add a, c Erf b, d Add c, e Mul b d",
            "A Conv x, B Add A, C Erf B, D Add C, E Mul D B",
            "aA bB cC dD eE",
            id="swapped factors",
        ),
    ],
)
def test_tensors_pair_by_what_the_graph_does_with_them(a, b, expected):
    a, b = (graph_of(each.split(", ")) for each in (a, b))
    assert [x.name + y.name for x, y in pair_tensors(a, b)] == expected.split()
    assert {y.name + x.name for x, y in pair_tensors(b, a)} == set(expected.split())


@pytest.mark.slow
def test_pairing_takes_time_in_proportion_to_the_layers():
    def network(blocks, prefix):
        rng, lines, x = random.Random(prefix), [], "x"
        for a, b, c, y in ([f"{prefix}{i}{part}" for part in "abcy"] for i in range(blocks)):
            branch, shortcut = [f"{a} Conv {x}", f"{b} Conv {a}"], [f"{c} Conv {x}"]
            lines += rng.choice([branch + shortcut, shortcut + branch])
            lines.append(f"{y} Add {' '.join(rng.sample([b, c], 2))}")
            x = y
        return graph_of(lines)

    def cpu_secs(blocks):
        a, b, began = network(blocks, "p"), network(blocks, "q"), time.thread_time()
        pairs = pair_tensors(a, b)
        assert [x.name[1:] == y.name[1:] for x, y in pairs] == [True] * 4 * blocks
        return time.thread_time() - began

    assert cpu_secs(2500) < 100 * cpu_secs(100)  # In proportion it is 25 times, and squared 625.


@pytest.mark.slow
def test_more_inner_tensors_can_be_given_than_a_model_may_have_inputs():
    model, names = Builder(), [f"h{i}" for i in range(4200)]
    graph = model.graph()
    x = graph.input("x", (1,))
    for y in *(graph.tensor((1,), name=name) for name in names), graph.output("y", (1,)):
        graph.op("NEG", [x], [y])
        x = y
    outputs = packcall.runtime.load(model.build(), extra_outputs=names)(np.ones(1, "float32"))
    assert np.concatenate(outputs[1:]).tolist() == [-1, 1] * 2100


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
