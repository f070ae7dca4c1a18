"""A runner for MetaSchedule, TVM's tuner. TVM is imported only when a runner is made."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import importlib
import inspect
import logging
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from packcall import rpc
from packcall._arguments import import_optional
from packcall._places import Board, place_of
from packcall.ffi import DeviceUnavailableError, Error
from packcall.ffi._timing import FLUSH_CACHES, Plan
from packcall.rpc._arguments import check_seconds
from packcall.rpc._runner._source import Source
from packcall.rpc._tvm._trial import Trial, library_of
from packcall.runtime._system import usable_cores

if TYPE_CHECKING:
    from tvm.s_tir.meta_schedule.runner import (
        EvaluatorConfig,
        RunnerFuture,
        RunnerInput,
        RunnerResult,
    )

log = logging.getLogger("packcall.tuning")

_RETRIES = 2
_NOTICE_SECS = 15  # A wait for a board is logged this often.


class TuningRunner:
    """Time the trials of TVM's MetaSchedule on a board, as in `tune_tir(..., runner=runner)`.

    Each trial is linked on this machine and runs in a fresh worker, so the board needs no compiler
    and no TVM. A trial that crashes or runs out of time fails with that cause, and tuning goes on.
    If a board is lost, its trial runs again on another. A fault that would fail every trial, such
    as having no board, stops the tuning with its error.

    Args:
        on: A `Board`, or its `on`. All the boards of a key run trials at once.
        evaluator_config: TVM's `EvaluatorConfig`, which says how to time. By default, TVM's.
        session_timeout: The most seconds that a trial may hold its board. 0 is no limit.
        **options: The other keywords of `Board`, such as `tracker` and `credentials`.
    """

    __module__ = "packcall"

    def __new__(cls, *args: Any, **kwargs: Any) -> TuningRunner:
        """MetaSchedule takes only an instance of its own class, so that is added as a base here."""
        base = _tvm_runners().PyRunner._tvm_metadata["cls"]
        joined = type(cls.__name__, (cls, base), {"__module__": cls.__module__})
        runner: TuningRunner = base.__new__(joined)
        return runner

    def __init__(
        self,
        on: str | Board | None = None,
        evaluator_config: EvaluatorConfig | None = None,
        *,
        session_timeout: float = 10,
        **options: Any,
    ) -> None:
        if isinstance(on, rpc.Session):
            raise TypeError("each trial needs a session of its own, so `on` cannot be an open one")
        inspect.signature(Board).bind(on, **options)  # This refuses an unknown keyword.
        plan, limit = _plan_of(evaluator_config), check_seconds("session_timeout", session_timeout)
        source = place_of({"on": on, **options}).source()
        # TVM keeps the function that it is given, so a method of `self` would never be freed.
        self._trials = _Trials(source, plan, limit)
        super().__init__(self._trials.start)  # type: ignore[call-arg]

    def close(self) -> None:
        """Cancel the trials that remain, and log out of the board. Dropping a runner does too."""
        self._trials.close()

    def __enter__(self) -> TuningRunner:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<packcall.TuningRunner on {self._trials.source.key or 'this machine'}>"


class _Trials:
    """Turns MetaSchedule's inputs into jobs, and their outcomes into its results."""

    def __init__(self, source: Source, plan: Plan, session_timeout: float) -> None:
        self.source = source
        self._plan = plan
        self._session_timeout = session_timeout
        self._futures: weakref.WeakSet[Future[rpc.JobResult]] = weakref.WeakSet()
        self._runner = rpc.Runner._on(source, _RETRIES, None)
        self.close = weakref.finalize(self, self._runner.close)

    def start(self, inputs: Sequence[RunnerInput]) -> list[RunnerFuture]:
        """Start a round. It is all linked first, as the board may share this machine's cores."""
        with self._ending_on_error():
            with ThreadPoolExecutor(usable_cores()) as pool:
                trials = list(pool.map(self._trial, inputs))
            futures = self._runner.submit_all(trials)
            self._futures.update(futures)
            if not self.source.key:  # The board is this machine, where TVM would go on building.
                concurrent.futures.wait(futures)
        future_type = _tvm_runners().RunnerFuture
        return [future_type(each.done, functools.partial(self._result, each)) for each in futures]

    def _trial(self, given: RunnerInput) -> Trial:
        if given.device_type != "cpu":
            raise DeviceUnavailableError(
                f"packcall tunes kernels only for a board's CPU, and not for {given.device_type}"
            )
        tensors = [(tuple(map(int, each.shape)), str(each.dtype)) for each in given.args_info]
        return Trial(library_of(given.artifact_path), tensors, self._plan, self._session_timeout)

    def _result(self, future: Future[rpc.JobResult]) -> RunnerResult:
        with self._ending_on_error():
            while not future.done() and concurrent.futures.wait([future], _NOTICE_SECS).not_done:
                if self.source.waiting and not self.source.boards_held:
                    log.warning("%s", self.source.waiting)
            error = future.exception()
            if error is None:
                return _tvm_runners().RunnerResult(list(future.result().timings.results), None)
            if _stops_tuning(error):
                raise error
        cause = f"{type(error).__name__}: {error}"
        log.warning("A trial failed. %s", cause)  # TVM itself writes it only to a file.
        return _tvm_runners().RunnerResult(None, cause)

    @contextlib.contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        """Any error, or Ctrl-C, ends the tuning, so nobody will ask for the other results."""
        try:
            yield
        except BaseException as error:
            for future in list(self._futures):
                future.cancel()
            if isinstance(error, (Error, KeyboardInterrupt)):  # TVM would make it a RuntimeError.
                kind = type(error)
                importlib.import_module("tvm_ffi").register_error(f"packcall.{kind.__name__}", kind)
            raise


def _stops_tuning(error: BaseException) -> bool:
    """Return whether an error is no fault of its trial's, so that every other would have it too."""
    had_a_board = vars(error).get("attempts")
    return not had_a_board or isinstance(error, (rpc.NoBoardError, DeviceUnavailableError))


def _plan_of(config: EvaluatorConfig | None) -> Plan:
    config_type = _tvm_runners().EvaluatorConfig
    config = config_type() if config is None else config
    if not isinstance(config, config_type):
        raise TypeError(f"evaluator_config is TVM's EvaluatorConfig, not {config!r}")
    flush = FLUSH_CACHES if config.enable_cpu_cache_flush else ""
    plan = Plan(config.number, config.repeat, min_repeat_ms=config.min_repeat_ms, f_preproc=flush)
    return plan.checked()


def _tvm_runners() -> Any:
    return import_optional("tvm.s_tir.meta_schedule.runner", "TuningRunner", "tvm")
