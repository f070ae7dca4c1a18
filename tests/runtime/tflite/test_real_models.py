"""Public models, as their authors converted them."""

import numpy as np
import pytest
from PIL import Image

from packcall import ModelError
from packcall.runtime import tflite
from support.oracle import Oracle, assert_same, inputs_for, noise


def picture(path, info):
    image = Image.open(path).resize(info.shape[2:0:-1], Image.Resampling.LANCZOS)
    return np.asarray(image).reshape(info.shape)


@pytest.mark.parametrize(
    ("name", "image", "label"),
    [
        ("mobilenet_v2_1.0_224_quant", "cat.bmp", 286),
        ("tf2_mobilenet_v2_1.0_224_ptq", "cat.bmp", 286),
        ("mobilenet_v2_1.0_224_inat_bird_quant", "parrot.jpg", 923),
    ],
)
def test_classifiers(load, real_models, name, image, label):
    path = real_models / f"{name}.tflite"
    model = load(path)
    x = picture(real_models / image, model.inputs[0])
    (scores,) = model(x)
    assert scores.argmax() == label
    assert model.outputs[0].dequantize(scores).max() > 0.6
    assert_same([scores], Oracle(path.read_bytes())(x))


@pytest.mark.parametrize("name", ["split_concat", "kws_ref_model", "mobilenet_v1_0.25_128_quant"])
def test_noise(load, real_models, name):
    content = (real_models / f"{name}.tflite").read_bytes()
    model, oracle = load(content), Oracle(content)
    for seed in range(3):
        inputs = inputs_for(model, seed)
        assert_same(model(*inputs), oracle(*inputs))


def test_a_dynamic_batch(load, real_models):
    content = (real_models / "kws_ref_model.tflite").read_bytes()
    model = load(content)
    for batch in 3, 1, 8:
        x = noise((batch, *model.inputs[0].shape[1:]), "int8")
        assert_same(model(x), Oracle(content)(x))


def test_an_lstm_keeps_state_until_it_is_reset(dev, real_models):
    path = real_models / "keras_lstm_mnist_ptq.tflite"
    model, oracle = tflite.create(path, dev), Oracle(path.read_bytes())
    x = picture(real_models / "mnist_nine.bmp", model.inputs[0])
    (first,), (second,) = model(x), model(x)
    assert_same([first, second], oracle(x) + oracle(x))
    assert first.argmax() == 9
    assert not np.array_equal(first, second)
    model.reset_state()
    assert_same(model(x), [first])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("model_invoking_error", "needs the custom op 'fake-op-double'"),
        ("split_concat_edgetpu", "is compiled for the Edge TPU"),
    ],
)
def test_models_that_cannot_run_here(load, real_models, name, message):
    with pytest.raises(ModelError, match=f"{name}.tflite {message}"):
        load(real_models / f"{name}.tflite")
