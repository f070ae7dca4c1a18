"""How an option is declared, and all that follows from its declaration.

An option is a field of a frozen dataclass, its group. The field's name is the keyword, the key in a
TOML file and, with dashes, the flag. A verb's options are a table that is made of groups.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import textwrap
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

from packcall._arguments import UsageError, check_keywords, flag
from packcall._files import Output, check_outputs
from packcall._options._kinds import Kind

_T = TypeVar("_T")
_Verb = TypeVar("_Verb", bound=Callable[..., Any])

TWIN = "_b"  # It ends the name of the option that gives model B of a comparison its own value.


class Option(NamedTuple):
    kind: Kind
    help: str
    default: Any = None
    replaces: tuple[str, ...] = ()  # Options whose inherited values it sets aside.

    def parse(self, name: str, value: Any) -> Any:
        """Check a value. An error names the option as its flag."""
        try:
            return self.kind.parse(value)
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else UsageError
            joint = " " if str(error).startswith("must ") else ": "
            raise kind(f"{flag(name)}{joint}{error}") from None


Options = Mapping[str, Option]


def option(kind: Kind, help: str, default: Any = None, replaces: tuple[str, ...] = ()) -> Any:
    """Declare a field of a group."""
    declared = Option(kind, help, default, replaces)
    return dataclasses.field(default_factory=lambda: default, metadata={"option": declared})


def options_of(*groups: Any, but: Collection[str] = ()) -> dict[str, Option]:
    """Return the options of these groups by name. Of two with one name, the later stands."""
    fields = (field for group in groups for field in dataclasses.fields(group))
    return {field.name: field.metadata["option"] for field in fields if field.name not in but}


def twins_of(options: Options) -> dict[str, Option]:
    return {
        name + TWIN: Option(each.kind, f"Give B its own {flag(name)}.")
        for name, each in options.items()
    }


def given_in(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the keywords that are None, which stands for the default."""
    return {name: value for name, value in keywords.items() if value is not None}


def parse(group: type[_T], keywords: Mapping[str, Any]) -> _T:
    """Make a group from those of the keywords that are its own."""
    options, given = options_of(group), given_in(keywords)
    return group(**{x: options[x].parse(x, given[x]) for x in options if x in given})


def overlay(options: Options, base: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Lay keywords over those that they inherit."""
    own = given_in(own)
    replaced = {name for each in own if each in options for name in options[each].replaces}
    return {**{name: value for name, value in base.items() if name not in replaced}, **own}


def changed(*groups: Any) -> dict[str, Any]:
    """Return the options of these groups that are not at their default."""
    return {
        name: value
        for group in groups
        for name, each in options_of(group).items()
        if (value := getattr(group, name)) != each.default
    }


def map_paths(value: _T, change: Callable[[Path], Any]) -> _T:
    """Return a copy of parsed options, or of a job, in which each file has been changed."""
    found: Any = value
    if isinstance(found, Path):
        found = change(found)
    elif type(found) is tuple:
        found = tuple(map_paths(each, change) for each in found)
    elif isinstance(found, dict):
        found = {key: map_paths(each, change) for key, each in found.items()}
    elif dataclasses.is_dataclass(found) and not isinstance(found, type):
        found = dataclasses.replace(found, **map_paths(vars(found), change))
    return cast(_T, found)


def paths_in(value: Any) -> list[Path]:
    """Return the files that parsed options, or a job, name."""
    found: list[Path] = []

    def note(path: Path) -> Path:
        found.append(path)
        return path

    map_paths(value, note)
    return found


def check_files(
    group: Any, inputs: Callable[[], Iterable[Any]], more: Iterable[Output] = ()
) -> None:
    """Check each file that a group of options asks to write, and `more`, against the inputs."""
    outputs = [
        Output(flag(name), path, each.kind.writes)
        for name, each in options_of(group).items()
        if each.kind.writes and (path := getattr(group, name))
    ]
    check_outputs([*outputs, *more], inputs, group.force)


def takes(options: Options) -> Callable[[_Verb], _Verb]:
    """Decorate a function whose `**keywords` are these options.

    It then refuses any other keyword, and `help` lists each one. Type checkers learn them from
    `keywords.pyi`, which `tools/keywords` writes from the same tables.
    """

    def decorate(verb: _Verb) -> _Verb:
        signature = inspect.signature(verb)
        *own, _ = signature.parameters.values()
        added = [
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=each.default,
                annotation=each.kind.annotation,
            )
            for name, each in options.items()
        ]
        signature = signature.replace(parameters=[*own, *added])

        @functools.wraps(verb)
        def checked(*args: Any, **keywords: Any) -> Any:
            check_keywords(verb.__qualname__, keywords, signature.parameters)
            return verb(*args, **keywords)

        helps = "\n".join(f"{name}: {each.help}" for name, each in options.items())
        checked.__doc__ = f"{inspect.getdoc(verb)}\n\nKeywords:\n{textwrap.indent(helps, '    ')}"
        vars(checked)["__signature__"] = signature
        return cast(_Verb, checked)

    return decorate
