"""ONNX as a `Format`. Importing this loads core/'s library, but not ONNX Runtime."""

from __future__ import annotations

from collections import Counter
from typing import Any

from packcall.ffi import ModelError, get_global_func, load_module, register_func
from packcall.ffi._paths import LIB_DIR
from packcall.runtime._model._graph import Graph
from packcall.runtime._model._info import Format, ModelBytes, ModelInfo
from packcall.runtime._model._metadata import Metadata
from packcall.runtime._model._tensors import infos

load_module(f"{LIB_DIR}/libpackcall_onnx.so")

_ABOUT = "name", "description", "version", "author", "license"
_LABELS = "names", "labels", "classes", "id2label"  # Exporters use these keys for class names.
_CALLERS = "If", "Loop", "Scan"  # The operators that these run are in the profile too.


def _recognises(header: bytes) -> bool:
    """core/file.c has the same rule."""
    begins = len(header) >= 8 and header[0] == 8 and 3 <= header[1] < 64
    return begins and header[2] in b"\x12\x1a\x22\x28\x32\x3a\x42\x72"


def _read(content: bytes, name: str) -> Any:
    return get_global_func("packcall.onnx.inspect")(content, name)


def _inspect(model: ModelBytes) -> ModelInfo:
    file = _read(model.content, model.name)
    ((_, inputs, outputs),) = file["signatures"]
    operators = dict(Counter(file["operators"]).most_common())
    return ModelInfo(
        size=model.size,
        description=file["description"] or file["producer"],
        inputs=infos(inputs),
        outputs=infos(outputs),
        signatures={},
        operators=operators,
        custom_ops=tuple(sorted(x for x in operators if "." in x and not x.startswith("ai.onnx."))),
        stateful=False,
        metadata=tuple(file["properties"]),
        dimension_names={
            name: axes for (name, *_), axes in zip(inputs, file["dimension_names"]) if any(axes)
        },
    )


def _metadata(content: bytes) -> Metadata:
    file = _read(content, "the model")
    stated = file["properties"]
    texts = {key: stated[key] for key in _LABELS if stated.get(key)}
    if "names" in texts and stated.get("task", "").isalpha():  # Ultralytics writes these two.
        texts["names"] = f"task: {stated['task']}\nnames: {texts['names']}"
    return Metadata(
        about={key: stated[key] for key in _ABOUT if stated.get(key)},
        properties=dict(stated),
        texts={key: text.encode() for key, text in texts.items()},
        sigmoids=set(file["sigmoids"]),
    )


def _weight_files(model: ModelBytes) -> list[str]:
    return list(_read(model.content, model.name)["weight_files"])


def _graph(content: bytes, signature: str | None) -> Graph:
    try:
        from packcall.runtime.onnx._graph import OnnxGraph
    except ImportError as error:
        raise ImportError(
            f"reading an ONNX model's layers needs the onnx package ({error}). "
            "Run `pip install 'packcall[onnx]'`."
        ) from None
    return OnnxGraph(content)


@register_func("packcall.onnx.read_profile")
def _read_profile(path: bytes) -> list[tuple[str, bool, float]]:
    """Return each node's mean time in microseconds, over all runs but the first."""
    import json

    with open(path, "rb") as file:
        try:
            events = json.load(file)
        except ValueError as error:
            raise ModelError(f"ONNX Runtime wrote a profile that is not JSON: {error}") from None
    ends = [index for index, event in enumerate(events) if event["name"] == "model_run"]
    if len(ends) < 2:
        raise ModelError("one run has more operators than ONNX Runtime's profiler can hold")
    totals: Counter[str] = Counter()
    for event in events[ends[0] : ends[-1]]:
        node = event["name"].removesuffix("_kernel_time")
        if node != event["name"] and event["args"]["op_name"] not in _CALLERS:
            totals[f"{event['args']['op_name']} ({node})"] += event["dur"]
    return [(kernel, False, total / (len(ends) - 1)) for kernel, total in totals.items()]


FORMAT = Format(
    "onnx",
    "an ONNX model",
    _recognises,
    _inspect,
    _metadata,
    ("onnxruntime",),
    _graph,
    companions=_weight_files,
    profilers=("onnxruntime",),
    board_files=(["onnxruntime>=1.19"], ["onnxruntime/capi/libonnxruntime*"]),
)
