"""Devices."""

from __future__ import annotations

import operator

from packcall.ffi._errors import DeviceUnavailableError
from packcall.ffi._host import DeviceInfo, Host
from packcall.ffi._local import LOCAL

CODES = {  # DLPack's
    "cpu": 1,
    "cuda": 2,
    "cuda_host": 3,
    "opencl": 4,
    "vulkan": 7,
    "metal": 8,
    "vpi": 9,
    "rocm": 10,
    "rocm_host": 11,
    "ext_dev": 12,
    "cuda_managed": 13,
    "oneapi": 14,
    "webgpu": 15,
    "hexagon": 16,
}


class Device:
    """Names a processor on this machine or on a remote one. It need not exist."""

    __slots__ = ("_host", "_index", "_kind")

    def __init__(self, kind: str, index: int = 0, *, _host: Host = LOCAL) -> None:
        if kind not in CODES:
            raise ValueError(f"unknown kind of device {kind!r}. The kinds are {', '.join(CODES)}.")
        if not 0 <= operator.index(index) < 2**31:
            raise ValueError(f"a device's index counts from 0, so it cannot be {index}")
        self._kind, self._index, self._host = kind, int(index), _host

    @property
    def kind(self) -> str:
        return self._kind

    @property
    def index(self) -> int:
        return self._index

    @property
    def exist(self) -> bool:
        return self._find() is not None

    @property
    def device_name(self) -> str:
        return self._require().name

    @property
    def driver_version(self) -> str | None:
        """The driver's version, or None for a CPU."""
        return self._require().driver_version

    def _find(self) -> DeviceInfo | None:
        wanted = self._kind, self._index
        return next((info for info in self._host.devices() if info[:2] == wanted), None)

    def _require(self) -> DeviceInfo:
        info = self._find()
        if info is None:
            present = ", ".join(f"{each.kind}({each.index})" for each in self._host.devices())
            advice = " OpenCL needs pyopencl and a driver there." if self._kind == "opencl" else ""
            raise DeviceUnavailableError(
                f"{self._host.name} has no {self._kind}({self._index}). It has {present}.{advice}"
            )
        return info

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Device):
            return NotImplemented
        return (self._kind, self._index, self._host) == (other._kind, other._index, other._host)

    def __hash__(self) -> int:
        return hash((self._kind, self._index))

    def __reduce__(self) -> tuple[object, ...]:
        if self._host is not LOCAL:
            raise TypeError(f"{self} belongs to a session, so it cannot be pickled")
        return Device, (self._kind, self._index)

    def __repr__(self) -> str:
        where = "" if self._host is LOCAL else f" on {self._host.name}"
        return f"{self._kind}({self._index}){where}"


def device(kind: str, index: int = 0) -> Device:
    """Return a device of this machine, such as `device("opencl", 0)`."""
    return Device(kind, index)


def cpu(index: int = 0) -> Device:
    """Return this machine's CPU."""
    return Device("cpu", index)


def check_device(dev: Device) -> Device:
    if not isinstance(dev, Device):
        raise TypeError(f"expected a device, such as packcall.cpu(0), not {type(dev).__name__}")
    dev._require()
    return dev
