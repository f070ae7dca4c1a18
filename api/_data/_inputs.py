"""A model's inputs, from files, arrays and images, or from a seeded generator.

Every array has its input's type and a shape that the input takes, or is one row of its batch.
"""

from __future__ import annotations

import contextlib
import io
import os
import shutil
import tempfile
import threading
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from packcall._arguments import AmbiguityError, is_path
from packcall._data import _arrays, _images
from packcall._data._archives import Archive
from packcall._data._arrays import fitted, holds_strings
from packcall._data._encoding import Encoding, encoded, to_input
from packcall._data._given import (
    FED_BACK,
    RAW_SUFFIXES,
    Givens,
    Window,
    assign,
    holds_all,
    is_generated_input,
    names_of,
    suffix_of,
)
from packcall._data._images import Frame, Pixels
from packcall._files import Spool, check_regular
from packcall._options._kinds import RawType
from packcall.results._document import Recipe
from packcall.runtime import TensorInfo
from packcall.runtime._measure._timing import random_array

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from PIL.Image import Image

_MAX_PIPED_BYTES = 1 << 30
_MAX_CACHED_BYTES = 2 << 30
_MOST_CHANNELS = 8


class Input(NamedTuple):
    """The value for one of a model's inputs, and in words where it came from."""

    values: NDArray[Any]  # They are still pixels if there is an `encoding`.
    source: str
    warning: str | None = None
    note: str | None = None  # What was assumed of a data set's array.
    fed_by: str | None = None  # The output that gives it its value after the first frame.
    # Only a picture has the rest.
    encoding: Encoding | None = None
    frame: Frame | None = None
    recipe: Recipe | None = None
    original: Any = None  # Its file or image, to draw on.

    @property
    def array(self) -> NDArray[Any]:
        return to_input(self.values, self.encoding)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.encoding.shape if self.encoding else self.values.shape

    def is_row_of(self, info: TensorInfo) -> bool:
        """Return whether this is one sample for an input that has a fixed batch of several."""
        is_fixed = bool(info.shape) and info.shape[0] > 1 and 0 not in info.dynamic_axes
        return is_fixed and self.shape[:1] == (1,)


def first_picture(inputs: Sequence[Input]) -> Input | None:
    """Return the picture in whose frame a run's findings are given."""
    return next((each for each in inputs if each.frame), None)


def frame_of(inputs: Sequence[Input]) -> Frame | None:
    return picture.frame if (picture := first_picture(inputs)) else None


def shown(original: Any) -> Image:
    """Return a copy of an input's original, to draw on."""
    with (
        _images.open_image(original) if is_path(original) else contextlib.nullcontext(original) as x
    ):
        return _images.as_shown(x)


