"""The fixtures that the tests and the benchmarks share."""

import fcntl
import functools
import hashlib
import os
from pathlib import Path

import pytest

from packcall.ffi import _paths
from support.native import compile_library

ROOT = Path(__file__).parents[2]
TESTING_SOURCE = ROOT / "tests" / "ffi" / "testing.cpp"


@pytest.fixture(scope="session")
def real_models():
    """The folder of real public models and images."""
    folder = os.environ.get("PACKCALL_TEST_MODELS") or ROOT.parent / "shared" / "models"
    if not Path(folder).is_dir():
        pytest.skip("set PACKCALL_TEST_MODELS to a folder of real models")
    return Path(folder).resolve()


def cached_library(config, source):
    """Compile a C or C++ file to a shared library, once for each version of it and of packcall."""
    headers = b"".join(path.read_bytes() for path in sorted(Path(_paths.INCLUDE_DIR).rglob("*.h*")))
    inputs = Path(source).read_bytes() + headers + bytes(Path(_paths.LIB_DIR))
    folder = config.cache.mkdir("libraries") / hashlib.sha256(inputs).hexdigest()[:16]
    folder.mkdir(exist_ok=True)
    library = folder / f"{Path(source).stem}.so"
    # One worker compiles while the others wait, so that none replaces a loaded file.
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            compile_library(source, library.with_suffix(".partial")).rename(library)
    return library


@pytest.fixture(scope="session")
def build_library(request):
    return functools.partial(cached_library, request.config)


@pytest.fixture(scope="session")
def testing_library(build_library):
    return build_library(TESTING_SOURCE)
