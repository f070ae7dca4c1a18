"""Model state belongs to the calling thread, or to an instance."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import modelgen
from modelgen import mobilenet_v2, tiny
from packcall import ModelError
from support import formats
from support.oracle import assert_same, inputs_for, noise

X = noise((1, 4))
STEP = np.float32([[1, 2]])


def on_a_new_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


@pytest.mark.slow
def test_eight_threads_through_cached_functions(load):
    module = load(tiny.affine((16, 16))).module
    set_input, invoke, get_output = module["set_input"], module["invoke"], module["get_output"]
    del module
    together = threading.Barrier(8, timeout=30)

    def count_right(thread):
        right = 0
        for run, x in enumerate(noise((200, 16, 16), seed=thread)):
            set_input(0, x)
            if run % 20 == 0:
                together.wait()  # So that others certainly set theirs before this one runs.
            invoke()
            right += np.array_equal(get_output(0).numpy(), 2 * x + 1)
        return right

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(count_right, range(8))) == [200] * 8


def test_threads_have_their_own_shapes(load):
    model = load(tiny.affine((-1, 4)))
    frames = [noise((1 + i % 7, 4), seed=i) for i in range(100)]
    with ThreadPoolExecutor(4) as pool:
        assert_same([y for (y,) in pool.map(model, frames)], [2 * x + 1 for x in frames])


def test_a_thread_sees_nothing_of_another(load):
    model = load(tiny.affine())
    on_a_new_thread(model, -X)
    model(X)
    with pytest.raises(ModelError, match="from the same thread"):
        on_a_new_thread(model.invoke)
    with pytest.raises(ModelError, match="no output yet"):
        on_a_new_thread(model.get_output, 0)
    assert_same([model.get_output(0)], [2 * X + 1])


def test_a_model_loaded_by_a_thread_that_has_ended(load):
    assert_same(on_a_new_thread(load, tiny.affine())(X), [2 * X + 1])


def test_an_instance_moves_between_threads(load):
    instance = load(tiny.resource_total()).instance()
    on_a_new_thread(instance.set_input, 0, STEP)
    on_a_new_thread(instance.invoke)
    instance.invoke()
    assert_same([on_a_new_thread(instance.get_output, 0)], [2 * STEP])


def test_an_instance_refuses_concurrent_use(load):
    instance = load(mobilenet_v2(size=32)).instance()
    inputs, refused = inputs_for(instance), threading.Event()
    expected = instance(*inputs)

    def run_until_refused():
        try:
            while not refused.is_set():
                assert_same(instance(*inputs), expected)
        finally:
            refused.set()

    with ThreadPoolExecutor(2) as pool:
        errors = [run.exception() for run in [pool.submit(run_until_refused) for _ in range(2)]]
    (error,) = filter(None, errors)
    assert isinstance(error, ModelError)
    assert "in use by another thread" in str(error)
    assert_same(instance(*inputs), expected)


def test_a_stateful_model_sends_a_second_thread_to_instance(load):
    model = load(tiny.resource_total())
    model(STEP)
    with pytest.raises(ModelError, match=r"keeps state between runs.* Use instance\(\)"):
        on_a_new_thread(model, STEP)
    assert_same(on_a_new_thread(model.instance(), STEP), [STEP])
    assert_same(model(STEP), [2 * STEP])


@pytest.mark.slow
@pytest.mark.one_binding
def test_xnnpacks_idle_threads_leave_the_cores_to_another_model(saved):
    assert formats.idle_cpu_ms(saved(modelgen.mobilenet_v2(size=96))) < 3
