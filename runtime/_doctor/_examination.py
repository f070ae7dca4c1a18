"""The checks, in order. Each yields its findings, or none if it does not apply.

They run in a child process, so that one that crashes or hangs is only a finding. The child reads a
request a line, and writes a line of findings. One child serves until it is lost.
"""

from __future__ import annotations

import contextlib
import json
import os
import pkgutil
import selectors
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, NamedTuple

import msgspec

from packcall.runtime._child import ending, start
from packcall.runtime._doctor import _edgetpu, _software
from packcall.runtime._doctor._finding import FAULT, Case, Finding, fault, for_this_install, skipped
from packcall.runtime._targets import parse

_REINSTALL = "Reinstall packcall in a new virtual environment. If that fails too, report a bug."
_RUNTIME = (
    "The TFLite runtime may not suit this CPU or system. Reinstall ai-edge-litert, or replace it: "
    "`pip uninstall ai-edge-litert && pip install tflite-runtime 'numpy<2'`."
)
_FURTHER = "ONNX Runtime or TVM may not suit this CPU or system. Remove it, or try another release."
_LIBRARY = "Reinstall libedgetpu, in a build for this system, and plug the TPU in again."
_DRIVER = "A device or its driver may be stuck. Read `sudo dmesg`, and restart the board."


class Check(NamedTuple):
    name: str
    function: Callable[[Case], Iterable[Finding]]
    if_lost: str  # The remedy for a crash or a hang.
    needs: Sequence[str] = ()  # It is skipped if one of these found a fault.
    seconds: float = 60  # Importing a runtime from a cold SD card is slow.


_TO_OPEN = "libedgetpu", "devices", "permissions", "holder", "interpreter engine"
CHECKS = [
    Check("binding", _software.binding, _REINSTALL),
    Check("glibc", _software.glibc, _REINSTALL),
    Check("native engine", _software.native_engine, _RUNTIME),
    Check("interpreter engine", _software.interpreter_engine, _RUNTIME),
    Check("further runtimes", _software.further_runtimes, _FURTHER),
    Check("conditions", _software.conditions, _DRIVER, seconds=20),
    Check("gpu", _software.gpu, _DRIVER),
    Check("pycoral", _software.pycoral, _REINSTALL),
    Check("libedgetpu", _edgetpu.library, _LIBRARY, seconds=20),
    Check("devices", _edgetpu.devices, _DRIVER, seconds=20),
    Check("permissions", _edgetpu.permissions, _DRIVER, seconds=20),
    Check("page size", _edgetpu.page_size, _DRIVER, seconds=20),
    Check("usb speed", _edgetpu.usb_speed, _DRIVER, seconds=20),
    Check("holder", _edgetpu.holder, _DRIVER, ["libedgetpu", "devices"], seconds=20),
    Check("self-test", _edgetpu.self_test, _LIBRARY, _TO_OPEN, seconds=120),
    Check("tpu runtime", _edgetpu.pairing, _RUNTIME, ["libedgetpu", "interpreter engine"]),
]


def examine(target: str, model: bytes) -> list[Finding]:
    """A TPU is checked if the target asks for one, or if one is plugged in."""
    with tempfile.NamedTemporaryFile(suffix=".tflite") as file:
        file.write(model)
        file.flush()
        kind, device, *_ = parse(target)
        gpu = int(device or 0) if kind == "gpu" else None
        case = Case(device if kind == "edge_tpu" else None, file.name if model else "", gpu)
        return list(run(CHECKS, case))


def run(checks: Iterable[Check], case: Case) -> Iterator[Finding]:
    faulty: set[str] = set()
    with contextlib.closing(Child()) as child:
        for check in checks:
            if unmet := [name for name in check.needs if name in faulty]:
                findings = [skipped(f"Fix first: {', '.join(unmet)}.")]
            else:
                function = f"{check.function.__module__}:{check.function.__name__}"
                findings = child.run(function, case, check.seconds, check.if_lost)
            for finding in findings:
                finding.check = check.name
                finding.remedy = for_this_install(finding.remedy)
                if finding.status == FAULT:
                    faulty.add(check.name)
                yield finding


_OUTPUT_BYTES = 1000
_DYING_SECS = 2


class Child:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._output: IO[bytes] = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115

    def run(self, function: str, case: Case, seconds: float, remedy: str) -> list[Finding]:
        """Call the check `module:name`. `remedy` is for when it does not come to an end."""
        self._output.truncate(0)
        try:
            return self._ask(function, case, seconds)
        except (EOFError, OSError) as error:
            self._stop()
            return [fault(f"The check {error}.{self._last_output()}", remedy)]

    def close(self) -> None:
        self._stop()
        self._output.close()

    def _ask(self, function: str, case: Case, seconds: float) -> list[Finding]:
        process = self._process = self._process or self._start()
        assert process.stdin
        assert process.stdout
        with contextlib.suppress(BrokenPipeError):
            os.write(process.stdin.fileno(), json.dumps([function, case]).encode() + b"\n")
        with selectors.DefaultSelector() as selector:
            selector.register(process.stdout, selectors.EVENT_READ)
            if not selector.select(seconds):
                raise TimeoutError(f"did not finish in {seconds:g} s")
        if not (line := process.stdout.readline()).endswith(b"\n"):
            status = self._stop(_DYING_SECS)
            raise EOFError("stopped answering" if status is None else ending(status))
        answer = json.loads(line)
        if isinstance(answer, str):
            raise EOFError(f"raised {answer.rstrip('.')}")
        return msgspec.convert(answer, list[Finding])

    def _start(self) -> subprocess.Popen[bytes]:
        try:
            pipe = subprocess.PIPE
            return start(f"{__name__}:serve", stdin=pipe, stdout=pipe, stderr=self._output)
        except OSError as error:
            raise OSError(f"could not start {sys.executable}: {error.strerror}") from None

    def _stop(self, patience: float = 0) -> int | None:
        """Return the child's status. One stuck in a driver cannot be killed, and is left."""
        process, self._process = self._process, None
        if process is None:
            return None
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(patience)
        process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_DYING_SECS)
        for pipe in filter(None, (process.stdin, process.stdout)):
            pipe.close()
        return process.returncode

    def _last_output(self) -> str:
        self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - _OUTPUT_BYTES))
        output = self._output.read().decode(errors="replace").strip()
        return f" Last output: {output}" if output else ""


def serve() -> None:
    """The child's side. Whatever a library prints goes to standard error."""
    with open(os.dup(1), "w") as answers:
        os.dup2(2, 1)
        for line in sys.stdin:
            function, case = json.loads(line)
            answer: object
            try:
                answer = [each.plain() for each in pkgutil.resolve_name(function)(Case(*case))]
            except Exception as error:
                answer = f"{type(error).__name__}: {error}"
            print(json.dumps(answer), file=answers, flush=True)
