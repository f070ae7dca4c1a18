"""Peak memory with a model of 200 MB: on the board, and on the laptop that sends it."""

import json
import subprocess
import sys

import numpy as np
import psutil
import pytest

import packcall
from modelgen import Builder
from support.boards import Board, peak_memory

pytestmark = pytest.mark.timeout(300)

PEAK = "int(open('/proc/self/status').read().partition('VmHWM:')[2].split()[0]) << 10"
BARE = f"""
import sys
from ai_edge_litert.interpreter import Interpreter
interpreter = Interpreter(sys.argv[1], num_threads=1)
interpreter.allocate_tensors()
interpreter.invoke()
print({PEAK})
"""
COMMAND = f"""
from packcall.cli import main
assert not main(standalone_mode=False)
print({PEAK})
"""


def python(script, *args):
    """Return the peak that the script prints last, and what it printed before."""
    printed = subprocess.check_output([sys.executable, "-c", script, *args], text=True)
    before, _, peak = printed.rstrip().rpartition("\n")
    return int(peak), before


@pytest.fixture(scope="module")
def model(tmp_path_factory, quick):
    builder, size = Builder(), 1600 if quick else 5000
    graph = builder.graph()
    x = graph.input("x", (1, size))
    for layer, y in enumerate([graph.tensor((1, size)), graph.output("y", (1, size))]):
        weights = graph.constant(np.full((size, size), (layer + 1) / size, "float32"))
        bias = graph.constant(np.zeros(size, "float32"))
        graph.op("FULLY_CONNECTED", [x, weights, bias], [y], "FullyConnectedOptions")
        x = y
    path = tmp_path_factory.mktemp("large") / "large.tflite"
    path.write_bytes(builder.build())
    yield path
    path.unlink()


@pytest.mark.parametrize("engine", ["native", "interpreter"])
def test_on_the_board(figure, model, tmp_path, engine):
    bare, _ = python(BARE, model)
    with Board(tmp_path) as board:
        for how in "sent", "cached":
            with board.connect() as remote:
                worker = psutil.Process(remote.get_function("board.getpid")())
                # The worker's peak would start afresh with the model, and leave out the transfer.
                remote.get_function("board.unregister")("packcall.before_loading_a_model")
                packcall.bench(model, on=remote, engine=engine, runs=1, warmup=0)
                peak = peak_memory(worker)
            name = f"Board memory with a 200 MB model, {how}, {engine}"
            detail = f"{peak / 1e6:.0f} MB / {bare / 1e6:.0f} MB"
            figure(name, peak / bare, "x Interpreter", at_most=1.1, detail=detail)


@pytest.mark.parametrize("verb", ["bench", "inspect", "compare"])
def test_on_the_laptop(figure, model, tmp_path, verb):
    with Board(tmp_path) as board:
        on = f"--on=127.0.0.1:{board.port}"
        more = {"bench": [on, "--runs=1"], "inspect": [], "compare": [model, on, "--random=1"]}
        peak, printed = python(COMMAND, verb, model, *more[verb], "--json")
    assert json.loads(printed)
    figure(f"Laptop memory with a 200 MB model, in {verb}", peak / 1e6, "MB", at_most=100)
