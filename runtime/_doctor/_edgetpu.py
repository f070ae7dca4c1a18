"""Checks of the Edge TPU: its library, the device, and who may open it.

Only the self-test opens a device.
"""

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

from packcall.ffi import DeviceUnavailableError, ModelError
from packcall.runtime._doctor import _coral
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
from packcall.runtime._pairings import is_known_to_crash
from packcall.runtime._system import find, root, text
from packcall.runtime._targets import _devices, _library, _lock
from packcall.runtime._targets._devices import USB_IDS, Tpu
from packcall.runtime._targets._symptoms import MATCH_VERSIONS
from packcall.runtime.tflite import _delegation, _runtime

_PLUG_IN = (
    "Plug one in, or try another cable: `lsusb` should show 1a6e:089a or 18d1:9302, or "
    "`lspci -nn` 1ac1:089a. A container or a virtual machine needs it passed in."
)
_WITH_A_MODEL = "`packcall doctor MODEL_edgetpu.tflite --target edge_tpu`"
_USB_3_MBPS = 5000
_DRIVERS_PAGE_SIZE = 4096
# A file of udev's rules hides one of the same name in an earlier folder.
_RULE_FOLDERS = "lib", "usr/lib", "usr/local/lib", "run", "etc"
_RULES_FILE = "/etc/udev/rules.d/65-edgetpu.rules"
_GROUP = "plugdev"
_GROUP_RW = stat.S_IRGRP | stat.S_IWGRP
_GRANT = re.compile(r'\b(GROUP|OWNER|MODE)\s*:?=\s*"|"uaccess"')


def tpu_matters(case: Case) -> bool:
    return case.device is not None or bool(_attached(case))


def _attached(case: Case) -> list[Tpu]:
    return _devices.attached(case.device or "")


def _chosen(case: Case) -> list[Tpu]:
    return _devices.matching(case.device or "")


def _described(tpu: Tpu) -> str:
    return f"{'USB' if tpu.kind == 'usb' else 'PCIe'} Edge TPU at {tpu.location}"


def library(case: Case) -> Iterator[Finding]:
    if not tpu_matters(case):
        return
    try:
        found = _library.library()
    except DeviceUnavailableError as error:
        finding = explained(FAULT, error, _coral.get_library())
        if "libusb" not in finding.summary:
            finding.remedy = _coral.get_library()
        yield finding
    else:
        yield ok(", ".join(filter(None, [found.path, found.version])))


def devices(case: Case) -> Iterator[Finding]:
    """The kernel's view says why libedgetpu misses a device, and serves where it is absent."""
    if not tpu_matters(case):
        yield skipped("No Edge TPU is plugged in. If there should be one, give --target edge_tpu.")
        return
    attached = _attached(case)
    yield from (faults := list(filter(None, map(_defect, attached))))
    usable = [tpu for tpu in attached if not _defect(tpu)]
    if faults and not usable:
        return
    try:
        _library.library()
    except DeviceUnavailableError:
        none = fault("No Edge TPU was found.", _PLUG_IN + _coral.if_absent())
        yield from [ok(_described(tpu)) for tpu in usable] or [none]
        return
    try:
        yield from [ok(str(tpu)) for tpu in _chosen(case)]
    except DeviceUnavailableError as error:
        finding = explained(FAULT, error, _PLUG_IN)
        finding.remedy += _coral.if_absent()
        yield finding


def _defect(tpu: Tpu) -> Finding | None:
    """Find why no user at all could open it."""
    if not tpu.node:
        return fault(f"The {_described(tpu)} has no driver.", _coral.get_driver())
    if tpu.lacks_interrupts:
        return fault(
            f"The driver of the {_described(tpu)} got no interrupts.", _coral.get_interrupts()
        )
    if (root() / tpu.node.lstrip("/")).exists():
        return None
    option = "-v /dev/bus/usb:/dev/bus/usb" if tpu.kind == "usb" else f"--device {tpu.node}"
    return fault(
        f"The kernel sees a {_described(tpu)}, but there is no {tpu.node}.",
        f"In a container, pass it in with `{option}`, and allow access to it. Elsewhere, run "
        "`sudo udevadm trigger`.",
    )


def page_size(case: Case) -> Iterator[Finding]:
    """A Pi 5 boots with 16 KiB pages. Some builds of the driver may cope, so this only warns."""
    size = os.sysconf("SC_PAGE_SIZE")
    if size != _DRIVERS_PAGE_SIZE and any(tpu.kind == "pci" for tpu in _attached(case)):
        yield warning(
            f"The kernel has {size // 1024} KiB pages, and the PCIe driver is known to need 4 KiB.",
            _coral.SMALL_PAGES if _coral.is_pi_5() else "Boot a kernel with 4 KiB pages.",
        )


