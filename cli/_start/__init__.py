"""The `packcall` script's entry point, installed as `_packcall_start`.

It stands outside the package, so that it is already running while `packcall` is imported.
"""

import contextlib
import gc
import os
import signal
import sys
from collections.abc import Iterator

_BLAS_THREADS = "OPENBLAS_NUM_THREADS"
_RUN_MODELS = [[name] for name in ("bench", "compare", "eval", "recipe", "run", "sweep")]


def main() -> None:
    # NumPy would turn a KeyboardInterrupt into a long ImportError.
    usual = signal.getsignal(signal.SIGINT)
    if usual is signal.default_int_handler:
        signal.signal(signal.SIGINT, _interrupted)
    try:
        with _importing_quickly():
            import packcall.runtime
        runs_models = sys.argv[1:2] in _RUN_MODELS
        if runs_models and not any(x.startswith("--on") for x in sys.argv):
            # The worker should hold, and so count as its memory, nothing of the command's.
            from packcall.rpc._worker._fork_server import fork_early

            fork_early()
        with _importing_quickly():
            from packcall import cli

            if runs_models:  # The command would import these later, with the collector running.
                import packcall._job
                import packcall._render
                import packcall._tasks  # noqa: F401
    except ImportError as error:
        if os.environ.get("PACKCALL_TRACEBACK"):
            raise
        sys.exit(f"Error: {error}")
    signal.signal(signal.SIGINT, usual)
    try:
        cli.main()
    finally:
        gc.freeze()  # The collection at exit would visit every object, to no end.


@contextlib.contextmanager
def _importing_quickly() -> Iterator[None]:
    """Imports make next to no garbage. No command gains from the threads of NumPy's BLAS."""
    was_set = _BLAS_THREADS in os.environ
    os.environ.setdefault(_BLAS_THREADS, "1")
    gc.disable()
    yield
    gc.freeze()
    gc.enable()
    if not was_set:
        del os.environ[_BLAS_THREADS]


def _interrupted(number: int, _: object) -> None:
    os.write(2, b"Interrupted.\n")
    os._exit(128 + number)
