"""Tiny models. Each docstring gives the results as NumPy would compute them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from modelgen._builder import Builder


def affine(shape: Sequence[int] = (1, 4), dtype: str = "float32") -> bytes:
    """y = 2 * x + 1"""
    model = Builder()
    graph = model.graph()
    x, doubled = graph.input("x", shape, dtype), graph.tensor(shape, dtype)
    graph.op("ADD", [x, x], [doubled], "AddOptions")
    one = graph.constant(np.ones((), dtype))
    graph.op("ADD", [doubled, one], [graph.output("y", shape, dtype)], "AddOptions")
    return model.build()


def sum_and_difference(shape: Sequence[int] = (2, 3), *, signature: bool = False) -> bytes:
    """sum = a + b; difference = a - b

    With `signature`, those are the signature's names, and the tensors have a converter's.
    """
    model = Builder()
    graph = model.graph()
    names = ["a", "b", "sum", "difference"]
    if signature:
        names = ["serving_default_a:0", "serving_default_b:0", "Call:1", "Call:0"]
    a, b = (graph.input(name, shape) for name in names[:2])
    total, difference = (graph.output(name, shape) for name in names[2:])
    graph.op("ADD", [a, b], [total], "AddOptions")
    graph.op("SUB", [a, b], [difference], "SubOptions")
    if signature:
        outputs = {"difference": difference, "sum": total}
        graph.signature("serving_default", {"b": b, "a": a}, outputs)
    return model.build()


def identity(
    shape: Sequence[int] = (1, 4), dtype: str = "float32", scale: float = 0.0, zero_point: int = 0
) -> bytes:
    """y = x, for any type"""
    model = Builder()
    graph = model.graph()
    x = graph.input("x", shape, dtype, scale=scale, zero_point=zero_point)
    y = graph.output("y", shape, dtype, scale=scale, zero_point=zero_point)
    graph.op("RESHAPE", [x, graph.constant(np.array(shape, np.int32))], [y])
    return model.build()


def mean_colour(height: int = 8, width: int = 8) -> bytes:
    """scores = image.mean(axis=(1, 2)): a uint8 classifier of images as red, green or blue"""
    model = Builder()
    graph = model.graph()
    image = graph.input("image", (1, height, width, 3), "uint8", scale=1 / 256)
    scores = graph.output("scores", (1, 3), "uint8", scale=1 / 256)
    axes = graph.constant(np.array([1, 2], np.int32))
    graph.op("MEAN", [image, axes], [scores], "ReducerOptions")
    return model.build()


def lookup() -> bytes:
    """value = [10, 20, 30][index]; the run fails for an index out of range"""
    model = Builder()
    graph = model.graph()
    table = graph.constant(np.array([10, 20, 30], np.float32))
    index = graph.input("index", (1,), "int32")
    graph.op("GATHER", [table, index], [graph.output("value", (1,))], "GatherOptions")
    return model.build()


def nonzero(length: int = 4) -> bytes:
    """indices = np.argwhere(mask), whose shape is known only after a run"""
    model = Builder()
    graph = model.graph()
    mask = graph.input("mask", (length,), "bool")
    graph.op("WHERE", [mask], [graph.output("indices", (-1, 1), "int64")])
    return model.build()


def running_total(length: int = 2) -> bytes:
    """total += x, from zero, kept in the variable tensor of an RNN cell"""
    model = Builder()
    graph = model.graph()
    shape = (1, length)
    unit = graph.constant(np.eye(length, dtype=np.float32))
    bias = graph.constant(np.zeros(length, np.float32))
    inputs = [graph.input("x", shape), unit, unit, bias, graph.tensor(shape, variable=True)]
    graph.op("RNN", inputs, [graph.output("total", shape)], "RNNOptions")
    return model.build()


def resource_total(length: int = 2) -> bytes:
    """total += x, from zero, kept in a resource variable, as a `tf.Variable` is converted"""
    model = Builder()
    graph, setup = model.graph(), model.graph("setup")
    shape = (1, length)

    handle = setup.tensor((), "resource")
    setup.op("VAR_HANDLE", [], [handle], "VarHandleOptions", sharedName="total")
    setup.op("ASSIGN_VARIABLE", [handle, setup.constant(np.zeros(shape, np.float32))], [])

    handle, before = graph.tensor((), "resource"), graph.tensor(shape)
    x, total = graph.input("x", shape), graph.output("total", shape)
    graph.op("CALL_ONCE", [], [], "CallOnceOptions", initSubgraphIndex=1)
    graph.op("VAR_HANDLE", [], [handle], "VarHandleOptions", sharedName="total")
    graph.op("READ_VARIABLE", [handle], [before])
    graph.op("ADD", [before, x], [total], "AddOptions")
    graph.op("ASSIGN_VARIABLE", [handle, total], [])
    return model.build()


def custom_op(name: str = "my-op") -> bytes:
    """A model that needs a custom operator"""
    model = Builder()
    graph = model.graph()
    graph.custom_op(name, [graph.input("x", (1, 4))], [graph.output("y", (1, 4))])
    return model.build()
