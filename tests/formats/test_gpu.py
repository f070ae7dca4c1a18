"""Each runtime's own GPU path. A worker holds each driver.

The drivers run in software, unless PACKCALL_TEST_GPU=1 asks for this machine's own GPU.
"""

import json
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import packcall
from modelgen import Builder, tiny
from packcall import DeviceUnavailableError, ModelError, rpc, runtime
from support import formats

pytestmark = [pytest.mark.slow, pytest.mark.one_binding]

RNG = np.random.default_rng(0)
IN_SOFTWARE = not os.environ.get("PACKCALL_TEST_GPU")
software_only = pytest.mark.skipif(not IN_SOFTWARE, reason="depends on what a software driver does")


@pytest.fixture(scope="module")
def environment():
    vulkan = formats.vulkan_environment() if IN_SOFTWARE else {}
    return {**vulkan, **formats.opencl_environment()}


@pytest.fixture(params=["tflite", "onnx", "tvm"])
def pair(request):
    """A model for the GPU, and the same for the CPU."""
    if request.param == "tvm":
        relax = request.getfixturevalue("relax")
        return relax / "opencl.so", relax / "dense.so"
    if request.param == "tflite":
        return (tiny.affine((1, 2, 2, 4)),) * 2
    pytest.importorskip("onnxruntime_ep_webgpu", reason="needs onnxruntime-ep-webgpu")
    return (formats.onnx_models().affine(),) * 2


def test_outputs_match_the_cpus_from_several_threads(pair, session):
    model, reference = runtime.load(pair[0], session.cpu(0), target="gpu"), pair[1]
    reference = runtime.load(reference, session.cpu(0))
    cases = [[RNG.uniform(-1, 1, x.shape).astype("f") for x in model.inputs] for _ in range(24)]
    with ThreadPoolExecutor(3) as pool:
        for case, outputs in zip(cases, pool.map(lambda case: model(*case), cases)):
            np.testing.assert_allclose(outputs, reference(*case), atol=1e-5)


def test_a_product_of_float32_matrices_is_as_exact_as_float32(session):
    """With TF32, which is CUDA's own default, the error is a hundred times this limit."""
    models = formats.onnx_models()
    a, b, y = (models.port(name, [256, 256]) for name in "aby")
    content = models.model([models.node("MatMul", ["a", "b"], ["y"])], [a, b], [y])
    left, right = RNG.uniform(-1, 1, (2, 256, 256)).astype("float32")
    (product,) = runtime.load(content, session.cpu(0), target="gpu")(left, right)
    np.testing.assert_allclose(product, left.astype("float64") @ right, atol=5e-5)


def test_a_result_names_the_device_and_says_whether_it_is_software(pair, session):
    result = packcall.bench(pair[0], on=session, target="gpu:0", runs=3)
    placed = result.to_dict()["placement"]
    assert (placed["target"], placed["precision"]) == ("gpu:0", "float32")
    assert (bool(placed["delegated_operators"]), placed["cpu_operators"]) == (True, {})
    kind = "software GPU" if IN_SOFTWARE else "GPU"
    assert f"on the {kind} {placed['device_name']}, in float32" in str(result.placement)
    warned = any("software GPU" in each for each in result.warnings)
    assert placed["software"] == warned == IN_SOFTWARE


def test_a_gpu_that_is_not_there_is_an_error(pair, session):
    with pytest.raises(DeviceUnavailableError, match=r"there is no gpu:5\. \w+ has gpu:0"):
        runtime.load(pair[0], session.cpu(0), target="gpu:5")


@software_only
def test_no_driver_is_an_error_and_never_a_cpu_figure(pair, monkeypatch, tmp_path):
    monkeypatch.setenv("VK_ICD_FILENAMES", str(tmp_path / "none.json"))
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path))
    with pytest.raises(DeviceUnavailableError, match="no GPU with a driver"):
        packcall.bench(pair[0], target="gpu")


