"""Which TFLite runtime and Python go with a board's glibc and libedgetpu.

`deploy` installs a row of this table, `doctor` advises one, and the manual prints them all.
"""

from __future__ import annotations

import re
from typing import NamedTuple

LITERT, TFLITE_RUNTIME = "ai-edge-litert", "tflite-runtime"
NEWEST_LITERT = "2.4.1"  # The last release in tflite/core/litert.c, and pyproject.toml's bound.

# The builds of libedgetpu, by the TensorFlow that each was compiled against.
GOOGLES = "Google's"
REBUILT = "Rebuilt for TensorFlow 2.13 to 2.17"
REBUILT_FOR_LITERT = "Rebuilt for TensorFlow 2.18 or later"
OTHER = "None, or of an unknown build"

# This command lists a board's libedgetpu packages, for `library_version` to read.
LIST_LIBRARIES = "dpkg-query", "-W", "-f=${db:Status-Status} ${Version} ", "libedgetpu1-*"


class Pairing(NamedTuple):
    library: str
    package: str
    version: str
    pythons: range  # These are the minor versions of Python 3 that have a wheel.
    glibc: tuple[int, int]  # This is what aarch64's wheel needs to load, whatever its tag says.

    @property
    def requirement(self) -> str:
        """Python 3.9 has only an older LiteRT, which will do where no TPU depends on it."""
        is_bound = (self.library, self.package) == (OTHER, LITERT)
        return f"{self.package}{'<=' if is_bound else '=='}{self.version}"

    @property
    def python_text(self) -> str:
        first, last = self.pythons[0], self.pythons[-1]
        return f"3.{first}" if first == last else f"3.{first} to 3.{last}"


PAIRINGS = (  # For each library, the better row comes first.
    Pairing(GOOGLES, TFLITE_RUNTIME, "2.9.1", range(9, 10), (2, 27)),
    Pairing(REBUILT, TFLITE_RUNTIME, "2.14.0", range(9, 12), (2, 34)),
    Pairing(REBUILT, TFLITE_RUNTIME, "2.13.0", range(9, 11), (2, 27)),
    Pairing(REBUILT_FOR_LITERT, LITERT, "2.0.2", range(9, 13), (2, 30)),
    Pairing(REBUILT_FOR_LITERT, LITERT, "2.1.6", range(10, 15), (2, 34)),
    Pairing(OTHER, LITERT, NEWEST_LITERT, range(9, 15), (2, 34)),
    Pairing(OTHER, TFLITE_RUNTIME, "2.13.0", range(9, 11), (2, 27)),
)


def numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall("[0-9]+", version)))


def library_version(listing: str) -> str:
    """The installed package's version in the output of LIST_LIBRARIES, or ""."""
    found = re.search(r"(?:^|\s)installed (\S+)", listing)
    return found[1] if found else ""


def library_build(version: str) -> str:
    """Google's packages have versions such as 16.0, and the rebuilt ones 16.0tf2.19.1-1."""
    if re.fullmatch(r"[0-9.]+(-[0-9]+)?", version):
        return GOOGLES
    tensorflow = numbers(version.lower().partition("tf")[2])
    return (
        REBUILT_FOR_LITERT if tensorflow >= (2, 18) else REBUILT if tensorflow >= (2, 13) else OTHER
    )


def pairings(library: str, glibc: tuple[int, ...]) -> list[Pairing]:
    return [row for row in PAIRINGS if row.library == library and row.glibc <= glibc]


def is_known_to_crash(library: str, package: str, version: str) -> bool:
    """From 2.10 on, a runtime reads past the end of a structure that Google's library gives it."""
    return library == GOOGLES and (package == LITERT or numbers(version) >= (2, 10))
