"""Where two models part: the signal-to-noise ratio of each inner tensor that both have.

Error that has entered spoils every later tensor, so the worst tensor says little. A layer is blamed
by how much more noise leaves it than came in. What rounding its output adds is allowed for, and so
is what is negligible beside the worst tensor's noise. So no fixed threshold is needed.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from packcall._compare._pairing import pair_tensors
from packcall._compare._sides import aligned, alike
from packcall._data._arrays import real_values
from packcall._job import Workload
from packcall.results._comparison import LayerDifference

if TYPE_CHECKING:
    from numpy.typing import NDArray

MAX_CASES = 8  # One picture gives megabytes of tensors.

_MAX_DB = 200.0  # That of equal tensors, as JSON has no infinity.
_ROUNDINGS = 30  # A healthy quantised layer adds up to so many times the noise of one rounding.
_NEGLIGIBLE = 0.01  # Of the worst tensor's noise. Without it, any first error would be blamed.
_MASKED = -1e30  # Attention hides a score with -inf or the least float, which is no signal.


class LayerTally:
    def __init__(self, a: Workload, b: Workload) -> None:
        self._graphs = a.graph("--layers"), b.graph("--layers")
        self._pairs = pair_tensors(*self._graphs)
        if not self._pairs:
            raise ValueError("--layers found no inner tensor that both models have")
        self._signal, self._noise = np.zeros((2, len(self._pairs)))
        self._sizes = np.zeros(len(self._pairs))

    def names(self, side: int) -> list[str]:
        return [pair[side].info.name for pair in self._pairs]

    def positions(self, side: int) -> list[int]:
        """Where each of those tensors is among the outputs of a model that exposes them."""
        graph, names = self._graphs[side], self.names(side)
        outputs = [*(each.name for each in graph.outputs), *graph.extra(names)]
        positions = {name: at for at, name in reversed(list(enumerate(outputs)))}
        return [positions[name] for name in names]

    def add(self, position: int, ours: NDArray[Any], theirs: NDArray[Any]) -> None:
        a, b = (each.info for each in self._pairs[position])
        x, y = real_values(a, ours).astype(np.float64), real_values(b, theirs).astype(np.float64)
        y = aligned(y, x.shape) if alike(y.shape, x.shape) else y
        x, y = x.ravel(), y.ravel()
        if x.size == y.size:
            is_masked = (x == y) & (x < _MASKED)
            x, y = x[~is_masked], y[~is_masked]
        with np.errstate(all="ignore"):
            noise = np.square(x - y).sum() if x.size == y.size else math.inf
            self._signal[position] += np.square(x).sum()
        self._noise[position] += noise
        self._sizes[position] += x.size

    def result(self) -> tuple[list[LayerDifference], str | None]:
        """The layers in running order, and the name of the one where most error enters."""
        found, noisier = self._differences(_ROUNDINGS, _NEGLIGIBLE)
        worst = max(noisier or found, key=lambda each: each.added_db)
        differs = any(each.sqnr_db < _MAX_DB for each in found)
        return found, worst.name if differs else None

    def suspects(self) -> list[LayerDifference]:
        """Return the layers at which error enters, the worst first.

        This allows for less than `result`, which looks for a fault. A healthy layer's error can be
        removed too, and so can a small early one that later layers enlarge.
        """
        _, noisier = self._differences(_ROUNDINGS / 10, _NEGLIGIBLE / 100)
        return sorted(noisier, key=lambda each: -each.added_db)

    def _differences(
        self, roundings: float, negligible: float
    ) -> tuple[list[LayerDifference], list[LayerDifference]]:
        """Return every layer, and those that more noise leaves than came in."""
        with np.errstate(all="ignore"):
            signal = np.maximum(self._signal, 1e-30)
            shares = np.nan_to_num(self._noise / signal, nan=1e20).clip(1e-20, 1e20)
        negligible = max(negligible * min(shares.max(), 1), 1e-20)
        measured = {a.name: i for i, (a, _) in enumerate(self._pairs)}
        carried: dict[str, float] = {}  # The share of noise in each tensor, or in its sources.
        found, noisier = [], []
        for layer in self._graphs[0].layers:
            came_in = max((carried.get(each.name, 0) for each in layer.inputs), default=0)
            for tensor in layer.outputs:
                if (i := measured.get(tensor.name)) is None:
                    carried[tensor.name] = came_in
                    continue
                carried[tensor.name] = share = float(shares[i])
                a, b = self._pairs[i]
                rounding = (a.info.scale**2 + b.info.scale**2) / 12 * self._sizes[i] / signal[i]
                allowed = min(came_in, 1) + roundings * rounding + negligible
                added = 10 * math.log10(max(min(share, 1) / allowed, 1e-20))
                sqnr = min(-10 * math.log10(share), _MAX_DB)
                found.append(LayerDifference(a.name, layer.operator, sqnr, added, b.name))
                if share > 1.001 * came_in:  # A layer that only passes noise on is never blamed.
                    noisier.append(found[-1])
        return found, noisier
