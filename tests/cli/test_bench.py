import hashlib
import json
import os
import platform
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from modelgen import tiny
from packcall._render._timings import histogram
from packcall._text import milliseconds
from packcall.cli._terminal import progress_bar


@pytest.fixture(autouse=True)
def model(tmp_path):
    (tmp_path / "m.tflite").write_bytes(tiny.affine())


def test_json_from_a_private_worker_is_alone_and_has_the_fixed_keys(spawn):
    process = spawn("bench", "m.tflite", "--runs", "7", "--threads", "2", "--json")
    out, err = process.communicate()
    assert process.returncode == 0, err
    result = json.loads(out)
    assert set(result["latency_ms"]) == {"min", "median", "mean", "p90", "p99", "max", "std"}
    assert (result["schema_version"], len(result["samples_ms"]), result["threads"]) == (1, 7, 2)
    assert min(result["load_ms"], result["first_run_ms"], result["peak_rss_mb"]) > 0
    assert result["engine"] in ("interpreter", "native")
    assert result["model"]["sha256"] == hashlib.sha256(tiny.affine()).hexdigest()
    assert result["board"]["machine"] == platform.machine()
    assert "Too few samples" in result["warnings"][0]
    assert err.splitlines() == [f"Warning: {warning}" for warning in result["warnings"]]


def test_the_plan_is_as_asked(cli, on):
    result = cli.json("bench", "m.tflite", on, "--runs=3", "--warmup=2", "--max-secs=40")
    assert result["plan"] == {"runs": 3, "warmup": 2, "max_secs": 40, "profile": False}
    assert result["warmup_runs"] == 2


@pytest.mark.slow
def test_the_summary_is_readable_in_any_encoding(spawn, on):
    process = spawn("bench", "m.tflite", on, env={**os.environ, "PYTHONIOENCODING": "ascii"})
    out, err = process.communicate()
    assert out.startswith("m.tflite: median "), err
    for expected in "over 100 runs", "p99", "first run", "random, seed 0", " ms ###":
        assert expected in out
    assert "\x1b" not in out + err


def test_a_failed_run_is_not_timed(cli, on):
    Path("m.tflite").write_bytes(tiny.lookup())
    np.save("index.npy", np.array([7], np.int32))
    assert "gather" in cli.error("bench", "m.tflite", "index.npy", on, "--json").lower()


@pytest.mark.parametrize(
    "engine", [pytest.param("native", marks=pytest.mark.native), "interpreter"]
)
def test_the_engine_signature_and_shape_are_as_asked(cli, on, engine):
    Path("m.tflite").write_bytes(tiny.calculator((1, -1)))
    bench = "bench", "m.tflite", on, "--signature=negate", f"--engine={engine}"
    assert "--shape x=1,SIZE" in cli.error(*bench)
    result = cli.json(*bench, "--shape=x=1,7")
    assert (result["engine"], result["signature"]) == (engine, "negate")
    assert [each["shape"] for each in result["inputs"]] == [[1, 7]]


@pytest.mark.parametrize("shape", ["1,7", "1x7", "[1, 7]", "(1, 7,)", "1 7", "0=1,7", "x=1X7"])
def test_shapes_as_people_type_them(cli, on, shape):
    result = cli.json("bench", "m.tflite", on, "--runs=1", "--shape", shape)
    assert result["inputs"][0]["shape"] == [1, 7]


@pytest.mark.native
def test_the_profile_adds_up(cli, on, real_models):
    bench = "bench", real_models / "kws_ref_model.tflite", on, "--profile", "--runs=20"
    profile = cli.json(*bench)["profile"]
    assert profile["runs"] == 20
    assert sum(each["count"] for each in profile["types"]) == len(profile["operators"]) > 10
    for rows in profile["types"], profile["operators"]:
        assert sum(each["mean_ms"] for each in rows) == pytest.approx(profile["total_ms"])
    assert re.search(r"By operator type.*% +1 +SOFTMAX.*The slowest 10 of", cli(*bench).out, re.S)


def test_a_model_that_cannot_be_profiled_says_why(cli, on):
    Path("m.tflite").write_bytes(tiny.running_total())
    assert "keeps state" in cli.error("bench", "m.tflite", on, "--profile")


@pytest.mark.slow
def test_a_terminal_shows_progress_and_ctrl_c_frees_the_board(spawn, cli, on):
    Path("m.tflite").write_bytes(tiny.affine((1000, 1000)))
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as terminal, open(theirs, "wb"):
        environment = {**os.environ, "TERM": "xterm", "COLUMNS": "100"}
        process = spawn("bench", "m.tflite", on, "--runs=999999", stderr=theirs, env=environment)
        seen = b""
        while not re.search(rb"Timing.* [1-9][0-9]*/999999", seen):
            seen += terminal.read(4096)
        process.send_signal(signal.SIGINT)
        while b"Interrupted" not in seen:
            seen += terminal.read(4096)
        assert process.wait() == 130
    assert b"Traceback" not in seen
    assert seen.rindex(b"\x1b[?25h") > seen.rindex(b"\x1b[?25l")  # The cursor is back.
    assert process.stdout.read() == ""
    assert len(cli.json("bench", "m.tflite", on, "--runs=1")["samples_ms"]) == 1


def test_a_bar_is_not_redrawn_for_every_step(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    with progress_bar("Loading") as progress:
        for done in range(1000):
            progress("Evaluating", done, 1000)
        progress("Saving", 0, None)
    drawn = capsys.readouterr().err
    assert 1 <= drawn.count("Evaluating") < 100
    assert "Saving" in drawn


@pytest.mark.slow
def test_a_model_may_come_through_a_pipe(spawn, on):
    process = spawn("bench", "/dev/stdin", on, "--json", stdin=subprocess.PIPE)
    process.stdin.buffer.write(tiny.affine())
    result = json.loads(process.communicate()[0])
    assert result["model"]["sha256"] == hashlib.sha256(tiny.affine()).hexdigest()


def test_a_closed_pipe_is_quiet(spawn, on):
    process = spawn("bench", "m.tflite", on)
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == ("", 1)


def test_an_outlier_does_not_flatten_the_histogram():
    rows = list(histogram([*np.linspace(1, 1.8, 80), 500]))
    assert [count for _, count in rows] == [10] * 8 + [1]
    assert [rows[0][0], rows[1][0], rows[-1][0]] == ["1.00 ms", "1.10 ms", "> 1.80 ms"]


def test_a_histogram_of_almost_equal_samples():
    assert [count for _, count in histogram([2.0] * 9 + [3.0])] == [9, 1]


def test_milliseconds():
    shown = [milliseconds(value) for value in (0, 0.0004321, 6.789, 16000.4)]
    assert shown == ["0 ms", "0.000432 ms", "6.79 ms", "16000 ms"]
