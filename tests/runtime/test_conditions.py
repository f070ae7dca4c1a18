import os
import subprocess
import sys

import msgspec
import numpy as np
import pytest

from modelgen import tiny
from packcall import rpc
from packcall.ffi._local import LOCAL
from packcall.results._benchmark import Benchmark
from packcall.runtime._measure import _sensors
from packcall.runtime._measure._conditions import (
    Battery,
    Clock,
    Reading,
    TpuHeat,
    Watch,
)
from packcall.runtime._measure._warnings import drift, measurement_warnings
from support import jobs
from support.jobs import time_loaded
from support.machine import CPUS, PI_4_FIRMWARE, PI_5_FIRMWARE
from support.machine import machine as machine

pytestmark = pytest.mark.one_binding


def read():
    return msgspec.convert(_sensors.reading(), Reading)


def time_model(dev=None, runs=20, **options):
    loaded = jobs.load(tiny.affine(), runs=runs, dev=dev)
    return time_loaded(loaded, **options)


def assert_warns(found, expected):
    found = list(found)
    assert [expected in each for each in found if expected] == [True] * bool(expected), found
    assert bool(found) == bool(expected), found


def test_a_result_has_the_boards_conditions_before_and_after(machine):
    def heat_up(stage, done, total):
        if done:
            machine.zone(0, "cpu-thermal", 83_250)
            machine.write(PI_4_FIRMWARE, get_throttled="20002")

    machine.pi()
    machine.pci_tpu()
    with rpc.local_session() as session:
        result = time_model(session.cpu(0), runs=10_001, progress=heat_up)  # Two batches.
    conditions = result.conditions
    assert conditions.cpu == "Cortex-A72"
    assert conditions.board_model == "Raspberry Pi 4 Model B Rev 1.4"
    assert {"packcall", "python", "numpy", "kernel", "glibc"} <= set(conditions.versions)
    assert conditions.before == Reading(
        clocks=[Clock(CPUS, "cpufreq-dt", "ondemand", 1800, 1800, 1800)],
        temperature_c=48.686,
        load=0.25,
        tpus=[TpuHeat("/dev/apex_0", 51.3, 84.8)],
    )
    assert (conditions.after.temperature_c, conditions.after.flags) == (83.25, ["frequency_capped"])
    assert "throttled for heat, at 83 C" in result.warnings[-1]


def test_a_machine_without_sensors_reports_none(machine):
    assert read() == Reading()


@pytest.mark.parametrize("content", [b"", b"<unknown>\n", b"\xff\xfe", None])
def test_broken_sensors_never_fail_a_result(machine, content):
    machine.pi()
    machine.pci_tpu()
    for file in [path for path in machine.root.rglob("*") if path.is_file()]:
        if file.name not in ("model", "type", "affected_cpus"):
            file.unlink()
            file.mkdir() if content is None else file.write_bytes(content)
    after = time_model().conditions.after
    assert (after.temperature_c, after.load, after.clocks[0].mhz) == (None, None, None)


def test_the_temperature_is_the_cpus_hottest(machine):
    zones = ("battery", 99_000), ("soc-thermal", 50_000), ("bigcore0-thermal", 61_000)
    for index, zone in enumerate([*zones, ("cpu-thermal", 2**31 - 1)]):
        machine.zone(index, *zone)
    assert read().temperature_c == 61
    machine.write("sys/class/hwmon/hwmon0", name="nvme", temp1_input=80_000)
    machine.write("sys/class/hwmon/hwmon1", name="k10temp", temp1_input=70_125)
    assert read().temperature_c == 70.125


def test_big_and_little_cores_and_an_offline_cluster(machine):
    machine.cores(0xD05, 0xD05, 0xD0B, 0xFFF)
    assert _sensors.setting()["cpu"] == "Cortex-A55 + Cortex-A76 + ARM implementer 0x41 part 0xfff"
    machine.clock()
    machine.write("sys/devices/system/cpu/cpufreq/policy4", affected_cpus="")
    assert [clock.cpus for clock in read().clocks] == [CPUS]


@pytest.mark.parametrize("firmware", [PI_4_FIRMWARE, PI_5_FIRMWARE])
def test_a_pis_flags_come_from_the_best_source(machine, firmware):
    machine.write("proc", cpuinfo="Model\t\t: Raspberry Pi 5 Model B Rev 1.0")
    machine.write("sys/class/hwmon/hwmon1", name="rpi_volt", in0_lcrit_alarm=1)
    assert (read().flags, read().past_flags) == (["under_voltage"], [])

    machine.write("sys/class/hwmon/hwmon1", in0_lcrit_alarm=0)
    machine.write(firmware, get_throttled="50000")
    assert (read().flags, read().past_flags) == ([], ["under_voltage", "throttled"])

    machine.write("usr/bin", vcgencmd="#!/bin/sh\necho 'VCHI initialization failed'; exit 255")
    (machine.root / "usr/bin/vcgencmd").chmod(0o755)
    assert read().past_flags == ["under_voltage", "throttled"]

    machine.write("usr/bin", vcgencmd="#!/bin/sh\necho throttled=0x80008")
    assert read().flags == read().past_flags == ["soft_temperature_limit"]


def flags(word):
    return lambda machine: machine.write(PI_4_FIRMWARE, get_throttled=word)


def clock(*args, **options):
    return lambda machine: machine.clock(*args, **options)


def cooling(kind):
    return lambda machine: machine.write(
        "sys/class/thermal/cooling_device0", type=kind, cur_state=1
    )


def load(average):
    return lambda machine: machine.write("proc", loadavg=f"{average} 0.10 0.05 1/140 5183")


def schedstat(running_ms, waiting_ms):
    line = f"{running_ms * 10**6} {waiting_ms * 10**6} 7"
    return lambda machine: machine.write("proc/self/task/7", schedstat=line)


def same(machine):
    pass


@pytest.mark.parametrize(
    ("before", "during", "expected"),
    [
        (same, same, None),
        (flags("50000"), same, None),  # Long ago, perhaps at boot.
        (same, flags("50000"), "supply voltage"),  # It came and went.
        (flags("50005"), flags("50000"), "supply voltage"),
        (same, flags("80008"), "for heat"),
        (same, cooling("cpufreq-cpu0"), "for heat"),
        (same, cooling("pwm-fan"), None),
        (same, lambda machine: machine.zone(0, "cpu-thermal", 79_000), None),
        (clock(600_000), clock(), None),  # An idle core is slow.
        (same, clock(600_000), None),
        (same, clock(1_500_000, 1_500_000), "fell from 1800 to 1500 MHz"),
        (clock(1_500_000, 1_500_000), same, None),
        (clock(600_000, 600_000), same, "limited to 600 of 1800 MHz"),
        (clock(600_000, governor="powersave"), same, "powersave governor"),
        (clock(600_000, governor="powersave", driver="intel_pstate"), same, None),
        (load(999), same, "The load was 999.0"),
        (load(len(CPUS)), same, None),  # As after a run on every core.
        (schedstat(100, 50), schedstat(700, 450), "40% of their time waiting"),
        (schedstat(100, 5000), schedstat(700, 5030), None),
        (schedstat(100, 0), schedstat(101, 5), None),
        (schedstat(100, 0), load(999), None),
        (schedstat(900, 0), schedstat(100, 50), None),  # A thread ended, and its count with it.
    ],
)
def test_which_conditions_warn(machine, before, during, expected):
    machine.pi()
    before(machine)
    watch = Watch(LOCAL)
    during(machine)
    assert_warns(measurement_warnings(watch.stop(), []), expected)


def test_a_hot_tpu_matters_only_to_a_model_on_it(machine):
    machine.pci_tpu(millidegrees=86_050)
    conditions = Watch(LOCAL).stop()
    assert_warns(measurement_warnings(conditions, []), None)
    assert_warns(measurement_warnings(conditions, [], tpu_path="/dev/apex_1"), None)
    assert_warns(
        measurement_warnings(conditions, [], tpu_path="/dev/apex_0"), "/dev/apex_0 was at 86 C"
    )


