import pytest

import packcall


@pytest.fixture
def name(request):
    name = f"tests.{request.node.name}"
    yield name
    if name in packcall.list_global_func_names():
        packcall.remove_global_func(name)


def test_python_finds_what_a_library_registered(lib):
    assert packcall.get_global_func("testing.add")(1, 2) == 3


def test_the_decorator_returns_the_function_unchanged(name):
    @packcall.register_func(name)
    def subtract(a, b=1):
        return a - b

    assert subtract(a=3) == packcall.get_global_func(name)(5, 3) == 2
    assert packcall.list_global_func_names() == sorted({name, *packcall.list_global_func_names()})


def test_a_name_is_replaced_only_on_request(name):
    packcall.register_func(name, lambda: "old")
    old = packcall.get_global_func(name)
    with pytest.raises(ValueError, match="already registered"):
        packcall.register_func(name, lambda: "new")
    packcall.register_func(name, lambda: "new", override=True)
    assert (old(), packcall.get_global_func(name)()) == ("old", "new")


def test_a_missing_name_suggests_the_nearest(lib):
    assert packcall.get_global_func("testing.ad", allow_missing=True) is None
    with pytest.raises(ValueError, match=r"Did you mean 'testing\.add'"):
        packcall.get_global_func("testing.ad")
    with pytest.raises(ValueError, match="no global function"):
        packcall.remove_global_func("never.registered")


@pytest.mark.parametrize(
    ("args", "error"),
    [((b"name", print), TypeError), (("a\0b", print), ValueError), (("a", 1), TypeError)],
)
def test_a_wrong_registration_is_refused(args, error):
    with pytest.raises(error):
        packcall.register_func(*args)
