"""TFLite as a `Format`. Importing this loads core/'s library, and tells it where LiteRT is."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping

from packcall.ffi import Device, get_global_func, load_module
from packcall.ffi._paths import LIB_DIR
from packcall.runtime._model._graph import Graph
from packcall.runtime._model._info import Format, ModelInfo, Signature, Source, read
from packcall.runtime._model._metadata import Metadata
from packcall.runtime._model._model import LOCAL_CPU, Model, Shapes, load_as
from packcall.runtime._model._tensors import infos
from packcall.runtime._targets import parse
from packcall.runtime.tflite._operators import builtin_name

load_module(f"{LIB_DIR}/libpackcall_tflite.so")


def create(
    path_or_bytes: Source,
    dev: Device = LOCAL_CPU,
    runtime_target: str = "cpu",
    num_threads: int = 1,
    engine: str = "auto",
    *,
    signature: str | None = None,
    shapes: Shapes | None = None,
    delegate: str | os.PathLike[str] | None = None,
    delegate_options: Mapping[str, object] | None = None,
) -> Model:
    """Load a TFLite model on `dev`, which may be remote. A path names a file on this machine.

    `engine` is "native", "interpreter", or "auto" for the first of those that can serve the model.
    `signature` is by default "serving_default", or else the first. `shapes` fixes the shapes of
    inputs, by index or name.

    `runtime_target` is "cpu", "gpu", "edge_tpu", or one device, as in "gpu:1" or "edge_tpu:usb:0".
    `delegate` names the library of an external delegate, on the machine of `dev`.
    `delegate_options` go to whichever is used.

    Raises `ModelError` if the file is not a whole model, or needs an operator that is missing, and
    `DeviceUnavailableError` if the device or the delegate cannot be used.
    """
    model = read(path_or_bytes, lambda _: FORMAT)
    target = parse(runtime_target, delegate, delegate_options)
    return load_as(FORMAT, model, dev, target, num_threads, engine, signature, shapes)


def inspect(path_or_bytes: Source) -> ModelInfo:
    """Describe a model without loading it. Raises `ModelError` if it is not a whole model."""
    name, data, _ = read(path_or_bytes, lambda _: FORMAT)
    file = get_global_func("packcall.tflite.inspect")(data, name)
    ways = [(key, Signature(infos(ins), infos(outs))) for key, ins, outs in file["signatures"]]
    _, default = ways[file["default_signature"]]
    operators: Counter[str] = Counter()
    for code, custom, uses in file["operators"]:
        operators[builtin_name(code) if custom is None else custom] += uses
    return ModelInfo(
        size=len(data),
        description=file["description"],
        inputs=default.inputs,
        outputs=default.outputs,
        signatures={key: signature for key, signature in ways if key is not None},
        operators=dict(operators.most_common()),
        custom_ops=tuple(sorted({name for _, name, _ in file["operators"] if name is not None})),
        stateful=file["stateful"],
        metadata=file["metadata"],
    )


def _metadata(content: bytes) -> Metadata:
    from packcall.runtime.tflite._metadata import read_metadata  # A worker has no use for it.

    return read_metadata(content)


def _graph(content: bytes, signature: str | None) -> Graph:
    from packcall.runtime.tflite._graph import TfliteGraph

    return TfliteGraph(content, signature)


FORMAT = Format(
    "tflite",
    "a TFLite model",
    lambda header: header[4:8] == b"TFL3",
    inspect,
    _metadata,
    ("native", "interpreter"),
    _graph,
    reads_maps=True,
    profilers=("native",),
)
