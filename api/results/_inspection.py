"""All that a model's file says of itself."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Optional

import msgspec

from packcall._text import count, large, shapes, size
from packcall.results._document import Document, ModelFacts, port_text
from packcall.runtime._model._graph import Layer
from packcall.runtime._model._metadata import Normalization

if TYPE_CHECKING:
    from packcall.results._screen import Screen


class Port(msgspec.Struct, omit_defaults=True):
    name: str
    signature_name: str
    shape: tuple[int, ...]  # With -1 for a dynamic size.
    dtype: str
    scale: float
    zero_point: int
    normalization: Optional[Normalization] = None  # What the model's metadata states for images.


class Signature(msgspec.Struct):
    inputs: list[Port]
    outputs: list[Port]


class LabelFile(msgspec.Struct):
    file: str
    count: int
    first: list[str]


class LayerFacts(msgspec.Struct):
    name: str  # Of the tensor that it gives, as `extra_outputs` takes it.
    operator: str
    input_shapes: list[tuple[int, ...]]  # Without its weights.
    output_shapes: list[tuple[int, ...]]
    macs: int

    @classmethod
    def of(cls, layer: Layer) -> LayerFacts:
        inputs, outputs = ([each.shape for each in side] for side in (layer.inputs, layer.outputs))
        return cls(layer.name, layer.operator, inputs, outputs, layer.macs)


class Inspection(Document, kw_only=True):
    """What `packcall.inspect` read."""

    model: ModelFacts
    description: str  # The converter's.
    about: dict[str, str]  # The author's.
    inputs: list[Port]
    outputs: list[Port]
    signatures: dict[str, Signature]
    parameters: Optional[int]  # These three are None for a compiled model.
    macs: Optional[int]  # Multiply-accumulates in a run, at the shapes stored in the file.
    weights: Optional[dict[str, int]]  # The parameters by type.
    layers: Optional[list[LayerFacts]]  # Only if they were asked for.
    operators: dict[str, int]
    custom_ops: list[str]
    stateful: bool
    edge_tpu: bool
    cpu_operators: dict[str, int]
    labels: list[LabelFile]
    warnings: list[str]

    def _summary(self) -> str:
        inputs, outputs = (", ".join(map(port_text, each)) for each in (self.inputs, self.outputs))
        return f"{self.model.name}: {inputs} -> {outputs}"

    def _show(self, screen: Screen) -> None:
        screen.line((self.model.name, "bold"), f", {size(self.model.size_bytes)}")
        screen.line()
        screen.fields(list(_facts(self)))

        sections = {f"Signature {key}": each for key, each in self.signatures.items()}
        unnamed = {"Inputs and outputs": Signature(self.inputs, self.outputs)}
        for title, ports in (sections or unnamed).items():
            screen.heading(title)
            screen.fields([*_ports("input", ports.inputs), *_ports("output", ports.outputs)])
        if any(-1 in each.shape for each in self.inputs + self.outputs):
            screen.line(("  -1 is a dynamic size. Set an input's with --shape.", "dim"))
        if self.custom_ops and any(not each.shape for each in self.outputs):
            screen.line(("  [] is a scalar, or a shape that a custom op sets as it loads.", "dim"))

        screen.heading(count(sum(self.operators.values()), "operator"))
        rows = [(str(n), name, _remark(name, self)) for name, n in self.operators.items()]
        screen.table((">", "", ""), rows)
        if self.layers:
            screen.heading("Layers")
            lines = (
                (x.operator, shapes(x.output_shapes), large(x.macs) if x.macs else "", x.name)
                for x in self.layers
            )
            screen.table(("operator", "output", ">MACs", "name"), lines)


def _facts(result: Inspection) -> Iterator[tuple[str, str]]:
    yield from result.about.items()
    if result.description:
        yield "made by", result.description
    yield "sha256", result.model.sha256
    if result.parameters and result.weights:
        types = (f"{n / result.parameters:.1%} {name}" for name, n in result.weights.items())
        yield "parameters", f"{large(result.parameters)}: {', '.join(types)}"
        ports = {each.dtype for each in result.inputs + result.outputs}
        if ports == {"float32"} and not (usual := next(iter(result.weights))).endswith("float32"):
            yield "", f"Its inputs and outputs are float32, but its weights are {usual}."
    if result.macs:
        dynamic = any(-1 in each.shape for each in result.inputs)
        yield "MACs", f"{large(result.macs)} a run" + ", at its stored sizes" * dynamic
    if result.edge_tpu and result.cpu_operators:
        yield "Edge TPU", f"compiled for it; left on the CPU: {_tally(result.cpu_operators)}"
    elif result.edge_tpu:
        yield "Edge TPU", "compiled for it, with nothing left on the CPU"
    elif result.model.format == "tflite":
        yield "Edge TPU", "not compiled for it"
    if result.custom_ops:
        yield "custom ops", ", ".join(result.custom_ops)
    if result.stateful:
        yield "state", "kept from one run to the next"
    for each in result.labels:
        more = "; ..." * (each.count > len(each.first))
        yield "labels", f"{each.count} in {each.file}: {'; '.join(each.first)}{more}"
    if not (result.labels or result.warnings):
        yield "labels", "none packed in the file"


def _ports(role: str, ports: Sequence[Port]) -> Iterator[tuple[str, str]]:
    for position, each in enumerate(ports):
        yield f"{role} {position}", port_text(each)
        if each.scale:
            yield "", f"scale {each.scale:.6g}, zero point {each.zero_point}"
        if each.normalization:
            yield "", f"stands for {each.normalization}, by the metadata"
        if each.signature_name:
            yield "", f"tensor {each.name}"


def _remark(operator: str, result: Inspection) -> str:
    if result.edge_tpu:
        return "on the CPU" if operator in result.cpu_operators else "on the Edge TPU"
    return "custom" if operator in result.custom_ops else ""


def _tally(operators: Mapping[str, int]) -> str:
    return ", ".join(f"{n} {name}" for name, n in operators.items())
