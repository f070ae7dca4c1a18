"""The Edge TPUs of this machine, as libedgetpu and as the kernel see them. Names are pycoral's.

libedgetpu lists a USB device that has its firmware apart from one that has not, so its numbers
change at the first use. Ours follow the paths, and so stay while the same ports are in use.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from packcall.ffi import DeviceUnavailableError
from packcall.runtime._system import find, root, text
from packcall.runtime._targets._library import Library, library

USB_IDS = "1a6e:089a", "18d1:9302"  # A device has the first at power-on, and the second once used.
_PCI_ID = "0x1ac1:0x089a"
_USB_NODES = "/dev/bus/usb"
_SERVED = "_PACKCALL_SERVED_TPU"


class Tpu(NamedTuple):
    name: str  # Such as "usb:0". It is "" for one that only the kernel has listed.
    kind: str  # "usb" or "pci".
    path: str  # This is /dev/apex_N for a PCIe device with a driver, and else its folder in /sys.

    @property
    def node(self) -> str:
        """The file that a process must open, or "" if there is none."""
        if self.kind == "pci":
            return self.path if Path(self.path).name.startswith("apex_") else ""
        bus, number = self.attribute("busnum"), self.attribute("devnum")
        return f"{_USB_NODES}/{bus:0>3}/{number:0>3}" if bus and number else ""

    @property
    def usb_id(self) -> str:
        return f"{self.attribute('idVendor')}:{self.attribute('idProduct')}"

    @property
    def location(self) -> str:
        """Its USB port or PCI address."""
        has_driver = self.kind == "pci" and self.node
        return ((self._folder / "device").resolve() if has_driver else self._folder).name

    @property
    def lacks_interrupts(self) -> bool:
        """The PCIe driver then still makes its node, but refuses to run anything."""
        return self.attribute("status") == "LAMED"

    def attribute(self, name: str) -> str:
        """Read one of its files in /sys. Return "" if it has none of that name."""
        return text(self._folder / name)

    @property
    def _folder(self) -> Path:
        if self.kind == "pci" and self.node:
            return root() / "sys/class/apex" / Path(self.path).name
        return root() / self.path.lstrip("/")

    def __str__(self) -> str:
        return f"{self.name} ({self.path})"


def serve_only(path: str) -> None:
    """Hide every other TPU from this process and its children: its host is several boards."""
    os.environ[_SERVED] = path


def devices(found: Library | None = None) -> list[Tpu]:
    """List the TPUs, PCIe first. Raises DeviceUnavailableError if there is no libedgetpu."""
    tpus: list[Tpu] = []
    for kind, path in sorted((found or library()).list_devices(), key=_natural_order):
        tpus.append(Tpu(f"{kind}:{sum(each.kind == kind for each in tpus)}", kind, path))
    return [each for each in tpus if _is_served(each)]


def attached(device: str = "") -> list[Tpu]:
    """List the TPUs that the kernel sees and a checked device string allows, PCIe first."""
    kind, _, index = device.partition(":")
    tpus = [each for each in _on_buses() if kind in ("", each.kind) and _is_served(each)]
    if index:  # The numbers are libedgetpu's. Without it, any device may be the one.
        with contextlib.suppress(DeviceUnavailableError):
            paths = [each.path for each in matching(device)]
            tpus = [each for each in tpus if each.path in paths]
    return tpus


def _on_buses() -> Iterator[Tpu]:
    driven = [Tpu("", "pci", f"/dev/{each.name}") for each in find("sys/class/apex/apex_*")]
    by_address = {each.location: each for each in driven}
    for folder in find("sys/bus/pci/devices/*"):
        card = Tpu("", "pci", f"/sys/bus/pci/devices/{folder.name}")
        if f"{card.attribute('vendor')}:{card.attribute('device')}" == _PCI_ID:
            yield by_address.get(folder.name, card)
    for folder in find("sys/bus/usb/devices/*"):
        if (tpu := Tpu("", "usb", f"/sys/bus/usb/devices/{folder.name}")).usb_id in USB_IDS:
            yield tpu


def _is_served(tpu: Tpu) -> bool:
    return os.environ.get(_SERVED) in (None, tpu.path)


def matching(device: str, found: Library | None = None) -> list[Tpu]:
    """The TPUs, one at least, that a checked device string allows."""
    tpus = devices(found)
    served = os.environ.get(_SERVED)
    kind, _, index = device.partition(":")
    if kind and index:
        chosen = [each for each in tpus if each.name == f"{kind}:{int(index)}"]
    elif index:
        chosen = tpus[int(index) : int(index) + 1]
    else:
        chosen = [each for each in tpus if kind in ("", each.kind)]
    if chosen:
        return chosen
    if tpus:
        which = "This board serves only" if served else "This machine has"
        raise DeviceUnavailableError(
            f"there is no Edge TPU {device!r}. {which} {', '.join(map(str, tpus))}."
        )
    where = f" at {served}, which this board serves" if served else ""
    raise DeviceUnavailableError(
        f"libedgetpu finds no Edge TPU{where}. Plug one in: `lsusb` shows it as 1a6e:089a or "
        "18d1:9302. A PCIe one needs the gasket driver, which makes /dev/apex_0. A container "
        "needs the device passed in."
    )


def obstacle(tpu: Tpu) -> str | None:
    """Say why this user cannot open a TPU, if the kernel shows it."""
    if tpu.lacks_interrupts:
        return "its driver got no interrupts. `packcall doctor` has the remedy for this board."
    if os.path.exists(tpu.node) and not os.access(tpu.node, os.R_OK | os.W_OK):
        return (
            f"this user may not open {tpu.node}. `packcall doctor` gives the commands to allow it."
        )
    return None


def outsider(tpu: Tpu) -> str | None:
    """Describe another process that the kernel shows to have the device, packcall or not."""
    if tpu.kind == "pci":
        owner = tpu.attribute("device_owner")
        return None if owner in ("", "0", str(os.getpid())) else f"process {owner}"
    drivers = (interface / "driver" for interface in Path(tpu.path).glob("*:*"))
    if not any(driver.resolve().name == "usbfs" for driver in drivers):  # libusb's claim.
        return None
    found = openers(tpu.node)
    if os.getpid() in found:  # libedgetpu shares a device within a process.
        return None
    return next(iter(found.values()), "a program other than packcall")


def openers(node: str) -> dict[int, str]:
    """Describe the processes that have a file open, by id. Only root can see other users'."""
    found = {}
    for process in find("proc/[0-9]*"):
        with contextlib.suppress(OSError):
            for descriptor in (process / "fd").iterdir():
                with contextlib.suppress(OSError):
                    if os.readlink(descriptor) == node:
                        name = text(process / "comm")
                        found[int(process.name)] = f"process {process.name} ({name})"
    return found


def _natural_order(record: tuple[str, str]) -> tuple[str, str]:
    return record[0], re.sub(r"[0-9]+", lambda digits: digits[0].zfill(8), record[1])
