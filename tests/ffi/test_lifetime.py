"""Interpreter exit, fork, and handles that outlive what made them."""

import pytest

REFUSED = "RuntimeError: cannot call Python: the interpreter is exiting"


def test_detached_threads_that_call_during_exit_get_an_error(in_child):
    lines = in_child("""
        running = threading.Semaphore(0)
        for _ in range(4):
            lib["call_until_refused"](running.release, False)
        running.acquire()
    """)
    assert lines == [REFUSED] * 4


def test_a_detached_thread_that_calls_after_exit_gets_an_error(in_child):
    assert in_child('lib["call_until_refused"](print, True)') == [REFUSED]


@pytest.mark.parametrize(
    "value", ["lambda: None", "np.zeros(3)", "packcall.from_dlpack(np.zeros(3))", "[object()]"]
)
def test_a_static_releases_a_python_object_after_exit(in_child, value):
    assert in_child(f'print(lib["keep"]({value}))') == ["None"]


@pytest.mark.parametrize("wait", ["threading.Event().wait()", "while True: pass"])
def test_a_callback_that_never_returns_does_not_hold_up_exit(in_child, wait):
    assert in_child(f"""
        entered = threading.Event()
        def callback():
            entered.set()
            {wait}
        lib["apply_detached"](callback)
        print(entered.wait())
    """) == ["True"]


def test_daemon_threads_may_be_in_calls_at_exit(in_child):
    assert in_child("""
        running, apply = threading.Semaphore(0), lib["apply"]
        def work():
            try:
                while True:
                    apply(running.release)
            except RuntimeError:
                pass
        for _ in range(3):
            threading.Thread(target=work, daemon=True).start()
        print(running.acquire())
    """) == ["True"]


def test_the_exiting_thread_can_still_use_callbacks(in_child):
    assert in_child("""
        import atexit
        atexit.register(lib["apply_in_thread"], print, "from a thread")
        atexit.register(lib["apply"], print, "here")
    """) == ["here", "from a thread"]


def test_fork_while_another_thread_uses_the_registry(in_child):
    assert in_child("""
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        def fork_often():
            statuses = set()
            for _ in range(30):
                if (child := os.fork()) == 0:
                    packcall.register_func("mine", lambda: 7)
                    os._exit(lib["apply_global_in_thread"]("mine"))
                statuses.add(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
            return list(statuses)
        print(lib["while_using_registry"](fork_often))
    """) == ["[7]"]


def test_functions_and_tensors_outlive_their_module(in_child):
    assert in_child("""
        add, closure, tensor = lib["add"], lib["adder"](2), lib["arange"](2)
        module = weakref.ref(lib)
        del lib
        gc.collect()
        print(module(), add(1, 2), closure(3), tensor.numpy())
    """) == ["None 3 5 [0. 1.]"]
