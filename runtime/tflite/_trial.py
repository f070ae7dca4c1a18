"""Trying a library with a runtime in a child process, where a crash does no harm.

Nothing else tells whether they fit: a library passes the runtime structures whose size has changed
between versions, and reports the same version either way.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import platform
import resource
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from packcall.ffi import DeviceUnavailableError, ModelError
from packcall.runtime._atomic import replacing
from packcall.runtime._child import command, die_with_parent, ending, quoting, run
from packcall.runtime._system import user_cache
from packcall.runtime._targets import _symptoms
from packcall.runtime._targets._devices import Tpu, obstacle
from packcall.runtime._targets._library import Library
from packcall.runtime.tflite import _runtime
from packcall.runtime.tflite._plugin import Delegate, RefusedError, split_operators
from packcall.runtime.tflite._runtime import Runtime

_TPU_TIMEOUT = 60  # Seconds. A USB device opens in about 3.
_OTHER_TIMEOUT = 600  # Other delegates compile the model.

# Not 0 or 1, with which a library or Python might end the process.
PASSED, REFUSED, FAILED, UNUSED, UNFIT = 40, 41, 42, 43, 44


class BrokenTpuError(DeviceUnavailableError):
    """One TPU failed in a way that another might not."""


class Verdict(NamedTuple):
    works: bool
    reason: str = ""  # If it does not: the cause, the remedy and the output.
    model: str = ""  # The digest of the model that failed, which may itself have been the fault.


_unsaved: dict[Path, Verdict] = {}


def verdict_file(library: Library, runtime: Runtime, options: Mapping[str, str]) -> Path:
    """A pair is known by its files, so replacing either one calls for a new trial."""
    facts: list[object] = [platform.machine(), runtime.description]
    for path in library.path, runtime.module.__file__:
        with contextlib.suppress(OSError):
            status = os.stat(path)
            facts += status.st_size, status.st_mtime_ns
        facts.append(path)
    if not library.is_edge_tpu:  # Another delegate's options may choose quite different code.
        facts.append(sorted(options.items()))
    digest = hashlib.sha256(repr(facts).encode()).hexdigest()
    return Path(user_cache("delegates", f"{digest[:16]}.json"))


def recall(file: Path) -> Verdict | None:
    try:
        return Verdict(**json.loads(file.read_bytes()))
    except (OSError, TypeError, ValueError):
        return _unsaved.get(file)


def remember(file: Path, verdict: Verdict) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(file) as draft:
            draft.write_text(json.dumps(verdict._asdict()))
    except OSError:  # A read-only home costs a trial in each process.
        _unsaved[file] = verdict


class Pair(NamedTuple):
    """A library and a runtime, with what the delegate is given. The caller has locked `tpu`."""

    library: Library
    runtime: Runtime
    options: dict[str, str]
    tpu: Tpu | None

    def __str__(self) -> str:
        return f"{self.library.path} with {self.runtime.description}"

    def ensure_safe(self, model: bytes) -> None:
        """Raise unless the pair is known to be safe, or proves to be on this model."""
        file = verdict_file(self.library, self.runtime, self.options)
        known = recall(file)
        if known and known.works:
            return
        if known and known.model == hashlib.sha256(model).hexdigest():
            raise DeviceUnavailableError(f"{known.reason} (To try again, delete {file}.)")
        self.attempt(model)

    def attempt(self, model: bytes) -> str | None:
        """Run a trial; without a model, only open the device. Remember what it proves of the pair.

        Raises for a crash, a failed load or a known symptom. Returns the output of any other
        failure, which may be down to the zeros and the stored shapes that a trial uses.
        """
        status, output = self._spawn(model)
        file = verdict_file(self.library, self.runtime, self.options)
        if status == PASSED:
            if model:
                remember(file, Verdict(True))
            return None
        if status == REFUSED:
            raise self._refusal(output)
        cause = _symptoms.diagnose(output)
        if status == UNUSED or (status == FAILED and not cause):
            return output
        if not cause and -status in _symptoms.FAULTS and model:
            cause = self._mismatch()
        failed = status in (FAILED, UNFIT)
        if status == UNFIT and not cause:
            cause = "It cannot load this model. If it loads no other, the two do not match."
        message = f"{self} {'failed' if failed else ending(status)} in a trial in a child process."
        if cause:
            message += f" {cause}"
        message += quoting(output)
        if cause in (_symptoms.MISMATCH, self._mismatch()):
            remember(file, Verdict(False, message, hashlib.sha256(model).hexdigest()))
        elif cause == _symptoms.USB_FAILURE and self.tpu:
            raise BrokenTpuError(message)
        elif failed and cause != _symptoms.USB_FAILURE:
            raise ModelError(message)
        raise DeviceUnavailableError(message)

    def open(self) -> Delegate:
        try:
            return Delegate(self.library, self.options, self.tpu)
        except RefusedError as error:
            said = str(error)
        if self.tpu and not said:  # It gives a reason only on stderr, which we can read in a child.
            self.attempt(b"")
        raise self._refusal(said)

    def _spawn(self, model: bytes) -> tuple[int, str]:
        arguments = self.library.path, self.runtime.package, self.options, self.tpu
        timeout = _TPU_TIMEOUT if self.tpu else _OTHER_TIMEOUT
        try:
            return run(command(f"{__name__}:_child_main", *arguments), timeout, model)
        except subprocess.TimeoutExpired as error:
            remedy = "Unplug the TPU, or restart the board" if self.tpu else "Check its device"
            raise (BrokenTpuError if self.tpu else DeviceUnavailableError)(
                f"{self} hung for {timeout} s in a trial in a child process. {remedy}, and try "
                f"again.{quoting((error.output or b'').decode(errors='replace'))}"
            ) from None
        except OSError as error:
            raise DeviceUnavailableError(f"cannot start a trial of {self}: {error}") from None

    def _mismatch(self) -> str:
        if self.tpu:
            return _symptoms.MISMATCH
        return "The two may not match. Use a build of the delegate for this runtime's version."

    def _refusal(self, output: str) -> DeviceUnavailableError:
        if not self.tpu:
            return DeviceUnavailableError(
                f"{self.library.path} made no delegate from the options {self.options}. Check "
                f"them, and that its device is there and free.{quoting(output)}"
            )
        cause = obstacle(self.tpu) or (
            "a program other than packcall may have it, or it lacks power or permission. Stop "
            "that program, or plug the TPU in again. `packcall doctor` checks permissions."
        )
        return BrokenTpuError(
            f"libedgetpu cannot open the Edge TPU {self.tpu}: {cause}{quoting(output)}"
        )


def _child_main(*arguments: Any) -> NoReturn:
    """Read a model, if there is one, and exit with a status that says how far it got."""
    die_with_parent()  # The parent's lock on the device ends with the parent.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os._exit(_attempt(*arguments))


def _attempt(path: str, package: str, options: dict[str, str], tpu: list[str] | None) -> int:
    model = sys.stdin.buffer.read()
    library, module = Library(path), _runtime.load((package,)).module
    if not model and hasattr(library.dll, "edgetpu_verbosity"):
        library.dll.edgetpu_verbosity(1)  # Only then does it say why a device cannot be opened.
    try:
        delegate = Delegate(library, options, Tpu(*tpu) if tpu else None)
    except RefusedError as error:
        print(error)
        return REFUSED
    return _run_model(delegate, module, model, fixed_shapes=bool(tpu)) if model else PASSED


def _run_model(delegate: Delegate, module: Any, model: bytes, fixed_shapes: bool) -> int:
    """A failure is FAILED if other inputs or shapes might mend it, and otherwise UNFIT."""
    failure = UNFIT
    try:
        interpreter = delegate.interpreter(module, model, num_threads=1)
        if not split_operators(interpreter)[0]:
            return UNUSED
        failure = UNFIT if fixed_shapes else FAILED
        interpreter.allocate_tensors()
        failure = FAILED
        for port in interpreter.get_input_details():
            interpreter.set_tensor(port["index"], np.zeros(port["shape"], port["dtype"]))
        interpreter.invoke()
    except (RuntimeError, ValueError) as error:
        print(error)
        return failure
    return PASSED
