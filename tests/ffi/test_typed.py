"""What packcall.hpp does with the parameters and results of a typed function."""

import numpy as np
import pytest

import packcall
from support.values import same


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("bool", False),
        ("uint8", 255),
        ("uint64", 2**63 - 1),
        ("double", -0.0),
        ("string", "a\0é"),
        ("bytes", b"\0\xff" * 9),
        ("pointer", packcall.Pointer(8)),
        ("dtype", packcall.DataType("float16")),
        ("device", packcall.cpu(2)),
        ("tensor", np.eye(2)),
        ("optional", None),
        ("optional", 4),
        ("tuple", (1, "a")),
        ("map", {"a": [1, 2], "b": []}),
    ],
)
def test_each_type_goes_in_and_out(lib, name, value):
    assert same(lib[f"echo_{name}"](value), value)


def test_a_bool_does_for_an_int_and_an_int_for_a_float(lib):
    assert same([lib["add"](True, 1), lib["echo_double"](2)], [2, 2.0])


@pytest.mark.parametrize(
    ("name", "args", "error", "message"),
    [
        ("add", (1,), TypeError, "add takes 2 arguments, got 1"),
        ("apply", (), TypeError, "apply takes at least 1 argument, got 0"),
        ("add", (1, 2.0), TypeError, "add, argument 2: expected int, got float"),
        ("add", ("a", None), TypeError, "add, argument 1: expected int, got str"),
        ("apply", (3,), TypeError, "apply, argument 1: expected function, got int"),
        ("echo_bool", (1,), TypeError, "expected bool, got int"),
        ("echo_string", (b"a",), TypeError, "expected str, got bytes"),
        ("echo_module", ([],), TypeError, "expected module, got list"),
        ("echo_tuple", ((1,),), TypeError, "expected 2 items, got 1"),
        ("echo_map", ({"a": [None]},), TypeError, "argument 1: expected int, got None"),
        ("echo_uint8", (256,), OverflowError, "argument 1: expected an int from 0 to 255, got 256"),
        ("echo_uint64", (-1,), OverflowError, "got -1"),
        ("largest_uint64", (), OverflowError, f"got {2**64 - 1}"),
    ],
)
def test_a_wrong_argument_is_named(lib, name, args, error, message):
    with pytest.raises(error, match=message):
        lib[name](*args)


def test_a_closure_names_itself(lib):
    assert lib["adder"](2)(3) == 5
    with pytest.raises(TypeError, match="adder, argument 1"):
        lib["adder"](2)("3")


def test_a_number_that_is_too_large_for_a_float_is_refused(lib):
    assert lib["echo_float"](np.inf) == np.inf
    with pytest.raises(OverflowError, match="too large for a 32-bit float"):
        lib["echo_float"](1e39)


@pytest.mark.parametrize("wrong", range(3))
def test_a_tensor_knows_which_argument_it_was(lib, wrong):
    a, b, c = (np.ones(1, "int8" if index == wrong else "float32") for index in range(3))
    with pytest.raises(TypeError, match=f"firsts, argument {wrong + 1}: expected .* float32"):
        lib["firsts"](a, b, [c])


def test_an_exported_lambda_keeps_its_state(lib):
    assert lib["next_ticket"]() + 1 == lib["next_ticket"]()