@software_only
def test_invoke_waits_for_the_device(pair, tmp_path):
    """A software device works on threads of this process, so none may be busy afterwards."""
    path = pair[0]
    if isinstance(path, bytes):
        (path := tmp_path / "model").write_bytes(pair[0])
    code = """
        import json, sys, time, numpy as np, packcall.runtime
        model = packcall.runtime.load(sys.argv[1], target="gpu")
        for index, each in enumerate(model.inputs):
            model.set_input(index, np.ones(each.shape, each.dtype))
        times = [time.process_time()]
        for step in model.invoke, lambda: model.get_output(0):
            step()
            times.append(time.process_time())
        print(json.dumps(np.diff(times).tolist()))
    """
    invoking, reading = json.loads(formats.python(code, path))
    assert reading < invoking / 2


@software_only
def test_what_falls_back_to_the_cpu_is_counted(session):
    models = formats.onnx_models()
    nodes = [models.node("Relu", ["x"], ["r"]), models.node("NonZero", ["r"], ["y"])]
    ports = [models.port("x", [4])], [models.port("y", [1, None], "int64")]
    model = runtime.load(models.model(nodes, *ports), session.cpu(0), target="gpu")
    assert model(np.float32([1, -1, 2, 0]))[0].tolist() == [[0, 2]]
    placed = model.placement
    assert (placed.delegated_operators, placed.cpu_operators) == ({"Relu": 1}, {"NonZero": 1})


def test_litert_counts_what_falls_back_to_the_cpu(session):
    graph = (builder := Builder()).graph()
    x = graph.input("x", (1, 2, 4), "float32")
    doubled = graph.output("doubled", (1, 2, 4), "float32")
    graph.op("ADD", [x, x], [doubled], "AddOptions")
    graph.op("MATRIX_DIAG", [doubled], [graph.output("y", (1, 2, 4, 4), "float32")])
    model = runtime.load(builder.build(), session.cpu(0), target="gpu")
    assert model(np.ones((1, 2, 4), "float32"))["y"][0, 1].tolist() == (2 * np.eye(4)).tolist()
    assert str(model.placement).startswith("1 of 2 operators on")
    assert str(model.placement).endswith("; 1 on the CPU")


@software_only
def test_a_model_that_the_gpu_takes_none_of_is_refused(session, relax):
    models = formats.onnx_models()
    ports = [models.port("x", [4])], [models.port("y", [1, None], "int64")]
    nonzero = models.model([models.node("NonZero", ["x"], ["y"])], *ports)
    for model in nonzero, tiny.detector(), relax / "dense.so":
        with pytest.raises(ModelError, match="none of"):
            runtime.load(model, session.cpu(0), target="gpu")


def test_litert_refuses_what_it_would_not_honour(session):
    def load(model, **options):
        return runtime.load(model, session.cpu(0), target="gpu", **options)

    with pytest.raises(ValueError, match="not speed=high"):
        load(tiny.affine(), delegate_options={"speed": "high"})
    with pytest.raises(ModelError, match="only in the shapes stored in its file"):
        load(tiny.affine(), shapes={0: (2, 4)})


@software_only
def test_litert_refuses_float16_on_a_gpu_without_it(session):
    options = {"precision": "float16"}
    with pytest.raises(DeviceUnavailableError, match="cannot use float16"):
        runtime.load(tiny.affine(), session.cpu(0), target="gpu", delegate_options=options)


def test_tvms_missing_opencl_library_is_explained(relax, monkeypatch):
    monkeypatch.delenv("PACKCALL_TVM_OPENCL_LIBRARY")
    with rpc.local_session() as fresh, pytest.raises(DeviceUnavailableError, match="USE_OPENCL"):
        runtime.load(relax / "opencl.so", fresh.cpu(0), target="gpu")


def gpu_findings():
    found = packcall.doctor(target="gpu")
    return found.healthy, [each for each in found.findings if each.check == "gpu"]


