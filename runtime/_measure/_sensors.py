"""Gathers the conditions on the board. A sensor that is absent or broken never fails a result.

Layouts and units are those of the kernel's admin-guide/pm/cpufreq.rst, scheduler/sched-stats.rst
and ABI/testing/sysfs-class-thermal, and of the raspberrypi firmware, raspberrypi-hwmon and apex
drivers. Those of power are the kernel's hwmon, power_supply and powercap classes.
"""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from packcall.ffi import register_func
from packcall.runtime._measure import _android
from packcall.runtime._system import (
    android_property,
    ask,
    find,
    glibc_version,
    integer,
    is_android,
    text,
    thousands,
    usable_cores,
    versions,
)

if TYPE_CHECKING:
    from pathlib import Path

# Bits 0 to 3 of the firmware's word. From bit 16, the same ones say that it has happened.
_PI_FLAGS = "under_voltage", "frequency_capped", "throttled", "soft_temperature_limit"
_PI_PAST = 16
_VCGENCMD = "usr/bin/vcgencmd"
_USER_TIME, _LAST_CPU = 11, 36  # These are fields of a thread's stat, counted from after its name.
_CPU_SENSOR = re.compile("cpu|soc|core|pkg|k10temp|bcm2835|imx", re.IGNORECASE)
_OTHER_SENSOR = re.compile(
    "bat|bms|charg|pmic|wifi|wlan|iwl|modem|nvme|ssd|disk|skin|ambient|usb|cam|disp|pch",
    re.IGNORECASE,
)
_INPUT_RAIL = re.compile(r"^(VDD_IN|POM_5V_IN|VIN)$|total|input", re.IGNORECASE)
# These Jetsons have no rail for their input. An AGX Orin's fourth rail is fed by its third.
_MODULE_RAILS = (
    ("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"),
    ("GPU", "CPU", "SOC", "CV", "VDDRQ", "SYS5V"),
)
# A core is known by its implementer, in the top byte, and its part. The names are lscpu's.
_CORTEXES = {
    0xC07: "A7", 0xD03: "A53", 0xD04: "A35", 0xD05: "A55", 0xD07: "A57", 0xD08: "A72",
    0xD09: "A73", 0xD0A: "A75", 0xD0B: "A76", 0xD0D: "A77", 0xD41: "A78", 0xD42: "A78AE",
    0xD44: "X1", 0xD46: "A510", 0xD47: "A710", 0xD48: "X2", 0xD4B: "A78C", 0xD4D: "A715",
    0xD4E: "X3", 0xD80: "A520", 0xD81: "A720", 0xD82: "X4", 0xD85: "X925", 0xD87: "A725",
}  # fmt: skip
_ARM_CORES = {
    **{0x41_000 | part: f"Cortex-{name}" for part, name in _CORTEXES.items()},
    0x41_D8A: "C1-Nano", 0x41_D8B: "C1-Pro", 0x41_D8C: "C1-Ultra", 0x41_D90: "C1-Premium",
    0x51_001: "Oryon", 0x51_802: "Kryo-3XX-Gold", 0x51_803: "Kryo-3XX-Silver",
    0x51_804: "Kryo-4XX-Gold", 0x51_805: "Kryo-4XX-Silver",
    0x53_002: "Exynos-M3", 0x53_003: "Exynos-M4", 0x53_004: "Exynos-M5",
}  # fmt: skip
_ON_ANDROID = "CPU only, on the runtime's Linux build. An app's Android build may differ."


@register_func("packcall.conditions.setting")
def setting() -> dict[str, Any]:
    """The fields of `Conditions` that a measurement does not change."""
    known = {**versions(), "kernel": platform.release(), "glibc": glibc_version()}
    known["android"] = android_property("ro.build.version.release")
    return {
        "cpu": cpu_kind(),
        "board_model": _board_model(),
        "cores": usable_cores(),
        "versions": {name: version for name, version in known.items() if version},
        **({**_android.setting(), "scope": _ON_ANDROID} if is_android() else {}),
    }


@register_func("packcall.conditions.reading")
def reading(max_age: float = 0) -> dict[str, Any]:
    """The fields of a `Reading`. The clocks come first, as an idle core soon slows down.

    Under a load, `max_age` keeps this light: Android's answers may then be that many seconds old,
    and the kind of core is left out.
    """
    clocks, times = list(_clocks()), _scheduling()
    core, word = "" if max_age else _busiest_core(), _pi_word()
    if _is_pi():
        _correct_pi_clocks(clocks, throttled=bool(_pi_flags(word)))
    flags = _pi_flags(word)
    degrees, is_throttled = _android.heat(max_age) if is_android() else (None, False)
    if is_throttled or _kernel_is_cooling():
        flags.append("thermal_cap")
    return {
        "clocks": clocks,
        "core": core,
        "temperature_c": degrees or _temperature(),
        "battery": _android.battery(max_age) if is_android() else None,
        "load": _load(),
        "flags": flags,
        "past_flags": _pi_flags(word >> _PI_PAST),
        "tpus": list(_tpus()),
        **times,
    }


