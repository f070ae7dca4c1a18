"""Writes TFLite models for the tests and the demo. It is not installed with packcall.

`modelgen.tiny` has models whose results NumPy can check, `mobilenet_v2` is one that does real
work, and `Builder` makes others. Each gives the bytes of a `.tflite` file, the same every time.
"""

from modelgen import tiny
from modelgen._builder import Builder, Graph, Tensor
from modelgen._mobilenet import mobilenet_v2

__all__ = ["Builder", "Graph", "Tensor", "mobilenet_v2", "tiny"]
