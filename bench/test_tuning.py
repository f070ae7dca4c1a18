"""`TuningRunner` on packcall's tracker and server, beside TVM's `RPCRunner` on TVM's own.

All share one core, so linking in parallel gives no advantage, and kernels have one thread.
"""

import os
import statistics

import pytest

from ratios import Measured
from support.lab import Lab
from support.tvm import Tvm

pytestmark = pytest.mark.timeout(300)

TVMS_LAB = """
    import time
    from tvm.rpc.tracker import Tracker
    tracker = Tracker(host="127.0.0.1", silent=True)
    address = "127.0.0.1", tracker.port
    server = tvm.rpc.Server(host="127.0.0.1", key="board", tracker_addr=address, silent=True)
    runners = {"theirs": t.stock_runner(tracker.port)}
"""
CONFIGURE = """
    config = t.ms.runner.EvaluatorConfig(**fields)
    runners["ours"] = t.TuningRunner("board", config, tracker=lab, session_timeout=60)
    runners["theirs"].evaluator_config = config
    trials = [t.trial(t.matmul(size)) for size in sizes]
"""
ROUND = """
    start = time.perf_counter()
    outcomes = t.outcomes(runners[whose], *trials)
    result = time.perf_counter() - start, outcomes
"""


@pytest.fixture(scope="module")
def tvm(tmp_path_factory):
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(before)})
    try:
        with Lab(tmp_path_factory.mktemp("lab"), "--silent") as lab, Tvm() as process:
            lab.add_board("a", "board", "--silent")
            process.import_tuning()(TVMS_LAB, lab=lab.address)
            yield process
    finally:
        os.sched_setaffinity(0, before)


def run_a_round(tvm, whose):
    """Return the seconds that the round took, and the timings of each trial."""
    elapsed, outcomes = tvm(ROUND, whose=whose)
    assert all(isinstance(each, list) for each in outcomes), outcomes
    return elapsed, outcomes


# By default a trial is timed for 100 ms at least, which no runner can shorten.
@pytest.mark.parametrize(("min_repeat_ms", "at_most"), [(0, 0.5), (100, None)])
def test_the_time_of_a_trial(ratio, quick, tvm, min_repeat_ms, at_most):
    sizes = range(4, 6 if quick else 20)  # No two are the same, so each must be linked.
    tvm(CONFIGURE, fields={"min_repeat_ms": min_repeat_ms}, sizes=list(sizes))
    ours, theirs = (
        Measured(lambda whose=whose: run_a_round(tvm, whose)[0] / len(sizes))
        for whose in ("ours", "theirs")
    )
    name = f"A tuning trial of a tiny kernel, min_repeat_ms={min_repeat_ms}"
    ratio(name, ours, theirs, peer_name="TVM", at_most=at_most)


@pytest.mark.parametrize("size", [16, 64])
@pytest.mark.parametrize("flush", [False, True], ids=["warm", "flushed"])
def test_the_timings_agree(figure, quick, tvm, size, flush):
    """The noise is how far TVM's runner is from itself, between neighbouring rounds."""
    cold = {"number": 1, "repeat": 20, "min_repeat_ms": 0, "enable_cpu_cache_flush": True}
    tvm(CONFIGURE, fields=cold if flush else {"min_repeat_ms": 20}, sizes=[size])
    rounds = [
        [statistics.median(run_a_round(tvm, whose)[1][0]) for whose in ("theirs", "ours", "theirs")]
        for _ in range(1 if quick else 25)
    ]
    gap = statistics.median(ours / before for before, ours, _ in rounds) - 1
    noise = statistics.mean(abs(after / before - 1) for before, _, after in rounds)
    name = f"A trial's timing of a {size}x{size} matmul, {'flushed' if flush else 'warm'}"
    allowed = round(100 * max(noise, 0.02), 1)
    detail = f"{gap:+.1%}; TVM from itself {noise:.1%}"
    figure(f"{name}: gap to TVM's", 100 * abs(gap), "%", at_most=allowed, detail=detail)
