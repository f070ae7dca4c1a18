import time

import pytest

import packcall

CPU = packcall.cpu(0)


def test_each_repeat_is_the_mean_of_number_calls_after_one_warm_up(lib):
    calls = []
    timings = lib.time_evaluator("apply", CPU, number=4, repeat=3)(calls.append, "x")
    assert calls == ["x"] * 13
    assert len(timings.results) == 3
    assert timings.min <= timings.median <= timings.max
    assert timings.mean == pytest.approx(sum(timings.results) / 3)


def test_results_are_seconds_per_call(lib):
    start = time.monotonic()
    timings = lib.time_evaluator("sleep_ms", CPU, number=5, repeat=2)(2)
    assert timings.min >= 0.002
    assert 5 * sum(timings.results) <= time.monotonic() - start


def test_min_repeat_ms_raises_number_even_for_a_function_that_takes_no_time(lib):
    start = time.monotonic()
    timings = lib.time_evaluator("leaf_add", CPU, number=1, repeat=2, min_repeat_ms=20)(1, 2)
    assert time.monotonic() - start >= 0.04
    assert 0 < timings.min < 0.02


def test_cooling_down_comes_between_repeats_and_off_the_clock(lib):
    stamps = []
    timer = lib.time_evaluator("apply", CPU, 1, 4, cooldown_interval_ms=50, repeats_to_cooldown=2)
    timings = timer(lambda: stamps.append(time.monotonic()))
    assert stamps[3] - stamps[2] >= 0.05
    assert stamps[4] - stamps[0] >= 0.05 + sum(timings.results[:3])


def test_f_preproc_sees_the_arguments_before_each_repeat(lib):
    seen = []
    packcall.register_func("tests.preproc", lambda *args: seen.append(args), override=True)
    lib.time_evaluator("add", CPU, repeat=3, f_preproc="tests.preproc", cache_flush_bytes=99)(1, 2)
    assert seen == [(1, 2)] * 3


def test_a_failed_call_is_never_timed(lib):
    with pytest.raises(IndexError, match="empty list"):
        lib.time_evaluator("apply", CPU, number=3, repeat=3)([1, 2, 3, 4, 5].pop)


@pytest.mark.parametrize("plan", ["number=10**12", "repeat=2, cooldown_interval_ms=10**9"])
def test_ctrl_c_stops_a_measurement(in_child, plan):
    assert in_child(f"""
        import signal
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        timer = lib.time_evaluator("leaf_add", packcall.cpu(0), {plan})
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            timer(1, 2)
        except KeyboardInterrupt:
            print("stopped")
    """) == ["stopped"]


@pytest.mark.parametrize(
    ("plan", "error"),
    [
        ({"number": 0}, ValueError),
        ({"repeat": 1.5}, TypeError),
        ({"min_repeat_ms": float("nan")}, ValueError),
        ({"cooldown_interval_ms": -1}, ValueError),
    ],
)
def test_a_wrong_parameter_is_named(lib, plan, error):
    with pytest.raises(error, match=next(iter(plan))):
        lib.time_evaluator("add", CPU, **plan)
