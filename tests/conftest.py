import contextlib
import os
import signal
import subprocess
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import packcall
from support import fixtures
from support.fixtures import build_library, real_models, testing_library  # noqa: F401

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# NumPy's BLAS threads would spin in each of the hundreds of processes that tests start.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# ONNX Runtime sends telemetry unless this is set before it loads, and tests import it as a peer.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# A shell's background job ignores Ctrl-C, and so would the processes that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_report_header():
    return f"packcall: {packcall.backend} binding, from {Path(packcall.__file__).parent}"


def pytest_collection_modifyitems(items):
    """A time-out is there to end a hang, so it allows for a slow test on a busy machine."""
    for item in items:
        if item.get_closest_marker("slow") and not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(180))


def pytest_collection_finish(session):
    """Hundreds of tests share a library, whose compiling should count against no test's time."""
    needed = any("testing_library" in item.fixturenames for item in session.items)
    if needed and not session.config.option.collectonly:
        with contextlib.suppress(subprocess.CalledProcessError):  # The fixture will report it.
            fixtures.cached_library(session.config, fixtures.TESTING_SOURCE)


def forbid_skip(report):
    """CI installs all that any test needs, so there a skip is a failure."""
    if report.skipped and os.environ.get("PACKCALL_TEST_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"not allowed to skip: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return forbid_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    """A whole file may skip as it is imported."""
    return forbid_skip((yield))
