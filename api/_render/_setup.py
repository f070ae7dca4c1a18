"""The views of `doctor`'s findings, and of what `deploy` did."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence

from packcall._files import SELF_TEST_START
from packcall._render._blocks import (
    GAP,
    Block,
    Fields,
    Heading,
    Line,
    Table,
    remarks,
    summary,
    view,
)
from packcall._render._markdown import MarkdownBlock
from packcall._text import count
from packcall.results._setup import Deployment, Diagnosis, Trial
from packcall.runtime._doctor._finding import FAULT, OK, SKIPPED, WARNING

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


@summary.register(Diagnosis)
def _diagnosis_summary(result: Diagnosis) -> str:
    faults = (each.summary for each in result.findings if each.status == FAULT)
    return " ".join([f"of {result.board or 'a board out of reach'}:", _tally(result), *faults])


@view.register(Diagnosis)
def _diagnosis(result: Diagnosis) -> Iterator[Block]:
    """Long lines are left whole, so that a command in a remedy can be copied."""
    width = max(len(each.check) for each in result.findings)
    for each in result.findings:
        status, check = each.status, each.check
        remedy = f"Fix: {each.remedy}".splitlines() if each.remedy else []
        for line in (each.summary.splitlines() or [""]) + remedy:
            yield Line((status.ljust(9), _STYLES.get(status, "dim")), check.ljust(width + 2), line)
            status = check = ""
    if result.self_test:
        yield _trials(result.self_test.trials)._replace(heading="Self-test")
    yield Heading(_tally(result))
    if result.self_test and result.self_test.file:
        yield Line(f"The report is in {result.self_test.file}. It has no personal details.")


def shareable(result: Diagnosis) -> Iterator[MarkdownBlock]:
    """Yield the self-test's report, which has no name, address, path or error's text."""
    yield Heading(f"{SELF_TEST_START} {'passed' if result.healthy else 'failed'}")
    if result.self_test:
        yield Fields(list(result.self_test.board.items()))
        yield _trials(result.self_test.trials)
    checks = {
        status: dict.fromkeys(each.check for each in result.findings if each.status == status)
        for status in (FAULT, WARNING, OK, SKIPPED)
    }
    yield Fields([(status, ", ".join(names)) for status, names in checks.items() if names])


def _trials(trials: Sequence[Trial]) -> Table:
    rows = [
        (
            *(each.target, each.model, each.engine, each.runtime),
            "" if each.median_ms is None else f"{each.median_ms:.3f}",
            *(each.status, each.problem),
        )
        for each in trials
    ]
    return Table(("target", "model", "engine", "runtime", ">median ms", "status", "problem"), rows)


def _tally(result: Diagnosis) -> str:
    found = Counter(each.status for each in result.findings)
    tally = [count(found[status], status) for status in (FAULT, WARNING) if found[status]]
    return f"{' and '.join(tally)}." if tally else "No faults."


@summary.register(Deployment)
def _deployment_summary(result: Deployment) -> str:
    return " ".join([f"to {result.destination}:", _outcome(result), *result.left_to_do])


@view.register(Deployment)
def _deployment(result: Deployment) -> Iterator[Block]:
    if result.doctor is not None:
        yield from (*view(result.doctor), GAP)
    parts = [f"Source: {result.source}", f"Python: {result.python}", f"Engine: {result.engine}"]
    parts += [f"With:   {each}" for each in (*result.requirements, *result.runtimes)]
    parts.append(_outcome(result))
    if result.destination.startswith("adb://") and not result.dry_run:
        parts.append(f"Use it with --on {result.destination}.")
    elif result.command:
        parts.append(
            f"On the board, `packcall` is {result.command}. Log in again if it is not found."
        )
    if service := result.service:
        parts.append(_SERVICE[service.action][result.dry_run])
        if service.registered:
            parts.append("The board has registered with its tracker.")
        if result.dry_run:
            parts += [textwrap.indent(service.unit, "  "), service.remedy or ""]
    yield from map(Line, "\n".join(parts).strip().splitlines())


@remarks.register(Deployment)
def _deployment_remarks(result: Deployment) -> list[tuple[str, str]]:
    lines = [f"packcall is installed on {result.destination}, but:", *result.left_to_do]
    return [("Error", "\n".join(lines))] if result.left_to_do else []


def _outcome(result: Deployment) -> str:
    return _RELEASE[result.action][result.dry_run].format(result.release)
