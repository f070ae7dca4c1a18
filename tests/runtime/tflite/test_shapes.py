"""Shapes that are not all in the file."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modelgen import Builder, tiny
from packcall import ModelError
from packcall.runtime import tflite
from support.oracle import Oracle, assert_same, inputs_for, noise


def test_a_dynamic_batch_is_one_until_an_input_says_otherwise(load):
    model = load(tiny.affine((-1, 3)))
    assert (model.inputs[0].shape, model.inputs[0].dynamic_axes) == ((1, 3), (0,))
    assert model.outputs[0].shape == (1, 3)
    assert_same([model.module["new_input"]("x")], [np.zeros((1, 3), np.float32)])
    for batch in 1, 5, 5, 2, 3000, 1:
        x = noise((batch, 3), seed=batch)
        assert_same(model(x), [2 * x + 1])


def test_a_dynamic_height_has_no_size_of_its_own(load):
    model = load(tiny.affine((1, -1, -1, 3)))
    assert model.inputs[0].shape == model.outputs[0].shape == (1, -1, -1, 3)
    with pytest.raises(ValueError, match="no size of its own"):
        model.module["new_input"](0)

    @settings(max_examples=20)
    @given(st.integers(1, 40), st.integers(1, 40))
    def takes(height, width):
        x = noise((1, height, width, 3))
        assert_same(model(x), [2 * x + 1])

    takes()
    with pytest.raises(ValueError, match="-1 stands for any size"):
        model(noise((1, 2, 2, 4)))
    if (model.engine, model.engine_version) != ("native", "ai-edge-litert 2.1.6"):
        assert model(noise((1, 0, 2, 3)))[0].shape == (1, 0, 2, 3)


@pytest.mark.parametrize("declared", [(1, -1, 3), (1, 2, 3)])
def test_shapes_fixes_an_input_whatever_the_file_says(load, declared):
    model, x = load(tiny.affine(declared), shapes={"x": np.array([2, 7, 3])}), noise((2, 7, 3))
    assert model.inputs[0].shape == model.outputs[0].shape == (2, 7, 3)
    assert_same(model(x), [2 * x + 1])
    with pytest.raises(ValueError, match=r"\(float32 \[2, 7, 3\]\) was given"):
        model(noise((1, 2, 3)))


@pytest.mark.parametrize(
    ("shapes", "error", "message"),
    [
        ({"z": (1, 4)}, ValueError, "no input 'z'"),
        ({0: (4,)}, ValueError, "must be 2 ints"),
        ({0: (-1, 4)}, ValueError, "each from 1"),
        ({0: (1, 4), "x": (2, 4)}, ValueError, "input 'x' .* is given two shapes"),
        ({0: (2**30, 2**30)}, ModelError, "over the limit of 2 GiB"),
    ],
)
def test_wrong_shapes_are_refused(load, shapes, error, message):
    with pytest.raises(error, match=message):
        load(tiny.affine(), shapes=shapes)


def test_shapes_that_the_graph_cannot_take_fail_and_do_no_harm(load):
    model, a, b = load(tiny.sum_and_difference((-1, 3))), noise((2, 3)), noise((5, 3))
    for _ in range(2):
        with pytest.raises(ModelError, match=r"prepared for float32 \[2, 3\], float32 \[5, 3\]"):
            model(a, b)
        assert_same(model(b, b), [b + b, b - b])
    with pytest.raises(ModelError, match=r"cannot be prepared for float32 \[3, 4\]"):
        load(tiny.identity((1, 4)), shapes={0: (3, 4)})


def test_resizing_one_input_keeps_the_other(load):
    model, row = load(tiny.sum_and_difference((-1, 3))), noise((1, 3))
    model.set_input("b", row)
    for batch in 1, 4, 2:
        a = noise((batch, 3), seed=batch)
        model.set_input("a", a)
        model.invoke()
        assert_same([model.get_output("difference")], [a - row])


def test_a_missing_operator_is_found_in_a_model_that_cannot_take_one_pixel(load):
    builder = Builder()
    graph = builder.graph()
    image, blocks = graph.input("image", (1, -1, -1, 3)), graph.tensor((-1, 12))
    graph.op("RESHAPE", [image, graph.constant(np.int32([-1, 12]))], [blocks])
    graph.custom_op("my-op", [blocks], [graph.output("y", (2,))])
    with pytest.raises(ModelError, match="needs the custom op 'my-op'"):
        load(builder.build())


def test_a_file_whose_two_shapes_disagree_takes_what_it_describes(load):
    content, declared = tiny.affine((-1, 3)), np.int32([-1, 3]).tobytes()
    model = load(content.replace(declared, np.int32([-1, 5]).tobytes()))
    (x,) = inputs_for(model)
    assert x.shape == (1, 3)
    assert_same(model(x), [2 * x + 1])


def test_scalars(load):
    model, x = load(tiny.affine(())), np.array(3, np.float32)
    assert model.inputs[0].shape == model.outputs[0].shape == ()
    assert_same(model(x), [np.float32(7)])
    with pytest.raises(TypeError, match=r"Use numpy.array\(x, 'float32'\)"):
        model(3.0)


def test_an_input_converted_with_no_shape_takes_one_from_shapes(dev):
    content, x = tiny.affine(()), noise((2, 3))
    with pytest.raises(ValueError, match="give one with the option `shapes`"):
        tflite.create(content, dev)(x)
    model = tflite.create(content, dev, shapes={"x": x.shape})
    assert model.inputs[0].shape == model.outputs[0].shape == x.shape
    assert_same(model(x), [2 * x + 1])


def test_a_detector_has_its_output_shapes_before_it_runs(load):
    model = load(tiny.detector())
    assert [info.shape for info in model.outputs] == [(1, 3, 4), (1, 3), (1, 3), (1,)]
    inputs = [np.zeros((1, 3, 4), np.float32), abs(inputs_for(model)[1])]
    assert_same(model(*inputs), Oracle(tiny.detector())(*inputs))


def test_an_output_whose_shape_depends_on_the_values(dev):
    model = tflite.create(tiny.nonzero(), dev)
    assert (model.engine, model.outputs[0].shape) == ("interpreter", (-1, 1))
    for mask in [1, 0, 1, 0], [0, 0, 0, 0], [1, 1, 1, 1], [0, 0, 0, 0]:
        assert_same(model(np.array(mask, bool)), [np.argwhere(mask)])


def flatten(graph, x):
    """As a converter writes Keras's Flatten, for a dynamic batch."""
    shape, batch = graph.tensor((3,), "int32"), graph.tensor((), "int32")
    target, flat = graph.tensor((2,), "int32"), graph.tensor((-1, 6))
    begin, end, step = (graph.constant(np.int32([n])) for n in (0, 1, 1))
    graph.op("SHAPE", [x], [shape], "ShapeOptions", outType=2)
    slicing = [shape, begin, end, step]
    graph.op("STRIDED_SLICE", slicing, [batch], "StridedSliceOptions", shrinkAxisMask=1)
    six = graph.constant(np.array(6, np.int32))
    graph.op("PACK", [batch, six], [target], "PackOptions", valuesCount=2)
    graph.op("RESHAPE", [x, target], [flat])
    return flat


