"""ONNX models, against ONNX Runtime's own Python interface."""

import contextlib
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import packcall
from modelgen import Builder
from packcall import ModelError, runtime
from support import formats
from support.formats import PICTURES, quantised

pytestmark = [pytest.mark.slow, pytest.mark.one_binding]
models = formats.onnx_models()
node, port = models.node, models.port
RNG = np.random.default_rng(0)


def peer(model, threads=1):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(model, options)


def images(batch=1):
    return RNG.uniform(-1, 1, (batch, 3, 8, 8)).astype("float32")


@pytest.mark.parametrize("threads", [1, 2])
def test_outputs_equal_the_runtimes_own_bit_for_bit(dev, threads):
    content = models.convnet()
    model, session = runtime.load(content, dev, threads=threads), peer(content, threads)
    assert (model.engine, model.placement) == ("onnxruntime", None)
    assert (model.inputs[0].dynamic_axes, model.outputs[0].shape) == ((0,), (1, 3))
    for x in map(images, (1, 5, 2)):
        (expected,) = session.run(None, {"image": x})
        assert model(image=x)["scores"].tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "int64", "float16", "float64"])
def test_each_type_passes_and_none_is_cast(dtype):
    ports = [[port(name, [], dtype)] for name in "xy"]
    model = runtime.load(models.model([node("Identity", ["x"], ["y"])], *ports))
    (y,) = model(np.ones((), dtype))
    assert (y.dtype, y.shape, y) == (dtype, (), 1)
    with pytest.raises(TypeError, match="Nothing is cast"):
        model(np.ones((), "float32"))


def test_strings(dev):
    nodes = [node("Concat", ["x", "x"], ["y"], axis=0)]
    model = runtime.load(models.model(nodes, *([port(x, [None], "O")] for x in "xy")), dev)
    assert model(["é", "a\0b", ""])[0].tolist() == ["é".encode(), b"a\0b", b""] * 2


def test_shapes_that_only_inputs_or_a_run_can_tell():
    nodes = [node("NonZero", ["x"], ["y"])]
    content = models.model(nodes, [port("x", ["?", "?"])], [port("y", [2, "?"], "int64")])
    model = runtime.load(content)
    for x in np.eye(2, 3, dtype="float32"), np.zeros((0, 1), "float32"):
        np.testing.assert_array_equal(model(x)[0], np.nonzero(x))
    assert runtime.load(content, shapes={"x": (4, 5)}).inputs[0].shape == (4, 5)


def test_named_sizes_and_properties_are_read_from_the_file():
    shapes = {"a": ["batch", "sequence", 4], "b": ["?", None, "sequence"], "c": [1, None]}
    inputs = [port("w", ["n"]), *(port(*each) for each in shapes.items())]
    stated = {"task": "pose", "imgsz": "[640, 480]", "note": "é"}
    parts = [node("Sum", [*"wabc"], ["y"])], inputs, [port("y", ["batch"])], {"w": np.ones(4, "f")}
    content = models.model(*parts, **stated)
    names = {"a": ("batch", "sequence", ""), "b": ("", "", "sequence")}
    assert runtime.inspect(content).dimension_names == names
    assert runtime._formats.format_of(content).metadata(content).properties == stated


def test_weights_that_are_listed_as_inputs_are_not_asked_for():
    ports = [port("w", [2]), port("x", [2])], [port("y", [2])]
    content = models.model([node("Add", ["x", "w"], ["y"])], *ports, {"w": np.ones(2, "float32")})
    assert runtime.load(content)(np.ones(2, "float32"))[0].tolist() == [2, 2]


def test_each_thread_has_its_own_state(dev):
    model = runtime.load(models.affine(), dev)

    def wrong(thread):
        for x in (np.full((1, 4), thread * 1000 + i, "float32") for i in range(100)):
            model.set_input(0, x)
            model.invoke()
            yield not np.array_equal(model.get_output(0).numpy(), 2 * x + 1)

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(lambda thread: sum(wrong(thread)), range(8))) == 0


def test_idle_threads_leave_the_cores_to_another_model(tmp_path):
    (tmp_path / "m.onnx").write_bytes(models.convnet(size=56, channels=32))
    assert formats.idle_cpu_ms(tmp_path / "m.onnx") < 3


