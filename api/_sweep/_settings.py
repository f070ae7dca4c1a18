"""A sweep's TOML file, whose keys are the keywords of `sweep`."""

from __future__ import annotations

import contextlib
import difflib
import glob
import os
import re
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from packcall._arguments import UsageError, as_list, floats, usage
from packcall._data._given import is_made

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_FILES = "results", "csv", "report", "credentials"
_PATHS = *_FILES, "model", "input", "beside", "data", "labels", "like"
_COUNTS = "runs", "warmup", "priority", "retries", "streams", "limit", "label_offset"
_WHOLE = *_COUNTS, "threads", "cpus", "label_column"
_AMOUNTS = "max_secs", "max_wait", "session_timeout", "duration", "rate"
_NUMBERS = *_AMOUNTS, "mean", "std", "min", "max_latency", "max_memory", "max_size"
_SWITCHES = "each_board", "retry_failed", "profile", "wait_for_key", "json", "xnnpack", "bgr"
_TABLES = "input", "shape", "delegate_option", "min"  # Their flags take NAME=VALUE.
_PLURALS = "model", "input", "board", "target", "shape", "delegate_option"
_LISTS = *_PLURALS, "on", "threads", "mean", "std", "cpus", "beside", "min"
_SYNONYMS = {"thread": "threads", "key": "on", "keys": "on", "for": "for_"}
_ADVICE = "Text goes in straight quotes, and a \\ only in single ones: models = ['a.tflite']"


def read_settings(
    path: str, keywords: Collection[str], by_model: Collection[str]
) -> dict[str, Any]:
    """Return the values by keyword, with "model" for the models. Paths start from the file."""
    return _read(_load(path), path, os.path.dirname(path), ["model", *keywords], by_model)


def read_overrides(value: Any, keywords: Collection[str]) -> list[tuple[str, dict[str, Any]]]:
    """Read `for_`: a dict of keywords by model, or texts of the form MODEL:KEY=VALUE."""
    if isinstance(value, Mapping):
        return list(value.items())
    tables: dict[str, dict[str, Any]] = {}
    for text in as_list(value):
        if not (match := re.fullmatch(r"(.+?):(?:--)?([\w-]+)=(.*)", text)):
            raise UsageError(f"--for {text!r} is not MODEL:KEY=VALUE, such as a.tflite:mean=0")
        model, key, setting = match[1], _key("--for", match[2], list(keywords)), match[3]
        table = tables.setdefault(model, {})
        if key in _SWITCHES:
            table[key] = {"true": True, "false": False}.get(setting.lower(), setting)
        else:
            table[key] = [*table.get(key, ()), setting] if key in _LISTS else setting
    return [(model, _read(each, "--for", "", list(keywords))) for model, each in tables.items()]


def _read(
    table: dict[str, Any], where: str, folder: str, known: list[str], by_model: Collection[str] = ()
) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    spelt: dict[str, str] = {}
    for written, value in table.items():
        key = _key(where, written, known)
        if spelt.setdefault(key, written) != written:
            raise UsageError(f"{where}: {spelt[key]!r} and {written!r} are one setting")
        if key != "for_":
            with usage(f"{where}: {written}"):
                settings[key] = _value(key, value, folder)
        elif isinstance(value, dict) and all(map(_is_flat_table, value.values())):
            settings[key] = {
                model: _read(own, f"{where}: for {model}", folder, list(by_model))
                for model, own in value.items()
            }
        else:
            raise UsageError(
                f'{where}: a model\'s own settings go under [for."a.tflite"], in quotes'
            )
    return settings


def _is_flat_table(value: Any) -> bool:
    """[for.a.tflite] would be a table `tflite` inside a table `a`."""
    inner = (
        [key for key in value if isinstance(value[key], dict)] if isinstance(value, dict) else [""]
    )
    return all(key.replace("-", "_").removesuffix("s") in _TABLES for key in inner)


