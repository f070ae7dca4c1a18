import collections
import ctypes
import enum
import functools
import sys

import numpy as np
import pytest
from hypothesis import given

import packcall
from support.values import same, values


@given(values)
def test_a_value_survives_native_code(lib, value):
    assert same(lib["echo"](value), value)


@given(values)
def test_a_value_survives_a_callback_on_another_thread(lib, value):
    seen = []
    result = lib["apply_in_thread"](lambda item: seen.append(item) or item, value)
    assert same(seen, [value])
    assert same(result, value)


Colour = enum.IntEnum("Colour", "RED")
Point = collections.namedtuple("Point", "x y")


@pytest.mark.parametrize(
    ("sent", "received"),
    [
        (np.int8(-3), -3),
        (np.uint64(2**63 - 1), 2**63 - 1),
        (np.float32(0.5), 0.5),
        (np.float64(0.1), 0.1),
        (np.bool_(True), True),
        (np.str_("a\0"), "a\0"),
        (np.bytes_(b"a"), b"a"),
        (bytearray(b"a\0"), b"a\0"),
        ("\ud800 alone", "\ud800 alone"),
        (Colour.RED, 1),
        (Point(1, 2), (1, 2)),
        (collections.OrderedDict(b=1, a=2), {"b": 1, "a": 2}),
        (np.dtype("int16"), packcall.DataType("int16")),
        (np.float32, packcall.DataType("float32")),
        (packcall.device("opencl", 3), packcall.device("opencl", 3)),
        (packcall.Pointer(2**64 - 1), packcall.Pointer(2**64 - 1)),
        (ctypes.c_void_p(16), packcall.Pointer(16)),
    ],
    ids=ascii,
)
def test_a_value_arrives_as_its_plain_type(lib, sent, received):
    assert same(lib["echo"](sent), received)


@pytest.mark.parametrize("number", [2**63, -(2**63) - 1, 10**40, np.uint64(2**63), [2**64]])
def test_an_int_that_does_not_fit_is_refused(lib, number):
    with pytest.raises(OverflowError, match="64 bits"):
        lib["echo"](number)
    with pytest.raises(OverflowError, match="64 bits"):
        lib["apply"](lambda: number)


@pytest.mark.parametrize("thing", [object(), {1, 2}, 1j, np.complex64(1j), range(3), ValueError()])
def test_any_other_object_comes_back_as_itself(lib, thing):
    assert lib["type_of"](thing) == "Python object"
    assert lib["echo"]([thing])[0] is thing


def test_functions_and_modules_are_values(lib):
    assert lib["echo"](lib) == lib
    assert lib["echo"](lib)["add"](1, 2) == 3
    for function in (lib["add"], lambda a, b: a + b, functools.partial(int.__add__)):
        assert isinstance(lib["echo"](function), packcall.Function)
        assert lib["echo"](function)(1, 2) == 3


def test_containers_nest_64_deep_and_no_further(lib):
    nested = functools.reduce(lambda inner, _: [inner], range(63), [])
    assert lib["echo"](nested) == nested
    with pytest.raises(ValueError, match="more than 64 deep"):
        lib["echo"]([nested])


def test_a_cycle_is_refused_but_sharing_is_not(lib):
    shared = [1]
    assert lib["echo"]([shared, shared]) == [[1], [1]]
    shared.append({"again": shared})
    with pytest.raises(ValueError, match="contains itself"):
        lib["echo"](shared)


@pytest.mark.parametrize("count", [0, 16, 17, 100_000])
def test_a_call_takes_any_number_of_arguments(lib, count):
    assert lib["count"](*["more than seven bytes"] * count) == count


def test_keywords_are_refused(lib):
    with pytest.raises(TypeError, match="keyword"):
        lib["add"](1, b=2)


def test_text_that_is_not_utf8_is_an_error(lib):
    with pytest.raises(UnicodeDecodeError):
        lib["as_text"](b"\xff" * 20)


def test_a_callback_may_keep_arguments_that_were_views(lib):
    kept = []
    lib["lend_views"](lambda *args: kept.extend(args))
    assert same(kept, [np.int32([1, 2, 3]), "more than seven bytes", b"more than seven bytes"])
    assert not np.asarray(kept[0]).flags.writeable


def test_a_typed_ctypes_pointer_is_a_pointer(lib):
    number = ctypes.c_int()
    assert lib["echo"](ctypes.pointer(number)) == packcall.Pointer(ctypes.addressof(number))


def test_a_handle_cannot_be_made_empty(lib):
    for cls in map(type, (lib, lib["add"], packcall.empty(1))):
        with pytest.raises(TypeError, match="only packcall can create"):
            cls.__new__(cls)


def test_large_bytes_cross_and_come_back_without_a_copy(lib):
    data = bytes(1 << 20)
    references = sys.getrefcount(data)
    assert lib["apply"](lambda seen: seen is data, data)
    assert sys.getrefcount(data) == references
