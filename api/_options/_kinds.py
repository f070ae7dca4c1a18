"""The kinds of value that options take, and how each is checked.

A parser takes a Python value, and returns it in the one form that the rest of packcall reads. It
also accepts its own result. Each file on this machine becomes a `Path`, which is how other code
finds the files that an option names.
"""

from __future__ import annotations

import math
import numbers
import os
import re
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from packcall._arguments import as_list, is_path, split_list, usage
from packcall._data._given import is_generated_input
from packcall._files import Format
from packcall.runtime import _targets
from packcall.runtime._measure._sustained import MAX_RATE
from packcall.runtime._model import plain_shapes

_SIZE = re.compile(r"0*[1-9][0-9]{0,8}")
_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")
_STATISTICS = "median", "mean", "p90", "p99", "max"
_MAX_TEXT = 200


class Kind(NamedTuple):
    annotation: str  # The type that a caller from Python may give.
    parse: Callable[[Any], Any]
    metavar: str  # A switch has none.
    from_text: Callable[[str], Any] = str  # Turns a flag's text into a value for `parse`.
    repeats: bool = False  # The flag may be given several times.
    choices: Sequence[str] = ()
    writes: Format | None = None  # The format of the file, if it names an output.


class Tolerance(NamedTuple):
    amount: float
    relative: bool = False  # The amount is a share, and was written as a percentage.


class LatencyLimit(NamedTuple):
    statistic: str
    ms: float


class RawType(NamedTuple):
    """What the numbers in a raw file are."""

    dtype: str
    scale: float = 0
    zero_point: int = 0


def _require(kind: type, value: object, wanted: str) -> None:
    if not isinstance(value, kind) or isinstance(value, bool):
        raise TypeError(f"must be {wanted}, not {value!r}")


def _converter(convert: Callable[[str], Any], wanted: str) -> Callable[[str], Any]:
    def from_text(text: str) -> Any:
        try:
            return convert(text)
        except (ValueError, KeyError):
            raise ValueError(f"{text!r} is not {wanted}") from None

    return from_text


def _switch(value: object) -> bool:
    """`bool` would take "false", or a list of both values to sweep over, for True."""
    if value not in (True, False):
        raise TypeError(f"must be true or false, not {value!r}")
    return bool(value)


def _text(value: Any) -> str:
    _require(str, value, "text")
    return str(value)


def _name(value: object) -> str:
    if not 0 < len(text := _text(value)) <= _MAX_TEXT:
        raise ValueError(f"must be 1 to {_MAX_TEXT} characters, not {value!r}")
    return text


def integer(least: int | None = None, most: int | None = None) -> Kind:
    def parse(value: Any) -> int:
        _require(numbers.Integral, value, "a whole number")
        if (least is not None and value < least) or (most is not None and value > most):
            allowed = f"{least} or more" if most is None else f"from {least} to {most}"
            raise ValueError(f"must be {allowed}, not {value}")
        return int(value)

    return Kind("int", parse, "N", _converter(int, "a whole number"))


def number(metavar: str, allowed: str, is_allowed: Callable[[float], bool]) -> Kind:
    def parse(value: Any) -> float:
        _require(numbers.Real, value, "a number")
        if not is_allowed(value):
            raise ValueError(f"must be {allowed}, not {value}")
        return float(value)

    return Kind("float", parse, metavar, _converter(float, "a number"))


def positive(metavar: str, most: int) -> Kind:
    return number(metavar, f"above 0, and at most {most:,}", lambda value: 0 < value <= most)


def choice(*choices: str) -> Kind:
    def parse(value: Any) -> str:
        if value not in choices:
            raise ValueError(f"must be one of {', '.join(choices)}, not {value!r}")
        return str(value)

    return Kind("str", parse, "|".join(choices), choices=choices)


def text(metavar: str) -> Kind:
    return Kind("str", _text, metavar)


def name(metavar: str) -> Kind:
    return Kind("str", _name, metavar)


def several(kind: Kind, metavar: str) -> Kind:
    """Return the kind of a sweep's axis, whose values may be listed, or joined by commas."""

    def parse(value: Any) -> tuple[Any, ...]:
        parts = (each.split(",") if isinstance(each, str) else [each] for each in as_list(value))
        items = (x.strip() if isinstance(x, str) else x for each in parts for x in each)
        return tuple(dict.fromkeys(map(kind.parse, items)))

    return Kind(f"{kind.annotation} | Iterable[{kind.annotation}]", parse, metavar, repeats=True)


