"""The binding that needs no Python headers. It releases the GIL for every call, even of a leaf."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any, NoReturn, TypeVar

import numpy as np

from packcall.ffi import _abi
from packcall.ffi import _libraries as c
from packcall.ffi._errors import exception_for, raise_as_it_is
from packcall.ffi._function import call_each
from packcall.ffi._scalars import DTYPES

_Owner = TypeVar("_Owner", bound="Object")
_policy: _abi.Policy
_pack_value, _unpack_value = c.VALUE.pack, c.VALUE.unpack
_NONE = bytes(c.VALUE.size)

# These serve the common arrays, as fast_paths.h does for Cython. The policy takes the rest.
_PLAIN = {np.dtype(name): layout for name, layout in DTYPES.items() if name != "bfloat16"}
_TYPES = {kind | bits << 8 | 1 << 16: (x.str, x.itemsize) for x, (kind, bits) in _PLAIN.items()}
_ROW_MAJOR_AND_ALIGNED = 0x101
_CPU = _READ_ONLY = 1


class Object:
    """Owns one reference to a native object."""

    __slots__ = ("__weakref__", "_address", "_handle", "_owner", "_value")
    _address: int
    _handle: ctypes.c_void_p
    _owner: object
    _value: bytes

    def __new__(cls) -> Any:
        raise TypeError(f"only packcall can create a {cls.__name__}")

    def __eq__(self, other: object) -> bool:
        return self._value == other._value if isinstance(other, Object) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._value)

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} cannot be pickled or copied")


class Function(Object):
    """A packed function in this process."""

    __slots__ = ()
    map = call_each

    def __call__(self, *args: Any) -> Any:
        keep: list[Object] = []
        result = c.Slot()
        if c.function_call(self._handle, _pack_all(args, keep), len(args), result):
            raise_as_it_is(_take_exception())
        kind, _, bits = _unpack_value(result)
        return bits if kind == _abi.INT else _take(bytes(result))

    def __repr__(self) -> str:
        return f"<packcall.Function at {self._address:#x}>"


def configure(policy: _abi.Policy) -> None:
    global _policy
    _policy = policy
    c.py_set_invoke(_invoke)


def builtins() -> dict[str, Function]:
    return {**_take(_create(c.core_builtins)), **_take(_create(c.py_builtins))}


def construct(function: Function, *args: Any) -> Object:
    """Call a function that returns an object, and give that object unconverted."""
    keep: list[Object] = []
    value = _create(c.function_call, function._handle, _pack_all(args, keep), len(args))
    return _adopt(Object, value)


def opaque(value: object) -> Object:
    return _adopt(Object, _create(c.py_opaque, value))


def callback(function: Callable[..., Any]) -> Function:
    return _adopt(Function, _create(c.py_function, function))


def as_array(tensor: Object) -> Any:
    dl = c.Tensor.from_address(tensor._address)
    if dl.dtype not in _TYPES or dl.device[0] != _CPU or not dl.data:
        return _policy.as_array(tensor)
    (typestr, itemsize), ndim = _TYPES[dl.dtype], dl.ndim
    interface = {
        "data": (dl.data, dl.flags & _READ_ONLY),
        "typestr": typestr,
        "shape": tuple(dl.shape[:ndim]),
        "strides": tuple([stride * itemsize for stride in dl.strides[:ndim]]),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, tensor=tensor))


def call_for_arrays(function: Function, args: tuple[Any, ...], cls: type[Any]) -> Any:
    """Call a function that returns tensors, and give NumPy views of them in a subclass of tuple."""
    return cls(map(as_array, function(*args)))


# ---- Python to native. Packed values are borrowed, from the objects that `keep` collects. --------


def _pack_all(args: Iterable[Any], keep: list[Object]) -> bytes:
    packed = []
    for value in args:
        packed.append(_pack(value, keep))  # A comprehension would cost one more call.
    return b"".join(packed)


def _pack(value: Any, keep: list[Object]) -> bytes:
    kind = type(value)
    if kind is int:
        try:
            return _pack_value(_abi.INT, 0, value)
        except struct.error:
            pass  # The policy says why.
    elif kind is np.ndarray:
        layout = _PLAIN.get(value.dtype)
        if layout and value.flags.num & _ROW_MAJOR_AND_ALIGNED == _ROW_MAJOR_AND_ALIGNED:
            address, owner = c.py_array(value, layout[0])
            keep.append(owner)
            return _pack_value(_abi.TENSOR, 0, address)
    elif kind is float:
        return c.FLOAT_VALUE.pack(_abi.FLOAT, 0, value)
    elif kind is bool:
        return _pack_value(_abi.BOOL, 0, value)
    elif value is None:
        return _NONE
    elif kind is str:
        return _pack_span(c.str_create, value.encode(errors="surrogatepass"), keep)
    elif kind is bytes:
        return _pack_span(c.py_bytes, value, keep)
    elif kind is _abi.Scalar:
        return c.UNSIGNED_VALUE.pack(value.type, 0, value.bits)
    elif issubclass(kind, Object):
        keep.append(value)
        return keep[-1]._value
    return _pack(_policy.lower(value), keep)


def _pack_span(create: Callable[..., int], data: bytes, keep: list[Object]) -> bytes:
    value = _create(create, data, len(data))
    if _unpack_value(value)[0] >= _abi.FIRST_OBJECT:
        keep.append(_adopt(Object, value))
    return value


# ---- Native to Python ----------------------------------------------------------------------------


def _create(function: Callable[..., int], *args: Any) -> bytes:
    """Call a C function whose last parameter receives a value, and return that value, owned."""
    result = c.Slot()
    if function(*args, result):
        raise_as_it_is(_take_exception())
    return bytes(result)


def _adopt(cls: type[_Owner], value: bytes) -> _Owner:
    """Hand an owned reference over to a new instance of `cls`."""
    adopted = object.__new__(cls)
    adopted._address = address = _unpack_value(value)[2]
    adopted._handle = handle = ctypes.c_void_p(address)
    adopted._owner, adopted._value = c.py_owner(handle), value
    return adopted


def _take(value: bytes) -> Any:
    """Unpack an owned value, and release it."""
    kind, _, bits = _unpack_value(value)
    try:
        return _unpack(value)
    finally:
        if kind >= _abi.FIRST_OBJECT and not c.release_if_quiet(bits):
            c.release(bits)


def _unpack(value: bytes) -> Any:
    kind, _, bits = c.UNSIGNED_VALUE.unpack(value)
    unpack = _UNPACKERS.get(kind)
    return unpack(value, bits) if unpack else _policy.lift(kind, bits)


def _unpack_all(items: Any, count: int) -> list[Any]:
    size = c.VALUE.size
    return [_unpack(items[start : start + size]) for start in range(0, count * size, size)]


def _unpack_bytes(value: bytes, _: int) -> Any:
    owner = c.py_bytes_owner(value)
    return ctypes.cast(owner, ctypes.py_object).value if owner else _copy_span(value)


def _copy_span(value: bytes) -> Any:
    span = c.value_span(value)
    return span.data[: span.size]


def _unpack_str(value: bytes, _: int) -> Any:
    return _copy_span(value).decode(errors="surrogatepass")


def _unpack_array(_: bytes, address: int) -> list[Any] | tuple[Any, ...]:
    array = c.Container.from_address(address)
    items = _unpack_all(array.items, array.size)
    return tuple(items) if array.flags & _abi.ARRAY_TUPLE else items


def _unpack_map(_: bytes, address: int) -> dict[Any, Any]:
    pairs = c.Container.from_address(address)
    items = _unpack_all(pairs.items, 2 * pairs.size)
    return dict(zip(items[::2], items[1::2]))


def _share(cls: type, kind: int, address: int) -> Any:
    return _adopt(cls, _pack_value(kind, 0, c.retain(address)))


_UNPACKERS: dict[int, Callable[[bytes, int], Any]] = {
    _abi.NONE: lambda _, __: None,
    _abi.INT: lambda value, _: _unpack_value(value)[2],
    _abi.BOOL: lambda _, bits: bits != 0,
    _abi.FLOAT: lambda value, _: c.FLOAT_VALUE.unpack(value)[2],
    **dict.fromkeys((_abi.SMALL_STR, _abi.STR, _abi.C_STR), _unpack_str),
    **dict.fromkeys((_abi.SMALL_BYTES, _abi.BYTES, _abi.BYTES_VIEW), _unpack_bytes),
    _abi.ARRAY: _unpack_array,
    _abi.MAP: _unpack_map,
    _abi.FUNCTION: lambda _, address: _share(Function, _abi.FUNCTION, address),
    _abi.TENSOR: lambda _, address: _share(_policy.tensor_class, _abi.TENSOR, address),
    _abi.MODULE: lambda _, address: _share(_policy.module_class, _abi.MODULE, address),
    _abi.TENSOR_VIEW: lambda value, _: _take(_create(c.value_own, value)),
    _abi.OPAQUE: lambda _, address: c.Opaque.from_address(address).object,
}


def _take_exception() -> BaseException:
    address = c.error_take()
    error = c.Error.from_address(address)
    try:
        if error.cause:
            cause: BaseException = error.cause.contents.object
            return cause
        return exception_for(error.kind, error.message)
    finally:
        c.release(address)


def _invoke(function: Callable[..., Any], args: int, count: int, result: int) -> None:
    """Run a callback. The bridge holds the GIL for this, and catches whatever it raises."""
    keep: list[Object] = []
    returned = function(*_unpack_all(ctypes.cast(args, c.Pointer), count))
    if c.value_own(_pack(returned, keep), result):
        raise_as_it_is(_take_exception())
