"""Every plain value that a packed call carries, and what it means for one to arrive intact."""

import struct

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import packcall

DTYPES = [
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("float16", "float32", "float64", "complex64", "complex128"),
]

keys = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**63), 2**63 - 1),
    st.text(st.characters()),
    st.binary(),
)
tensors = arrays.arrays(
    st.sampled_from(DTYPES), arrays.array_shapes(min_dims=0, min_side=0, max_side=3)
)
leaves = st.one_of(keys, st.floats(), st.sampled_from(DTYPES).map(packcall.DataType), tensors)
values = st.recursive(
    leaves,
    lambda items: st.lists(items) | st.lists(items).map(tuple) | st.dictionaries(keys, items),
    max_leaves=12,
)


def canonical(value):
    """A form that is equal only for values of the same types, order and bits."""
    if isinstance(value, (np.ndarray, packcall.Tensor)):
        array = np.asarray(value)
        return "tensor", array.dtype.name, array.shape, array.tobytes()
    if isinstance(value, (list, tuple, dict)):
        items = value.items() if isinstance(value, dict) else value
        return type(value).__name__, [canonical(item) for item in items]
    return type(value).__name__, struct.pack("d", value) if isinstance(value, float) else value


def same(a, b):
    return canonical(a) == canonical(b)
