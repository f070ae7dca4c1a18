"""Libraries that the real TVM compiled, in processes that have no TVM."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import packcall
from packcall.ffi import _paths
from support.boards import TESTS, Board
from support.kernel_checks import SOURCE, check_parallel, check_serial, placed, ramps, thread_count
from support.native import compile_library, compiler_for
from support.tvm import tvm_python

pytestmark = pytest.mark.slow

NAMES = "llvm", "c", "unoptimised", "relax", "llvm_by_name", "c_by_name"
one_binding = pytest.mark.one_binding


@pytest.fixture(scope="module")
def built(tvm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    code = "import runpy; runpy.run_path(source)['export'](folder, names)"
    tvm(code, source=SOURCE, folder=folder, names=NAMES)
    return folder


@pytest.fixture(scope="module")
def lib(built):
    return packcall.load_module(built / "llvm.so")


def run_child(built, code, python=sys.executable, **environment):
    start = "import os, sys, packcall\nfrom support.kernel_checks import *\n"
    subprocess.run(
        [python, "-c", start + textwrap.dedent(code)],
        cwd=built,
        env={**os.environ, "PYTHONPATH": str(TESTS), "TVM_NUM_THREADS": "3", **environment},
        check=True,
        timeout=150,
    )


@pytest.mark.parametrize("name", ["llvm", "c", "unoptimised"])
def test_results_scratch_memory_and_errors(built, name):
    check_serial(packcall.load_module(built / f"{name}.so"))


def test_a_wrong_argument_is_an_exception(lib):
    a, b, c = ramps(4)
    for wrong in None, 1, "a long enough string", [a], print, a.astype("float64"), a[:0], a[::-1]:
        with pytest.raises((TypeError, ValueError), match=r"add\(a: Tensor"):
            lib["add"](wrong, b, c)


@pytest.mark.parametrize("offset", range(0, 64, 4))
def test_an_array_is_updated_in_place_at_any_offset(lib, offset):
    memory = placed(np.arange(1026), offset)
    a, b = memory[1:-1], placed(np.ones(1024), 8)
    read_only = np.broadcast_to(a, a.shape)
    lib["add"](read_only, b, a)
    np.testing.assert_array_equal(memory, [0, *range(2, 1026), 1025])


@pytest.mark.parametrize("offset", [0, 4, 60])
def test_an_input_does_not_undo_the_output_that_it_overlaps(lib, offset):
    memory = placed(np.arange(1025), offset)
    lib["mirror"](memory[1:], memory[:-1])
    np.testing.assert_array_equal(memory, [*range(2048, 0, -2), 1024])


def test_a_misaligned_read_only_array_is_never_written(lib, tmp_path):
    a, b, c = ramps(4)
    (tmp_path / "a").write_bytes(b"skip" + a.tobytes())
    mapped = np.memmap(tmp_path / "a", "float32", "r", offset=4)
    lib["add"](mapped, b, c)
    np.testing.assert_array_equal(c, a + b)
    with pytest.raises(ValueError, match="argument 3 is read-only"):
        lib["add"](a, b, mapped)


@pytest.fixture(scope="module")
def probes(tmp_path_factory):
    source = tmp_path_factory.mktemp("probes") / "probes.c"
    source.write_text("""
        #include <packcall/packcall.h>
        int __tvm_ffi_mark(void *self, const PCValue *args, int32_t count, PCValue *result) {
            (void)self, (void)result;
            for (int i = 0; i < count; i++) ((float *)pc_value_tensor(args + i)->data)[4] = i + 1;
            return 0;
        }
        int __tvm_ffi_meanwhile(void *self, const PCValue *args, int32_t count, PCValue *result) {
            (void)self, (void)count;
            return pc_function_call(args[1].as_object, NULL, 0, result);
        }""")
    return packcall.load_module(compile_library(source, source.with_suffix(".so")))


@pytest.mark.parametrize("offset", [0, 4, 60])
def test_outputs_that_overlap_keep_each_others_writes(probes, offset):
    memory = placed(np.zeros(8), offset)
    probes["mark"](memory[:-1], memory[1:])
    np.testing.assert_array_equal(memory, [0, 0, 0, 0, 1, 2, 0, 0])


def test_a_write_to_an_input_during_the_call_is_not_undone(probes):
    """As when another thread fills the next slot of a ring buffer."""
    ring = placed(np.zeros(4), 4)
    probes["meanwhile"](ring, lambda: ring.fill(7))
    np.testing.assert_array_equal(ring, 7)
    probes["meanwhile"](np.broadcast_to(ring, ring.shape), lambda: ring.fill(8))
    np.testing.assert_array_equal(ring, 8)


@one_binding
def test_a_kernel_that_follows_strides_gets_them(tmp_path):
    (tmp_path / "negate.c").write_text("""
        #include <packcall/packcall.h>
        int __tvm_ffi_negate(void *self, const PCValue *args, int32_t count, PCValue *result) {
            (void)self, (void)count, (void)result;
            const PCDLTensor *a = pc_value_tensor(args);
            for (int i = 0; i < a->shape[0]; i++) ((float *)a->data)[i * a->strides[0]] *= -1;
            return (uintptr_t)a->data % 64;
        }""")
    lib = packcall.load_module(compile_library(tmp_path / "negate.c", tmp_path / "negate.so"))
    for step in 3, -3:
        array, expected = placed(np.arange(50), 8), np.arange(50)
        lib["negate"](array[::step])
        expected[::step] *= -1
        np.testing.assert_array_equal(array, expected)


@one_binding
def test_a_timing_copies_once_and_off_the_clock(tmp_path):
    (tmp_path / "count.c").write_text("""
        #include <packcall/packcall.h>
        int __tvm_ffi_count(void *self, const PCValue *args, int32_t count, PCValue *result) {
            (void)self, (void)count, (void)result;
            float *data = pc_value_tensor(args)->data;
            return ++*data && (uintptr_t)data % 64;
        }""")
    lib = packcall.load_module(compile_library(tmp_path / "count.c", tmp_path / "count.so"))
    array = placed(np.zeros(1 << 22), 4)  # Copying it takes about a millisecond.
    assert lib.time_evaluator("count", packcall.cpu(0), number=10, repeat=3)(array).min < 2e-5
    assert array[0] == 31
    cold = lib.time_evaluator("count", packcall.cpu(0), cache_flush_bytes=1024)
    with pytest.raises(ValueError, match="must be aligned to 64 bytes"):
        cold(array)
    cold(packcall.tensor(array, packcall.cpu(0)))


def test_parallel_loops_from_several_threads(lib):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check_parallel, [lib] * 200))


@one_binding
def test_loops_have_real_threads_also_after_a_fork(built):
    code = """
        import threading
        lib = packcall.load_module("llvm.so")
        assert thread_count(lib) == 3
        def keep_busy(a, _, c):
            while True:
                lib["parallel_mirror"](a, c)
        threading.Thread(target=keep_busy, args=ramps(), daemon=True).start()
        for _ in range(10):
            if not (child := os.fork()):
                check_parallel(lib)
                os._exit(thread_count(lib))
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
        assert "libtvm" not in open("/proc/self/maps").read()
    """
    run_child(built, code)


@one_binding
def test_a_nested_loop_and_a_failure_before_a_barrier(built):
    """TVM's compiler makes neither, but a kernel's external function can."""
    (built / "loops.c").write_text("""
        #include <packcall/packcall.h>
        typedef struct { void *unused; int size; } Team;
        int (*__TVMBackendParallelLaunch)(int (*)(int, Team *, void *), void *, int);
        int (*__TVMBackendParallelBarrier)(int, Team *);
        static int inner(int index, Team *team, void *sum) {
            for (; index < 100; index += team->size) __atomic_add_fetch((int64_t *)sum, 1, 0);
            return __TVMBackendParallelBarrier(index, team);
        }
        static int outer(int index, Team *team, void *sum) {
            if (!sum && index == 1) return pc_error_raise("KeyError", "task 1");
            __TVMBackendParallelBarrier(index, team);
            return sum ? __TVMBackendParallelLaunch(inner, sum, 0) : 0;
        }
        int __tvm_ffi_loops(void *self, const PCValue *args, int32_t fail, PCValue *result) {
            (void)self, (void)args;
            if (!fail) *result = pc_int(0);
            return __TVMBackendParallelLaunch(outer, fail ? NULL : &result->as_int, 0);
        }""")
    compile_library(built / "loops.c", built / "loops.so")
    code = """
        loops = packcall.load_module("loops.so")["loops"]
        for _ in range(100):
            assert loops() == 300
            pytest.raises(KeyError, loops, "fail").match("task 1")
    """
    run_child(built, code)


REFUSALS = {"llvm_by_name": "call_packed", "c_by_name": "call_packed"}


@one_binding
@pytest.mark.parametrize("name", REFUSALS)
def test_what_needs_tvm_is_refused(built, name):
    with pytest.raises(OSError, match=rf"{name}\.so: .*{REFUSALS[name]}"):
        packcall.load_module(built / f"{name}.so")


@one_binding
def test_an_unoptimised_kernel_is_refused_when_it_calls_by_name(built):
    with pytest.raises(NotImplementedError, match="call_packed"):
        packcall.load_module(built / "unoptimised.so")["by_name"](placed(np.zeros(4)))


@one_binding
def test_a_refusal_names_the_missing_function(tmp_path):
    source = "int TVMFFITypeKeyToIndex(void); int __tvm_ffi_f() { return TVMFFITypeKeyToIndex(); }"
    (tmp_path / "f.c").write_text(source)
    with pytest.raises(OSError, match="needs TVMFFITypeKeyToIndex, which is part of TVM"):
        packcall.load_module(compile_library(tmp_path / "f.c", tmp_path / "f.so"))


@one_binding
@pytest.mark.parametrize("first", ["import tvm", "pass"], ids=["tvm first", "packcall first"])
def test_tvm_can_share_the_process(built, first):
    """Each runs the files that the other has loaded, and gets their errors."""
    code = f"""
        import glob
        sys.path[:0] = glob.glob({os.path.dirname(tvm_python())!r} + "/../lib/*/site-packages")
        {first}
        ours = [packcall.load_module(name) for name in ("llvm.so", "c.so")]
        def check():
            check_serial(ours[0]), check_serial(ours[1]), check_parallel(ours[0])
        check()
        import tvm_ffi
        check()
        pytest.raises(OSError, packcall.load_module, "c_by_name.so").match("call_packed")
        import tvm
        for name, mine in zip(("./llvm.so", "./c.so"), ours):
            theirs, (a, b, c) = tvm_ffi.load_module(name), ramps()
            theirs["mirror"](a, c)
            assert (c == b[::-1]).all()
            pytest.raises(TypeError, theirs["add"], 1).match("Expected 3 arguments")
            check_serial(mine)
        ours[0]["barrier"](a, b, c)
        assert (c == 2 * a[::-1]).all()
    """
    run_child(built, code)


def test_over_rpc(built, tmp_path):
    board = Board(tmp_path, prefix=("env", "TVM_NUM_THREADS=3"))
    with board, board.connect() as remote:
        for name in "llvm.so", "c.so", "relax.so":
            remote.upload(built / name)
        lib = remote.load_module("llvm.so")
        check_serial(remote.load_module("c.so"))
        check_serial(lib)
        check_parallel(lib)
        assert thread_count(lib) == 3
        tensors = [packcall.tensor(each, remote.cpu(0)) for each in ramps()]
        assert lib.time_evaluator("add", remote.cpu(0))(*tensors).min > 0
        np.testing.assert_array_equal(tensors[2].numpy(), 3 * np.arange(1024))
        assert "default" in remote.load_module("relax.so")  # It is a model's factory.


PROGRAM = """
#include <iostream>
#include <packcall/packcall.hpp>
int main(int, char **argv) {
    auto mirror = packcall::Module::load(argv[1])[argv[2]];
    alignas(64) static const float constant[] = {0, 1, 2, 3};
    alignas(64) float out[4] = {};
    int64_t size = 3;
    PCDLTensor a{const_cast<float *>(constant + 1), {PC_CPU, 0}, 1, {PC_KIND_FLOAT, 32, 1},
                 &size, nullptr, 0}, c = a;
    c.data = out + 1;
    mirror(packcall::TensorView(a), packcall::TensorView(c));
    std::cout << out[0] << out[1] << out[2] << out[3];
    try {
        mirror(1);
    } catch (const packcall::Error &error) {
        std::cout << error.what();
    }
    a.dtype = {PC_KIND_INT, 4, 1};
    try {
        mirror(packcall::TensorView(a), packcall::TensorView(c));
    } catch (const packcall::Error &error) {
        std::cout << error.what();
    }
}
"""


@one_binding
def test_from_cxx(built, tmp_path):
    source, program = tmp_path / "main.cpp", tmp_path / "main"
    source.write_text(PROGRAM)
    command = [*compiler_for(source), *_paths.cflags(), source, "-o", program, *_paths.ldflags()]
    subprocess.run(command, check=True)
    for library, name in ("llvm.so", "parallel_mirror"), ("c.so", "mirror"):
        output = subprocess.check_output([program, built / library, name], text=True)
        assert output.startswith("0642")
        assert "Expected 2 arguments" in output
        assert "argument 1 must be aligned to 64 bytes" in output
