"""This process, as a host."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator

from packcall.ffi._function import Function
from packcall.ffi._host import DeviceInfo, Host
from packcall.ffi._registry import get_global_func


class _Local(Host):
    name = "this machine"

    def get_function(self, name: str) -> Function:
        return get_global_func(name)

    def devices(self) -> Iterator[DeviceInfo]:
        # Lazily, so that asking about the CPU never starts an OpenCL driver.
        yield DeviceInfo("cpu", 0, os.uname().machine, None)
        yield from _opencl_devices()


@functools.cache
def _opencl_devices() -> list[DeviceInfo]:
    try:
        import pyopencl
    except ImportError:
        return []
    try:
        found = [each for platform in pyopencl.get_platforms() for each in platform.get_devices()]
    except pyopencl.Error:  # This is how OpenCL says that it has no platform.
        return []
    return [
        DeviceInfo("opencl", index, each.name.strip(), each.driver_version)
        for index, each in enumerate(found)
    ]


LOCAL: Host = _Local()
