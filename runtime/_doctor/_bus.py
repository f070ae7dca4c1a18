"""The Edge TPUs that the kernel sees, with or without libedgetpu, and who may open each."""

from __future__ import annotations

import contextlib
import grp
import os
import pwd
import re
import stat
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from packcall.ffi import DeviceUnavailableError
from packcall.runtime._doctor import _coral
from packcall.runtime._doctor._finding import Case, Finding, fault, ok, warning
from packcall.runtime._system import find, integer, root, text
from packcall.runtime._targets._devices import is_served, lacks_interrupts, matching

USB_IDS = "1a6e:089a", "18d1:9302"  # Before its first use, and after.
_PCI_ID = "0x1ac1", "0x089a"
_USB_3_MBPS = 5000
_DRIVERS_PAGE_SIZE = 4096


class Tpu(NamedTuple):
    bus: str  # "usb" or "pci", as in a device string.
    place: str
    node: str  # What a process must open. A PCIe device without its driver has none.
    usb_id: str = ""
    mbps: float | None = None

    @property
    def path(self) -> str:
        """What libedgetpu calls it."""
        return f"/sys/bus/usb/devices/{self.place}" if self.bus == "usb" else self.node

    def __str__(self) -> str:
        return f"{'USB' if self.bus == 'usb' else 'PCIe'} Edge TPU at {self.place}"


def tpu_matters(case: Case) -> bool:
    return case.device is not None or bool(attached(case))


def attached(case: Case) -> list[Tpu]:
    """Those that this board serves and the target allows."""
    bus, _, index = (case.device or "").partition(":")
    tpus = [tpu for tpu in (*_on_pci(), *_on_usb()) if bus in ("", tpu.bus)]
    if index:  # The numbers are libedgetpu's. Without it, any device may be the one.
        with contextlib.suppress(DeviceUnavailableError):
            paths = [each.path for each in matching(f"{bus}:{index}")]
            tpus = [tpu for tpu in tpus if tpu.path in paths]
    return [tpu for tpu in tpus if is_served(tpu.path)]


def _on_usb() -> Iterator[Tpu]:
    for device in find("sys/bus/usb/devices/*"):
        usb_id = f"{text(device / 'idVendor')}:{text(device / 'idProduct')}"
        if usb_id in USB_IDS:
            bus, number = (integer(device / name) or 0 for name in ("busnum", "devnum"))
            speed = text(device / "speed")  # It may be "1.5", or "unknown".
            mbps = float(speed) if speed.replace(".", "", 1).isdecimal() else None
            yield Tpu("usb", device.name, f"/dev/bus/usb/{bus:03}/{number:03}", usb_id, mbps)


def _on_pci() -> Iterator[Tpu]:
    bound = find("sys/class/apex/apex_*")
    nodes = {(apex / "device").resolve().name: f"/dev/{apex.name}" for apex in bound}
    for device in find("sys/bus/pci/devices/*"):
        if (text(device / "vendor"), text(device / "device")) == _PCI_ID:
            yield Tpu("pci", device.name, nodes.get(device.name, ""))


def defect(tpu: Tpu) -> Finding | None:
    """Why no user at all could open it."""
    if not tpu.node:
        return fault(f"The {tpu} has no driver.", _coral.get_driver())
    if lacks_interrupts(tpu.path):
        return fault(f"The driver of the {tpu} got no interrupts.", _coral.get_interrupts())
    if (root() / tpu.node.lstrip("/")).exists():
        return None
    option = "-v /dev/bus/usb:/dev/bus/usb" if tpu.bus == "usb" else f"--device {tpu.node}"
    return fault(
        f"The kernel sees a {tpu}, but there is no {tpu.node}.",
        f"In a container, pass it in with `{option}`, and allow access to it. Elsewhere, run "
        "`sudo udevadm trigger`.",
    )


def page_size(case: Case) -> Iterator[Finding]:
    """A Pi 5 boots with 16 KiB pages. Some builds of the driver may cope, so this only warns."""
    size = os.sysconf("SC_PAGE_SIZE")
    if size != _DRIVERS_PAGE_SIZE and any(tpu.bus == "pci" for tpu in attached(case)):
        yield warning(
            f"The kernel has {size // 1024} KiB pages, and the PCIe driver is known to need 4 KiB.",
            _coral.SMALL_PAGES if _coral.is_pi_5() else "Boot a kernel with 4 KiB pages.",
        )


def usb_speed(case: Case) -> Iterator[Finding]:
    for tpu in attached(case):
        if tpu.mbps is None:
            continue
        if tpu.mbps >= _USB_3_MBPS:
            yield ok(f"{tpu.mbps:g} Mbit/s at {tpu.place}")
            continue
        unused = " It has not been used yet, so check again after a run."
        yield warning(
            f"The {tpu} is linked at {tpu.mbps:g} Mbit/s. Without USB 3, a model can take four "
            "times as long.",
            "Use a USB 3 port and cable, with no USB 2 hub between."
            + unused * (tpu.usb_id == USB_IDS[0]),
        )


