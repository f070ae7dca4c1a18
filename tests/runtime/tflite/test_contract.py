"""Setting inputs, running and reading outputs, rightly and wrongly."""

import gc
import pickle

import numpy as np
import pytest

import packcall
from modelgen import Builder, mobilenet_v2, tiny
from packcall import ModelError
from packcall.runtime import tflite
from support.oracle import Oracle, assert_same, inputs_for, noise

X = np.array([[1, 2, 3, 4]], np.float32)
A, B = noise((2, 3), seed=1), noise((2, 3), seed=2)
TYPES = "bool int8 int16 int32 int64 uint8 uint32 uint64 float16 float32 float64 complex64"


def test_three_steps_and_one_call_agree(load, engine, dev):
    model = load(tiny.affine())
    model.set_input(0, X)
    model.invoke()
    assert model.get_output(0).device == dev
    assert_same([model.get_output(0).numpy(), model.get_input("x").numpy()], [2 * X + 1, X])
    assert_same(model(X), [2 * X + 1])
    assert type(model(X)[0]) is np.ndarray
    assert (model.engine, model.engine_note) == (engine, "")
    assert model.engine_version.split()[0] in ("ai-edge-litert", "tflite-runtime")
    assert model.load_ms > 0


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 2])
def test_a_real_network_matches_the_interpreter(load, threads):
    content = mobilenet_v2(size=32)
    model, oracle = load(content, num_threads=threads), Oracle(content, threads)
    for seed in range(2):
        inputs = inputs_for(model, seed)
        assert_same(model(*inputs), oracle(*inputs))


@pytest.mark.parametrize("dtype", TYPES.split())
def test_every_numeric_type(load, dtype):
    model, x = load(tiny.identity((2, 5), dtype)), noise((2, 5), dtype)
    assert model.inputs[0].dtype == model.outputs[0].dtype == np.dtype(dtype)
    assert_same(model(x), [x])


@pytest.mark.native  # tflite-runtime has no uint16.
def test_uint16(load):
    x = noise((2, 5), "uint16")
    assert_same(load(tiny.identity((2, 5), "uint16"))(x), [x])


def test_complex128(dev):
    x = noise((2, 5), "complex128")
    assert_same(tflite.create(tiny.identity((2, 5), "complex128"), dev)(x), [x])


@pytest.mark.parametrize("dtype", ["int4", "resource"])
def test_other_types_are_refused_at_load(load, dtype):
    with pytest.raises(ModelError, match=f"input 'x' of the model has type {dtype}"):
        load(tiny.identity((2,), dtype))


def test_ports_are_described(load):
    model = load(tiny.identity((1, 4), "int8", scale=0.5, zero_point=-3))
    assert model.inputs == (tflite.TensorInfo("x", (1, 4), np.dtype("int8"), 0.5, -3),)
    assert model.outputs[0].name == "y"
    assert repr(model) == "<Model 'x' (int8 [1, 4]) -> 'y' (int8 [1, 4])>"
    assert model.module["get_num_inputs"]() == model.module["get_num_outputs"]() == 1


@pytest.mark.parametrize("signature", [False, True])
def test_several_ports_by_index_or_name(load, signature):
    model = load(tiny.sum_and_difference(signature=signature))
    for outputs in model(A, B), model(A, b=B), model(b=B, a=A):
        assert_same(outputs, [A + B, A - B])
        assert_same([outputs["difference"], outputs[model.outputs[0].name]], [A - B, A + B])
    model.set_input("b", A)
    model.set_input(model.inputs[0].name, B)
    model.invoke()
    assert_same([model.get_output("difference"), model.get_output(np.int64(0))], [B - A, A + B])


def test_outputs_can_be_pickled_with_their_names(load):
    outputs = pickle.loads(pickle.dumps(load(tiny.sum_and_difference())(A, B)))
    assert_same([outputs["sum"]], [A + B])


def test_inputs_are_copied_and_stay_set(load):
    model, a = load(tiny.sum_and_difference()), A.copy()
    model.set_input(0, a)
    a[:] = 0
    for b in B, A, B:
        model.set_input(1, b)
        model.invoke()
        model.invoke()
        assert_same([model.get_output(1)], [A - b])


def test_outputs_belong_to_the_caller(load):
    model = load(tiny.affine())
    (first,), tensor = model(X), model.get_output(0)
    (second,) = model(-X)
    second[:] = 0
    assert_same([first, tensor, model.get_output(0)], [2 * X + 1, 2 * X + 1, 1 - 2 * X])


