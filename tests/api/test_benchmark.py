import platform
import subprocess
import sys
import time

import msgspec
import numpy as np
import psutil
import pytest

import packcall
from modelgen import tiny
from packcall.results import Benchmark
from packcall.runtime._measure._timing import Latency, Plan
from packcall.runtime._measure._warnings import sample_warnings
from support.jobs import in_tmp_path, load, time_loaded  # noqa: F401

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def time_model(content, value, plan, **options):
    loaded = load(content, value, **msgspec.to_builtins(plan))
    return loaded.model, time_loaded(loaded, **options)


def time_counter(plan, **options):
    """Time a model whose output is the number of times that it ran."""
    model, result = time_model(tiny.running_total(1), np.ones((1, 1), np.float32), plan, **options)
    return model.get_output(0).numpy().item(), result


def test_the_model_runs_exactly_as_planned_across_batches():
    progress = []
    runs, result = time_counter(
        Plan(runs=10_001, warmup=3), progress=lambda *step: progress.append(step)
    )
    assert runs == 1 + 3 + 10_001
    assert len(progress) > 3
    assert progress[-1] == ("Timing", len(result.samples_ms), 10_001)
    assert result.latency_ms.median == np.median(result.samples_ms) > 0
    assert result.board.machine == platform.machine()


def test_the_figures_are_the_milliseconds_that_each_run_took():
    loaded = load(tiny.affine(), np.zeros((1, 4), np.float32), runs=2, warmup=0)
    durations = iter([0.05, 0.01, 0.01])
    loaded.model._invoke = lambda: time.sleep(next(durations))
    start = time.monotonic()
    result = time_loaded(loaded)
    assert result.first_run_ms >= 50
    assert result.latency_ms.min >= 10
    assert result.first_run_ms + sum(result.samples_ms) <= 1e3 * (time.monotonic() - start)


def test_a_job_gets_the_threads_that_it_asks_for():
    before = {thread.id for thread in psutil.Process().threads()}
    threaded = load(tiny.affine(), threads=4)
    threaded.model(threaded.inputs[0].array)
    assert len({thread.id for thread in psutil.Process().threads()} - before) >= 3


def test_no_warmup_means_none():
    assert time_counter(Plan(runs=1, warmup=0, max_secs=0))[0] == 2


def test_the_time_limit_ends_both_phases_and_says_so():
    runs, result = time_counter(Plan(runs=10**6, warmup=10**9, max_secs=0.02))
    assert runs == 1 + result.warmup_runs + len(result.samples_ms)
    assert f"ended the warm-up after {result.warmup_runs} of" in result.warnings[0]
    assert f"ended the timing after {len(result.samples_ms)} of" in result.warnings[1]


def test_a_failed_run_gives_no_result():
    with pytest.raises(packcall.ModelError):
        time_model(tiny.lookup(), np.array([7], np.int32), Plan())


def test_a_result_reads_back_from_json():
    _, result = time_counter(Plan(runs=3))
    assert msgspec.json.decode(msgspec.json.encode(result), type=Benchmark) == result


def test_statistics():
    assert Latency.of(range(101)) == Latency(0, 50, 50, 90, 99, 100, np.std(range(101)))


@pytest.mark.parametrize(
    ("samples", "threads", "expected"),
    [
        ([1.0] * 20, 1, None),
        ([1.0] * 19, 1, "Too few samples (19)"),
        ([1.0] * 15 + [2.0] * 5, 1, "p90 is 2.0 times the median"),
        ([1.0] * 20, 10_000, "more threads (10000) than cores"),
    ],
)
def test_sample_warnings(samples, threads, expected):
    found = sample_warnings(Plan(runs=len(samples), warmup=0), 0, samples, threads, cores=2)
    assert [expected in text for text in found] == ([True] if expected else [])


def test_peak_memory_is_the_high_water_mark():
    script = """
import packcall.runtime
peak = lambda: packcall.get_global_func("packcall.board_facts")()["peak_rss_mb"]
before = peak()
block = b"x" * (64 << 20)
del block
print(peak() - before)
"""
    growth = float(subprocess.check_output([sys.executable, "-c", script]))
    assert growth == pytest.approx(64, abs=8)