def ranges(least: int, most: int, metavar: str) -> Kind:
    """Return the kind of whole numbers that may be written as "1,2,4" or "1-4"."""
    check = integer(least, most).parse

    def expand(item: str) -> range:
        if not (ends := _RANGE.fullmatch(item)):
            raise ValueError(f"{item!r} is not whole numbers, such as 1,2,4 or 1-4")
        first, last = (check(int(end or ends[1])) for end in ends.groups())
        if first > last:
            raise ValueError(f"{item!r} is an empty range")
        return range(first, last + 1)

    def parse(value: Any) -> tuple[int, ...]:
        found: list[int] = []
        for each in as_list(value):
            if isinstance(each, str):
                found += (number for item in split_list(each) for number in expand(item))
            else:
                found.append(check(each))
        if not found:
            raise ValueError("the list is empty")
        return tuple(dict.fromkeys(found))

    return Kind("int | Iterable[int] | str", parse, metavar, repeats=True)


def per_channel(metavar: str, must_be_positive: bool = False) -> Kind:
    def parse(value: Any) -> tuple[float, ...]:
        try:
            values = split_list(value) if isinstance(value, str) else as_list(value)
            found = tuple(map(float, values))
        except ValueError:
            raise ValueError(f"{value!r} is not a number, or numbers separated by commas") from None
        if not (found and all(map(math.isfinite, found))):
            raise ValueError(f"must be finite, not {value!r}")
        if must_be_positive and min(found) <= 0:
            raise ValueError(f"must be above zero, not {value!r}")
        return found

    return Kind("float | Iterable[float] | str", parse, metavar)


def _tolerance(value: Any) -> Tolerance:
    if isinstance(value, Tolerance):
        return value
    written = str(value).strip()
    digits = written.removesuffix("%")
    try:
        amount = float(digits)
    except ValueError:
        amount = math.nan
    if not 0 <= amount < math.inf:
        raise ValueError(f"{value!r} is not a number or a percentage, from 0 up")
    if digits == written:
        return Tolerance(amount)
    # In floats, 99.9 / 100 is more than 999 / 1000, which would then miss a limit that it meets.
    return Tolerance(float(Decimal(str(amount)) / 100), relative=True)


def _percentage(value: Any) -> float:
    """Read 0.05 or "5%". The text "0.5" could mean half of a percent, so it is refused."""
    amount, is_percentage = _tolerance(value)
    if amount and not is_percentage and (isinstance(value, str) or amount > 1):
        raise ValueError(f"{value!r} needs a percent sign, as in 5%")
    return amount


def _agreement(value: Any) -> float:
    if (found := _percentage(value)) > 1:
        raise ValueError(f"{value!r} is more than 100%")
    return found


def _loss(value: Any) -> float:
    """Read 0.01 or "1%". The text "1" would allow any loss, so it is refused."""
    amount, is_percentage = _tolerance(value)
    return amount if amount < 1 and not is_percentage else _agreement(value)


def _share(value: Any) -> float:
    if not 0 < (found := _tolerance(value).amount) <= 1:
        raise ValueError(f"must be above 0 and at most 1, such as 0.875 or 87.5%, not {value}")
    return found


def amount(unit: str) -> Kind:
    """Return the kind of a limit, which may be written with its unit."""

    def parse(value: Any) -> float:
        with usage(f"must be a number of {unit}"):
            if not 0 < (found := float(str(value).lower().removesuffix(unit.lower()))) < math.inf:
                raise ValueError(f"{value} is not above 0")
        return found

    return Kind("float | str", parse, unit.upper())


def _latency_limit(value: Any) -> LatencyLimit:
    if isinstance(value, LatencyLimit):
        return value
    statistic, _, limit = str(value).rpartition("=")
    if statistic and statistic not in _STATISTICS:
        raise ValueError(f"{statistic!r} is not one of {', '.join(_STATISTICS)}")
    return LatencyLimit(statistic or "median", amount("ms").parse(limit))


