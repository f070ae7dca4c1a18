"""What the release wrote is read today, and what it printed as JSON is still printed."""

import csv
import json
from pathlib import Path

import pytest

from modelgen import tiny
from support.edgetpu import StandIn, compiled_model
from support.lab import Lab

pytestmark = [pytest.mark.slow, pytest.mark.one_binding, pytest.mark.timeout(300)]

RESULTS = Path("runs.jsonl")
SWEEP = "sweep", "--runs=3", f"--results={RESULTS}"


@pytest.fixture(scope="module")
def lab(old, tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("lab"), python=old.python) as running:
        for name in "a", "b":
            running.add_board(name, python=old.python)
        yield running


def leaves(document, path=""):
    """Each value in a JSON document, under a path such as `outputs[0].name`."""
    if isinstance(document, dict) and document:
        parts = {f"{path}.{key}": value for key, value in document.items()}
    elif isinstance(document, list) and document:
        parts = {f"{path}[{index}]": value for index, value in enumerate(document)}
    else:
        return {path.lstrip("."): document}
    return {name: leaf for key, part in parts.items() for name, leaf in leaves(part, key).items()}


def keys(document, path=""):
    """Each key in a JSON document, such as `.outputs[].name`."""
    if isinstance(document, dict):
        inner = [{f"{path}.{key}", *keys(each, f"{path}.{key}")} for key, each in document.items()]
    else:
        inner = [keys(each, f"{path}[]") for each in document] if isinstance(document, list) else []
    return set().union(*inner)


def assert_holds(today, released):
    """Keys may be added. All else is as it was."""
    today, released = leaves(today), leaves(released)
    assert released
    assert {key: today.get(key, "no such key") for key in released} == released


@pytest.mark.parametrize(
    "line",
    [
        "inspect calculator.tflite",
        "inspect detector.tflite",
        "run affine.tflite x.npy",
        "run colour.tflite green.png --labels labels.txt --top 2 --mean 0 --std 300",
        "compare affine.tflite affine.tflite --random 3 --seed 7 --engine-b interpreter",
        "compare colour.tflite colour.tflite green.png --min-top1 98%",
    ],
)
def test_a_document_without_timings_is_the_same(old, new, line):
    Path("detector.tflite").write_bytes(tiny.detector())
    released, today = old.json(*line.split()), new.json(*line.split())
    for side in released, released.get("a", {}), released.get("b", {}):
        side.pop("warnings", None)  # Their words may improve.
        side.pop("engine_version", None)  # The two environments are not made together.
    assert_holds(today, released)


@pytest.mark.parametrize("line", ["bench affine.tflite --profile", "sweep affine.tflite", "doctor"])
def test_a_document_of_measurements_has_the_same_keys(old, new, line):
    released, today = old.json(*line.split()), new.json(*line.split())
    assert sorted(keys(released) - keys(today)) == []
    for key in "schema_version", "plan", "threads", "engine":
        assert_holds({key: today.get(key)}, {key: released.get(key)})


def test_results_are_compared_as_the_release_compared_them(old, new):
    Path("bench.jsonl").write_text(old.cli("bench", "affine.tflite", "--json").stdout)
    old.cli(*SWEEP, "affine.tflite", "bad.tflite", "--threads=1,2", status=1)
    released, today = (each.json("compare", "bench.jsonl", RESULTS) for each in (old, new))
    assert any(cell["ratio"] for cell in released["cells"])
    del released["warnings"]
    assert_holds(today, released)


def test_a_result_of_the_release_is_matched_with_one_of_today(old, new):
    for name, version in ("before", old), ("after", new):
        version.cli(
            "sweep", "affine.tflite", "--threads=1,2", "--runs=20", f"--results={name}.jsonl"
        )
    cells = new.json("compare", "before.jsonl", "after.jsonl")["cells"]
    assert [cell["ratio"] > 0 for cell in cells] == [True, True]


def test_a_results_file_is_shown_and_exported(old, new):
    old.cli(*SWEEP, "affine.tflite", "bad.tflite", "--profile", "--csv=old.csv", status=1)
    written = RESULTS.read_text()
    shown = new.json("sweep", f"--results={RESULTS}", "--csv=new.csv")["results"]
    assert_holds(
        {row["cell"]["id"]: row for row in shown},
        {row["cell"]["id"]: row for row in map(json.loads, written.splitlines())},
    )
    tables = [Path(name).read_text("utf-8-sig").splitlines() for name in ("new.csv", "old.csv")]
    assert_holds(*({row["model"]: row for row in csv.DictReader(table)} for table in tables))
    assert RESULTS.read_text() == written


def test_a_results_file_becomes_a_report(old, new):
    pytest.importorskip("matplotlib", reason="needs the report extra")
    old.cli(*SWEEP, "affine.tflite", "colour.tflite", "--profile")
    new.cli("sweep", f"--results={RESULTS}", "--report=runs.html")
    page = Path("runs.html").read_text()
    assert all(part in page for part in ("affine.tflite", "colour.tflite", "<svg"))


def assert_resumes(old, new, *arguments, status=0):
    """Cut the release's sweep off in the middle of its last line, as a kill would, and go on."""
    old.cli(*SWEEP, *arguments, status=status)
    *finished, last = lines = RESULTS.read_bytes().splitlines(keepends=True)
    assert finished
    RESULTS.write_bytes(b"".join(finished) + last[: len(last) // 2])

    done = new.json(*SWEEP, *arguments, status=status)
    assert (done["cells"], done["resumed"], done["ran"]) == (len(lines), len(finished), 1)
    *kept, added = RESULTS.read_bytes().splitlines(keepends=True)
    assert kept == finished
    assert json.loads(added)["cell"] == json.loads(last)["cell"]


@pytest.mark.parametrize(
    "line",
    [
        "affine.tflite colour.tflite",
        "affine.tflite --input x.npy --warmup 1 --max-secs 30 --profile",
        "colour.tflite --input image=green.png",
        "calculator.tflite --engine interpreter --signature negate --shape x=5",
        "affine.tflite --on {board}",
        "affine.tflite --on coral --tracker {tracker}",
        "affine.tflite --on coral --tracker {tracker} --each-board",
    ],
)
def test_a_half_finished_sweep_is_resumed(old, new, lab, line):
    line = line.format(board=f"127.0.0.1:{lab.boards['a'].port}", tracker=lab.address)
    assert_resumes(old, new, *line.split(), "--threads=1,2")


def test_a_resumed_sweep_does_not_repeat_a_failure(old, new):
    assert_resumes(old, new, "bad.tflite", "affine.tflite", "--threads=1,2", status=1)


def test_a_sweep_file_is_resumed(old, new):
    Path("nightly.toml").write_text(
        'models = ["aff*.tflite"]\nthreads = [1, 2]\nmax-secs = 30\ntargets = "cpu"\n'
        'inputs = { x = "x.npy" }\nshapes = { x = [1, 4] }\n'
    )
    assert_resumes(old, new, "nightly.toml")


def test_a_sweep_over_targets_is_resumed(old, new, tmp_path, monkeypatch):
    Path("m_edgetpu.tflite").write_bytes(compiled_model())
    options = "--target=cpu,edge_tpu", "--delegate-option=Performance=Max"
    with StandIn(tmp_path / "lib") as stand_in:
        for name, value in stand_in.environment.items():
            monkeypatch.setenv(name, value)
        assert_resumes(old, new, "m_edgetpu.tflite", "affine.tflite", *options)
