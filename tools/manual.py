"""A hook for MkDocs, which fills the reference from the installed package's --help and types."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator
from typing import Any

import click
import msgspec

from packcall import results
from packcall.cli import main

_FIELD = re.compile(r"    (\w+): (.+?)(?: = .*?)?(?:  # (.*))?$")


def on_page_markdown(markdown: str, **_: Any) -> str:
    parts = {"commands": _commands, "results": _results}
    return re.sub(r"<!-- (\w+) -->", lambda found: "\n\n".join(parts[found[1]]()), markdown)


def _commands() -> Iterator[str]:
    root = click.Context(main, info_name="packcall", terminal_width=96, **main.context_settings)
    for name in main.list_commands(root):
        command = main.get_command(root, name)
        assert command
        yield f"## {name}\n\n```text\n{command.get_help(click.Context(command, root, name))}\n```"


def _results() -> Iterator[str]:
    documents = (getattr(results, name) for name in results.__all__)
    return _structs([each for each in documents if issubclass(each, msgspec.Struct)], "##")


def _structs(roots: list[Any], level: str) -> Iterator[str]:
    """Each class with its fields and their comments, and after it those that it holds."""
    seen = set(roots)

    def described(kind: Any, heading: str) -> Iterator[str]:
        rows = ["| Key | Type | |", "|---|---|---|"]
        for owner in kind.__mro__[-2::-1]:
            source = inspect.getsource(owner) if owner.__module__.startswith("packcall") else ""
            for found in filter(None, map(_FIELD.match, source.splitlines())):
                if found[1] in kind.__struct_fields__:
                    type_ = found[2].replace(" | ", " or ")
                    rows.append(f"| `{found[1]}` | `{type_}` | {found[3] or ''} |")
        yield f"{heading} {kind.__name__}\n\n{inspect.cleandoc(kind.__doc__ or '')}"
        yield "\n".join(rows) if len(rows) > 2 else ""
        for inner in _held(msgspec.inspect.type_info(kind)):
            if inner not in seen:
                seen.add(inner)
                yield from described(inner, f"{level}#")

    for each in roots:
        yield from described(each, level)


def _held(info: Any) -> Iterator[Any]:
    """The structs that are directly inside a type."""
    for field in info.fields:
        waiting = [field.type]
        while waiting:
            if isinstance(each := waiting.pop(), msgspec.inspect.StructType):
                yield each.cls
            waiting += getattr(each, "types", ())
            waiting += filter(None, (getattr(each, x, None) for x in ("item_type", "value_type")))
