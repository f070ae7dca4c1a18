"""Numbers in words, and other people's text made safe to show."""

from __future__ import annotations

import math
from collections.abc import Iterable

_HARMLESS = "\N{NO-BREAK SPACE}\N{ZERO WIDTH JOINER}\N{ZERO WIDTH NON-JOINER}"


def printable(text: str) -> str:
    """Spell out control characters, so that a label or a name cannot drive the terminal."""
    return "".join(c if c.isprintable() or c in _HARMLESS else ascii(c)[1:-1] for c in text)


def milliseconds(value: float) -> str:
    """At least three significant digits, and never an exponent."""
    decimals = max(0, 2 - math.floor(math.log10(value))) if value > 0 else 0
    return f"{value:.{decimals}f} ms"


def number(value: float | str) -> str:
    return f"{value:.6g}" if isinstance(value, float) else repr(value)


def count(how_many: int, noun: str) -> str:
    return f"{how_many} {noun}" + "s" * (how_many != 1)


def size(size_bytes: int) -> str:
    unit, divisor = ("MiB", 2**20) if size_bytes >= 2**20 else ("KiB", 2**10)
    return f"{size_bytes / divisor:.1f} {unit}"


def large(how_many: int) -> str:
    for unit, divisor in ("G", 1e9), ("M", 1e6), ("k", 1e3):
        if how_many >= 0.9995 * divisor:
            return f"{how_many / divisor:.3g} {unit}"
    return str(how_many)


def shapes(several: Iterable[Iterable[int]] | None) -> str:
    return " ".join("x".join(map(str, shape)) for shape in several or ())
