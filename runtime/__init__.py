"""Models, and the means to feed and time them. Importing this registers their global functions."""

from packcall.runtime import _board, _doctor, tflite  # noqa: F401
from packcall.runtime._measure import _sensors  # noqa: F401

__all__ = ["tflite"]
