"""Linking the objects in a .tar from `export_library`, so that a board needs no compiler."""

from __future__ import annotations

import functools
import io
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from packcall.ffi import ModelError
from packcall.runtime._child import quoting

SETTING = "PACKCALL_TVM_LINKER"

# By an object's e_machine, these are the processor and Debian's name for its tools.
_PROCESSORS = {
    40: ("armv7l", "arm-linux-gnueabihf"),
    62: ("x86_64", "x86_64-linux-gnu"),
    183: ("aarch64", "aarch64-linux-gnu"),
}
_TIMEOUT = 300


@functools.lru_cache(1)  # A command may load one model several times.
def link(name: str, archive: bytes) -> bytes:
    """Return a shared library. No name in the archive is used as a path."""
    objects = _objects(name, archive)
    linker = _linker(name, int.from_bytes(objects[0][18:20], "little"))
    with tempfile.TemporaryDirectory(prefix="packcall-") as folder:
        files = [f"{number}.o" for number in range(len(objects))]
        for file, content in zip(files, objects):
            Path(folder, file).write_bytes(content)
        command = [*linker, "-shared", "-o", "model.so", *files, "-lm"]
        try:
            done = subprocess.run(command, cwd=folder, capture_output=True, timeout=_TIMEOUT)
        except (OSError, subprocess.TimeoutExpired) as error:
            raise ModelError(f"cannot link {name}: {error}") from None
        if done.returncode:
            output = quoting(done.stderr.decode(errors="replace"))
            raise ModelError(f"{linker[0]} could not link {name}.{output}")
        return Path(folder, "model.so").read_bytes()


def _objects(name: str, archive: bytes) -> list[bytes]:
    try:
        with tarfile.open(fileobj=io.BytesIO(archive), mode="r:") as opened:
            files = (opened.extractfile(each) for each in opened if each.isfile())
            objects = [file.read() for file in files if file]
    except tarfile.TarError as error:
        raise ModelError(f"{name} is truncated or damaged: {error}. Copy it again.") from None
    if not objects or not all(each.startswith(b"\x7fELF") for each in objects):
        raise ModelError(f"{name} holds files other than Linux's objects. Export it as a .so.")
    return objects


def _linker(name: str, machine: int) -> list[str]:
    if given := shlex.split(os.environ.get(SETTING, "")):
        return given
    processor, tools = _PROCESSORS.get(machine, ("its processor", "PROCESSOR-linux-gnu"))
    is_native = (platform.system(), platform.machine()) == ("Linux", processor)
    if found := shutil.which(f"{tools}-gcc") or (is_native and shutil.which("cc")):
        return [found]
    if zig := shutil.which("zig") or shutil.which("python-zig"):
        return [zig, "cc", "-target", f"{tools}.2.17"]
    package = "gcc" if is_native else f"gcc-{tools.replace('_', '-')}"
    command = f"sudo apt install {package}" if sys.platform == "linux" else "pip install ziglang"
    raise ModelError(
        f"{name} must be linked, and this machine has no compiler for {processor}. Run "
        f"`{command}`, name a compiler in {SETTING}, or export the model as a .so."
    )
