"""A TVM client's requests, carried out on a native session. There are no sockets here.

Its handles are keys to a table, and are never reused.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import struct
from collections.abc import Callable
from typing import Any, NoReturn, cast

import numpy as np

from packcall.ffi import DataType, Device, Function, Module, Pointer, Tensor, empty
from packcall.ffi._device import CODES, check_device
from packcall.ffi._host import Host
from packcall.ffi._scalars import DTYPES
from packcall.ffi._timing import FILL, Plan, measure
from packcall.rpc._arguments import check_file_name
from packcall.rpc._client._session import Session, upload_uncached
from packcall.rpc._errors import RPCError, SessionTimeoutError
from packcall.rpc._tvm import _codec
from packcall.rpc._tvm._codec import (
    MAX_PACKET,
    Address,
    Dtype,
    Frame,
    Op,
    Place,
    Reference,
    Request,
    Tag,
    View,
    tag_of,
)
from packcall.rpc._tvm._tflite import OldRuntime, for_worker
from packcall.rpc._wire._payload import Outflow

MAX_HANDLES = 1 << 20

_KINDS = {code: kind for kind, code in CODES.items()}
_DTYPES = {Dtype(*layout, 1): DataType(name) for name, layout in DTYPES.items()}


class Objects:
    def __init__(self, board: Host) -> None:
        self._board = board
        self._table: dict[int, Any] = {}
        self._numbers = itertools.count(1)

    def add(self, value: object) -> Address:
        if len(self._table) >= MAX_HANDLES:
            raise MemoryError(f"a TVM client may hold up to {MAX_HANDLES:,} objects at once")
        handle = next(self._numbers)
        self._table[handle] = value
        return Address(handle)

    def get(self, handle: int) -> Any:
        if handle not in self._table:
            raise ValueError(f"the session has no handle {handle:#x}: it was freed, or never given")
        return self._table[handle]

    def holds(self, handle: int, value: object) -> bool:
        return self._table.get(handle) is value

    def free(self, address: Address | None) -> None:
        if address and address.value:
            self.get(address.value)
            del self._table[address.value]

    def device(self, place: Place) -> Device:
        if place.code not in _KINDS:
            raise ValueError(f"packcall knows no device of type {place.code}")
        return Device(_KINDS[place.code], place.number, _host=self._board)

    def tensor(self, view: View) -> Tensor:
        dtype = data_type(view.dtype)
        whole = self._allocation(view)
        if (view.offset, view.shape, dtype) == (0, whole.shape, whole.dtype):
            return whole
        return self._part(whole, view.offset, view.shape, dtype)

    def span(self, view: View, size: int) -> Tensor:
        """A tensor of any dtype and shape that is the first `size` bytes of `view`."""
        whole = self._allocation(view)
        if (view.offset, size) == (0, whole.nbytes):
            return whole
        return self._part(whole, view.offset, (size,), DataType("uint8"))

    def argument(self, value: Any) -> Any:
        """Bytes are left as a view of their frame."""
        if isinstance(value, View):
            return self.tensor(value)
        if isinstance(value, Reference):
            return self.get(value.handle)
        if isinstance(value, Place):
            return self.device(value)
        if isinstance(value, Dtype):
            return data_type(value)
        return Pointer(value.value) if isinstance(value, Address) else value

    def result(self, value: Any) -> tuple[Any, ...]:
        """The values that return `value`. What TVM cannot carry stays here, to be passed back."""
        if (tag := tag_of(value)) is not None:
            return int(tag), value
        if isinstance(value, Tensor):
            place, dtype = _place(value.device), _dtype(value.dtype)  # These may fail.
            address = self.add(value)
            view = View(address.value, place, dtype, value.shape, 0)
            return Tag.TENSOR.value, view, address
        if isinstance(value, Device):
            return self.result(_place(value))
        if isinstance(value, DataType):
            return self.result(_dtype(value))
        if isinstance(value, Pointer):
            return self.result(Address(value.address))
        tag = Tag.MODULE if isinstance(value, Module) else Tag.OBJECT
        return (Tag.FUNCTION if callable(value) else tag).value, self.add(value)

    def _allocation(self, view: View) -> Tensor:
        whole = self.get(view.handle)
        if not isinstance(whole, Tensor):
            raise TypeError(f"the handle {view.handle:#x} is not a tensor's")
        if self.device(view.place) != whole.device:
            raise ValueError(f"{whole} is not on {self.device(view.place)}")
        return whole

    def _part(self, whole: Tensor, offset: int, shape: tuple[int, ...], dtype: DataType) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if min(shape, default=0) < 0 or offset + size > whole.nbytes:
            raise ValueError(f"{dtype}{list(shape)} at byte {offset:,} does not fit in {whole}")
        part: Tensor = self._board.get_function("packcall.tvm.view")(whole, offset, shape, dtype)
        return part


def data_type(dtype: Dtype) -> DataType:
    if dtype not in _DTYPES:
        raise TypeError(
            f"packcall has no dtype of code {dtype.code}, {dtype.bits} bits and {dtype.lanes} "
            f"lanes. It has {', '.join(DTYPES)}."
        )
    return _DTYPES[dtype]


def _dtype(dtype: DataType) -> Dtype:
    return Dtype(*DTYPES[dtype], 1)


def _place(device: Device) -> Place:
    return Place(CODES[device.kind], device.index)


_NULL = Address(0)
_ALIGNMENT = 64
_EXISTS = 0
_ATTRIBUTES = {5: "device_name", 12: "driver_version"}


class Translator:
    def __init__(self, session: Session) -> None:
        self._board = session._peer
        self._objects = objects = Objects(self._board)
        self._globals = tvm_globals(session, objects)
        self._services: dict[Op, Callable[..., object]] = {
            Op.WRITE: self._write,
            Op.GET_GLOBAL: self._get_global,
            Op.FREE_HANDLE: objects.free,
            Op.SET_DEVICE: self._require,
            Op.GET_ATTRIBUTE: self._get_attribute,
            Op.ALLOCATE_BYTES: self._allocate_bytes,
            Op.FREE_DATA: lambda _, address: objects.free(address),
            Op.SYNC: self._require,
            Op.COPY: self._copy,
            Op.ALLOCATE: self._allocate,
            Op.CREATE_STREAM: self._default_stream,
            Op.FREE_STREAM: self._require,
            Op.SET_STREAM: self._require,
            Op.GET_STREAM: self._default_stream,
        }

    def answer(self, request: Request) -> Frame:
        """Once the session has ended, the answer is its first cause, to all but clean-up."""
        op, values = request
        try:
            if self._board.control.causes and not self._is_clean_up(request):
                self._board.control.check()
            if op == Op.CALL:
                return _codec.returning(*self._call(*values))
            if op == Op.READ:
                return _codec.data(self._read(*values))
            if op == Op.INIT:
                raise ValueError("the session has begun already")
            return _codec.returning(self._services[op](*values))
        except Exception as error:
            return failure(error)

    def is_upload(self, handle: int) -> bool:
        """That function alone takes an `Outflow` in place of bytes."""
        return self._objects.holds(handle, self._globals[UPLOAD])

    def _is_clean_up(self, request: Request) -> bool:
        op, values = request
        if op == Op.CALL:
            return self._objects.get(values[0]) is self._globals[REMOVE]
        return op in (Op.FREE_HANDLE, Op.FREE_DATA) or (op, values) == (Op.GET_GLOBAL, [REMOVE])

    def _get_global(self, name: str) -> Address:
        try:
            function = self._globals.get(name) or self._board.get_function(name)
        except ValueError:
            return _NULL
        return self._objects.add(function)

    def _call(self, handle: int, *values: Any) -> tuple[Any, ...]:
        function = self._objects.get(handle)
        if not callable(function):
            raise TypeError(f"the handle {handle:#x} is not a function's")
        args = map(self._objects.argument, values)
        if isinstance(function, Function):
            args = map(for_worker, args)
        return self._objects.result(function(*args))

    def _require(self, place: Place, stream: Address | None = None) -> None:
        """Every call has finished when it returns, so there is only the default stream."""
        check_device(self._objects.device(place))
        if stream not in (None, _NULL):
            raise ValueError("packcall has only the default stream")

    def _default_stream(self, place: Place) -> Address:
        self._require(place)
        return _NULL

    def _get_attribute(self, place: Place, kind: int) -> object:
        """TVM's own answer is None for what a device cannot tell."""
        device = self._objects.device(place)
        if kind == _EXISTS:
            return int(device.exist)
        check_device(device)
        return getattr(device, _ATTRIBUTES[kind]) if kind in _ATTRIBUTES else None

    def _allocate(self, view: View, scope: str | None) -> Address:
        if scope not in (None, "", "global"):
            raise ValueError(f"packcall has only global memory, not the scope {scope!r}")
        device = self._objects.device(view.place)
        return self._objects.add(empty(view.shape, data_type(view.dtype), device))

    def _allocate_bytes(self, place: Place, size: int, alignment: int, _hint: Dtype) -> Address:
        if alignment < 1 or _ALIGNMENT % alignment:
            raise ValueError(f"packcall aligns memory to {_ALIGNMENT} bytes, not {alignment}")
        return self._objects.add(empty(size, "uint8", self._objects.device(place)))

    def _read(self, view: View, size: int) -> bytes:
        if size > MAX_PACKET:
            raise ValueError(f"cannot copy {size:,} bytes at once; the limit is {MAX_PACKET:,}")
        return self._objects.span(view, size).numpy().tobytes()

    def _write(self, view: View, contents: memoryview) -> None:
        target = self._objects.span(view, len(contents))
        target._assign(np.frombuffer(contents, np.uint8))  # The board compares only the sizes.

    def _copy(self, source: View, target: View, stream: Address | None) -> None:
        self._require(target.place, stream)
        origin, destination = map(self._objects.tensor, (source, target))
        if origin.nbytes != destination.nbytes:
            raise ValueError(f"cannot copy {origin} into {destination}")
        self._board.get_function("packcall.tvm.copy")(origin, destination)


