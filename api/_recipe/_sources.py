"""Settling a recipe from all that states a part of it. The first source that has a field gives it.

The sources are, in order: flags, a recipe file, the model itself, and its maker's files beside it.
What none of them states has the source "default", and is left for a trial. The mean and the std
have no default.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from packcall._arguments import flag
from packcall._data._arrays import real_range
from packcall._data._encoding import fed_normalization, holds, implied_normalization
from packcall._data._images import layout_of
from packcall._data._labels import read_labels
from packcall._model import ModelFile
from packcall._options import Preprocess
from packcall._options._declaring import changed
from packcall._recipe import _file, _makers
from packcall.results._document import Recipe
from packcall.runtime import TensorInfo
from packcall.runtime._model._metadata import Normalization

Fields = Mapping[str, Any]

PRESETS: dict[str, Fields] = {
    "imagenet": {"mean": (123.675, 116.28, 103.53), "std": (58.395, 57.12, 57.375), "bgr": False},
    "signed": {"mean": (127.5,), "std": (127.5,), "bgr": False},
    "unit": {"mean": (0.0,), "std": (255.0,), "bgr": False},
    "raw": {"mean": (0.0,), "std": (1.0,), "bgr": False},
    "caffe": {"mean": (103.939, 116.779, 123.68), "std": (1.0,), "bgr": True},
}
#: The fields that an option of the same name may state. A recipe's others follow from the model.
STATED = [each for each in Recipe.__struct_fields__ if each in vars(Preprocess())]

_RANGE_SLACK = 0.05  # Calibration finds nearly all of a preset's range.


class Statements:
    """All that is stated of one model, by the user and by the files.

    Attributes:
        properties: What its exporter or its maker wrote, such as `task`.
        labels: The names in its recipe file, if any.
        picture_flags: The user's flags that only a picture has a use for.
        files: Those that were read.
    """

    def __init__(self, model: ModelFile, options: Preprocess, inputs: Sequence[TensorInfo]) -> None:
        self._model = model
        path = options.recipe or next(iter(_file.beside(model.path)), None)
        saved = _file.read(path) if path else _file.Saved(Preprocess())
        self.warnings: list[str] = []
        if saved.sha256 and not options.recipe and saved.sha256 != model.facts.sha256:
            saved = _file.Saved(Preprocess())
            self.warnings.append(
                f"{path} was saved for another version of the model, so it was not used. Run "
                "`packcall recipe` again or, if it still holds, delete its sha256 line."
            )
        self.maker = _makers.read(model, inputs)
        self.properties = {**self.maker.properties, **model.metadata.properties}
        self.labels = read_labels(saved.labels, str(path)) if saved.labels else None
        self.picture_flags = [
            flag(x) for x in changed(options) if x not in ("head", "raw", "recipe")
        ]
        self.files = [*filter(None, [path, options.like]), *self.maker.files]
        self._given = [
            ("flag", _fields(options)),
            ("flag", _like(ModelFile(options.like)) if options.like else {}),
            ("file", {**_fields(saved.options), "size": saved.size}),
        ]

    @property
    def head(self) -> tuple[str | None, str]:
        """The head that was asked for, if any, and the source of the one that will be found."""
        for source, fields in self._given:
            if fields.get("head"):
                return fields["head"], source
        if self._model.metadata.detectors or "names" in self._model.metadata.properties:
            return None, "model"
        return None, "maker" if self.maker.properties else "shape"

    def recipes(self, inputs: Sequence[TensorInfo]) -> dict[str, Recipe]:
        """Return a recipe for each input that could take a picture, by its name."""
        able = (x for x in inputs if layout_of(x.shape) and not isinstance(x.dtype, str))
        return {each.name: self._recipe(each) for each in able}

    def _recipe(self, info: TensorInfo) -> Recipe:
        layout = layout_of(info.shape)
        assert layout
        sources = [
            *self._given,
            ("model", self._stated_by_model(info)),
            ("maker", self.maker.fields),
        ]
        sizes = (fields.get("size") for _, fields in sources)
        is_dynamic = min(layout.width, layout.height) < 0
        recipe = Recipe(
            size=next(filter(None, sizes), None) if is_dynamic else (layout.width, layout.height),
            layout="NCHW" if layout.channels_first else "NHWC",
            sources=dict.fromkeys(STATED, "default"),
        )
        for source, fields in reversed(sources):
            recipe = with_fields(recipe, fields, source, layout.channels)
        return recipe

    def _stated_by_model(self, info: TensorInfo) -> Fields:
        """An input's type and range speak only if the metadata does not, or cannot be right."""
        fields = dict(_makers.of_ultralytics(self._model.metadata.properties, self._model.info))
        if stated := self._model.metadata.normalizations.get(info.name):
            fields |= {"mean": stated.mean, "std": stated.std, "bgr": False}
        if info.dtype.kind in "iu" and not info.scale:
            return {**fields, "mean": (128.0 if info.dtype == "int8" else 0.0,), "std": (1.0,)}
        if not info.scale:
            return fields
        if "mean" in fields and not holds(
            info, stated := Normalization(fields["mean"], fields["std"])
        ):
            self.warnings.append(
                f"The model's metadata asks for {stated}, which input {info} cannot hold, so it "
                "was set aside."
            )
            del fields["mean"], fields["std"]
        return {**_preset_by_range(info), **fields}


