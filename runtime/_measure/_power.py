"""The power that a board draws, where this user can read a sensor of it.

Units are those of the kernel's hwmon, power_supply and powercap classes. Rails overlap in ways that
sysfs does not say, so one whose label names the board's input is preferred to any sum.
"""

from __future__ import annotations

import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from packcall.runtime._measure._sensors import is_pi, vcgencmd
from packcall.runtime._system import find, integer, text

_INPUT_RAIL = re.compile(r"^(VDD_IN|POM_5V_IN|VIN)$|total|input", re.IGNORECASE)


class Meter(NamedTuple):
    source: str  # What it measures, in words.
    watts: Callable[[], float | None]


def find_meter() -> Meter | None:
    return next((each for each in _meters() if each.watts() is not None), None)


def _meters() -> Iterator[Meter]:
    if is_pi():
        yield Meter("the PMIC's rails, which leave out USB and 5 V devices", _pmic_watts)
    rails = [rail for chip in find("sys/class/hwmon/hwmon*") for rail in _rails(chip)]
    yield from (rail for label, rail in rails if _INPUT_RAIL.search(label))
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


def _pmic_watts() -> float | None:
    """A Raspberry Pi 5 lists a current and a voltage for each rail."""
    rails: dict[str, list[float]] = defaultdict(list)
    for rail, value in re.findall(r"(\w+)_[AV]\b[^=\n]*=(\d+\.\d+)", vcgencmd("pmic_read_adc")):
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