def _board_model() -> str:
    return text("sys/firmware/devicetree/base/model") or _first("Model", text("proc/cpuinfo"))


def _first(key: str, cpuinfo: str) -> str:
    found = re.search(rf"^{key}[ \t]*: *(.+)", cpuinfo, re.MULTILINE)
    return found[1].strip() if found else ""


def cpu_kind(cpus: Sequence[int] = ()) -> str:
    """An ARM kernel gives numbers, which differ between the big cores and the little ones."""
    cpuinfo = text("proc/cpuinfo")
    chosen = [x for x in cpuinfo.split("\n\n") if _first("processor", x) in map(str, cpus)]
    cpuinfo = "\n\n".join(chosen) or cpuinfo
    names = [
        _ARM_CORES.get(int(maker, 16) << 12 | int(part, 16), f"ARM implementer {maker} part {part}")
        for maker, part in re.findall(
            r"CPU implementer\s*: (0x[0-9a-f]+).*?CPU part\s*: (0x[0-9a-f]+)", cpuinfo, re.DOTALL
        )
    ]
    return " + ".join(dict.fromkeys(names)) or _first("model name", cpuinfo) or platform.machine()


def _busiest_core() -> str:
    """Return the kind of core that this process's busiest thread was last on, if cores differ."""
    rows = [text(file).rpartition(")")[2].split() for file in find("proc/self/task/*/stat")]
    threads = [(int(row[_USER_TIME]), int(row[_LAST_CPU])) for row in rows if len(row) > _LAST_CPU]
    kind = cpu_kind([max(threads)[1]]) if threads else ""
    return "" if kind == cpu_kind() else kind


def _clocks() -> Iterator[dict[str, Any]]:
    usable = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
    policies = {
        policy: [int(cpu) for cpu in re.findall(r"\d+", text(policy / "affected_cpus"))]
        for policy in find("sys/devices/system/cpu/cpufreq/policy*")
    }
    for policy, cpus in policies.items():
        if usable.intersection(cpus):  # The others are offline, or not ours to run on.
            yield {
                "cpus": cpus,
                "driver": text(policy / "scaling_driver"),
                "governor": text(policy / "scaling_governor"),
                "mhz": thousands(policy / "scaling_cur_freq"),
                "limit_mhz": thousands(policy / "scaling_max_freq"),
                "max_mhz": thousands(policy / "cpuinfo_max_freq"),
            }


def _temperature() -> float | None:
    """The hottest of the CPU's sensors or, if none has a familiar name, of the thermal zones.

    Those of a battery, a disk or a radio say nothing of the CPU.
    """
    zones = [
        (text(each / "type"), each / "temp") for each in find("sys/class/thermal/thermal_zone*")
    ]
    chips = [(text(each / "name"), each / "temp1_input") for each in find("sys/class/hwmon/hwmon*")]
    familiar = [file for name, file in zones + chips if _CPU_SENSOR.search(name)]
    possible = [file for name, file in zones if not _OTHER_SENSOR.search(name)]
    for files in familiar, possible:
        if degrees := [c for c in map(thousands, files) if c is not None and -60 < c < 150]:
            return max(degrees)
    return None


def _kernel_is_cooling() -> bool:
    """Whether the kernel has slowed the CPU to cool it. A fan is a cooling device too."""
    return any(
        "cpufreq" in text(device / "type") and integer(device / "cur_state")
        for device in find("sys/class/thermal/cooling_device*")
    )


def _load() -> float | None:
    with contextlib.suppress(ValueError, IndexError):
        return float(text("proc/loadavg").split()[0])
    return None


def _scheduling() -> dict[str, float]:
    rows = [re.findall(r"\d+", text(file)) for file in find("proc/self/task/*/schedstat")]
    running, waiting = (sum(int(row[i]) for row in rows if len(row) == 3) for i in (0, 1))
    # A kernel that keeps no such count has no file, or shows zeros.
    return {"running_ms": running / 1e6, "waiting_ms": waiting / 1e6} if running else {}


def _is_pi() -> bool:
    return "Raspberry Pi" in _board_model()


def _correct_pi_clocks(clocks: list[dict[str, Any]], throttled: bool) -> None:
    """The firmware slows the CPU without telling the kernel, which still shows what it asked for.

    If the firmware cannot be asked, a throttled clock is unknown.
    """
    if throttled:
        hertz = _ask_vcgencmd("measure_clock", "arm")
        for clock in clocks:
            clock["mhz"] = float(round(hertz / 1e6)) if hertz else None