class PixelCache:
    """Resized pictures in a temporary file, so that several models or recipes decode each once.

    It stops growing at a limit, or at a quarter of the free space, which other files need more.
    """

    def __init__(self) -> None:
        self._spool: Spool | None = None
        self._entries: dict[Hashable, tuple[slice, tuple[int, ...], Frame]] = {}
        self._lock, self._is_full = threading.Lock(), False

    def __reduce__(self) -> tuple[Any, ...]:
        return PixelCache, ()

    def stop_growing(self) -> None:
        self._is_full = True

    def resized(self, path: str, stream: IO[bytes], info: TensorInfo, recipe: Recipe) -> Pixels:
        status, layout = os.stat(path), _images.checked_layout(info)
        file = status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns
        key = file, layout[:3], recipe.resize, recipe.crop, recipe.filter
        if self._spool and (entry := self._entries.get(key)):
            span, shape, frame = entry
            return Pixels(
                np.frombuffer(self._spool.get(span), np.uint8).reshape(shape), frame, False
            )
        pixels = _images.resized(_images.open_image(stream), info, recipe)
        with self._lock:
            if not (self._is_full or pixels.was_deep):
                self._keep(key, pixels)
        return pixels

    def _keep(self, key: Hashable, pixels: Pixels) -> None:
        try:
            self._spool = self._spool or Spool()
            room = self._spool.size + shutil.disk_usage(tempfile.gettempdir()).free
            if self._spool.size + pixels.values.nbytes > min(room // 4, _MAX_CACHED_BYTES):
                self.stop_growing()
            else:
                span = self._spool.put(pixels.values.tobytes())
                self._entries[key] = span, pixels.values.shape, pixels.frame
        except OSError:
            self.stop_growing()


class _UnsizedError(Exception):
    """An input has a dynamic size, and its value does not bring one."""


@dataclass(frozen=True)
class Feeder:
    """Makes the inputs of a run from what was given for it. Threads may share one."""

    infos: Sequence[TensorInfo]
    recipes: Mapping[str, Recipe] = field(default_factory=dict)  # By the name of an input.
    raw: RawType | None = None
    picture_flags: Sequence[str] = ()  # Those that were given, and so need a picture.
    is_data: bool = False  # A data set's arrays are suited to the model. Others must fit it.
    cache: PixelCache | None = None
    #: What each pipe gave, as it can be read only once. Without this, a pipe is refused.
    pipes: dict[str, bytes] | None = None

    def load(self, given: Givens) -> list[Input]:
        """Make a value for each input, from one .npz archive or from a value for each."""
        if path := holds_all(given, self.infos):
            inputs = self._from_archive(path, self.infos)
        else:
            inputs, unsized = [], []
            for info, value in zip(self.infos, assign(given, self.infos)):
                try:
                    inputs.append(self._load(value, info))
                except _UnsizedError:
                    unsized.append(info)
            _require_sizes(unsized)
        if self.picture_flags and not first_picture(inputs):
            raise ValueError(f"{self.picture_flags[0]} applies only to images, and no input is one")
        return inputs

    def random(self, seed: int = 0) -> list[Input]:
        return random_inputs(list(map(self.at_picture_size, self.infos)), seed)

    def at_picture_size(self, info: TensorInfo) -> TensorInfo:
        """Give an input whose height and width are dynamic those of its recipe, if it has any."""
        recipe = self.recipes.get(info.name)
        if not (recipe and recipe.size and len(info.shape) > 2 and -1 in info.shape[-3:]):
            return info
        (width, height), (first, _, last) = recipe.size, info.shape[-3:]
        sizes = (first, height, width) if recipe.layout == "NCHW" else (height, width, last)
        return info._replace(shape=(*map(abs, info.shape[:-3]), *sizes))

    def _load(self, value: Any, info: TensorInfo) -> Input:
        if is_generated_input(value):
            return _generated(value, info)
        if suffix_of(value) == ".npz":
            return self._from_archive(value, [info])[0]
        if isinstance(value, Window):
            with _blaming(value.path), open(value.path, "rb") as file:
                array, note = _arrays.read_wav(file, info, value.start)
            return Input(array, f"{value.path}, {note}")
        if not is_path(value):
            with _blaming(f"the {type(value).__name__}"):
                return self._from_memory(value, info)
        if self.pipes is None:
            check_regular(value)
        with _blaming(value):
            return self._from_file(value, info)

    def _from_memory(self, value: Any, info: TensorInfo, source: str = "an array") -> Input:
        if _images.is_image(value) and not holds_strings(info):
            _check_sized(info := self.at_picture_size(info))
            return self._picture(_images.resized(value, info, self._recipe(info)), info, value, "")
        if self.is_data:
            return self._from_data(np.asarray(value), info, source)
        if not hasattr(value, "__array__"):
            raise TypeError(f"an input is a path, an array or an image, not {type(value).__name__}")
        return Input(fitted(np.asarray(value), info), source)

    def _from_data(self, array: NDArray[Any], info: TensorInfo, source: str) -> Input:
        if info.name in self.recipes and (image := _images.as_image(array)):
            note = None if info.dtype == np.uint8 else "The uint8 arrays are pixels."
            return self._from_memory(image, info)._replace(note=note)
        array, note, warning = _arrays.convert_to_input_type(array, info, self.raw)
        is_row = array.shape == (1, *info.shape[1:])
        return Input(
            fitted(array, info._replace(shape=array.shape) if is_row else info),
            source,
            warning,
            note,
        )

    def _from_file(self, path: str, info: TensorInfo) -> Input:
        suffix = suffix_of(path)
        if suffix in (".tflite", ".onnx", ".so"):
            raise ValueError(
                "it is a model, where an input belongs. For several models, see `packcall sweep` "
                "and `packcall compare`."
            )
        if suffix == ".npy" and self.is_data:
            return self._from_memory(_arrays.map_npy(path), info, path)
        with self._opened(path) as stream:
            if not (start := stream.read(len(npy.MAGIC_PREFIX))):
                raise ValueError("the file is empty")
            stream.seek(0)
            if suffix == ".npy" or start == npy.MAGIC_PREFIX:
                return Input(_arrays.read_npy(stream, info), path)
            if holds_strings(info):  # The model parses it, whether it is text or an encoded image.
                whole = np.array(_read_all(stream), object).reshape([1] * len(info.shape))
                return Input(fitted(whole, info), f"{path}, as one string")
            if suffix == ".wav":
                array, note = _arrays.read_wav(stream, info)
                return Input(array, f"{path}, {note}")
            _check_sized(info := self.at_picture_size(info))
            if suffix in RAW_SUFFIXES:
                array, note = _arrays.read_raw(stream, info, self.raw)
                return Input(array, f"{path}, {note}")
            return self._from_picture_file(path, stream, info)

    def _from_picture_file(self, path: str, stream: IO[bytes], info: TensorInfo) -> Input:
        piped = (self.pipes or {}).get(path)
        try:
            if self.cache and info.name in self.recipes and not piped:
                pixels = self.cache.resized(path, stream, info, self._recipe(info))
            else:
                pixels = _images.resized(_images.open_image(stream), info, self._recipe(info))
        except _images.NotAnImageError:
            if stream.seek(0, os.SEEK_END) != (size := _arrays.size_in_bytes(info)):
                raise ValueError(
                    "it is not an image in a format that Pillow opens, a .npy or .npz file, or "
                    f"the {size} raw bytes of input {info}"
                ) from None
            stream.seek(0)
            warning = f"{path} was taken for raw bytes by its size alone. If it is, name it .raw."
            return Input(_arrays.read_raw(stream, info)[0], f"{path}, raw bytes", warning)
        original = _images.open_image(io.BytesIO(piped)) if piped else path
        return self._picture(pixels, info, original, f"{path}, ")

    def _picture(self, pixels: Pixels, info: TensorInfo, original: Any, prefix: str) -> Input:
        recipe = self._recipe(info)
        values, encoding, note, warning = encoded(pixels, info, recipe)
        return Input(
            values,
            prefix + note,
            warning,
            encoding=encoding,
            frame=pixels.frame,
            recipe=recipe,
            original=original,
        )

    def _recipe(self, info: TensorInfo) -> Recipe:
        _images.checked_layout(info)
        return self.recipes[info.name]

    def _opened(self, path: str) -> IO[bytes]:
        if self.pipes is None or os.path.isfile(path):
            return open(path, "rb")
        if path not in self.pipes:
            with open(path, "rb") as pipe:
                self.pipes[path] = _read_all(pipe)
        return io.BytesIO(self.pipes[path])

    def _from_archive(self, path: str, infos: Sequence[TensorInfo]) -> list[Input]:
        archive, others = Archive(path), [each for each in self.infos if each not in infos]
        with _blaming(path):
            keys = _choose_keys(list(archive.arrays), infos, others)
        return [Input(archive.read(key, x), f"{path}, array {key}") for x, key in zip(infos, keys)]


def random_inputs(infos: Sequence[TensorInfo], seed: int = 0) -> list[Input]:
    """Make repeatable random values for each of `infos`."""
    rng = np.random.default_rng(seed)
    inputs = []
    _require_sizes(infos)
    for info in infos:
        if holds_strings(info):
            words = rng.integers(ord("a"), ord("z"), (*info.shape, 8), np.uint8).view("S8")
            inputs.append(Input(fitted(words[..., 0], info), f"random words, seed {seed}"))
            continue
        array = random_array(rng, info.shape, info.dtype, bool(info.scale))
        note = ", at the stored size of its dynamic first axis" if info.dynamic_axes else ""
        inputs.append(Input(array, f"random, seed {seed}{note}", warning=_idle_warning(info)))
    return inputs


def _idle_warning(info: TensorInfo) -> str | None:
    """Say why a random value for this input may time little or no work."""
    name = names_of(info)[0]
    # A first axis that comes before a picture, or before many features, is a batch.
    if info.dynamic_axes and np.prod(info.shape[1:]) <= _MOST_CHANNELS:
        return (
            f"Axis 0 of input {info} is dynamic, and was given its stored size of {info.shape[0]}. "
            f"If it is a length and not a batch, set it with --shape {name}={_template(info, 0)}."
        )
    if info.dtype.kind in "iu" and info.dtype.itemsize > 1 and not info.scale:
        return (
            f"Input {info} was given random integers, each 0 or 1. If one is a length or a count, "
            "it decides how much work is timed: give real inputs."
        )
    return None


def _template(info: TensorInfo, *axes: int) -> str:
    return ",".join("SIZE" if axis in axes else str(size) for axis, size in enumerate(info.shape))


def _generated(word: str, info: TensorInfo) -> Input:
    _check_sized(info)
    zeros = np.full(info.shape, b"" if holds_strings(info) else info.zero_point, object)
    fed_by = word.removeprefix(FED_BACK) if word != "zeros" else None
    source = f"zeros, and then output {fed_by}" if fed_by else "zeros"
    return Input(zeros if holds_strings(info) else zeros.astype(info.dtype), source, fed_by=fed_by)


@contextlib.contextmanager
def _blaming(path: str) -> Iterator[None]:
    """Put the file's name on whatever is wrong with its content."""
    try:
        yield
    except AmbiguityError:
        raise
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def _check_sized(info: TensorInfo) -> None:
    if -1 in info.shape:
        raise _UnsizedError


def _require_sizes(infos: Sequence[TensorInfo]) -> None:
    """Name every input that lacks a size, so that one more try is enough."""
    unsized = [info for info in infos if -1 in info.shape]
    flags = " ".join(
        f"--shape {names_of(info)[0]}={_template(info).replace('-1', 'SIZE')}" for info in unsized
    )
    if len(unsized) == 1:
        raise ValueError(
            f"input {unsized[0]} has no size of its own where -1 stands. "
            f"Choose one with {flags}, or give a .npy file."
        )
    if unsized:
        raise ValueError(
            f"inputs {', '.join(map(str, unsized))} have no size of their own where -1 stands. "
            f"Choose them with {flags}, or give an .npz file with an array for each input."
        )


def _read_all(stream: IO[bytes]) -> bytes:
    data = stream.read(_MAX_PIPED_BYTES + 1)
    if len(data) > _MAX_PIPED_BYTES:
        raise ValueError(f"a pipe may hold at most {_MAX_PIPED_BYTES >> 30} GiB. Give a file.")
    return data


def _choose_keys(
    keys: list[str], infos: Sequence[TensorInfo], others: Sequence[TensorInfo]
) -> list[str]:
    """Match arrays to inputs. Other names are not matched by order, which could swap two."""
    by_name = [next((n for n in names_of(info) if n in keys), names_of(info)[0]) for info in infos]
    by_order = [f"arr_{position}" for position in range(len(infos))]
    if set(by_name) <= set(keys):
        return by_name
    if set(by_order) == set(keys):
        return by_order
    if len(keys) == len(infos) == 1:
        if any(keys[0] in names_of(other) for other in others):
            raise ValueError(
                f"it is given for input {by_name[0]!r}, but its array is named after input "
                f"{keys[0]!r}. Put the files in the model's order, or write {keys[0]}=FILE."
            )
        return keys
    raise ValueError(
        f"it holds the arrays {keys}, but the inputs are {by_name}. "
        "Save them under those names, or without names in that order."
    )
