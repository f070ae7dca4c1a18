"""What a model's file says beside its graph, in terms that every format shares."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import NDArray

MAX_TEXT_BYTES = 16 << 20


@dataclass(frozen=True)
class Normalization:
    """A pixel from 0 to 255 stands for the real number `(pixel - mean) / std`.

    Each field has one value, or one for each channel. The default maps pixels to -1..1.
    """

    mean: tuple[float, ...] = (127.5,)
    std: tuple[float, ...] = (127.5,)

    def __post_init__(self) -> None:
        if not np.isfinite(self.mean + self.std).all() or min(self.std) <= 0:
            raise ValueError("the mean must be finite, and the std finite and above zero")

    def __str__(self) -> str:
        return f"(pixel - {listed(self.mean)}) / {listed(self.std)}"

    def apply(self, pixels: NDArray[Any]) -> NDArray[np.float64]:
        channels = pixels.shape[-1]
        for name, values in ("mean", self.mean), ("std", self.std):
            if len(values) not in (1, channels):
                raise ValueError(
                    f"the {name} has {len(values)} values, for a {channels}-channel input. "
                    "Give one value, or one for each channel."
                )
        return np.asarray((pixels - np.array(self.mean)) / np.array(self.std), np.float64)


class Detector(NamedTuple):
    """The names of the outputs of an operator that decodes boxes, and how it fills them."""

    boxes: str
    classes: str
    scores: str
    found: str  # How many boxes there are.
    class_count: int
    rows_per_box: int = 1  # A box has a row for each of its best classes.


@dataclass
class Metadata:
    """All of it is an extra: where a part is missing or unreadable, the model runs without it."""

    about: dict[str, str] = field(default_factory=dict)
    """Those of name, description, version, author and license that are filled in."""
    normalizations: dict[str, Normalization] = field(default_factory=dict)
    """By the name of an input."""
    texts: dict[str, bytes] = field(default_factory=dict)
    """The packed files that may hold class names, by name, the likeliest first."""
    label_files: dict[str, str] = field(default_factory=dict)
    """By the name of an output, the packed file that its author tied to it."""
    sigmoids: set[str] = field(default_factory=set)
    """The names of the outputs that a sigmoid gives."""
    detectors: list[Detector] = field(default_factory=list)


def listed(values: Iterable[float]) -> str:
    return ",".join(f"{value:g}" for value in values)
