"""Where the native parts are installed, and what a compiler needs in order to use them."""

from __future__ import annotations

import os  # pathlib would be a fifth of what importing packcall adds to NumPy.

_PACKAGE = os.path.dirname(os.path.abspath(__file__))
INCLUDE_DIR = f"{_PACKAGE}/include"
LIB_DIR = f"{_PACKAGE}/lib"
CMAKE_DIR = f"{_PACKAGE}/cmake"


def cflags() -> list[str]:
    return [f"-I{INCLUDE_DIR}"]


def ldflags() -> list[str]:
    return [f"-L{LIB_DIR}", f"-Wl,-rpath,{LIB_DIR}", "-lpackcall", "-pthread"]
