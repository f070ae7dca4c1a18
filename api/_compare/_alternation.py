"""Timing two models in turns on one board, so that both meet the same noise.

A round is a fresh worker that holds both, and gives each many short turns. Its ratio is the median
over the quicker half of the pairs of turns, since a disturbance only ever adds time. Where a model
lands in memory shifts its time for the life of a worker, so only the spread between rounds says how
sure the ratio is. Rounds go on until the intervals decide every limit, or time runs out.

The first model that a round loads is also timed alone, for its load time and its memory.
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean, median, variance
from typing import NamedTuple

from packcall import _board, rpc
from packcall._arguments import Progress
from packcall._bench import benchmark, pinned, set_inputs
from packcall._compare import _noise
from packcall._compare._cells import figures_of
from packcall._workload import Loaded, Workload
from packcall.ffi._timing import measure
from packcall.results._benchmark import Benchmark
from packcall.runtime._measure._timing import Latency

CONFIDENCE = 0.99  # It is high because the interval is looked at after every round.
LEAST_ROUNDS = 4

_ROUND_SECS = 0.4
_LEAST_PAIRS = 6
_TURN_SECS = 0.004
_MOST_TURN_RUNS = 200
_LEAST_SPREAD = 0.01  # A few rounds that agree by chance must not pass for certainty.
_PRECISE = 0.02  # Without a limit, rounds go on until the interval is this close on each side.
# Student's t for that confidence, by degrees of freedom. The rest is within 2% of 2.576 + 5.9 / df.
_STUDENT = {1: 63.66, 2: 9.925, 3: 5.841, 4: 4.604, 5: 4.032, 6: 3.707, 7: 3.499, 8: 3.355}


class Alternated(NamedTuple):
    rows: tuple[list[Benchmark], list[Benchmark]]  # Of A and of B, each from half of the rounds.
    ratios: dict[str, tuple[float, float, float]]  # B over A and its bounds, by a limit's name.


def alternate(
    workloads: Sequence[Workload],
    where: _board.Place,
    limits: Mapping[str, float],
    max_secs: float,
    progress: Progress,
) -> Alternated:
    """`max_secs` leaves out waits for the board, and is overrun only to make two rounds."""
    rows: tuple[list[Benchmark], list[Benchmark]] = [], []
    logs: list[float] = []
    spent = 0.0
    while True:
        first = len(logs) % 2
        with _board.session_on(where, progress) as session:
            progress(f"Round {len(logs) + 1}", 0, None)
            began = time.monotonic()
            row, log = _round(session, workloads[first], workloads[1 - first])
            spent += time.monotonic() - began
        if isinstance(where, _board.Board) and where._kind == "key":
            where = where._with(board=session.board_name, wait_for_key=True)
        rows[first].append(row)
        logs.append(-log if first else log)
        if len(logs) > 1:
            ratios = {"slower": interval(logs)}
            for name, spread in _noise.SPREADS.items():
                a, b = (
                    _noise.of_figures([figures_of(x)[name] for x in side], spread) for side in rows
                )
                ratios[name] = _noise.ratio(a, b, 1, CONFIDENCE)
            if (len(logs) >= LEAST_ROUNDS and is_decided(ratios, limits)) or 0 < max_secs <= spent:
                return Alternated(rows, ratios)


def is_decided(
    ratios: Mapping[str, tuple[float, float, float]], limits: Mapping[str, float]
) -> bool:
    """Whether B fails one limit, or is within them all."""
    if not limits:
        _, low, high = ratios["slower"]
        return high / low < (1 + _PRECISE) ** 2
    fails = any(ratios[name][1] > 1 + limit for name, limit in limits.items())
    return fails or all(ratios[name][2] <= 1 + limit for name, limit in limits.items())


def interval(logs: Sequence[float]) -> tuple[float, float, float]:
    freedom = len(logs) - 1
    student = _STUDENT.get(freedom, 2.576 + 5.9 / freedom)
    margin = student * math.sqrt(max(variance(logs), _LEAST_SPREAD**2) / len(logs))
    centre = fmean(logs)
    return math.exp(centre), math.exp(centre - margin), math.exp(centre + margin)


def _round(session: rpc.Session, first: Workload, second: Workload) -> tuple[Benchmark, float]:
    """Return the first model's result, and the logarithm of the second's time over the first's."""
    with pinned(session, first.job) as cores:
        one = first.load(session.cpu(0))
        row = benchmark(one._replace(job=replace(first.job, runs=1)), session.board_name)
        other = second.load(session.cpu(0))
        set_inputs(other)
        _turn(other, warmup=1 + second.job.warmup)
        samples: list[float] = []
        pairs: list[list[float]] = []
        deadline = time.monotonic() + _ROUND_SECS
        for pair in itertools.count():
            if pair >= _LEAST_PAIRS and time.monotonic() >= deadline:
                break
            turn = -1 if pair % 2 else 1  # Neither always runs first.
            ours, theirs = [_turn(each) for each in (one, other)[::turn]][::turn]
            samples += ours
            pairs.append([math.log(max(min(each), 1e-6)) for each in (ours, theirs)])
    row.samples_ms, row.latency_ms, row.pinned = samples, Latency.of(samples), cores
    row.warnings = one.warnings()  # Those of the timing are about noise, which the turns cancel.
    quickest = sorted(pairs, key=sum)[: len(pairs) // 2]
    return row, median(theirs - ours for ours, theirs in quickest)


def _turn(loaded: Loaded, warmup: int = 1) -> list[float]:
    """The first run puts the model back in the caches, or on the TPU, and is not counted."""
    module = loaded.model.module
    plan = {"number": 1, "repeat": _MOST_TURN_RUNS, "warmup": warmup, "max_secs": _TURN_SECS}
    return [round(1e3 * each, 6) for each in measure(module._host, module["invoke"], [], **plan)]
