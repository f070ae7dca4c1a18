"""What Android says of a phone. The shell's user may ask its services, but reads little of /sys.

The layouts are those that BatteryService and ThermalManagerService dump.
"""

from __future__ import annotations

import math
import re
import time
from typing import Any

from packcall.runtime._system import android_property, ask, integer, text

_BATTERY = "sys/class/power_supply/battery"
_MODERATE = 2  # Below this thermal status, Android says that throttling is not noticeable.
_CPU = 0  # This is the type of a CPU's sensor.

_dumps: dict[str, tuple[float, str]] = {}


def setting() -> dict[str, str]:
    """Return the fields of `Conditions` that name the phone. Android names a chip from 12 on."""

    def named(kind: str) -> str:
        maker, model = (android_property(f"ro.{kind}.{x}") for x in ("manufacturer", "model"))
        return model if model.lower().startswith(maker.lower()) else f"{maker} {model}".strip()

    return {
        "board_model": named("product"),
        "chip": named("soc") or android_property("ro.board.platform"),
    }


def battery(max_age: float) -> dict[str, Any] | None:
    """Return the fields of a `Battery`, or None if there is none to read."""
    percent, tenths = integer(f"{_BATTERY}/capacity"), integer(f"{_BATTERY}/temp")
    plugged_in = text(f"{_BATTERY}/status") != "Discharging"
    if percent is None:
        dump = _dump("battery", max_age)
        percent, tenths = _number("level", dump), _number("temperature", dump)
        plugged_in = "powered: true" in dump
        if percent is None or "present: false" in dump:
            return None
    return {"percent": percent, "temperature_c": tenths and tenths / 10, "plugged_in": plugged_in}


def heat(max_age: float) -> tuple[float | None, bool]:
    """Return the CPU's temperature, and whether the phone is slowing down to cool."""
    dump = _dump("thermalservice", max_age)
    current = dump.partition("Current temperatures from HAL:")[2]  # Those before it are stale.
    degrees = re.findall(rf"Temperature\{{mValue=(\d+\.\d+), mType={_CPU},", current)
    status = _number("Thermal Status", dump) or 0
    return max(map(float, degrees), default=None), status >= _MODERATE


def _dump(service: str, max_age: float) -> str:
    """Ask a service, unless its last answer will do. Asking takes a core for a moment."""
    if time.monotonic() - _dumps.get(service, (-math.inf, ""))[0] >= max_age:
        _dumps[service] = time.monotonic(), ask("system/bin/dumpsys", service)
    return _dumps[service][1]


def _number(name: str, dump: str) -> int | None:
    found = re.search(rf"^\s*{name}: (-?\d+)", dump, re.MULTILINE)
    return int(found[1]) if found else None
