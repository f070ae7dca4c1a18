"""What a worker does to a kernel's arguments before a timing: it fills them, and flushes them."""

from pathlib import Path

import numpy as np
import pytest

import packcall
from packcall.ffi._scalars import DTYPES
from packcall.ffi._timing import FILL, FLUSH_CACHES


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_tensor_is_filled_with_safe_values(remote, dtype):
    tensor, nothing = (packcall.empty(shape, dtype, remote.cpu(0)) for shape in ((50, 41), (0,)))
    remote.get_function(FILL)(nothing, tensor)
    values = tensor.numpy()
    if dtype.startswith("complex"):
        values = values.view(values.real.dtype)
    distinct = np.unique(values.astype("float64"))
    if dtype == "bool":
        assert distinct.tolist() == [0, 1]
    elif "int" in dtype:
        assert distinct.tolist() == ([*range(1, 10)] if dtype.endswith("int8") else [1])
    else:
        assert 1 <= distinct[0] < 1.1
        assert 9.5 < distinct[-1] < 10
        assert len(distinct) > 300


@pytest.mark.parametrize(
    "array", [np.zeros(8)[::2], np.frombuffer(bytes(8))], ids=["gaps", "const"]
)
def test_what_cannot_be_filled_is_refused(array):
    with pytest.raises(ValueError, match="contiguous, writable"):
        packcall.get_global_func(FILL)(array)


@pytest.mark.parametrize("step", [1, -1], ids=["forwards", "backwards"])
def test_all_arguments_but_the_first_leave_the_caches(build_library, step):
    """A read from memory takes dozens of times as long as one from a cache."""
    order = 8 * np.random.default_rng(0).permutation(np.arange(1, 256))  # One in each line.
    chain = np.zeros(8 * 256, "int64")
    chain[[0, *order[:-1]]] = order
    first, second = chain.copy(), chain.copy()
    library = packcall.load_module(build_library(Path(__file__).with_name("chase.c")))
    timer = library.time_evaluator("chase", packcall.cpu(0), 1, 20, f_preproc=FLUSH_CACHES)
    # The kernel reads only its first argument. Here, a later one is the same memory.
    assert timer(first, "other", first[:0], first[::step]).min > 3 * timer(first, second).min
