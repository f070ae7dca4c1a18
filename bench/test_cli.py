"""Whether `packcall bench` finds the median of a bare loop, and how soon `run` answers."""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from modelgen import tiny
from ratios import Measured

pytestmark = pytest.mark.timeout(300)

RUNS, WARMUP = 20, 3


def bare_loop(path, runs):
    """Like the command, this loads the model afresh each time."""
    interpreter = Interpreter(str(path), num_threads=1)
    interpreter.allocate_tensors()
    (image,) = interpreter.get_input_details()
    pixels = np.random.default_rng(0).integers(0, 256, image["shape"], np.uint8)
    interpreter.set_tensor(image["index"], pixels)
    seconds = []
    for _ in range(1 + WARMUP + runs):
        start = time.perf_counter()
        interpreter.invoke()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[-runs:])


def command(path, runs, engine):
    options = f"--runs={runs}", f"--warmup={WARMUP}", f"--engine={engine}", "--json"
    line = [sys.executable, "-m", "packcall", "bench", path, *options]
    return json.loads(subprocess.check_output(line))["latency_ms"]["median"] / 1e3


@pytest.mark.parametrize("engine", ["native", "interpreter"])
def test_the_median_is_that_of_a_bare_loop(ratio, figure, quick, real_models, engine):
    path, runs = real_models / "mobilenet_v2_1.0_224_quant.tflite", 1 if quick else RUNS
    name = f"packcall bench on MobileNetV2, {engine}"
    ours, peer = (
        Measured(lambda: command(path, runs, engine)),
        Measured(lambda: bare_loop(path, runs)),
    )
    value = ratio(name, ours, peer, peer_name="Interpreter.invoke", seconds=45)
    figure(name, 100 * abs(value - 1), "% off", at_most=3)


ONE_LINER = """import sys, numpy as np; from ai_edge_litert.interpreter import Interpreter
m = Interpreter(sys.argv[1]); m.allocate_tensors()
m.set_tensor(m.get_input_details()[0]["index"], np.load(sys.argv[2])); m.invoke()
print(m.get_tensor(m.get_output_details()[0]["index"]))"""


def test_run_starts_quickly(ratio, tmp_path):
    (model := tmp_path / "m.tflite").write_bytes(tiny.affine())
    np.save(values := tmp_path / "x.npy", np.ones((1, 4), np.float32))

    def running(*line):
        return lambda: subprocess.run([*line, model, values], capture_output=True, check=True)

    ours = running(Path(sys.executable).with_name("packcall"), "run")
    peer = running(sys.executable, "-c", ONE_LINER)
    ratio("run on a tiny model", ours, peer, peer_name="a one-liner", at_most=2.7, seconds=15)
