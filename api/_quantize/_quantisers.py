"""The runtimes' own quantisers, and the few settings of each that are worth a try.

A quantiser runs in a child process, so that its memory, threads and printing stay away from a local
measurement, and so that a crash has a message. Inputs and outputs always keep their float type.
A layer goes by the name of its first output.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import re
import subprocess
import sys
import tempfile
import types
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from packcall.runtime import _child

DYNAMIC = "dynamic"  # This variant quantises weights, and finds each activation's range as it runs.

_MAX_SECS = 2 * 3600
_PER_CHANNEL_OPSET = 13
_DYNAMIC_OPERATORS = "MatMul", "Gemm", "LSTM", "Attention"
_SIGNATURE = "serving_default"


class QuantiserError(ValueError):
    """A quantiser could not take a model, or left it as it was."""


class Quantiser(NamedTuple):
    title: str
    module: str
    extra: str
    variants: Callable[[Mapping[str, int]], list[str]]  # It takes the counts of the operators.
    prepare: Callable[[str, str], None]
    quantise: Callable[[str, str, str, list[str], list[str]], None]

    def call(self, function: Callable[..., None], folder: Path, *args: object) -> None:
        """Call `prepare` or `quantise` in a child process, which works in `folder`."""
        command = _child.command(f"{__name__}:_serve", function.__name__, str(folder))
        try:
            status, output = _child.run(command, _MAX_SECS, json.dumps(args).encode())
        except subprocess.TimeoutExpired:
            raise QuantiserError(f"{self.title} took over {_MAX_SECS // 3600} hours.") from None
        if status:
            raise QuantiserError(f"{self.title} {_child.ending(status)}.{_child.quoting(output)}")


def _serve(function: str, folder: str) -> None:
    """Run in the child. The arguments come on standard input, as they may be many names."""
    _child.die_with_parent()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    tempfile.tempdir = folder  # The parent removes it, however this process ends.
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # Progress bars would bury an error.
            globals()[function](*json.load(sys.stdin))
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {error}")


def _read_sample(path: str, names: Sequence[str]) -> dict[str, Any]:
    with np.load(path) as archive:
        return dict(zip(names, archive.values()))


def _onnx_variants(operators: Mapping[str, int]) -> list[str]:
    """On x86 without VNNI, products of 8 bits saturate. Some processors are fast only on int8."""
    products = sum(operators.get(each, 0) for each in _DYNAMIC_OPERATORS)
    calibrated = ["uint8", "uint8, 7-bit weights", "int8"]
    # The dynamic kernel for a convolution is slower than the float one.
    return [*calibrated, DYNAMIC] if products > operators.get("Conv", 0) else calibrated


def _prepare_onnx(source: str, target: str) -> None:
    """Fold constants and batch normalisations, as ONNX Runtime advises before it quantises."""
    import onnx
    from onnxruntime.quantization import quant_pre_process

    model = onnx.load(source)
    if any(
        x.domain in ("", "ai.onnx") and x.version < _PER_CHANNEL_OPSET for x in model.opset_import
    ):
        model = onnx.version_converter.convert_version(model, _PER_CHANNEL_OPSET)
    onnx.save(model, target)
    quant_pre_process(target, target, skip_symbolic_shape=True)
    model = onnx.load(target)
    for node in model.graph.node:  # Only a node that has a name can be left out.
        node.name = node.name or f"{node.op_type} for {node.output[0]}"
    onnx.save(model, target)


def _quantise_onnx(
    source: str, target: str, variant: str, in_float: list[str], samples: list[str]
) -> None:
    import onnx
    from onnxruntime import quantization

    graph, layers = onnx.load(source).graph, set(in_float)
    options: dict[str, Any] = {
        "per_channel": True,
        "nodes_to_exclude": [each.name for each in graph.node if layers & {*each.output}],
    }
    if variant == DYNAMIC:
        kinds = [*_DYNAMIC_OPERATORS, "Gather"]  # The last holds a table of embeddings.
        quantization.quantize_dynamic(source, target, kinds, reduce_range=True, **options)
        return
    constants = {each.name for each in graph.initializer}
    names = [each.name for each in graph.input if each.name not in constants]
    feeds = (_read_sample(each, names) for each in samples)
    quantization.quantize_static(
        source,
        target,
        types.SimpleNamespace(get_next=lambda: next(feeds, None)),
        activation_type=quantization.QuantType["QInt8" if variant == "int8" else "QUInt8"],
        reduce_range="7-bit" in variant,
        **options,
    )
    model = onnx.load(target)
    _keep_in_float(model.graph, options["nodes_to_exclude"])
    onnx.save(model, target)


def _keep_in_float(graph: Any, names: Sequence[str]) -> None:
    """Stop ONNX Runtime from quantising these nodes itself, as it loads the model.

    It does that to a float Conv or Gemm whose input comes straight from a DequantizeLinear. A Sum
    of that one input changes no value, and hides where it comes from.
    """
    from onnx.helper import make_node

    dequantised = {each.output[0] for each in graph.node if each.op_type == "DequantizeLinear"}
    for position, node in reversed(list(enumerate(graph.node))):
        is_at_risk = node.op_type in ("Conv", "ConvTranspose", "Gemm") and node.name in names
        if is_at_risk and (source := node.input[0]) in dequantised:
            node.input[0] = name = f"{node.name} input"
            graph.node.insert(position, make_node("Sum", [source], [name], name))


def _tflite_variants(operators: Mapping[str, int]) -> list[str]:
    """The quantiser's own way is to average the samples' ranges, which may clip the best scores."""
    return ["int8", "int8, averaged ranges", DYNAMIC]


def _prepare_tflite(source: str, target: str) -> None:
    """Give an older file what the quantiser needs: a signature, and today's operator codes."""
    from ai_edge_litert import schema_py_generated as schema
    from ai_edge_quantizer.utils.tfl_flatbuffer_utils import read_model, write_model

    model = read_model(source)
    graph = model.subgraphs[0]
    for code in model.operatorCodes:
        code.builtinCode = max(code.builtinCode, code.deprecatedBuiltinCode)
    if not model.signatureDefs:
        inputs, outputs = (
            [schema.TensorMapT(graph.tensors[index].name, index) for index in side]
            for side in (graph.inputs, graph.outputs)
        )
        model.signatureDefs = [schema.SignatureDefT(inputs, outputs, _SIGNATURE)]
    write_model(model, target)
    _copy_packed_files(source, target)


