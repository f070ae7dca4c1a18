"""`packcall compare` on results files. bench/test_compare.py has the error rates on real runs."""

import json
from pathlib import Path

import msgspec
import numpy as np
import pytest

import packcall
from modelgen import tiny
from packcall._compare import _noise
from packcall.runtime import Placement
from packcall.runtime._measure._timing import Latency

pytestmark = pytest.mark.one_binding

GATE = "--fail-slower=10%"  # One result on each side leaves about 9% in doubt.


@pytest.fixture(scope="module")
def result():
    """Make a real result's document with other samples, as a sweep's cell if it has a model."""
    real = packcall.bench(tiny.affine(), runs=1)
    rng = np.random.default_rng(0)

    def make(ms, model=None, on="pi", sha256="1", runs=100):
        samples = (ms * rng.lognormal(0, 0.01, runs)).tolist()
        changes = {"samples_ms": samples, "latency_ms": Latency.of(samples), "warnings": []}
        row = msgspec.to_builtins(msgspec.structs.replace(real, **changes))
        if model:
            row["model"].update(name=model, sha256=model + sha256)
            cell = {"on": on, "board": None, "target": "cpu", "threads": 1}
            row["cell"] = {"id": model + on + sha256, **cell}
        return row

    return make


def failed(row):
    kept = {key: row[key] for key in ("schema_version", "cell", "model")}
    return {**kept, "error": {"type": "WorkerCrashedError", "message": "it died"}}


@pytest.fixture
def compare(cli):
    def run(a, b, *options, status=0):
        for name, rows in ("a.jsonl", a), ("b.jsonl", b):
            Path(name).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        out, err = cli("compare", "a.jsonl", "b.jsonl", "--json", *options, status=status)
        return json.loads(out, parse_constant=pytest.fail) if out else err

    return run


def verdicts(found):
    return [cell["verdict"] for cell in found["cells"]]


@pytest.mark.parametrize(
    ("ms", "verdict", "outcome"),
    [
        (10, "within noise", "passed"),
        (10.7, "within noise", "undecided"),
        (13, "slower", "failed"),
        (8, "faster", "passed"),
    ],
)
def test_a_gate_passes_only_what_is_proven(compare, result, ms, verdict, outcome):
    a, b = [result(10)], [result(ms)]
    found = compare(a, b, GATE, status=outcome != "passed")
    (cell,) = found["cells"]
    assert (cell["verdict"], found["outcome"]) == (verdict, outcome)
    assert cell["ratio_low"] < ms / 10 < cell["ratio_high"]
    assert ("add repeated results" in str(found["failures"])) == (outcome == "undecided")
    compare(a, b, GATE, "--allow-undecided", status=outcome == "failed")


@pytest.mark.parametrize("share", [0.8, 0.3])
def test_a_gate_sees_a_slowdown_that_spares_the_fastest_runs(compare, result, share):
    slowed = result(10)
    is_slow = np.random.default_rng(0).random(100) < share
    slowed["samples_ms"] = (slowed["samples_ms"] * np.where(is_slow, 3, 1)).tolist()
    assert compare([result(10)], [slowed], "--fail-slower=25%", status=1)["outcome"] != "passed"


def test_without_a_limit_a_slowdown_is_only_shown(compare, result, cli):
    compare([result(10)], [result(20)])
    assert "1 cell slower." in cli("compare", "a.jsonl", "b.jsonl").out


def test_repeats_narrow_or_widen_the_interval_and_copies_do_not(compare, result):
    def width(rows):
        (cell,) = compare(rows, rows)["cells"]
        return cell["ratio_high"]

    one = [result(10)]
    assert width([result(10) for _ in range(5)]) < width(one) == width(one * 5)
    assert width([result(ms) for ms in (8, 10, 13)]) > width(one)
    assert width([result(10, runs=1)]) > 1.3


def test_one_disturbed_repeat_hides_nothing(compare, result):
    before = [result(ms) for ms in (10, 10, 30, 10, 10)]
    compare(before, [result(13) for _ in range(5)], GATE, status=1)


