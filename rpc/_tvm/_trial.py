"""One trial of a MetaSchedule tuning run, as a job for `rpc.Runner`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from packcall.ffi import DeviceUnavailableError, Timings, empty
from packcall.ffi._timing import FILL, Plan, measure
from packcall.rpc._client._session import Session, upload_uncached
from packcall.rpc._runner._jobs import Job, Measured
from packcall.rpc._wire._payload import Outflow
from packcall.runtime._model import ModelBytes
from packcall.runtime.tvm._format import linked_kernels

_NAME = "trial.so"


def library_of(artifact: str) -> bytes:
    """Read what a builder exported, and return a library. A .tar is linked on this machine."""
    return linked_kernels(ModelBytes(Path(artifact).name, Path(artifact).read_bytes()))


@dataclass(frozen=True)
class Trial(Job):
    """Time a library's `main` on tensors that are made and filled on the board."""

    library: bytes = field(repr=False)
    tensors: Sequence[tuple[tuple[int, ...], str]]  # Each is a shape and a dtype.
    plan: Plan
    session_timeout: float

    def _prepare(self) -> Callable[[Session], Measured]:
        return self._time

    def _time(self, session: Session) -> Measured:
        board = session._peer
        upload_uncached(board, _NAME, Outflow.of_bytes(self.library))
        try:
            kernel = session.load_module(_NAME)["main"]
        except OSError as error:
            if "it was built for" not in str(error):
                raise
            raise DeviceUnavailableError(
                f"the target is for another processor than that of {session.name}, which is "
                f"{session.cpu(0).device_name}. Give the target that board's mtriple."
            ) from error
        args = [empty(shape, dtype, session.cpu(0)) for shape, dtype in self.tensors]
        board.get_function(FILL)(*args)
        return Timings(measure(board, kernel, args, **self.plan._asdict())), None, None, []
