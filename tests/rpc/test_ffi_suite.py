"""The FFI's own tests that take `lib`, with that library loaded on a board."""

import importlib.util
import inspect
from pathlib import Path

import packcall

FILES = ["test_values.py", "test_typed.py", "test_errors.py", "test_tensors.py"]

# A proxy shares no memory with the board, and holds no native pointer that could be null.
LOCAL_ONLY = {
    "test_a_handle_cannot_be_made_empty",
    "test_an_array_crosses_both_ways_without_a_copy",
    "test_large_bytes_cross_and_come_back_without_a_copy",
    "test_dlpack_carries_read_only_or_refuses",
    "test_a_capsule_is_used_once_or_frees_its_tensor",
    "test_the_buffer_protocol_shares_memory_both_ways",
}


def is_local(part):
    """A board has its own devices, and its copy of an array is contiguous and aligned."""
    about_layout = isinstance(part, str) and part.endswith(("is strided", "unaligned"))
    return about_layout or isinstance(part, packcall.Device)


def borrow(file):
    path = Path(__file__).parents[1] / "ffi" / file
    spec = importlib.util.spec_from_file_location(f"remote_{path.stem}", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    for name, test in vars(module).items():
        if name.startswith("test_") and "lib" in inspect.signature(test).parameters:
            for mark in getattr(test, "pytestmark", []):
                if mark.name == "parametrize" and isinstance(mark.args[0], tuple):
                    mark.args[1][:] = [row for row in mark.args[1] if not any(map(is_local, row))]
            yield name, test


BORROWED = {name: test for file in FILES for name, test in borrow(file)}
for name in LOCAL_ONLY:
    del BORROWED[name]
globals().update(BORROWED)
