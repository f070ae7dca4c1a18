"""`make test-android` runs these, as root, and names Debian's tools in PACKCALL_TEST_ANDROID."""

import os
import sys

import pytest

from support.lab import ENVIRONMENT
from support.released import Version

collect_ignore_glob = [] if os.environ.get("PACKCALL_TEST_ANDROID") else ["test_*.py"]


@pytest.fixture(scope="module")
def environment():
    """Set variables for a whole file's tests, which find no lab and no phone of the user's."""
    with pytest.MonkeyPatch.context() as patch:
        for name in *ENVIRONMENT, "ANDROID_SERIAL":
            patch.delenv(name, raising=False)
        yield lambda variables: [patch.setenv(*each) for each in variables.items()]


@pytest.fixture(scope="session")
def laptop():
    return Version(sys.executable)
