"""What is read from a model's file, with no runtime."""

import numpy as np
import pytest

from modelgen import tiny
from modelgen._schema import schema
from packcall.runtime import tflite
from packcall.runtime.tflite._operators import builtin_name
from support.oracle import Interpreter


def test_signatures_and_operators():
    info = tflite.inspect(tiny.register())
    assert list(info.signatures) == ["store", "recall"]
    assert info.inputs == info.signatures["store"].inputs
    assert [each.signature_name for each in info.signatures["recall"].outputs] == ["y"]
    assert next(iter(info.operators.items())) == ("VAR_HANDLE", 3)
    assert (info.stateful, info.custom_ops, info.size) == (True, (), len(tiny.register()))


def test_a_model_that_cannot_run_can_be_described():
    (text,) = tflite.inspect(tiny.identity((-1, 2), "string")).inputs
    assert (text.dtype, text.shape, text.dynamic_axes) == ("string", (-1, 2), (0,))
    assert tflite.inspect(tiny.custom_op("mine")).custom_ops == ("mine",)


def test_what_the_edge_tpu_compiler_left_on_the_cpu(real_models):
    compiled = tflite.inspect(real_models / "mobilenet_v1_0.25_128_quant_edgetpu.tflite")
    plain = tflite.inspect(real_models / "mobilenet_v1_0.25_128_quant.tflite")
    assert (compiled.edge_tpu, compiled.cpu_operators) == (True, {})
    assert (plain.edge_tpu, plain.cpu_operators["CONV_2D"]) == (False, 15)


def test_real_models_are_described_as_the_interpreter_has_them(real_models):
    paths = sorted(real_models.glob("*.tflite"))
    assert paths
    for path in paths:
        info, interpreter = tflite.inspect(path), Interpreter(str(path))
        theirs = interpreter.get_input_details() + interpreter.get_output_details()
        assert [each[:5] for each in info.inputs + info.outputs] == [
            (port["name"], tuple(port["shape_signature"]), port["dtype"], *port["quantization"])
            for port in theirs
        ]


def test_operator_names_are_the_schemas():
    codes = {name: code for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
    assert {name: builtin_name(code) for name, code in codes.items()} == {n: n for n in codes}
    assert builtin_name(9999) == "BUILTIN_9999"


def quantised(dtype, scale=0.5, zero_point=0):
    return tflite.TensorInfo("x", (1,), np.dtype(dtype), scale, zero_point)


def test_quantising_rounds_halves_away_from_zero_and_clips():
    real = [-np.inf, -100, -0.75, -0.25, 0.2, 0.25, 1.25, 100, np.inf]
    expected = [-128, -128, 1, 2, 3, 4, 6, 127, 127]
    assert quantised("int8", zero_point=3).quantize(real).tolist() == expected


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32", "int64"])
def test_quantising_never_wraps_around(dtype):
    low, high = quantised(dtype).quantize([-1e30, 1e30]).tolist()
    assert (low, high) == (np.iinfo(dtype).min, pytest.approx(np.iinfo(dtype).max))


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16"])
def test_every_value_survives_dequantising_and_quantising(dtype):
    info, limits = quantised(dtype, 0.0123, 7), np.iinfo(dtype)
    values = np.arange(limits.min, limits.max + 1).astype(dtype)
    assert np.array_equal(info.quantize(info.dequantize(values)), values)


def test_what_cannot_be_quantised():
    with pytest.raises(ValueError, match="NaN"):
        quantised("int8").quantize([np.nan])
    with pytest.raises(ValueError, match="is not quantised"):
        quantised("float32", 0).quantize([1])
    with pytest.raises(TypeError, match="only integers"):
        quantised("int8").dequantize([0.5])


@pytest.mark.parametrize("values", [np.array([1 + 2j]), ["1"]], ids=["complex", "text"])
def test_only_real_numbers_are_quantised(values):
    with pytest.raises(TypeError, match="only real numbers"):
        quantised("int8").quantize(values)
