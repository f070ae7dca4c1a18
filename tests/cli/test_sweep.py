"""`packcall sweep`: the grid, the results file, the exports, and Dask."""

import csv
import json
import signal
import socket
from pathlib import Path

import numpy as np
import pytest

from modelgen import tiny
from packcall.results._file import read_results
from support.boards import eventually
from support.dask import cluster
from support.lab import ENVIRONMENT, Lab

pytestmark = pytest.mark.one_binding

SWEEP = "sweep", "--runs=1", "--results=r.jsonl"


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    """While this exists, no job on the lab's boards finishes."""
    return tmp_path_factory.mktemp("gate") / "shut"


@pytest.fixture(scope="module")
def lab(tmp_path_factory, gate):
    with pytest.MonkeyPatch.context() as patch:
        for name in ENVIRONMENT:
            patch.delenv(name, raising=False)
        patch.setenv("PACKCALL_TEST_GATE", str(gate))
        with Lab(tmp_path_factory.mktemp("lab"), "--grace=0") as running:
            running.add_boards("a", "=b", options=["--import=support.waiting_board"])
            yield running


@pytest.fixture
def coral(lab, gate):
    lab.await_free("a", "=b")
    yield "--on=coral", f"--tracker={lab.address}"
    gate.unlink(missing_ok=True)


@pytest.fixture(autouse=True)
def _model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m.tflite").write_bytes(tiny.affine())


def rows():
    return [json.loads(line) for line in Path("r.jsonl").read_text().splitlines()]


def test_a_private_worker_serves_without_on(cli):
    out, err = cli("sweep", "m.tflite", "--runs=1")
    assert "median" in out
    assert "[1/1] m.tflite" in err


@pytest.mark.slow
def test_only_what_changed_is_run_again(cli, coral):
    def ran(*options):
        return cli.json(*SWEEP, *coral, *options)["ran"]

    assert ran("m.tflite", "--threads=1,2") == 2
    assert sorted(row["threads"] for row in rows()) == [1, 2]
    assert ran("./m.tflite", "m.tflite", "--threads=2", "--threads=1-3", "--priority=2") == 1
    assert ran("m.tflite", "--warmup=1") == 1
    for value in 1, 2:
        np.save("x.npy", np.full((1, 4), value, "float32"))
        assert ran("m.tflite", "--input=x.npy") == 1
    Path("m.tflite").write_bytes(tiny.affine((1, 8)))
    assert ran("m.tflite") == 1
    assert len(rows()) == 7


def test_each_board_and_two_ways_to_one_board(cli, lab, coral):
    port = lab.boards["a"].port
    done = cli.json(*SWEEP, "m.tflite", *coral, "--each-board", f"--on=127.0.0.1:{port}")
    places = [(row["cell"]["board"], row["board"]["name"]) for row in done["results"]]
    assert places == [("=b", "=b"), ("a", "a"), (None, "a")]
    assert cli.json(*SWEEP, "m.tflite", *coral, "--board=a")["ran"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_sweep_resumes(cli, spawn, lab, coral, gate, how):
    command = *SWEEP, "m.tflite", *coral
    cli(*command)
    gate.touch()
    process = spawn(*command, "--threads=1-4")
    eventually(lambda: set(lab.states().values()) == {"busy"})  # Both boards work at once.
    assert "another sweep is writing" in cli.error(*command)
    process.send_signal(how)
    assert process.wait(20) == (130 if how == signal.SIGINT else -how)
    gate.unlink()
    assert cli.json(*command, "--threads=1-4")["resumed"] == 1
    assert sorted(row["threads"] for row in rows()) == [1, 2, 3, 4]


@pytest.mark.slow
def test_a_model_rebuilt_meanwhile_is_not_taken_for_the_old_one(spawn, lab, coral, gate):
    gate.touch()
    process = spawn(*SWEEP, "m.tflite", *coral)
    eventually(lambda: "busy" in lab.states().values())
    Path("m.tflite").write_bytes(tiny.affine((1, 8)))
    gate.unlink()
    assert process.wait(20) == 1
    assert "changed during the sweep" in rows()[0]["error"]["message"]


def test_a_line_may_be_cut_anywhere(cli, coral):
    command = *SWEEP, "m.tflite", *coral, "--threads=1,2"
    cli(*command)
    first, second = Path("r.jsonl").read_bytes().splitlines(keepends=True)
    for cut in range(0, len(second) - 1, 7):
        Path("r.jsonl").write_bytes(first + second[:cut])
        assert len(list(read_results("r.jsonl"))) == 1
    for kept, ran in (second[:5], 1), (second[:-9], 1), (second[:-1], 0):
        Path("r.jsonl").write_bytes(first + kept)
        assert cli.json(*command)["ran"] == ran
        assert len(rows()) == 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"my notes", "line 1, is not a result"),
        (b'{"a": 1}\n', "line 1, is not a result"),
        (b'{"schema_version":1,"cell":\n\n', "line 1, is not a result"),
        (b'{"schema_version":2,"cell":7}', "Upgrade packcall"),
    ],
)
def test_another_file_is_refused_untouched(cli, content, cause):
    Path("r.jsonl").write_bytes(content)
    assert cause in cli.error(*SWEEP, "m.tflite")
    assert Path("r.jsonl").read_bytes() == content


