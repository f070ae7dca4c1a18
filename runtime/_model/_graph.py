"""The layers inside a model, in terms that every format shares."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import NamedTuple

from packcall.runtime._model._profile import OperatorTime
from packcall.runtime._model._tensors import TensorInfo

UNKNOWN_SHAPE = (-1,)  # An inner tensor has this if not even its rank is known.
SAMPLE_BYTES = 64


class Layer(NamedTuple):
    """One operator of the file. Constants are not among its inputs."""

    operator: str
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    macs: int  # Multiply-accumulates, of convolutions, matrix products and recurrent cells.
    weights_sample: bytes  # The start of its first constant tells it from a layer of its shape.

    @property
    def name(self) -> str:
        return self.outputs[0].name if self.outputs else ""


class Graph(abc.ABC):
    """One signature of a model. Shapes are those stored in the file, and no name is repeated."""

    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    layers: list[Layer]
    """In an order in which they can run."""
    weights: dict[str, int]
    """How many parameters there are of each type, the commonest first."""

    def total_macs(self) -> int | None:
        """The multiply-accumulates of a run, or None if some layer's are not known."""
        return sum(each.macs for each in self.layers)

    def passed_on(self, tensor: TensorInfo) -> TensorInfo:
        """A layer's output as later layers get it, which may be after an operator quantises it."""
        return tensor

    def float_name(self, tensor: TensorInfo) -> str:
        """What a tensor was called before the model was quantised."""
        return tensor.name

    @abc.abstractmethod
    def exposing(self, names: Sequence[str]) -> bytes:
        """Return the model with these inner tensors as further outputs, after its own."""

    @abc.abstractmethod
    def layers_of(self, steps: Sequence[OperatorTime]) -> list[Layer | None]:
        """Say which layer each step of a profile ran, or None where that is not certain."""

    def extra(self, names: Sequence[str]) -> list[str]:
        """Those of the names that are not outputs already. An unknown one is a ValueError."""
        known = {each.name for layer in self.layers for each in layer.outputs}
        for name in names:
            if name not in known:
                raise ValueError(
                    f"no layer of the model gives a tensor {name!r}. `packcall inspect --layers` "
                    "lists them."
                )
        own = {each.name for each in self.outputs}
        return [name for name in dict.fromkeys(names) if name not in own]