def test_correlated_runs_count_for_less():
    stretches = np.exp(np.random.default_rng(0).normal(0, 0.02, 500).cumsum())
    shuffled = np.random.default_rng(0).permutation(stretches)
    assert _noise.estimates(stretches)["fast"][1] > 3 * _noise.estimates(shuffled)["fast"][1]


def test_many_cells_do_not_raise_false_alarms():
    rng, one = np.random.default_rng(0), _noise.combine([_noise.Estimate(0, 0)])
    changes = rng.normal(0, 0.03 * 2**0.5, (400, 100)).max(axis=1)
    lows = [_noise.ratio(one, one._replace(log_ms=change), 100)[1] for change in changes]
    assert np.mean(np.array(lows) > 1) < 0.05


def test_cells_are_matched_across_order_and_a_changed_model(compare, result):
    a = [result(1, "x"), result(5, "y"), result(9, "y", "coral")]
    b = [result(9, "y", "coral"), result(10, "y", sha256="2"), result(1, "x")]
    found = compare(a, b, GATE, status=1)
    assert verdicts(found) == ["within noise", "slower", "within noise"]
    assert "The model files differ. (y, pi, cpu, 1 thread)" in found["warnings"]


def test_a_missing_cell_is_not_covered_by_another_boards(compare, result):
    a, b = [result(1, "x"), result(1, "y")], [result(1, "x"), result(1, "y", "coral")]
    found = compare(a, b, GATE, status=1)
    assert verdicts(found) == ["within noise", "only in A", "only in B"]
    assert len(compare(a, b, GATE, "--allow-unmatched")["warnings"]) == 2
    assert len(compare(a, b)["warnings"]) == 2


def test_a_cell_that_broke_always_fails(compare, result):
    a = [result(1, "x"), result(1, "y")]
    b = [result(1, "x"), failed(a[1])]
    assert "it died" in compare(a, b, GATE, "--allow-unmatched", status=1)["failures"][0]
    assert verdicts(compare(b, a, GATE, status=1))[1] == "failed in A"
    compare(b, a, GATE, "--allow-unmatched")
    assert "nothing was compared" in compare(a[1:], b[1:], status=1)["failures"][0]
    assert "b.jsonl has no results" in compare(a, [], status=1)


def test_a_result_copied_from_the_reference_is_named(compare, result):
    rows = [result(1, "x")]
    found = compare(rows, rows, GATE, status=1)
    assert (found["outcome"], "the same measurement" in found["warnings"][0]) == ("undecided", True)


def test_other_delegate_options_are_not_repeats(compare, result):
    def on_tpu(ms, clock):
        options = {"Performance": clock}
        placement = Placement("edge_tpu:usb:0", None, "libedgetpu.so.1", "16", options, {}, {}, 0)
        return {**result(ms), "placement": msgspec.to_builtins(placement)}

    a, b = [on_tpu(10, "Max"), on_tpu(40, "Low")], [on_tpu(40, "Low"), on_tpu(20, "Max")]
    assert verdicts(compare(a, b, GATE, status=1)) == ["slower", "within noise"]


def test_different_conditions_are_named(compare, result):
    a, b = result(1), result(1)
    b["board"]["name"], b["threads"], b["warnings"] = "other", 2, ["It was hot."]
    a["conditions"]["before"]["temperature_c"] = 40
    b["conditions"]["before"]["temperature_c"] = 80
    text = " ".join(compare([a], [b])["warnings"])
    for part in "other in B", "threads differs: 1 in A, 2 in B", "80 C in B", "In B: It was hot.":
        assert part in text


@pytest.mark.parametrize("option", ["--fail-slower=5", "--threads=2", "x.png", "--allow-unmatched"])
def test_bad_usage(compare, result, option):
    compare([result(1)], [result(1)], option, status=2)


def test_a_model_is_not_compared_with_results(cli, result):
    Path("m.tflite").write_bytes(tiny.affine())
    Path("r").write_text(json.dumps(result(1), indent=2))
    assert "r holds results" in cli("compare", "m.tflite", "r", status=2).err


@pytest.mark.slow
def test_the_report_is_written_for_a_failure_too(compare, result):
    pytest.importorskip("matplotlib")
    compare([result(10, "<b>")], [result(20, "<b>")], GATE, "--report=out.html", status=1)
    page = Path("out.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;, pi, cpu, 1 thread: B is" in page
