"""The global functions of this process, which Python and native code share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, TypeVar, overload

from packcall.ffi._binding import binding, builtins
from packcall.ffi._function import Function

_Callable = TypeVar("_Callable", bound=Callable[..., Any])


@overload
def register_func(name: str, *, override: bool = False) -> Callable[[_Callable], _Callable]: ...
@overload
def register_func(name: str, fn: _Callable, override: bool = False) -> _Callable: ...
def register_func(name: str, fn: Callable[..., Any] | None = None, override: bool = False) -> Any:
    """Make `fn` the global function `name`, and return it. Without `fn`, this is a decorator.

    A name that is taken is a ValueError, unless `override`.
    """
    check_name(name)
    if fn is None:
        return lambda fn: register_func(name, fn, override)
    if not callable(fn):
        raise TypeError(f"the global function {name!r} must be callable, not {type(fn).__name__}")
    function = fn if isinstance(fn, binding.Function) else binding.callback(fn)
    builtins["set_global"](name, function, bool(override))
    return fn


@overload
def get_global_func(name: str, allow_missing: Literal[False] = False) -> Function: ...
@overload
def get_global_func(name: str, allow_missing: bool) -> Function | None: ...
def get_global_func(name: str, allow_missing: bool = False) -> Function | None:
    """Return the global function `name`. A missing one is a ValueError, or None if allowed."""
    function: Function | None = builtins["get_global"](check_name(name))
    if function is None and not allow_missing:
        raise _missing(name)
    return function


def remove_global_func(name: str) -> None:
    """Unregister a global function. Those who hold it can still call it."""
    if not builtins["remove_global"](check_name(name)):
        raise _missing(name)


def list_global_func_names() -> list[str]:
    """Return the names of all global functions, sorted."""
    names: list[str] = builtins["global_names"]()
    return names


def check_name(name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a function's name must be a str, not {type(name).__name__}")
    return name


def _missing(name: str) -> ValueError:
    import difflib

    similar = difflib.get_close_matches(name, list_global_func_names(), n=1, cutoff=0.8)
    advice = f"Did you mean {similar[0]!r}?" if similar else "Load or import what registers it."
    return ValueError(f"there is no global function {name!r}. {advice}")
