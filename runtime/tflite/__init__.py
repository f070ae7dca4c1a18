"""Run TFLite models, on this machine or on a remote device."""

from packcall.runtime._model import (
    Model,
    ModelInfo,
    OperatorTime,
    Outputs,
    Placement,
    Profile,
    Signature,
    TensorInfo,
    TypeTime,
)
from packcall.runtime.tflite import _interpreter  # noqa: F401  # It registers globals.
from packcall.runtime.tflite._format import create, inspect

__all__ = [
    "Model",
    "ModelInfo",
    "OperatorTime",
    "Outputs",
    "Placement",
    "Profile",
    "Signature",
    "TensorInfo",
    "TypeTime",
    "create",
    "inspect",
]
