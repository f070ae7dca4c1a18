"""The state of a board before and after a measurement.

Field names are JSON keys. Whatever a board does not report, or a stored result lacks, is None or
empty.
"""

# msgspec evaluates the annotations, and Python 3.9 cannot evaluate `X | None`.
# ruff: noqa: UP045
from __future__ import annotations

from typing import TYPE_CHECKING, Optional

import msgspec

if TYPE_CHECKING:
    from packcall.ffi._host import Host

SETTING = "packcall.conditions.setting"
READING = "packcall.conditions.reading"


class Clock(msgspec.Struct):
    """Cores that change speed together: one of the kernel's cpufreq policies."""

    cpus: list[int] = []
    driver: str = ""
    governor: str = ""
    mhz: Optional[float] = None
    limit_mhz: Optional[float] = None  # The most that the kernel allows now.
    max_mhz: Optional[float] = None  # The most that the hardware can do.


class TpuHeat(msgspec.Struct):
    device: str = ""
    temperature_c: Optional[float] = None
    throttles_at_c: Optional[float] = None


class Battery(msgspec.Struct):
    percent: int = 0
    temperature_c: Optional[float] = None
    plugged_in: bool = False


class Reading(msgspec.Struct):
    clocks: list[Clock] = []
    temperature_c: Optional[float] = None
    load: Optional[float] = None  # The load average over one minute.
    flags: list[str] = []  # What is slowing the CPU now.
    past_flags: list[str] = []  # The flags that a Raspberry Pi says were set earlier.
    tpus: list[TpuHeat] = []
    running_ms: Optional[float] = None  # The total time that the worker's threads have run.
    waiting_ms: Optional[float] = None  # The total time that they have waited for a core.
    core: str = ""  # Where cores differ, the kind that the worker's busiest thread was last on.
    battery: Optional[Battery] = None  # Only a phone reports this.


class Conditions(msgspec.Struct):
    cpu: str = ""
    board_model: str = ""
    cores: int = 0
    versions: dict[str, str] = {}
    before: Reading = msgspec.field(default_factory=Reading)
    after: Reading = msgspec.field(default_factory=Reading)
    chip: str = ""  # A phone's chip, such as "Google Tensor G3".
    scope: str = ""  # On a phone, what the figures do and do not stand for.


class Watch:
    """Takes a reading on `host` when it is made, and another at `stop`."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._read = host.get_function(READING)
        self._before = self._read()

    def stop(self) -> Conditions:
        readings = {"before": self._before, "after": self._read()}
        return msgspec.convert({**self._host.get_function(SETTING)(), **readings}, Conditions)
