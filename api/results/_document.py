"""What all results share.

Field names are the keys of the commands' JSON, which other programs read and store. A new field
needs a default, so that stored results still load. Raise SCHEMA_VERSION to rename or remove a
field, or to change its meaning. msgspec evaluates the annotations, on Python 3.9 too, so the
fields of this package say `Optional`.
"""

from __future__ import annotations

import io
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

import msgspec

from packcall._text import printable
from packcall.runtime._formats import FIRST_FORMAT

if TYPE_CHECKING:
    from packcall.results._screen import Screen

SCHEMA_VERSION = 1

#: A heading, the columns' titles, and rows of text. A title's leading > aligns its column right.
Table = tuple[str, Sequence[str], Sequence[Sequence[str]]]


class Result:
    """What a verb returns. `repr` sums it up, and `print` or a notebook shows all of it."""

    __slots__ = ()

    def to_dict(self) -> dict[str, Any]:
        """Return the document that the command prints with --json."""
        document: dict[str, Any] = plain(self)
        return document

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {printable(self._summary())}>"

    def __str__(self) -> str:
        from packcall.results._screen import Screen

        text = io.StringIO()
        self._show_all(Screen(text))
        return text.getvalue().rstrip()

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        from packcall.results._screen import HtmlScreen

        self._show_all(screen := HtmlScreen())
        return str(screen)

    def _show_all(self, screen: Screen) -> None:
        self._show(screen)
        for kind, text in self._remarks():
            screen.line((f"{kind}: ", "bold"), text)

    def _remarks(self) -> list[tuple[str, str]]:
        """The warnings and failures, which a command prints on standard error."""
        kinds = ("Warning", "warnings"), ("Failed", "failures")
        return [(kind, text) for kind, name in kinds for text in getattr(self, name, ())]

    def _summary(self) -> str:
        raise NotImplementedError

    def _show(self, screen: Screen) -> None:
        raise NotImplementedError


class Document(Result, msgspec.Struct, kw_only=True, dict=True):
    """A result whose fields are its JSON keys."""

    schema_version: int = SCHEMA_VERSION


class ModelFacts(msgspec.Struct):
    name: str
    size_bytes: int
    sha256: str  # Like the size, it takes in any files of weights.
    format: str = FIRST_FORMAT  # It is "" for a file that is no model.


class InputFacts(msgspec.Struct):
    name: str
    signature_name: str
    shape: tuple[int, ...]
    dtype: str
    source: str


class _Port(Protocol):
    name: str
    signature_name: str
    shape: tuple[int, ...]
    dtype: str


def port_text(port: _Port) -> str:
    """An input or output, under its signature's name if it has one."""
    return f"{port.signature_name or port.name or '(no name)'}: {port.dtype} {list(port.shape)}"


def plain(value: object) -> Any:
    """Return the value as strict JSON would give it back, in which NaN and infinity are None."""
    return _finite(msgspec.to_builtins(value))


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