def test_doctor_names_the_gpu_of_each_runtime():
    healthy, findings = gpu_findings()
    assert healthy
    assert ["is a software GPU" in x.summary for x in findings] == [IN_SOFTWARE] * 3


def test_the_self_test_runs_on_the_gpu_of_each_runtime():
    trials = [x for x in packcall.doctor(self_test=True).self_test.trials if x.target != "cpu"]
    target = "gpu:0 (software)" if IN_SOFTWARE else "gpu:0"
    assert [(x.target, x.engine, x.status) for x in trials] == [
        (target, "native", "ok"),
        (target, "onnxruntime", "ok"),
    ]


@software_only
def test_doctor_says_that_a_driver_is_missing(monkeypatch, tmp_path):
    monkeypatch.setenv("VK_ICD_FILENAMES", str(tmp_path / "none.json"))
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path))
    healthy, (litert, _, tvm) = gpu_findings()
    assert (healthy, litert.status, tvm.status) == (False, "fault", "fault")
    assert "mesa-vulkan-drivers" in litert.remedy
    assert "/etc/OpenCL/vendors" in tvm.remedy


@software_only
def test_a_software_driver_does_not_hide_a_missing_permission():
    code = """
        import os, pathlib, tempfile, packcall.runtime
        find = packcall.get_global_func("packcall.tflite.gpu")
        find(0)
        if os.getuid() == 0:
            os.setuid(65534)
        with tempfile.TemporaryDirectory(dir="/tmp") as root:
            os.environ["PACKCALL_TEST_ROOT"] = root
            os.makedirs(f"{root}/dev/dri")
            pathlib.Path(root, "dev/dri/renderD128").touch(0)
            try:
                find(0)
            except packcall.DeviceUnavailableError as error:
                print(error)
    """
    assert "no permission to open the GPU" in formats.python(code)


@pytest.fixture
def drivers(tmp_path, monkeypatch):
    source, library = Path(__file__).with_name("drivers.c"), tmp_path / "libvulkan.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    return library


def test_a_pis_gpu_is_asked_for_webgpu_and_is_never_passed_over_for_software(drivers, monkeypatch):
    def find(index):
        with rpc.local_session() as fresh:
            return fresh.get_function("packcall.tflite.gpu")(index)[0]

    with pytest.raises(DeviceUnavailableError, match=r"V3D .* too old.* Install Mesa 26\.2"):
        find(0)
    assert find(1) == "llvmpipe"
    monkeypatch.setenv("NEW_MESA", "1")
    assert find(0) == "V3D 7.1.7.0"


@pytest.fixture
def stand_in_runtime(drivers, monkeypatch):
    package = Path(pytest.importorskip("onnxruntime").__file__).parent
    monkeypatch.setenv("REAL_RUNTIME", str(next(package.glob("capi/libonnxruntime.so.*"))))
    monkeypatch.setenv("PACKCALL_ONNXRUNTIME_LIBRARY", str(drivers))


@pytest.mark.usefixtures("stand_in_runtime")
def test_a_release_that_misreports_webgpus_operators_is_refused(monkeypatch):
    """The real 1.30 records 19 of the 348 that it runs there for a YOLO, and none for some."""
    monkeypatch.setenv("STATED_VERSION", "1.30.0")
    with pytest.raises(DeviceUnavailableError, match=r"1\.30\.0 misreports .*onnxruntime>=1\.31"):
        packcall.bench(formats.onnx_models().affine(), target="gpu")


@pytest.mark.usefixtures("stand_in_runtime")
@pytest.mark.parametrize(("options", "sent"), [({}, "0"), ({"use_tf32": "1"}, "1")])
def test_cuda_rounds_to_tf32_only_if_asked(options, sent):
    model = formats.onnx_models().affine()
    with rpc.local_session() as fresh, pytest.raises(DeviceUnavailableError) as refused:
        runtime.load(model, fresh.cpu(0), delegate="CUDA", delegate_options=options)
    assert re.findall(r"use_tf32=(\w)", str(refused.value)) == [sent]
