"""This machine is the client of an aarch64 server."""

import json
import os
import signal
import subprocess
import sys

import pytest

from packcall import rpc
from support.emulated import WHEELS, cross_compile, emulated_board
from support.kernel_checks import check_parallel, check_serial, compile_kernels, thread_count
from support.tvm import Tvm, tvm_python

pytestmark = [pytest.mark.aarch64, pytest.mark.timeout(180)]

KERNEL = """
#include <packcall/packcall.hpp>
static int64_t twice(int64_t x) { return 2 * x; }
PACKCALL_EXPORT(twice, twice);
"""


@pytest.fixture(scope="module", params=WHEELS)
def board(request, tmp_path_factory):
    with emulated_board(tmp_path_factory.mktemp("board"), binding=request.param) as board:
        yield board


def ask(board, *args):
    command = [sys.executable, "-m", "packcall", *args, f"--on=127.0.0.1:{board.port}", "--json"]
    return json.loads(subprocess.check_output(command))


def test_it_classifies_a_cat(board, real_models):
    model = real_models / "mobilenet_v2_1.0_224_quant.tflite"
    best = ask(board, "run", model, real_models / "cat.bmp")["outputs"][0]["top"][0]
    assert (best["index"], best["label"]) == (286, "Egyptian cat")
    assert best["score"] > 0.7


def test_a_result_names_the_architecture(board, real_models):
    result = ask(board, "bench", real_models / "kws_ref_model.tflite", "--runs=3")
    assert (result["board"]["machine"], result["engine"]) == ("aarch64", "native")


def test_it_runs_a_cross_compiled_kernel(board, tmp_path):
    (tmp_path / "kernel.cpp").write_text(KERNEL)
    with board.connect() as remote:
        remote.upload(cross_compile(tmp_path / "kernel.cpp", tmp_path / "kernel.so"))
        assert remote.load_module("kernel.so")["twice"](-21) == -42


@pytest.fixture(scope="module")
def tvm_kernels(tmp_path_factory):
    return compile_kernels(tvm_python(), tmp_path_factory.mktemp("tvm"), "aarch64") / "aarch64.so"


def test_it_runs_kernels_that_tvm_cross_compiled(board, tvm_kernels):
    with board.connect() as remote:
        remote.upload(tvm_kernels)
        lib = remote.load_module(tvm_kernels.name)
        check_serial(lib)
        check_parallel(lib)
        assert thread_count(lib) > 1 or len(os.sched_getaffinity(0)) == 1


def test_it_times_a_tuning_trial_with_its_caches_flushed(board):
    code = """
        config = t.QUICK._replace(enable_cpu_cache_flush=True)
        with t.TuningRunner(on, config, session_timeout=120) as runner:
            (result,) = t.outcomes(runner, t.trial(t.matmul(), t.AARCH64))
    """
    with Tvm() as tvm:
        first, second = tvm.import_tuning()(code, on=f"127.0.0.1:{board.port}")
    assert min(first, second) > 0


def test_a_crash_is_reported(board):
    with board.connect() as remote, pytest.raises(rpc.WorkerCrashedError) as crash:
        remote.get_function("board.crash")("segfault")
    assert crash.value.signal == signal.SIGSEGV
