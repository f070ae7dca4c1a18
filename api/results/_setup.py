"""The results of setting up a board: `doctor`'s findings, and what `deploy` did."""

from __future__ import annotations

import textwrap
from collections import Counter
from typing import TYPE_CHECKING, Any, Literal, Optional

import msgspec

from packcall._text import count
from packcall.results._document import Document
from packcall.runtime._doctor._finding import FAULT, OK, SKIPPED, WARNING, Finding

if TYPE_CHECKING:
    from packcall.results._screen import Screen

_STYLES = {OK: "green", WARNING: "yellow", FAULT: "bold red"}
# For each action, these say what was done and what a dry run would do.
_RELEASE = {
    "install": ("Installed {}", "Would install a new release, and run doctor."),
    "keep": ("Already installed: {}", "Would keep {}, and run doctor."),
    "switch": ("Went back to {}", "Would go back to {}, and run doctor."),
}
_SERVICE = {
    "start": ("The service is running, and starts at boot.", "Would start this service:"),
    "keep": ("The service is unchanged, and running.", "Would leave this service running:"),
    "manual": ("The service is left to you.", "Would leave it to you to start this service:"),
}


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


_TRIAL_TITLES = "target", "model", "engine", "runtime", ">median ms", "status", "problem"


def _cells(trial: Trial) -> list[str]:
    median = "" if trial.median_ms is None else f"{trial.median_ms:.3f}"
    what = [trial.target, trial.model, trial.engine, trial.runtime]
    return [*what, median, trial.status, trial.problem]


class Diagnosis(Document, kw_only=True):
    """What `packcall.doctor` found. It is true if the board is `healthy`."""

    board: Optional[str]  # None if it was not reached.
    target: str
    healthy: bool
    findings: list[Finding]
    self_test: Optional[SelfTest] = None  # None unless it was asked for, and the board was reached.

    def __bool__(self) -> bool:
        return self.healthy

    def report(self) -> str:
        """Return Markdown to attach to an issue. It has no name, address, path or error's text."""
        lines = [f"# packcall self-test: {'passed' if self.healthy else 'failed'}", ""]
        if self.self_test:
            lines += [f"- {name}: {value}" for name, value in self.self_test.board.items()]
            rows = [[each.lstrip(">") for each in _TRIAL_TITLES], ["---"] * len(_TRIAL_TITLES)]
            rows += map(_cells, self.self_test.trials)
            lines += ["", *(f"| {' | '.join(row)} |" for row in rows), ""]
        for status in FAULT, WARNING, OK, SKIPPED:
            if checks := dict.fromkeys(x.check for x in self.findings if x.status == status):
                lines.append(f"- {status}: {', '.join(checks)}")
        return "\n".join(lines) + "\n"

    def _summary(self) -> str:
        faults = (each.summary for each in self.findings if each.status == FAULT)
        return " ".join([f"of {self.board or 'a board out of reach'}:", self._tally(), *faults])

    def _show(self, screen: Screen) -> None:
        """Long lines are left whole, so that a command in a remedy can be copied."""
        width = max(len(each.check) for each in self.findings)
        for each in self.findings:
            status, check = each.status, each.check
            remedy = f"Fix: {each.remedy}".splitlines() if each.remedy else []
            for line in (each.summary.splitlines() or [""]) + remedy:
                style = _STYLES.get(status, "dim")
                screen.line((status.ljust(9), style), check.ljust(width + 2), line)
                status = check = ""
        if self.self_test:
            screen.heading("Self-test")
            screen.table(_TRIAL_TITLES, map(_cells, self.self_test.trials))
        screen.heading(self._tally())
        if self.self_test and self.self_test.file:
            screen.line(f"The report is in {self.self_test.file}. It has no personal details.")

    def _tally(self) -> str:
        found = Counter(each.status for each in self.findings)
        tally = [count(found[status], status) for status in (FAULT, WARNING) if found[status]]
        return f"{' and '.join(tally)}." if tally else "No faults."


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
    doctor: Optional[Diagnosis]  # None in a dry run, or if it crashed.
    left_to_do: list[str]
    python: str = ""  # Which was chosen, and why.
    requirements: tuple[str, ...] = ()  # Those of --with, remembered ones among them.

    def __bool__(self) -> bool:
        return self.ok

    def _summary(self) -> str:
        return " ".join([f"to {self.destination}:", self._outcome(), *self.left_to_do])

    def _show(self, screen: Screen) -> None:
        if self.doctor is not None:
            self.doctor._show(screen)
            screen.line()
        parts = [f"Source: {self.source}", f"Python: {self.python}", f"Engine: {self.engine}"]
        parts += [f"With:   {each}" for each in self.requirements] + [self._outcome()]
        if self.service:
            parts.append(_SERVICE[self.service.action][self.dry_run])
            parts += ["The board has registered with its tracker."] * bool(self.service.registered)
            if self.dry_run:
                parts += [textwrap.indent(self.service.unit, "  "), self.service.remedy or ""]
        for line in "\n".join(parts).strip().splitlines():
            screen.line(line)

    def _remarks(self) -> list[tuple[str, str]]:
        lines = "\n".join([f"packcall is installed on {self.destination}, but:", *self.left_to_do])
        return [("Error", lines)] if self.left_to_do else []

    def _outcome(self) -> str:
        return _RELEASE[self.action][self.dry_run].format(self.release)
