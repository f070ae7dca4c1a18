"""Models, and the means to feed and time them. Importing this registers their global functions."""

from packcall.runtime import tflite

__all__ = ["tflite"]
