"""Reads what a `.tflite` file says of itself, without LiteRT.

No engine sees bytes that `read_model` has not accepted, because tflite-runtime trusts a model and
crashes on a truncated one. The check covers the file's structure and the indices in it; whether the
operators make sense is for the engine to say. Slots and codes are those of LiteRT's `schema.fbs`.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from packcall.ffi import ModelError
from packcall.runtime.tflite._flatbuffer import FormatError, Table, root

HEADER_SIZE = 8

_CUSTOM = 32  # the code of every custom operator
_TYPES = (
    *("float32", "float16", "int32", "uint8", "int64", "string", "bool", "int16", "complex64"),
    *("int8", "float64", "complex128", "uint64", "resource", "variant", "uint32", "uint16"),
    *("int4", "bfloat16", "int2", "uint4", "float8_e4m3fn", "float8_e5m2"),
)


class TensorEntry(NamedTuple):
    name: str
    type: str
    is_variable: bool


class Subgraph(NamedTuple):
    tensors: list[TensorEntry]
    inputs: list[TensorEntry]
    outputs: list[TensorEntry]
    custom_ops: set[str]


class ModelFile(NamedTuple):
    name: str  # what to call it in a message
    data: bytes
    inputs: list[TensorEntry]  # of the main subgraph, as are the outputs
    outputs: list[TensorEntry]
    custom_ops: set[str]
    stateful: bool  # a run may depend on the runs before it


def check_header(data: bytes, name: str) -> None:
    """Refuse what is plainly no model, from its first `HEADER_SIZE` bytes."""
    if not data:
        raise ModelError(f"{name} is empty. Copy or download it again.")
    if data.startswith(b"version "):
        raise ModelError(f"{name} looks like a Git LFS pointer, not a model. Run `git lfs pull`.")
    if data[4:HEADER_SIZE] != b"TFL3":
        raise ModelError(
            f"{name} is not a TFLite model: it starts with {data[:HEADER_SIZE]!r}, "
            "and a .tflite file has 'TFL3' at byte 4."
        )


def read_model(data: bytes, name: str) -> ModelFile:
    """Check a model from end to end, and raise `ModelError` if it is not whole."""
    check_header(data, name)
    try:
        graphs = _read_subgraphs(root(data))
    except FormatError as error:
        raise ModelError(
            f"{name} is truncated or damaged: it {error}. Copy or download it again."
        ) from None
    tensors = [tensor for graph in graphs for tensor in graph.tensors]
    return ModelFile(
        name,
        data,
        graphs[0].inputs,
        graphs[0].outputs,
        custom_ops={op for graph in graphs for op in graph.custom_ops},
        stateful=any(tensor.is_variable or tensor.type == "resource" for tensor in tensors),
    )


def _read_subgraphs(model: Table) -> list[Subgraph]:
    buffers = model.tables(4)
    for buffer in buffers:
        buffer.check_vector(0, "B")  # data
        buffer.check_range(buffer.number(1, "Q"), buffer.number(2, "Q"))  # data kept outside
    codes = [_custom_name(code) for code in model.tables(1)]
    graphs = [_read_subgraph(graph, codes, len(buffers)) for graph in model.tables(2)]
    if not graphs:
        raise FormatError("has no graph")

    model.text(3)  # description
    for metadata in model.tables(6):
        metadata.text(0)  # name
        _check_indices("buffer", [metadata.number(1, "I")], len(buffers))
    for signature in model.tables(7):
        _check_signature(signature, graphs)
    return graphs


def _custom_name(code: Table) -> str | None:
    name = code.text(1)
    # The code outgrew its byte and moved to a new field. Writers fill in either or both.
    return name if max(code.number(0, "b"), code.number(3, "i")) == _CUSTOM else None


def _read_subgraph(graph: Table, codes: list[str | None], buffer_count: int) -> Subgraph:
    tensors = [_read_tensor(tensor, buffer_count) for tensor in graph.tables(0)]
    inputs, outputs = graph.numbers(1, "i"), graph.numbers(2, "i")
    _check_indices("tensor", inputs + outputs, len(tensors))
    used = {_read_operator(operator, len(tensors)) for operator in graph.tables(3)}
    _check_indices("operator code", used, len(codes))
    graph.text(4)  # name
    return Subgraph(
        tensors,
        inputs=[tensors[i] for i in inputs],
        outputs=[tensors[i] for i in outputs],
        custom_ops={name for i in used if (name := codes[i]) is not None},
    )


def _read_tensor(tensor: Table, buffer_count: int) -> TensorEntry:
    tensor.check_vector(0, "i")  # shape
    if buffer := tensor.number(2, "I"):
        _check_indices("buffer", [buffer], buffer_count)
    if quantization := tensor.table(4):
        for slot, code in enumerate("fffq"):  # min, max, scale, zero point
            quantization.check_vector(slot, code)
    tensor.table(6)  # sparsity
    tensor.check_vector(7, "i")  # shape signature
    kind = tensor.number(1, "B")
    return TensorEntry(
        name=tensor.text(3),
        type=_TYPES[kind] if kind < len(_TYPES) else f"unknown ({kind})",
        is_variable=bool(tensor.number(5, "B")),
    )


def _read_operator(operator: Table, tensor_count: int) -> int:
    """Check an operator, and give the index of its code."""
    for slot in 1, 2, 8:  # inputs, outputs, intermediates; -1 is one left out
        _check_indices("tensor", (i for i in operator.numbers(slot, "i") if i != -1), tensor_count)
    operator.table(4)  # built-in options
    operator.table(12)  # the same, for later operators
    operator.check_vector(5, "B")  # custom options
    operator.check_range(operator.number(9, "Q"), operator.number(10, "Q"))  # those kept outside
    return operator.number(0, "I")


def _check_signature(signature: Table, graphs: list[Subgraph]) -> None:
    signature.text(2)  # key
    graph = signature.number(4, "I")
    _check_indices("subgraph", [graph], len(graphs))
    for entry in signature.tables(0) + signature.tables(1):  # inputs, outputs
        entry.text(0)  # name
        _check_indices("tensor", [entry.number(1, "I")], len(graphs[graph].tensors))


def _check_indices(kind: str, indices: Iterable[int], count: int) -> None:
    for index in indices:
        if not 0 <= index < count:
            raise FormatError(f"refers to {kind} {index} and has only {count}")
