"""A description of a model's input or output, for tests that need no model."""

from types import SimpleNamespace

import numpy as np

from packcall._data._inputs import Feeder
from packcall._options import Preprocess
from packcall._options._declaring import parse
from packcall._recipe._sources import Statements
from packcall.runtime._model._metadata import Metadata
from packcall.runtime.tflite import TensorInfo


def info(shape, dtype="float32", *, name="x", scale=0.0, zero_point=0):
    return TensorInfo(
        name=name, shape=shape, dtype=np.dtype(dtype), scale=scale, zero_point=zero_point
    )


def load_inputs(infos, given, **options):
    """Read a value for each input of a model that states nothing, whose types may be any."""
    blank = SimpleNamespace(path=None, metadata=Metadata(), info=SimpleNamespace(outputs=()))
    stated = Statements(blank, parse(Preprocess, options), infos)
    return Feeder(infos, stated.recipes(infos), None, stated.picture_flags, pipes={}).load(given)
