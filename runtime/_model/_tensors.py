"""What a model takes and gives."""

import functools
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

STRING = "string"
_STRING_HEADER = 4  # The layout of strings in a tensor is in core/ports.h.


class TensorInfo(NamedTuple):
    """An input or output of a model."""

    name: str
    shape: tuple[int, ...]
    """With -1 for a size that only an input, or a run, will tell."""
    dtype: np.dtype[Any]
    """A type that NumPy lacks is its name, such as "string"."""
    scale: float
    """`q` stands for `(q - zero_point) * scale`. It is 0.0 unless one scale serves the tensor."""
    zero_point: int
    signature_name: str = ""
    """Its name in the signature, which converters keep when they change `name`."""
    dynamic_axes: tuple[int, ...] = ()
    """The axes whose size may differ from one run to the next."""

    def __str__(self) -> str:
        return f"{self.signature_name or self.name!r} ({self.dtype} {list(self.shape)})"

    def quantize(self, values: ArrayLike) -> NDArray[Any]:
        """Return real numbers in this tensor's type, rounded to the nearest and clipped.

        A RuntimeWarning says when most of them were clipped, as unscaled pixels are.
        """
        self._require_scale()
        array = np.asarray(values)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"only real numbers can be quantised, not {array.dtype}")
        steps = array.astype(np.float64, copy=False) / self.scale
        if np.isnan(steps).any():
            raise ValueError(f"cannot quantise NaN for {self}")
        rounded = np.trunc(steps + np.copysign(0.5, steps)) + self.zero_point
        limits = np.iinfo(self.dtype)
        # As a float, the greatest int64 rounds up to one that does not fit.
        greatest = min(limits.max, int(np.nextafter(float(limits.max + 1), 0)))
        # One step past the end is no mistake: 1.0 is that for many an input from -1 to 1.
        clipped = np.count_nonzero((rounded < limits.min - 1.0) | (rounded > limits.max + 1.0))
        if 2 * clipped > array.size:
            low, high = self.dequantize(np.array([limits.min, limits.max], self.dtype))
            warnings.warn(
                f"quantize() clipped {clipped / array.size:.0%} of the values: {self} holds "
                f"{low:g} to {high:g}, and these span {array.min():g} to {array.max():g}. Scale "
                "them as in the model's training first.",
                RuntimeWarning,
                stacklevel=2,
            )
        return np.asarray(rounded.clip(float(limits.min), float(greatest)), self.dtype)

    def dequantize(self, values: ArrayLike) -> NDArray[np.float32]:
        """Return the real numbers that values of this tensor's type stand for."""
        self._require_scale()
        array = np.asarray(values)
        if array.dtype.kind not in "iu":
            raise TypeError(f"only integers can be dequantised, not {array.dtype}")
        return np.asarray((array.astype(np.float64) - self.zero_point) * self.scale, np.float32)

    def _require_scale(self) -> None:
        if not self.scale or np.dtype(self.dtype).kind not in "iu":
            raise ValueError(f"{self} is not quantised, or has a scale for each channel")


_NUMPY_TYPES = {"bool", "float16", "float32", "float64", "complex64", "complex128"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


def infos(ports: Iterable[Sequence[Any]]) -> tuple[TensorInfo, ...]:
    """Convert what `port_value` in core/ports.c gives."""
    return tuple(
        TensorInfo(name, shape, np.dtype(kind) if kind in _NUMPY_TYPES else kind, *rest)
        for name, shape, kind, *rest in ports
    )


def positions(tensors: Sequence[TensorInfo]) -> dict[str, int]:
    """Return the position that each name stands for, by the rules of `ports_find`."""
    backwards = list(enumerate(tensors))[::-1]
    by_alias = {each.signature_name: i for i, each in backwards if each.signature_name}
    return {each.name: i for i, each in backwards} | by_alias


def pack_strings(values: Any) -> NDArray[np.uint8]:
    """Return an array of str or bytes as the tensor that holds it. Text becomes UTF-8."""
    array = np.asarray(values, object)
    items = [each.encode() if isinstance(each, str) else each for each in array.flat]
    for each in items:
        if not isinstance(each, bytes):
            raise TypeError(f"an input of strings takes str or bytes, not {type(each).__name__}")
    width = max(map(len, items), default=0)
    rows = (len(each).to_bytes(_STRING_HEADER, "little") + each.ljust(width) for each in items)
    return np.frombuffer(bytearray().join(rows), np.uint8).reshape(
        *array.shape, _STRING_HEADER + width
    )


def unpack_strings(tensor: Any) -> NDArray[np.object_]:
    """Return the strings in such a tensor as LiteRT gives them: an array of bytes objects."""
    packed = np.asarray(tensor)
    rows = (row.tobytes() for row in packed.reshape(-1, packed.shape[-1]))
    items = [row[_STRING_HEADER:][: int.from_bytes(row[:_STRING_HEADER], "little")] for row in rows]
    return np.array(items, object).reshape(packed.shape[:-1])


class Outputs(tuple["NDArray[Any]", ...]):
    """The outputs of one run: a tuple of NumPy arrays that can also be indexed by name."""

    __slots__ = ()
    _infos: ClassVar[tuple[TensorInfo, ...]] = ()
    _positions: ClassVar[dict[str, int]] = {}

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            if key not in self._positions:
                listed = ", ".join(map(str, self._infos))
                raise KeyError(f"the model has no output {key!r}. Its outputs are {listed}.")
            key = self._positions[key]
        return tuple.__getitem__(self, key)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_outputs, (self._infos, tuple(self))


@functools.lru_cache
def outputs_class(tensors: tuple[TensorInfo, ...]) -> type[Outputs]:
    """Return an `Outputs` whose class holds the names, so that a run builds only a tuple."""
    members = {"__slots__": (), "_infos": tensors, "_positions": positions(tensors)}
    return type("Outputs", (Outputs,), members)


def _restore_outputs(tensors: tuple[TensorInfo, ...], arrays: tuple[NDArray[Any], ...]) -> Outputs:
    return outputs_class(tensors)(arrays)
