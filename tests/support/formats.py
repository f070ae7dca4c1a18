"""What the tests of ONNX, TVM and GPUs need, and the skips for where it is missing."""

import fcntl
import hashlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from support.fixtures import ROOT
from support.tvm import tvm_python

RELAX_WEIGHTS = np.arange(16, dtype="float32").reshape(4, 4) - 8
PICTURES = list(np.random.default_rng(1).uniform(-1, 1, (4, 1, 3, 8, 8)).astype("float32"))
_RELAX_FILES = (
    *("dense.so", "dense.tar", "dynamic.so", "branching.so"),
    *("parallel.so", "opencl.so", "aarch64.tar"),
)


def onnx_models():
    pytest.importorskip("onnxruntime", reason="needs the onnx extra")
    pytest.importorskip("onnx", reason="needs the onnx extra")
    from modelgen import onnx_models

    return onnx_models


def quantised(content, form, folder, **options):
    """Quantise an ONNX model that takes PICTURES. `form` is "QDQ", "QOperator" or "dynamic"."""
    from onnxruntime import quantization

    source, target = folder / "float.onnx", folder / "int8.onnx"
    source.write_bytes(content)
    if form == "dynamic":
        quantization.quantize_dynamic(source, target, weight_type=quantization.QuantType.QUInt8)
    else:
        feeds = iter([{"image": x} for x in PICTURES])
        reader = SimpleNamespace(get_next=lambda: next(feeds, None))
        types = dict.fromkeys(["activation_type", "weight_type"], quantization.QuantType.QUInt8)
        quantization.quantize_static(
            source, target, reader, quantization.QuantFormat[form], **types | options
        )
    return target.read_bytes()


def tvm_environment():
    """The variable that lends packcall the runtime in TVM's own environment."""
    (library,) = Path(tvm_python()).parents[1].glob("lib/*/site-packages/tvm/lib/libtvm_runtime.so")
    return {"PACKCALL_TVM_LIBRARY": str(library)}


def relax_models(config):
    """The folder of compiled models, which are made once for each version of their source."""
    script = ROOT / "tools/modelgen/relax_models.py"
    python = tvm_python()
    folder = config.cache.mkdir("relax") / hashlib.sha256(script.read_bytes()).hexdigest()[:16]
    folder.mkdir(exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "done").exists():
            subprocess.run([python, "-I", script, folder, *_RELAX_FILES], check=True)
            (folder / "done").touch()
    return folder


def dense(x, bias):
    """What the compiled models' `main` gives."""
    return np.maximum(x @ RELAX_WEIGHTS + bias, 0), x @ RELAX_WEIGHTS


def vulkan_environment():
    """SwiftShader, a GPU in software. Debian's chromium brings it, and a Vulkan loader too."""
    folder = Path(os.environ.get("PACKCALL_TEST_SWIFTSHADER") or "/usr/lib/chromium")
    if not (folder / "vk_swiftshader_icd.json").exists():
        pytest.skip("needs SwiftShader: install chromium")
    path = os.pathsep.join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), str(folder)]))
    return {"VK_ICD_FILENAMES": str(folder / "vk_swiftshader_icd.json"), "LD_LIBRARY_PATH": path}


def opencl_environment():
    default = ROOT.parent / "shared/tvm-opencl/libtvm_runtime_opencl.so"
    library = Path(os.environ.get("PACKCALL_TVM_OPENCL_LIBRARY") or default)
    if not (library.exists() and Path("/etc/OpenCL/vendors/pocl.icd").exists()):
        pytest.skip("needs PoCL, and TVM's OpenCL library in PACKCALL_TVM_OPENCL_LIBRARY")
    return {**tvm_environment(), "PACKCALL_TVM_OPENCL_LIBRARY": str(library)}


def python(code, *args, **variables):
    """Run code in a new interpreter, and return what it printed. A variable of None is unset."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **variables}
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, args)],
        env={name: value for name, value in environment.items() if value is not None},
        capture_output=True,
        text=True,
        timeout=170,
    )
    assert done.returncode == 0, done.stdout[-500:] + done.stderr
    return done.stdout


def idle_cpu_ms(path):
    """Return the CPU time that a model's two threads take after a run, in a process of its own."""
    code = """
        import statistics, sys, time, numpy as np, packcall.runtime
        model, spent = packcall.runtime.load(sys.argv[1], threads=2), []
        for _ in range(5):
            model(np.zeros(model.inputs[0].shape, model.inputs[0].dtype))
            before = time.process_time()
            time.sleep(0.05)
            spent.append(time.process_time() - before)
        print(1e3 * statistics.median(spent))
    """
    return float(python(code, path, OPENBLAS_NUM_THREADS="1"))
