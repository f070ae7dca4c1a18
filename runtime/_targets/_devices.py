"""The Edge TPUs of this machine, by pycoral's names.

libedgetpu lists a USB device that has its firmware apart from one that has not, so its numbers
change at the first use. Ours follow the paths, and so stay while the same ports are in use.
"""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple

from packcall.ffi import DeviceUnavailableError
from packcall.runtime._system import find, text
from packcall.runtime._targets._library import Library, library

_APEX = Path("/sys/class/apex")
_USB_NODES = Path("/dev/bus/usb")
_SERVED = "_PACKCALL_SERVED_TPU"


class Tpu(NamedTuple):
    name: str  # Such as "usb:0".
    kind: str  # "usb" or "pci".
    path: str  # A folder in /sys/bus/usb/devices, or /dev/apex_N.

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
    return [each for each in tpus if is_served(each.path)]


def is_served(path: str) -> bool:
    return os.environ.get(_SERVED) in (None, path)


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


def lacks_interrupts(path: str) -> bool:
    """The PCIe driver then still makes its node, but refuses to run anything."""
    return text(f"sys/class/apex/{Path(path).name}/status") == "LAMED"


def obstacle(tpu: Tpu) -> str | None:
    """Why this user cannot open a TPU, with the remedy; or None."""
    if lacks_interrupts(tpu.path):
        return "its driver got no interrupts. `packcall doctor` has the remedy for this board."
    node = _node(tpu)
    if node is None or not node.exists() or os.access(node, os.R_OK | os.W_OK):
        return None
    if tpu.kind == "pci":
        rule, group = 'SUBSYSTEM=="apex", MODE="0660", GROUP="apex"', "apex"
    else:
        rule, group = "that gives both 1a6e:089a and 18d1:9302 to plugdev", "plugdev"
    return (
        f"this user may not open {node}. Add a udev rule {rule}, run "
        f"`sudo groupadd -f {group} && sudo usermod -aG {group} $USER`, and log in again."
    )


def outsider(tpu: Tpu) -> str | None:
    """Another process that the kernel shows to have the device, even if it is not packcall."""
    if tpu.kind == "pci":
        with contextlib.suppress(OSError, ValueError):
            owner = int((_APEX / Path(tpu.path).name / "device_owner").read_text())
            return None if owner in (0, os.getpid()) else f"process {owner}"
        return None
    drivers = (interface / "driver" for interface in Path(tpu.path).glob("*:*"))
    if not any(driver.resolve().name == "usbfs" for driver in drivers):  # libusb's claim.
        return None
    found = openers(str(_node(tpu)))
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


def _node(tpu: Tpu) -> Path | None:
    if tpu.kind == "pci":
        return Path(tpu.path)
    try:
        bus, number = (int(Path(tpu.path, name).read_text()) for name in ("busnum", "devnum"))
    except (OSError, ValueError):
        return None
    return _USB_NODES / f"{bus:03}" / f"{number:03}"


def _natural_order(record: tuple[str, str]) -> tuple[str, str]:
    return record[0], re.sub(r"[0-9]+", lambda digits: digits[0].zfill(8), record[1])
