"""What is known of a model without running it: its bytes, its format, and what runs where."""

import contextlib
import importlib.util
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, Optional, Union, cast

from packcall.ffi import ModelError, get_global_func, register_func
from packcall.ffi._mapped import MappedBytes
from packcall.runtime._model._graph import Graph
from packcall.runtime._model._metadata import Metadata
from packcall.runtime._model._tensors import TensorInfo

EDGE_TPU_OP = "edgetpu-custom-op"
HEADER_SIZE = 512  # core/files.c tells a file's kind by as many bytes.
_LEAST_MAPPED = 8 << 20


class ModelBytes(NamedTuple):
    """A model that has been read. The commands pass this on, so they time the bytes they hashed."""

    name: str  # What messages should call it.
    content: bytes
    files: tuple[tuple[str, bytes], ...] = ()
    """The name and content of each file beside it that is part of it, such as its weights."""

    @property
    def size(self) -> int:
        return len(self.content) + sum(len(content) for _, content in self.files)


Source = Union[str, "os.PathLike[str]", bytes, bytearray, memoryview, ModelBytes]


class Signature(NamedTuple):
    """A named way into a model."""

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]


class ModelInfo(NamedTuple):
    """The facts in a model's file. Shapes are as declared, with -1 on every dynamic axis."""

    size: int
    """In bytes."""
    description: str
    inputs: tuple[TensorInfo, ...]
    """Those of the signature that `create` takes by default, as are the outputs."""
    outputs: tuple[TensorInfo, ...]
    signatures: dict[str, Signature]
    operators: dict[str, int]
    """How many there are of each, in all subgraphs, the commonest first."""
    custom_ops: tuple[str, ...]
    stateful: bool
    metadata: tuple[str, ...]
    """The names of the metadata entries."""
    dimension_names: Mapping[str, tuple[str, ...]] = {}
    """For each input that names a dynamic size, the name of each axis, or "" if it has none.

    Axes of one name have one size. Only ONNX models name them.
    """

    @property
    def edge_tpu(self) -> bool:
        """Whether the model was compiled for the Edge TPU."""
        return EDGE_TPU_OP in self.custom_ops

    @property
    def cpu_operators(self) -> dict[str, int]:
        """The operators that were not compiled for the Edge TPU."""
        return {name: count for name, count in self.operators.items() if name != EDGE_TPU_OP}


@dataclass(frozen=True)
class Placement:
    """Where a model's operators run. The fields are also the keys of `placement` in JSON."""

    target: str  # Such as "edge_tpu:usb:0", "gpu:0" or "delegate".
    device_path: Optional[str]
    library: str
    library_version: str
    options: dict[str, str]
    delegated_operators: dict[str, int]  # On a TPU, each is a compiled part of many operators.
    cpu_operators: dict[str, int]
    open_ms: float  # The time to open the device and try it. `load_ms` does not include this.
    device_name: Optional[str] = None  # A GPU's name, as its driver gives it.
    precision: Optional[str] = None  # What a GPU computes in, such as "float16".
    software: bool = False  # Whether the GPU is only a driver that runs on the CPU.

    def __str__(self) -> str:
        count = sum(self.delegated_operators.values())
        if self.device_path:
            tpu = self.target.partition(":")[2]
            what = f"{_counted(count, 'compiled part')} on the Edge TPU {tpu}"
        elif self.device_name:
            total = _counted(count + sum(self.cpu_operators.values()), "operator")
            kind = "software GPU" if self.software else "GPU"
            what = f"{count} of {total} on the {kind} {self.device_name}, in {self.precision}"
        else:
            what = f"{_counted(count, 'operator')} on {self.library}"
        left = ", ".join(
            f"{uses} {name}".removesuffix(" (unnamed)") for name, uses in self.cpu_operators.items()
        )
        return f"{what}; {left or 'nothing'} on the CPU"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


