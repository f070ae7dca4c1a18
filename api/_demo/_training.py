"""Pictures of cloth that are drawn, and small networks that learn to tell their patterns apart."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

if TYPE_CHECKING:
    from numpy.typing import NDArray

CLASSES = "checks", "dots", "plain", "stripes", "waves"
SIDE = 48
MEAN, STD = 128.0, 32.0

_BATCH = 32
_PATCHES = 16  # A step of training sees only so many of a picture's patches.


class Weights(NamedTuple):
    """Those of a convolution with a ReLU, and of a dense layer on its mean over the picture."""

    filters: NDArray[Any]  # Each is a row of side x side values.
    bias: NDArray[Any]
    dense: NDArray[Any]
    dense_bias: NDArray[Any]


def draw(count: int, rng: np.random.Generator) -> tuple[NDArray[np.uint8], NDArray[np.intp]]:
    """Return noisy grey pictures, at any angle, scale and contrast, and their classes."""

    def between(low: float, high: float) -> NDArray[Any]:
        return rng.uniform(low, high, (count, 1, 1)).astype(np.float32)

    y, x = np.mgrid[:SIDE, :SIDE].astype(np.float32)
    angle, frequency = between(0, np.pi), 2 * np.pi / between(6, 10)
    along = (x * np.cos(angle) + y * np.sin(angle)) * frequency + between(0, 2 * np.pi)
    across = (y * np.cos(angle) - x * np.sin(angle)) * frequency + between(0, 2 * np.pi)
    a, b = np.sin(along), np.sin(across)
    patterns = np.stack([a * b, a + b - 1, np.full_like(a, -1), a, np.sin(along + 1.5 * b)])
    classes = np.arange(count) % len(CLASSES)
    ink = np.tanh(4 * patterns[classes, np.arange(count)])
    pixels = between(100, 156) + between(10, 60) * ink + rng.normal(0, 20, ink.shape)
    return pixels.clip(0, 255).astype(np.uint8), classes


def train(
    pictures: NDArray[np.uint8],
    classes: NDArray[np.intp],
    side: int,
    channels: int,
    steps: int,
    rng: np.random.Generator,
) -> Weights:
    """Fit filters of this side by Adam, on the cross-entropy."""
    patches = sliding_window_view((pictures - np.float32(MEAN)) / STD, (side, side), (1, 2))
    weights = Weights(
        rng.standard_normal((channels, side * side), np.float32) / side,
        np.zeros(channels, np.float32),
        rng.standard_normal((len(CLASSES), channels), np.float32) / channels**0.5,
        np.zeros(len(CLASSES), np.float32),
    )
    means, squares = ([np.zeros_like(each) for each in weights] for _ in range(2))
    for step in range(steps):
        chosen = rng.integers(len(pictures), size=_BATCH)
        tops, lefts = rng.integers(patches.shape[1], size=(2, _BATCH, _PATCHES))
        batch = patches[chosen[:, None], tops, lefts].reshape(_BATCH * _PATCHES, -1)
        gradients = _gradients(weights, batch, classes[chosen])
        for weight, gradient, mean, square in zip(weights, gradients, means, squares):
            mean += 0.1 * (gradient - mean)
            square += 0.01 * (gradient**2 - square)
            weight -= 0.02 * (1 - step / steps) * mean / (np.sqrt(square) + 1e-6)
    return weights


def _gradients(weights: Weights, patches: NDArray[Any], classes: NDArray[np.intp]) -> Weights:
    hidden = np.maximum(patches @ weights.filters.T + weights.bias, 0)
    pooled = hidden.reshape(_BATCH, _PATCHES, -1).mean(axis=1)
    logits = pooled @ weights.dense.T + weights.dense_bias
    errors = np.exp(logits - logits.max(axis=1, keepdims=True))
    errors /= errors.sum(axis=1, keepdims=True)
    errors[np.arange(_BATCH), classes] -= 1
    inner = (errors @ weights.dense).repeat(_PATCHES, axis=0) * (hidden > 0) / _PATCHES
    return Weights(inner.T @ patches, inner.sum(axis=0), errors.T @ pooled, errors.sum(axis=0))