def test_a_failure_is_a_row_and_is_retried_when_asked(cli, lab, coral):
    Path("bad.tflite").write_text("no model")
    command = *SWEEP, "bad.tflite", "m.tflite", *coral, "--board=a", "--max-wait=0"
    with lab.connect().request("coral", board="a"):
        assert "2 of 2 cells failed" in cli(*command, status=1).err
    assert "NoBoardError" in cli(*command, status=1).out
    assert [row["error"]["type"] for row in rows()] == ["ModelError", "NoBoardError"]
    lab.await_free("a")
    assert "1 of 2 cells failed" in cli(*command, "--retry-failed", status=1).err
    assert [type(row).__name__ for row in read_results("r.jsonl")] == ["Benchmark", "Failure"]
    lines = Path("r.jsonl").read_bytes().splitlines(keepends=True)
    Path("joined.jsonl").write_bytes(b"".join(reversed(lines)))  # A failure after its result.
    assert [type(row).__name__ for row in read_results("joined.jsonl")] == ["Benchmark", "Failure"]


def test_names_stay_text_in_the_csv(cli, coral):
    names = ["=1+1.tflite", "007", 'a;@b,"é"']
    for name in names:
        Path(name).write_bytes(tiny.affine())
    cli(*SWEEP, *names, *coral, "--board==b")
    cli("sweep", "--results=r.jsonl", "--csv=t.csv")
    with open("t.csv", encoding="utf-8-sig", newline="") as file:
        table = list(csv.DictReader(file))
    assert [row["model"] for row in table] == ["'=1+1.tflite", "'007", 'a;\'@b,"é"']
    assert {row["board"] for row in table} == {"'=b"}
    assert float(table[0]["median_ms"]) > 0


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--csv=m.tflite", "would overwrite"),
        ("--csv=./r.jsonl", "would overwrite"),
        ("--csv=no/t.csv", "there is no folder no"),
        ("--threads=1,0", "--threads"),
        ("--each-board", "only to a key"),
    ],
)
def test_bad_usage_is_refused_before_any_work(cli, option, cause):
    assert cause in cli(*SWEEP, "m.tflite", option, status=2).err
    assert not Path("r.jsonl").exists()


def test_a_sweep_file_is_relative_to_itself_and_yields_to_flags(cli, lab):
    Path("[x]/models").mkdir(parents=True)
    Path("m.tflite").rename("[x]/models/m.tflite")
    lines = [r"models = 'models\*.tflite'", "threads = [1, 2]", "max_secs = 5", "runs = 9"]
    lines += ["on = 'coral'", f"tracker = '{lab.address}'", "results = 'r.jsonl'"]
    Path("[x]/s.toml").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    done = cli.json("sweep", "[x]/s.toml", "--runs=2")
    assert [(row["threads"], row["plan"]["runs"]) for row in done["results"]] == [(1, 2), (2, 2)]
    assert Path("[x]/r.jsonl").exists()


def test_a_flag_can_narrow_where_a_sweep_file_runs(cli, lab, coral):
    lines = "models = 'm.tflite'", "on = 'coral'", f"tracker = '{lab.address}'", "each_board = true"
    Path("s.toml").write_text("\n".join(lines))
    for flag in "--board=a", f"--on=127.0.0.1:{lab.boards['a'].port}":
        done = cli.json("sweep", "s.toml", "--runs=1", flag)
        assert [row["board"]["name"] for row in done["results"]] == ["a"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("treads = 1", "unknown key 'treads'. Did you mean 'threads'?"),
        ("threads = [1.5]", "threads: must be a whole number, not 1.5"),
        ("threads = []", "threads: the list is empty"),
        ("runs = true", "runs: must be a whole number, not True"),
        ("runs = 0", "runs: must be from 1"),
        ("profile = 'no'", "profile: must be true or false"),
        ("model = 'm.tflite'", "are one setting"),
        ("target = cpu", "is not TOML"),
        ("runs =\N{NO-BREAK SPACE}5", r"'runs =\xa05'"),
    ],
)
def test_a_bad_setting_is_named(cli, line, cause):
    Path("s.toml").write_text(f"models = ['m.tflite']\n{line}\n")
    assert cause in cli("sweep", "s.toml", status=2).err


@pytest.mark.slow
def test_on_a_dask_cluster(spawn, lab, coral, gate, tmp_path_factory):
    pytest.importorskip("distributed", reason="needs the dask extra")
    np.save("x.npy", np.ones((1, 4), "float32"))
    Path("bad.tflite").write_text("no model")
    with cluster(tmp_path_factory.mktemp("dask")) as scheduler:
        options = f"--scheduler={scheduler}", "--threads=1,2"
        gate.touch()
        process = spawn(*SWEEP, "m.tflite", "bad.tflite", "--input=x.npy", *coral, *options)
        eventually(lambda: set(lab.states().values()) == {"busy"})
        assert not any(f"pid {process.pid})" in board.holder for board in lab.summary().boards)
        gate.unlink()
        assert "2 of 4 cells failed" in process.communicate(timeout=30)[1]
    assert {row["board"]["name"] for row in rows() if "board" in row} == {"a", "=b"}
    errors = [row["error"] for row in rows() if "error" in row]
    assert {each["type"] for each in errors} == {"ModelError"}
    assert str(Path.cwd()) not in errors[0]["message"]  # The worker had a copy.


def test_an_absent_tracker_fails_no_cell(cli):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        cli.error(
            *SWEEP, "m.tflite", "--on=coral", f"--tracker=127.0.0.1:{unused.getsockname()[1]}"
        )
    assert rows() == []
