"""Checks of the installation, of its way to a GPU, and of the board's fitness for timing."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
import platform
from collections.abc import Iterator
from pathlib import Path

import msgspec

from packcall.ffi import DeviceUnavailableError, ModelError, backend, get_global_func
from packcall.runtime._doctor import _coral, _edgetpu
from packcall.runtime._doctor._finding import (
    FAULT,
    WARNING,
    Case,
    Finding,
    explained,
    fault,
    ok,
    skipped,
    warning,
)
from packcall.runtime._formats import FORMATS
from packcall.runtime._measure import _sensors, _warnings
from packcall.runtime._measure._conditions import Reading
from packcall.runtime._model import Format
from packcall.runtime._pairings import LITERT, NEWEST_LITERT
from packcall.runtime._system import CPU_ONLY, glibc_version, versions
from packcall.runtime.tflite._format import FORMAT
from packcall.runtime.tflite._runtime import has_googles_pycoral

_OLDEST_GLIBC = 2, 27  # Of any TFLite runtime's wheel for a Python that packcall runs on.
_FOR_NATIVE = (
    "Models run without it. For --profile, or to run models from C, install an ai-edge-litert that "
    "it works with, which may take a newer Python or system."
)
_FOR_FURTHER = "Only {} needs it. Reinstall it, or try a release that suits this CPU and system."
_GPU_DRIVER = "Install the driver of the board's GPU, if it has one."
_GET_A_RUNTIME = f"Run `pip install --force-reinstall 'ai-edge-litert<={NEWEST_LITERT}'`."


def binding(case: Case) -> Iterator[Finding]:
    """The facts come back through the C core, which tries the binding in both directions."""
    facts = get_global_func("packcall.board_facts")()
    known = versions()
    yield ok(
        f"{backend}; packcall {known['packcall']}, Python {known['python']}, "
        f"NumPy {known['numpy']}, {facts['machine']}"
    )


def glibc(case: Case) -> Iterator[Finding]:
    """Whether the installed runtime loads on it is for the engines' checks to say."""
    version = glibc_version()
    if platform.system() != "Linux":
        yield skipped(f"{platform.system()} has no glibc.")
    elif not version:
        yield warning(
            "This system's C library is not glibc, which TFLite's wheels and libedgetpu need.",
            "Run `packcall deploy USER@HOST`, which brings a glibc of its own.",
        )
    elif tuple(map(int, version.split(".")[:2])) < _OLDEST_GLIBC:
        yield fault(
            f"glibc {version} is too old for the wheels of ai-edge-litert and tflite-runtime.",
            "Run `packcall deploy USER@HOST`, which brings a newer one, or upgrade the system.",
        )
    elif system := os.environ.get(CPU_ONLY):
        yield ok(f"{version}, which deploy brought. On {system}, models run only on the CPU.")
    else:
        yield ok(version)


def native_engine(case: Case) -> Iterator[Finding]:
    """Models run without it, and on an older board that is as it should be."""
    if not importlib.util.find_spec("ai_edge_litert"):
        yield skipped("Not in use, as it needs ai-edge-litert. There is no --profile without it.")
        return
    try:
        yield ok(FORMAT.engine_version("native"))
    except (ModelError, ImportError) as error:
        versions_here = (each.version for each in importlib.metadata.distributions(name=LITERT))
        if any(_coral.asks_for(LITERT, each) for each in versions_here):
            yield skipped("The LiteRT that goes with this libedgetpu is too old for --profile.")
        else:
            yield explained(WARNING, error, _FOR_NATIVE)


def interpreter_engine(case: Case) -> Iterator[Finding]:
    try:
        yield ok(FORMAT.engine_version("interpreter"))
    except (ModelError, ImportError) as error:
        yield explained(FAULT, error, _GET_A_RUNTIME)


def further_runtimes(case: Case) -> Iterator[Finding]:
    """These are extras, so one that is missing goes unmentioned, and a broken one is no fault."""
    for kind in FORMATS[1:]:
        try:
            kind.engine_version(kind.engines[0])
        except ModelError:
            continue
        try:
            yield ok(get_global_func(f"packcall.{kind.name}.open_runtime")())
        except ModelError as error:
            yield warning(str(error), _FOR_FURTHER.format(kind.title))


def gpu(case: Case) -> Iterator[Finding]:
    """Check that each runtime can reach the GPU. If one can, the others' faults are warnings."""
    if case.gpu is None:
        return
    findings = [(kind, _examine_gpu(kind, case.gpu)) for kind in FORMATS]
    usable = any(works for _, (_, works) in findings)
    for kind, (finding, _) in findings:
        finding.summary = f"For {kind.title}: {finding.summary}"
        if usable and finding.status == FAULT:
            finding.status = WARNING
        yield finding


def _examine_gpu(kind: Format, index: int) -> tuple[Finding, bool]:
    try:
        kind.engine_version(kind.engines[0])
    except ModelError as error:
        if kind is not FORMATS[0]:  # The others are extras.
            return skipped(str(error)), False
    try:
        name, driver, is_software = get_global_func(f"packcall.{kind.name}.gpu")(index)
    except (DeviceUnavailableError, ModelError, ValueError) as error:
        return explained(FAULT, error, _GPU_DRIVER), False
    if is_software:
        summary = f"{name} ({driver}) is a software GPU, which runs on the CPU."
        return warning(summary, _GPU_DRIVER), True
    return ok(f"{name} ({driver})"), True


def conditions(case: Case) -> Iterator[Finding]:
    now, setting = msgspec.convert(_sensors.reading(), Reading), _sensors.setting()
    slowed = _warnings.throttling(set(now.flags), now) or _warnings.slow_clocks(now)
    warnings = [*slowed, *_warnings.hot_tpus(now.tpus)]
    if "under_voltage" in now.past_flags and "under_voltage" not in now.flags:
        warnings.append(f"The board's supply voltage has been too low. {_warnings.POWER_REMEDY}")
    yield from (explained(WARNING, each, "") for each in warnings)
    if not warnings:
        heat = "" if now.temperature_c is None else f"{now.temperature_c:.0f} C"
        load = "" if now.load is None else f"load {now.load:.2f}"
        battery = f"battery {now.battery.percent}%" if now.battery else ""
        hardware = setting["board_model"], setting.get("chip"), setting["cpu"]
        yield ok(", ".join(filter(None, [*hardware, heat, battery, load])))


def pycoral(case: Case) -> Iterator[Finding]:
    spec = importlib.util.find_spec("pycoral")
    if spec is None or spec.origin is None:  # A mere folder of that name is not a package.
        yield ok("Not installed, and not needed.")
    elif has_googles_pycoral():
        yield ok("Google's is installed.")
    else:
        yield Finding(
            FAULT if _edgetpu.tpu_matters(case) else WARNING,
            f"The pycoral in {Path(spec.origin).parent} is not Google's. PyPI's package of that "
            "name has nothing to do with the Edge TPU.",
            "Run `pip uninstall pycoral`. packcall needs only libedgetpu.",
        )