def test_cxx_threads_share_a_model_with_external_weights(threads_program, tmp_path):
    import onnxruntime

    models.save_with_external_weights(models.affine((64, 4)), tmp_path / "m.onnx", "m.data")
    (library,) = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*")
    environment = {**os.environ, "PACKCALL_ONNXRUNTIME_LIBRARY": str(library)}
    printed = subprocess.check_output([threads_program, tmp_path / "m.onnx"], env=environment)
    assert printed == b"0 wrong of 100000\n"


@pytest.mark.parametrize("location", ["weights.bin", None])
def test_external_weights_reach_the_board(dev, tmp_path, location):
    models.save_with_external_weights(models.convnet(), path := tmp_path / "m.onnx", location)
    x = images()
    expected = runtime.load(models.convnet())(x)[0]
    np.testing.assert_array_equal(runtime.load(path, dev)(x)[0], expected)
    with pytest.raises(ModelError, match="load it by its path"):
        runtime.load(path.read_bytes(), dev)
    (tmp_path / (location or "w1")).unlink()
    with pytest.raises(ModelError, match=f"in {location or 'w1'}, which is not beside it"):
        runtime.load(path, dev)


@pytest.mark.parametrize("location", [b"../secrets", b"/a/secrets", b"a/../../bc"])
def test_weights_outside_the_models_folder_are_never_read(tmp_path, location):
    models.save_with_external_weights(models.affine(), path := tmp_path / "m.onnx", "0123456789")
    path.write_bytes(path.read_bytes().replace(b"0123456789", location))
    with pytest.raises(ModelError, match="not inside its folder"):
        runtime.load(path)


def test_a_truncated_file_of_weights_is_named(dev, tmp_path):
    models.save_with_external_weights(models.affine(), path := tmp_path / "m.onnx", "m.data")
    (tmp_path / "m.data").write_bytes(bytes(7))
    with pytest.raises(ModelError, match=r"needs 8 bytes of weights from 'm\.data', which has 7"):
        runtime.load(path, dev)


def test_a_location_counts_only_for_a_tensor_that_is_marked_as_external():
    import onnx

    model = onnx.load_model_from_string(models.affine((1,)))
    model.graph.initializer[0].external_data.add(key="location", value="gone")
    assert runtime.load(model.SerializeToString())(np.float32([3]))[0] == 7


def test_external_weights_of_a_branch_are_refused_with_a_remedy(tmp_path, monkeypatch):
    import onnx

    branch = onnx.load_model_from_string(models.affine((1,))).graph
    branch.ClearField("input")
    nodes = [node("If", ["c"], ["z"], then_branch=branch, else_branch=branch)]
    content = models.model(nodes, [port("c", [], "bool"), port("x", [1])], [port("z", [1])])
    models.save_with_external_weights(content, path := tmp_path / "m.onnx", "m.data")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ModelError, match="weights of a branch or a loop in another file"):
        runtime.load(path)
    onnx.save(onnx.load(path), "whole.onnx")
    assert runtime.load("whole.onnx")(np.array(True), np.float32([3]))[0] == 7


def test_new_weights_make_a_new_cell_of_a_sweep(tmp_path, session):
    models.save_with_external_weights(models.affine(), path := tmp_path / "m.onnx", "m.data")
    (before,) = packcall.sweep([path], runs=1)
    assert before.model == packcall.inspect(path).model
    (tmp_path / "m.data").write_bytes(bytes(8))
    (after,) = packcall.sweep([path], runs=1)
    assert (after.model.format, after.cell.id == before.cell.id) == ("onnx", False)


def test_a_dask_job_takes_the_weights_along(tmp_path):
    from packcall._sweep import _dask

    models.save_with_external_weights(models.affine(), path := tmp_path / "m.onnx", "m.data")
    assert _dask._contents(path) == {each.name: each.read_bytes() for each in tmp_path.iterdir()}


def test_every_cut_of_a_file_is_refused_and_no_damage_crashes():
    content = models.convnet(channels=1)
    for size in range(len(content)):
        with pytest.raises(ModelError):
            runtime.inspect(content[:size])
    for at in range(len(content)):
        with contextlib.suppress(ModelError):
            runtime.inspect(content[:at] + b"\xff" + content[at + 1 :])


