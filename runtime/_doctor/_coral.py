"""Remedies that lead a Coral's owner, a step at a time, to a set-up that others report to work."""

from __future__ import annotations

import platform
import re
import subprocess

from packcall.runtime import _pairings
from packcall.runtime._system import glibc_version, root, text

_REBUILDS = "https://github.com/feranick/libedgetpu/releases"
_RELEASE = "16.0TF2.19.1-1"
_CODENAMES = "bookworm", "trixie"  # That release has packages for these.
_DEBIAN_MACHINES = {"aarch64": "arm64", "x86_64": "amd64"}
_DRIVER = "https://github.com/feranick/gasket-driver/releases"
_BOOT_CONFIG = "/boot/firmware/config.txt"
SMALL_PAGES = f"Add `kernel=kernel8.img` to {_BOOT_CONFIG}, and reboot."
_LAST_RESORT = (
    "Others report that this pair works, so suspect the model, the cable or the power. If those "
    "are sound, attach the report of `packcall doctor MODEL_edgetpu.tflite --self-test` to an "
    "issue."
)


def is_pi_5() -> bool:
    model = text("sys/firmware/devicetree/base/model")
    return model.startswith(("Raspberry Pi 5", "Raspberry Pi Compute Module 5"))


def installed_version() -> str:
    """That of libedgetpu's Debian package, or ""."""
    program, *options = _pairings.LIST_LIBRARIES
    command = [program, f"--admindir={root() / 'var/lib/dpkg'}", *options]
    try:
        listing = subprocess.run(command, capture_output=True, errors="replace").stdout
    except OSError:
        listing = ""
    return _pairings.library_version(listing)


def installed_build() -> str:
    return _pairings.library_build(installed_version())


def get_library() -> str:
    system = text("etc/os-release")
    then = "Then run `packcall deploy USER@HOST`, which chooses the runtime that goes with it."
    if re.search(r"(?im)^ID=.?mendel", system):
        return f"Run `sudo apt install --reinstall libedgetpu1-std`. {then}"
    codename = next((each for each in _CODENAMES if f"VERSION_CODENAME={each}" in system), None)
    if not (codename and (machine := _DEBIAN_MACHINES.get(platform.machine()))):
        return f"Install the libedgetpu1-std for this system from {_REBUILDS}. {then}"
    file = f"libedgetpu1-std_{_RELEASE.lower()}.{codename}_{machine}.deb"
    return (
        "Install the community's build, as Google no longer updates its own:\n"
        f"wget {_REBUILDS}/download/{_RELEASE}/{file} && sudo apt install ./{file}\n{then}"
    )


def get_driver() -> str:
    if (root() / "sys/module/apex").exists():
        return f"The driver is loaded, but refused the card. {_on_a_pi_5()}`sudo dmesg` says why."
    return (
        f"{_on_a_pi_5()}Install gasket-dkms from {_DRIVER}, as Google's does not build on Linux "
        "6.12 or later, and run `sudo modprobe apex`. Secure Boot refuses an unsigned module."
    )


def get_interrupts() -> str:
    if is_pi_5():
        return (
            f"{_on_a_pi_5()}If the fault stays, see github.com/raspberrypi/linux/issues/6799, or "
            "use a Coral on USB."
        )
    return "It needs a slot with MSI-X. See `sudo dmesg`, and use another slot or a Coral on USB."


def _on_a_pi_5() -> str:
    """The first line gives the driver 4 KiB pages, and the second its interrupts."""
    if not is_pi_5():
        return ""
    lines = "`kernel=kernel8.img` and `dtoverlay=pineboards-hat-ai`"
    return f"A Pi 5 needs {lines} in {_BOOT_CONFIG}: add them first, and reboot. "


def if_absent() -> str:
    if not is_pi_5():
        return ""
    return f" For PCIe on a Pi 5, add `dtparam=pciex1` to {_BOOT_CONFIG}, and reboot."


def next_pairing(package: str, version: str) -> str:
    """What to try after this runtime. The answers go down the table, and end at its last row."""
    build = installed_build()
    if build == _pairings.OTHER:
        return f"No package tells which runtime this libedgetpu was built for. {get_library()}"
    rows = _pairings.pairings(build, _pairings.numbers(glibc_version()))
    if not rows:
        return f"The runtimes for this libedgetpu need a newer glibc. {get_library()}"
    tried = [row for row in rows if (row.package, row.version) == (package, version)]
    if left := rows[rows.index(tried[0]) + 1 :] if tried else rows:
        return f"Run {_deploy_with(left[0])}"
    if tried[0] == rows[0]:
        return _LAST_RESORT
    # Deploy starts with a later row if the board's Python suits only that one.
    return f"Unless you have tried it, run {_deploy_with(rows[0])} If both fail: {_LAST_RESORT}"


def _deploy_with(row: _pairings.Pairing) -> str:
    return (
        f"`packcall deploy USER@HOST --with {row.requirement}`. That runtime goes with this "
        f"libedgetpu, and deploy brings Python {row.python_text} for it if need be."
    )


def asks_for(package: str, version: str) -> bool:
    """Whether this board's libedgetpu is the reason to have this runtime."""
    build = installed_build()
    known = {(row.library, row.package, row.version) for row in _pairings.PAIRINGS}
    return build != _pairings.OTHER and (build, package, version) in known
