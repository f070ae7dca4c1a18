"""A model's inputs and outputs: what they are, and whether an index, a name or a value fits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from packcall.ffi import Tensor


class TensorInfo(NamedTuple):
    """An input or output of a model.

    A quantised value `q` stands for `(q - zero_point) * scale`. `scale` is 0.0 when the tensor is
    not quantised, or has a scale for each channel.
    """

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    scale: float
    zero_point: int

    def __str__(self) -> str:
        return f"{self.name!r} ({_summary(self)})"


def to_value(info: TensorInfo) -> dict[str, Any]:
    """The form in which a `TensorInfo` crosses a packed call."""
    return {**info._asdict(), "shape": list(info.shape), "dtype": info.dtype.name}


def from_value(value: dict[str, Any]) -> TensorInfo:
    shape, dtype = tuple(value["shape"]), np.dtype(str(value["dtype"]))
    return TensorInfo(value["name"], shape, dtype, value["scale"], value["zero_point"])


def positions(infos: Sequence[TensorInfo]) -> dict[str, int]:
    """The position of each name. One that is used twice means its first use."""
    return {info.name: i for i, info in reversed(list(enumerate(infos)))}


class Ports:
    """The inputs of a model, or its outputs."""

    def __init__(self, role: str, infos: Sequence[TensorInfo]) -> None:
        self.infos = infos
        self._role = role
        self._positions = positions(infos)

    def __str__(self) -> str:
        return ", ".join(f"{i}: {info}" for i, info in enumerate(self.infos)) or "none"

    def find(self, key: object) -> int:
        """The position that an index or a name stands for."""
        if type(key) is int:
            if 0 <= key < len(self.infos):
                return key
        elif isinstance(key, str):
            if key in self._positions:
                return self._positions[key]
        else:
            raise TypeError(f"an {self._role} is chosen by index or name, not {type(key).__name__}")
        raise ValueError(f"the model has no {self._role} {key!r}. Its {self._role}s are {self}.")

    def accept(self, position: int, value: object) -> NDArray[Any]:
        """View `value` as an array, if it has exactly the type and shape of this port."""
        info = self.infos[position]
        if not isinstance(value, Tensor):
            raise TypeError(
                f"{self._role} {info} takes a NumPy array or a tensor, not {type(value).__name__}"
            )
        array = np.asarray(value)
        if array.dtype != info.dtype:
            raise TypeError(f"{self._role} {info} was given {_summary(array)}. {_cast_hint(info)}")
        if array.shape != info.shape:
            raise ValueError(
                f"{self._role} {info} was given {_summary(array)}.{_shape_hint(info, array)}"
            )
        return array


def _summary(tensor: TensorInfo | NDArray[Any]) -> str:
    return f"{tensor.dtype} {list(tensor.shape)}"


def _cast_hint(info: TensorInfo) -> str:
    if info.scale:
        return f"Nothing is cast: quantise with scale {info.scale:g}, zero point {info.zero_point}."
    return f"Nothing is cast: use .astype({info.dtype.name!r})."


def _shape_hint(info: TensorInfo, array: NDArray[Any]) -> str:
    return " Add the batch dimension with x[None]." if info.shape == (1, *array.shape) else ""
