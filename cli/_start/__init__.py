"""The `packcall` script's entry point, installed as `_packcall_start`.

It stands outside the package, so that it is already running while `packcall` is imported.
"""

import gc
import os
import signal
import sys

_BLAS_THREADS = "OPENBLAS_NUM_THREADS"


def main() -> None:
    # NumPy would turn a KeyboardInterrupt into a long ImportError.
    usual = signal.getsignal(signal.SIGINT)
    if usual is signal.default_int_handler:
        signal.signal(signal.SIGINT, _interrupted)
    # No command gains from the threads of NumPy's BLAS, which are slow to start and spin when idle.
    was_set = _BLAS_THREADS in os.environ
    os.environ.setdefault(_BLAS_THREADS, "1")
    gc.disable()  # Imports make many objects, and next to no garbage.
    try:
        from packcall import cli
    except ImportError as error:
        if os.environ.get("PACKCALL_TRACEBACK"):
            raise
        sys.exit(f"Error: {error}")
    gc.freeze()
    gc.enable()
    if not was_set:
        del os.environ[_BLAS_THREADS]
    signal.signal(signal.SIGINT, usual)
    cli.main()


def _interrupted(number: int, _: object) -> None:
    os.write(2, b"Interrupted.\n")
    os._exit(128 + number)
