"""States end with their thread or their model, and survive forks, interrupts and exits.

Each test has a process of its own, in which memory and crashes are its alone.
"""

import textwrap

import numpy as np
import pytest

from modelgen import Builder, tiny

PRELUDE = """
import os, signal, sys, threading
import numpy as np, packcall
from packcall.runtime import tflite

def load(**options):
    return tflite.create(sys.argv[1], engine=sys.argv[2], **options)

def resident_mib():
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20

def on_a_new_thread(function, *args):
    thread = threading.Thread(target=function, args=args)
    thread.start()
    thread.join()

threading.excepthook = lambda failure: (print(failure), sys.stdout.flush(), os._exit(1))
"""


@pytest.fixture
def script(python, saved, engine):
    def run(content, code, **variables):
        return python(PRELUDE + textwrap.dedent(code), saved(content), engine, **variables)

    return run


@pytest.mark.slow
@pytest.mark.unemulated("qemu-user itself keeps 240 KiB for each thread that has ended")
def test_memory_is_flat_over_a_thousand_threads(script):
    code = """
        model, x = load(), np.ones((128, 128), np.float32)
        for count in 100, 1000:
            before = resident_mib()
            for _ in range(count):
                on_a_new_thread(model, x)
        print(resident_mib() - before)
    """
    assert float(script(tiny.affine((128, 128)), code)) < 8  # The states come to over 128 MiB.


@pytest.mark.slow
def test_memory_is_flat_over_many_models_on_a_thread_that_lives_on(script):
    code = """
        from concurrent.futures import ThreadPoolExecutor
        pool, x = ThreadPoolExecutor(1), np.ones((128, 128), np.float32)
        for count in 50, 400:
            before = resident_mib()
            for _ in range(count):
                pool.submit(load(), x).result()
        print(resident_mib() - before)
    """
    assert float(script(tiny.affine((128, 128)), code)) < 8


@pytest.mark.slow
def test_threads_and_instances_share_the_models_bytes(script):
    builder = Builder()
    graph = builder.graph()
    table = graph.constant(np.ones(2**22, np.float32))
    index = graph.input("index", (1,), "int32")
    graph.op("GATHER", [table, index], [graph.output("value", (1,))], "GatherOptions")
    code = """
        model, x, all_ran = load(), np.int32([5]), threading.Barrier(9)
        model(x)
        before = resident_mib()
        def work():
            instance = model.instance()
            assert model(x)[0] == instance(x)[0] == 1
            all_ran.wait()
            all_ran.wait()
        for _ in range(8):
            threading.Thread(target=work).start()
        all_ran.wait()
        print(resident_mib() - before)
        all_ran.wait()
    """
    assert float(script(builder.build(), code)) < 16  # The size of one copy.


@pytest.mark.slow
def test_threads_and_models_end_at_the_same_time(script):
    code = """
        x = np.ones((1, 4), np.float32)
        for _ in range(60):
            models, used = [load()], threading.Barrier(4)
            def work():
                assert (models[0](x)[0] == 3).all()
                used.wait()
            threads = [threading.Thread(target=work) for _ in range(3)]
            for thread in threads:
                thread.start()
            used.wait()
            models.clear()
            for thread in threads:
                thread.join()
    """
    script(tiny.affine(), code)


def test_exit_while_other_threads_run_the_model(script):
    code = """
        model, x, running = load(), np.ones((256, 256), np.float32), threading.Barrier(4)
        threading.excepthook = lambda failure: None  # Python may be gone from under a run.
        def work():
            model(x)
            running.wait()
            while True:
                model(x)
        for _ in range(3):
            threading.Thread(target=work, daemon=True).start()
        running.wait()
    """
    script(tiny.affine((256, 256)), code)


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 2])
def test_a_forked_child_can_go_on_using_a_model(script, threads):
    code = f"""
        model, x = load(num_threads={threads}), np.ones((512, 512), np.float32)
        model(x)
        if os.fork() == 0:
            signal.alarm(20)
            right = (model(2 * x)[0] == 5).all()
            del model
            os._exit(0 if right else 1)
        print(os.wait()[1], (model(x)[0] == 3).all())
    """
    assert script(tiny.affine((512, 512)), code) == "0 True\n"


def test_a_forked_child_must_reset_a_stateful_model_that_lost_its_threads(script):
    code = """
        model, x = load(num_threads=2), np.float32([[1, 2]])
        model(x)
        if os.fork() == 0:
            signal.alarm(20)
            try:
                model(x)
            except packcall.ModelError as error:
                print("Call reset_state()" in str(error))
            model.reset_state()
            print(model(x)[0].tolist(), flush=True)
            os._exit(0)
        print(os.wait()[1], model(x)[0].tolist())
    """
    assert script(tiny.resource_total(), code) == "True\n[[1.0, 2.0]]\n0 [[2.0, 4.0]]\n"


def test_ctrl_c_stops_a_measurement_and_spares_the_model(script):
    code = """
        model, x = load(), np.ones((1, 4), np.float32)
        model(x)
        timer = model.module.time_evaluator("invoke", packcall.cpu(0), number=10**12)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            timer()
        except KeyboardInterrupt:
            print(model(2 * x)[0].tolist())
    """
    assert script(tiny.affine(), code) == "[[5.0, 5.0, 5.0, 5.0]]\n"


@pytest.mark.slow
@pytest.mark.native
def test_waiting_for_the_gil_is_never_on_the_clock(python, saved):
    code = """
        model, done = load(), threading.Event()
        model(np.ones((256, 256), np.float32))
        timer = model.module.time_evaluator("invoke", packcall.cpu(0), repeat=3, min_repeat_ms=50)
        def spin():
            while not done.is_set():
                pass
        sys.setswitchinterval(0.1)  # What each taking of the GIL now costs.
        threading.Thread(target=spin).start()
        print(timer().median)
        done.set()
    """
    path = saved(tiny.affine((256, 256)))
    assert float(python(PRELUDE + textwrap.dedent(code), path, "native")) < 0.02
