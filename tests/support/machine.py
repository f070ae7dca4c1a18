"""Made-up /sys, /proc and /dev trees, in the layouts and units that the kernel documents.

The sources: Documentation/admin-guide/pm/cpufreq.rst (kHz), ABI/testing/sysfs-class-thermal
(millidegrees), ABI/testing/sysfs-bus-usb (Mbit/s), scheduler/sched-stats.rst (ns), and the drivers
firmware/raspberrypi.c (hex with no 0x), hwmon/raspberrypi-hwmon.c and apex (millidegrees).
"""

import os

import pytest

PI_4_FIRMWARE = "sys/devices/platform/soc/soc:firmware"
PI_5_FIRMWARE = "sys/devices/platform/soc@107c000000/soc@107c000000:firmware"
CPUS = sorted(os.sched_getaffinity(0))
PROPERTIES = {
    "ro.product.manufacturer": "Google",
    "ro.product.model": "Pixel 8",
    "ro.soc.manufacturer": "Google",
    "ro.soc.model": "Tensor G3",
    "ro.build.version.release": "15",
}
BATTERY_SERVICE = """Current Battery Service state:
  AC powered: false
  USB powered: true
  present: true
  level: 85
  scale: 100
  temperature: 301"""
THERMAL_SERVICE = """Thermal Status: STATUS
Cached temperatures:
\tTemperature{mValue=99.0, mType=0, mName=BIG, mStatus=0}
Current temperatures from HAL:
\tTemperature{mValue=47.7, mType=0, mName=BIG, mStatus=0}
\tTemperature{mValue=41.0, mType=0, mName=LITTLE, mStatus=0}
\tTemperature{mValue=NaN, mType=0, mName=MID, mStatus=0}
\tTemperature{mValue=55.0, mType=1, mName=G3D, mStatus=0}"""


class Machine:
    def __init__(self, root):
        self.root = root

    def write(self, folder, **files):
        (self.root / folder).mkdir(parents=True, exist_ok=True)
        for name, value in files.items():
            (self.root / folder / name).write_text(f"{value}\n")

    def pi(self):
        """A cool, idle Raspberry Pi 4."""
        self.write("sys/firmware/devicetree/base", model="Raspberry Pi 4 Model B Rev 1.4\0")
        self.cores(0xD08, 0xD08)
        self.write("proc", loadavg="0.25 0.10 0.05 1/140 5183")
        self.clock()
        self.zone(0, "cpu-thermal", 48_686)
        self.write(PI_4_FIRMWARE, get_throttled="0")

    def phone(self, thermal_status=0):
        """A Pixel 8, whose programs answer as Android's do."""
        answers = "".join(f"{name}) echo '{value}';;\n" for name, value in PROPERTIES.items())
        thermal = THERMAL_SERVICE.replace("STATUS", str(thermal_status))
        dumps = f"battery) echo '{BATTERY_SERVICE}';;\nthermalservice) echo '{thermal}';;\n"
        for name, cases in {"getprop": answers, "dumpsys": dumps}.items():
            self.write("system/bin", **{name: f'#!/bin/sh\ncase "$1" in\n{cases}esac'})
            (self.root / "system/bin" / name).chmod(0o755)

    def cores(self, *parts):
        core = (
            "processor\t: {}\nBogoMIPS\t: 108.00\nCPU implementer\t: 0x41\nCPU architecture: 8\n"
            "CPU variant\t: 0x0\nCPU part\t: {:#x}\nCPU revision\t: 3\n"
        )
        self.write("proc", cpuinfo="\n".join(core.format(*each) for each in enumerate(parts)))

    def clock(self, khz=1_800_000, limit=1_800_000, governor="ondemand", driver="cpufreq-dt"):
        self.write(
            "sys/devices/system/cpu/cpufreq/policy0",
            affected_cpus=" ".join(map(str, CPUS)),
            scaling_driver=driver,
            scaling_governor=governor,
            scaling_cur_freq=khz,
            scaling_max_freq=limit,
            cpuinfo_max_freq=1_800_000,
        )

    def zone(self, index, kind, millidegrees):
        self.write(f"sys/class/thermal/thermal_zone{index}", type=kind, temp=millidegrees)

    def usb_tpu(self, usb_id="1a6e:089a", speed=5000):
        """Return its device node."""
        vendor, product = usb_id.split(":")
        self.write("sys/bus/usb/devices/2-1:1.0", bInterfaceClass="fe")
        self.write("sys/bus/usb/devices/usb2", idVendor="1d6b", idProduct="0003", speed=5000)
        ids = {"idVendor": vendor, "idProduct": product}
        self.write("sys/bus/usb/devices/2-1", **ids, speed=speed, busnum=2, devnum=4)
        self.write("dev/bus/usb/002", **{"004": ""})
        return self.root / "dev/bus/usb/002/004"

    def pci_tpu(self, driver=True, millidegrees=51_300):
        address = "sys/bus/pci/devices/0000:01:00.0"
        self.write(address, vendor="0x1ac1", device="0x089a")
        if driver:
            apex = "sys/class/apex/apex_0"
            self.write(apex, temp=millidegrees, trip_point0_temp=84_800, device_owner=0)
            (self.root / apex / "device").symlink_to(self.root / address)
            self.write("dev", apex_0="")
        return self.root / "dev/apex_0"

    def rules(self, *lines, folder="etc"):
        self.write(f"{folder}/udev/rules.d", **{"60-edgetpu.rules": "\n".join(lines)})


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """An empty machine, which this process and those that it starts take for their own."""
    monkeypatch.setenv("PACKCALL_TEST_ROOT", str(tmp_path / "machine"))
    return Machine(tmp_path / "machine")
