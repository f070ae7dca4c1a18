"""Arrays in memory, in NumPy's files, as raw bytes and as sound.

Stored numbers are never cast and nothing is unpickled. An array's header is checked before its data
is read, so a wrong file costs no memory.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from numpy.lib import format as npy

from packcall._arguments import import_optional
from packcall._data._given import Window
from packcall.runtime._model._tensors import STRING

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from packcall._options._kinds import RawType
    from packcall.runtime import TensorInfo

NOTABLY_CLIPPED = 0.05

_MOST_AUDIO_CHANNELS = 8
_MAX_FRAMES = 1 << 27  # This is over 45 minutes at 48 kHz.


def holds_strings(info: TensorInfo) -> bool:
    return str(info.dtype) == STRING


def size_in_bytes(info: TensorInfo) -> int:
    return math.prod(info.shape) * info.dtype.itemsize


def real_values(info: TensorInfo, array: NDArray[Any]) -> NDArray[Any]:
    return info.dequantize(array) if info.scale and array.dtype.kind in "iu" else array


def real_range(info: TensorInfo) -> list[float]:
    """Return the least and the greatest number that a quantised tensor can stand for."""
    limits = np.iinfo(info.dtype)
    return [(end - info.zero_point) * info.scale for end in (limits.min, limits.max)]


def clipped_share(real: NDArray[Any], info: TensorInfo) -> float:
    low, high = real_range(info)
    return float(np.mean((real < low - info.scale) | (real > high + info.scale)))


def read_raw(
    stream: IO[bytes], info: TensorInfo, declared: RawType | None = None
) -> tuple[NDArray[Any], str]:
    """Return the values, and what they were taken for: the input's own type, unless `declared`."""
    stored = _declared(declared, info) if declared else info
    size = size_in_bytes(stored)
    data = stream.read(size + 1)
    if len(data) != size:
        found = "more" if len(data) > size else len(data)
        hint = "" if declared else ". If it has another type, declare that with --raw"
        raise ValueError(f"input {info} takes {size} bytes, but the file has {found}{hint}")
    array = np.frombuffer(data, stored.dtype).reshape(info.shape)
    if not declared:
        return array, f"raw bytes, taken for the input's own {info.dtype}"
    note = f"raw {stored.dtype}"
    if stored.scale:
        note += f" of scale {stored.scale:g}, zero point {stored.zero_point}"
    return from_real(real_values(stored, array), info), note


def _declared(raw: RawType, info: TensorInfo) -> TensorInfo:
    return info._replace(dtype=np.dtype(raw.dtype), scale=raw.scale, zero_point=raw.zero_point)


def convert_to_input_type(
    array: NDArray[Any], info: TensorInfo, raw: RawType | None
) -> tuple[NDArray[Any], str | None, str | None]:
    """Suit a data set's array to an input, so that one set serves a float model and its int8 twin.

    Return the array, what was assumed, and any warning. Both texts are the same for every sample.
    """
    if holds_strings(info):
        return array, None, None
    for shape in info.shape, (1, *info.shape[1:]):
        if _sizes(array.shape) == _sizes(shape):
            array = array.reshape(shape)
            break
    if raw and raw.scale and array.dtype == raw.dtype:
        real = _declared(raw, info).dequantize(array)
        return from_real(real, info), "The arrays have the scale of --raw.", None
    if array.dtype == info.dtype:
        return array, None, None
    if array.dtype.kind != "f" and (info.scale or info.dtype.kind == "f"):
        raise ValueError(
            f"it holds {array.dtype}, and input {info} another type. Say what its numbers stand "
            f"for, as with --raw {array.dtype},SCALE,ZERO_POINT."
        )
    note, warning = f"The {array.dtype} arrays are real numbers, made {info.dtype}.", None
    if info.scale and array.size:
        low, high = real_range(info)
        if clipped_share(array, info) >= NOTABLY_CLIPPED:
            warning = (
                f"Samples were clipped: input {info} holds {low:.3g} to {high:.3g}, and their "
                "arrays go beyond that. Scale them as in the model's training, or save pixels as "
                "uint8."
            )
        array = array.clip(low, high)
    return from_real(array, info), note, warning


def _sizes(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def from_real(values: NDArray[Any], info: TensorInfo) -> NDArray[Any]:
    """Return real numbers in the input's type."""
    if info.scale:
        return info.quantize(values)
    with np.errstate(all="ignore"):
        converted = values.astype(info.dtype)
    if info.dtype.kind != "f" and (converted != values).any():
        raise ValueError(f"input {info} is not quantised, so it cannot hold these values")
    return converted


def windows_of(path: str, info: TensorInfo) -> list[Window]:
    """Cut a recording to the input's length. One that fits, or is unreadable, has no parts."""
    soundfile = _soundfile()
    try:
        length, frames = _waveform(info)[0], soundfile.info(path).frames
    except (ValueError, soundfile.SoundFileError):
        return []  # Reading it says why.
    starts = range(0, frames, length) if 0 < length < frames else ()
    return [Window(path, start, min(frames - start, length) / length) for start in starts]


def read_wav(
    stream: IO[bytes], info: TensorInfo, start: int | None = None
) -> tuple[NDArray[Any], str]:
    """Return a waveform from -1 to 1, and what was done to it. It is never resampled.

    With a `start`, it is one window of the recording. Otherwise all of that must fit.
    """
    soundfile, (length, channels) = _soundfile(), _waveform(info)
    most = min(length, _MAX_FRAMES) if length > 0 else _MAX_FRAMES
    try:
        with soundfile.SoundFile(stream) as sound:
            if start is None and sound.frames > most:
                raise ValueError(
                    f"it has {sound.frames:,} samples, and input {info} takes {most:,}"
                )
            note = f"{sound.frames:,} samples at {sound.samplerate} Hz"
            sound.seek(start or 0)
            samples = sound.read(most, "float32", True)
    except soundfile.SoundFileError as error:
        raise ValueError(
            f"the sound cannot be decoded: {getattr(error, 'error_string', error)}"
        ) from None
    if samples.shape[1] != channels:
        samples, note = samples.mean(1, keepdims=True).repeat(channels, 1), f"{note}, mixed down"
    if start is not None:
        note += f", in windows of {length:,}"
    if len(samples) < length:
        note += f", padded to {length:,}"
        samples = np.pad(samples, [(0, length - len(samples)), (0, 0)])
    if info.dtype == np.int16 and not info.scale:
        samples = np.rint(samples * 32768).clip(-32768, 32767)
    return from_real(samples.reshape(info.shape), info), note


def _soundfile() -> Any:
    return import_optional("soundfile", "Reading .wav files", "eval")


def _waveform(info: TensorInfo) -> tuple[int, int]:
    """Return the length of an input, which is -1 if it is dynamic, and its number of channels."""
    sizes = _sizes(info.shape) or [1]
    if len(sizes) > 2 or (len(sizes) == 2 and sizes[1] > _MOST_AUDIO_CHANNELS):
        raise ValueError(
            f"input {info} does not take a waveform. Compute its features, and give a .npy file."
        )
    return sizes[0], sizes[1] if len(sizes) == 2 else 1


def map_npy(path: str) -> NDArray[Any]:
    """Open a .npy file of any shape and type. Its header alone costs no memory."""
    try:
        return np.asarray(npy.open_memmap(path, "r"))
    except OSError:
        raise
    except Exception as error:  # NumPy lets the errors of Python's own parser through.
        raise ValueError("it is not a whole array written by numpy.save") from error


def read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Return the shape of a .npy array, whether it is in Fortran's order, and its type."""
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
