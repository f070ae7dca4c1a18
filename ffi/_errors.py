"""packcall's exceptions, and what an error raised in native code becomes."""

from __future__ import annotations

import builtins
import contextlib
from typing import NoReturn


class Error(Exception):
    """The base of packcall's own errors. A wrong argument is a plain TypeError or ValueError."""

    __module__ = "packcall"


class ModelError(Error):
    """A model cannot be loaded or run, or was used out of order."""

    __module__ = "packcall"


class DeviceUnavailableError(Error):
    """The machine has no such device, or cannot use it."""

    __module__ = "packcall"


_KINDS: dict[str, type[BaseException]] = {
    kind.__name__: kind
    for kind in (*vars(builtins).values(), Error, ModelError, DeviceUnavailableError)
    if isinstance(kind, type) and issubclass(kind, BaseException)
}


def exception_for(kind: bytes, message: bytes) -> BaseException:
    """Return the exception that a native error names, or an `Error` that quotes the name."""
    name, text = (part.decode(errors="backslashreplace") for part in (kind, message))
    with contextlib.suppress(KeyError, TypeError):  # Some, like UnicodeError's, need more.
        return _KINDS[name](text)
    return Error(f"{name}: {text}")


def raise_as_it_is(exception: BaseException) -> NoReturn:
    """A plain `raise` would replace its context with whatever the caller is handling."""
    context = exception.__context__
    try:
        raise exception
    finally:
        if context is not None:
            exception.__context__ = context
        del exception  # Its traceback holds this frame.
