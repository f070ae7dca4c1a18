"""JSON, YAML and TOML that people and other tools wrote, with limits on what they grow into."""

from __future__ import annotations

import contextlib
import json
import re
import sys
from typing import Any

from packcall._arguments import StrPath, UsageError, usage
from packcall._files import read_text

_MAX_YAML = 2 << 20  # Its parser takes seconds for each MiB.
_MAX_VALUES = 1_000_000


def parse_document(text: str, source: str) -> Any:
    """Parse JSON, or else YAML, whose scalars all stay text. A printed dict or list is YAML."""
    try:
        with contextlib.suppress(json.JSONDecodeError):
            return json.loads(text)
        return _parse_yaml(text, source)
    except RecursionError:
        raise ValueError(f"{source} is nested too deeply to be read") from None


def read_toml(path: StrPath) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    with usage():
        text = read_text(path, _MAX_YAML)
    try:
        document: dict[str, Any] = tomllib.loads(text)
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply to be read") from None
    except tomllib.TOMLDecodeError as error:
        at = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(at[1]) - 1][:100] if at else ""  # Its repr shows odd spaces.
        shown = f": {line!r}" if line else ""
        advice = "Text goes in straight quotes, and a \\ only in single ones: models = ['a.tflite']"
        raise UsageError(f"{path} is not TOML: {error}{shown}. {advice}") from None
    return document


def _parse_yaml(text: str, source: str) -> Any:
    import yaml

    if len(text) > _MAX_YAML:
        raise ValueError(f"{source} is not JSON, and YAML may be at most {_MAX_YAML >> 20} MiB")
    try:
        # Other loaders would take the class `no` for False.
        document = yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        hint = " Indent it with spaces, not tabs." if "\\t" in problem else ""
        kind = "JSON" if source.lower().endswith(".json") else "YAML"
        raise ValueError(f"{source} is malformed {kind}{where}: {problem}.{hint}") from None
    if _count(document, {}) > _MAX_VALUES:
        raise ValueError(f"{source} has aliases that expand to over {_MAX_VALUES:,} values")
    return document


def _count(value: Any, counted: dict[int, int]) -> int:
    """Count the values that a document stands for, in time that grows only with its text."""
    if not isinstance(value, (dict, list)):
        return 1
    if id(value) not in counted:
        items = value.values() if isinstance(value, dict) else value
        counted[id(value)] = 1 + sum(_count(each, counted) for each in items)
    return counted[id(value)]
