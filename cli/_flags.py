"""Flags. Those of a verb are made from its options, and the verb checks their values."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from packcall._arguments import flag
from packcall._options._declaring import TWIN, Option, Options

T = TypeVar("T")
Decorator = Callable[[Any], Any]

json_flag = click.option(
    "--json", "as_json", is_flag=True, help="Print only a JSON document on standard output."
)


def flags_of(options: Options) -> Decorator:
    """Give a command a flag for each option."""
    return together([_flag_of(name, each, options) for name, each in options.items()])


def _flag_of(name: str, option: Option, options: Options) -> Decorator:
    kind, spelled = option.kind, flag(name)
    if not kind.metavar:
        # A switch has a negative form if it is on by default, or may be left unsaid.
        has_negative = options.get(name.removesuffix(TWIN), option).default is not False
        forms = f"{spelled}/--no-{spelled[2:]}" if has_negative else spelled
        return click.option(forms, name, is_flag=True, default=option.default, help=option.help)
    return click.option(
        spelled,
        name,
        type=click.Choice(kind.choices) if kind.choices else parsed_by(kind.from_text),
        metavar=None if kind.choices else kind.metavar,
        multiple=kind.repeats,
        default=list(map(str, option.default))
        if kind.repeats and option.default
        else option.default or None,
        help=f"{option.help} It may be repeated." if kind.repeats else option.help,
    )


def given(options: dict[str, Any]) -> dict[str, Any]:
    """Return those of a command's options that were on its command line."""
    source = click.get_current_context().get_parameter_source
    return {name: each for name, each in options.items() if source(name) != ParameterSource.DEFAULT}


def parsed_by(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Make an option's type. Click 8.1, the last for Python 3.9, drops a ValueError's message."""

    @functools.wraps(parse, updated=())
    def convert(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    return convert


def together(options: Sequence[Decorator]) -> Decorator:
    """Make one decorator of several options, which --help lists in this order."""

    def decorate(command: T) -> T:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate
