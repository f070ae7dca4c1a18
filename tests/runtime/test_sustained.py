"""The schedule, the timeline and the verdict. A busy machine adds time, so bounds are lower."""

import pickle
from pathlib import Path

import msgspec
import numpy as np
import pytest

import packcall
from packcall.ffi._local import LOCAL
from packcall.runtime._measure import _streams, _sustained
from packcall.runtime._measure._conditions import Conditions, Reading
from packcall.runtime._measure._sensors import cpu_kind, find_meter
from packcall.runtime._measure._sustained import Work, sustain
from packcall.runtime._measure._timing import Plan
from packcall.runtime._measure._verdict import judge
from support.machine import machine as machine


@pytest.fixture
def load(build_library):
    library = packcall.load_module(
        build_library(Path(__file__).parents[1] / "support/known_cost.c")
    )

    def run(seconds, rate, usual, stall=0.0, every=10**9, progress=lambda *_: None):
        library["plan"](usual, stall, every)
        work = Work("work", library["work"], rate)
        return sustain(LOCAL, [work], seconds, Plan(warmup=0), progress)

    return run


def test_a_stall_counts_against_every_frame_that_waited_behind_it(load):
    outcome = load(0.8, rate=100, usual=1e-4, stall=0.2, every=42)  # The first call is not a frame.
    found, samples = outcome.sustained, outcome.measurement.samples_ms
    assert found.frames + found.unserved == 80
    assert all(np.array(samples[40:60]) >= 200 - 10 * np.arange(20))
    assert found.late == sum(each > 10 for each in samples) >= 19
    assert found.late == sum(point.late for point in found.timeline)
    exact = np.percentile(samples, [50, 90, 99], method="inverted_cdf")
    tails = found.models[0].latency_ms
    assert [tails.median, tails.p90, tails.p99] == pytest.approx(exact, rel=0.003)
    assert found.models[0].run_ms.p90 < tails.p90 / 2
    assert outcome.latency.mean == pytest.approx(np.mean(samples))


def test_an_overload_ends_on_time_and_counts_what_it_never_ran(load):
    outcome = load(0.3, rate=200, usual=0.01)
    found = outcome.sustained
    assert found.late == found.frames <= 30 <= found.unserved
    judge(found, Conditions(), threads=1)
    assert found.kept_up is False
    assert "and a frame is due every 5 ms" in found.verdict


def test_flat_out_nothing_is_late_and_the_samples_are_bounded(load):
    outcome = load(0.3, rate=None, usual=0.0)
    assert (outcome.sustained.late, outcome.sustained.unserved) == (0, 0)
    assert len(outcome.measurement.samples_ms) < 2048 < outcome.sustained.frames


def test_ctrl_c_keeps_what_was_measured(load):
    def interrupt(stage, done, total):
        if total:
            raise KeyboardInterrupt

    found = load(600, rate=1000, usual=1e-5, progress=interrupt).sustained
    assert (found.cut_short, found.duration) == ("it was interrupted", 600)
    assert found.frames > 0


def history_of(seconds, run_ms, reading=lambda second: {}):
    """The history of a board that serves 30 frames a second, with a snapshot each second."""
    history, counts = _sustained._History(), np.zeros(_streams._BUCKETS)
    for second in range(1, seconds + 1):
        counts[int(128 * np.log2(run_ms(second) / 1e-4))] += 30
        sparse = _streams._sparse([counts])
        group = _sustained._Counts([30 * second], 0, 1, 1, 0, 1, sparse, sparse, bytes(8), 0, 0)
        snapshot = {"secs": second, "done": False, "groups": [msgspec.structs.asdict(group)]}
        power = {"watts": 3.0, "power_source": "a rail", "peak_rss_mb": 1}
        history.add({**snapshot, **power, "reading": reading(second)})
    return history


@pytest.mark.one_binding
def test_the_timeline_of_an_hour_is_bounded_and_keeps_a_passing_flag():
    dip = {"flags": ["under_voltage"]}
    hour = history_of(3600, lambda _: 10, lambda second: dip if second == 1001 else {})
    assert len(pickle.dumps(hour)) < 2.1 * len(pickle.dumps(history_of(60, lambda _: 10)))
    found = hour.outcome([Work("m", None, 30)], 3600, {}, None).sustained
    assert {(round(x.fps, 6), round(x.power_w, 6)) for x in found.timeline} == {(30, 3)}
    assert [each.secs for each in found.timeline if each.flags] == [1024]
    assert found.energy_mj == pytest.approx(100)


@pytest.mark.one_binding
@pytest.mark.parametrize(
    ("later", "cause"),
    [
        ({"flags": ["throttled"], "temperature_c": 84}, "throttled for heat, at up to 84 C."),
        ({"flags": ["throttled", "under_voltage"]}, "supply voltage was too low."),
        ({"clocks": [{"mhz": 600}]}, "the clock fell from 1800 to 600 MHz."),
        ({}, "the sensors do not show."),
    ],
)
def test_the_verdict_says_when_it_slowed_and_why(later, cause):
    def reading(second):
        return later if second > 60 else {"clocks": [{"mhz": 1800}]}

    history = history_of(100, lambda second: 15 if second > 60 or second == 20 else 10, reading)
    found = history.outcome([Work("m", None, 30)], 100, {}, None).sustained
    judge(found, Conditions(before=Reading(), after=Reading()), threads=1)
    assert (found.kept_up, found.slowed_at_secs) == (True, 60)
    assert found.verdict.startswith(
        "It kept up with 30 fps for 100 s, with 0 of 3,000 frames late;"
    )
    assert found.verdict.endswith(cause)


@pytest.mark.one_binding
def test_power_comes_from_the_boards_input_rail_or_the_pis_pmic(machine):
    assert find_meter() is None
    rails = {"in1_label": "VDD_SOC", "in1_input": 5000, "curr1_input": 200}
    rails |= {"in2_label": "VDD_IN", "in2_input": 5000, "curr2_input": 1200}
    machine.write("sys/class/hwmon/hwmon3", name="ina3221", **rails)
    assert find_meter().watts() == pytest.approx(6)
    machine.pi()
    lines = "VDD_CORE_A current(7)=2.0A", "VDD_CORE_V volt(15)=0.8V", "EXT5V_V volt(24)=5.1V"
    machine.write("usr/bin", vcgencmd="#!/bin/sh\n" + "\n".join(f"echo ' {x}'" for x in lines))
    (machine.root / "usr/bin/vcgencmd").chmod(0o755)
    assert find_meter().watts() == pytest.approx(1.6)


@pytest.mark.one_binding
def test_the_kind_of_core_is_that_of_the_chosen_ones(machine):
    machine.cores(0xD05, 0xD05, 0xD0B)
    assert [cpu_kind([0, 1]), cpu_kind([2])] == ["Cortex-A55", "Cortex-A76"]


@pytest.mark.one_binding
def test_an_agx_orins_power_is_the_sum_of_the_rails_that_do_not_overlap(machine):
    def monitor(number, **milliamps):
        for channel, (label, current) in enumerate(milliamps.items(), 1):
            files = {"in{}_label": label, "in{}_input": 5000, "curr{}_input": current}
            named = {name.format(channel): value for name, value in files.items()}
            machine.write(f"sys/class/hwmon/hwmon{number}", name="ina3221", **named)

    monitor(1, VDD_GPU_SOC=1000, VDD_CPU_CV=400, VIN_SYS_5V0=600)
    monitor(2, NC=0, VDDQ_VDD2_1V8AO=200)
    assert find_meter().watts() == pytest.approx(10)
