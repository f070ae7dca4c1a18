"""A sweep's TOML file and its --for, whose keys are the keywords of `sweep`."""

from __future__ import annotations

import difflib
import glob
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from packcall._arguments import UsageError, as_list, usage
from packcall._data._documents import read_toml
from packcall._options import OF_A_MODEL, SWEEP
from packcall._options import _kinds as kinds
from packcall._options._declaring import Option, Options, map_paths, paths_in

_SYNONYMS = {"thread": "threads", "key": "on", "keys": "on", "for": "for_"}
_IN_A_FILE = {
    **SWEEP,
    "model": Option(kinds.unchecked("", "", repeats=True), ""),
    "json": Option(kinds.SWITCH, ""),
}


def read_settings(path: str) -> dict[str, Any]:
    """Return the values by keyword, with "model" for the models. Paths start from the file."""
    document = read_toml(path)
    if list(document) == ["sweep"] and isinstance(document["sweep"], dict):
        document = document["sweep"]
    return _read(document, path, Path(path).parent, _IN_A_FILE)


def read_overrides(value: Any) -> list[tuple[str, dict[str, Any]]]:
    """Read `for_`: a dict of keywords by model, or texts of the form MODEL:KEY=VALUE."""
    if isinstance(value, Mapping):
        return list(value.items())
    tables: dict[str, dict[str, Any]] = {}
    for text in as_list(value):
        if not (match := re.fullmatch(r"(.+?):(?:--)?([\w-]+)=(.*)", text)):
            raise UsageError(f"--for {text!r} is not MODEL:KEY=VALUE, such as a.tflite:mean=0")
        table, key = tables.setdefault(match[1], {}), _key("--for", match[2], OF_A_MODEL)
        with usage(f"--for: {match[2]}"):
            setting = OF_A_MODEL[key].kind.from_text(match[3])
        table[key] = [*table.get(key, ()), setting] if OF_A_MODEL[key].kind.repeats else setting
    return list(tables.items())


def _read(table: dict[str, Any], where: str, folder: Path, options: Options) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    spellings: dict[str, str] = {}
    for written, value in table.items():
        key = _key(where, written, options)
        if spellings.setdefault(key, written) != written:
            raise UsageError(f"{where}: {spellings[key]!r} and {written!r} are one setting")
        if key != "for_":
            try:
                settings[key] = _value(key, options[key].kind, value, folder)
            except (TypeError, ValueError) as error:
                raise UsageError(f"{where}: {written}: {error}") from None
        elif isinstance(value, dict) and all(map(_is_one_models, value.items())):
            settings[key] = {
                x: _read(own, f"{where}: for {x}", folder, OF_A_MODEL) for x, own in value.items()
            }
        else:
            raise UsageError(
                f'{where}: a model\'s own settings go under [for."a.tflite"], in quotes'
            )
    return settings


def _is_one_models(item: tuple[str, Any]) -> bool:
    """[for.a.tflite] would be a table `tflite` inside a table `a`."""
    _, table = item
    inner = (
        [key for key in table if isinstance(table[key], dict)] if isinstance(table, dict) else [""]
    )
    return all(_known(each, OF_A_MODEL) for each in inner)


def _known(written: str, options: Options) -> str | None:
    """Return the option that a key stands for. One that may be repeated may be a plural."""
    key = written.strip().lower().replace("-", "_")
    key = _SYNONYMS.get(key, key)
    is_plural = key[:-1] in options and key.endswith("s") and options[key[:-1]].kind.repeats
    return key if key in options else key[:-1] if is_plural else None


def _key(where: str, written: str, options: Options) -> str:
    if key := _known(written, options):
        return key
    names = ["models" if each == "model" else each.rstrip("_") for each in options]
    close = difflib.get_close_matches(written.lower(), names, 1)
    hint = f"Did you mean {close[0]!r}?" if close else f"The keys are {', '.join(names)}."
    raise UsageError(f"{where}: unknown key {written!r}. {hint}")


def _value(key: str, kind: kinds.Kind, value: Any, folder: Path) -> Any:
    """Check a value. One that names files is returned parsed, with their paths from the folder."""
    if value == [] and "=" not in kind.metavar:
        raise ValueError("the list is empty")
    if key == "model":
        return [
            match
            for each in as_list(value)
            for match in _matches(kinds.path("").parse(each), folder)
        ]
    if key == "delegate" and str(value).startswith(("./", "../")):
        return os.path.join(folder, value)
    if key in ("on", "tracker") and not all(isinstance(each, str) for each in as_list(value)):
        raise ValueError(f"must be text in quotes, not {value!r}")
    if isinstance(value, str) and kind is not kinds.SWITCH:
        value = kind.from_text(value.strip())
    parsed = kind.parse(value)
    return map_paths(parsed, lambda path: _from(folder, path)) if paths_in(parsed) else value


def _from(folder: Path, path: Path) -> Path:
    whole = folder / path
    return (
        whole if os.path.lexists(whole) else Path(str(whole).replace("\\", "/"))
    )  # As on Windows.


def _matches(pattern: Path, folder: Path) -> list[str]:
    """No shell has seen the file, so its patterns are expanded here."""
    if (path := _from(folder, pattern)).exists():
        return [str(path)]
    whole = os.path.join(glob.escape(str(folder)), str(pattern).replace("\\", "/"))
    if matches := sorted(glob.glob(whole, recursive=True)):
        return matches
    raise ValueError(f"no file matches {str(path)!r}")
