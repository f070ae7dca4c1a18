"""Where a model runs: the CPU, a GPU, an Edge TPU or an external delegate.

A `Target` is checked without any device, because libedgetpu fails without a word on a bad value,
and ignores an option that it does not know. The modules in this folder find, lock and explain
devices. Each format puts its own models on them.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from packcall.ffi import ModelError

if TYPE_CHECKING:
    from packcall.runtime._model._info import ModelInfo

_DEVICE = re.compile(r"(usb|pci)?(:[0-9]{1,9})?")
_DEVICES = "usb, pci, usb:N, pci:N or :N"
_TPU_OPTIONS = {
    "Performance": ("Low|Medium|High|Max", "Low, Medium, High or Max"),
    "Usb.AlwaysDfu": ("True|False", "True or False"),
    "Usb.MaxBulkInQueueLength": ("1?[0-9]{1,2}|2[0-4][0-9]|25[0-6]", "from 0 to 256"),
}


class Target(NamedTuple):
    """`parse` makes one."""

    kind: str  # "cpu", "gpu" or "edge_tpu".
    device: str  # Which one of its kind, such as "usb:0", or "" for any.
    delegate: str | None
    options: dict[str, str]

    def __str__(self) -> str:
        return f"{self.kind}:{self.device}" if self.device else self.kind

    @property
    def on_cpu(self) -> bool:
        return self.kind == "cpu" and self.delegate is None

    def for_tpu(self) -> Target:
        """Check the options as libedgetpu's. pycoral gives the device among them."""
        options = dict(self.options)
        device = self.device
        if "device" in options:
            given = check_device(options.pop("device"))
            if device and given != device:
                raise ValueError(f"the target's device is {device!r}, but the option's {given!r}")
            device = given
        for key, value in options.items():
            if key not in _TPU_OPTIONS:
                known = ", ".join(_TPU_OPTIONS)
                raise ValueError(f"libedgetpu has no option {key!r}. It has device, {known}.")
            pattern, expected = _TPU_OPTIONS[key]
            if not re.fullmatch(pattern, value):
                raise ValueError(f"{key} must be {expected}, not {value!r}")
        return Target("edge_tpu", device, self.delegate, options)

    def check_engine(self, engine: str) -> None:
        if self.kind == "gpu":
            if engine == "interpreter":
                raise ValueError("a GPU needs the native engine, not the interpreter")
        elif engine == "native" and not self.on_cpu:
            raise ValueError("a delegate, such as the Edge TPU's, needs the interpreter engine")

    def check_model(self, name: str, info: ModelInfo) -> None:
        """Refuse the wrong one of a model's two files, and name the other."""
        file = os.path.basename(name)
        stem = file.removesuffix(".tflite")
        if self.kind == "edge_tpu" and not info.edge_tpu:
            if file.endswith((".onnx", ".so", ".tar")):
                raise ModelError(
                    f"{name} cannot run on an Edge TPU. Convert its source to an int8 TFLite "
                    "model, and give that to edgetpu_compiler."
                )
            source, wanted = (file, stem) if stem != file else ("MODEL.tflite", "MODEL")
            raise ModelError(
                f"{name} is not compiled for the Edge TPU, so all of it would run on the CPU. "
                f"Use {wanted}_edgetpu.tflite, which `edgetpu_compiler {source}` writes."
            )
        # tflite/core says the same to any other caller.
        if info.edge_tpu and (self.on_cpu or self.kind == "gpu"):
            plain = stem.removesuffix("_edgetpu")
            wanted = f", {plain}.tflite" if plain != stem and stem != file else ""
            raise ModelError(
                f"{name} is compiled for the Edge TPU ('edgetpu-custom-op') and cannot run on the "
                f"{self.kind.upper()}. Use the model that it was compiled from{wanted}, or the "
                "target edge_tpu."
            )


def parse(target: object, delegate: object = None, options: object = None) -> Target:
    if not isinstance(target, str):
        raise TypeError(f"runtime_target must be a str, not {type(target).__name__}")
    if not isinstance(delegate, (str, os.PathLike, type(None))):
        raise TypeError(f"delegate is a library's name or path, not {type(delegate).__name__}")
    name = None if delegate is None else os.fsdecode(delegate)
    if name is not None and (not name or "\0" in name):
        raise ValueError(f"delegate is a library's name or path, not {name!r}")
    parsed = Target(*_kind_and_device(target), name, _plain_options(options))
    if parsed.on_cpu and parsed.options:
        raise ValueError("a delegate's options need a delegate, or the target edge_tpu or gpu")
    if parsed.kind == "gpu" and name is not None:
        raise ValueError("give the target gpu or a delegate, not both")
    return parsed.for_tpu() if parsed.kind == "edge_tpu" else parsed


def _kind_and_device(target: str) -> tuple[str, str]:
    if target in ("cpu", "gpu", "edge_tpu"):
        return target, ""
    if target.startswith("gpu:"):
        if not re.fullmatch("gpu:[0-9]{1,9}", target):
            raise ValueError(f"a GPU is named gpu or gpu:N, not {target!r}")
        return "gpu", str(int(target[4:]))
    device = target.removeprefix("edge_tpu:")
    if device == target or not device:
        raise ValueError(
            "runtime_target must be 'cpu', 'edge_tpu' or 'edge_tpu:DEVICE', or 'gpu' or 'gpu:N', "
            f"not {target!r}"
        )
    return "edge_tpu", check_device(device)


def check_device(device: str) -> str:
    if not isinstance(device, str):
        raise TypeError(f"an Edge TPU is named by a str, such as 'usb:0', not {device!r}")
    named = f":{device}" if device.isdecimal() else device
    if not _DEVICE.fullmatch(named):
        raise ValueError(f"an Edge TPU is named {_DEVICES}, not {device!r}")
    return named


def _plain_options(options: object) -> dict[str, str]:
    if options is None:
        return {}
    if not isinstance(options, Mapping):
        raise TypeError(f"delegate_options must be a dict, not {type(options).__name__}")
    for key, value in options.items():
        if not (isinstance(key, str) and isinstance(value, (str, int, float, os.PathLike))):
            raise TypeError(
                f"a delegate's option maps a str to text or a number: {key!r}={value!r}"
            )
        if not key or "\0" in f"{key}{value}":
            raise ValueError(f"a delegate's option needs a name, and no NUL: {key!r}={value!r}")
    return {key: str(value) for key, value in options.items()}
