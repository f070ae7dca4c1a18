"""What all packed functions are, wherever they run."""

from __future__ import annotations

import abc
from typing import Any


class Function(abc.ABC):
    """A packed function: native, a Python callback, or on another machine."""

    __slots__ = ()

    @abc.abstractmethod
    def __call__(self, *args: Any) -> Any: ...
