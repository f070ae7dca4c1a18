"""Checks of the Edge TPU through libedgetpu. Only the self-test opens a device."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from packcall.ffi import DeviceUnavailableError, ModelError
from packcall.runtime._doctor import _bus, _coral
from packcall.runtime._doctor._finding import (
    FAULT,
    WARNING,
    Case,
    Finding,
    explained,
    fault,
    ok,
    skipped,
)
from packcall.runtime._pairings import is_known_to_crash
from packcall.runtime._targets import _library, _lock
from packcall.runtime._targets._devices import Tpu, matching, openers
from packcall.runtime._targets._symptoms import MATCH_VERSIONS
from packcall.runtime.tflite import _claims, _runtime

_PLUG_IN = (
    "Plug one in, or try another cable: `lsusb` should show 1a6e:089a or 18d1:9302, or "
    "`lspci -nn` 1ac1:089a. A container or a virtual machine needs it passed in."
)
_WITH_A_MODEL = "`packcall doctor MODEL_edgetpu.tflite --target edge_tpu`"


def library(case: Case) -> Iterator[Finding]:
    if not _bus.tpu_matters(case):
        return
    try:
        found = _library.library()
    except DeviceUnavailableError as error:
        finding = explained(FAULT, error, _coral.get_library())
        if "libusb" not in finding.summary:
            finding.remedy = _coral.get_library()
        yield finding
    else:
        yield ok(", ".join(filter(None, [found.path, found.version])))


def devices(case: Case) -> Iterator[Finding]:
    """The kernel's view says why libedgetpu misses a device, and serves where it is absent."""
    if not _bus.tpu_matters(case):
        yield skipped("No Edge TPU is plugged in. If there should be one, give --target edge_tpu.")
        return
    attached = _bus.attached(case)
    yield from (faults := list(filter(None, map(_bus.defect, attached))))
    usable = [tpu for tpu in attached if not _bus.defect(tpu)]
    if faults and not usable:
        return
    try:
        _library.library()
    except DeviceUnavailableError:
        none = fault("No Edge TPU was found.", _PLUG_IN + _coral.if_absent())
        yield from [ok(str(tpu)) for tpu in usable] or [none]
        return
    try:
        yield from [ok(str(tpu)) for tpu in _chosen(case)]
    except DeviceUnavailableError as error:
        finding = explained(FAULT, error, _PLUG_IN)
        finding.remedy += _coral.if_absent()
        yield finding


def holder(case: Case) -> Iterator[Finding]:
    """A TPU in use is a fault only if it is wanted, and no other would do."""
    if not _bus.tpu_matters(case):
        return
    holders = {tpu: _holder(tpu, case) for tpu in _chosen(case)}
    status = FAULT if case.device is not None and all(holders.values()) else WARNING
    remedy = "A TPU serves one process at a time. Stop that one, or wait for it."
    for tpu, who in holders.items():
        held = Finding(status, f"{tpu.name} is held by {who}.", remedy)
        yield held if who else ok(f"{tpu.name} is free.")


def self_test(case: Case) -> Iterator[Finding]:
    """Try the first free TPU, which is the one that a model would get."""
    if case.device is None:
        if _bus.tpu_matters(case):
            yield skipped("Give --target edge_tpu to open the device.")
        return
    tpus = _chosen(case)
    tpu = next((each for each in tpus if not _holder(each, case)), None)
    if tpu is None:
        yield fault("The Edge TPU was taken during the checks.", "Try again when it is free.")
        return
    try:
        _claims.self_test(tpu, Path(case.model).read_bytes() if case.model else b"")
    except (DeviceUnavailableError, ModelError) as error:
        finding = explained(FAULT, error, "Try another compiled model, and plug the TPU in again.")
        finding.remedy = finding.remedy.replace(MATCH_VERSIONS, "See the check `tpu runtime`.")
        yield finding
    else:
        yield ok(f"The model ran on {tpu.name}." if case.model else f"{tpu.name} opened.")


def pairing(case: Case) -> Iterator[Finding]:
    """Only a compiled model can prove that libedgetpu fits the runtime."""
    if not _bus.tpu_matters(case):
        return
    try:
        runtime, verdict = _runtime.for_tpu(), _claims.verdict()
    except ModelError as error:
        yield explained(FAULT, error, _coral.next_pairing("", ""))
        return
    name, build = runtime.description, _coral.installed_build()
    release = runtime.package.replace("_", "-"), runtime.version
    if verdict and verdict.works:
        yield ok(f"A model has run on this libedgetpu with {name}.")
    elif verdict:
        remedy = f"{_coral.next_pairing(*release)} To try again, run {_WITH_A_MODEL}."
        yield fault(f"This libedgetpu failed with {name} when they were last tried.", remedy)
    elif is_known_to_crash(build, *release):
        status = WARNING if case.device is None else FAULT
        summary = f"Google's libedgetpu is known to crash with {name}."
        yield Finding(status, summary, _coral.next_pairing(*release))
    else:
        summary = f"No model has yet run on this libedgetpu with {name}."
        summary += " Others report that they match." * _coral.asks_for(*release)
        yield Finding(WARNING, summary, f"To learn whether they match, run {_WITH_A_MODEL}.")


def _chosen(case: Case) -> list[Tpu]:
    return matching(case.device or "")


def _holder(tpu: Tpu, case: Case) -> str | None:
    nodes = {each.node for each in _bus.attached(case) if each.path == tpu.path}
    return _lock.holder(tpu) or next(filter(None, map(opener, nodes)), None)


def opener(node: str) -> str | None:
    """A program other than packcall takes no lock, and may not have claimed the device yet."""
    return next(iter(openers(node).values()), None)