def test_any_layout_of_an_input(load, dev):
    model, wide = load(tiny.affine((2, 3))), noise((4, 6))
    views = [wide[::2, ::-2], np.asfortranarray(A), np.broadcast_to(np.float32(3), (2, 3))]
    for x in *views, packcall.tensor(A, dev):
        assert_same(model(x), [2 * np.ascontiguousarray(x) + 1])


def test_an_output_can_be_written_in_place(load, dev):
    model, out = load(tiny.affine()), packcall.empty((1, 4), "float32", dev)
    model(X)
    get_output = model.module["get_output"]
    get_output(0, out)
    assert_same([out], [2 * X + 1])
    with pytest.raises(ValueError, match=r"is float32 \[1, 4\], but out is float32 \[4\]"):
        get_output(0, packcall.empty(4, "float32", dev))
    with pytest.raises(TypeError, match=r"but out is int32 \[1, 4\]"):
        get_output(0, packcall.empty((1, 4), "int32", dev))


def test_map_keeps_order_and_takes_frames_lazily(load):
    model = load(tiny.sum_and_difference())
    frames = [(A * i, B) if i % 2 else {"b": B, "a": A * i} for i in range(20)]
    assert_same([each["sum"] for each in model.map(frames)], [A * i + B for i in range(20)])
    assert_same(next(model.map(iter(lambda: (A, B), None))), [A + B, A - B])


def test_a_frame_takes_the_keys_that_set_input_does(load):
    (outputs,) = load(tiny.sum_and_difference()).map([{1: B, "a": A}])
    assert_same(outputs, [A + B, A - B])


def test_map_gives_every_result_before_a_bad_frame(load):
    results = load(tiny.affine()).map([X, -X, X[0], X])
    assert_same([*next(results), *next(results)], [2 * X + 1, 1 - 2 * X])
    with pytest.raises(ValueError, match="was given float32"):
        next(results)


def test_functions_outlive_their_model_and_its_bytes(load):
    content = bytearray(tiny.affine())
    module = load(content).module
    set_input, run, get_output = module["set_input"], module["run"], module["get_output"]
    content[:] = bytes(len(content))
    del module, content
    gc.collect()
    set_input(0, X)
    run()
    assert_same([get_output(0)], [2 * X + 1])


def test_a_constant_output_and_an_unused_input(load):
    builder = Builder()
    graph = builder.graph()
    graph.input("unused", (1, 4))
    graph.op("NEG", [graph.constant(X)], [graph.output("y", (1, 4))])
    graph.also_output(graph.constant(A))
    model = load(builder.build())
    for _ in range(2):
        assert_same(model(X), [-X, A])


def test_a_model_without_inputs(load):
    builder = Builder()
    graph = builder.graph()
    graph.op("ADD", [graph.constant(X)] * 2, [graph.output("y", (1, 4))], "AddOptions")
    model = load(builder.build())
    for _ in range(2):
        assert_same(model(), [2 * X])


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        (X.astype(np.float64), TypeError, r"given float64 \[1, 4\]. Nothing is cast"),
        (X[0], ValueError, r"given float32 \[4\]. Add the batch dimension"),
        (X.T, ValueError, r"given float32 \[4, 1\]"),
        (X.tolist(), TypeError, "takes a NumPy array or a tensor"),
        (None, TypeError, "takes a NumPy array or a tensor"),
    ],
    ids=["type", "batch", "shape", "list", "none"],
)
def test_a_wrong_input_is_refused_with_what_was_expected(load, value, error, message):
    model = load(tiny.affine())
    for call in model, lambda x: model.set_input("x", x):
        with pytest.raises(error, match=r"input 'x' \(float32 \[1, 4\]\).* " + message):
            call(value)
    assert_same(model(X), [2 * X + 1])


def test_real_numbers_are_not_quantised_unasked(load):
    model = load(tiny.identity((1, 4), "uint8", scale=0.5, zero_point=10))
    with pytest.raises(
        TypeError, match=r"quantize\(\) .* -5 to 122.5, with scale 0.5 and zero point 10"
    ):
        model(X)
    (y,) = model(model.inputs[0].quantize(X))
    assert_same([model.outputs[0].dequantize(y)], [X])


@pytest.mark.parametrize("key", [2, -1, "c", "", "a\0"])
def test_a_wrong_key_lists_the_right_ones(load, key):
    model = load(tiny.sum_and_difference())
    model(A, B)
    with pytest.raises(ValueError, match=r"no input .*0: 'a' \(float32 \[2, 3\]\), 1: 'b'"):
        model.set_input(key, A)
    with pytest.raises(ValueError, match=r"no output .*0: 'sum' .* 1: 'difference'"):
        model.get_output(key)


