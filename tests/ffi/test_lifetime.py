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


@pytest.mark.slow
@pytest.mark.parametrize(
    "value", ["lambda: None", "np.zeros(3)", "packcall.from_dlpack(np.zeros(3))", "[object()]"]
)
def test_a_static_releases_a_python_object_after_exit(in_child, value):
    assert in_child(f'print(lib["keep"]({value}))') == ["None"]


@pytest.mark.slow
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


def test_an_exit_handler_can_use_callbacks_on_any_thread(in_child):
    assert in_child("""
        import atexit
        atexit.register(lib["apply_in_thread"], print, "from a thread")
    """) == ["from a thread"]


def test_a_handler_that_runs_after_packcalls_can_use_callbacks_on_its_own_thread(in_child):
    handler = """
        import atexit
        @atexit.register
        def last():
            lib["apply"](print, "here")
            lib["call_until_refused"](print, False)
    """
    assert in_child("", before_import=handler) == ["here", REFUSED]


def test_a_callback_that_is_under_way_at_exit_can_make_further_calls(in_child):
    assert in_child("""
        entered = threading.Event()
        def callback():
            entered.set()
            try:
                while True:
                    lib["apply_in_thread"](int)
            except RuntimeError:  # The exit has begun.
                lib["apply"](print, "nested")
        lib["apply_detached"](callback)
        entered.wait()
    """) == ["nested"]


@pytest.mark.unemulated("qemu-user 7.2 hangs any program that forks as threads start")
def test_fork_while_native_threads_start(in_child):
    assert in_child(
        """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        done, statuses = threading.Event(), set()
        def start_threads():
            while not done.is_set():
                lib["apply_in_threads"](max, 4, 1)
        starter = threading.Thread(target=start_threads)
        starter.start()
        for _ in range(40):
            if (child := os.fork()) == 0:
                os._exit(lib["apply_in_thread"](int, 7))
            statuses.add(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        done.set()
        starter.join()
        print(statuses)
    """,
        options=(),
    ) == ["{7}"]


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


def test_a_finaliser_in_a_cycle_can_use_its_functions(in_child):
    assert in_child("""
        class Cycle:
            def __init__(self, function):
                self.function, self.me = function, self
            def __del__(self):
                print(self.function(3))
        Cycle(lib["adder"](2))
        gc.collect()
    """) == ["5"]


def test_a_destructor_may_run_python_while_an_exception_is_on_its_way(in_child):
    assert in_child("""
        try:
            [lib["joining_function"](lambda: print("joined")), lib["echo"](lambda: 0), 1 / 0]
        except ZeroDivisionError:
            print("caught")
    """) == ["joined", "caught"]


def test_functions_and_tensors_outlive_their_module(in_child):
    assert in_child("""
        add, closure, tensor = lib["add"], lib["adder"](2), lib["arange"](2)
        module = weakref.ref(lib)
        del lib
        gc.collect()
        print(module(), add(1, 2), closure(3), tensor.numpy())
    """) == ["None 3 5 [0. 1.]"]
