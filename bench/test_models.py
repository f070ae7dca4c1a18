"""Models, beside the Python `Interpreter` of the same LiteRT."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import packcall
from packcall.runtime import tflite
from ratios import Measured
from support.oracle import Interpreter, assert_same, inputs_for

MOBILENET = "mobilenet_v2_1.0_224_quant"


def bare_interpreter(path, inputs):
    """Set, invoke and get, with every look-up done beforehand."""
    interpreter = Interpreter(str(path), num_threads=1)
    interpreter.allocate_tensors()
    pairs = [(port["index"], x) for port, x in zip(interpreter.get_input_details(), inputs)]
    outputs = [port["index"] for port in interpreter.get_output_details()]
    set_tensor, invoke, get = interpreter.set_tensor, interpreter.invoke, interpreter.get_tensor

    def run():
        for index, x in pairs:
            set_tensor(index, x)
        invoke()
        return [get(index) for index in outputs]

    return run, invoke


@pytest.mark.parametrize("engine", ["native", "interpreter"])
@pytest.mark.parametrize(
    ("name", "target"), [("split_concat", 1.0), ("kws_ref_model", 1.0), (MOBILENET, 1.02)]
)
def test_one_call(ratio, real_models, name, target, engine):
    path = real_models / f"{name}.tflite"
    model = tflite.create(path, engine=engine)
    inputs = inputs_for(model)
    peer, _ = bare_interpreter(path, inputs)
    assert_same(model(*inputs), peer())
    ratio(
        f"model(x), {name}, {engine} engine",
        lambda: model(*inputs),
        lambda: peer(),
        peer_name="Interpreter",
        at_most=target if engine == "native" else None,
    )


@pytest.mark.parametrize("subject", ["one model", "an Interpreter each"])
def test_two_threads(ratio, real_models, subject):
    """Interpreters that share nothing show the most that this machine's cores can give."""
    path = real_models / f"{MOBILENET}.tflite"
    model, own = tflite.create(path), threading.local()
    (frame,) = inputs_for(model)

    def on_its_own_interpreter(_):
        if not hasattr(own, "run"):
            own.run, _ = bare_interpreter(path, [frame])
        return own.run()

    run = model if subject == "one model" else on_its_own_interpreter
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(2) as two:
        # Throughput is the inverse of time, so the one thread is the numerator.
        ratio(
            f"throughput of two threads, {subject}",
            lambda: list(one.map(run, [frame] * 16)),
            lambda: list(two.map(run, [frame] * 16)),
            peer_name="one thread",
            at_least=1.7 if subject == "one model" else None,
        )


@contextlib.contextmanager
def spinning():
    """Keep another Python thread busy."""
    started, done = threading.Event(), threading.Event()

    def spin():
        started.set()
        while not done.is_set():
            pass

    with ThreadPoolExecutor(1) as pool:
        pool.submit(spin)
        started.wait()
        try:
            yield
        finally:
            done.set()


@pytest.mark.parametrize("clock", ["time_evaluator", "Interpreter.invoke"])
def test_timing_beside_a_busy_thread(ratio, real_models, clock):
    path = real_models / "kws_ref_model.tflite"
    model = tflite.create(path)
    inputs = inputs_for(model)
    model(*inputs)
    # Long enough for the loop's checks for Ctrl-C, which do take the GIL, to fall within it.
    timer = model.module.time_evaluator("invoke", packcall.cpu(0), min_repeat_ms=120)
    run, invoke = bare_interpreter(path, inputs)
    run()

    def quiet():
        if clock == "time_evaluator":
            return timer().mean
        runs, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < 0.12:
            invoke()
            runs += 1
        return elapsed / runs

    def busy():
        with spinning():
            return quiet()

    ratio(
        f"{clock} on kws_ref_model, beside a busy thread",
        Measured(busy),
        Measured(quiet),
        peer_name="quiet",
        at_most=1.2 if clock == "time_evaluator" else None,
    )
