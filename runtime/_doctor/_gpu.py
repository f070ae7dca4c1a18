"""Whether each installed runtime can reach the GPU: its library, a driver, and permission."""

from __future__ import annotations

from collections.abc import Iterator

from packcall.ffi import DeviceUnavailableError, ModelError, get_global_func
from packcall.runtime._doctor._finding import (
    FAULT,
    WARNING,
    Case,
    Finding,
    explained,
    ok,
    skipped,
    warning,
)
from packcall.runtime._formats import FORMATS
from packcall.runtime._model import Format

_DRIVER = "Install the driver of the board's GPU, if it has one."


def runtimes(case: Case) -> Iterator[Finding]:
    """That one runtime cannot use the GPU is only a warning, if another can."""
    if case.gpu is None:
        return
    findings = [(kind, _examine(kind, case.gpu)) for kind in FORMATS]
    usable = any(works for _, (_, works) in findings)
    for kind, (finding, _) in findings:
        finding.summary = f"For {kind.title}: {finding.summary}"
        if usable and finding.status == FAULT:
            finding.status = WARNING
        yield finding


def _examine(kind: Format, index: int) -> tuple[Finding, bool]:
    try:
        kind.engine_version(kind.engines[0])
    except ModelError as error:
        if kind is not FORMATS[0]:  # The others are extras.
            return skipped(str(error)), False
    try:
        name, driver, is_software = get_global_func(f"packcall.{kind.name}.gpu")(index)
    except (DeviceUnavailableError, ModelError, ValueError) as error:
        return explained(FAULT, error, _DRIVER), False
    if is_software:
        return warning(
            f"{name} ({driver}) is a software GPU, which runs on the CPU.", _DRIVER
        ), True
    return ok(f"{name} ({driver})"), True
