"""No deadlock on the GIL. Each case has its own process, as a failure would hang this one."""

import pytest

import packcall


def test_only_a_leaf_without_callbacks_keeps_the_gil(lib):
    assert not lib["holds_gil"]()
    assert lib["leaf_holds_gil"](1, "text") == (packcall.backend == "cython")
    assert not lib["leaf_holds_gil"](print)
    assert not lib["leaf_holds_gil"]({"deep": [print]})


def test_a_child_thread_calls_a_registered_function_while_its_parent_waits(in_child):
    assert in_child("""
        @packcall.register_func("my.double")
        def double(x):
            return 2 * x, threading.get_ident() != main
        main = threading.get_ident()
        print(lib["apply_global_in_thread"]("my.double", 21))
    """) == ["(42, True)"]


def test_a_leaf_that_is_given_a_callback_cannot_deadlock(in_child):
    assert in_child("""
        print(lib["leaf_apply_in_thread"](lambda: 1))
        print(lib["leaf_apply_first_in_thread"]([lambda: 2]))
    """) == ["1", "2"]


def test_many_threads_call_python_at_once(in_child):
    assert in_child("""
        together = threading.Barrier(16)
        def callback(thread, call):
            if call == 0:
                together.wait()
            return lib["add"](thread, call)
        print(lib["apply_in_threads"](callback, 16, 200))
    """) == [str(sum(thread + call for thread in range(16) for call in range(200)))]


def test_calls_nest_50_deep_across_threads(in_child):
    assert in_child("""
        def descend(depth):
            below = lib["apply_in_thread"](descend, depth - 1) if depth else []
            return [threading.get_ident(), *below]
        print(len(set(descend(50))))
    """) == ["51"]


def test_a_native_thread_keeps_its_locals_until_it_ends(in_child):
    assert in_child("""
        class Counter:
            calls = 0
        local, alive = threading.local(), weakref.WeakSet()
        def callback(thread, call):
            counter = vars(local).setdefault("counter", Counter())
            alive.add(counter)
            counter.calls += 1
            return counter.calls == call + 1
        print(lib["apply_in_threads"](callback, 4, 10), len(alive))
    """) == ["40 0"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "holder",
    [
        'lib["joining_function"](callback)',
        'lib["joining_tensor"](callback)',
        'np.asarray(lib["joining_tensor"](callback))',
        'np.from_dlpack(lib["joining_tensor"](callback))',
        'memoryview(lib["joining_tensor"](callback))',
        'lib["joining_tensor"](callback).__dlpack__()',
        'lib["echo"](lambda inner=lib["joining_function"](callback): None)',
    ],
)
def test_a_destructor_joins_a_thread_that_calls_python(in_child, holder):
    assert in_child(f"""
        def callback(): print("called")
        holder = {holder}
        print("dropping")
        del holder
        print("dropped")
    """) == ["dropping", "called", "dropped"]


def test_the_registry_runs_such_a_destructor_without_the_gil_or_its_lock(in_child):
    assert in_child("""
        def callback(): print("mine" in packcall.list_global_func_names())
        packcall.register_func("mine", lib["joining_function"](callback))
        packcall.register_func("mine", lib["joining_function"](callback), override=True)
        packcall.remove_global_func("mine")
    """) == ["True", "False"]


@pytest.mark.parametrize("value", ["lambda: None", "np.zeros(3)", "np.zeros(4)[::2]", "{1}"])
def test_a_foreign_thread_releases_a_python_object(in_child, value):
    assert in_child(f"""
        value, main = {value}, threading.get_ident()
        weakref.finalize(value, lambda: print("freed elsewhere:", threading.get_ident() != main))
        lib["keep"](value)
        del value
        lib["release_kept_in_thread"]()
        print("done")
    """) == ["freed elsewhere: True", "done"]


@pytest.mark.parametrize("store", ["local.callback = callback", "variable.set(callback)"])
def test_a_native_thread_may_end_with_a_callback_in_its_own_storage(in_child, store):
    assert in_child(f"""
        import contextvars
        local, variable, held = threading.local(), contextvars.ContextVar("variable"), []
        def remember():
            def function(): pass
            held.append(weakref.ref(function))
            callback = lib["echo"](function)
            {store}
        for _ in range(20):
            lib["apply_in_thread"](remember)
        print(len(held), any(function() for function in held))
    """) == ["20 False"]
