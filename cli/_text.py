"""Plain output: JSON documents, warnings, numbers, and other people's text made safe to print."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from packcall._inspect import Port
    from packcall._result import InputFacts
    from packcall._tasks._outputs import Output

_HARMLESS = "\N{NO-BREAK SPACE}\N{ZERO WIDTH JOINER}\N{ZERO WIDTH NON-JOINER}"


def printable(text: str) -> str:
    """Spell out control characters, so that a label or a name cannot drive the terminal."""
    return "".join(c if c.isprintable() or c in _HARMLESS else ascii(c)[1:-1] for c in text)


def milliseconds(value: float) -> str:
    """At least three significant digits, and never an exponent."""
    decimals = max(0, 2 - math.floor(math.log10(value))) if value > 0 else 0
    return f"{value:.{decimals}f} ms"


def number(value: float) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def count(how_many: int, noun: str) -> str:
    return f"{how_many} {noun}" + "s" * (how_many != 1)


def size(size_bytes: int) -> str:
    unit, divisor = ("MiB", 2**20) if size_bytes >= 2**20 else ("KiB", 2**10)
    return f"{size_bytes / divisor:.1f} {unit}"


def port(each: InputFacts | Output | Port) -> str:
    """An input or output, under its signature's name if it has one."""
    return f"{each.signature_name or each.name or '(no name)'}: {each.dtype} {list(each.shape)}"


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        click.echo(f"{click.style('Warning:', fg='yellow')} {printable(warning)}", err=True)


def print_json(document: object) -> None:
    """Print one line of strict JSON, in which NaN and infinity are null."""
    import msgspec

    click.echo(json.dumps(_finite(msgspec.to_builtins(document)), allow_nan=False))


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
