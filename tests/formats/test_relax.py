"""Whole Relax models, on TVM's own runtime."""

import contextlib
import gzip
import shutil
import subprocess

import numpy as np
import pytest

import packcall
from packcall import ModelError, runtime
from packcall.runtime.tvm._link import link
from support import formats, native
from support.boards import Board
from support.sshd import write_program
from support.tvm import Tvm, TvmError

pytestmark = [pytest.mark.slow, pytest.mark.one_binding]

X, BIAS = np.arange(8, dtype="float32").reshape(2, 4), np.float32([1, -2, 3, -4])


@pytest.fixture(scope="module")
def environment():
    return formats.tvm_environment()


@pytest.mark.parametrize("file", ["dense.so", "dense.tar"])
def test_a_model_runs_with_the_shapes_in_its_executable(relax, dev, file):
    model = runtime.load(relax / file, dev)
    assert [(x.name, x.shape, x.dtype) for x in model.inputs + model.outputs] == [
        ("x", (2, 4), "float32"),
        ("bias", (4,), "float32"),
        ("output_0", (2, 4), "float32"),
        ("output_1", (2, 4), "float32"),
    ]
    assert (model.engine, model.signatures) == ("relax", ("main", "negate"))
    first, second = model(bias=BIAS, x=X), model(-X, BIAS)
    np.testing.assert_array_equal(first, formats.dense(X, BIAS))
    np.testing.assert_array_equal(second, formats.dense(-X, BIAS))
    negate = model.signature("negate")
    assert negate(np.ones((3, 2), "int32"))[0].tolist() == [-1] * 6


def test_a_symbolic_size_takes_any(relax):
    model = runtime.load(relax / "dynamic.so")
    assert (model.inputs[0].dynamic_axes, model.outputs[0].shape) == ((0,), (-1, 4))
    for x in X, X[:1], np.tile(X, (3, 1)):
        np.testing.assert_array_equal(model(x, BIAS), formats.dense(x, BIAS))


def test_a_size_that_depends_on_a_branch_is_dynamic(relax):
    model, x = runtime.load(relax / "branching.so"), np.float32([1, 2])
    assert [each.shape for each in model.outputs] == [(-1,), (2,)]
    assert [model(np.array(twice), x)[0].tolist() for twice in (True, False)] == [
        [1, 2] * 2,
        [1, 2],
    ]


def test_functions_fetched_once_serve_eight_threads(relax, threads_program):
    assert (
        subprocess.check_output([threads_program, relax / "parallel.so"]) == b"0 wrong of 100000\n"
    )


def test_each_caller_has_as_many_threads_as_were_asked_for_until_it_ends(relax):
    code = """
        import os, sys, threading, time, numpy as np, psutil, packcall.runtime
        threads = psutil.Process().num_threads
        before, cores = threads(), os.sched_getaffinity(0)

        def call(model):
            assert (model(np.ones((64, 4), "float32"))[0] == 3).all()
            assert os.sched_getaffinity(0) == cores
            print(threads() - before - 1, end=" ")

        for size in 1, 3, 2:
            model = packcall.runtime.load(sys.argv[1], threads=size)
            for _ in range(2):
                threading.Thread(target=call, args=[model]).start()
                deadline = time.monotonic() + 20
                while threads() > before:  # A thread's state is freed after `join` would return.
                    assert time.monotonic() < deadline, "threads were left behind"
                    time.sleep(0.001)
    """
    assert formats.python(code, relax / "parallel.so") == "0 0 2 2 1 1 "
    assert "runs on one thread" in runtime.load(relax / "dense.so", threads=2).engine_note


def test_a_forked_child_starts_threads_of_its_own(relax):
    code = """
        import os, sys, numpy as np, packcall.runtime
        model, x = packcall.runtime.load(sys.argv[1], threads=2), np.ones((64, 4), "float32")
        model(x)
        if not os.fork():
            os._exit(int(model(x)[0].max()))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert formats.python(code, relax / "parallel.so") == "3\n"


def test_idle_threads_leave_the_cores_to_another_model(relax):
    assert formats.idle_cpu_ms(relax / "parallel.so") < 3


def test_the_runtime_is_named_on_both_bindings():
    code = (
        "import packcall.runtime; print(packcall.get_global_func('packcall.tvm.relax.version')())"
    )
    assert formats.python(code, PACKCALL_BACKEND="ctypes").startswith("apache-tvm 0.")


def test_the_commands_take_one(relax, session):
    result = packcall.bench(relax / "dense.tar", on=session, runs=3)
    assert (result.model.format, len(result.samples_ms)) == ("tvm", 3)
    assert packcall.compare_outputs(relax / "dense.so", relax / "dense.tar", on=session)
    assert packcall.inspect(relax / "dense.so").operators["matmul"] == 1
    with pytest.raises(ModelError, match="has no profiler"):
        packcall.bench(relax / "dense.so", on=session, profile=True)


def test_a_model_for_another_processor_is_described_and_not_loaded(relax):
    if not shutil.which("aarch64-linux-gnu-gcc"):
        pytest.skip("needs g++-aarch64-linux-gnu")
    assert runtime.inspect(relax / "aarch64.tar").inputs[0].shape == (64, 4)
    with pytest.raises(ModelError, match="built for aarch64, which this machine is not"):
        runtime.load(relax / "aarch64.tar")


def test_a_model_for_a_mac_is_described_and_not_loaded(relax):
    mach_o = b"\xcf\xfa\xed\xfe" + (relax / "dense.so").read_bytes()[4:]
    assert runtime.inspect(mach_o).description.endswith("for macOS")
    with pytest.raises(ModelError, match="built for macOS, which this machine is not"):
        runtime.load(mach_o)


def test_the_target_must_be_the_one_that_it_was_compiled_for(relax):
    with pytest.raises(ModelError, match="compiled for OpenCL, and cannot run on the CPU"):
        runtime.load(relax / "opencl.so")


def test_zig_links_for_a_board_where_there_is_no_gcc(relax, monkeypatch, tmp_path):
    write_program(tmp_path / "python-zig", 'echo "$@" > model.so')
    monkeypatch.setenv("PATH", str(tmp_path))
    link.cache_clear()
    linked = link("m.tar", gzip.decompress((relax / "aarch64.tar").read_bytes()))
    link.cache_clear()
    assert linked.startswith(b"cc -target aarch64-linux-gnu.2.17 -shared")


def test_a_missing_linker_is_named(relax, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(ModelError, match="no compiler for aarch64"):
        runtime.load((relax / "aarch64.tar").read_bytes())


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ('const char __tvm_dev_mblob[] = "GraphExecutorFactory";', r"graph executor.*tvm\.compile"),
        ("int __tvm_ffi_add(void) { return 0; }", "kernels, but no whole Relax model"),
        ("int other(void) { return 0; }", "is not a model: it is a compiled library"),
    ],
)
def test_another_library_is_refused_without_being_loaded(tmp_path, source, message):
    trap = "__attribute__((constructor)) static void trap(void) { __builtin_trap(); }"
    (tmp_path / "m.c").write_text(source + trap)
    with pytest.raises(ModelError, match=message):
        runtime.load(native.compile_library(tmp_path / "m.c", tmp_path / "m.so"))


def test_a_cut_file_is_refused_and_no_damage_crashes(relax):
    content = (relax / "dynamic.so").read_bytes()
    for size in range(64, len(content), 101):
        with pytest.raises(ModelError, match="truncated"):
            runtime.inspect(content[:size])
    start = content.index(b"relax.VMExecutable")
    for at in range(start - 80, start + 4000):
        for byte in b"\x01", b"\xff":
            with contextlib.suppress(ModelError):
                runtime.inspect(content[:at] + byte + content[at + 1 :])


STOCK_CLIENT = """
from tvm import relax
remote = tvm.rpc.connect("127.0.0.1", port)
dev = remote.cpu(0)
remote.upload(path)
vm = relax.VirtualMachine(remote.load_module(name), dev)
args = [tvm.runtime.tensor(np.float32(each), dev) for each in (x, bias)]
vm.set_input("main", *args)
vm.invoke_stateful("main")
outputs = [each.numpy().tolist() for each in vm.get_outputs("main")]
vm.save_function("main", "saved", *args)
timed = [("main", args), ("invoke_stateful", ["main"]), ("saved", [])]
means = [vm.time_evaluator(name, dev, number=3)(*given).mean for name, given in timed]
negated = vm["negate"](tvm.runtime.tensor(np.ones((3, 2), "int32"), dev))
result = outputs, means, negated.numpy().tolist()
remote.get_function("CloseRPCConnection")()
"""


def test_a_stock_client_loads_and_times_a_model_on_our_server(relax, tmp_path):
    with Board(tmp_path, "--tvm-compat") as board, Tvm() as tvm:
        given = {"port": board.port, "x": X.tolist(), "bias": BIAS.tolist()}
        for name in "dense.so", "dense.tar":
            outputs, means, negated = tvm(STOCK_CLIENT, path=relax / name, name=name, **given)
            np.testing.assert_array_equal(outputs, formats.dense(X, BIAS))
            assert (negated, min(means) > 0) == ([-1] * 6, True)
        with pytest.raises(TvmError, match="built for opencl"):
            tvm(STOCK_CLIENT, path=relax / "opencl.so", name="opencl.so", **given)
