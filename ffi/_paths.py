"""Where the native parts are installed, and what a compiler needs in order to use them."""

from __future__ import annotations

from pathlib import Path

_PACKAGE = Path(__file__).absolute().parent
INCLUDE_DIR = _PACKAGE / "include"
LIB_DIR = _PACKAGE / "lib"
CMAKE_DIR = _PACKAGE / "cmake"


def cflags() -> list[str]:
    return [f"-I{INCLUDE_DIR}"]


def ldflags() -> list[str]:
    return [f"-L{LIB_DIR}", f"-Wl,-rpath,{LIB_DIR}", "-lpackcall", "-pthread"]
