"""A job: a model, its inputs and its options. As a `Workload`, it is on its way to a device."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from packcall import _heads, runtime
from packcall._arguments import UsageError, flag
from packcall._data._arrays import holds_strings
from packcall._data._given import RAW_SUFFIXES, Givens, files_of, suffix_of, values_of
from packcall._data._images import layout_of
from packcall._data._inputs import Feeder, Input, first_picture
from packcall._data._labels import read_labels
from packcall._heads._head import Evidence, Head
from packcall._model import ModelFile
from packcall._options import Load, Meaning, Preprocess, Scoring, Timing
from packcall._options._declaring import changed, map_paths, parse, paths_in
from packcall._places import Place
from packcall._recipe._sources import Statements, with_stand_in
from packcall.ffi import Device
from packcall.results._document import InputFacts, Recipe, plain
from packcall.runtime import TensorInfo, _formats
from packcall.runtime._model import Signature, positions
from packcall.runtime._model._graph import Graph


@dataclass(frozen=True)
class Job:
    """Making one opens no file, so a batch of jobs is cheap to hold and to send."""

    model: Any  # A path, or the model's bytes.
    inputs: Any = ()
    load: Load = field(default_factory=Load)
    preprocess: Preprocess = field(default_factory=Preprocess)
    meaning: Meaning = field(default_factory=Meaning)
    timing: Timing = field(default_factory=Timing)
    scoring: Scoring = field(default_factory=Scoring)

    @classmethod
    def of(
        cls, model: Any, inputs: Any, keywords: Mapping[str, Any], place: Place | None = None
    ) -> Job:
        """Make a job from those of a verb's keywords that belong in one."""
        load = parse(Load, keywords)
        if place and load.delegate:
            load = dataclasses.replace(load, delegate=place.library(load.delegate))
        groups = (parse(each, keywords) for each in (Preprocess, Meaning, Timing, Scoring))
        return cls(model, inputs, load, *groups)  # type: ignore[arg-type]

    def __post_init__(self) -> None:
        _heads.check_name(self.preprocess.head)
        if self.timing.profile and self.load.engine == "interpreter":
            raise UsageError("a profile needs the native engine, not the interpreter")
        if self.timing.profile and not self.load.processor.on_cpu:
            raise UsageError(
                "a profile cannot see inside an Edge TPU or another delegate, or a GPU"
            )

    def check_for_timing(self) -> Job:
        """Refuse options that would have no effect on a job that is timed."""
        if not (self.inputs or self.scoring.data):
            for name in changed(self.preprocess):
                raise UsageError(f"{flag(name)} applies only to an image or other INPUT")
        for name in () if self.scoring.data else changed(self.meaning, self.scoring):
            raise UsageError(f"{flag(name)} applies only with --data")
        return self

    def options(self) -> dict[str, Any]:
        """Return the options that are not at their default, with any files among the inputs."""
        groups = self.load, self.preprocess, self.meaning, self.timing, self.scoring
        are_files = self.inputs and all(isinstance(x, (str, Path)) for x in values_of(self.inputs))
        return {**changed(*groups), **({"input": self.inputs} if are_files else {})}

    def recorded_options(self) -> dict[str, Any]:
        """Return the options as a row records them, with each file's name and not its folder."""
        options = map_paths(self.options(), lambda path: path.name)
        if self.timing.beside:
            options["beside"] = [
                [x if isinstance(x, str) else "bytes", y] for x, y in options["beside"]
            ]
        if isinstance(given := options.get("input"), (list, tuple)):
            options["input"] = list(map(os.path.basename, given))
        if self.load.delegate_option:
            options["delegate_option"] = dict(self.load.processor.options)
        if self.load.shape:
            options["shape"] = {str(key): sizes for key, sizes in self.load.shape.items()}
        recorded: dict[str, Any] = plain(options)
        return recorded