def failure(error: Exception) -> Frame:
    """A TVM client has a class for a time-out, which it knows by name, and one for the rest."""
    timed_out = isinstance(error, SessionTimeoutError)
    message = f"{'RPCSessionTimeoutError' if timed_out else type(error).__name__}: {error}"
    if error.__cause__:
        message += f"\n{error.__cause__}"
    return _codec.exception(message, old=isinstance(error, _codec.OldEncodingError))


UPLOAD, REMOVE = "tvm.rpc.server.upload", "tvm.rpc.server.remove"

_LINK_FIRST = "Link all into one shared library on the host, with export_library, and upload that."
_UNSUPPORTED = {
    "tvm.rpc.server.ImportModule": "import one module into another",
    "tvm.rpc.server.download_linked_module": "send back what it has linked",
    "ffi.SystemLib": "offer a system library",
}


def tvm_globals(session: Session, objects: Objects) -> dict[str, Callable[..., Any]]:
    board = session._peer

    def upload(name: str, contents: memoryview | Outflow) -> None:
        if isinstance(contents, memoryview):
            contents = Outflow(len(contents), [contents])
        if not isinstance(contents, Outflow):
            raise TypeError(f"expected the file's bytes, not {type(contents).__name__}")
        upload_uncached(board, name, contents)

    def remove(name: str) -> None:
        """Remove a file if it is there. An error in a clean-up would hide the first one."""
        with contextlib.suppress(FileNotFoundError, RPCError):
            if name:  # TVM's runner ends with "", for the folder, which goes with the session.
                session.remove(name)

    def listdir(path: str) -> str:
        if path not in ("", "."):
            raise ValueError(f"only the session's folder, '.', can be listed, not {path!r}")
        return ",".join(session.listdir())

    def load_module(name: str) -> Module:
        whole = board.get_function("packcall.tvm.load_uploaded")(check_file_name(name))
        if whole is not None:
            return cast(Module, whole)
        if name.endswith(".o"):
            _refuse(f"link {name!r} on the board")
        if name.endswith(".tar") and name in session.listdir():
            name = board.get_function("packcall.tvm.link_uploaded")(name)
        return session.load_module(name)

    def time_evaluator(
        module: Module | None, name: str, device_type: int, device_id: int, *options: Any
    ) -> Callable[..., bytes]:
        check_device(objects.device(Place(device_type, device_id)))
        number, repeat, *others = options
        plan = Plan(number, repeat, 1, *others).checked()
        if plan.f_preproc:
            session.get_function(plan.f_preproc)
        if module is None:
            function = session.get_function(name)
        elif _find(module, name) is None:
            raise ValueError(f"{module.name} has no function {name!r}")

        def evaluate(*args: Any) -> bytes:
            timed = function if module is None else module[name]  # Its threads may have changed.
            seconds = measure(board, timed, [*map(for_worker, args)], **plan._asdict())
            return struct.pack(f"<{len(seconds)}d", *seconds)

        return evaluate

    return {
        UPLOAD: upload,
        "tvm.rpc.server.download": session.download,
        REMOVE: remove,
        "tvm.rpc.server.listdir": listdir,
        "tvm.rpc.server.load_module": load_module,
        "tvm.rpc.server.ModuleGetFunction": _find,
        "tvm.rpc.server.GetCRTMaxPacketSize": lambda: MAX_PACKET,
        "runtime.RPCTimeEvaluator": time_evaluator,
        "tvm.contrib.random.random_fill_for_measure": lambda each: board.get_function(FILL)(each),
        "tvm.tflite_runtime.create": functools.partial(OldRuntime, "cpu"),
        "tvm.edgetpu_runtime.create": functools.partial(OldRuntime, "edge_tpu"),
        **{name: functools.partial(_refuse, what) for name, what in _UNSUPPORTED.items()},
    }


def _find(module: Module, name: str, query_imports: bool = True) -> Callable[..., Any] | None:
    """A module's imports, if it has any, are always searched."""
    if not (isinstance(module, Module) and isinstance(name, str)):
        raise TypeError("expected a module and the name of a function")
    return module.find(name) if isinstance(module, OldRuntime) else module._find(name)


def _refuse(what: str, *_: object) -> NoReturn:
    raise NotImplementedError(f"a packcall server does not {what}. {_LINK_FIRST}")
