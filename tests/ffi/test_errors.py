import errno

import pytest

import packcall


@pytest.mark.parametrize("caller", ["apply", "apply_in_thread"])
@pytest.mark.parametrize("kind", ["ValueError", "KeyboardInterrupt", "SystemExit", "Unprintable"])
def test_a_callbacks_exception_arrives_as_itself(in_child, caller, kind):
    lines = in_child(f"""
        import traceback
        class Unprintable(Exception):
            def __str__(self): raise RuntimeError
        sent = {kind}("mine")
        def culprit(): raise sent
        try:
            lib["{caller}"](lambda: lib["{caller}"](culprit))
        except BaseException as caught:
            print(caught is sent)
            frames = traceback.extract_tb(caught.__traceback__)
            print(*(frame.name for frame in frames if frame.filename == "<string>"))
    """)
    assert lines == ["True", "<module> <lambda> culprit"]


def test_native_code_can_read_and_handle_a_python_exception(lib):
    assert lib["describe_failure"](lambda: int("é")) == (
        "ValueError",
        "invalid literal for int() with base 10: 'é'",
    )


@pytest.mark.parametrize(
    ("thrown", "raised"),
    [
        ("bad_alloc", MemoryError),
        ("out_of_range", IndexError),
        ("invalid_argument", ValueError),
        ("domain_error", ValueError),
        ("overflow_error", OverflowError),
        ("system_error", OSError),
        ("runtime_error", RuntimeError),
    ],
)
def test_a_cxx_exception_becomes_the_matching_one(lib, thrown, raised):
    with pytest.raises(raised, match=thrown):
        lib["apply_in_thread"](lib["throw_standard"], thrown)


def test_throwing_anything_else_is_still_an_error(lib):
    with pytest.raises(RuntimeError, match="throw_standard threw something"):
        lib["throw_standard"]("int")


@pytest.mark.parametrize(
    ("kind", "raised", "message"),
    [
        ("ModelError", packcall.ModelError, "100% %s"),
        ("TimeoutError", TimeoutError, "100% %s"),
        ("Homemade", packcall.Error, "Homemade: 100% %s"),
        ("UnicodeDecodeError", packcall.Error, "UnicodeDecodeError: 100% %s"),
    ],
)
def test_a_native_error_names_its_exception(lib, kind, raised, message):
    with pytest.raises(raised) as caught:
        lib["fail"](kind, "100% %s")
    assert (caught.type, str(caught.value)) == (raised, message)


def test_a_failure_without_an_error_is_not_blamed_on_an_earlier_one(lib):
    lib["describe_failure"](lambda: 1 / 0)
    with pytest.raises(RuntimeError, match="failed without raising an error"):
        lib["fail_silently"]()


def test_endless_recursion_through_native_code_is_a_recursion_error(in_child):
    assert in_child("""
        def again(): return lib["apply"](again)
        try:
            again()
        except RecursionError:
            print("caught")
    """) == ["caught"]


@pytest.mark.parametrize("code", [errno.ENOENT, errno.EACCES, errno.ETIMEDOUT, errno.EIO])
def test_a_system_error_becomes_what_python_would_raise(lib, code):
    with pytest.raises(OSError) as caught:
        lib["throw_errno"](code)
    assert caught.type is type(OSError(code, ""))


def test_a_callbacks_exception_keeps_its_context(lib):
    def callback():
        try:
            {}["inner"]
        except KeyError:
            int("x")

    try:
        raise IndexError("outer")
    except IndexError:
        with pytest.raises(ValueError) as caught:
            lib["apply"](callback)
    assert type(caught.value.__context__) is KeyError


@pytest.mark.parametrize("name", ["Error", "ModelError", "DeviceUnavailableError"])
def test_a_traceback_shows_the_public_name(name):
    assert getattr(packcall, name).__module__ == "packcall"