def test_what_cannot_run_is_refused_with_its_cause():
    ports = [port("x", [1])], [port("y", [1])]
    custom = models.model([node("Mystery", ["x"], ["y"], domain="acme")], *ports)
    assert runtime.inspect(custom).custom_ops == ("acme.Mystery",)
    with pytest.raises(ModelError, match=r"cannot be loaded on onnxruntime .*Mystery"):
        runtime.load(custom)
    with pytest.raises(ModelError, match="runs on the targets cpu and gpu"):
        runtime.load(models.affine(), target="edge_tpu")
    with pytest.raises(ValueError, match="no XNNPACK"):
        runtime.load(models.affine(), xnnpack=False)
    with pytest.raises(packcall.DeviceUnavailableError, match="the provider Abacus"):
        runtime.load(models.affine(), delegate="Abacus")


def test_a_failed_run_leaves_no_output():
    ports = [port("i", [1], "int64")], [port("y", [1])]
    content = models.model([node("Gather", ["w", "i"], ["y"])], *ports, {"w": np.ones(2, "f")})
    model = runtime.load(content)
    model(np.array([1]))
    with pytest.raises(ModelError, match=r"failed to run.*out of data bounds"):
        model(np.array([7]))
    with pytest.raises(ModelError, match="no output yet"):
        model.get_output(0)


def test_telemetry_is_off_before_the_library_starts(tmp_path, build_library):
    (tmp_path / "m.onnx").write_bytes(models.affine())
    # This stands in for the library, so that nothing could be sent if the test failed.
    (source := tmp_path / "witness.c").write_text(
        "#include <stdio.h>\n#include <stdlib.h>\n"
        "__attribute__((constructor)) static void tell(void) "
        '{ printf("[%s]", getenv("ORT_DISABLE_TELEMETRY")); }\n'
    )
    code = """
        import contextlib, sys, packcall.runtime
        with contextlib.suppress(packcall.ModelError):
            packcall.runtime.load(sys.argv[1])
    """
    witness = {"PACKCALL_ONNXRUNTIME_LIBRARY": str(build_library(source))}
    for given in None, "0":
        printed = formats.python(code, tmp_path / "m.onnx", ORT_DISABLE_TELEMETRY=given, **witness)
        assert printed == "[1]"


def test_a_profile_names_the_layers(session):
    result = packcall.bench(models.convnet(32), on=session, runs=5, profile=True)
    assert (result.model.format, result.profile.runs) == ("onnx", 5)
    convolutions = [each for each in result.profile.operators if "Conv" in each.type]
    assert [each.name for each in convolutions] == ["conv0", "conv1"]
    assert all(each.mean_ms > 0 for each in convolutions)


def test_inner_tensors_and_their_work(dev):
    x = images()
    outputs = runtime.load(models.convnet(), dev, extra_outputs=["conv0", "relu0"])(x)
    np.testing.assert_array_equal(outputs["relu0"], np.maximum(outputs["conv0"], 0))
    graph = runtime._formats.graph(runtime._formats.read(models.convnet()))
    assert [each.macs for each in graph.layers if each.macs] == [512 * 27, 512 * 72, 24]
    assert graph.weights == {"float32": 8 * 27 + 8 * 72 + 24}


