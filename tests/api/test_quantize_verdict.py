"""The statistics by which `quantize` judges a candidate. None of this needs a quantiser."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import packcall
from modelgen import tiny
from packcall._job import Job, Workload
from packcall._options import Quantizing
from packcall._options._declaring import parse
from packcall._quantize._samples import Labelled, Scored
from packcall._quantize._search import Tried, fastest
from packcall._quantize._verdict import doubts_of, gain_text
from packcall.results._quantization import Loss

pytestmark = [pytest.mark.one_binding, pytest.mark.usefixtures("here")]


def labelled(size):
    Path("m.tflite").write_bytes(tiny.mean_colour())
    np.savez("set.npz", inputs=np.zeros((size, 8, 8, 3), "uint8"), labels=np.arange(size) % 2)
    return Labelled(Workload(Job(Path("m.tflite"))), Path("set.npz"))


def scored(names, hits):
    evaluation = SimpleNamespace(metrics={"top1": hits.mean()})
    return Scored(evaluation, names, lambda weights: {"top1": weights @ hits / weights.sum(axis=1)})


@pytest.mark.parametrize(("size", "sizes"), [(5, (2, 2, 3)), (5000, (64, 2000, 3000))])
def test_the_parts_are_disjoint_and_bounded(size, sizes):
    samples = labelled(size)
    assert tuple(map(len, (samples.calibrating, samples.choosing, samples.held_out))) == sizes
    assert samples.calibrating <= samples.choosing == samples.everything - {*samples.held_out}


@pytest.mark.parametrize(("lost", "gained"), [(0.005, 0), (0.03, 0.02), (0.15, 0.05)])
def test_the_interval_holds_the_true_loss_and_is_paired(lost, gained):
    samples, rng, intervals = labelled(250), np.random.default_rng(0), []
    names = sorted(samples.everything)
    for _ in range(200):
        # A sample is lost, gained, right for both, or wrong for both.
        kinds = rng.choice(4, len(names), p=[lost, gained, 0.7 - lost, 0.3 - gained])
        pair = (scored(names, np.isin(kinds, right).astype(float)) for right in ([0, 2], [1, 2]))
        intervals += (each.interval for each in samples.losses(*pair))
    low, high = np.array(intervals).T
    assert np.mean((low <= lost - gained) & (lost - gained <= high)) >= 0.92
    bonett_price = 2 * 1.96 * np.sqrt((lost + gained - (lost - gained) ** 2 + 2 / 125) / 125)
    assert np.mean(high - low) == pytest.approx(bonett_price, rel=0.05)


@pytest.mark.parametrize("task", ["classes", "masks", "objects"])
def test_the_held_out_loss_is_that_of_evaluating_only_those_samples(task, on):
    """Both models answer alike for every picture, and the labels are random."""
    rng, grid = np.random.default_rng(0), np.eye(3, dtype="float32")
    if task == "classes":
        outputs, labels = [grid[:1], grid[1:2]], rng.integers(3, size=12)
    elif task == "masks":
        outputs, labels = (
            grid[rng.integers(3, size=(2, 1, 32, 32))],
            rng.integers(3, size=(12, 32, 32)),
        )
    else:
        rows = np.zeros((2, 1, 300, 6), "float32")
        rows[:, 0, 0] = [4, 4, 20, 20, 0.9, 0], [6, 6, 20, 22, 0.9, 0]
        outputs, labels = rows, [[(0, 4, 4, 20, 18 + int(x))] for x in rng.integers(6, size=12)]
    pairs = [(Image.new("RGB", (32, 32)), each) for each in labels]
    models = [tiny.fixed_outputs(each) for each in outputs]
    asked = {"resize": "stretch", "head": {"objects": "end2end"}.get(task)}
    workloads = [Workload(Job.of(each, (), asked)) for each in models]
    samples = Labelled(workloads[0], pairs)
    both = [
        samples.score(x, on, x.create(on.cpu(0)), samples.everything, lambda *_: None)
        for x in workloads
    ]
    (loss,) = samples.losses(*both)
    held_out = [x for i, x in enumerate(pairs) if f"sample {i}" in samples.held_out]
    ours, theirs = (packcall.evaluate(x, held_out, on=on, **asked).metrics for x in models)
    assert loss.held_out == pytest.approx(ours[loss.metric] - theirs[loss.metric])
    assert 0 != loss.held_out != loss.whole_set


@pytest.mark.parametrize(
    ("held_out", "margin", "whole_set", "is_subset", "was_rescued", "outcome"),
    [
        (0, 0.04, 0.01, False, True, None),
        (0, 0.04, 0.012, False, False, "failed"),
        (0.016, 0.04, 0.008, False, False, None),
        (0.016, 0.04, 0.008, False, True, "undecided"),
        (0.018, 0.005, 0.009, False, False, "failed"),
        (0, 0.04, 0, True, False, "undecided"),
        (0.016, 0.04, 0.012, True, False, "undecided"),
        (0.002, 0.005, 0.002, True, False, None),
    ],
)
def test_what_meets_a_limit_of_one_point(
    held_out, margin, whole_set, is_subset, was_rescued, outcome
):
    loss = Loss("top1", held_out, (held_out - margin, held_out + margin), whole_set, 0.8)
    doubts = dict(doubts_of([loss], 0.01, is_subset, was_rescued))
    assert next(iter(doubts), None) == outcome


def timed(ms, loss=0, size=1 << 20):
    model, latency = SimpleNamespace(size_bytes=size), SimpleNamespace(median=ms)
    return Tried(
        Path(), SimpleNamespace(samples_ms=[ms] * 100, latency_ms=latency, model=model), None, loss
    )


def test_less_loss_wins_only_among_those_that_are_as_fast():
    candidates = [timed(10, 0.009), timed(10.5, 0.004), timed(13, 0)]
    assert fastest(candidates) is candidates[1]


@pytest.mark.parametrize(
    ("ms", "size", "words"),
    [
        (5, 1 << 18, "smaller (256.0 KiB for 1.0 MiB) and faster (5.00 ms for 10.0 ms)"),
        (9.5, 1 << 18, "smaller (256.0 KiB for 1.0 MiB) but no faster (9.50 ms for 10.0 ms)"),
        (12, 1 << 20, "no smaller (1.0 MiB for 1.0 MiB) and slower (12.0 ms for 10.0 ms)"),
    ],
)
def test_the_gain_is_said_plainly(ms, size, words):
    assert gain_text(timed(ms, size=size), timed(10)) == f"It is {words}."


@pytest.mark.parametrize(("given", "share"), [("1%", 0.01), ("0.02", 0.02), (0, 0), ("100%", 1)])
def test_the_limit_is_a_share_or_a_percentage(given, share):
    assert parse(Quantizing, {"max_loss": given}).max_loss == share
