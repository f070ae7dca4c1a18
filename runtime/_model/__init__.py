"""The model contract, in Python here and in C in core/. Every format keeps it."""

from packcall.runtime._model._info import (
    Format,
    ModelBytes,
    ModelInfo,
    Placement,
    Signature,
    Source,
)
from packcall.runtime._model._model import MAX_THREADS, Model, plain_shapes
from packcall.runtime._model._profile import OperatorTime, Profile, TypeTime
from packcall.runtime._model._tensors import Outputs, TensorInfo, positions

__all__ = [
    "MAX_THREADS",
    "Format",
    "Model",
    "ModelBytes",
    "ModelInfo",
    "OperatorTime",
    "Outputs",
    "Placement",
    "Profile",
    "Signature",
    "Source",
    "TensorInfo",
    "TypeTime",
    "plain_shapes",
    "positions",
]