def _pi_flags(word: int) -> list[str]:
    return [flag for bit, flag in enumerate(_PI_FLAGS) if word >> bit & 1]


def _pi_word() -> int:
    """The firmware's flags, from the best source that this user and this kernel have.

    The driver's file is a copy up to 2 s old, and is deprecated. Mainline kernels have only the
    alarm. That means under-voltage in the last 2 s, so it also catches a dip that is just over.
    """
    if not _is_pi():
        return 0
    word = _ask_vcgencmd("get_throttled")
    for file in find("sys/devices/platform/soc*/*firmware/get_throttled"):
        word = integer(file, 16) if word is None else word
    chips = [chip for chip in find("sys/class/hwmon/hwmon*") if text(chip / "name") == "rpi_volt"]
    return (word or 0) | any(integer(chip / "in0_lcrit_alarm") for chip in chips)


def _ask_vcgencmd(*question: str) -> int | None:
    with contextlib.suppress(ValueError):
        return int(ask(_VCGENCMD, *question).partition("=")[2], 0)
    return None


def _tpus() -> Iterator[dict[str, Any]]:
    for device in find("sys/class/apex/apex_*"):
        yield {
            "device": f"/dev/{device.name}",
            "temperature_c": thousands(device / "temp"),
            "throttles_at_c": thousands(device / "trip_point0_temp"),
        }


class Meter(NamedTuple):
    source: str  # What it measures, in words.
    watts: Callable[[], float | None]


def find_meter() -> Meter | None:
    return next((each for each in _meters() if each.watts() is not None), None)


def _meters() -> Iterator[Meter]:
    """Rails overlap in ways that sysfs does not say, so the board's input is preferred to a sum."""
    if _is_pi():
        yield Meter("the PMIC's rails, which leave out USB and 5 V devices", _pmic_watts)
    rails = [rail for chip in find("sys/class/hwmon/hwmon*") for rail in _rails(chip)]
    yield from (rail for label, rail in rails if _INPUT_RAIL.search(label))
    for labels in _MODULE_RAILS:
        if len(parts := [rail for label, rail in rails if label in labels]) == len(labels):
            yield Meter(f"the sum of the rails {', '.join(labels)}", functools.partial(_sum, parts))
    if len(rails) == 1:
        yield rails[0][1]
    for supply in find("sys/class/power_supply/*"):
        if text(supply / "status") == "Discharging":
            yield Meter(f"the battery {supply.name}", _product(1e-6, supply / "power_now"))
    for package in find("sys/class/powercap/intel-rapl:0"):
        yield Meter("the CPU package, by RAPL", _Counter(package / "energy_uj"))


def _rails(chip: Path) -> Iterator[tuple[str, Meter]]:
    """The channels of a power monitor, such as an INA219 or a Jetson's INA3221."""
    name = text(chip / "name")
    for channel in range(1, 4) if name.startswith("ina") else ():
        power, current = chip / f"power{channel}_input", chip / f"curr{channel}_input"
        label = text(chip / f"in{channel}_label")
        source = f"the rail {label or channel} of {name}"
        if power.exists():
            yield label, Meter(source, _product(1e-6, power))
        elif current.exists():
            yield label, Meter(source, _product(1e-6, chip / f"in{channel}_input", current))


def _product(unit: float, *files: Path) -> Callable[[], float | None]:
    def watts() -> float | None:
        product = unit
        for value in map(integer, files):
            if value is None:
                return None
            product *= value
        return abs(product)

    return watts


def _sum(meters: Sequence[Meter]) -> float | None:
    watts = [each.watts() for each in meters]
    return None if None in watts else sum(filter(None, watts))


def _pmic_watts() -> float | None:
    """A Raspberry Pi 5 lists a current and a voltage for each rail."""
    rails: dict[str, list[float]] = defaultdict(list)
    listed = ask(_VCGENCMD, "pmic_read_adc")
    for rail, value in re.findall(r"(\w+)_[AV]\b[^=\n]*=(\d+\.\d+)", listed):
        rails[rail].append(float(value))
    products = [each[0] * each[1] for each in rails.values() if len(each) == 2]
    return sum(products) if products else None


class _Counter:
    """Turns a count of microjoules into the mean power since it was last read."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._last = integer(file), time.monotonic()

    def __call__(self) -> float | None:
        (before, then), self._last = self._last, (integer(self._file), time.monotonic())
        after, now = self._last
        if before is None or after is None or after < before:  # The count wraps round.
            return None
        return (after - before) / 1e6 / max(now - then, 1e-6)
