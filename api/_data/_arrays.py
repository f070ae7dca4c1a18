"""Arrays in memory, in NumPy's files, as raw bytes and as sound.

Stored numbers are never cast and nothing is unpickled. An array's header is checked before its data
is read, so a wrong file costs no memory.
"""

from __future__ import annotations

import math
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from numpy.lib import format as npy

from packcall._arguments import extra
from packcall.runtime._model._tensors import STRING

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from packcall.runtime import TensorInfo

_MOST_AUDIO_CHANNELS = 8
_MAX_FRAMES = 1 << 27  # This is over 45 minutes at 48 kHz.


def holds_strings(info: TensorInfo) -> bool:
    return str(info.dtype) == STRING


def size_in_bytes(info: TensorInfo) -> int:
    return math.prod(info.shape) * info.dtype.itemsize


def read_raw(
    stream: IO[bytes], info: TensorInfo, declared: TensorInfo | None = None
) -> tuple[NDArray[Any], str]:
    """Return the values, and what they were taken for: the input's own type, unless `declared`."""
    stored = declared._replace(shape=info.shape) if declared else info
    size = size_in_bytes(stored)
    data = stream.read(size + 1)
    if len(data) != size:
        found = "more" if len(data) > size else len(data)
        hint = "" if declared else ". If it has another type, declare that with --raw"
        raise ValueError(f"input {info} takes {size} bytes, but the file has {found}{hint}")
    array = np.frombuffer(data, stored.dtype).reshape(info.shape)
    if not declared:
        return array, f"raw bytes, taken for the input's own {info.dtype}"
    note = (
        f"raw {stored.dtype}"
        + f" of scale {stored.scale:g}, zero point {stored.zero_point}" * bool(stored.scale)
    )
    return from_real(stored.dequantize(array) if stored.scale else array, info), note


def from_real(values: NDArray[Any], info: TensorInfo) -> NDArray[Any]:
    """Return real numbers in the input's type."""
    if info.scale:
        return info.quantize(values)
    with np.errstate(all="ignore"):
        converted = values.astype(info.dtype)
    if info.dtype.kind != "f" and (converted != values).any():
        raise ValueError(f"input {info} is not quantised, so it cannot hold these values")
    return converted


def read_wav(stream: IO[bytes], info: TensorInfo) -> tuple[NDArray[Any], str]:
    """Return a waveform from -1 to 1, and what was done to it. It is never resampled."""
    soundfile = extra("soundfile", "Reading .wav files", "eval")
    sizes = [size for size in info.shape if size != 1] or [1]
    if len(sizes) > 2 or (len(sizes) == 2 and sizes[1] > _MOST_AUDIO_CHANNELS):
        raise ValueError(
            f"input {info} does not take a waveform. Compute its features, and give a .npy file."
        )
    length, channels = (*sizes, 1)[:2]
    try:
        with soundfile.SoundFile(stream) as sound:
            samples = sound.read(
                min(length, _MAX_FRAMES) if length > 0 else _MAX_FRAMES, "float32", True
            )
            note = f"{sound.frames:,} samples at {sound.samplerate} Hz"
            is_longer = sound.frames > len(samples)
    except soundfile.SoundFileError as error:
        raise ValueError(
            f"the sound cannot be decoded: {getattr(error, 'error_string', error)}"
        ) from None
    if samples.shape[1] != channels:
        samples, note = samples.mean(1, keepdims=True).repeat(channels, 1), f"{note}, mixed down"
    if is_longer or len(samples) < length:
        note += f", {'cut' if is_longer else 'padded'} to {max(length, len(samples)):,}"
        samples = np.pad(samples, [(0, max(length - len(samples), 0)), (0, 0)])
    if info.dtype == np.int16 and not info.scale:
        samples = np.rint(samples * 32768).clip(-32768, 32767)
    return from_real(samples.reshape(info.shape), info), note


def read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """The shape of a .npy array, whether it is in Fortran's order, and its type."""
    try:
        first_version = npy.read_magic(stream) == (1, 0)
        read = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
        return read(stream)
    except Exception as error:  # NumPy lets the errors of Python's own parser through.
        raise ValueError("it is not an array written by numpy.save") from error


def read_npy(stream: IO[bytes], info: TensorInfo) -> NDArray[Any]:
    shape, _, dtype = read_header(stream)
    _batched(shape, dtype, info)
    if dtype.hasobject:
        raise ValueError("it holds pickled objects. Save the strings as str or bytes.")
    stream.seek(0)
    try:
        array: NDArray[Any] = npy.read_array(stream, allow_pickle=False)
    except ValueError as error:
        raise ValueError("the array is cut short. Save or copy it again.") from error
    return fitted(array, info)


def fitted(array: NDArray[Any], info: TensorInfo) -> NDArray[Any]:
    """Return the array as the input takes it, with no value changed."""
    shape = _batched(array.shape, array.dtype, info)
    return np.ascontiguousarray(array, object if holds_strings(info) else info.dtype).reshape(shape)


def _batched(shape: tuple[int, ...], dtype: np.dtype[Any], info: TensorInfo) -> tuple[int, ...]:
    """Neither byte order nor a missing batch dimension of one changes a value."""
    batched = (1, *shape) if len(shape) < len(info.shape) else shape
    sizes = enumerate(zip(batched, info.shape))
    takes = all(size == wanted or axis in info.dynamic_axes for axis, (size, wanted) in sizes)
    typed = dtype.kind in "OSU" if holds_strings(info) else dtype.newbyteorder("=") == info.dtype
    if typed and len(batched) == len(info.shape) and takes:
        return batched
    pixels = dtype == np.uint8 and len(shape) >= 3
    raise ValueError(
        f"it holds {dtype} {list(shape)}, which does not fit input {info}. Nothing is cast or "
        "resized. "
        + (
            "If these are pixels, give them as an image, which is then resized and normalised."
            if pixels
            else "Give an array of that type and shape."
        )
    )
