"""What libedgetpu's failures mean, from their text."""

from __future__ import annotations

import logging
import re
import signal

log = logging.getLogger("packcall.edgetpu")
"""Says when a TPU is opened and closed. A worker prints that, for `after_crash` to find."""

OPENED, CLOSED = "Opened the Edge TPU", "Closed the Edge TPU"
FAULTS = signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT
MATCH_VERSIONS = (
    "Install a libedgetpu that was built for this runtime's version of TensorFlow, or a runtime "
    "that fits the library: Google's 16.0 needs tflite-runtime 2.5 to 2.9. `packcall doctor` "
    "names the one for this board."
)
MISMATCH = f"libedgetpu and the TFLite runtime do not match. {MATCH_VERSIONS}"
USB_FAILURE = (
    "The USB link to the Edge TPU failed. Plug it in again, with a short USB 3 cable and "
    "enough power (a powered hub, or the option Performance=Low), and stop any other program "
    "that uses it."
)

_SYMPTOMS = {
    r"Package requires runtime version": (
        "The model was compiled for a newer libedgetpu. Upgrade libedgetpu, or compile the model "
        "again with `edgetpu_compiler --min_runtime_version N`."
    ),
    r"(?is)Unsupported data type( in custom op handler|.*edgetpu.*failed to prepare)": MISMATCH,
    r"(transfer|bulk)[^\n]* failed\. Abort\.|USB transfer error": USB_FAILURE,
    r"unresolved custom op: edgetpu-custom-op": (
        "The model is compiled for the Edge TPU, but the delegate did not take that part. Use the "
        "target edge_tpu with Coral's libedgetpu."
    ),
}


def print_log() -> None:
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False


def diagnose(text: str) -> str | None:
    """The cause and the remedy, if `text` shows a known symptom."""
    return next((why for pattern, why in _SYMPTOMS.items() if re.search(pattern, text)), None)


def after_crash(output: str, fatal_signal: int | None) -> str | None:
    """The same for a dead worker, if it had a TPU open."""
    if output.count(OPENED) <= output.count(CLOSED) and "usb_driver.cc" not in output:
        return None
    if cause := diagnose(output):
        return cause
    if fatal_signal in FAULTS:
        return (
            "It had an Edge TPU open. If only compiled models crash, libedgetpu and the TFLite "
            f"runtime do not match. {MATCH_VERSIONS}"
        )
    return None
