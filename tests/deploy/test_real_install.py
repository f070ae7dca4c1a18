"""The real packcall, built from this checkout, with its real dependencies."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import modelgen
from packcall import rpc
from packcall._deploy._python import from_conda_forge

pytestmark = [pytest.mark.very_slow, pytest.mark.timeout(600)]


def test_from_a_checkout_to_a_board_in_a_lab(real_board, credentials, tmp_path):
    board, model = real_board, tmp_path / "model.tflite"
    board.wheels = Path(__file__).parents[2]
    model.write_bytes(modelgen.mobilenet_v2(size=32))

    def bench(*options):
        command = [sys.executable, "-m", "packcall", "bench", model, "--runs=3", "--json", *options]
        return json.loads(subprocess.check_output(command))["samples_ms"]

    with rpc.Tracker(port=0, credentials=credentials) as tracker:
        lab = f"--tracker=127.0.0.1:{tracker.port}", f"--credentials={credentials}"
        done = board.json(*board.service, *lab, "--key=100%$coral")
        assert (done["action"], done["service"]["action"]) == ("install", "start")
        assert done["doctor"]["healthy"]
        assert done["service"]["registered"]
        session = rpc.connect_tracker("127.0.0.1", tracker.port, credentials=credentials)
        session.request("100%$coral", timeout=30, wait_for_key=True).close()
        assert len(bench("--on=100%$coral", *lab)) == 3
    assert len(bench(f"--on=ssh://{board.sshd.destination}")) == 3


def test_a_board_with_googles_libedgetpu_and_no_python(real_board, tmp_path, monkeypatch):
    """It gets what a Coral Dev Board would, for this machine's architecture."""
    board = real_board
    board.wheels = Path(__file__).parents[2]
    board.program("python3", "exit 127")
    board.program("dpkg-query", "echo 'not-installed  installed 16.0 '")
    monkeypatch.setattr("packcall._deploy._python.user_cache", lambda *x: tmp_path.joinpath(*x))
    done = board.json()
    assert done["board"]["python_version"][:2] == [3, 9]
    on = f"--on=ssh://{board.sshd.destination}"
    command = [sys.executable, "-m", "packcall", "doctor", "--self-test", "--json", on]
    trials = json.loads(subprocess.check_output(command, cwd=tmp_path))["self_test"]["trials"]
    assert {(x["runtime"], x["status"]) for x in trials} == {("tflite-runtime 2.9.1", "ok")}

    archive = from_conda_forge(done["board"]["machine"], 9).archive
    assert board.json("--python", archive, "--dry-run")["python"].startswith("3.9.")
