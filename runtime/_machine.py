"""The one description of this machine that a server asks for, whatever runs its models.

The facts are also a global function, so asking a remote host is the same as asking this one.
"""

from __future__ import annotations

import platform
from typing import Any, NamedTuple

from packcall.ffi import DeviceUnavailableError, backend, register_func
from packcall.ffi._host import DeviceInfo
from packcall.ffi._local import LOCAL
from packcall.runtime import _formats
from packcall.runtime._system import (
    machine_name,
    peak_rss_bytes,
    reset_peak_rss,
    usable_cores,
    versions,
)


class Machine(NamedTuple):
    version: str  # Of packcall.
    backend: str
    devices: list[DeviceInfo]
    cores: int
    engines: list[str]


class Accelerator(NamedTuple):
    """One device that a server can be pinned to."""

    name: str  # Such as "usb:0".
    path: str


@register_func("packcall.board_facts")
def board_facts() -> dict[str, Any]:
    return {
        "name": machine_name(),
        "machine": platform.machine(),
        "system": f"{platform.system()} {platform.release()}",
        "cores": usable_cores(),
        "backend": backend,
        "versions": versions(),
        "peak_rss_mb": peak_rss_bytes() / 2**20,
    }


def describe(with_engines: bool) -> Machine:
    """Listing the engines loads their runtimes, which takes time and memory."""
    engines = _formats.working_engines() if with_engines else []
    devices = [*LOCAL.devices(), *_tpus()]
    return Machine(versions()["packcall"], backend, devices, usable_cores(), engines)


def _tpus() -> list[DeviceInfo]:
    from packcall.runtime._targets import _devices, _library

    try:
        found = _library.library()
    except DeviceUnavailableError:
        return []
    tpus = enumerate(_devices.devices(found))
    return [DeviceInfo("edge_tpu", index, tpu.name, found.version) for index, tpu in tpus]


def find_tpu(device: str) -> Accelerator:
    """Return the one Edge TPU that a server's `tpu` names."""
    from packcall.runtime._targets import _devices, check_device

    first, *others = tpus = _devices.matching(check_device(device))
    if others:
        names = ", ".join(each.name for each in tpus)
        raise ValueError(f"tpu (--tpu) must name one Edge TPU, and {device!r} fits {names}")
    return Accelerator(first.name, first.path)


def prepare_worker(tpu_path: str | None) -> None:
    """Hide every other TPU, if a path is given, and print what `explain_crash` looks for.

    A worker's peak memory also starts afresh with each model, so that it leaves out what receiving
    the file took, and what an earlier model did.
    """
    from packcall.runtime._targets import _devices, _symptoms

    if tpu_path:
        _devices.serve_only(tpu_path)
    _symptoms.print_log()
    register_func("packcall.before_loading_a_model", reset_peak_rss, override=True)


def explain_crash(output: str, fatal_signal: int | None) -> str | None:
    """Return the likely cause of a worker's death, with its remedy, if its output shows one."""
    from packcall.runtime._targets import _symptoms

    return _symptoms.after_crash(output, fatal_signal)
