"""Timing two models in turns on one board, so that both meet the same noise.

A round is a fresh worker that holds both, and gives each many short turns. Its fast ratio is the
median over the quicker half of the pairs of turns, since a disturbance only ever adds time. Where a
model lands in memory shifts its time for the life of a worker, so only the spread between rounds
says how sure the ratio is. Rounds go on until the intervals decide every limit, or time runs out.

The first model that a round loads is also timed alone, for its load time and its memory.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import time
from collections.abc import Mapping, Sequence
from statistics import fmean, median, variance
from typing import NamedTuple

from packcall import rpc
from packcall._arguments import Progress
from packcall._bench import Loaded, Timed, benchmark, pinned, placed
from packcall._compare import _noise
from packcall._compare._cells import figures_of
from packcall._places import Place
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
    ratios: dict[str, tuple[float, float, float]]  # B over A and its bounds, by the figure.


def alternate(
    jobs: Sequence[Timed],
    place: Place,
    limits: Mapping[str, float],
    max_secs: float,
    progress: Progress,
) -> Alternated:
    """`max_secs` leaves out waits for the board, and is overrun only to make two rounds."""
    rows: tuple[list[Benchmark], list[Benchmark]] = [], []
    logs: list[list[float]] = []  # For each round, one for each statistic.
    spent = 0.0
    while True:
        first = len(logs) % 2
        with place.session(progress) as session:
            progress(f"Round {len(logs) + 1}", 0, None)
            began = time.monotonic()
            row, found = _round(session, jobs[first], jobs[1 - first])
            spent += time.monotonic() - began
        place = place.pinned(session.board_name)
        rows[first].append(row)
        logs.append([-each if first else each for each in found])
        if len(logs) > 1:
            ratios = dict(zip(_noise.STATISTICS, map(interval, zip(*logs))))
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
    """Return whether B fails one limit, or is within them all. Limits are by figure too."""
    if not limits:
        _, low, high = ratios["fast"]
        return high / low < (1 + _PRECISE) ** 2
    fails = any(ratios[name][1] > 1 + limit for name, limit in limits.items())
    return fails or all(ratios[name][2] <= 1 + limit for name, limit in limits.items())


def interval(logs: Sequence[float]) -> tuple[float, float, float]:
    freedom = len(logs) - 1
    student = _STUDENT.get(freedom, 2.576 + 5.9 / freedom)
    margin = student * math.sqrt(max(variance(logs), _LEAST_SPREAD**2) / len(logs))
    centre = fmean(logs)
    return math.exp(centre), math.exp(centre - margin), math.exp(centre + margin)


def _round(session: rpc.Session, first: Timed, second: Timed) -> tuple[Benchmark, list[float]]:
    """Return the first model's result, and the log of the second's times over the first's."""
    timing = first.workload.job.timing
    with pinned(session, timing.cpus) as cores:
        one = first.load(session.cpu(0))
        row = placed(benchmark(one, dataclasses.replace(timing, runs=1)), session, cores)
        other = second.load(session.cpu(0))
        other.set_inputs()
        _turn(other, warmup=1 + timing.warmup)
        samples: tuple[list[float], list[float]] = [], []
        pairs: list[list[float]] = []
        deadline = time.monotonic() + _ROUND_SECS
        for pair in itertools.count():
            if pair >= _LEAST_PAIRS and time.monotonic() >= deadline:
                break
            turn = -1 if pair % 2 else 1  # Neither always runs first.
            turns = [_turn(each) for each in (one, other)[::turn]][::turn]
            for kept, new in zip(samples, turns):
                kept += new
            pairs.append([math.log(max(min(each), 1e-6)) for each in turns])
    row.samples_ms, row.latency_ms = samples[0], Latency.of(samples[0])
    # The warnings of the timing are about noise, which the turns cancel.
    row.warnings = one.workload.warnings(one.inputs)
    quickest = sorted(pairs, key=sum)[: len(pairs) // 2]
    _, *others = _noise.statistics(samples[1]) - _noise.statistics(samples[0])
    return row, [median(theirs - ours for ours, theirs in quickest), *map(float, others)]


def _turn(loaded: Loaded, warmup: int = 1) -> list[float]:
    """The first run puts the model back in the caches, or on the TPU, and is not counted."""
    module = loaded.model.module
    plan = {"number": 1, "repeat": _MOST_TURN_RUNS, "warmup": warmup, "max_secs": _TURN_SECS}
    return [round(1e3 * each, 6) for each in measure(module._host, module["invoke"], [], **plan)]
