"""What every verb shares about its arguments: usage errors, progress, and extras."""

from __future__ import annotations

import contextlib
import difflib
import importlib
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, Optional, Union

from packcall.ffi import Error

StrPath = Union[str, "os.PathLike[str]"]

#: Takes a stage in words, how many of its steps are done, and how many it has, if that is known.
Progress = Callable[[str, int, Optional[int]], object]


class UsageError(ValueError):
    """The arguments are wrong in themselves, whatever the files and boards hold."""


class AmbiguityError(ValueError):
    """The files can be read in several ways, and only the user can say which is right.

    It concerns the whole job, so it never merely leaves out the sample at which it was noticed.
    """


class Notice(str):
    """A stage of `Progress` that is news, and so is worth a line in a log."""


def quiet(stage: str, done: int, total: int | None) -> None:
    """Ignore progress, for a caller that asked for none."""


@contextlib.contextmanager
def usage(subject: str = "") -> Iterator[None]:
    """Turn the block's ValueError into a UsageError about `subject`."""
    try:
        yield
    except ValueError as error:
        raise UsageError(f"{subject}: {error}" if subject else str(error)) from None


def flag(keyword: str) -> str:
    """Return a keyword's flag, such as --max-secs for `max_secs`. Messages name it so."""
    return f"--{keyword.rstrip('_').replace('_', '-')}"


def check_keywords(function: str, keywords: Iterable[str], known: Collection[str]) -> None:
    for name in keywords:
        if name not in known:
            close = difflib.get_close_matches(name, known, 1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise TypeError(f"{function}() got an unexpected keyword argument {name!r}.{hint}")


def is_path(value: object) -> bool:
    return isinstance(value, (str, os.PathLike))


def as_list(value: Any) -> list[Any]:
    """Return the values of an option that takes one value, or several."""
    if value is None:
        return []
    is_one = isinstance(value, (str, bytes, Mapping)) or not isinstance(value, Iterable)
    return [value] if is_one else list(value)


def split_list(text: str, separators: str = ",") -> list[str]:
    """Split a list as people type or paste it: `1,2`, `1 2`, `[1, 2]` or `(1, 2,)`."""
    return re.split(rf"\s*[{separators}]\s*|\s+", text.strip("[]() ").removesuffix(","))


def import_optional(module: str, purpose: str, extra: str) -> Any:
    """Import a library of one of packcall's extras, or say how to install it."""
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        raise Error(
            f"{purpose} needs {module.partition('.')[0]}, which does not load ({error}). Install "
            f"packcall's `{extra}` extra, as with `pip install '.[{extra}]'` in its checkout."
        ) from None


def check_installed(module: str, purpose: str, extra: str) -> None:
    """Raise as `import_optional` does if a library is missing, but do not import one that is there.

    Importing it would put its memory and threads beside a local measurement.
    """
    from importlib.util import find_spec

    if not find_spec(module):
        import_optional(module, purpose, extra)