def test_wrong_arguments_to_a_call(load):
    model = load(tiny.sum_and_difference())
    for call, error, message in [
        (lambda: model(A), TypeError, "takes 2 inputs and was given 1"),
        (lambda: model(b=B), TypeError, "input 'a' .* was not given"),
        (lambda: model(A, a=A), TypeError, "input 'a' .* was given twice"),
        (lambda: model(A, c=B), ValueError, "no input 'c'"),
        (lambda: model(A, B)["product"], KeyError, "no output 'product'"),
        (lambda: model.set_input(0.0, A), TypeError, "by its index or name"),
        (lambda: model.module["invoke"](A), TypeError, "cannot take 1 argument"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_a_path_given_to_the_class_is_sent_to_create():
    with pytest.raises(TypeError, match=r"not a str\. Load .* tflite\.create"):
        tflite.Model("model.tflite")


def test_steps_out_of_order_never_give_stale_data(load):
    model = load(tiny.sum_and_difference())
    model.set_input("a", A)
    for step in model.invoke, lambda: model.get_input("b"):
        with pytest.raises(ModelError, match=r"input 'b' .* has not been set"):
            step()
    with pytest.raises(ModelError, match="no output yet"):
        model.get_output(0)
    model(A, B)
    model.set_input("a", B)
    with pytest.raises(ModelError, match="no output yet"):
        model.get_output(0)


@pytest.mark.parametrize("bad", [X[0], X.astype(">f4")], ids=["by the model", "by the binding"])
def test_a_refused_input_does_not_leave_the_one_before_it(load, bad):
    model = load(tiny.affine())
    for refused in [
        lambda: model.set_input(0, bad),
        lambda: model(bad),
        lambda: model(misspelt=X),
        lambda: list(model.map([X, bad])),
    ]:
        model(X)
        with pytest.raises((TypeError, ValueError)):
            refused()
        with pytest.raises(ModelError, match="no output yet"):
            model.get_output(0)
        with pytest.raises(ModelError, match="has not been set"):
            model.invoke()


def test_a_failed_run_names_its_cause_and_the_next_one_works(load, dev):
    model = load(tiny.lookup())
    assert model(np.int32([1]))[0] == 20
    with pytest.raises(ModelError, match=r"the model failed to run on .* Node number 0 .GATHER"):
        model(np.int32([3]))
    with pytest.raises(ModelError, match="no output yet"):
        model.get_output(0)
    with pytest.raises(ModelError, match="failed to run"):
        model.module.time_evaluator("invoke", dev)()
    assert model(np.int32([2]))[0] == 30


def test_a_failed_run_does_not_repeat_earlier_failures(load):
    model, messages = load(tiny.lookup()), set()
    for _ in range(3):
        with pytest.raises(ModelError) as failure:
            model(np.int32([3]))
        messages.add(str(failure.value))
    assert len(messages) == 1


def test_time_evaluator_runs_on_this_threads_inputs(load, dev):
    model = load(tiny.resource_total())
    timer = model.module.time_evaluator("invoke", dev, number=4, repeat=3)
    with pytest.raises(ModelError, match="has not been set"):
        timer()
    model.set_input(0, np.float32([[1, 2]]))
    assert len(timer().results) == 3
    assert_same([model.get_output(0)], [np.float32([[13, 26]])])  # One warm-up, and 4 x 3.


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("my-op", "needs the custom op 'my-op'"),
        ("FlexErf", "FlexErf|Flex. ops"),
        ("edgetpu-custom-op", "compiled for the Edge TPU"),
    ],
)
def test_a_missing_operator_is_reported_at_load(load, name, message):
    with pytest.raises(ModelError, match=message):
        load(tiny.custom_op(name))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"engine": "fast"}, ValueError, "'auto', 'native' or 'interpreter', not 'fast'"),
        ({"engine": "auto\0x"}, ValueError, "engine cannot hold a NUL"),
        ({"runtime_target": "npu"}, ValueError, "runtime_target must be 'cpu'"),
        ({"num_threads": 0}, ValueError, "from 1 to 256, not 0"),
        ({"num_threads": 2.0}, TypeError, "num_threads must be an int"),
        ({"num_threads": True}, TypeError, "num_threads must be an int"),
        ({"signature": "main"}, ValueError, "no signature 'main'. It has none"),
        ({"shapes": [1, 4]}, TypeError, "shapes must map inputs to shapes"),
    ],
)
def test_a_wrong_option_is_refused(dev, options, error, message):
    with pytest.raises(error, match=message):
        tflite.create(tiny.affine(), dev, **options)