def _shapes(value: Any) -> dict[int | str, tuple[int, ...]]:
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
    for position, (given, sizes) in enumerate(pairs):
        key = position if given is None else int(given) if str(given).isdecimal() else given
        if key in by_input:
            raise ValueError(f"input {key!r} is given twice")
        by_input[key] = sizes
    return {key: tuple(sizes) for key, sizes in plain_shapes(by_input).items()}


def _shape(value: Any) -> tuple[str | None, Any]:
    if not isinstance(value, str):
        return None, as_list(value)
    key, equals, sizes = value.rpartition("=")
    items = split_list(sizes, ",xX\N{MULTIPLICATION SIGN}")
    if not all(map(_SIZE.fullmatch, items)):
        raise ValueError(
            f"{value!r} is not sizes above zero, such as 1,224,224,3 or image=1x64x64x3"
        )
    return key.strip() if equals else None, tuple(map(int, items))


def _settings(value: Any) -> dict[str, Any]:
    """Read a dict, or texts of the form KEY=VALUE."""
    if isinstance(value, Mapping):
        return dict(value)
    found: dict[str, Any] = {}
    for item in as_list(value):
        key, equals, setting = str(item).partition("=")
        if not (key and equals):
            raise ValueError(f"{item!r} is not KEY=VALUE")
        if key in found:
            raise ValueError(f"{key!r} is given twice")
        found[key] = setting
    return found


def _minimums(value: Any) -> dict[str, float]:
    least = {}
    for metric, limit in _settings(value).items():
        least[metric] = _percentage(limit) if str(limit).strip().endswith("%") else float(limit)
        if math.isnan(least[metric]):
            raise ValueError(f"{metric} must be a number")
    return least


def _path(value: Any) -> Path:
    if not is_path(value):
        raise TypeError(f"must be a path, not {value!r:.80}")
    if not os.fspath(value).strip():
        raise ValueError("the path is empty")
    return Path(os.path.expanduser(value))


def path(metavar: str) -> Kind:
    return Kind("StrPath", _path, metavar)


def output(metavar: str, writes: Format) -> Kind:
    def parse(value: Any) -> Path:
        if is_path(value) and os.fspath(value).startswith("-"):
            raise ValueError(f"{os.fspath(value)!r} is not a file's name")
        if is_path(value) and os.fspath(value).endswith(os.sep):
            raise ValueError(f"{os.fspath(value)!r} is a folder. Name a file.")
        found = _path(value)
        if writes.suffix and found.suffix.lower() != writes.suffix:
            raise ValueError(f"the name {os.fspath(value)!r} must end in {writes.suffix}")
        return found

    return Kind("StrPath", parse, metavar, writes=writes)


def _labels(value: Any) -> Path | dict[Any, Any] | tuple[str, ...]:
    if is_path(value):
        return _path(value)
    return dict(value) if isinstance(value, Mapping) else tuple(map(str, value))


def _label_map(value: Any) -> Path | str | dict[str, str]:
    """Read pairs such as "7=0,11=2", a dict, the name of a built-in map, or a file."""
    if isinstance(value, str) and not os.path.exists(value):
        if value.lower() == "cityscapes":
            return value.lower()
        if "=" in value:
            value = value.split(",")
    if is_path(value):
        return _path(value)
    return {str(key).strip(): str(target).strip() for key, target in _settings(value).items()}


def _column(value: Any) -> str:
    return str(value) if isinstance(value, int) else _text(value)


def _inputs(value: Any) -> dict[Any, Path | str] | tuple[Path | str, ...]:
    """Read files for a model's inputs: in order, in a dict, or each as NAME=FILE."""

    def file(each: Any) -> Path | str:
        return str(each) if is_generated_input(each) else _path(each)

    if isinstance(value, Mapping):
        return {key: file(each) for key, each in value.items()}
    items = as_list(value)
    named = [x for x in items if isinstance(x, str) and "=" in x and not os.path.exists(x)]
    if not named:
        return tuple(map(file, items))
    if len(named) < len(items):
        raise ValueError("name every input once, or none")
    return _inputs(_settings(named))


def _companions(value: Any) -> tuple[tuple[Path | bytes, float | None], ...]:
    """Read models, each of which is alone, "MODEL@FPS", or paired with its rate."""
    if isinstance(value, Mapping):
        value = list(value.items())
    elif isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], numbers.Real):
        value = [value]
    return tuple(map(_companion, as_list(value)))


