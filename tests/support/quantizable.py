"""Float classifiers of a picture's colour, of which one layer may be hard to quantise."""

from pathlib import Path

import numpy as np
from PIL import Image

from modelgen._builder import Builder

COLOURS = ["red", "green", "blue"]
SIDE = 8


def weights(sensitive=None):
    """Return the matrices of six 1x1 convolutions, which together leave the colours as they are.

    The last of the 64 channels is always 0, and no layer needs it. With "weights", layer 2 has
    huge weights for it, beside which its others round to 0. With "activations", layer 2 puts a huge
    value in it, beside which its other channels round to 0. With "all", most have such weights.
    """
    rng = np.random.default_rng(0)
    bases = [np.eye(3), *(np.linalg.qr(rng.normal(size=(63, 3)))[0] for _ in range(5)), np.eye(3)]
    bases[1:-1] = [np.vstack([each, np.zeros(3)]) for each in bases[1:-1]]
    matrices = [after @ before.T for before, after in zip(bases, bases[1:])]
    for layer in {"weights": [2], "all": range(1, 6)}.get(sensitive, []):
        matrices[layer][:, -1] = 1e4
    if sensitive == "activations":
        matrices[2][-1] = 1e4 * bases[2].sum(axis=1)
    return [each.astype("float32") for each in matrices]


def onnx_model(sensitive=None):
    from modelgen.onnx_models import model, node, port

    constants = {f"w{i}": each[..., None, None] for i, each in enumerate(weights(sensitive))}
    names = ["image", *(f"conv{i}" for i in range(len(constants)))]
    nodes = [node("Conv", [x, w], [y]) for x, w, y in zip(names, constants, names[1:])]
    nodes += [node("ReduceMean", names[-1:], ["scores"], axes=[2, 3], keepdims=0)]
    return model(nodes, [port("image", [1, 3, SIDE, SIDE])], [port("scores", [1, 3])], constants)


def tflite_model(sensitive=None):
    """Like an older file, it has no signature."""
    graph = (model := Builder()).graph()
    last = graph.input("image", (1, SIDE, SIDE, 3))
    for i, matrix in enumerate(weights(sensitive)):
        operands = [graph.constant(x) for x in (matrix[:, None, None], 0 * matrix[:, 0])]
        made = graph.tensor((1, SIDE, SIDE, len(matrix)), name=f"conv{i}")
        graph.op("CONV_2D", [last, *operands], [made], "Conv2DOptions", strideW=1, strideH=1)
        last = made
    axes = graph.constant(np.array([1, 2], "int32"))
    graph.op("MEAN", [last, axes], [graph.output("scores", (1, 3))], "ReducerOptions")
    return model.build()


def pictures(folder, each=8, labelled=True, names=COLOURS):
    rng = np.random.default_rng(0)
    for index, name in enumerate(names):
        place = Path(folder, name) if labelled else Path(folder)
        place.mkdir(parents=True, exist_ok=True)
        for number in range(each):
            pixels = rng.integers(100, size=(SIDE, SIDE, 3)) + 150 * np.eye(3)[index]
            Image.fromarray(pixels.astype("uint8")).save(place / f"{name}{number}.png")
