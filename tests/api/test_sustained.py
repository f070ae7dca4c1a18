"""Sustained loads of models, and the gate that times two models in turns."""

import os
from pathlib import Path

import msgspec
import numpy as np
import pytest
from click.testing import CliRunner
from msgspec.structs import replace

import packcall
from modelgen import tiny
from packcall import rpc
from packcall._compare import _alternation
from packcall._compare._alternation import interval
from packcall.cli import main
from packcall.runtime._measure._timing import Latency

pytestmark = pytest.mark.one_binding


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m.tflite").write_bytes(tiny.affine())
    Path("slow.tflite").write_bytes(tiny.affine((500, 500)))


def test_streams_and_other_models_each_keep_their_own_rate(on):
    found = packcall.bench(
        "m.tflite", on=on, duration=0.5, rate=40, streams=2, beside="slow.tflite@10"
    )
    load = found.sustained
    offered = [(each.name, each.frames + each.unserved) for each in load.models]
    assert offered == [("m.tflite", 40), ("slow.tflite", 5)]
    assert load.frames == sum(each.frames for each in load.models) == round(load.fps * load.secs)
    assert "2 streams of 40 fps" in str(found) or not load.kept_up
    assert "without decoding or resizing" in str(found)
    assert packcall.load_results([found])[0] == found


def test_a_run_that_fails_gives_no_result(on):
    with pytest.raises(packcall.ModelError):
        packcall.bench(tiny.lookup(), np.int32([7]), on=on, duration=600, streams=2)


def test_a_lost_board_still_gives_what_was_measured(tmp_path):
    with rpc.Server(port=0, cache_dir=tmp_path) as server:
        address = f"127.0.0.1:{server.port}"
        options = {
            "duration": 600,
            "rate": 100,
            "progress": lambda _, __, total: total and server.close(),
        }
        found = packcall.bench("m.tflite", on=address, **options)
    assert found.sustained.frames > 0
    assert address in found.sustained.cut_short
    assert "cut short" in " ".join(found.warnings)


def test_the_time_limit_of_a_job_follows_its_duration():
    assert rpc.ModelJob("m.tflite", duration=3600).session_timeout == 4200
    assert rpc.ModelJob("m.tflite", duration=3600, session_timeout=5).session_timeout == 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"duration": 1, "runs": 5}, "--runs does not apply"),
        ({"rate": 0}, "rate must be above 0"),
        ({"streams": 65}, "streams must be from 1 to 64"),
        ({"beside": "m.tflite@fast"}, "neither a file nor MODEL@FPS"),
        ({"cpus": "3-1"}, "empty range"),
        ({"cpus": [4000]}, "has no core 4000"),
    ],
)
def test_a_wrong_load_is_refused(on, options, message):
    with pytest.raises(ValueError, match=message):
        packcall.bench("m.tflite", on=on, **options)


def test_pinning_lasts_for_one_job(on):
    cores = os.sched_getaffinity(0)
    found = packcall.bench("m.tflite", on=on, runs=1, cpus=max(cores))
    assert (found.pinned.cpus, found.board.cores) == ([max(cores)], 1)
    assert packcall.bench("m.tflite", on=on, runs=1).board.cores == len(cores)


def test_two_models_are_timed_in_turns():
    found = packcall.compare_timings("m.tflite", "slow.tflite", fail_slower=0.05)
    assert (bool(found), found.outcome, found.cells[0].verdict) == (False, "failed", "slower")
    assert found.rounds >= 4


def test_few_rounds_that_agree_are_not_certainty():
    _, low, high = interval([0.05, 0.05])
    assert low < 1 < 1.1 < high


@pytest.fixture
def result(on):
    real = packcall.bench("m.tflite", on=on, runs=1)
    noise = np.random.default_rng(0)

    def make(ms, **changes):
        samples = (ms * noise.lognormal(0, 0.01, 100)).tolist()
        timing = {"samples_ms": samples, "latency_ms": Latency.of(samples), "warnings": []}
        return replace(real, **timing, **changes)

    return make


