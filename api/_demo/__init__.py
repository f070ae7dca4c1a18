"""The files of `packcall demo`: a labelled set, and three trained models with their recipes."""

from __future__ import annotations

import hashlib
import math
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from PIL import Image

from packcall import _files
from packcall._arguments import Progress, quiet
from packcall._demo._training import CLASSES, MEAN, SIDE, STD, Weights, draw, train
from packcall._recipe import _file
from packcall.results._document import Recipe
from packcall.runtime._atomic import replacing

#: For each model: the side of its filters, their number, its steps of training, and its stride.
MODELS = {
    "small.tflite": (8, 12, 800, 4),
    "medium.tflite": (12, 48, 1300, 3),
    "large.tflite": (14, 160, 2000, 1),
}
DATA = "val"

_TRAINING, _VALIDATION = 3000, 500
_DESCRIPTION = "Trained by packcall demo, on drawn pictures of cloth"
_MODEL = _files.Format("a model", lambda path: _DESCRIPTION.encode() in path.read_bytes())
_RECIPE = Recipe(size=(SIDE, SIDE), layout="NHWC", mean=(MEAN,), std=(STD,), head="classes")


def write_demo(folder: Path, force: bool = False, progress: Progress = quiet) -> None:
    rng = np.random.default_rng(0)
    pictures, classes = draw(_VALIDATION, rng)
    paths = [folder / DATA / CLASSES[x] / f"{i // len(CLASSES)}.png" for i, x in enumerate(classes)]
    outputs = dict.fromkeys(paths, _files.DRAWING)
    for name in MODELS:
        outputs |= {folder / name: _MODEL, _file.path_for(folder / name): _files.RECIPE}
    folder.mkdir(parents=True, exist_ok=True)
    _files.check_outputs([_files.Output("demo", *each) for each in outputs.items()], list, force)

    for path, pixels in zip(paths, pictures):
        _files.save_drawing(Image.fromarray(pixels), path)
    training = draw(_TRAINING, rng)
    for done, (name, (side, channels, steps, stride)) in enumerate(MODELS.items()):
        progress("Training", done, len(MODELS))
        content = _tflite(train(*training, side, channels, steps, rng), stride)
        with replacing(folder / name) as draft:
            draft.write_bytes(content)
        sha256 = hashlib.sha256(content).hexdigest()
        _file.write(_file.path_for(folder / name), _RECIPE, CLASSES, sha256)


def _tflite(weights: Weights, stride: int) -> bytes:
    """Return the network as a TFLite file, in which each operator feeds the next."""
    channels, side = len(weights.bias), math.isqrt(weights.filters.shape[1])
    cells, relu = (SIDE - side) // stride + 1, schema.ActivationFunctionType.RELU
    convolution = _table("Conv2DOptions", padding=schema.Padding.VALID, strideW=stride)
    convolution.strideH, convolution.fusedActivationFunction = stride, relu
    filters = weights.filters.reshape(channels, side, side, 1)
    layers = [
        ("CONV_2D", convolution, [filters, weights.bias], (1, cells, cells, channels)),
        ("MEAN", _table("ReducerOptions"), [np.array([1, 2], np.int32)], (1, channels)),
        ("FULLY_CONNECTED", _table("FullyConnectedOptions"), weights[2:], (1, len(CLASSES))),
        ("SOFTMAX", _table("SoftmaxOptions", beta=1), [], (1, len(CLASSES))),
    ]
    graph = _table("SubGraph", tensors=[], operators=[])
    model = _table("Model", version=3, subgraphs=[graph], buffers=[_table("Buffer")])
    model.description, model.operatorCodes = _DESCRIPTION, []

    def tensor(name: str, shape: tuple[int, ...], values: Any = None) -> int:
        graph.tensors.append(added := _table("Tensor", name=name, shape=shape))
        if values is not None:
            added.type = getattr(schema.TensorType, values.dtype.name.upper())
            added.buffer = len(model.buffers)
            model.buffers.append(_table("Buffer", data=np.frombuffer(values.tobytes(), np.uint8)))
        return len(graph.tensors) - 1

    first = last = tensor("image", (1, SIDE, SIDE, 1))
    for index, (kind, options, constants, shape) in enumerate(layers):
        name = "scores" if kind == "SOFTMAX" else kind.lower()
        inputs = [last, *(tensor(f"{name}/{i}", x.shape, x) for i, x in enumerate(constants))]
        last, code = tensor(name, shape), getattr(schema.BuiltinOperator, kind)
        operator = _table("Operator", opcodeIndex=index, inputs=inputs, outputs=[last])
        operator.builtinOptions = options
        operator.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__[:-1])
        graph.operators.append(operator)
        model.operatorCodes.append(
            _table("OperatorCode", builtinCode=code, deprecatedBuiltinCode=code)
        )
    graph.inputs, graph.outputs = [first], [last]
    ports = {
        "inputs": [_table("TensorMap", name="image", tensorIndex=first)],
        "outputs": [_table("TensorMap", name="scores", tensorIndex=last)],
    }
    model.signatureDefs = [_table("SignatureDef", signatureKey="serving_default", **ports)]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def _table(kind: str, **fields: Any) -> Any:
    """Make a table of the schema. Older LiteRT versions take no fields in the constructor."""
    table = getattr(schema, f"{kind}T")()
    vars(table).update(fields)
    return table
