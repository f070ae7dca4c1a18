"""Files that each release really wrote still open whole. The script `write` made them.

These tests use public names only, so they hold however the code behind those is arranged.
"""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import packcall
from packcall import rpc

pytestmark = pytest.mark.one_binding

STORED = Path(__file__).parent
RELEASES = sorted(path.parent.name for path in STORED.glob("*/nightly.toml"))
RESULTS = sorted(STORED.glob("*/*.json*"))


def each_of(paths):
    ids = [f"{path.parent.name}/{path.name}" for path in paths]
    return pytest.mark.parametrize("path", paths, ids=ids)


@pytest.fixture(autouse=True)
def _beside_the_inputs(tmp_path, monkeypatch):
    shutil.copytree(STORED / "inputs", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def stored_rows(path):
    """Return the rows that a reader should see. A row that was redone replaces those before it."""
    rows = []
    for row in map(json.loads, path.read_text().splitlines()):
        if row.get("redone"):
            rows = [earlier for earlier in rows if earlier["cell"] != row["cell"]]
        rows.append(row)
    return sorted(rows, key=lambda row: "error" in row)


def leaves(document, path=""):
    """Return each value in a JSON document, under a path such as `.inputs[0].name`."""
    if isinstance(document, dict) and document:
        parts = {f"{path}.{key}": value for key, value in document.items()}
    elif isinstance(document, list) and document:
        parts = {f"{path}[{index}]": value for index, value in enumerate(document)}
    else:
        return {path: document}
    return {name: leaf for key, part in parts.items() for name, leaf in leaves(part, key).items()}


def cells(rows):
    return sorted((row["model"]["name"], row["cell"]["threads"], "error" in row) for row in rows)


def settings(rows):
    """Return what a sweep file decides, for each row that was timed."""
    return sorted(
        (
            (row["model"]["name"], row["threads"], row["inputs"][0]["shape"]),
            (
                row["plan"]["runs"],
                row["plan"]["max_secs"],
                row.get("tag"),
                row.get("xnnpack", True),
            ),
        )
        for row in rows
        if "error" not in row
    )


def test_both_releases_are_here():
    assert {"af8367e", "051d8d5"} <= set(RELEASES)


@each_of(RESULTS)
def test_every_key_and_value_survives(path):
    stored = stored_rows(path)
    loaded = packcall.load_results(path).to_dict()["results"]
    assert len(loaded) == len(stored) > 0
    today = leaves(loaded)
    assert {key: today.get(key, "no such key") for key in leaves(stored)} == leaves(stored)


@each_of(RESULTS)
def test_every_row_is_shown(path):
    loaded = packcall.load_results(path)
    for row, stored in zip(loaded, stored_rows(path)):
        for text in str(loaded), str(row), repr(row):
            assert stored["model"]["name"] in text


@each_of(RESULTS)
def test_a_file_compares_equal_with_itself(path):
    timed = [row for row in stored_rows(path) if "error" not in row]
    compared = packcall.compare_timings(path, path).to_dict()["cells"]
    assert [cell["ratio"] for cell in compared if cell["ratio"]] == [1] * len(timed)


@pytest.mark.parametrize("release", RELEASES)
def test_a_stored_result_is_matched_with_one_of_today(release):
    today = packcall.bench("affine.tflite", "x.npy", runs=4)
    Path("today.json").write_text(json.dumps(today.to_dict()))
    (cell,) = packcall.compare_timings(STORED / release / "bench.json", "today.json").cells
    assert cell.ratio > 0


@each_of(RESULTS)
def test_a_file_becomes_a_table(path):
    copy = Path(shutil.copy(path, "runs.jsonl"))
    packcall.sweep(results=copy, csv="table.csv")
    table = list(csv.DictReader(Path("table.csv").read_text("utf-8-sig").splitlines()))
    assert len(table) == len(stored_rows(path))
    for line, row in zip(table, stored_rows(path)):
        assert line["model"] == row["model"]["name"]
        if "error" in row:
            assert line["error"] == row["error"]["message"]
        else:
            assert float(line["median_ms"]) == pytest.approx(row["latency_ms"]["median"])
        if row.get("accuracy"):
            assert float(line["accuracy"]) == row["accuracy"]["metrics"]["top1"]
    assert copy.read_bytes() == path.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_the_files_become_a_report(release):
    pytest.importorskip("matplotlib", reason="needs the report extra")
    paths = [path for path in RESULTS if path.parent.name == release]
    Path("runs.jsonl").write_bytes(b"".join(path.read_bytes() for path in paths))
    packcall.sweep(results="runs.jsonl", report="runs.html")
    page = Path("runs.html").read_text()
    models = {row["model"]["name"] for path in paths for row in stored_rows(path)}
    assert [text for text in ("<svg", *models) if text not in page] == []


@pytest.mark.parametrize("release", RELEASES)
def test_a_sweep_file_runs_the_same_cells_and_keeps_the_stored_rows(release):
    for name in "nightly.toml", "nightly.jsonl":
        shutil.copy(STORED / release / name, name)
    stored = STORED / release / "nightly.jsonl"
    rows = packcall.sweep("nightly.toml", redo="all").to_dict()["results"]
    assert cells(rows) == cells(stored_rows(stored))
    assert Path("nightly.jsonl").read_bytes().startswith(stored.read_bytes())
    assert settings(rows) == settings(stored_rows(stored))


@pytest.mark.parametrize("release", RELEASES)
def test_credentials_admit_a_client(release):
    credentials = Path(shutil.copy(STORED / release / "test-only.pem", "lab.pem"))
    credentials.chmod(0o600)  # Git keeps no such mode.
    with rpc.Server("127.0.0.1", 0, credentials=credentials) as server:
        with pytest.raises(rpc.AuthenticationError):
            rpc.connect("127.0.0.1", server.port)
        with rpc.connect("127.0.0.1", server.port, credentials=credentials) as remote:
            assert remote.listdir() == []


@pytest.mark.parametrize("release", RELEASES)
def test_the_saved_outputs_of_one_run_are_a_reference(release):
    saved = STORED / release / "one.npz"
    assert np.load(saved)["scores"].tolist() == [[0, 255, 0]]
    assert packcall.compare_outputs(saved, "colour.tflite", "val/green/0.png").passed
    assert not packcall.compare_outputs(saved, "colour.tflite", "val/red/0.png").passed


def test_saved_predictions_are_a_reference():
    pictures = sorted(Path("val").glob("*/*.png"))
    assert packcall.compare_outputs(STORED / "051d8d5/many.npz", "colour.tflite", pictures).passed


def test_saved_outputs_keep_their_scale():
    np.savez("real.npz", scores=np.float32([[0, 255 / 256, 0]]))
    (output,) = packcall.compare_outputs(STORED / "051d8d5/one.npz", "real.npz").outputs
    assert output.max_diff == 0
