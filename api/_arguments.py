"""A verb's keywords. Each takes a Python value, or the text that its flag takes.

Messages name a keyword as its flag, such as --max-secs for `max_secs`.
"""

from __future__ import annotations

import contextlib
import difflib
import importlib
import math
import numbers
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from decimal import Decimal
from typing import Any, NamedTuple, Optional, Union

from packcall.ffi import Error

StrPath = Union[str, "os.PathLike[str]"]

#: Takes a stage in words, how many of its steps are done, and how many it has, if that is known.
Progress = Callable[[str, int, Optional[int]], object]

_SIZE = re.compile(r"0*[1-9][0-9]{0,8}")
_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")


class UsageError(ValueError):
    """The arguments are wrong in themselves, whatever the files and boards hold."""


class Notice(str):
    """A stage of `Progress` that is news, and so is worth a line in a log."""


class Tolerance(NamedTuple):
    amount: float
    relative: bool = False  # The amount is a share, and was written as a percentage.


def quiet(stage: str, done: int, total: int | None) -> None:
    """The `Progress` of a caller that gave none."""


@contextlib.contextmanager
def usage(subject: str = "") -> Iterator[None]:
    """Turn the block's ValueError into a UsageError about `subject`."""
    try:
        yield
    except ValueError as error:
        raise UsageError(f"{subject}: {error}" if subject else str(error)) from None


def flag(keyword: str) -> str:
    return f"--{keyword.rstrip('_').replace('_', '-')}"


def take(options: dict[str, Any], keywords: Iterable[str]) -> dict[str, Any]:
    """Remove these keywords from `options`, and return those that are not None."""
    return {name: value for name in keywords if (value := options.pop(name, None)) is not None}


def check_keywords(verb: str, options: Iterable[str], known: Collection[str]) -> None:
    for name in options:
        if name not in known:
            close = difflib.get_close_matches(name, known, 1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise TypeError(f"{verb}() got an unexpected keyword argument {name!r}.{hint}")


def as_list(value: Any) -> list[Any]:
    """An option that may be repeated takes one value, or several."""
    is_one = isinstance(value, (str, bytes, Mapping)) or not isinstance(value, Iterable)
    return [] if value is None else [value] if is_one else list(value)


def split_list(text: str, separators: str = ",") -> list[str]:
    """Split a list as people type or paste it: `1,2`, `1 2`, `[1, 2]` or `(1, 2,)`."""
    return re.split(rf"\s*[{separators}]\s*|\s+", text.strip("[]() ").removesuffix(","))


def switch(name: str, value: object) -> bool:
    """`bool` would take "false", or a list of both values to sweep over, for True."""
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def integer(name: str, value: object, least: int | None = None, most: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an int, not {value!r}")
    if (least is not None and int(value) < least) or (most is not None and int(value) > most):
        allowed = f"{least} or more" if most is None else f"from {least} to {most}"
        raise UsageError(f"{name} must be {allowed}, not {value}")
    return int(value)


def ranges(name: str, value: Any, least: int, most: int) -> list[int]:
    """Read whole numbers, or texts such as "1,2,4" and "1-4"."""
    found: list[int] = []
    for each in as_list(value):
        if not isinstance(each, str):
            found.append(integer(name, each, least, most))
            continue
        for item in split_list(each):
            if not (ends := _RANGE.fullmatch(item)):
                raise ValueError(f"{each!r} is not whole numbers, such as 1,2,4 or 1-4")
            first, last = (integer(name, int(end or ends[1]), least, most) for end in ends.groups())
            if first > last:
                raise ValueError(f"{item!r} is an empty range")
            found += range(first, last + 1)
    if not found:
        raise ValueError("the list is empty")
    return found


def floats(value: float | Iterable[float] | str) -> tuple[float, ...]:
    try:
        return tuple(map(float, split_list(value) if isinstance(value, str) else as_list(value)))
    except ValueError:
        raise ValueError(f"{value!r} is not a number, or numbers separated by commas") from None


def tolerance(value: float | str) -> Tolerance:
    text = str(value).strip()
    digits = text.removesuffix("%")
    try:
        amount = float(digits)
    except ValueError:
        amount = math.nan
    if not 0 <= amount < math.inf:
        raise ValueError(f"{value!r} is not a number or a percentage, from 0 up")
    if digits == text:
        return Tolerance(amount)
    # In floats, 99.9 / 100 is more than 999 / 1000, which would then miss a limit that it meets.
    return Tolerance(float(Decimal(str(amount)) / 100), relative=True)


def share(value: float | str) -> float:
    """Read 0.05 or "5%". The text "5" could mean either, and a wrong guess would pass a fault."""
    amount, is_percentage = tolerance(value)
    if amount and not is_percentage and (isinstance(value, str) or amount > 1):
        raise ValueError(f"{value!r} needs a percent sign, as in 5%")
    return amount


def shapes(value: Any) -> dict[int | str, Any]:
    """Read one shape, a list in the order of the inputs, or a dict by their names or indices."""
    items = as_list(value)
    if isinstance(value, Mapping):
        pairs = [(key, _shape(sizes)[1]) for key, sizes in value.items()]
    elif items and all(isinstance(each, numbers.Integral) for each in items):
        pairs = [(None, items)]
    else:
        pairs = list(map(_shape, items))
    if len({key is None for key, _ in pairs}) > 1:
        raise ValueError("name the input of every shape, or of none")
    by_input: dict[int | str, Any] = {}
    for position, (name, sizes) in enumerate(pairs):
        key = position if name is None else int(name) if str(name).isdecimal() else name
        if key in by_input:
            raise ValueError(f"input {key!r} is given twice")
        by_input[key] = sizes
    return by_input


def _shape(value: Any) -> tuple[str | None, Any]:
    if not isinstance(value, str):
        return None, value
    key, equals, sizes = value.rpartition("=")
    items = split_list(sizes, ",xX\N{MULTIPLICATION SIGN}")
    if not all(map(_SIZE.fullmatch, items)):
        raise ValueError(
            f"{value!r} is not sizes above zero, such as 1,224,224,3 or image=1x64x64x3"
        )
    return key.strip() if equals else None, tuple(map(int, items))


def settings(value: Mapping[str, Any] | Iterable[str] | str | None) -> dict[str, Any]:
    """Read a dict, or texts of the form KEY=VALUE."""
    if isinstance(value, Mapping):
        return dict(value)
    found: dict[str, Any] = {}
    for text in as_list(value):
        key, equals, setting = str(text).partition("=")
        if not (key and equals):
            raise ValueError(f"{text!r} is not KEY=VALUE")
        if key in found:
            raise ValueError(f"{key!r} is given twice")
        found[key] = setting
    return found


def extra(module: str, purpose: str, name: str) -> Any:
    """Import a library of one of packcall's extras."""
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        raise Error(
            f"{purpose} needs {module.partition('.')[0]}, which does not load ({error}). Install "
            f"packcall's `{name}` extra, as with `pip install '.[{name}]'` in its checkout."
        ) from None
