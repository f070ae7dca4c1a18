"""Plain array steps on either side of a model, which save bytes on the link if the board does them.

Pixels are a quarter of the size of the floats that they stand for, and the boxes or the mask that a
model found are a small part of its outputs. Each step is one function, which either end may call.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from packcall.ffi import Function, register_func

if TYPE_CHECKING:
    from numpy.typing import NDArray

NO_CLASS = -1  # Of a pixel to ignore, of one that a crop left out, or of one that is NaN.
STAGE = "packcall.model.stage"

_MAX_CANDIDATES = 30_000
_PIXELS_AT_ONCE = 1 << 15


class Step(NamedTuple):
    """A function of this module that reduces one output, and its other arguments."""

    function: str
    output: int
    arguments: Mapping[str, Any]

    def apply(self, outputs: Sequence[Any]) -> list[Any]:
        """Return the outputs with this one emptied, and then what the function made of it."""
        reduced = _REDUCTIONS[self.function](np.asarray(outputs[self.output]), **self.arguments)
        kept = [np.zeros(0) if i == self.output else each for i, each in enumerate(outputs)]
        return [*kept, *reduced]


def encode(
    pixels: NDArray[np.uint8], table: NDArray[Any], channels_first: bool, shape: Sequence[int]
) -> NDArray[Any]:
    """Look up each pixel of height x width x channels in its channel's row of the table."""
    if channels_first:
        values = np.empty((len(table), *pixels.shape[:2]), table.dtype)
        for channel, row in enumerate(table):
            row.take(pixels[..., channel], out=values[channel], mode="wrap")
    elif (table == table[0]).all():
        values = table[0].take(pixels, mode="wrap")
    else:
        indices: NDArray[Any] = pixels + np.arange(0, table.size, 256, dtype=np.uint16)
        values = table.take(indices, mode="wrap")
    return values.reshape(shape)


def candidates(
    output: NDArray[Any],
    *,
    is_transposed: bool,
    first: int,
    count: int,
    has_objectness: bool,
    scale: float,
    zero_point: int,
    least: float,
    every_class: bool,
) -> tuple[NDArray[Any], ...]:
    """Find the classes that score `least` or more in a detector's rows, the best first.

    A row has `count` scores from column `first`, just after any objectness. Return each one's row,
    class and score, and that row's other columns. Without `every_class`, a row has only its best.
    """
    rows = output[0].T if is_transposed else output[0]
    if scale:
        rows = (rows.astype(np.float32) - zero_point) * np.float32(scale)
    scores = rows[:, first : first + count]
    weights = rows[:, first - 1] if has_objectness else np.ones(len(rows), np.float32)
    (cells,) = (scores.max(axis=1) * weights >= least).nonzero()
    scores = scores[cells].astype(np.float32) * weights[cells, None]
    if every_class:
        which, classes = (scores >= least).nonzero()
    else:
        which, classes = np.arange(len(cells)), scores.argmax(axis=1)
    order = np.argsort(-scores[which, classes], kind="stable")[:_MAX_CANDIDATES]
    which, classes = which[order], classes[order]
    others = rows[:, [*range(first), *range(first + count, rows.shape[1])]][cells[which]]
    return (
        cells[which].astype(np.int32),
        classes.astype(np.int32),
        scores[which, classes],
        np.ascontiguousarray(others, np.float32),
    )


def class_runs(
    output: NDArray[Any],
    *,
    axis: int | None,
    threshold: float | None,
    size: Sequence[int],
    window: Sequence[float],
) -> tuple[NDArray[Any], ...]:
    """Find the class of each pixel of a picture of this width and height, as `runs` gives them.

    The output covers the `window` of the picture: left, top, right and bottom. It has scores along
    `axis`, or one score to hold against `threshold`, or else the classes themselves.
    """
    grid = output[0].reshape((*output.shape, 1)[1:4])
    grid = np.moveaxis(grid, 0 if axis == 0 else 2, 2)
    if threshold is not None:
        grid = np.concatenate([np.full(grid.shape, threshold, np.float32), grid], axis=2)
    (ys, outside_rows), (xs, outside_columns) = (
        _centres(size[1], window[1], window[3], grid.shape[0]),
        _centres(size[0], window[0], window[2], grid.shape[1]),
    )
    if grid.shape[2] == 1:
        classes = grid[..., 0].astype(np.int16 if grid.dtype.itemsize == 1 else np.int32)
        mask = _at(classes, (ys + 0.5).astype(np.intp), (xs + 0.5).astype(np.intp))
    else:
        mask = _enlarged_argmax(grid, ys, xs)
    mask[outside_rows] = mask[:, outside_columns] = NO_CLASS
    return runs(mask)


