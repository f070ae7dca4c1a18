"""Which of a model's layers to leave in float. A layer goes by the name of its first output."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from packcall._compare._layers import LayerTally
from packcall._compare._pairing import is_product
from packcall._inference import Prepared, infer
from packcall._job import Workload
from packcall.ffi import Device
from packcall.runtime._model._graph import Layer

_REACH = 3  # So many layers may lie between a product and the tensor that shows its error.


class Layers:
    """The layers of a float model, as its quantiser sees them.

    Attributes:
        tail: Those that no convolution or matrix product follows. They always stay in float. They
            do little work, and a detector's join scores to pixels, which no one scale can hold.
        products: The convolutions and matrix products.
    """

    def __init__(self, model: Workload) -> None:
        self._model = model
        self._layers = [each for each in model.graph("quantize").layers if each.outputs]
        self._makers = {x.name: layer for layer in self._layers for x in layer.outputs}
        self.products = {each.name for each in self._layers if is_product(each)}
        needed = set(self.products)
        for layer in reversed(self._layers):
            if layer.name in needed:
                needed.update(each.name for each in self._sources(layer))
        self.tail = [each.name for each in self._layers if each.name not in needed]

    def blamed(self, candidate: Workload, dev: Device, cases: Sequence[Prepared]) -> list[str]:
        """Run both models, and return the tensors at which error enters, the worst first."""
        sides = self._model, candidate
        tally = LayerTally(*sides)
        models = [each.create(dev, tally.names(side)) for side, each in enumerate(sides)]
        positions = list(zip(tally.positions(0), tally.positions(1)))
        for case in cases:
            (ours,), (theirs,) = (infer(each, [case]) for each in models)
            for layer, (a, b) in enumerate(positions):
                tally.add(layer, ours.outputs[a], theirs.outputs[b])
        return [each.name for each in tally.suspects()]

    def widened(self, in_float: Sequence[str], blamed: Sequence[str], how_many: int) -> list[str]:
        """Return the layers in float, in running order, with the causes of so many more tensors."""
        chosen, tail = set(in_float), set(self.tail)
        for name in blamed:
            if how_many and (causes := self._causes(self._makers[name], chosen | tail)):
                chosen, how_many = chosen | causes, how_many - 1
        return [each.name for each in self._layers if each.name in chosen]

    def _causes(self, blamed: Layer, in_float: Collection[str]) -> set[str]:
        """Return a layer and, unless it is a product, those back to the nearest product.

        Error that enters at a layer in float comes from rounding its input. The layers that give
        that input are then the cause.
        """
        causes, seen, waiting = set(), set(), [(blamed, 0)]
        for layer, steps in waiting:  # The list grows as the walk goes on.
            if layer.name in seen or steps > _REACH:
                continue
            seen.add(layer.name)
            if layer.name in in_float:
                waiting += ((each, steps) for each in self._sources(layer))
                continue
            causes.add(layer.name)
            if layer.name not in self.products:
                waiting += ((each, steps + 1) for each in self._sources(layer))
        return causes

    def _sources(self, layer: Layer) -> list[Layer]:
        return [self._makers[each.name] for each in layer.inputs if each.name in self._makers]
