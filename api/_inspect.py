"""All that a model file says of itself, as one document.

Field names are the keys of `packcall inspect --json`, under the same rules as those in `_result`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import msgspec

from packcall._data._images import Normalization
from packcall._result import SCHEMA_VERSION, ModelFacts

if TYPE_CHECKING:
    from packcall._job import ModelFile
    from packcall.runtime.tflite import TensorInfo

_FIRST_LABELS = 3


class Port(msgspec.Struct, omit_defaults=True):
    name: str
    signature_name: str
    shape: tuple[int, ...]  # With -1 for a dynamic size.
    dtype: str
    scale: float
    zero_point: int
    normalization: Normalization | None = None  # What the model's metadata states for images.


class Signature(msgspec.Struct):
    inputs: list[Port]
    outputs: list[Port]


class LabelFile(msgspec.Struct):
    file: str
    count: int
    first: list[str]


class Inspection(msgspec.Struct, kw_only=True):
    schema_version: int = SCHEMA_VERSION
    model: ModelFacts
    description: str  # The converter's.
    about: dict[str, str]  # The author's.
    inputs: list[Port]
    outputs: list[Port]
    signatures: dict[str, Signature]
    operators: dict[str, int]
    custom_ops: list[str]
    stateful: bool
    edge_tpu: bool
    cpu_operators: dict[str, int]
    labels: list[LabelFile]
    warnings: list[str]


def inspect_file(file: ModelFile) -> Inspection:
    info, metadata = file.info, file.metadata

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
        operators=dict(info.operators),
        custom_ops=list(info.custom_ops),
        stateful=info.stateful,
        edge_tpu=info.edge_tpu,
        cpu_operators=dict(info.cpu_operators),
        labels=[
            LabelFile(name, len(labels), labels.first(_FIRST_LABELS))
            for name, labels in metadata.labels.items()
        ],
        warnings=metadata.doubts(),
    )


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
