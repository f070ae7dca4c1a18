"""Numbers in words, and other people's text made safe to show."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable, Sequence

_HARMLESS = "\N{NO-BREAK SPACE}\N{ZERO WIDTH JOINER}\N{ZERO WIDTH NON-JOINER}"
_LONGEST = 2_000
# A path has a folder of this machine's root, or of any usual one, at its start.
_USUAL_ROOTS = "home", "Users", "root", "tmp", "var", "mnt", "media", "data", "opt", "srv", "usr"
_PATH_START = re.compile(r"(?<![\w./~-])(?<!:(?=//))/([^/\s]+)/")
_FOLDERS = re.compile(r"(?:[^/\s]+/)*")


def printable(text: str) -> str:
    """Spell out control characters, so that a label or a name cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in _HARMLESS else ascii(c)[1:-1] for c in text)


def shortened(text: str, most: int = _LONGEST) -> str:
    """Cut from the middle, as names and messages often differ only at their ends."""
    half = (most - 1) // 2
    return text if len(text) <= most else f"{text[:half]}\N{HORIZONTAL ELLIPSIS}{text[-half:]}"


def without_folders(text: str) -> str:
    """Cut each absolute path in a text that others will read, as it may name people and projects.

    A path is given from the current folder if it is inside that, and otherwise by its last part.
    A layer's name, such as /head/conv/Conv, is no path.
    """
    kept, position = [], 0
    while start := _PATH_START.search(text, position):
        kept.append(text[position : start.start()])
        if start[1] in _USUAL_ROOTS or os.path.isdir(start[0]):
            position = _end_of_folders(text, start.start())
        else:
            kept.append(start[0])
            position = start.end()
    return "".join([*kept, text[position:]])


def _end_of_folders(text: str, start: int) -> int:
    here = os.path.join(os.getcwd(), "")
    if here != os.sep and text.startswith(here, start):
        return start + len(here)
    end = start + 1  # A folder that exists is known whole, even if its name has spaces.
    while (slash := text.find("/", end)) > 0 and os.path.isdir(text[start:slash]):
        end = slash + 1
    rest = _FOLDERS.match(text, end)
    return rest.end() if rest else end


def milliseconds(value: float) -> str:
    """At least three significant digits, and never an exponent."""
    decimals = max(0, 2 - math.floor(math.log10(value))) if value > 0 else 0
    return f"{value:.{decimals}f} ms"


def number(value: float | str) -> str:
    return f"{value:.6g}" if isinstance(value, float) else repr(value)


def count(how_many: int, noun: str) -> str:
    return f"{how_many:,} {noun}" if how_many == 1 else f"{how_many:,} {noun}s"


def and_more(items: Sequence[object]) -> str:
    """Name the first of several things, and count the others."""
    return f"{items[0]}; and {len(items) - 1:,} more" if len(items) > 1 else str(items[0])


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
