"""The model formats, and what can be done with a model of any of them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

from packcall.ffi import Device, ModelError, get_global_func
from packcall.runtime._model import _info
from packcall.runtime._model._graph import Graph
from packcall.runtime._model._info import Format, ModelBytes, ModelInfo, Source
from packcall.runtime._model._metadata import Metadata
from packcall.runtime._model._model import LOCAL_CPU, Model, Shapes, load_as
from packcall.runtime._targets import parse
from packcall.runtime.onnx import _format as onnx
from packcall.runtime.tflite import _format as tflite
from packcall.runtime.tvm import _format as tvm

FORMATS = (tflite.FORMAT, onnx.FORMAT, tvm.FORMAT)
FIRST_FORMAT = FORMATS[0].name  # Results that name no format are from when it was the only one.
BOARD_FILES = {each.name: each.board_files for each in FORMATS if each.board_files}
ENGINES = tuple(dict.fromkeys(engine for each in FORMATS for engine in each.engines))


def _refuse(model: ModelBytes) -> Any:
    *others, last = (each.title for each in FORMATS)
    refuse = get_global_func("packcall.model.refuse_other_kind")
    refuse(model.content[: _info.HEADER_SIZE], model.name, f"{', '.join(others)} or {last}")


_OTHER = Format("", "", lambda _: False, _refuse, lambda _: Metadata(), (), loadable=_refuse)


def format_of(content: bytes) -> Format:
    """A file of no known format gets one that refuses it, and says what it is."""
    header = content[: _info.HEADER_SIZE]
    return next((each for each in FORMATS if each.recognises(header)), _OTHER)


def parts_of(path: str | os.PathLike[str]) -> tuple[str, list[str]]:
    """A file's format, or "", and the files beside it that belong to it. Loading finds faults."""
    with open(path, "rb") as file:
        header = file.read(_info.HEADER_SIZE)
        kind = format_of(header)
        with contextlib.suppress(ModelError):
            names = kind.companions(ModelBytes("", header + file.read())) if kind.companions else []
            folder = os.path.dirname(path)
            return kind.name, [x for x in names if os.path.isfile(os.path.join(folder, x))]
    return kind.name, []


def read(source: Source, may_map: bool = False) -> ModelBytes:
    return _info.read(source, format_of, may_map)


def inspect(path_or_bytes: Source) -> ModelInfo:
    """Describe a model without loading it. Raises `ModelError` if it is not a whole model."""
    model = read(path_or_bytes)
    return format_of(model.content).inspect(model)


def graph(model: ModelBytes, signature: str | None = None, needed: bool = False) -> Graph | None:
    """Read the layers of a model that `inspect` has accepted. Return None if its format hides them.

    It is None too if reading them takes a package that is missing, unless they are `needed`.
    """
    read_graph = format_of(model.content).graph
    try:
        return read_graph(model.content, signature) if read_graph else None
    except ImportError as error:
        if needed:
            raise ModelError(str(error)) from None
        return None
    except (ValueError, MemoryError) as error:
        raise ModelError(
            f"{model.name} is damaged: its layers cannot be read ({error}). "
            "Copy or download it again."
        ) from error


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

    Args:
        path_or_bytes: A path names a file on this machine, even for a remote device.
        target: "cpu", "gpu[:N]", or "edge_tpu[:DEVICE]" for a model that is compiled for it.
        threads: The number of CPU threads for each run, from 1 to 256.
        engine: For TFLite, "native", "interpreter", or "auto" for the first of those that can run
            the model.
        signature: By default "serving_default", or else the first.
        shapes: Fixes inputs' shapes, by index or name, as in {"image": (1, 320, 320, 3)}.
        xnnpack: Without it, a TFLite model runs on the built-in kernels.
        extra_outputs: Inner tensors to give after the model's own outputs, by the names that
            `packcall inspect --layers` lists.
        delegate: An external delegate's library on the machine of `dev`.
        delegate_options: Options for the delegate, the TPU or the GPU.
    """
    model = read(path_or_bytes)
    where = parse(target, delegate, delegate_options)
    if extra_outputs:
        names = [extra_outputs] if isinstance(extra_outputs, str) else list(extra_outputs)
        inspect(model)  # This refuses a damaged file.
        if not (layers := graph(model, signature, needed=True)):
            raise ValueError(f"{model.name} is compiled, so it has no inner tensors to give")
        model = model._replace(content=layers.exposing(names))
    kind = format_of(model.content)
    model = kind.loadable(model)
    return load_as(kind, model, dev, where, threads, engine, signature, shapes, xnnpack)


def working_engines() -> list[str]:
    working = set()
    for kind in FORMATS:
        for engine in kind.engines:
            with contextlib.suppress(ModelError, ImportError):
                kind.engine_version(engine)
                working.add(engine)
    return [engine for engine in ENGINES if engine in working]