def with_fields(recipe: Recipe, fields: Fields, source: str, channels: int = 1) -> Recipe:
    """Return a recipe in which a source has stated some fields."""
    stated = {name: fields[name] for name in STATED if fields.get(name) is not None}
    if stated.get("resize", "crop") != "crop":
        stated["crop"] = 1.0
    elif "crop" in stated:
        stated["resize"] = "crop"
    for name in stated.keys() & {"mean", "std"}:
        stated[name] = tuple(stated[name]) * (channels if len(stated[name]) == 1 else 1)
    return replace(recipe, **stated, sources={**recipe.sources, **dict.fromkeys(stated, source)})


def with_stand_in(recipe: Recipe, info: TensorInfo) -> Recipe:
    """Give an open recipe a mean and std that fit the input, for work that reads no answer."""
    usual = vars(implied_normalization(info)) if info.scale else PRESETS["signed"]
    missing = {name: usual[name] for name in ("mean", "std") if getattr(recipe, name) is None}
    return with_fields(recipe, missing, "default", channels_of(info))


def channels_of(info: TensorInfo) -> int:
    return layout.channels if (layout := layout_of(info.shape)) else 1


def is_open(recipe: Recipe, field: str) -> bool:
    return recipe.sources[field] == "default"


def stated_in(recipe: Recipe, info: TensorInfo) -> dict[str, Any]:
    """Return the fields of a recipe that are not open, for another model to borrow."""
    fields = {x: getattr(recipe, x) for x in STATED if x != "head" and not is_open(recipe, x)}
    if fed := fed_normalization(info, recipe):
        fields |= vars(fed)
    return fields


def files_beside(model: Path) -> list[Path]:
    """Return the files that may state a part of a model's recipe."""
    return [*_file.beside(model), *_makers.beside(model)]


def _fields(options: Preprocess) -> Fields:
    """A mean that is given says too that the channels are in their usual order."""
    usual = PRESETS[options.preset] if options.preset else {"bgr": False} if options.mean else {}
    return {**usual, **changed(options)}


def _like(twin: ModelFile) -> Fields:
    """Take another model's recipe. If it has none, pixels span a quantised input's range."""
    first = twin.info.inputs[0]
    recipe = Statements(twin, Preprocess(), [first]).recipes([first]).get(first.name)
    if not (recipe and (first.scale or (recipe.mean and first.dtype.kind == "f"))):
        raise ValueError(f"--like: {twin.facts.name} neither states a mean nor is quantised")
    return stated_in(with_stand_in(recipe, first), first)


def _preset_by_range(info: TensorInfo) -> Fields:
    """Return the mean and the std of the one preset whose range is that of a quantised input."""
    (low, high), found = real_range(info), []
    for each in PRESETS.values():
        channels = max(len(each["mean"]), len(each["std"]))
        ends = Normalization(each["mean"], each["std"]).apply(np.repeat([[0], [255]], channels, 1))
        is_near = max(abs(ends.min() - low), abs(ends.max() - high)) < _RANGE_SLACK * np.ptp(ends)
        if is_near and channels in (1, channels_of(info)):
            found.append({**each, "bgr": each["bgr"] or None})
    return found[0] if len(found) == 1 else {}
