"""Trials for MetaSchedule's runners. This file is imported in TVM's Python."""

import tempfile
from pathlib import Path

import numpy as np
import tvm
from tvm import te
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule.builder.local_builder import default_export

from packcall._tuning import TuningRunner  # noqa: F401  The tests take it from here.

HOST = {"kind": "llvm", "num-cores": 1}
AARCH64 = {"kind": "llvm", "mtriple": "aarch64-linux-gnu"}
QUICK = ms.runner.EvaluatorConfig(number=1, repeat=2, min_repeat_ms=0)


def matmul(size=16):
    a, b = (te.placeholder((size, size), name=name) for name in "ab")
    k = te.reduce_axis((0, size), "k")
    c = te.compute((size, size), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k), name="c")
    return te.create_prim_func([a, b, c]).with_attr("global_symbol", "main")


def acting(statement):
    """A kernel that takes the arguments of `matmul()`, and carries out this statement."""
    buffers = ", ".join(f'{name}: T.Buffer((16, 16), "float32")' for name in "abc")
    source = f"@T.prim_func(s_tir=True)\ndef main({buffers}):\n    {statement}\n"
    return tvm.script.from_source(source, {"T": tvm.script.tirx})


def crashing():
    return acting('c[0, 0] = T.Cast("float32", T.call_extern("int32", "raise", 11))')


def sleeping(seconds):
    call = f'T.call_extern("int32", "usleep", {int(seconds * 1e6)})'
    return acting(f'c[0, 0] = T.Cast("float32", {call})')


def hanging():
    return sleeping(1000)


def export(function, target=HOST):
    """Build a function into a .tar, as TVM's default builder does, and return the path."""
    return default_export(tvm.tirx.build(function, target=target))


def trial(function, target=HOST, device_type="cpu"):
    arguments = ms.arg_info.ArgInfo.from_prim_func(function)
    return ms.runner.RunnerInput(export(function, target), device_type, arguments)


def outcomes(runner, *trials):
    """Run trials as one round, and return the seconds of each, or its error's text."""
    results = [future.result() for future in runner.run(list(trials))]
    return [each.error_msg or [float(secs) for secs in each.run_secs] for each in results]


def stock_runner(port, key="board", evaluator_config=QUICK, session_timeout=60):
    config = ms.runner.RPCConfig("127.0.0.1", port, key, session_timeout_sec=session_timeout)
    return ms.runner.RPCRunner(config, evaluator_config)


@derived_object
class Builder(ms.builder.PyBuilder):
    """Builds in this process, which is quick. `replacements` stand in for candidates, by index."""

    def __init__(self, replacements=None):
        self.replacements = replacements or {}

    def build(self, inputs):
        paths = [
            export(self.replacements.get(index, each.mod), each.target)
            for index, each in enumerate(inputs)
        ]
        return [ms.builder.BuilderResult(path, None) for path in paths]


def tune(runner, builder, trials):
    """Tune a matmul, check that the best schedule is right, and return the log of each trial."""
    with tempfile.TemporaryDirectory() as folder:
        search = {"cost_model": "random", "strategy": "replay-trace", "seed": 0}
        database = ms.tune_tir(
            matmul(), HOST, folder, trials, builder=builder, runner=runner, **search
        )
        (log,) = Path(folder).glob("logs/*task_0*")
        reports = log.read_text().split("Trial #")[1:]
    best = ms.tir_integration.compile_tir(database, matmul(), HOST)
    a = np.arange(256, dtype="float32").reshape(16, 16)
    args = [tvm.runtime.tensor(a) for _ in range(3)]
    tvm.tirx.build(best.mod, target=HOST)(*args)
    np.testing.assert_array_equal(args[2].numpy(), a @ a)
    return reports
