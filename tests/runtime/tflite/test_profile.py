"""Time per operator."""

import numpy as np
import pytest

from modelgen import mobilenet_v2, tiny
from packcall import ModelError, runtime
from packcall.runtime import tflite
from support.oracle import assert_same, inputs_for


def ready(content, dev, **options):
    model = tflite.create(content, dev, **options)
    model(*inputs_for(model))
    return model


@pytest.mark.slow
@pytest.mark.native
def test_the_profiler_sees_inside_xnnpack(dev):
    model = ready(mobilenet_v2(size=64), dev)
    profile = model.profile(runs=60, max_secs=0)
    assert profile.runs == 60
    assert {"Convolution", "Fully Connected"} & {each.type for each in profile.types}
    assert list(profile.types) == sorted(profile.types, key=lambda each: -each.mean_ms)
    assert {each.type: each.count for each in profile.types}["Depthwise Convolution"] == 17
    assert [each.index for each in profile.operators] == list(range(len(profile.operators)))
    for parts in profile.operators, profile.types:
        assert sum(each.share for each in parts) == pytest.approx(1)
        assert sum(each.mean_ms for each in parts) == pytest.approx(profile.total_ms)
    assert len(model.profile(runs=1).operators) == len(profile.operators)


@pytest.mark.native
def test_an_operator_outside_xnnpack(dev):
    model = tflite.create(tiny.lookup(), dev)
    model.set_input(0, np.int32([1]))
    assert [(op.type, op.delegated) for op in model.profile().operators] == [("GATHER", False)]
    model.set_input(0, np.int32([7]))
    with pytest.raises(ModelError, match="failed to run"):
        model.profile()


@pytest.mark.native
def test_profiling_leaves_the_state_alone(dev):
    model = ready(tiny.resource_total(), dev)
    model.profile(runs=3)
    (x,) = inputs_for(model)
    assert_same([model.get_output(0), *model(x)], [x, x + x])


@pytest.mark.native
def test_profiling_stops_at_its_time_limit(dev):
    assert 1 <= ready(tiny.affine(), dev).profile(runs=10**9, max_secs=0.01).runs < 10**9


@pytest.mark.native
def test_profiling_needs_inputs_and_runs(dev):
    with pytest.raises(ModelError, match="has not been set"):
        tflite.create(tiny.affine(), dev).profile()
    with pytest.raises(ValueError, match="runs must be 1 or more"):
        ready(tiny.affine(), dev).profile(runs=0)


def test_the_interpreter_engine_says_why_it_cannot_profile(dev):
    with pytest.raises(ModelError, match="but the interpreter engine was asked for"):
        ready(tiny.affine(), dev, engine="interpreter").profile()
    with pytest.raises(ModelError, match=r"needs the native engine, but .* only during a run"):
        ready(tiny.nonzero(), dev).profile()


@pytest.mark.native
def test_xnnpack_can_be_turned_off():
    for xnnpack in True, False:
        model = runtime.load(tiny.affine(), xnnpack=xnnpack)
        model.set_input(0, np.ones((1, 4), np.float32))
        assert any(each.delegated for each in model.profile(1).operators) == xnnpack
