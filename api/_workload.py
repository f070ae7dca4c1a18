"""A job on its way to a device: its model is read, its inputs are checked, and it is loaded."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from packcall import runtime
from packcall._data._arrays import holds_strings
from packcall._data._given import Givens, any_raw, check_files
from packcall._data._images import implied_normalization, layout_of
from packcall._data._inputs import Input, load_inputs, random_inputs
from packcall._data._labels import Labels, PackedLabels
from packcall._data._preparation import Preparation
from packcall._job import Job
from packcall._tasks._task import Evidence
from packcall.ffi import Device
from packcall.ffi._mapped import sha256
from packcall.results._document import InputFacts, ModelFacts
from packcall.runtime import _formats
from packcall.runtime._model import Signature, Source, positions
from packcall.runtime._model._graph import Graph
from packcall.runtime._model._metadata import Normalization


def _joint_digest(*contents: bytes) -> str:
    digest = hashlib.sha256()
    for content in contents:
        digest.update(content)
    return digest.hexdigest()


class ModelFile:
    """A model on this machine. A bad one is refused here, before any board is asked for."""

    def __init__(self, source: Source) -> None:
        self.source = _formats.read(source, may_map=True)
        content = self.source.content
        self.info = runtime.inspect(self.source)
        self.format = _formats.format_of(content)
        self.metadata = self.format.metadata(content)
        self.labels = PackedLabels(self.metadata)
        name, files = Path(self.source.name).name, [each for _, each in self.source.files]
        digest = _joint_digest(content, *files) if files else sha256(content)
        self.facts = ModelFacts(name, self.source.size, digest, self.format.name)

    def preparations(self, infos: Sequence[runtime.TensorInfo]) -> dict[str, Preparation]:
        """What the model states for each input, by its name."""
        usual = Preparation()
        if task := self.labels.ultralytics_task:
            resize = "crop" if task == "classify" else "letterbox"
            usual = Preparation(Normalization((0,), (255,)), resize)
        stated = self.metadata.normalizations
        return {
            each.name: replace(usual, normalization=stated.get(each.name, usual.normalization))
            for each in infos
        }

    def evidence(
        self,
        outputs: Sequence[runtime.TensorInfo],
        arrays: Sequence[Any] = (),
        inputs: Sequence[Input] = (),
        labels: Labels | None = None,
        task: str | None = None,
    ) -> Evidence:
        """What there is to tell the model's task by, after a run on `inputs` gave `arrays`."""
        image = None
        for each in (x for x in inputs[::-1] if x.frame or x.array.ndim == 4):
            with contextlib.suppress(ValueError):
                layout = layout_of(runtime.TensorInfo("", each.array.shape, each.array.dtype, 0, 0))
                image = layout.width, layout.height
        return Evidence(outputs, arrays, image, self.metadata, self.labels, labels, task)