def test_compare_finds_the_layer_that_differs(session):
    import onnx

    changed = onnx.load_model_from_string(models.convnet())
    changed.graph.initializer[1].raw_data = changed.graph.initializer[1].raw_data[4:] + bytes(4)
    pair = models.convnet(), changed.SerializeToString()
    assert packcall.compare_outputs(*pair, on=session, layers=True).worst_layer == "conv1"


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_quantisers_layers_are_compared_with_what_they_stand_for(session, tmp_path, form):
    def compared(spoilt):
        pair = models.residual(), quantised(models.residual(spoilt), form, tmp_path)
        return packcall.compare_outputs(*pair, *PICTURES, on=session, layers=True)

    healthy = compared(None)
    names = ["relu0", "pooled", "conv1", "relu1", "conv2", "y"]
    assert [each.name for each in healthy.layers] == names
    assert all(25 < each.sqnr_db < 60 for each in healthy.layers)
    assert healthy.worst_layer not in ("pooled", "y")  # These two only move values.
    assert [compared(i).worst_layer for i in range(3)] == ["relu0", "conv1", "conv2"]


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_quantised_model_has_the_same_work_and_its_profile_names_it(session, tmp_path, form):
    content = quantised(models.residual(), form, tmp_path)
    assert packcall.inspect(content).macs == 81 * (64 + 16 + 16)
    profile = packcall.bench(content, on=session, runs=2, profile=True).profile
    assert [x.macs for x in profile.operators if "Conv" in x.type] == [81 * 64, 81 * 16, 81 * 16]


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_scales_and_zero_points_are_not_parameters(tmp_path, form):
    assert packcall.inspect(quantised(models.residual(), form, tmp_path)).weights == {"uint8": 243}


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_each_weight_that_is_packed_into_a_byte_is_a_parameter(bits):
    """The 40 weights of each of 3 columns fill three blocks of 16, with padding."""
    weights = {
        "w": np.zeros((3, 3, 2 * bits), "uint8"),
        "scales": np.ones(9, "float32"),
        "zeros": np.zeros((3, -(-3 * bits // 8)), "uint8"),
        "bias": np.ones(3, "float32"),
    }
    layout = {"K": 40, "N": 3, "bits": bits, "block_size": 16, "domain": "com.microsoft"}
    nodes = [
        node("MatMulNBits", ["x", "w", "scales", "zeros", "", "bias"], ["product"], **layout),
        node("Relu", ["product"], ["y"]),
    ]
    content = models.model(nodes, [port("x", [2, 40])], [port("y", [2, 3])], weights)
    found = packcall.inspect(content)
    assert (found.weights, found.macs) == ({f"int{bits}": 120, "float32": 3}, 240)


def test_weights_of_a_four_bit_type_are_counted_by_their_shape():
    import ml_dtypes

    weights = {"w": np.ones((4, 6), ml_dtypes.int4), "scale": np.ones(6, "float32")}
    nodes = [
        node("DequantizeLinear", ["w", "scale"], ["real"]),
        node("MatMul", ["x", "real"], ["y"]),
    ]
    content = models.model(nodes, [port("x", [1, 4])], [port("y", [1, 6])], weights)
    assert packcall.inspect(content).weights == {"int4": 24}


def test_what_a_kept_activation_would_cut_off_is_no_error(session, tmp_path):
    options = {"QDQKeepRemovableActivations": True}
    pair = models.residual(), quantised(models.residual(), "QDQ", tmp_path, extra_options=options)
    for a, b in pair, pair[::-1]:
        layers = packcall.compare_outputs(a, b, *PICTURES, on=session, layers=True).layers
        assert [each.sqnr_db > 25 for each in layers] == [True] * 6


def test_onnx_runtimes_own_quantize_operators_are_understood(session, tmp_path):
    options = {"UseQDQContribOps": True}
    pair = models.residual(), quantised(models.residual(), "QDQ", tmp_path, extra_options=options)
    assert packcall.inspect(pair[1]).macs == packcall.inspect(pair[0]).macs
    layers = packcall.compare_outputs(*pair, *PICTURES, on=session, layers=True).layers
    assert [each.sqnr_db > 25 for each in layers] == [True] * 6


@pytest.mark.parametrize("hidden", [-np.inf, np.finfo("float32").min])
def test_an_attention_mask_is_neither_signal_nor_noise(session, hidden):
    def model(factor):
        nodes = [
            node("Mul", ["x", "factor"], ["scores"]),
            node("Add", ["scores", "mask"], ["masked"]),
            node("Softmax", ["masked"], ["y"]),
        ]
        weights = {"factor": np.float32(factor), "mask": np.float32([0, 0, hidden])}
        return models.model(nodes, [port("x", [1, 3])], [port("y", [1, 3])], weights)

    found = packcall.compare_outputs(model(1), model(1.1), on=session, layers=True)
    assert [round(each.sqnr_db) for each in found.layers[:2]] == [20, 20]
    assert found.worst_layer == "scores"


def test_work_that_is_partly_unknown_has_no_total():
    nodes = [node("MatMul", [x, "w"], [y]) for x, y in ("ac", "bd")]
    inputs, outputs = ([port(x, [1, 2]), port(y, [1, "n", 2])] for x, y in ("ab", "cd"))
    content = models.model(nodes, inputs, outputs, {"w": np.ones((2, 2), "float32")})
    assert packcall.inspect(content).macs is None


def test_a_dynamically_quantised_model_has_a_quantised_models_tolerance(session, tmp_path):
    def tolerance(other):
        found = packcall.compare_outputs(models.residual(), other, *PICTURES, on=session)
        return found.outputs[0].tolerance

    twin = quantised(models.residual(), "dynamic", tmp_path)
    assert tolerance(twin) == pytest.approx(5 * tolerance(models.residual()))


def test_a_layer_and_its_activation_pair_with_a_fused_layer_of_another_name(session):
    nodes = [node(*each) for each in zip(["Identity", "Relu", "Neg", "Exp"], "xabc", "abcd")]
    apart = models.model(nodes, [port("x", [1, 9])], [port("d", [1, 9])])
    nodes = [
        node("Max", ["x", "zero"], ["p"]),
        node("Neg", ["p"], ["q"]),
        node("Exp", ["q"], ["r"]),
    ]
    fused = models.model(nodes, [port("x", [1, 9])], [port("r", [1, 9])], {"zero": np.float32(0)})
    layers = packcall.compare_outputs(apart, fused, on=session, layers=True).layers
    assert [x.name + x.name_b for x in layers] == ["bp", "cq", "dr"]


def test_a_named_size_is_set_once_for_all_inputs(session):
    inputs = [port(name, ["batch", "length"]) for name in "abc"]
    content = models.model([node("Sum", [*"abc"], ["y"])], inputs, [port("y", [1, "length"])])
    with pytest.raises(ValueError, match=r"with --shape length=SIZE\."):
        packcall.bench(content, on=session)
    timed = packcall.bench(content, shape="length=5", runs=1, on=session)
    assert [tuple(each.shape) for each in timed.inputs] == [(1, 5)] * 3
    with pytest.raises(ValueError, match="with --shape a=1,SIZE --shape c=1,SIZE,"):
        packcall.run(content, "zeros", np.ones((1, 2), "float32"), "zeros", on=session)


@pytest.mark.parametrize("name", ["scaled", "renamed"])
def test_layers_of_unknown_rank_are_compared(session, name):
    def model(factor, second="scaled"):
        nodes = [
            node("Relu", ["x"], ["positive"]),
            node("Squeeze", ["positive"], ["squeezed"]),  # The rank depends on the input's size.
            node("Mul", ["squeezed", "factor"], [second]),
            node("Neg", [second], ["y"]),
        ]
        ports = [port("x", (1, "length"))], [port("y", ["length"])]
        return models.model(nodes, *ports, {"factor": np.float32(factor)})

    x = np.float32([[1, 2, 3]])
    found = packcall.compare_outputs(model(1), model(2, name), x, on=session, layers=True)
    assert [each.name for each in found.layers] == ["positive", "squeezed", "scaled", "y"]
    assert found.worst_layer == "scaled"


def test_a_conversion_is_checked_across_layouts(tmp_path, session):
    (tmp_path / "photos").mkdir()
    for number in range(3):
        pixels = RNG.integers(0, 256, (8, 8, 3), "uint8") // np.uint8([1, 2, 4])
        Image.fromarray(pixels).save(tmp_path / f"photos/{number}.png")
    graph = (channels_last := Builder()).graph()
    ports = graph.input("image", (1, 8, 8, 3), "float32"), graph.output("mean", (1, 3), "float32")
    graph.op("MEAN", [ports[0], graph.constant(np.int32([1, 2]))], [ports[1]], "ReducerOptions")
    pair = models.mean_colour(), channels_last.build()
    assert packcall.compare_outputs(*pair, tmp_path / "photos", on=session, tolerance=1e-5)


@pytest.mark.parametrize("more", [{}, {"task": "classify"}])
def test_class_names_come_from_the_models_metadata(session, more):
    content = models.convnet(names="{0: 'ant', 1: 'bee', 2: 'cat'}", **more)
    assert packcall.inspect(content).labels[0].count == 3
    assert "bee" in str(packcall.run(content, images(), on=session))
