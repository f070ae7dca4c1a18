"""The real packcall, built from this checkout, with its real dependencies."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import modelgen
from packcall import rpc
from packcall._deploy._python import fetch, from_conda_forge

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
        assert "-linux_" in done["wheels"][0]  # This machine's own compiler built it.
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
    assert {x["status"] for x in trials} == {"ok"}
    assert {x["runtime"] for x in trials if x["engine"] != "onnxruntime"} == {
        "tflite-runtime 2.9.1"
    }

    archive = from_conda_forge(done["board"]["machine"], 9).archive
    assert board.json("--python", archive, "--dry-run")["python"].startswith("3.9.")


@pytest.mark.one_binding
def test_a_brought_glibc_still_loads_the_boards_own_libraries(tmp_path):
    """As on Debian 11, where libedgetpu and a GPU's driver are the system's."""
    if not (python := from_conda_forge(os.uname().machine, 11, True)).archive.exists():
        fetch(python)
    subprocess.run(["tar", "-xf", python.archive, "-C", tmp_path], check=True)
    code = (
        "import ctypes, os; ctypes.CDLL('libgmp.so.10'); print(os.confstr('CS_GNU_LIBC_VERSION'))"
    )
    assert subprocess.check_output([tmp_path / "python/bin/python3", "-c", code]) == b"glibc 2.34\n"