class Format(NamedTuple):
    """A kind of model file. Its C library registers `packcall.NAME.create`: see core/format.h."""

    name: str
    title: str
    """For messages, as in "an ONNX model"."""
    recognises: Callable[[bytes], bool]
    """Whether a file's first bytes are this format's."""
    inspect: Callable[[ModelBytes], ModelInfo]
    """It loads no runtime, and raises `ModelError` for what is not a whole model."""
    metadata: Callable[[bytes], Metadata]
    """It is given only what `inspect` has accepted, and never raises."""
    engines: tuple[str, ...]
    """In order of preference. Each registers `packcall.NAME.ENGINE.version`."""
    graph: Optional[Callable[[bytes, Optional[str]], Graph]] = None
    """It takes what `inspect` has accepted, and a signature, and raises ValueError for damage that
    `inspect` does not look for. A compiled model has no layers."""
    reads_maps: bool = False
    """Whether those functions take a `MappedBytes` in place of bytes."""
    companions: Optional[Callable[[ModelBytes], list[str]]] = None
    """The other files that a model needs, by their paths from its folder."""
    loadable: Callable[[ModelBytes], ModelBytes] = lambda model: model
    """Do on this machine what a board should not have to, such as linking."""
    profilers: tuple[str, ...] = ()
    """The engines that can time each operator."""
    board_files: Optional[tuple[list[str], list[str]]] = None
    """The wheels that hold its runtime, and the files of those that `deploy --with NAME` sends."""

    def engine_version(self, engine: str) -> str:
        """Find and name the runtime behind an engine. A ModelError says why it does not work."""
        text: str = get_global_func(f"packcall.{self.name}.{engine}.version")()
        return text


def read(source: Source, format_of: Callable[[bytes], Format], may_map: bool = False) -> ModelBytes:
    """`may_map` suits a model that will run in another process, and so need not be in memory."""
    if isinstance(source, ModelBytes):
        return source
    if isinstance(source, MappedBytes):
        return ModelBytes("the model", cast(bytes, source))
    if isinstance(source, (bytes, bytearray, memoryview)):
        return ModelBytes("the model", bytes(source))
    if not isinstance(source, (str, os.PathLike)):
        raise TypeError(f"a model is a path or bytes, not {type(source).__name__}")
    name = os.fsencode(source).decode(errors="replace")
    with open(source, "rb") as file:
        header = file.read(HEADER_SIZE)
        kind = format_of(header)
        if not kind.recognises(header):  # This refuses it before a large file is read or sent.
            kind.inspect(ModelBytes(name, header))
        if may_map and kind.reads_maps and os.fstat(file.fileno()).st_size > _LEAST_MAPPED:
            rest = iter(lambda: file.read(1 << 20), b"")
            with contextlib.suppress(OSError):  # The temporary folder may have no room.
                return ModelBytes(name, cast(bytes, MappedBytes.of(chain([header], rest))))
            file.seek(HEADER_SIZE)
        model = ModelBytes(name, header + file.read())
    names = kind.companions(model) if kind.companions else ()
    return model._replace(files=tuple((each, _read_beside(source, name, each)) for each in names))


def _read_beside(path: Union[str, "os.PathLike[str]"], name: str, other: str) -> bytes:
    beside = os.path.join(os.path.dirname(path), other)
    if not os.path.isfile(beside):
        raise ModelError(f"{name} keeps its weights in {other}, which is not beside it. Copy both.")
    with open(beside, "rb") as file:
        return file.read()


@register_func("packcall.find_in_package")
def _find_in_package(package: str, pattern: str) -> Optional[bytes]:
    """Return a file of a package, without importing it. core/files.c asks this for a runtime."""
    from pathlib import Path

    spec = importlib.util.find_spec(package)
    folders = (spec and spec.submodule_search_locations) or []
    found = (max(Path(folder).glob(pattern), default=None) for folder in folders)
    return next((os.fsencode(path) for path in found if path), None)