class Workload:
    """A job whose files have been read, and that needs only a device.

    Attributes:
        ports: The inputs and outputs as the file declares them, with the job's shapes put in.
        recipes: For each input that could take a picture, all that is stated of its recipe.
    """

    def __init__(self, job: Job) -> None:
        self.job, self.file = job, ModelFile(job.model)
        ports = self._declared_ports()
        self._shapes = self._shapes_of(ports.inputs)
        inputs = (
            each._replace(shape=self._shapes[i], dynamic_axes=()) if i in self._shapes else each
            for i, each in enumerate(ports.inputs)
        )
        self.ports = Signature(tuple(inputs), ports.outputs)
        self.statements = Statements(self.file, job.preprocess, self.ports.inputs)
        self.recipes = self.statements.recipes(self.ports.inputs)
        given = job.meaning.labels
        self.labels = self.statements.labels if given is None else read_labels(given)
        self._pipes: dict[str, bytes] = {}
        self._last: tuple[object, list[Input]] | None = None

    def _declared_ports(self) -> Signature:
        key, info = self.job.load.signature, self.file.info
        if (ports := info if key is None else info.signatures.get(key)) is None:
            keys = ", ".join(map(repr, info.signatures)) or "none"
            raise ValueError(f"{self.file.facts.name} has no signature {key!r}. It has {keys}.")
        return Signature(ports.inputs, ports.outputs)

    def _shapes_of(self, inputs: Sequence[TensorInfo]) -> dict[Any, tuple[int, ...]]:
        """Return the shapes that --shape gives, by position. It names inputs, or named sizes."""
        known: dict[Any, int] = {**{i: i for i in range(len(inputs))}, **positions(inputs)}
        axes = [self.file.info.dimension_names.get(each.name, ()) for each in inputs]
        names = [*dict.fromkeys(name for each in axes for name in each if name)]
        shapes, sizes = {}, {}
        for key, shape in self.job.load.shape.items():
            if key in known:
                shapes[known[key]] = shape
            elif key in names and len(shape) == 1:
                sizes[key] = shape[0]
            else:
                named = f" Its named sizes are {', '.join(names)}." if names else ""
                listed = ", ".join(map(str, inputs))
                raise ValueError(f"the model has no input {key!r}. Its inputs are {listed}.{named}")
        for i, (info, own) in enumerate(zip(inputs, axes)):
            if i not in shapes and sizes.keys() & {*own}:
                # A first axis that is not set is a batch.
                first, *rest = (sizes.get(name, size) for name, size in zip(own, info.shape))
                for name in (name for name, size in zip(own[1:], rest) if size < 0):
                    raise ValueError(f"input {info} needs --shape {name or info.name}=SIZE too")
                shapes[i] = abs(first), *rest
        return shapes

    def checked(self) -> Workload:
        """Refuse a model that does not suit its target."""
        self.job.load.processor.check_model(self.file.source.name, self.file.info)
        return self

    def check_inputs(self, given: Givens) -> None:
        """Read a run's inputs, if their sizes are known, before any wait for a board."""
        infos = self.ports.inputs
        files_of(given, infos)
        # A dynamic batch takes its stored size. That is 1 but for a rare model, whose raw files
        # would be refused here.
        sized = [
            info._replace(shape=(*map(abs, info.shape[:1]), *info.shape[1:])) for info in infos
        ]
        has_raw = any(suffix_of(each) in RAW_SUFFIXES for each in values_of(given))
        are_known = all(holds_strings(x) or not isinstance(x.dtype, str) for x in infos)
        is_sure = are_known and (sized == list(infos) or not has_raw)
        if given and is_sure and not any(-1 in each.shape for each in sized):
            self.inputs_for(sized, given)

    def files(self) -> list[Path]:
        """Return the files that the job reads, but for those of its inputs and its data."""
        return [*self.file.files(), *self.statements.files, *paths_in(self.job.options())]

    def needs_no_recipe(self) -> Workload:
        """Fill what is open with a stand-in, for work that does not read the model's answers."""
        infos = {each.name: each for each in self.ports.inputs}
        self.recipes = {name: with_stand_in(x, infos[name]) for name, x in self.recipes.items()}
        return self

    def feeder(self, infos: Sequence[TensorInfo], **more: Any) -> Feeder:
        usual = {"recipes": self.recipes, "picture_flags": self.statements.picture_flags}
        return Feeder(infos, raw=self.job.preprocess.raw, **{**usual, **more})

    def inputs_for(self, infos: Sequence[TensorInfo], given: Givens) -> list[Input]:
        """Return the inputs of a single run, or random ones. What was read last is kept."""
        feeder, key = self.feeder(infos, pipes=self._pipes), (id(given), [x[1:3] for x in infos])
        if not given:
            self.check_named_sizes(list(map(feeder.at_picture_size, infos)))
            return feeder.random()
        if not (self._last and self._last[0] == key):
            self._last = key, feeder.load(given)
        return self._last[1]

    def check_named_sizes(self, infos: Sequence[TensorInfo]) -> None:
        """Ask for each named size once, however many inputs lack it."""
        axes = (zip(self.file.info.dimension_names.get(x.name, ()), x.shape) for x in infos)
        names = dict.fromkeys(name for each in axes for name, size in each if size < 0)
        if names and all(names):
            flags = " ".join(f"--shape {name}=SIZE" for name in names)
            raise ValueError(
                f"the model's inputs have no size of their own. Choose it with {flags}."
            )

    def graph(self, purpose: str) -> Graph:
        graph = _formats.graph(self.file.source, self.job.load.signature, needed=True)
        if not graph or self.file.info.edge_tpu:
            raise ValueError(f"{purpose} cannot see inside {self.file.facts.name}: it is compiled")
        return graph

    def create(self, dev: Device, extra_outputs: Sequence[str] = ()) -> runtime.Model:
        """Load the model on a device."""
        options = dict(vars(self.job.load))
        options["delegate_options"] = options.pop("delegate_option")
        del options["shape"]
        create = functools.partial(runtime.load, shapes=self._shapes, extra_outputs=extra_outputs)
        return create(self.file.source, dev, **options)

    def evidence(
        self, outputs: Sequence[TensorInfo], arrays: Sequence[Any], inputs: Sequence[Input]
    ) -> Evidence:
        """Gather what may tell the model's head, after a run on `inputs` gave `arrays`."""
        shapes = (each.shape for each in inputs if each.frame or len(each.shape) == 4)
        return Evidence(
            outputs,
            arrays,
            picture=next(filter(None, map(layout_of, shapes)), None),
            metadata=self.file.metadata,
            packed=self.file.labels,
            stated=self.statements.properties,
            makers_labels=self.statements.maker.labels,
            labels=self.labels,
            task=self.job.meaning.task,
            head=self.statements.head[0],
        )

    def recipe_of(self, inputs: Sequence[Input], head: Head | None = None) -> Recipe | None:
        """Return the whole recipe of a run, if it had a picture."""
        if not ((picture := first_picture(inputs)) and (recipe := picture.recipe)):
            return None
        if not head:
            return recipe
        source = "trial" if recipe.sources["head"] == "trial" else self.statements.head[1]
        sources = {**recipe.sources, "head": source}
        return replace(recipe, head=head.name, classes=head.class_count or None, sources=sources)

    def warnings(self, inputs: Sequence[Input]) -> list[str]:
        """Return the reasons, if any, to think that a file is not what the user meant."""
        found = [*self.file.labels.warnings, *(each.warning for each in inputs)]
        found += self.statements.warnings if first_picture(inputs) else []
        return list(dict.fromkeys(filter(None, found)))


def input_facts(infos: Sequence[TensorInfo], inputs: Sequence[Input]) -> list[InputFacts]:
    return [
        InputFacts(info.name, info.signature_name, each.shape, str(info.dtype), each.source)
        for info, each in zip(infos, inputs)
    ]
