"""How often `packcall compare --fail-slower 5%` fails an unchanged model, and catches a slower one.

Every result is a real benchmark with the default plan, in a new worker process. No result serves in
two trials of one kind. The slower model has 60 layers in place of 50, or 55 where the two
are timed in turns.
"""

import os
import statistics
from collections import Counter

import numpy as np
import pytest

import packcall
from modelgen._builder import Builder
from packcall import rpc

pytestmark = pytest.mark.timeout(3600)

TRIALS, REPEATS, LIMIT = 200, 5, 0.05
TRIALS_IN_TURNS = 100


def stack(layers, width=128):
    model, shape = Builder(), (64, width)
    graph = model.graph()
    weights = graph.constant(np.eye(width, dtype=np.float32))
    bias = graph.constant(np.zeros(width, np.float32))
    x = graph.input("x", shape)
    for left in reversed(range(layers)):
        y = graph.tensor(shape) if left else graph.output("y", shape)
        graph.op("FULLY_CONNECTED", [x, weights, bias], [y], "FullyConnectedOptions")
        x = y
    return model.build()


def verdicts(before, after, repeats, alternated):
    if alternated:  # Take each repeat from another round.
        before, after = (
            [each for turn in range(REPEATS) for each in side[turn::REPEATS]]
            for side in (before, after)
        )
    for start in range(0, len(before) - repeats + 1, repeats):
        sides = (side[start : start + repeats] for side in (before, after))
        yield packcall.compare_timings(*sides, fail_slower=LIMIT)


def test_error_rates(benchmark, figure, quick):
    usual, slower = stack(50), stack(60)
    before, unchanged, slowed, loads = [], [], [], []

    def trials(port):
        # As in use, each file's results are made together, and the files one after another.
        for _ in range(1 if quick else TRIALS // REPEATS):
            for model, results in (usual, unchanged), (usual, before), (slower, slowed):
                for _ in range(1 if quick else REPEATS):
                    results.append(packcall.bench(model, on=f"127.0.0.1:{port}"))
            loads.append(os.getloadavg()[0])

    with rpc.Server(port=0) as server:
        benchmark.pedantic(trials, (server.port,))

    setting = f"load {min(loads):.1f} to {max(loads):.1f} on {os.cpu_count()} cores"
    designs = [(1, False), (REPEATS, False), (REPEATS, True)]
    for repeats, alternated in designs[:1] if quick else designs:
        for name, after, target in [
            ("an unchanged model fails", unchanged, {"at_most": 5}),
            ("a model 20% slower is caught", slowed, {"at_least": 80 if repeats == 1 else 95}),
        ]:
            found = list(verdicts(before, after, repeats, alternated))
            outcomes = Counter(each.outcome for each in found)
            failed = outcomes["failed"]
            usual_ratio = statistics.median(each.cells[0].ratio for each in found)
            detail = f"{dict(outcomes)}, ratio {usual_ratio:.2f}, {setting}"
            title = f"compare, {repeats} a side{', alternated' * alternated}: {name}"
            figure(title, 100 * failed / len(found), "% of trials", detail=detail, **target)


@pytest.mark.parametrize(
    ("layers", "name", "target"),
    [
        (50, "an unchanged model fails", {"at_most": 2}),
        (55, "a model 10% slower is caught", {"at_least": 95}),
    ],
)
def test_error_rates_in_turns(benchmark, figure, quick, layers, name, target):
    models, found = (stack(50), stack(layers)), []

    def trials(port):
        options = {"on": f"127.0.0.1:{port}", "max_secs": 0.1 if quick else 60}
        for _ in range(1 if quick else TRIALS_IN_TURNS):
            found.append(packcall.compare_timings(*models, fail_slower=LIMIT, **options))

    with rpc.Server(port=0) as server:
        benchmark.pedantic(trials, (server.port,))
    outcomes = Counter(each.outcome for each in found)
    ratio = statistics.median(each.cells[0].ratio for each in found)
    rounds = statistics.median(each.rounds for each in found)
    detail = (
        f"{dict(outcomes)}, ratio {ratio:.3f}, {rounds:g} rounds, load {os.getloadavg()[0]:.1f}"
    )
    share = 100 * outcomes["failed"] / len(found)
    figure(f"compare, in turns: {name}", share, "% of trials", detail=detail, **target)
