"""`packcall doctor`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import click

from packcall._doctor import Diagnosis, diagnose
from packcall._job import ModelFile
from packcall.cli import _options
from packcall.cli._board import Board, board_options
from packcall.cli._terminal import Screen, progress_bar
from packcall.cli._text import count, print_json
from packcall.rpc import Session
from packcall.rpc._client._ssh import Destination
from packcall.runtime._doctor._finding import FAULT, OK, WARNING, Finding
from packcall.runtime._targets import parse

_STYLES = {OK: "green", WARNING: "yellow", FAULT: "bold red"}


@click.command()
@click.argument("path", metavar="[MODEL]", required=False)
@board_options
@_options.target_option("With edge_tpu, a missing TPU is a fault, and the TPU is opened as a test.")
@_options.json_option
def doctor(path: str | None, board: Board, target: str, as_json: bool) -> None:
    """Check this machine or a board, and say how to fix each fault.

    The status is 1 if there is a fault. It repairs nothing. MODEL is any model compiled for the
    Edge TPU: only running one shows that libedgetpu and the TFLite runtime match.

    \b
    Examples:
      packcall doctor
      packcall doctor model_edgetpu.tflite --target edge_tpu
      packcall doctor --on ssh://pi@coral --json
    """
    model = b"" if path is None else _compiled_model(path, target)
    with progress_bar("Connecting") as on_progress:

        def open_session() -> Session:
            session = board.open(on_progress)
            on_progress("Checking", 0, None)
            return session

        over_tcp = not (board.where is None or isinstance(board.where, Destination))
        diagnosis = diagnose(open_session, target, model, board.credentials, over_tcp)
    if as_json:
        print_json(diagnosis)
    else:
        _show(diagnosis, Screen())
    click.get_current_context().exit(0 if diagnosis.healthy else 1)


def _compiled_model(path: str, target: str) -> bytes:
    if target == "cpu":
        raise click.UsageError("MODEL is for testing a TPU: give --target edge_tpu")
    file = ModelFile(path)
    parse(target).check_model(path, file.info)
    return file.content


def _show(diagnosis: Diagnosis, screen: Screen) -> None:
    """Long lines are left whole, so that a command in a remedy can be copied."""
    width = max(len(each.check) for each in diagnosis.findings)
    for each in diagnosis.findings:
        status, check = each.status, each.check
        for line in _lines(each):
            style = _STYLES.get(status, "dim")
            screen.line((status.ljust(9), style), check.ljust(width + 2), line)
            status = check = ""
    found = Counter(each.status for each in diagnosis.findings)
    tally = [count(found[status], status) for status in (FAULT, WARNING) if found[status]]
    screen.heading(f"{' and '.join(tally)}." if tally else "No faults.")


def _lines(finding: Finding) -> Iterator[str]:
    yield from finding.summary.splitlines() or [""]
    if finding.remedy:
        yield from f"Fix: {finding.remedy}".splitlines()
