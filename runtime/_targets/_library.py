"""Finding libedgetpu, or another delegate's library, as the system's loader does.

A child process loads it first, because a damaged library kills whoever loads it. Every worker
loads libedgetpu to list its devices, so that would stop work on the CPU, and `doctor` too.
"""

from __future__ import annotations

import ctypes
import os
import subprocess
import sys
from pathlib import Path

from packcall.ffi import DeviceUnavailableError
from packcall.runtime._child import ending, quoting, run

_NAME = "libedgetpu.1.dylib" if sys.platform == "darwin" else "libedgetpu.so.1"
_ENTRY = "tflite_plugin_create_delegate"
_KINDS = {0: "pci", 1: "usb"}
_THROTTLED = b"\0EdgeTpu is throttled.\0"  # A log line that only such a build has.
_TIMEOUT = 15  # Seconds, which is less than doctor allows its check.
_LOAD = """\
import ctypes, os, resource, sys
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
library = ctypes.CDLL(sys.argv[1])
if hasattr(library, "edgetpu_list_devices"):
    library.edgetpu_list_devices(ctypes.byref(ctypes.c_size_t()))
os._exit(0)
"""


class _Record(ctypes.Structure):
    _fields_ = (("type", ctypes.c_int), ("path", ctypes.c_char_p))


class Library:
    """A delegate's library, loaded for good. `path` is the file that the loader chose."""

    def __init__(self, name: str) -> None:
        try:
            self.dll = _load(name)
        except OSError as error:
            raise DeviceUnavailableError(_cannot_load(name, str(error))) from None
        if not hasattr(self.dll, _ENTRY):
            raise DeviceUnavailableError(
                f"{name} is not an external delegate for TFLite: it does not export {_ENTRY}."
            )
        self.path = _file_of(self.dll[_ENTRY]) or name
        self.is_edge_tpu = hasattr(self.dll, "edgetpu_list_devices")

    @property
    def version(self) -> str:
        """What libedgetpu says of itself, which does not tell what TensorFlow it was built for."""
        if not hasattr(self.dll, "edgetpu_version"):
            return ""
        text: bytes | None = ctypes.CFUNCTYPE(ctypes.c_char_p)(("edgetpu_version", self.dll))()
        return (text or b"").decode(errors="replace")

    @property
    def is_throttled(self) -> bool:
        """Whether this is libedgetpu1-std, which holds a USB device below its top speed."""
        return _THROTTLED in Path(self.path).read_bytes()

    def list_devices(self) -> list[tuple[str, str]]:
        """The kind and path of each Edge TPU, in the library's order. This opens none."""
        self.dll.edgetpu_list_devices.restype = ctypes.POINTER(_Record)
        count = ctypes.c_size_t()
        records = self.dll.edgetpu_list_devices(ctypes.byref(count))
        if not records:
            return []
        try:
            known = (each for each in records[: count.value] if each.type in _KINDS)
            return [(_KINDS[each.type], os.fsdecode(each.path)) for each in known]
        finally:
            self.dll.edgetpu_free_devices(records)


def library(name: str | None = None) -> Library:
    """Load libedgetpu. A DeviceUnavailableError says why that failed, and what to do."""
    found = Library(name or _NAME)
    if not found.is_edge_tpu:
        raise DeviceUnavailableError(
            f"{found.path} is not libedgetpu: it does not export edgetpu_list_devices. "
            "Use another delegate without the target edge_tpu."
        )
    return found


def _cannot_load(name: str, error: str) -> str:
    if "libusb" in error:
        remedy = "It needs libusb: run `sudo apt install libusb-1.0-0`."
    elif "GLIBC" in error or "ELF" in error:
        remedy = "It was built for another system. Install a build for this one."
    elif name == _NAME:
        remedy = (
            "Install libedgetpu1-std, or add the library's folder to LD_LIBRARY_PATH. `packcall "
            "doctor --target edge_tpu` names the build for this board."
        )
    else:
        remedy = "Give its full path on the machine that runs the model, with all that it needs."
    return f"cannot load {name} ({error}). {remedy}"


def _file_of(function: ctypes._NamedFuncPointer) -> str | None:
    info = (ctypes.c_char_p * 4)()  # A Dl_info, whose first member is the file's name.
    if not ctypes.CDLL(None).dladdr(ctypes.cast(function, ctypes.c_void_p), info):
        return None
    return os.path.realpath(os.fsdecode(info[0] or b""))


def _load(name: str) -> ctypes.CDLL:
    """Raise OSError as the loader does. A library that is loaded, or absent, costs no child."""
    try:
        return ctypes.CDLL(name, os.RTLD_NOLOAD)
    except OSError as error:
        if "cannot open shared object" in str(error):
            raise
    try:
        # The child imports nothing of packcall, since each worker waits for it.
        status, output = run([sys.executable, "-I", "-S", "-c", _LOAD, name], _TIMEOUT)
    except subprocess.TimeoutExpired:
        raise DeviceUnavailableError(
            f"{name} hung for {_TIMEOUT} s while it was loaded in a child process. Plug its "
            "device in again, or restart the board."
        ) from None
    except OSError as error:
        raise DeviceUnavailableError(f"cannot start a trial of {name}: {error}") from None
    if status < 0:
        raise DeviceUnavailableError(
            f"a child process {ending(status)} while it loaded {name}. Reinstall that "
            "library: it is damaged, or built for another CPU." + quoting(output)
        )
    return ctypes.CDLL(name)