def test_a_real_rival_for_the_core_is_noticed():
    spin = [sys.executable, "-c", "print(flush=True)\nwhile True: pass"]
    loaded = jobs.load(tiny.affine((1000, 1000)), runs=10**6, max_secs=0.3)
    os.sched_setaffinity(0, CPUS[:1])
    try:
        with subprocess.Popen(spin, stdout=subprocess.PIPE) as rival:
            try:
                rival.stdout.readline()
                result = time_loaded(loaded)
            finally:
                rival.kill()
    finally:
        os.sched_setaffinity(0, CPUS)
    assert any("waiting for a core" in each for each in result.warnings)


@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        (np.linspace(10, 14, 100), "slowed down"),
        ([10] * 60 + [12] * 40, "slowed down"),
        ([20] * 30 + [10] * 70, "sped up"),
        (np.linspace(10, 11, 100), None),
        ([10] * 40 + [30] * 20 + [10] * 40, None),
        ([10] * 95 + [50] * 5, None),
        (np.linspace(10, 20, 29), None),
        (np.linspace(0.01, 0.02, 100), None),
        ([0] * 100, None),
    ],
)
def test_drift(samples, expected):
    assert_warns(drift(list(samples)), expected)


@pytest.mark.parametrize("count", [30, 100])
def test_noise_without_a_trend_is_not_drift(count):
    noise = np.random.default_rng(0).lognormal(2, 0.4, (500, count))
    assert sum(any(drift(row.tolist())) for row in noise) <= 1


def test_a_stored_result_without_conditions_loads():
    document = msgspec.to_builtins(time_model())
    del document["conditions"]
    assert msgspec.json.decode(msgspec.json.encode(document), type=Benchmark).conditions is None


def test_a_throttled_pis_clock_is_the_firmwares_or_unknown(machine):
    machine.pi()
    machine.write(PI_4_FIRMWARE, get_throttled="50005")
    assert read().clocks[0].mhz is None
    script = '[ "$2" = arm ] && echo "frequency(48)=600117184" || echo throttled=0x50005'
    machine.write("usr/bin", vcgencmd=f"#!/bin/sh\n{script}")
    (machine.root / "usr/bin/vcgencmd").chmod(0o755)
    assert (read().clocks[0].mhz, read().clocks[0].max_mhz) == (600, 1800)


def test_a_zone_with_an_unfamiliar_name_serves_when_no_other_does(machine):
    machine.zone(0, "battery", 99_000)
    assert read().temperature_c is None
    machine.zone(1, "main0-thermal", 55_000)
    assert read().temperature_c == 55
    machine.zone(2, "cpu-thermal", 50_000)
    assert read().temperature_c == 50


def test_a_phone_is_named_and_its_services_are_asked(machine):
    machine.phone(thermal_status=2)
    machine.cores(0xD46, 0xD4D, 0xD4E)
    for thread, ticks, cpu in (1, 3, 0), (2, 900, 2):
        fields = ["R", *["0"] * 10, str(ticks), *["0"] * 24, str(cpu)]
        machine.write(f"proc/self/task/{thread}", stat=f"{thread} (a b) {' '.join(fields)}")
    result = time_model()
    assert (result.board.name, result.conditions.after.battery) == (
        "Pixel 8",
        Battery(85, 30.1, True),
    )
    shown = " ".join(str(result).split())
    assert "Google Pixel 8, Google Tensor G3, Android 15" in shown
    assert "Cortex-A510 + Cortex-A715 + Cortex-X3, 48 C, battery 85%, battery 30 C" in shown
    assert "ended on Cortex-X3" in shown
    assert "CPU only, on the runtime's Linux build" in shown
    assert "throttled for heat, at 48 C" in result.warnings[-1]


def test_a_phones_services_are_asked_seldom_under_load_and_may_refuse(machine):
    machine.phone()
    assert read().temperature_c == 47.7
    machine.write("system/bin", dumpsys="#!/bin/sh\necho Permission Denial")
    assert _sensors.reading(5)["temperature_c"] == 47.7
    assert read() == Reading()
    machine.write("sys/class/power_supply/battery", capacity=9, temp=250, status="Discharging")
    assert read().battery == Battery(9, 25, False)
