"""What all modules are, wherever they were loaded."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Any

from packcall.ffi._device import Device, check_device
from packcall.ffi._function import Function
from packcall.ffi._host import Host
from packcall.ffi._registry import check_name
from packcall.ffi._timing import Plan, Timings, measure


class Module(abc.ABC):
    """A set of named functions, such as a library or a model. Each function keeps it alive."""

    __slots__ = ()
    __iter__ = None  # A library cannot list its functions.
    _host: Host

    @property
    @abc.abstractmethod
    def name(self) -> str: ...

    @abc.abstractmethod
    def _find(self, name: str) -> Function | None: ...

    def get_function(self, name: str) -> Function:
        """Return the function `name`. A missing one is a ValueError."""
        function = self._find(check_name(name))
        if function is None:
            raise ValueError(f"{self.name} has no function {name!r}")
        return function

    def __getitem__(self, name: str) -> Function:
        return self.get_function(name)

    def __contains__(self, name: str) -> bool:
        return self._find(check_name(name)) is not None

    def time_evaluator(
        self,
        func_name: str,
        dev: Device,
        number: int = 10,
        repeat: int = 1,
        min_repeat_ms: float = 0,
        limit_zero_time_iterations: int = 100,
        cooldown_interval_ms: float = 0,
        repeats_to_cooldown: int = 1,
        cache_flush_bytes: int = 0,
        f_preproc: str = "",
    ) -> Callable[..., Timings]:
        """Return a function that times `func_name` on its arguments, where the module is.

        After one call that is not timed come `repeat` repeats, each giving the mean of `number`
        calls. `number` is raised until a repeat lasts `min_repeat_ms`, or the clock has failed to
        move `limit_zero_time_iterations` times. A pause of `cooldown_interval_ms` follows every
        `repeats_to_cooldown` repeats. Before each repeat, the global function named `f_preproc` is
        called on the arguments, and `cache_flush_bytes` of other memory are rewritten. As in TVM,
        `f_preproc="cache_flush_cpu_non_first_arg"` takes all arguments but the first out of the
        processor's caches.

        A call that fails ends the measurement with its error.
        """
        if check_device(dev)._host is not self._host:
            raise ValueError(f"{self.name} is on {self._host.name}, so it cannot be timed on {dev}")
        function = self.get_function(func_name)
        plan = Plan(
            number=number,
            repeat=repeat,
            min_repeat_ms=min_repeat_ms,
            limit_zero_time_iterations=limit_zero_time_iterations,
            cooldown_interval_ms=cooldown_interval_ms,
            repeats_to_cooldown=repeats_to_cooldown,
            cache_flush_bytes=cache_flush_bytes,
            f_preproc=f_preproc,
        ).checked()

        def evaluate(*args: Any) -> Timings:
            return Timings(measure(self._host, function, args, **plan._asdict()))

        return evaluate

    def __repr__(self) -> str:
        return f"<packcall.Module {self.name!r} on {self._host.name}>"
