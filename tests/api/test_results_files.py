"""No row is ever lost, and rows that differ are told apart."""

import functools
import json
import os
import resource
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import packcall
from modelgen import tiny
from packcall import rpc
from packcall.results._file import MAX_LINE

pytestmark = pytest.mark.one_binding


@pytest.fixture(scope="module")
def remote():
    with packcall.Board().open() as session:
        yield session


@pytest.fixture
def sweep(remote, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m.tflite").write_bytes(tiny.affine())

    def run(*models, **options):
        options = {"on": remote, "runs": 2, "results": "r.jsonl", **options}
        return packcall.sweep(*models or ["m.tflite"], **options)

    return run


def on_disk(path="r.jsonl"):
    return [json.loads(line) for line in Path(path).read_text().splitlines() if line]


def after_the_first_cell(action):
    return lambda stage, *_: stage.startswith("[1/") and action()


@pytest.mark.parametrize("end", [b"\r", b"\r\n", b""])
def test_any_line_end_or_none_keeps_every_row(sweep, end):
    sweep(threads=[1, 2])
    Path("r.jsonl").write_bytes(before := Path("r.jsonl").read_bytes().replace(b"\n", end))
    assert sweep(threads="1-3").resumed == 2
    assert Path("r.jsonl").read_bytes().startswith(before)
    assert len(packcall.load_results("r.jsonl")) == 3


@pytest.mark.slow
def test_a_row_survives_wherever_its_neighbour_was_cut(sweep):
    Path("é.tflite").write_bytes(tiny.affine())
    sweep("é.tflite")
    line = Path("r.jsonl").read_bytes()
    for cut in range(len(line) - 1):
        for content in line[:-1] + line[:cut], line[:cut] + line:
            Path("r.jsonl").write_bytes(content)
            assert len(packcall.load_results("r.jsonl")) == 1, content


@pytest.mark.parametrize("spoil", [lambda x: x + b" my note", lambda x: x.replace(b',"t', b' "t')])
def test_an_edited_last_row_is_not_taken_for_a_cut_one(sweep, spoil):
    sweep()
    Path("r.jsonl").write_bytes(before := spoil(Path("r.jsonl").read_bytes().rstrip()))
    with pytest.raises(ValueError, match="line 1, is not a result"):
        sweep()
    assert Path("r.jsonl").read_bytes() == before


def test_a_line_appended_during_a_sweep_stays(sweep, remote):
    theirs = packcall.bench("m.tflite", on=remote, runs=7).to_dict()

    def append():
        with open("r.jsonl", "a") as file:
            print(json.dumps(theirs), file=file)

    sweep(threads="1-3", progress=after_the_first_cell(append))
    assert (len(on_disk()), on_disk()[1]) == (4, theirs)


@pytest.mark.parametrize("edit", ["sed -i s/a/a/ r.jsonl", "rm r.jsonl", ": > r.jsonl"])
def test_every_reported_row_is_on_disk_after_an_edit(sweep, edit):
    editing = after_the_first_cell(lambda: subprocess.run(edit, shell=True, check=True))
    assert len(sweep(threads="1-3", progress=editing)) == 3
    assert sorted(row["threads"] for row in on_disk()) == [1, 2, 3]


def test_a_full_disk_keeps_the_old_csv(sweep):
    Path("t.csv").write_text("old")
    rows = sweep()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError, match=r"t\.csv"):
            rows.to_csv("t.csv", force=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert Path("t.csv").read_text() == "old"
    assert sorted(os.listdir()) == ["m.tflite", "r.jsonl", "t.csv"]


@pytest.mark.slow
def test_a_huge_file_with_no_newline_is_refused_in_little_memory(tmp_path):
    with open(tmp_path / "big", "wb") as file:
        file.truncate(5 << 30)
    command = [sys.executable, "-m", "packcall", "sweep", f"--results={tmp_path / 'big'}"]
    limit = functools.partial(resource.setrlimit, resource.RLIMIT_DATA, (1 << 30, 1 << 30))
    done = subprocess.run(command, capture_output=True, text=True, preexec_fn=limit)
    assert f"line 1, is over {MAX_LINE >> 20} MiB" in done.stderr


def test_the_newest_version_of_a_model_is_compared(sweep):
    def compared():
        found = packcall.compare_timings(
            "base.jsonl", "pr.jsonl", fail_slower=0.5, allow_unmatched=True
        )
        (cell,) = found.cells
        return found.passed, cell.a.sha256 == cell.b.sha256

    for name in "base.jsonl", "pr.jsonl":
        sweep(results=name, runs=50)
    Path("m.tflite").write_bytes(tiny.affine((1000, 1000)))
    sweep(results="pr.jsonl", runs=50)
    assert compared() == (False, False)
    Path("m.tflite").write_bytes(tiny.affine())
    assert [sweep(results="pr.jsonl", runs=50).ran for _ in range(2)] == [1, 0]
    assert compared()[1]


def test_cells_that_differ_in_a_setting_pair_up_and_say_so(sweep):
    for name, model in ("A.jsonl", tiny.affine()), ("B.jsonl", tiny.identity()):
        Path("m.tflite").write_bytes(model)
        for runs in 20, 50:
            sweep(results=name, runs=runs)
    for other in "A.jsonl", "B.jsonl":
        cells = packcall.compare_timings("A.jsonl", other).cells
        assert [cell.name.rpartition(", ")[2] for cell in cells] == ["runs 20", "runs 50"]
        assert all(cell.a.cell == cell.b.cell for cell in cells)
    assert "runs 20" in str(packcall.load_results("A.jsonl"))


def test_models_of_one_name_are_told_apart_by_their_folders(sweep, remote):
    paths = [Path("build", version, "model.tflite") for version in ("v1", "v2")]
    for path, content in zip(paths, [tiny.affine(), tiny.identity()]):
        path.parent.mkdir(parents=True)
        path.write_bytes(content)
    sweep(paths[0])
    rows = sweep(paths)
    names = ["v1/model.tflite", "v2/model.tflite"]
    assert (rows.resumed, [row.model.name for row in rows]) == (1, names)
    sweep(paths, results="new.jsonl")
    assert all(cell.ratio for cell in packcall.compare_timings("r.jsonl", "new.jsonl").cells)
    found = packcall.compare_outputs(*paths, on=remote)
    assert [found.a.model.name, found.b.model.name] == names


@pytest.mark.slow
def test_bench_and_sweep_call_a_board_the_same_and_their_results_pair(sweep, tmp_path):
    server = functools.partial(rpc.Server, port=0, cache_dir=tmp_path)
    with server(name="one") as one, server(name="two") as two:
        places = [f"127.0.0.1:{each.port}" for each in (one, two)]
        swept = sweep(on=places)
        timed = [packcall.bench("m.tflite", on=each, runs=2) for each in reversed(places)]
    assert [row.board.name for row in [*swept, *timed]] == ["one", "two", "two", "one"]
    cells = packcall.compare_timings(swept, timed).cells
    assert [cell.b.cell.split(", ")[1] for cell in cells] == ["one", "two"]


def test_what_would_fail_every_cell_is_refused_once(sweep, tmp_path):
    with rpc.Tracker(port=0, grace=0) as tracker, socket.socket() as unused:
        address = "127.0.0.1", tracker.port
        with rpc.Server(port=0, key="coral", tracker_addr=address, name="a", cache_dir=tmp_path):
            packcall.Board("coral", tracker=address, wait_for_key=True).open().close()
            with pytest.raises(rpc.NoBoardError, match="Its keys are 'coral'"):
                sweep(on=["coral", "corral"], tracker=address)
            with pytest.raises(rpc.NoBoardError, match="'b'"):
                sweep(on="coral", board="b", tracker=address)
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(rpc.ConnectionLostError):
            sweep(on=f"127.0.0.1:{unused.getsockname()[1]}")
    assert on_disk() == []