def usb_speed(case: Case) -> Iterator[Finding]:
    for tpu in _attached(case):
        try:
            mbps = float(tpu.attribute("speed"))
        except ValueError:  # It is on PCIe, or its speed is "unknown".
            continue
        if mbps >= _USB_3_MBPS:
            yield ok(f"{mbps:g} Mbit/s at {tpu.location}")
            continue
        remedy = "Use a USB 3 port and cable, with no USB 2 hub between."
        if tpu.usb_id == USB_IDS[0]:
            remedy += " It has not been used yet, so check again after a run."
        yield warning(
            f"The {_described(tpu)} is linked at {mbps:g} Mbit/s. Without USB 3, a model can "
            "take four times as long.",
            remedy,
        )


def holder(case: Case) -> Iterator[Finding]:
    """A TPU in use is a fault only if it is wanted, and no other would do."""
    if not tpu_matters(case):
        return
    holders = {tpu: _holder(tpu, case) for tpu in _chosen(case)}
    status = FAULT if case.device is not None and all(holders.values()) else WARNING
    remedy = "A TPU serves one process at a time. Stop that one, or wait for it."
    for tpu, who in holders.items():
        held = Finding(status, f"{tpu.name} is held by {who}.", remedy)
        yield held if who else ok(f"{tpu.name} is free.")


def self_test(case: Case) -> Iterator[Finding]:
    """Try the first free TPU, which is the one that a model would get."""
    if case.device is None:
        if tpu_matters(case):
            yield skipped("Give --target edge_tpu to open the device.")
        return
    tpus = _chosen(case)
    tpu = next((each for each in tpus if not _holder(each, case)), None)
    if tpu is None:
        yield fault("The Edge TPU was taken during the checks.", "Try again when it is free.")
        return
    try:
        _delegation.self_test(tpu, Path(case.model).read_bytes() if case.model else b"")
    except (DeviceUnavailableError, ModelError) as error:
        finding = explained(FAULT, error, "Try another compiled model, and plug the TPU in again.")
        finding.remedy = finding.remedy.replace(MATCH_VERSIONS, "See the check `tpu runtime`.")
        yield finding
    else:
        yield ok(f"The model ran on {tpu.name}." if case.model else f"{tpu.name} opened.")


def pairing(case: Case) -> Iterator[Finding]:
    """Only a compiled model can prove that libedgetpu fits the runtime."""
    if not tpu_matters(case):
        return
    try:
        runtime, verdict = _runtime.for_tpu(), _delegation.verdict()
    except ModelError as error:
        yield explained(FAULT, error, _coral.next_pairing("", ""))
        return
    name, build = runtime.description, _coral.installed_build()
    release = runtime.package.replace("_", "-"), runtime.version
    if verdict and verdict.works:
        yield ok(f"A model has run on this libedgetpu with {name}.")
    elif verdict:
        remedy = f"{_coral.next_pairing(*release)} To try again, run {_WITH_A_MODEL}."
        yield fault(f"This libedgetpu failed with {name} when they were last tried.", remedy)
    elif is_known_to_crash(build, *release):
        status = WARNING if case.device is None else FAULT
        summary = f"Google's libedgetpu is known to crash with {name}."
        yield Finding(status, summary, _coral.next_pairing(*release))
    else:
        summary = f"No model has yet run on this libedgetpu with {name}."
        if _coral.asks_for(*release):
            summary += " Others report that they match."
        yield Finding(WARNING, summary, f"To learn whether they match, run {_WITH_A_MODEL}.")


def _holder(tpu: Tpu, case: Case) -> str | None:
    nodes = {each.node for each in _attached(case) if each.path == tpu.path}
    return _lock.holder(tpu) or next(filter(None, map(opener, nodes)), None)


def opener(node: str) -> str | None:
    """A program other than packcall takes no lock, and may not have claimed the device yet."""
    return next(iter(_devices.openers(node).values()), None)


def permissions(case: Case) -> Iterator[Finding]:
    for tpu in _attached(case):
        node = root() / tpu.node.lstrip("/")
        if not (tpu.node and node.exists()):
            continue  # That is a fault of the devices.
        if not may_open(node):
            summary = f"{_user()} may not open {tpu.node}, the {_described(tpu)}."
            yield fault(summary, _remedy(tpu, node.stat()))
        elif tpu.kind == "usb" and os.geteuid() != 0 and (missing := _ids_without_a_rule()):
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
        if tpu.kind == "usb" and not _ids_without_a_rule():
            return (
                "The udev rules have not taken effect. Run `sudo udevadm control --reload-rules`, "
                "and plug it in again. A rule needs a GROUP that exists; uaccess is not for ssh."
            )
        return _write_rules(tpu.kind)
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
