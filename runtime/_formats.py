"""The model formats, and what can be done with a model of any of them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence

from packcall.ffi import Device, ModelError
from packcall.runtime._model import _info
from packcall.runtime._model._graph import Graph
from packcall.runtime._model._info import Format, ModelBytes, ModelInfo, Source
from packcall.runtime._model._model import LOCAL_CPU, Model, Shapes, load_as
from packcall.runtime._targets import parse
from packcall.runtime.tflite import _format as tflite

FORMATS = (tflite.FORMAT,)
ENGINES = tuple(dict.fromkeys(engine for each in FORMATS for engine in each.engines))


def format_of(content: bytes) -> Format:
    """A file of no known format goes to the first, which refuses it and says why."""
    header = content[: _info.HEADER_SIZE]
    return next((each for each in FORMATS if each.recognises(header)), FORMATS[0])


def read(source: Source, may_map: bool = False) -> ModelBytes:
    return _info.read(source, format_of, may_map)


def inspect(path_or_bytes: Source) -> ModelInfo:
    """Describe a model without loading it. Raises `ModelError` if it is not a whole model."""
    model = read(path_or_bytes)
    return format_of(model.content).inspect(model)


def graph(model: ModelBytes, signature: str | None = None) -> Graph | None:
    """The layers of a model that `inspect` has accepted, or None if its format hides them."""
    read_graph = format_of(model.content).graph
    return read_graph(model.content, signature) if read_graph else None


def load(
    path_or_bytes: Source,
    dev: Device = LOCAL_CPU,
    *,
    target: str = "cpu",
    threads: int = 1,
    engine: str = "auto",
    signature: str | None = None,
    shapes: Shapes | None = None,
    delegate: str | os.PathLike[str] | None = None,
    delegate_options: Mapping[str, object] | None = None,
    xnnpack: bool = True,
    extra_outputs: Sequence[str] = (),
) -> Model:
    """Load a model of any format on `dev`, which may be remote. Its content tells the format.

    A path names a file on this machine. The keywords are the commands' flags, and mean what those
    of `tflite.create` do. Without `xnnpack`, a TFLite model runs on the built-in kernels.
    `extra_outputs` names inner tensors to give after the model's own outputs.
    """
    model = read(path_or_bytes)
    where = parse(target, delegate, delegate_options)
    if extra_outputs:
        names = [extra_outputs] if isinstance(extra_outputs, str) else list(extra_outputs)
        inspect(model)  # This refuses a damaged file.
        if not (layers := graph(model, signature)):
            raise ValueError(f"{model.name} is compiled, so it has no inner tensors to give")
        model = model._replace(content=layers.exposing(names))
    added = {} if xnnpack else {"xnnpack": False}
    kind = format_of(model.content)
    return load_as(kind, model, dev, where, threads, engine, signature, shapes, **added)


def working_engines() -> list[str]:
    working = set()
    for kind in FORMATS:
        for engine in kind.engines:
            with contextlib.suppress(ModelError, ImportError):
                kind.engine_version(engine)
                working.add(engine)
    return [engine for engine in ENGINES if engine in working]