def first_row(graph, x):
    row = graph.tensor((-1, 1, 3))
    begin, size = graph.constant(np.int32([0, 0, 0])), graph.constant(np.int32([-1, 1, 3]))
    graph.op("SLICE", [x, begin, size], [row], "SliceOptions")
    return row


def top_two(graph, x):
    values, indices = graph.tensor((-1, 2, 2)), graph.tensor((-1, 2, 2), "int32")
    graph.op("TOPK_V2", [x, graph.constant(np.array(2, np.int32))], [values, indices])
    return values


def check_batches(model, content):
    for batch in 1, 4, 4, 2, 900, 1:
        for seed in range(2):
            x = noise((batch, 2, 3), seed=seed)
            assert_same(model(x), Oracle(content)(x))


@pytest.mark.parametrize("step", [flatten, first_row, top_two])
def test_an_inner_tensor_that_the_first_run_sizes(load, step):
    builder = Builder()
    graph = builder.graph()
    inner = step(graph, graph.input("x", (-1, 2, 3)))
    graph.op("ADD", [inner, inner], [graph.output("doubled", inner.shape)], "AddOptions")
    graph.op("SIN", [inner], [graph.output("sine", inner.shape)])
    graph.op("TANH", [inner], [graph.output("tanh", inner.shape)])
    check_batches(load(builder.build()), builder.build())


@pytest.mark.parametrize("step", [flatten, first_row, top_two])
def test_an_output_that_each_run_sizes(dev, step):
    builder = Builder()
    graph = builder.graph()
    graph.also_output(step(graph, graph.input("x", (-1, 2, 3))))
    check_batches(tflite.create(builder.build(), dev), builder.build())


def test_an_output_is_not_described_by_a_file_that_shapes_overrules(load):
    builder = Builder()
    graph = builder.graph()
    flat = flatten(graph, graph.input("x", (1, 2, 3)))
    graph.op("SIN", [flat], [graph.output("y", (1, 6))])
    assert load(builder.build(), shapes={0: (1, 2, 3)}).outputs[0].shape == (1, 6)
    model = load(builder.build(), shapes={0: (5, 2, 3)})
    assert model.outputs[0].shape == (-1, -1)
    assert model(noise((5, 2, 3)))[0].shape == (5, 6)


def test_sizing_by_a_run_uses_up_no_seeded_random_numbers(dev):
    builder = Builder()
    graph = builder.graph()
    x, drawn = graph.input("x", (-1, 3)), graph.tensor((-1, 3))
    shape, computed = graph.tensor((2,), "int32"), graph.tensor((2,), "int32")
    graph.op("SHAPE", [x], [shape], "ShapeOptions", outType=2)
    graph.op("CAST", [shape], [computed])
    graph.op("RANDOM_UNIFORM", [computed], [drawn], "RandomOptions", seed=1, seed2=2)
    graph.op("ADD", [x, drawn], [graph.output("y", (-1, 3))], "AddOptions")
    model, oracle = tflite.create(builder.build(), dev), Oracle(builder.build())
    for batch in 1, 4, 4, 2:
        assert_same(model(noise((batch, 3))), oracle(noise((batch, 3))))


def test_an_inner_tensor_whose_shape_is_an_input(dev):
    builder = Builder()
    graph = builder.graph()
    inner = graph.tensor((-1, -1))
    graph.op("RESHAPE", [graph.input("x", (6,)), graph.input("shape", (2,), "int32")], [inner])
    graph.op("NEG", [inner], [graph.output("y", (-1, -1))])
    model, x = tflite.create(builder.build(), dev), noise((6,))
    for shape in (2, 3), (3, 2), (1, 6):
        assert_same(model(x, np.int32(shape)), [-x.reshape(shape)])
