"""What all packed functions are, wherever they run."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any


class Function(abc.ABC):
    """A packed function: native, a Python callback, or on another machine."""

    __slots__ = ()

    @abc.abstractmethod
    def __call__(self, *args: Any) -> Any: ...

    def map(self, calls: Iterable[Sequence[Any]]) -> Iterator[Any]:
        """Yield `self(*args)` for each tuple or list in `calls`, in order.

        An error is raised in its turn, and no later call is made. A remote function makes up to
        1,000 calls in each round trip, so it runs ahead of the results that have been taken.
        """
        return call_each(self, calls)


def call_each(function: Callable[..., Any], calls: Iterable[Sequence[Any]]) -> Iterator[Any]:
    """Do `map` in this process. Unlike `starmap`, this stops for good at the first error."""
    return (function(*as_arguments(args)) for args in calls)


def as_arguments(args: object) -> tuple[Any, ...]:
    """Return one item of `map`'s input as a tuple. A string or an array is not taken apart."""
    if not isinstance(args, (tuple, list)):
        raise TypeError(
            f"map takes a tuple of arguments for each call, not {type(args).__name__}. "
            "For one argument in each, pass zip(values)."
        )
    return tuple(args)
