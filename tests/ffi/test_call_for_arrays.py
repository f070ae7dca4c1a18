"""The path by which a model's outputs become NumPy arrays."""

import weakref

import numpy as np
import pytest

from packcall.ffi._binding import binding

ECHO = binding.callback(lambda *args: args)


class Row(tuple):
    __slots__ = ()


@pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "strided"])
def test_each_array_is_a_view_that_keeps_its_tensor_alive(step):
    first, second = np.arange(3), np.arange(8.0)[::step]
    alive = weakref.ref(second)
    row = binding.call_for_arrays(ECHO, (first, second), Row)
    assert type(row) is Row
    assert [type(each) for each in row] == [np.ndarray] * 2
    assert np.shares_memory(row[0], first)
    assert np.array_equal(row[1], second)
    del second
    assert alive() is not None
    del row
    assert alive() is None


def test_no_tensors_and_other_results():
    assert binding.call_for_arrays(ECHO, (), Row) == ()
    with pytest.raises((TypeError, AttributeError)):
        binding.call_for_arrays(ECHO, (np.arange(3), "text"), Row)
    with pytest.raises(TypeError):
        binding.call_for_arrays(binding.callback(lambda: 1), (), Row)
