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
    for batch in 1, 5, 5, 2, 3000, 1:
        x = noise((batch, 3), seed=batch)
        assert_same(model(x), [2 * x + 1])


def test_a_dynamic_height_has_no_size_of_its_own(load):
    model = load(tiny.affine((1, -1, -1, 3)))
    assert model.inputs[0].shape == model.outputs[0].shape == (1, -1, -1, 3)

    @settings(max_examples=20)
    @given(st.integers(1, 40), st.integers(1, 40))
    def takes(height, width):
        x = noise((1, height, width, 3))
        assert_same(model(x), [2 * x + 1])

    takes()
    for shape in (1, 2, 2, 4), (1, 0, 2, 3):
        with pytest.raises(ValueError, match="-1 stands for any size from 1 up"):
            model(noise(shape))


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


def test_scalars(load):
    model, x = load(tiny.affine(())), np.array(3, np.float32)
    assert model.inputs[0].shape == model.outputs[0].shape == ()
    assert_same(model(x), [np.float32(7)])
    with pytest.raises(TypeError, match=r"Use numpy.array\(x, 'float32'\)"):
        model(3.0)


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


def flatten_each():
    """As a converter writes Keras's Flatten or Reshape for a dynamic batch."""
    builder = Builder()
    graph = builder.graph()
    x, shape = graph.input("x", (-1, 2, 3)), graph.tensor((3,), "int32")
    batch, target = graph.tensor((), "int32"), graph.tensor((2,), "int32")
    begin, end, step = (graph.constant(np.int32([n])) for n in (0, 1, 1))
    graph.op("SHAPE", [x], [shape], "ShapeOptions", outType=2)
    slicing = [shape, begin, end, step]
    graph.op("STRIDED_SLICE", slicing, [batch], "StridedSliceOptions", shrinkAxisMask=1)
    six = graph.constant(np.array(6, np.int32))
    graph.op("PACK", [batch, six], [target], "PackOptions", valuesCount=2)
    graph.op("RESHAPE", [x, target], [graph.output("y", (-1, 6))])
    return builder.build()


def test_a_shape_computed_from_other_shapes(dev):
    model = tflite.create(flatten_each(), dev)
    for batch in 1, 4, 2:
        x = noise((batch, 2, 3))
        assert_same(model(x), [x.reshape(batch, 6)])
