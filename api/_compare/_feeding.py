"""Giving two models the same real numbers, whatever their types and layouts.

Each case is made again for each side, so a folder of any size needs the memory of a few files. A
picture is decoded only once for each size that it is brought to.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from packcall._arguments import AmbiguityError
from packcall._compare._sides import Pairing, aligned, alike
from packcall._data._arrays import from_real, real_range, real_values
from packcall._data._folders import Case
from packcall._data._inputs import Input, PixelCache, random_inputs
from packcall._job import Workload
from packcall._recipe._sources import channels_of, is_open, stated_in, with_fields, with_stand_in
from packcall.results._document import Recipe
from packcall.runtime import TensorInfo

_NOTABLE_SHARE = 0.02  # Of an input's range.


def share_recipes(a: Workload, b: Workload, inputs: Pairing) -> None:
    """Give each model what only the other's files state. If neither states a mean, any will do."""
    for ours, theirs in zip(inputs.a, inputs.b):
        if not (ours.name in a.recipes and theirs.name in b.recipes):
            continue
        sides = [(a.recipes, ours), (b.recipes, theirs)]
        if all(is_open(recipes[info.name], "mean") for recipes, info in sides):
            recipes, info = max(sides, key=lambda side: side[1].scale)
            recipes[info.name] = with_stand_in(recipes[info.name], info)
        one, other = a.recipes[ours.name], b.recipes[theirs.name]
        a.recipes[ours.name] = _borrowing(one, ours, other, theirs)
        b.recipes[theirs.name] = _borrowing(other, theirs, one, ours)


def _borrowing(recipe: Recipe, info: TensorInfo, other: Recipe, other_info: TensorInfo) -> Recipe:
    """A flag that only one side has is meant to make a difference, and so is not borrowed."""
    stated = stated_in(other, other_info)
    wanted = (x for x in stated if is_open(recipe, x) and other.sources[x] != "flag")
    for name in list(wanted):
        if getattr(recipe, name) is None or name not in ("mean", "std"):
            source = "default" if is_open(other, name) else "model"
            recipe = with_fields(recipe, {name: stated[name]}, source, channels_of(info))
    return recipe


class PairFeeder:
    """Makes each case's inputs. `loaded` are A's, with the sizes that they have once loaded."""

    def __init__(
        self,
        workloads: Sequence[Workload],
        pairing: Pairing,
        loaded: Sequence[TensorInfo],
        pipes: dict[str, bytes] | None,
    ) -> None:
        (a, b), self._positions = workloads, pairing.positions
        self.warnings: dict[str, None] = {}
        # B's inputs take A's names, which are those that files and archives go by.
        theirs = [
            info._replace(
                name=ours.name,
                signature_name=ours.signature_name,
                shape=_sized(info, ours),
                dynamic_axes=tuple(set(info.dynamic_axes) & set(ours.dynamic_axes)),
            )
            for ours, info in zip(loaded, pairing.b)
        ]
        recipes = {
            x.name: b.recipes[y.name] for x, y in zip(loaded, pairing.b) if y.name in b.recipes
        }
        cache = PixelCache()
        self._feeders = (
            a.feeder(list(loaded), pipes=pipes, cache=cache),
            b.feeder(theirs, recipes=recipes, pipes=pipes, cache=cache),
        )
        self._infos = [list(map(x.at_picture_size, x.infos)) for x in self._feeders]
        self._a = a

    def inputs(self, side: int, case: Case) -> list[Input]:
        """Return a side's inputs, in its model's order. Both must be able to take the case."""
        pairs = self._read(case) if case.given else self._random(case.seed)
        order = self._positions if side else range(len(pairs))
        return [pair[side] for _, pair in sorted(zip(order, pairs), key=lambda each: each[0])]

    def _random(self, seed: int) -> list[tuple[Input, Input]]:
        """Draw in the coarser type, whose values the finer can hold, within what both can hold."""
        pairs = list(zip(*self._infos))
        sources = [max(each, key=_coarseness) for each in pairs]
        self._a.check_named_sizes(sources)
        inputs = []
        for (a, b), source, drawn in zip(pairs, sources, random_inputs(sources, seed)):
            if a.scale and b.scale:
                steps = np.round(np.array([real_range(a), real_range(b)]) / source.scale, 6)
                low = math.ceil(steps[:, 0].max()) + source.zero_point
                high = math.floor(steps[:, 1].min()) + source.zero_point
                values = low + (drawn.values.astype(np.int64) - low) % max(high - low + 1, 1)
                drawn = drawn._replace(values=np.asarray(values, source.dtype))
            inputs.append((self._convert(drawn, source, a), self._convert(drawn, source, b)))
        return inputs

    def _read(self, case: Case) -> list[tuple[Input, Input]]:
        ours = self._load(case, 0)
        theirs = ours if self._feeders[0] == self._feeders[1] else self._load(case, 1)
        if isinstance(ours, list) and isinstance(theirs, list):
            # Each side takes a picture at its own size.
            both = zip(ours, theirs, *self._infos)
            return [(x, y if x.frame else self._convert(x, a, b)) for x, y, a, b in both]
        # An array has the type of one side, and is converted for the other.
        for side, (read, other) in enumerate([(ours, theirs), (theirs, ours)]):
            if isinstance(read, list):
                if isinstance(other, ValueError) and any(each.frame for each in read):
                    raise other
                return [
                    (self._convert(each, source, a), self._convert(each, source, b))
                    for each, source, a, b in zip(read, self._infos[side], *self._infos)
                ]
        assert isinstance(ours, ValueError)
        raise ours

    def _load(self, case: Case, side: int) -> list[Input] | ValueError:
        try:
            inputs = self._feeders[side].load(case.given)
        except AmbiguityError:
            raise
        except ValueError as error:
            return error
        self.warnings.update({each.warning: None for each in inputs if each.warning})
        return inputs

    def _convert(self, value: Input, source: TensorInfo, to: TensorInfo) -> Input:
        if not alike(source.shape, to.shape):
            raise ValueError(
                f"the models take different shapes, {list(source.shape)} and {list(to.shape)}, "
                f"for input {to.signature_name or to.name!r}. Only images can be given to both."
            )
        array = value.array if source.shape == to.shape else aligned(value.array, to.shape)
        if (source.dtype, source.scale, source.zero_point) == (to.dtype, to.scale, to.zero_point):
            return value._replace(values=array)
        real = real_values(source, array)
        if to.scale:
            low, high = real_range(to)
            slack = max(to.scale, _NOTABLE_SHARE * (high - low))
            if ((real < low - slack) | (real > high + slack)).any():
                text = f"Values were clipped for input {to}, which holds {low:.3g} to {high:.3g}."
                self.warnings[text] = None
            real = real.clip(low, high)
        how = f"converted from the other model's {source.dtype}"
        return value._replace(values=from_real(real, to), source=f"{value.source}, {how}")


def _sized(info: TensorInfo, like: TensorInfo) -> tuple[int, ...]:
    """Return B's shape, with A's sizes where it has none."""
    if len(info.shape) != len(like.shape):
        return info.shape
    return tuple(other if size < 0 else size for size, other in zip(info.shape, like.shape))


def _coarseness(info: TensorInfo) -> tuple[float, int]:
    return info.scale or float(info.dtype.kind != "f"), -info.dtype.itemsize
