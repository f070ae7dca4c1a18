"""Exceptions as data: only built-in and packcall types are ever rebuilt, from plain arguments.

A client's exception also travels with a handle. If it comes back, through whatever native code
called the callback, the client raises the original.
"""

from __future__ import annotations

import builtins
import contextlib
import errno
import traceback
from typing import Any

from packcall.ffi import DeviceUnavailableError, Error, ModelError
from packcall.rpc import _errors
from packcall.rpc._calls._handles import Endpoint
from packcall.rpc._calls._values import Held
from packcall.rpc._errors import ProtocolError, RemoteError
from packcall.rpc._text import encodable
from packcall.rpc._wire._messages import Raise

_MAX_TEXT = 64 * 1024
_ORIGINAL = "_packcall_original"
_SHORTAGES: dict[int | None, str] = {
    errno.ENOMEM: "ran out of memory",
    errno.ENOSPC: "ran out of disk space",
    errno.EDQUOT: "reached its disk quota",
    errno.EFBIG: "reached its limit on a file's size (ulimit -f)",
    errno.EMFILE: "reached its limit on open files (ulimit -n)",
    errno.ENFILE: "reached the system's limit on open files",
}

# A callback's KeyboardInterrupt must pass the board's `except Exception`, as it would a local one.
_FOR_BOARD: dict[str, type[BaseException]] = {
    kind.__name__: kind
    for kind in (
        *vars(builtins).values(),
        *vars(_errors).values(),
        DeviceUnavailableError,
        Error,
        ModelError,
    )
    if isinstance(kind, type) and issubclass(kind, BaseException)
}
# SystemExit and KeyboardInterrupt are left out: a board must not be able to stop its client.
_FOR_CLIENT = {name: kind for name, kind in _FOR_BOARD.items() if issubclass(kind, Exception)}


class RemoteTraceback(Exception):
    """The `__cause__` of a rebuilt exception, so that Python prints where it came from."""


def describe(error: BaseException, peer: Endpoint) -> Raise:
    """Return a message for `error`, whose values have yet to be packed."""
    kind = type(error)
    summary = _clip("".join(traceback.format_exception_only(kind, error)).strip())
    trace = _clip("".join(traceback.format_exception(kind, error, error.__traceback__)))
    types = _FOR_BOARD if peer.talks_to_board else _FOR_CLIENT
    known: type = next(
        (base for base in kind.__mro__ if types.get(base.__name__) is base), RemoteError
    )
    arguments: Any = (summary,)
    if known is kind:
        arguments = error.__reduce__()[1]  # Unlike `args`, this has an OSError's file names.
        if not all(map(_is_plain, arguments)):
            arguments = (_clip(str(error)),)
    elif known is Exception:
        known = RemoteError
    original: Any = Held(error) if peer.talks_to_board else vars(error).get(_ORIGINAL)
    return Raise([], [], [original, *arguments], known.__name__, summary, trace)


def rebuild(message: Raise, values: list[Any], peer: Endpoint, call: str) -> BaseException:
    if not values:
        raise ProtocolError("the peer sent an exception with no values")
    original, *arguments = values
    if isinstance(original, BaseException):
        return original
    types = _FOR_CLIENT if peer.talks_to_board else _FOR_BOARD
    error: BaseException = RemoteError(message.summary)
    with contextlib.suppress(KeyError, TypeError, ValueError):
        error = types[message.type_name](*arguments)
    if peer.talks_to_board and isinstance(error, Exception):
        error = located(error, f"the worker on {peer.name}", f'in "{call}"')
    error.__cause__ = RemoteTraceback(f"raised on {peer.name}\n{message.traceback.rstrip()}")
    if original is not None:
        vars(error)[_ORIGINAL] = original
    return error


def located(error: Exception, side: str, doing: str) -> Exception:
    """If `error` is for a lack of something, return its like that says where, and doing what."""
    if isinstance(error, MemoryError):
        return MemoryError(
            f"{side} ran out of memory {doing}" + (f": {error}" if str(error) else "")
        )
    if isinstance(error, OSError) and error.errno in _SHORTAGES:
        text = f"{error.strerror}: {side} {_SHORTAGES[error.errno]} {doing}"
        return OSError(error.errno, text, *filter(None, [error.filename]))
    return error


def _is_plain(value: object) -> bool:
    if type(value) is str:
        return len(value) <= _MAX_TEXT
    if type(value) is int:
        return value.bit_length() < 64
    return value is None or type(value) in (bool, float, bytes)


def _clip(text: str) -> str:
    """Make `text` valid UTF-8 of bounded length, keeping both its ends."""
    if len(text) > _MAX_TEXT:
        text = f"{text[: _MAX_TEXT // 2]} ... {text[-_MAX_TEXT // 2 :]}"
    return encodable(text)
