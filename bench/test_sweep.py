"""How `packcall sweep` scales: the cost of a cell, memory with cells, and speed with boards."""

import json
import subprocess
import sys
import time

import pytest

import packcall
from modelgen import tiny
from ratios import Measured
from support.boards import Board
from support.lab import Lab

pytestmark = pytest.mark.timeout(900)

# The peak that wait4 gives would be at least that of this process, as it survives exec.
COMMAND = """
import atexit, pathlib, runpy
status = pathlib.Path("/proc/self/status")
atexit.register(lambda: pathlib.Path("status").write_text(status.read_text()))
runpy.run_module("packcall", run_name="__main__")
"""


def sweep(folder, lab, cells, *options):
    """Run the whole command on new files. Return its seconds, and its peak memory in MiB."""
    folder.mkdir()
    models = [f"{number}.tflite" for number in range(cells)]
    for name in models:
        (folder / name).write_bytes(tiny.affine())
    options = "--on=coral", f"--tracker={lab.address}", "--results=r.jsonl", "--csv=r.csv", *options
    start = time.perf_counter()
    line = [sys.executable, "-c", COMMAND, "sweep", *models, *options]
    done = subprocess.run(line, cwd=folder, capture_output=True, text=True)
    seconds = time.perf_counter() - start
    assert done.returncode == 0, done.stderr[-2000:]
    with open(folder / "r.jsonl") as rows:
        assert sum("latency_ms" in json.loads(row) for row in rows) == cells
    return seconds, int((folder / "status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def test_a_local_cell(ratio, quick, tmp_path):
    """Each side is a whole sweep, so the local one includes starting and stopping its server."""
    models = [tmp_path / f"{number}.tflite" for number in range(2 if quick else 20)]
    for each in models:
        each.write_bytes(tiny.affine())

    def time_a_cell(on):
        start = time.perf_counter()
        rows = packcall.sweep(*models, on=on)
        seconds = time.perf_counter() - start
        assert [len(row.samples_ms) for row in rows] == [100] * len(models)
        return seconds / len(models)

    with Board(tmp_path) as board:
        ratio(
            "A cell of a local sweep of 20",
            Measured(lambda: time_a_cell(None)),
            Measured(lambda: time_a_cell(f"127.0.0.1:{board.port}")),
            peer_name="one on a running server",
            at_most=1.5,
        )


def test_memory_does_not_grow_with_the_cells(benchmark, figure, quick, tmp_path):
    few, many = (1, 10) if quick else (200, 2000)
    with Lab(tmp_path, "--grace=0") as lab:
        lab.add_boards("a", "b")
        _, small = sweep(tmp_path / "few", lab, few)
        _, large = benchmark.pedantic(sweep, (tmp_path / "many", lab, many), rounds=1)
    detail = f"{large:.1f} MiB / {small:.1f} MiB"
    figure("sweep's memory, 2,000 cells", large / small, "x 200 cells", at_most=1.5, detail=detail)


def test_four_boards_are_sooner_than_one(benchmark, figure, quick, tmp_path, monkeypatch):
    cells, wait = (2, 0) if quick else (32, 1.5)
    monkeypatch.setenv("PACKCALL_TEST_WAIT", str(wait))
    waiting = ["--import=support.waiting_board"]
    with Lab(tmp_path, "--grace=0") as lab:
        lab.add_boards("a", options=waiting)
        one, _ = sweep(tmp_path / "one", lab, cells)
        lab.add_boards(*"bcd"[: 1 if quick else 3], options=waiting)
        four, _ = benchmark.pedantic(sweep, (tmp_path / "four", lab, cells), rounds=1)
    detail = f"{four:.1f} s / {one:.1f} s"
    figure("sweep on 4 boards", one / four, "x sooner than on 1", at_least=3.5, detail=detail)
