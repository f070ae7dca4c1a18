"""The module contract: what every engine gives to Python, to C++ and to a remote client.

The global function `packcall.tflite.create(model: bytes, dev: Device, options: dict)` returns a
module. Each option may be left out: `runtime_target` ("cpu"), `num_threads` (1), `engine` ("auto"),
and `name`, which is what messages call the model. The module has these functions, in which a `key`
is an index or a tensor's name:

    set_input(key, tensor)       Copies in a tensor of exactly the input's type and shape.
    invoke(), run()              Runs the model. The inputs stay set.
    get_input(key) -> tensor     A copy.
    get_output(key) -> tensor    A copy.
    get_output(key, out)         Fills `out`, which has exactly the output's type and shape.
    infer(*tensors) -> list      Sets every input, runs, and gives a copy of every output.
    reset_state()                Makes the next run a first run. The inputs stay set.
    instance() -> module         The same functions over one new state, for any thread, one at a time.
    describe() -> dict           `engine`, `engine_version`, `load_ms`, and `inputs` and `outputs`:
                                 lists of dicts of `name`, `shape`, `dtype`, `scale`, `zero_point`.

Except in an instance, inputs, outputs and variables belong to the calling thread and end with it.
A model that has variables serves only the first thread that uses it. Outputs exist from a successful
run until the next `set_input`, run or `reset_state`. Each function keeps the model alive.

A wrong argument is a TypeError or a ValueError. A bad model, a failed run, and a call out of order
or from the wrong thread are a ModelError.
"""

from __future__ import annotations

from typing import Any

from packcall.ffi import Device, ModelError, Module, register_func
from packcall.ffi._native import make_module
from packcall.runtime.tflite._file import ModelFile, read_model
from packcall.runtime.tflite._interpreter import Engine
from packcall.runtime.tflite._ports import to_value
from packcall.runtime.tflite._state import Exclusive, PerThread, State

CREATE = "packcall.tflite.create"
UNNAMED = "the model"
MAX_THREADS = 256

_DEFAULTS = {"runtime_target": "cpu", "num_threads": 1, "engine": "auto", "name": UNNAMED}
_CHOICES = {"runtime_target": ("cpu",), "engine": ("auto", "interpreter")}
_TYPES = {"bool", "float16", "float32", "float64", "complex64", "complex128"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


def _create(data: object, dev: object, options: dict[str, Any]) -> Module:
    if not (isinstance(data, bytes) and isinstance(dev, Device) and isinstance(options, dict)):
        raise TypeError(f"{CREATE} takes a model's bytes, a device and a dict of options")
    if dev.kind != "cpu":
        raise ValueError(f"a TFLite model needs a cpu device, not {dev}")
    dev._require()
    options = {**_DEFAULTS, **options}
    _check_options(options)
    file = read_model(data, options["name"])
    _check_types(file)
    engine = Engine(file, options["num_threads"])
    return _module(engine, PerThread(engine))


def _check_options(options: dict[str, Any]) -> None:
    for option, value in options.items():
        if option not in _DEFAULTS:
            raise ValueError(f"unknown option {option!r}. The options are {', '.join(_DEFAULTS)}.")
        expected = type(_DEFAULTS[option])
        if type(value) is not expected:
            raise TypeError(f"{option} must be {expected.__name__}, not {type(value).__name__}")
    for option, choices in _CHOICES.items():
        if options[option] not in choices:
            allowed = " or ".join(map(repr, choices))
            raise ValueError(f"{option} must be {allowed}, not {options[option]!r}")
    if not 1 <= options["num_threads"] <= MAX_THREADS:
        raise ValueError(f"num_threads must be 1 to {MAX_THREADS}, not {options['num_threads']}")


def _check_types(file: ModelFile) -> None:
    for role, tensors in ("input", file.inputs), ("output", file.outputs):
        for tensor in tensors:
            if tensor.type not in _TYPES:
                raise ModelError(
                    f"{role} {tensor.name!r} of {file.name} has type {tensor.type}. "
                    "Inputs and outputs must be bool or one of NumPy's numeric types."
                )


def _module(engine: Engine, states: PerThread | Exclusive) -> Module:
    description = {
        "engine": engine.name,
        "engine_version": engine.version,
        "load_ms": engine.load_ms,
        "inputs": [to_value(info) for info in engine.inputs],
        "outputs": [to_value(info) for info in engine.outputs],
    }
    functions = {
        "set_input": states.bind(State.set_input),
        "invoke": states.bind(State.invoke),
        "run": states.bind(State.invoke),
        "get_input": states.bind(State.get_input),
        "get_output": states.bind(State.get_output),
        "infer": states.bind(State.infer),
        "reset_state": states.bind(State.reset_state),
        "instance": lambda: _module(engine, Exclusive(engine)),
        "describe": lambda: description,
    }
    return make_module(engine.file.name, functions)


register_func(CREATE, _create)
