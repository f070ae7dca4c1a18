"""Tiny models. Each docstring gives the results as NumPy would compute them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from flatbuffers import flexbuffers
from numpy.typing import NDArray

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


def calculator(shape: Sequence[int] = (2,)) -> bytes:
    """Two signatures. "add": sum = a + b. "negate": negated = -x."""
    model = Builder()
    add, negate = model.graph("add"), model.graph("negate")
    a, b, total = add.input("add_a:0", shape), add.input("add_b:0", shape), add.output("C:0", shape)
    add.op("ADD", [a, b], [total], "AddOptions")
    add.signature("add", {"a": a, "b": b}, {"sum": total})
    x, negated = negate.input("negate_x:0", shape), negate.output("C_1:0", shape)
    negate.op("NEG", [x], [negated])
    negate.signature("negate", {"x": x}, {"negated": negated})
    return model.build()


def register(length: int = 2) -> bytes:
    """Two signatures over one variable. "store": kept = x. "recall": y = kept + offset."""
    model = Builder()
    store, recall, setup = model.graph("store"), model.graph("recall"), model.graph("setup")
    shape = (1, length)
    handles = [graph.tensor((), "resource") for graph in (store, recall, setup)]
    for graph, handle in zip((store, recall, setup), handles):
        if graph is not setup:
            graph.op("CALL_ONCE", [], [], "CallOnceOptions", initSubgraphIndex=2)
        graph.op("VAR_HANDLE", [], [handle], "VarHandleOptions", sharedName="kept")
    setup.op("ASSIGN_VARIABLE", [handles[2], setup.constant(np.zeros(shape, np.float32))], [])

    x, stored = store.input("x", shape), store.output("stored", shape)
    store.op("ASSIGN_VARIABLE", [handles[0], x], [])
    store.op("READ_VARIABLE", [handles[0]], [stored])
    store.signature("store", {"x": x}, {"stored": stored})

    offset, kept, y = recall.input("offset", shape), recall.tensor(shape), recall.output("y", shape)
    recall.op("READ_VARIABLE", [handles[1]], [kept])
    recall.op("ADD", [kept, offset], [y], "AddOptions")
    recall.signature("recall", {"offset": offset}, {"y": y})
    return model.build()


def detector(anchors: int = 3, classes: int = 2) -> bytes:
    """The last step of an SSD model, whose file gives no shapes for its four outputs

    The anchors lie side by side. Column 0 of `scores` is the background.
    """
    model = Builder()
    graph = model.graph()
    centres = [[0.5, (i + 0.5) / anchors, 1, 1 / anchors] for i in range(anchors)]
    inputs = [
        graph.input("encodings", (1, anchors, 4)),
        graph.input("scores", (1, anchors, classes + 1)),
        graph.constant(np.array(centres, np.float32)),
    ]
    outputs = [graph.output(name, ()) for name in ("boxes", "classes", "confidences", "count")]
    options = {
        "max_detections": anchors,
        "max_classes_per_detection": 1,
        "num_classes": classes,
        "nms_score_threshold": 0.0,
        "nms_iou_threshold": 0.5,
        **{f"{axis}_scale": 1.0 for axis in "yxhw"},
    }
    graph.custom_op("TFLite_Detection_PostProcess", inputs, outputs, flexbuffers.Dumps(options))
    return model.build()


def custom_op(name: str = "my-op") -> bytes:
    """A model that needs a custom operator"""
    model = Builder()
    graph = model.graph()
    graph.custom_op(name, [graph.input("x", (1, 4))], [graph.output("y", (1, 4))])
    return model.build()


def dense(shape: Sequence[int] = (1, 1, 1, 1, 1, 1, 6)) -> bytes:
    """y = x @ ones((6, 2)). XNNPACK claims it, and then fails on more than 6 dimensions."""
    model = Builder()
    graph = model.graph()
    inputs = [graph.input("x", shape), graph.constant(np.ones((2, 6), np.float32))]
    inputs.append(graph.constant(np.zeros(2, np.float32)))
    y = graph.output("y", (*shape[:-1], 2))
    graph.op("FULLY_CONNECTED", inputs, [y], "FullyConnectedOptions", keepNumDims=True)
    return model.build()


def pick_words() -> bytes:
    """picked = words[indices], on strings; twice = 2 * indices"""
    model = Builder()
    graph = model.graph()
    words, indices = graph.input("words", (-1,), "string"), graph.input("indices", (2,), "int32")
    graph.op("GATHER", [words, indices], [graph.output("picked", (2,), "string")], "GatherOptions")
    graph.op("ADD", [indices, indices], [graph.output("twice", (2,), "int32")], "AddOptions")
    return model.build()


def growing_cache(width: int = 4) -> bytes:
    """present = concatenate([past, x], axis=1), as a decoder's cache, which starts with no rows"""
    model = Builder()
    graph = model.graph()
    inputs = [graph.input("past", (1, -1, width)), graph.input("x", (1, 1, width))]
    present = graph.output("present", (1, -1, width))
    graph.op("CONCATENATION", inputs, [present], "ConcatenationOptions", axis=1)
    return model.build()


def fixed_outputs(*outputs: NDArray[Any], size: int = 32) -> bytes:
    """It takes a picture, and gives these float32 arrays whatever the picture is"""
    model = Builder()
    graph = model.graph()
    graph.input("image", (1, size, size, 3), "uint8")
    for position, array in enumerate(outputs):
        operands = [graph.constant(x.astype(np.float32)) for x in (array, np.zeros_like(array))]
        graph.op("ADD", operands, [graph.output(f"y{position}", array.shape)], "AddOptions")
    return model.build()