def _companion(value: Any) -> tuple[Path | bytes, float | None]:
    model, rate = value if isinstance(value, (tuple, list)) else (value, None)
    if isinstance(value, str) and "@" in value and not os.path.exists(value):
        model, _, written = value.rpartition("@")
        with usage(f"{value!r} is neither a file nor MODEL@FPS"):
            rate = float(written)
    content = bytes(model) if isinstance(model, (bytes, bytearray, memoryview)) else _path(model)
    return content, None if rate is None else RATE.parse(rate)


def _raw_type(value: Any) -> RawType:
    parts = split_list(value) if isinstance(value, str) else value
    kind, *rest = parts if isinstance(parts, (list, tuple)) else [parts]
    try:
        dtype = np.dtype(kind)
        scale, zero_point = (*map(float, rest), 0.0, 0.0)[:2]
    except (TypeError, ValueError):
        dtype, scale, zero_point = np.dtype(object), 0.0, 0.0
    is_quantised = 0 < scale < math.inf and dtype.kind in "iu" and zero_point.is_integer()
    if dtype.kind not in "iuf" or len(rest) > 2 or ((scale or zero_point) and not is_quantised):
        raise ValueError(
            f"{value!r} is not a type, such as float32, or int8,0.58,83 with its scale"
        )
    return RawType(str(dtype), scale, int(zero_point))


def _target(value: Any) -> str:
    try:
        _targets.parse(value)
    except ValueError as error:
        raise ValueError(str(error).replace("runtime_target ", "")) from None
    return str(value)


def _words(value: Any) -> tuple[str, ...]:
    return tuple(word for each in as_list(value) for word in split_list(str(each)))


def _scheduler(value: Any) -> str:
    if not re.fullmatch(r"(\w+://)?\S+:\d+", address := _text(value).strip()):
        raise ValueError(f"{value!r} is not an address such as tcp://lab:8786")
    return address


def unchecked(annotation: str, metavar: str, repeats: bool = False) -> Kind:
    """Return the kind of an option whose values only its user can check."""
    return Kind(annotation, lambda value: value, metavar, repeats=repeats)


_TEXTS = "Iterable[str] | str"
_BOOLEANS = {"true": True, "false": False}

SWITCH = Kind("bool", _switch, "", _converter(lambda x: _BOOLEANS[x.lower()], "true or false"))
SECONDS = number("SECONDS", "0 or more seconds", lambda value: value >= 0)
RATE = positive("FPS", MAX_RATE)
TOLERANCE = Kind("float | str", _tolerance, "NUMBER|PERCENT")
PERCENTAGE = Kind("float | str", _percentage, "PERCENT")
AGREEMENT = Kind("float | str", _agreement, "PERCENT")
SHARE = Kind("float | str", _share, "SHARE")
LOSS = Kind("float | str", _loss, "SHARE")
LATENCY = Kind("float | str", _latency_limit, "[p99=]MS")
SHAPES = Kind("Iterable[Any] | str", _shapes, "[NAME=]SIZES", repeats=True)
SETTINGS = Kind(f"Mapping[str, Any] | {_TEXTS}", _settings, "KEY=VALUE", repeats=True)
MINIMUMS = Kind(f"Mapping[str, float | str] | {_TEXTS}", _minimums, "METRIC=VALUE", repeats=True)
LABELS = Kind("StrPath | Iterable[str] | Mapping[Any, Any]", _labels, "FILE")
LABEL_MAP = Kind("StrPath | Mapping[Any, Any]", _label_map, "FILE|FROM=TO,...")
COLUMN = Kind("str | int", _column, "NAME|N")
INPUTS = Kind(
    "StrPath | Iterable[StrPath] | Mapping[Any, StrPath]", _inputs, "[NAME=]FILE", str, True
)
COMPANIONS = Kind("StrPath | bytes | Iterable[Any]", _companions, "MODEL[@FPS]", repeats=True)
RAW_TYPE = Kind("str | type | Sequence[Any]", _raw_type, "TYPE[,SCALE[,ZERO]]")
TARGET = Kind("str", _target, "cpu|gpu[:N]|edge_tpu[:DEVICE]")
LIBRARY = Kind("StrPath", os.fspath, "LIB")  # It is a file of the board's, and so no `Path`.
WORDS = Kind(_TEXTS, _words, "MODEL[,...]")
SCHEDULER = Kind("str", _scheduler, "ADDRESS")
