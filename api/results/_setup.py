"""The results of setting up a board: `doctor`'s findings, and what `deploy` did."""

from __future__ import annotations

from typing import Any, Literal, Optional

import msgspec

from packcall.results._document import Builds, Document, render
from packcall.runtime._doctor._finding import Finding


class Trial(msgspec.Struct):
    """One model on one target and engine, checked for its outputs, under threads, and timed."""

    target: str
    model: str
    status: str
    engine: str = ""
    runtime: str = ""
    median_ms: Optional[float] = None
    problem: str = ""
    detail: str = ""  # An error's own text may name people and places, so the report omits it.


class SelfTest(msgspec.Struct):
    board: dict[str, str]
    trials: list[Trial]
    file: Optional[str] = None  # Where the report was written.


class Diagnosis(Document, kw_only=True):
    """What `packcall.doctor` found. It is true if the board is `healthy`."""

    board: Optional[str]  # None if it was not reached.
    builds: Optional[Builds] = None
    target: str
    healthy: bool
    findings: list[Finding]
    self_test: Optional[SelfTest] = None  # None unless it was asked for, and the board was reached.

    def __bool__(self) -> bool:
        return self.healthy

    def report(self) -> str:
        """Return Markdown to attach to an issue. It has no name, address, path or error's text."""
        return str(render().as_markdown(self))


class ServiceOutcome(msgspec.Struct):
    action: Literal["start", "keep", "manual"]
    unit: str
    remedy: Optional[str]  # What is left for the user to do, if anything.
    registered: Optional[bool] = None  # Whether its tracker lists it, if it has one and is running.


class Deployment(Document, kw_only=True):
    """What `packcall.deploy` did, or in a dry run would do. It is true if nothing is left to do."""

    destination: str
    dry_run: bool
    ok: bool
    board: dict[str, Any]
    source: str
    engine: str
    wheels: list[str]
    action: Literal["install", "keep", "switch"]  # "switch" goes back to the previous release.
    release: str
    service: Optional[ServiceOutcome]
    doctor: Optional[Diagnosis]  # It is None in a dry run, or if doctor crashed.
    left_to_do: list[str]
    python: str = ""  # Which Python was chosen, and why.
    requirements: tuple[str, ...] = ()  # Each --with, including those of earlier deploys.
    runtimes: tuple[str, ...] = ()  # The ONNX and TVM runtimes sent because a laptop has them.
    command: str = ""  # Where `packcall` is on the board. A dry run gives none.

    def __bool__(self) -> bool:
        return self.ok
