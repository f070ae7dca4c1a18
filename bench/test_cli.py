"""Whether the median that `packcall bench` reports is the one that a bare loop finds."""

import json
import statistics
import subprocess
import sys
import time

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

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
