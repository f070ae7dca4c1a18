"""`packcall inspect`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import click

from packcall._inspect import Inspection, Port, Signature, inspect_file
from packcall._job import ModelFile
from packcall.cli import _options
from packcall.cli._terminal import Screen
from packcall.cli._text import count, port, print_json, print_warnings, size


@click.command()
@_options.model_argument
@_options.json_option
def inspect(path: str, as_json: bool) -> None:
    """Show what is in a model: inputs, outputs, signatures, operators and labels.

    It only reads the file, so it works on models that this machine cannot run, such as those
    compiled for the Edge TPU.

    \b
    Example:
      packcall inspect model.tflite
    """
    result = inspect_file(ModelFile(path))
    if as_json:
        print_json(result)
    else:
        _show(result, Screen())
    print_warnings(result.warnings)


def _show(result: Inspection, screen: Screen) -> None:
    screen.line((result.model.name, "bold"), f", {size(result.model.size_bytes)}")
    screen.line()
    screen.fields(list(_facts(result)))

    sections = {f"Signature {key}": each for key, each in result.signatures.items()}
    unnamed = {"Inputs and outputs": Signature(result.inputs, result.outputs)}
    for title, ports in (sections or unnamed).items():
        screen.heading(title)
        screen.fields([*_ports("input", ports.inputs), *_ports("output", ports.outputs)])
    if any(-1 in each.shape for each in result.inputs + result.outputs):
        screen.line(("  -1 is a dynamic size. Set an input's with --shape.", "dim"))
    if result.custom_ops and any(not each.shape for each in result.outputs):
        screen.line(("  [] is a scalar, or a shape that a custom op sets as it loads.", "dim"))

    screen.heading(count(sum(result.operators.values()), "operator"))
    rows = [(str(n), name, _remark(name, result)) for name, n in result.operators.items()]
    screen.table((">", "", ""), rows)


def _facts(result: Inspection) -> Iterator[tuple[str, str]]:
    yield from result.about.items()
    if result.description:
        yield "made by", result.description
    yield "sha256", result.model.sha256
    if not result.edge_tpu:
        yield "Edge TPU", "not compiled for it"
    elif result.cpu_operators:
        yield "Edge TPU", f"compiled for it; left on the CPU: {_tally(result.cpu_operators)}"
    else:
        yield "Edge TPU", "compiled for it, with nothing left on the CPU"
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
        yield f"{role} {position}", port(each)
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
