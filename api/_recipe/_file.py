"""Recipe files: TOML whose keys are the keywords that prepare a picture, and a model's labels."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from packcall._arguments import UsageError, check_keywords
from packcall._data._documents import parse_document, read_toml
from packcall._files import RECIPE_START, read_text, sha256_of
from packcall._heads._head import Head
from packcall._options import Preprocess
from packcall._options._declaring import options_of, parse
from packcall.results._document import Recipe, plain
from packcall.runtime._atomic import replacing

SUFFIX = ".packcall.toml"
_VERSION = 1
_KEYS = {
    *options_of(Preprocess, but=["recipe", "like"]),
    *Recipe.__struct_fields__,
    *("version", "labels", "sha256", "wrote_model"),
}


class Saved(NamedTuple):
    options: Preprocess
    size: tuple[int, int] | None = None
    labels: Sequence[str] = ()
    sha256: str = ""  # That of the model that it was saved for.
    wrote_model: bool = False  # Whether packcall wrote that model too.


def path_for(model: Path) -> Path:
    return model.with_name(model.name + SUFFIX)


def beside(model: Path | None) -> list[Path]:
    return [path_for(model)] if model and path_for(model).exists() else []


def marks_as_ours(model: Path) -> bool:
    """Return whether the recipe beside a model says that packcall wrote that very model."""
    with contextlib.suppress(OSError, ValueError):
        saved = read(path_for(model))
        return saved.wrote_model and saved.sha256 == sha256_of(model)
    return False


def labels_of(head: Head | None) -> list[str] | None:
    """Return the name of each of a head's classes, if they are known."""
    if not (head and head.naming):
        return None
    return [head.naming.names.get(each, "") for each in range(head.class_count)]


def read(path: Path) -> Saved:
    """Read a recipe file, or the recipe in a result's JSON."""
    is_json = path.suffix.lower() in (".json", ".jsonl")
    document = parse_document(read_text(path), str(path)) if is_json else read_toml(path)
    if is_json and isinstance(document, dict) and "schema_version" in document:
        document = document.get("recipe") and {
            **document["recipe"],
            "labels": document.get("labels"),
        }
    try:
        return _checked(document)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{path} is not a recipe: {error}") from None


def _checked(document: Any) -> Saved:
    if not isinstance(document, dict):
        raise ValueError("it has no table of a mean, a std and the like")
    if document.get("version", _VERSION) != _VERSION:
        raise ValueError(f"its version is {document['version']}. Upgrade packcall.")
    check_keywords("the file", document, _KEYS)
    if document.get("resize", "crop") != "crop" and document.get("crop") == 1:
        del document["crop"]
    size, labels = document.get("size"), document.get("labels") or []
    if size and not (len(size) == 2 and all(type(each) is int and each > 0 for each in size)):
        raise ValueError("size must be a width and a height")
    if not isinstance(labels, list):
        raise ValueError("labels must be a list of names")
    sha256, wrote_model = document.get("sha256", ""), document.get("wrote_model") is True
    return Saved(parse(Preprocess, document), size and tuple(size), labels, sha256, wrote_model)


def write(
    path: Path,
    recipe: Recipe,
    labels: Sequence[str] | None,
    sha256: str = "",
    wrote_model: bool = False,
) -> None:
    """Write a recipe, with the source of each field as a comment.

    One without a layout is of a model that takes no picture, and so states only its head.
    """
    about = " Pixels from 0 to 255 become (pixel - mean) / std." if recipe.layout else ""
    lines = [RECIPE_START + about, f"version = {_VERSION}"]
    fields = plain(recipe) if recipe.layout else {"head": recipe.head}
    marks = {"sha256": sha256 or None, "wrote_model": wrote_model or None}
    for key, value in {**fields, "sources": None, **marks}.items():
        if value is not None and (key != "crop" or recipe.resize == "crop"):
            source = recipe.sources.get(key)
            lines.append(f"{key} = {_toml(value)}" + (f"  # Source: {source}" if source else ""))
    if labels:
        lines += ["labels = [", *(f"    {_toml(each)}," for each in plain(labels)), "]"]
    with replacing(path) as draft:
        draft.write_text("\n".join(lines) + "\n", "utf-8")


def _toml(value: Any) -> str:
    """JSON's values are TOML's, but that TOML escapes one more character."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
