"""A model file, how to load it, and what to feed it: all that `bench` and `run` start from."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from packcall._data._images import Normalization
from packcall._data._inputs import Input, check_files, load_inputs, random_inputs
from packcall._metadata import Metadata
from packcall._result import InputFacts, ModelFacts
from packcall.ffi import Device
from packcall.runtime import _formats, _model, _targets, tflite
from packcall.runtime._model._tensors import positions


class ModelFile:
    """A model on this machine. A bad one is refused here, before any board is asked for."""

    def __init__(self, source: _model.Source) -> None:
        self.source = _formats.read(source)
        self.content = self.source.content
        self.info = tflite.inspect(self.source)
        self.metadata = Metadata(self.content)
        digest = hashlib.sha256(self.content).hexdigest()
        self.facts = ModelFacts(Path(self.source.name).name, len(self.content), digest)


@dataclass(frozen=True)
class Job:
    """`input_files` are as for `load_inputs`. Without any, the inputs are random."""

    file: ModelFile
    input_files: Sequence[str] = ()
    normalization: Normalization | None = None
    threads: int = 1
    engine: str = "auto"
    signature: str | None = None
    shapes: Mapping[int | str, tuple[int, ...]] = field(default_factory=dict)
    target: str = "cpu"
    delegate: str | None = None
    delegate_options: Mapping[str, object] = field(default_factory=dict)

    @property
    def request(self) -> _targets.Target:
        return _targets.parse(self.target, self.delegate, self.delegate_options)

    def check_files(self, output: str | None = None) -> None:
        """Refuse a model for another target, or missing inputs, before a board is taken."""
        info = self.file.info
        self.request.check_model(self.file.source.name, info)
        ports = info if self.signature is None else info.signatures.get(self.signature)
        if ports and self.input_files:
            check_files(ports.inputs, self.input_files, output)

    def check(self) -> None:
        """Refuse all that can be seen to be wrong without a board. This reads the input files."""
        info = self.file.info
        ports = info if self.signature is None else info.signatures.get(self.signature)
        if ports is None:
            keys = ", ".join(map(repr, info.signatures)) or "none"
            raise ValueError(f"the model has no signature {self.signature!r}. It has {keys}.")
        for key in self.shapes:
            if key not in (*range(len(ports.inputs)), *positions(ports.inputs)):
                listed = ", ".join(map(str, ports.inputs))
                raise ValueError(f"the model has no input {key!r}. Its inputs are {listed}.")
        self.check_files()
        known = all(
            -1 not in port.shape and not isinstance(port.dtype, str) for port in ports.inputs
        )
        if self.input_files and known and not self.shapes:
            self._read_inputs(ports.inputs)

    def create(self, dev: Device) -> tflite.Model:
        """The model alone, without values for its inputs."""
        return tflite.create(
            self.file.source,
            dev,
            self.target,
            num_threads=self.threads,
            engine=self.engine,
            signature=self.signature,
            shapes=self.shapes,
            delegate=self.delegate,
            delegate_options=self.delegate_options,
        )

    def load(self, dev: Device) -> Loaded:
        model = self.create(dev)
        if not self.input_files:
            return Loaded(self, model, random_inputs(model.inputs))
        return Loaded(self, model, self._read_inputs(model.inputs))

    def _read_inputs(self, infos: Sequence[tflite.TensorInfo]) -> list[Input]:
        stated = self.file.metadata.normalizations
        return load_inputs(infos, self.input_files, self.normalization, stated)


class Loaded(NamedTuple):
    """A job on a device, with a value for each input. The model has not run yet."""

    job: Job
    model: tflite.Model
    inputs: list[Input]

    def doubts(self) -> list[str]:
        """The reasons, if any, to think that a file is not what the user meant."""
        doubts = [*self.job.file.metadata.doubts(), *(each.doubt for each in self.inputs)]
        return list(dict.fromkeys(filter(None, doubts)))

    def input_facts(self) -> list[InputFacts]:
        return [
            InputFacts(
                info.name, info.signature_name, each.array.shape, each.array.dtype.name, each.source
            )
            for info, each in zip(self.model.inputs, self.inputs)
        ]
