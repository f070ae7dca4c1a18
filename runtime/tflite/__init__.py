"""Run TFLite models, on this machine or on a remote device."""

from packcall.runtime.tflite._model import Model, create
from packcall.runtime.tflite._ports import TensorInfo

__all__ = ["Model", "TensorInfo", "create"]
