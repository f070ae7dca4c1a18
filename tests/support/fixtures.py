"""The fixtures that the tests and the benchmarks share."""

import fcntl
import hashlib
import os
from pathlib import Path

import pytest

from packcall.ffi import _paths
from support.native import compile_library

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def real_models():
    """The folder of real public models and images."""
    folder = os.environ.get("PACKCALL_TEST_MODELS") or ROOT.parent / "shared" / "models"
    if not Path(folder).is_dir():
        pytest.skip("set PACKCALL_TEST_MODELS to a folder of real models")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def build_library(request):
    """Compile a C or C++ file to a shared library, once for each version of it and of packcall."""
    cache = request.config.cache.mkdir("libraries")
    headers = b"".join(path.read_bytes() for path in sorted(Path(_paths.INCLUDE_DIR).rglob("*.h*")))

    def build(source):
        inputs = Path(source).read_bytes() + headers + bytes(Path(_paths.LIB_DIR))
        library = cache / hashlib.sha256(inputs).hexdigest()[:16] / f"{Path(source).stem}.so"
        library.parent.mkdir(exist_ok=True)
        # One worker compiles while the others wait, so that none replaces a loaded file.
        with library.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not library.exists():
                compile_library(source, library.with_suffix(".partial")).rename(library)
        return library

    return build


@pytest.fixture(scope="session")
def testing_library(build_library):
    return build_library(ROOT / "tests" / "ffi" / "testing.cpp")