class Workload:
    """A job whose model has been read, and that needs only a device."""

    def __init__(self, job: Job) -> None:
        self.job, self.file = job, ModelFile(job.model)
        self.asked, self.stated = job._preparation(), self.file.preparations(self.ports().inputs)
        if job.like:
            self._borrow(ModelFile(job.like))
        self.companions: list[Workload] = []
        self.fixed: Sequence[Any] = ()  # The inputs that go with each sample of a data set.
        self._read: tuple[Givens, object, list[Input]] | None = None

    def _borrow(self, twin: ModelFile) -> None:
        """Take what another model states of its first input, or else what its quantisation does."""
        first = twin.info.inputs[0]
        stated = twin.preparations([first])[first.name]
        if not (stated.normalization or (first.scale and first.dtype.itemsize == 1)):
            raise ValueError(f"--like: {twin.facts.name} neither states a mean nor has 8-bit input")
        normalization = stated.normalization or implied_normalization(first)
        self.stated = dict.fromkeys(self.stated, replace(stated, normalization=normalization))

    def ports(self) -> Signature:
        """The inputs and outputs as the file declares them, with the job's shapes put in."""
        job, info = self.job, self.file.info
        ports = info if job.signature is None else info.signatures.get(job.signature)
        if ports is None:
            keys = ", ".join(map(repr, info.signatures)) or "none"
            name = self.file.facts.name
            raise ValueError(f"{name} has no signature {job.signature!r}. It has {keys}.")
        inputs = list(ports.inputs)
        known: dict[Any, int] = {**{i: i for i in range(len(inputs))}, **positions(inputs)}
        for key, shape in job.shapes.items():
            if key not in known:
                listed = ", ".join(map(str, inputs))
                raise ValueError(f"the model has no input {key!r}. Its inputs are {listed}.")
            inputs[known[key]] = inputs[known[key]]._replace(shape=tuple(shape), dynamic_axes=())
        return Signature(tuple(inputs), ports.outputs)

    def checked(
        self, output: str | None = None, given: Givens = (), is_sample: bool = False
    ) -> Workload:
        """Refuse all that can be seen to be wrong without a board. This reads the inputs.

        Those are `given`, or else the job's. One that `is_sample` of many may be unreadable.
        """
        self.job._target().check_model(self.file.source.name, self.file.info)
        infos = self.ports().inputs
        if given := given or self.job.inputs:
            check_files(infos, given, output)
            # A dynamic batch takes its stored size. That is 1 but for a rare model, whose raw
            # files would be refused here.
            sized = [info._replace(shape=tuple(map(abs, info.shape))) for info in infos]
            sure = not is_sample and (sized == list(infos) or not any_raw(given))
            known = all(holds_strings(x) or not isinstance(x.dtype, str) for x in infos)
            if sure and known and not any(-1 in info.shape[1:] for info in infos):
                self.inputs_for(sized, given)
        self.companions = [self._companion(*each) for each in self.job.beside]
        return self

    def _companion(self, model: str | bytes, rate: float | None) -> Workload:
        """Another model has random inputs, and takes this one's target if it is made for that."""
        job = self.job
        other = Workload(Job(model, threads=job.threads, xnnpack=job.xnnpack, rate=rate))
        if other.file.info.edge_tpu == self.file.info.edge_tpu:
            placing = "target", "delegate", "delegate_options"
            other.job = replace(other.job, **{name: getattr(job, name) for name in placing})
        elif other.file.info.edge_tpu:
            other.job = replace(other.job, target="edge_tpu")
        return other.checked()

    def graph(self, purpose: str) -> Graph:
        graph = _formats.graph(self.file.source, self.job.signature, needed=True)
        if not graph or self.file.info.edge_tpu:
            raise ValueError(f"{purpose} cannot see inside {self.file.facts.name}: it is compiled")
        return graph

    def create(self, dev: Device, extra_outputs: Sequence[str] = ()) -> runtime.Model:
        """The model alone, without values for its inputs."""
        names = "target", "threads", "engine", "signature", "shapes", "delegate", "delegate_options"
        options = {name: getattr(self.job, name) for name in (*names, "xnnpack")}
        return runtime.load(self.file.source, dev, extra_outputs=extra_outputs, **options)

    def load(self, dev: Device) -> Loaded:
        model = self.create(dev)
        return Loaded(self.job, self.file, model, self.inputs_for(model.inputs, self.job.inputs))

    def inputs_for(self, infos: Sequence[runtime.TensorInfo], given: Givens) -> list[Input]:
        """What was read last is kept, since a pipe can be read only once."""
        if not given:
            return random_inputs(infos)
        key = [(info.shape, info.dtype) for info in infos]
        if not (self._read and self._read[0] is given and self._read[1] == key):
            self._read = given, key, load_inputs(infos, given, self.asked, self.stated)
        return self._read[2]


class Loaded(NamedTuple):
    """A job on a device, with a value for each input. The model has not run yet."""

    job: Job
    file: ModelFile
    model: runtime.Model
    inputs: list[Input]

    def warnings(self) -> list[str]:
        """The reasons, if any, to think that a file is not what the user meant."""
        found = [*self.file.labels.warnings, *(each.warning for each in self.inputs)]
        return list(dict.fromkeys(filter(None, found)))

    def input_facts(self) -> list[InputFacts]:
        return [
            InputFacts(
                info.name, info.signature_name, each.array.shape, str(info.dtype), each.source
            )
            for info, each in zip(self.model.inputs, self.inputs)
        ]