def _load(path: str) -> dict[str, Any]:
    try:
        text = Path(path).read_text("utf-8-sig")
        document: dict[str, Any] = tomllib.loads(text)
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8 text, as TOML must be. Save it so.") from None
    except tomllib.TOMLDecodeError as error:
        at = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(at[1]) - 1][:100] if at else ""  # Its repr shows odd spaces.
        shown = f": {line!r}" if line else ""
        raise UsageError(f"{path} is not TOML: {error}{shown}. {_ADVICE}") from None
    if list(document) == ["sweep"] and isinstance(document["sweep"], dict):
        return document["sweep"]
    return document


def _key(path: str, written: str, known: list[str]) -> str:
    key = written.strip().lower().replace("-", "_")
    key = key[:-1] if key.endswith("s") and key[:-1] in _PLURALS else _SYNONYMS.get(key, key)
    if key in known:
        return key
    names = [each.rstrip("_") + "s" * (each in _PLURALS) for each in known]
    close = difflib.get_close_matches(written.lower(), names, 1)
    hint = f"Did you mean {close[0]!r}?" if close else f"The keys are {', '.join(names)}."
    raise UsageError(f"{path}: unknown key {written!r}. {hint}")


def _value(key: str, value: Any, folder: str) -> Any:
    if key in _SWITCHES:
        if not isinstance(value, bool):
            raise ValueError(f"expected true or false, without quotes, not {value!r}")
        return value
    if key not in _LISTS:
        return _item(key, value, folder)
    if key in _TABLES and isinstance(value, dict):
        return [f"{name}={_item(key, each, folder)}" for name, each in value.items()]
    values = value if isinstance(value, list) else [value]
    if not values and key not in _TABLES:
        raise ValueError("the list is empty")
    if key == "shape" and values and all(type(each) is int for each in values):
        values = [values]
    if key == "input":
        return [_input(each, folder) for each in values]
    items = [_item(key, each, folder) for each in values]
    if key in ("mean", "std"):
        return floats(",".join(map(str, items)))
    return (
        [match for each in items for match in _matches(each, folder)] if key == "model" else items
    )


def _item(key: str, value: Any, folder: str) -> Any:
    kind = (
        "a whole number" if key in _WHOLE else "a number" if key in _NUMBERS else "text in quotes"
    )
    if isinstance(value, str):
        if key == "input" and is_made(value):
            return value
        if key in _PATHS or (key == "delegate" and value.startswith(("./", "../"))):
            return _path(value, folder)
        if key not in (*_COUNTS, *_AMOUNTS):
            return value.strip()
        with contextlib.suppress(ValueError):
            return int(value) if key in _WHOLE else float(value)
    elif key == "shape" and isinstance(value, list):
        return ",".join(map(str, value))
    elif key == "delegate_option" and isinstance(value, (int, float)):
        return str(value)
    elif type(value) in ((int, float) if key in _NUMBERS else (int,) if key in _WHOLE else ()):
        return value
    nested: dict[type, str] = {dict: "a table", list: "a list"}
    raise ValueError(f"expected {kind}, not {nested.get(type(value), str(value).lower())}")


def _path(text: str, folder: str) -> str:
    if not text.strip():
        raise ValueError("the path is empty")
    path = os.path.join(folder, os.path.expanduser(text))
    return path if os.path.lexists(path) else path.replace("\\", "/")  # As typed on Windows.


def _input(value: Any, folder: str) -> str:
    path: str = _item("input", value, folder)
    name, equals, rest = value.partition("=")
    return f"{name}={_item('input', rest, folder)}" if equals and not os.path.exists(path) else path


def _matches(path: str, folder: str) -> list[str]:
    """No shell has seen the file, so its patterns are expanded here."""
    if os.path.exists(path):
        return [path]
    pattern = glob.escape(folder) + path[len(folder) :] if path.startswith(folder) else path
    if matches := sorted(glob.glob(pattern, recursive=True)):
        return matches
    raise ValueError(f"no file matches {path!r}")
