"""`inspect`: what a model's file says of itself."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from packcall import _options
from packcall._arguments import StrPath
from packcall._model import ModelFile
from packcall._options._declaring import parse, takes
from packcall.results._findings import Inspection, LabelFile, LayerFacts, Port, Signature
from packcall.runtime import TensorInfo, _formats
from packcall.runtime._model._graph import Layer
from packcall.runtime._model._metadata import Normalization

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from packcall._options.keywords import InspectKeywords

_FIRST_LABELS = 3


@takes(_options.INSPECT)
def inspect(model: StrPath | bytes, **keywords: Unpack[InspectKeywords]) -> Inspection:
    """Describe a model's inputs, outputs, signatures, size, operators and labels.

    It only reads the file, so it works on a model that this machine cannot run.
    """
    layers, file = parse(_options.Inspecting, keywords).layers, ModelFile(model)
    info, metadata = file.info, file.metadata
    graph = None if info.edge_tpu else _formats.graph(file.source)

    def ports(infos: Sequence[TensorInfo]) -> list[Port]:
        return [_port(each, metadata.normalizations.get(each.name)) for each in infos]

    return Inspection(
        model=file.facts,
        description=info.description,
        about=metadata.about,
        inputs=ports(info.inputs),
        outputs=ports(info.outputs),
        signatures={
            key: Signature(ports(each.inputs), ports(each.outputs))
            for key, each in info.signatures.items()
        },
        parameters=sum(graph.weights.values()) if graph else None,
        macs=graph.total_macs() if graph else None,
        weights=graph.weights if graph else None,
        layers=list(map(_layer, graph.layers)) if graph and layers else None,
        operators=dict(info.operators),
        custom_ops=list(info.custom_ops),
        stateful=info.stateful,
        edge_tpu=info.edge_tpu,
        cpu_operators=dict(info.cpu_operators),
        labels=[
            LabelFile(name, len(labels), labels.first(_FIRST_LABELS))
            for name, labels in file.labels.files.items()
        ],
        warnings=file.labels.warnings,
    )


def _layer(layer: Layer) -> LayerFacts:
    inputs, outputs = ([each.shape for each in side] for side in (layer.inputs, layer.outputs))
    return LayerFacts(layer.name, layer.operator, inputs, outputs, layer.macs)


def _port(info: TensorInfo, normalization: Normalization | None) -> Port:
    return Port(
        name=info.name,
        signature_name=info.signature_name,
        shape=info.shape,
        dtype=str(info.dtype),
        scale=info.scale,
        zero_point=info.zero_point,
        normalization=normalization,
    )