def write_rows(name, *rows):
    Path(name).write_bytes(b"\n".join(map(msgspec.json.encode, rows)))


@pytest.mark.parametrize(
    ("ms", "words", "usual", "detailed"),
    [(8, "Passed: B is within", 0, 0), (10, "Undecided: ", 1, 4), (20, "Failed.", 1, 3)],
)
def test_undecided_is_an_outcome_of_its_own(result, ms, words, usual, detailed):
    write_rows("a.jsonl", result(10))
    write_rows("b.jsonl", result(ms))
    line = ["compare", "a.jsonl", "b.jsonl", "--fail-slower=5%"]
    plain, told = (CliRunner().invoke(main, line + more) for more in ([], ["--detailed-status"]))
    assert (words in plain.output, plain.exit_code, told.exit_code) == (True, usual, detailed)


def test_memory_size_and_load_time_are_gated(result):
    before = result(1, peak_rss_mb=100, load_ms=10)
    larger = replace(before.model, size_bytes=before.model.size_bytes + 100)
    after = result(1, peak_rss_mb=120, load_ms=40, model=larger)
    limits = dict.fromkeys(["fail_memory", "fail_size", "fail_load"], "10%")
    failures = " ".join(packcall.compare_timings(before, after, **limits).failures)
    for words in "needs 20.0% more memory", "larger, and --fail-size", "300.0% longer to load":
        assert words in failures
    assert packcall.compare_timings(after, before, **limits).outcome == "passed"


def test_names_stay_text_in_markdown(result):
    row = result(1)
    row.model = replace(row.model, name="a|b <img> [x](y) @team\n# c")
    text = packcall.compare_timings(row, row).to_markdown()
    assert "a\\|b \\<img\\> \\[x\\](y) @\N{WORD JOINER}team\\\\n#\N{WORD JOINER} c" in text


def test_tags_make_new_cells_and_the_newest_is_compared(on, result):
    ran = [packcall.sweep("m.tflite", on=on, runs=1, results="r.jsonl", tag=x).ran for x in "aab"]
    assert ran == [1, 0, 1]
    history = [result(10, tag="v1"), result(20, tag="v2")]
    found = packcall.compare_timings(result(10, tag="base"), history, fail_slower=0.05)
    assert (len(found.cells), found.outcome) == (1, "failed")


@pytest.mark.slow
def test_the_report_draws_the_trend_and_the_timeline(on, result):
    pytest.importorskip("matplotlib", reason="needs the report extra")
    packcall.write_report([result(10 * 1.03**i, tag=f"<c{i}>") for i in range(8)], "trend.html")
    assert "from &lt;c0&gt; to &lt;c7&gt;, over 8 tags" in Path("trend.html").read_text("utf-8")
    packcall.bench("m.tflite", on=on, duration=0.3, rate=50, report="load.html")
    assert "Frames served" in Path("load.html").read_text("utf-8")


def test_rounds_go_on_until_every_limit_is_decided(result, monkeypatch, tmp_path):
    """The times are equal, and B takes half as long again to load."""
    taken = iter(range(1000))

    def one_round(session, first, second):
        load_ms = 15 if first.workload.file.facts.name == "slow.tflite" else 10
        return replace(result(1), load_ms=load_ms, samples_ms=[1, 1 + next(taken)]), [0.0] * 3

    monkeypatch.setattr(_alternation, "_round", one_round)
    models = "m.tflite", "slow.tflite"
    with rpc.Server(port=0, cache_dir=tmp_path / "cache") as server:
        on = f"127.0.0.1:{server.port}"
        assert packcall.compare_timings(*models, fail_slower=0.1, on=on).rounds == 4
        found = packcall.compare_timings(*models, fail_slower=0.1, fail_load=0.1, on=on)
    assert (found.outcome, found.rounds) == ("failed", 12)


@pytest.mark.parametrize("limit", ["fail_slower", "fail_memory"])
def test_one_worker_cannot_prove_a_limit(on, limit):
    with pytest.raises(ValueError, match="needs a fresh worker for each round"):
        packcall.compare_timings("m.tflite", "slow.tflite", on=on, **{limit: 0.05})
