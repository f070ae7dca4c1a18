"""Compiles small Relax models into a folder. Run it with a Python that has Apache TVM.

python relax_models.py FOLDER NAME...
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import relax, te

WEIGHTS = np.arange(16, dtype="float32").reshape(4, 4) - 8


def dense(rows: Any) -> Any:
    """main(x, bias) gives relu(x @ WEIGHTS + bias), and x @ WEIGHTS. negate(x) gives -x, flat."""
    builder = relax.BlockBuilder()
    x = relax.Var("x", relax.TensorType((3, 2), "int32"))
    with builder.function("negate", [x]):
        builder.emit_func_output(relax.op.reshape(relax.op.negative(x), (6,)))
    x = relax.Var("x", relax.TensorType((rows, 4), "float32"))
    bias = relax.Var("bias", relax.TensorType((4,), "float32"))
    with builder.function("main", [x, bias]):
        with builder.dataflow():
            product = builder.emit(relax.op.matmul(x, relax.const(WEIGHTS)))
            result = builder.emit_output(relax.Tuple([relax.op.nn.relu(product + bias), product]))
        builder.emit_func_output(result)
    return builder.get()


def parallel() -> Any:
    """main(x) gives 2x + 1, in a parallel loop."""
    x = te.placeholder((64, 4), "float32")
    y = te.compute(x.shape, lambda i, j: x[i, j] * 2 + 1)
    schedule = tvm.s_tir.Schedule(te.create_prim_func([x, y]))
    schedule.parallel(schedule.get_loops("compute")[0])
    builder = relax.BlockBuilder()
    kernel = builder.add_func(schedule.mod["main"].without_attr("global_symbol"), "affine")
    x = relax.Var("x", relax.TensorType((64, 4), "float32"))
    with builder.function("main", [x]):
        builder.emit_func_output(relax.call_tir(kernel, [x], relax.TensorType((64, 4), "float32")))
    return builder.get()


def branching() -> Any:
    """main(twice, x) gives (x, x), of which the first is x twice over if `twice` is true."""
    builder = relax.BlockBuilder()
    twice = relax.Var("twice", relax.TensorType((), "bool"))
    x = relax.Var("x", relax.TensorType((2,), "float32"))
    with builder.function("main", [twice, x]):
        branches = relax.Tuple([relax.op.concat([x, x]), x]), relax.Tuple([x, x])
        builder.emit_func_output(builder.emit(relax.If(twice, *branches)))
    return builder.get()


def export(name: str, path: Path) -> None:
    options: dict[str, str] = {}
    target = "llvm"
    if name == "aarch64":
        target = tvm.target.Target({"kind": "llvm", "mtriple": "aarch64-linux-gnu"})
        options = {"cc": "aarch64-linux-gnu-g++"} if path.suffix == ".so" else {}
    elif name == "opencl":
        target = tvm.target.Target("opencl", host="llvm")
    rows = tvm.tirx.Var("n", "int64") if name == "dynamic" else 2
    others = {"parallel": parallel, "aarch64": parallel, "branching": branching}
    module = others[name]() if name in others else dense(rows)
    tvm.compile(module, target).export_library(str(path), **options)


if __name__ == "__main__":
    for file in sys.argv[2:]:
        export(Path(file).stem, Path(sys.argv[1], file))
