"""What all results share.

Field names are the keys of the commands' JSON, which other programs read and store. A new field
needs a default, so that stored results still load. Raise SCHEMA_VERSION to rename or remove a
field, or to change its meaning. msgspec evaluates the annotations, on Python 3.9 too, so the
fields of this package say `Optional`. What has no place in JSON, such as an array, is a plain
attribute and not a field.
"""

from __future__ import annotations

import importlib
import math
from collections.abc import Collection
from typing import Any, Optional

import msgspec

from packcall.rpc._text import encodable
from packcall.runtime._formats import FIRST_FORMAT

SCHEMA_VERSION = 1


def render() -> Any:
    """Return the package that shows results. It lies above this one, and so is found late."""
    return importlib.import_module("packcall._render")


class Result:
    """What a verb returns. `repr` sums it up, and `print` or a notebook shows all of it."""

    __slots__ = ()

    def to_dict(self) -> dict[str, Any]:
        """Return the document that the command prints with --json."""
        document: dict[str, Any] = plain(self)
        return document

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {render().one_line(self)}>"

    def __str__(self) -> str:
        return str(render().as_text(self))

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        return str(render().as_html(self))


class Document(Result, msgspec.Struct, kw_only=True, dict=True):
    """A result whose fields are its JSON keys."""

    schema_version: int = SCHEMA_VERSION


class Builds(msgspec.Struct):
    """The version of packcall at each end, with a digest of its source."""

    client: str
    board: str


class ModelFacts(msgspec.Struct):
    name: str
    size_bytes: int
    sha256: str  # The hash and the size both include any external weights.
    format: str = FIRST_FORMAT  # It is "" for a file that is no model.


class InputFacts(msgspec.Struct):
    name: str
    signature_name: str
    shape: tuple[int, ...]
    dtype: str
    source: str


class Recipe(msgspec.Struct, frozen=True, kw_only=True):
    """All that is needed to feed a model a picture, and to read its outputs.

    The picture is resized, and its channels are put in order. Each pixel, from 0 to 255, then
    becomes `(pixel - mean) / std`, which is quantised if the input is.
    """

    size: Optional[tuple[int, int]] = None  # The input's width and height.
    layout: Optional[str] = None  # It is "NHWC" or "NCHW".
    resize: str = "stretch"  # It is "stretch", "crop" or "letterbox".
    crop: float = 1.0  # The share of the picture's shorter side that a crop keeps.
    filter: str = "lanczos"
    bgr: bool = False
    mean: Optional[tuple[float, ...]] = None  # One for each of the input's channels.
    std: Optional[tuple[float, ...]] = None
    head: Optional[str] = None  # The layout of the outputs, if one is known.
    classes: Optional[int] = None
    sources: dict[str, str] = {}  # Each field's source, such as "flag", "model" or "trial".


def worst_outcome(outcomes: Collection[str]) -> str:
    """Return the outcome of a gate whose parts had these outcomes."""
    return next((x for x in ("failed", "incomplete", "undecided") if x in outcomes), "passed")


def plain(value: object) -> Any:
    """Return the value as strict JSON would give it back.

    NaN and infinity are None, and the bytes of a file's name that are not UTF-8 are spelled out.
    """
    return _strict(msgspec.to_builtins(value))


def _strict(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {_strict(key): _strict(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_strict(item) for item in value]
    return encodable(value) if isinstance(value, str) else value
