"""Calls of each kind leave the heap, and Python's reference counts, as they were."""

import os

import pytest

pytestmark = pytest.mark.unemulated("thousands of calls are too slow there")

CALLS = int(os.environ.get("PACKCALL_TEST_LEAK_CALLS", 3000))
KINDS = {
    "scalars": "count(1, 2.0, None, True, packcall.cpu())",
    "text": "echo(text), echo(data)",
    "array": "echo(array)",
    "strided array": "count(strided)",
    "buffer": "count(buffer)",
    "module": "echo(lib)",
    "many arguments": "count(*range(17), text)",
    "container": "echo({1: (text,)})",
    "opaque": "echo(thing)",
    "callback": "apply(identity, text)",
    "native thread": "_ % 100 or apply_in_threads(max, 1, 100)",
    "closure": "adder(1)(2)",
    "dlpack": "packcall.from_dlpack(tensor)",
    "native error": "fails(add, text, array)",
    "python error": "fails(apply, int, text)",
    "bad argument": "fails(count, text, array, identity, 2**64)",
}

SCRIPT = """
import ctypes
class Heap(ctypes.Structure):
    _fields_ = [("before", ctypes.c_int * 4), ("mapped", ctypes.c_int),
                ("between", ctypes.c_int * 2), ("used", ctypes.c_int), ("after", ctypes.c_int * 2)]
mallinfo = ctypes.CDLL(None).mallinfo
mallinfo.restype = Heap

add, adder, apply, count, echo = map(lib.get_function, "add adder apply count echo".split())
watched = text, data, array, thing, identity, tensor = (
    "é" * 20, bytes(20), np.zeros(3), object(), lambda x: x, packcall.empty(3)
)
strided, buffer, apply_in_threads = array[::2], memoryview(data), lib["apply_in_threads"]

def fails(function, *args):
    try:
        function(*args)
    except (TypeError, ValueError, OverflowError):
        return
    raise AssertionError

def usage_after(calls):
    for _ in range(calls):
        {statement}
    gc.collect()
    heap = mallinfo()
    return heap.used + heap.mapped, sys.getallocatedblocks(), sum(map(sys.getrefcount, watched))

before = usage_after(500)
print(*np.subtract(usage_after({calls}), before))
"""


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("statement", KINDS.values(), ids=KINDS)
def test_calls_leak_nothing(in_child, statement):
    [line] = in_child(SCRIPT.format(statement=statement, calls=CALLS), options=(), timeout=280)
    heap_bytes, python_blocks, references = map(int, line.split())
    # The least that malloc gives is 32 bytes, so a leak in each call would be far beyond these.
    assert heap_bytes < 16384
    assert python_blocks < 200
    assert references == 0