def runs(mask: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.int32]]:
    """Return the value of each run of equal pixels, row after row, and where it ends."""
    flat = mask.ravel()
    ends = np.append(np.flatnonzero(flat[1:] != flat[:-1]) + 1, flat.size)
    return flat[ends - 1], ends.astype(np.int32)


def _centres(size: int, start: float, end: float, cells: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Place each pixel's centre among those of the cells, and say which pixels no cell covers."""
    places = (np.arange(size) + 0.5 - start) / (end - start) * cells
    return (places - 0.5).clip(0, cells - 1), (places < 0) | (places >= cells)


def _at(grid: NDArray[Any], rows: NDArray[np.intp], columns: NDArray[np.intp]) -> NDArray[Any]:
    """Indexing gives the same values, but not row after row in memory."""
    return grid.take(columns, axis=1).take(rows, axis=0)


def _enlarged_argmax(scores: NDArray[Any], ys: NDArray[Any], xs: NDArray[Any]) -> NDArray[Any]:
    """Return the best class at each place, of scores that are interpolated bilinearly.

    A class that is best at the four cells around a pixel is best between them. So only the pixels
    near a border are interpolated.
    """
    if scores.dtype.kind == "f":  # A weight of 0 would turn an infinite score into NaN.
        greatest = min(float(np.finfo(scores.dtype).max), 1e30)
        scores = scores.clip(-greatest, greatest)
    best = scores.argmax(axis=2).astype(np.int16 if scores.shape[2] < 1 << 15 else np.int32)
    if np.isnan(scores.max()):
        best[np.isnan(scores).any(axis=2)] = NO_CLASS
    around = np.pad(best, (0, 1), "edge")
    is_border = (best != around[1:, :-1]) | (best != around[:-1, 1:]) | (best != around[1:, 1:])
    tops, lefts = ys.astype(np.intp), xs.astype(np.intp)
    mask = _at(best, tops, lefts)
    pixels = np.flatnonzero(_at(is_border & (best != NO_CLASS), tops, lefts))
    for start in range(0, len(pixels), _PIXELS_AT_ONCE):
        rows, columns = np.divmod(pixels[start : start + _PIXELS_AT_ONCE], len(xs))
        top, left = tops[rows], lefts[columns]
        bottom, right = np.minimum(top + 1, len(best) - 1), np.minimum(left + 1, best.shape[1] - 1)
        down = (ys[rows] - top).astype(np.float32)[:, None]
        across = (xs[columns] - left).astype(np.float32)[:, None]
        upper = scores[top, left] * (1 - across) + scores[top, right] * across
        lower = scores[bottom, left] * (1 - across) + scores[bottom, right] * across
        mask[rows, columns] = (upper * (1 - down) + lower * down).argmax(axis=1)
    return mask


_REDUCTIONS: dict[str, Callable[..., tuple[NDArray[Any], ...]]] = {
    each.__name__: each for each in (candidates, class_runs)
}


@register_func(STAGE)
def _stage(infer: Function, encodings: Sequence[Any]) -> Callable[..., list[Any]]:
    """Return a model's `infer` with the steps around it.

    For each input, `encodings` has the other arguments of `encode`, or None. The function takes a
    `Step` or None, whether each input is still pixels, and then the inputs.
    """
    tables = [each and (np.array(each[0]), *each[1:]) for each in encodings]

    def staged(step: Sequence[Any] | None, are_pixels: Sequence[bool], *inputs: Any) -> list[Any]:
        values = (
            encode(np.asarray(value), *table) if is_pixels else value
            for value, table, is_pixels in zip(inputs, tables, are_pixels)
        )
        outputs = infer(*values)
        return Step(*step).apply(outputs) if step else list(outputs)

    return staged
