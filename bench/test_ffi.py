"""The cost of a call, beside the same C++ behind other bindings. All are built here, alike."""

import ctypes
import functools
import importlib.util
import os
import subprocess
import sys
import sysconfig
from pathlib import Path
from timeit import Timer

import nanobind
import numpy as np
import pybind11
import pytest
import tvm_ffi
import tvm_ffi.libinfo

import packcall
from ratios import Measured
from support.native import compile_library

pytestmark = pytest.mark.timeout(300)

NANOBIND = Path(nanobind.source_dir()).parent
PYTHON = f"-isystem{sysconfig.get_path('include')}"
FLAGS = {
    "packcall": [],
    "tvm_ffi": [
        *(f"-isystem{path}" for path in tvm_ffi.libinfo.include_paths()),
        *("-Wl,--no-as-needed", tvm_ffi.libinfo.find_libtvm_ffi()),
    ],
    "nanobind": [
        *(PYTHON, f"-isystem{NANOBIND}/include", f"-isystem{NANOBIND}/ext/robin_map/include"),
        *("-w", "-fvisibility=hidden", "-fno-strict-aliasing", "-DNB_COMPACT_ASSERTIONS"),
        f"{NANOBIND}/src/nb_combined.cpp",
    ],
    "pybind11": [PYTHON, f"-isystem{pybind11.get_include()}", "-fvisibility=hidden"],
}

CALLBACKS = 1000
NAMES = {"text": "a string of 19 char", "callback": lambda x: x, "calls": CALLBACKS}
NAMES.update(zip("abc", np.zeros((3, 4, 4), "float32")))

CASES = {  # Our function, the peers' function, the arguments, and the result
    "Leaf add(int, int)": ("leaf_add", "add", "1, 2", 3),
    "add(int, int), GIL released": ("add", "add", "1, 2", 3),
    "Three NumPy arrays, GIL released": ("arrays", "arrays", "a, b, c", 6),
    "Three NumPy arrays, leaf": ("leaf_arrays", "arrays", "a, b, c", 6),
    "Echo a short string": ("echo", "echo", "text", NAMES["text"]),
    "1,000 callbacks on the same thread": ("call_back", "call_back", "callback, calls", None),
    "1,000 callbacks from a native thread": (*["call_back_in_thread"] * 2, "callback, calls", None),
}
TARGETS = [
    ("Leaf add(int, int)", "nanobind", 1.15),
    ("Leaf add(int, int)", "pybind11", None),
    ("add(int, int), GIL released", "tvm_ffi", 0.6),
    ("Three NumPy arrays, GIL released", "tvm_ffi", 0.25),
    ("Three NumPy arrays, GIL released", "nanobind", 0.5),
    ("Three NumPy arrays, leaf", "pybind11", 1.3),
    ("Echo a short string", "tvm_ffi", 0.3),
    ("1,000 callbacks on the same thread", "tvm_ffi", 0.9),
    ("1,000 callbacks from a native thread", "tvm_ffi", 0.1),
]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("peers")

    @functools.cache
    def build(name):
        source = Path(__file__).parent / "peers" / f"with_{name}.cpp"
        return compile_library(source, folder / f"with_{name}.so", "-O3", "-DNDEBUG", *FLAGS[name])

    return build


def peer_function(peer, path, name):
    if peer == "tvm_ffi":
        return tvm_ffi.load_module(str(path))[name]
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return getattr(module, name)


def timer(function, arguments, expected):
    """Time the bare statement, as a lambda round it would cost as much as the call."""
    names = {**NAMES, "function": function}
    assert eval(f"function({arguments})", names) == expected
    return Timer(f"f({arguments})", "f = function", globals=names)


@pytest.mark.parametrize(("case", "peer", "at_most"), TARGETS)
def test_cython_call(ratio, built, case, peer, at_most):
    assert packcall.backend == "cython"
    our_name, peer_name, *call = CASES[case]
    ours = timer(packcall.load_module(built("packcall"))[our_name], *call)
    theirs = timer(peer_function(peer, built(peer), peer_name), *call)
    ratio(case, ours, theirs, peer_name=peer.replace("_", "-"), at_most=at_most)


def test_import(ratio):
    def importing(name):
        script = (
            f"import time; t = time.perf_counter(); import {name}; print(time.perf_counter() - t)"
        )
        return Measured(lambda: float(subprocess.check_output([sys.executable, "-c", script])))

    ours, peer = importing("packcall"), importing("numpy")
    ratio("import packcall", ours, peer, peer_name="import numpy", at_most=1.15, seconds=20)


CTYPES_CHILD = """
import sys, timeit, numpy as np, packcall
from packcall.ffi._arrays import to_array
from packcall.ffi._binding import builtins
from packcall.ffi._native import as_array

class Subclass(np.ndarray):
    pass

add, arrays = map(packcall.load_module(sys.argv[1]).get_function, ("add", "arrays"))
a = np.zeros((4, 4), "float32")
s, t, echo = a.view(Subclass), packcall.tensor(a), builtins["make_tuple"]
assert (packcall.backend, add(1, 2), arrays(a, a, a), arrays(s, s, s)) == ("ctypes", 3, 6, 6)
for line in sys.stdin:
    number, statement = line.split(" ", 1)
    print(timeit.timeit(statement, number=int(number), globals=globals()), flush=True)
"""


class InChild:
    def __init__(self, child, statement):
        self._child, self._statement = child, statement

    def timeit(self, number):
        print(number, self._statement, file=self._child.stdin, flush=True)
        return float(self._child.stdout.readline())


@pytest.fixture(scope="module")
def on_ctypes(built):
    """A process has one binding, so that one runs in a child that takes turns with this process."""
    with subprocess.Popen(
        [sys.executable, "-c", CTYPES_CHILD, built("packcall")],
        env={**os.environ, "PACKCALL_BACKEND": "ctypes"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as child:
        yield functools.partial(InChild, child)


def test_ctypes_call(ratio, built, on_ctypes):
    plain = ctypes.CDLL(str(built("packcall"))).plain_add
    plain.restype, plain.argtypes = ctypes.c_int64, [ctypes.c_int64] * 2
    name, peer = "ctypes binding, add(int, int)", timer(plain, "1, 2", 3)
    ratio(name, on_ctypes("add(1, 2)"), peer, peer_name="plain ctypes", at_most=4)


@pytest.mark.parametrize(
    ("way", "direct", "general"),
    [
        ("in", "arrays(a, a, a)", "arrays(s, s, s)"),
        ("out", "[*map(as_array, echo(t, t, t))]", "[*map(to_array, echo(t, t, t))]"),
    ],
    ids=["in", "out"],
)
def test_ctypes_arrays(ratio, on_ctypes, way, direct, general):
    """The general way is the policy's, which serves any array."""
    name = f"ctypes binding, three arrays {way}"
    ratio(name, on_ctypes(direct), on_ctypes(general), peer_name="the general way", at_most=0.3)
