"""A sustained load's percentiles against MLPerf LoadGen's on the same work, and its memory.

The work takes 2 ms, and every 200th call 60 ms, at 100 calls a second. LoadGen's Server scenario
also times a query from when it was due, but its arrivals are random and ours are even. So each is
also held against the exact answer for its own schedule, which a queue with those costs must give.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import mlperf_loadgen as loadgen
import numpy as np
import pytest

import packcall
from modelgen import tiny
from packcall.ffi._local import LOCAL
from packcall.runtime._measure._sustained import Work, sustain
from packcall.runtime._measure._timing import Plan

pytestmark = pytest.mark.timeout(4000)

RATE, USUAL, STALL, EVERY = 100, 0.002, 0.06, 200


def exact_p99_ms(dues, first_call):
    free, latencies = 0, []
    for call, due in enumerate(dues, first_call):
        free = max(free, due) + (USUAL if call % EVERY else STALL)
        latencies.append(free - due)
    return 1e3 * np.percentile(latencies, 99, method="inverted_cdf")


def run_loadgen(work, seconds, folder):
    """Return its median and p99 in ms, and when each query was due."""

    def issue(samples):
        for sample in samples:
            work()
            loadgen.QuerySamplesComplete([loadgen.QuerySampleResponse(sample.id, 0, 0)])

    settings, log = loadgen.TestSettings(), loadgen.LogSettings()
    settings.scenario, settings.mode = loadgen.TestScenario.Server, loadgen.TestMode.PerformanceOnly
    settings.server_target_qps, settings.min_duration_ms = RATE, int(1e3 * seconds)
    settings.min_query_count, settings.server_coalesce_queries = 1, False
    log.log_output.outdir, log.enable_trace = str(folder), True
    log.log_output.copy_summary_to_stdout = False
    system = loadgen.ConstructSUT(issue, lambda: None)
    library = loadgen.ConstructQSL(1, 1, lambda _: None, lambda _: None)
    loadgen.StartTestWithLogSettings(system, library, settings, log)
    loadgen.DestroyQSL(library)
    loadgen.DestroySUT(system)
    summary = (folder / "mlperf_log_summary.txt").read_text()
    found = [
        re.search(rf"{x}\.00 percentile latency \(ns\) *: (\d+)", summary)[1] for x in (50, 99)
    ]
    trace = (folder / "mlperf_log_trace.json").read_text()  # It is not quite JSON.
    starts = re.findall(r'"name":"Sample".*?"ph":"b".*?"ts":([\d.]+)', trace)
    dues = sorted(float(each) / 1e6 for each in starts)
    return *(int(each) / 1e6 for each in found), dues


def test_percentiles(benchmark, figure, quick, build_library, tmp_path):
    source = Path(__file__).parents[1] / "tests" / "support" / "known_cost.c"
    library, seconds = packcall.load_module(build_library(source)), 0.5 if quick else 20
    library["plan"](USUAL, STALL, EVERY)
    load = LOCAL, [Work("work", library["work"], RATE)], seconds, Plan(warmup=0), lambda *_: None
    ours = benchmark.pedantic(sustain, load).latency
    library["plan"](USUAL, STALL, EVERY)
    median, p99, dues = run_loadgen(library["work"], seconds, tmp_path)

    exact = exact_p99_ms(np.arange(seconds * RATE) / RATE, 2), exact_p99_ms(dues, 1)
    for name, value, peer, unit in [
        ("median", ours.median, median, "x LoadGen"),
        ("p99", ours.p99, p99, "x LoadGen"),
        ("p99", ours.p99, exact[0], "x exact"),
        ("LoadGen's own p99", p99, exact[1], "x exact"),
    ]:
        figure(f"sustained load: {name}", value / peer, unit, detail=f"{value:.3g} / {peer:.3g} ms")


PEAKS = """
import sys, packcall
result = packcall.bench(sys.argv[1], duration=float(sys.argv[2]), rate=30)
print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0], result.peak_rss_mb)
"""


def test_memory(benchmark, figure, quick, tmp_path):
    """Timeline and samples are full within ten minutes. PACKCALL_BENCH_SECS=3600 runs an hour."""
    (model := tmp_path / "m.tflite").write_bytes(tiny.affine())

    def peaks(seconds):
        printed = subprocess.check_output([sys.executable, "-c", PEAKS, model, str(seconds)])
        return np.array(printed.split(), float)

    minute = peaks(0.2 if quick else 60)
    seconds = float(os.environ.get("PACKCALL_BENCH_SECS", 600))
    long = benchmark.pedantic(peaks, (0.4 if quick else seconds,))
    for side, ratio in zip(("laptop", "board"), long / minute):
        figure(
            f"sustained load: memory over {seconds:g} s, {side}", ratio, "x a minute", at_most=1.1
        )