def _quantise_tflite(
    source: str, target: str, variant: str, in_float: list[str], samples: list[str]
) -> None:
    from ai_edge_quantizer import calibrator, qtyping, quantizer, recipe, recipe_manager
    from ai_edge_quantizer.utils import qsv_utils

    from packcall import runtime

    rules = recipe.dynamic_wi8_afp32() if variant == DYNAMIC else recipe.static_wi8_ai8()
    tool, kinds = quantizer.Quantizer(source, rules), qtyping.TFLOperationName
    left_out = [(".*", kinds.INPUT), (".*", kinds.OUTPUT)]
    left_out += ((f"^{re.escape(name)};", kinds.ALL_SUPPORTED) for name in in_float)
    for pattern, kind in left_out:
        tool.update_quantization_recipe(pattern, kind, None, quantizer.AlgorithmName.NO_QUANTIZE)
    ranges = None
    if tool.need_calibration:
        ((key, ports),) = runtime.inspect(source).signatures.items()
        names = [each.signature_name for each in ports.inputs]
        is_averaged = "averaged" in variant
        update = qsv_utils.moving_average_update if is_averaged else qsv_utils.min_max_update
        finder = calibrator.Calibrator(source, num_threads=1, qsv_update_func=update)
        (everything := recipe_manager.RecipeManager()).load_quantization_recipe(rules)
        finder.calibrate({key: [_read_sample(each, names) for each in samples]}, everything)
        ranges = finder.get_model_qsvs()
    Path(target).write_bytes(tool.quantize(ranges, enable_progress_report=False).quantized_model)
    _copy_packed_files(source, target)


def _copy_packed_files(source: str, target: str) -> None:
    """Labels and the like are in a zip archive at the end of a model, which rewriting drops."""
    if zipfile.is_zipfile(source):
        with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "a") as new:
            for each in old.infolist():
                new.writestr(each, old.read(each))


#: The quantiser of each model format that has one.
QUANTISERS = {
    "onnx": Quantiser(
        "ONNX Runtime's quantiser",
        "onnxruntime",
        "onnx",
        _onnx_variants,
        _prepare_onnx,
        _quantise_onnx,
    ),
    "tflite": Quantiser(
        "ai-edge-quantizer",
        "ai_edge_quantizer",
        "quantize",
        _tflite_variants,
        _prepare_tflite,
        _quantise_tflite,
    ),
}
