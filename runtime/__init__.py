"""Models, and the means to run and time them. Importing this registers their global functions."""

from packcall.runtime import _doctor, _machine, _measure, _steps, tflite  # noqa: F401
from packcall.runtime._formats import inspect, load
from packcall.runtime._model import Model, ModelInfo, Outputs, Placement, Profile, TensorInfo

__all__ = [
    "Model",
    "ModelInfo",
    "Outputs",
    "Placement",
    "Profile",
    "TensorInfo",
    "inspect",
    "load",
    "tflite",
]