_RULE_FOLDERS = (
    "lib",
    "usr/lib",
    "usr/local/lib",
    "run",
    "etc",
)  # A later one's file hides its like.
_RULES_FILE = "/etc/udev/rules.d/65-edgetpu.rules"
_GROUP = "plugdev"
_GROUP_RW = stat.S_IRGRP | stat.S_IWGRP
_GRANT = re.compile(r'\b(GROUP|OWNER|MODE)\s*:?=\s*"|"uaccess"')


def permissions(case: Case) -> Iterator[Finding]:
    for tpu in attached(case):
        node = root() / tpu.node.lstrip("/")
        if not (tpu.node and node.exists()):
            continue  # That is a fault of the devices.
        if not may_open(node):
            yield fault(f"{_user()} may not open {tpu.node}, the {tpu}.", _remedy(tpu, node.stat()))
        elif tpu.bus == "usb" and os.geteuid() != 0 and (missing := _ids_without_a_rule()):
            yield _lacking_a_rule(tpu, missing)
        else:
            yield ok(f"{_user()} may open {tpu.node}")


def may_open(node: Path) -> bool:
    """Opening it to see could disturb its holder."""
    return os.access(node, os.R_OK | os.W_OK)


def _lacking_a_rule(tpu: Tpu, missing: list[str]) -> Finding:
    """With no rule at all, access came some other way, as in a container, and may again."""
    summary = f"{_user()} may open {tpu.node} now, but no udev rule covers {' or '.join(missing)}."
    summary += f" The id is {USB_IDS[0]} at power-on, and {USB_IDS[1]} from the first use."
    certain = missing == [USB_IDS[1]] and tpu.usb_id == USB_IDS[0]
    return (fault if certain else warning)(summary, _write_rules("usb"))


def _remedy(tpu: Tpu, node: os.stat_result) -> str:
    if node.st_gid == 0 or node.st_mode & _GROUP_RW != _GROUP_RW:
        if tpu.bus == "usb" and not _ids_without_a_rule():
            return (
                "The udev rules have not taken effect. Run `sudo udevadm control --reload-rules`, "
                "and plug it in again. A rule needs a GROUP that exists; uaccess is not for ssh."
            )
        return _write_rules(tpu.bus)
    if node.st_gid in (os.getegid(), *os.getgroups()):
        return "Its group allows it, so a container's or a service's device policy must be changed."
    name, members = str(node.st_gid), list[str]()
    with contextlib.suppress(KeyError):
        name, _, _, members = grp.getgrgid(node.st_gid)
    again = "in again and restart any packcall server"
    if _user() in members:
        return f"{_user()} joined the group {name} after this login began. Log {again}."
    return f"Run `sudo usermod -aG {name} {_user()}`, then log {again}."


def _write_rules(bus: str) -> str:
    matches = ['SUBSYSTEM=="apex"']
    if bus == "usb":
        form = 'SUBSYSTEM=="usb", ATTRS{{idVendor}}=="{}", ATTRS{{idProduct}}=="{}"'
        matches = [form.format(*usb_id.split(":")) for usb_id in USB_IDS]
    rules = " ".join(f"""'{match}, MODE="0660", GROUP="{_GROUP}"'""" for match in matches)
    return (
        "Run these, then log in again and restart any packcall server:\n"
        f"printf '%s\\n' {rules} | sudo tee -a {_RULES_FILE}\n"
        f"sudo groupadd -f {_GROUP} && sudo usermod -aG {_GROUP} {_user()}\n"
        "sudo udevadm control --reload-rules && sudo udevadm trigger"
    )


def _ids_without_a_rule() -> list[str]:
    files = {
        file.name: file for each in _RULE_FOLDERS for file in find(f"{each}/udev/rules.d/*.rules")
    }
    lines = [
        line.strip()
        for file in files.values()
        for line in text(file).replace("\\\n", " ").splitlines()
    ]
    rules = [line for line in lines if not line.startswith("#") and _GRANT.search(line)]
    return [usb_id for usb_id in USB_IDS if not any(_covers(rule, usb_id) for rule in rules)]


def _covers(rule: str, usb_id: str) -> bool:
    """Only a rule that names the vendor is recognised. It may leave out the product."""
    vendor, product = usb_id.split(":")
    wanted = dict(re.findall(r'ATTRS?\{(idVendor|idProduct)\}\s*==\s*"([^"]*)"', rule))
    pairs = (vendor, wanted.get("idVendor", "")), (product, wanted.get("idProduct", "*"))
    return all(
        any(fnmatchcase(value, each) for each in allowed.split("|")) for value, allowed in pairs
    )


def _user() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return str(os.geteuid())
