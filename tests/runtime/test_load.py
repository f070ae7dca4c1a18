"""What is the same for every format: loading, advice on inputs, and the public classes."""

import re
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from modelgen import tiny
from packcall import ModelError, runtime
from packcall.runtime import tflite
from packcall.runtime.tflite import _runtime

pytestmark = pytest.mark.one_binding

ROOT = Path(__file__).parents[2]
PIXELS = np.uint8([[0, 127, 128, 255]])


def refusal(model, value):
    with pytest.raises(TypeError) as caught:
        model(value)
    return str(caught.value)


def test_load_takes_the_commands_flags():
    model = runtime.load(tiny.calculator((-1,)), threads=2, signature="negate", shapes={0: [3]})
    assert type(model) is tflite.Model
    assert model(np.float32([1, 2, 3]))["negated"].tolist() == [-1, -2, -3]
    assert runtime.inspect(tiny.calculator()) == tflite.inspect(tiny.calculator())


def test_the_advice_on_pixels_for_an_int8_model_loses_nothing():
    model = runtime.load(tiny.identity((1, 4), "int8", scale=1 / 255, zero_point=-128))
    image = Image.fromarray(PIXELS)
    assert "numpy.asarray(x)" in refusal(model, image)
    said = refusal(model, np.asarray(image))
    (advice,) = re.findall(r"use (.*), which", said)
    (y,) = model(eval(advice, {"x": PIXELS}))
    np.testing.assert_allclose(model.outputs[0].dequantize(y), PIXELS / 255, atol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "scale", "given", "advice"),
    [
        ("int8", 0.5, "float32", "quantize() real values from -64 to 63.5"),
        (
            "uint8",
            0.5,
            "int64",
            "from 0 to 127.5, with scale 0.5 and zero point 0. Values that are",
        ),
        ("int16", 0.5, "uint8", "scale them as in the model's training"),
        ("float32", 0, "uint8", "scale them as in the model's training"),
        ("uint8", 0, "float32", "if the values are whole numbers in that type's range"),
        ("float32", 0, "float64", "use .astype('float32')."),
    ],
)
def test_the_advice_on_a_type_says_when_it_holds(dtype, scale, given, advice):
    model = runtime.load(tiny.identity((1, 4), dtype, scale))
    assert advice in refusal(model, PIXELS.astype(given))


def test_quantize_warns_when_it_clips_most_values():
    (port,) = runtime.inspect(tiny.identity((1, 4), "int8", scale=1 / 128)).inputs
    with pytest.warns(
        RuntimeWarning, match="clipped 75% .* -1 to 0.992188, and these span 0 to 255"
    ):
        port.quantize(PIXELS)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert port.quantize([1, 1, 1, 9]).tolist() == [127] * 4


def test_a_fresh_install_gets_a_litert_that_the_native_engine_knows():
    (bound,) = re.findall(r'"ai-edge-litert<=([\d.]+);', (ROOT / "pyproject.toml").read_text())
    source = (ROOT / "runtime/tflite/core/litert.c").read_text()
    (newest,) = re.findall(r'tested_versions\[\] = .*"([\d.]+)"};', source)
    assert bound == newest == _runtime.NEWEST_LITERT


def test_a_python_with_no_litert_is_told_to_use_a_board(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "version_info", (3, 15, 0))
        with pytest.raises(ModelError, match=r"no wheel for Python 3\.15\. Run models on a board"):
            _runtime.load(("no_such_runtime",))
