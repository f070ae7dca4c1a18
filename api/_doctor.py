"""`doctor`: a board's checks, and those that only its client can make: credentials, and reach."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from typing import Any

import msgspec

from packcall import _board, _self_test
from packcall._arguments import Progress, StrPath, UsageError, check_keywords, quiet, usage
from packcall._files import saving, writable
from packcall._workload import ModelFile
from packcall.results._setup import Diagnosis, SelfTest
from packcall.rpc import _credentials, _errors
from packcall.rpc._client._session import Session
from packcall.runtime._atomic import replacing
from packcall.runtime._doctor import EXAMINE
from packcall.runtime._doctor._finding import (
    FAULT,
    OK,
    Finding,
    explained,
    fault,
    ok,
    skipped,
    warning,
)
from packcall.runtime._formats import FIRST_FORMAT
from packcall.runtime._system import versions
from packcall.runtime._targets import parse

_UPGRADE = "Install the same packcall on both, as `packcall deploy USER@HOST` does."
_REMEDIES: dict[type[Exception], str] = {  # For an error whose message has none.
    _errors.AuthenticationError: "Use a copy of the file that the server was started with.",
    _errors.BoardBusyError: "Try again when it is free.",
    _errors.NoBoardError: "See `packcall boards` for the keys, and who holds each board.",
    _errors.ProtocolError: _UPGRADE,
    _errors.WorkerCrashedError: "Run `packcall doctor` on the board, and read its server's log.",
}
_REACH = "Check that the board is on and can be reached, and run `packcall doctor` on it."


def doctor(
    model: StrPath | bytes | None = None,
    *,
    target: str = "cpu",
    self_test: bool = False,
    report: StrPath | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Diagnosis:
    """Check this machine or a board, and say how to fix each fault. It repairs nothing.

    Args:
        model: Any model compiled for the Edge TPU. Only running one shows that libedgetpu and the
            TFLite runtime match.
        target: With "edge_tpu", a missing TPU is a fault, and the TPU is opened as a test. With
            "gpu", each runtime's way to the GPU is checked.
        self_test: Also run small built-in models on each of the board's targets, and check their
            outputs, threads and timing. An Edge TPU is opened, and runs `model` if it is given.
        report: Write the self-test's report, which has no personal details, to this file.
        options: `on`, and the other keywords of `Board`.
    """
    check_keywords("doctor", options, _board.KEYWORDS)
    where, progress = _board.place(options), progress or quiet
    if report is not None and not self_test:
        raise UsageError("--report applies only with --self-test")
    path = None if report is None else writable("--report", report, [model, options])
    if self_test and model is not None and target == "cpu":
        target = "edge_tpu"
    with usage():
        parsed = parse(target)
    content = b""
    if model is not None:
        if parsed.kind != "edge_tpu":
            raise UsageError("MODEL is for testing a TPU: give --target edge_tpu")
        file = ModelFile(model)
        parsed.check_model(file.source.name, file.info)
        content = file.source.content

    board = where if isinstance(where, _board.Board) else _board.Board()
    tested: SelfTest | None = None
    name, findings = None, [_named("credentials", _check_credentials(board.credentials))]
    if board._kind in ("server", "key") and findings[0].status == FAULT:
        findings.append(_named("connection", skipped("Fix first: credentials.")))
    else:
        try:
            with _board.session_on(where, progress) as session:
                name = session.name
                progress("Checking", 0, None)
                if self_test and target == "cpu":  # The checks then open a TPU, if there is one.
                    kinds = {parse(each).kind for each in _self_test.targets(session)}
                    target = "edge_tpu" if "edge_tpu" in kinds else target
                findings.extend(_examine(session, target, content, _board.is_private(where)))
                if self_test and findings[1].status != FAULT:
                    tested = _self_test.run(session, content, progress)
                    findings.extend(_named("models", each) for each in _judge(tested))
        except Exception as error:  # The board's own, such as a full disk, arrive as they are.
            failure = _failure(error)
            findings = [*(each for each in findings if each.check != failure.check), failure]
    healthy = all(each.status != FAULT for each in findings)
    found = Diagnosis(
        board=name, target=target, healthy=healthy, findings=findings, self_test=tested
    )
    if path and tested:
        with saving(found, path), replacing(path) as draft:
            draft.write_text(found.report(), "utf-8")
        tested.file = path
    return found


def _judge(tested: SelfTest) -> Iterator[Finding]:
    failed = [each for each in tested.trials if each.status == FAULT]
    for each in failed:
        summary = f"{each.model} failed on {each.target}, in {each.problem}. {each.detail}".strip()
        yield fault(
            summary, "Fix any other fault. If there is none, attach the report to an issue."
        )
    if not failed:
        ran = dict.fromkeys(each.target for each in tested.trials if each.status == OK)
        yield ok(f"Outputs, threads and timing are right on {', '.join(ran)}.")


def _failure(error: Exception) -> Finding:
    check = "credentials" if isinstance(error, _errors.AuthenticationError) else "connection"
    if isinstance(error, _errors.RPCError):
        return _named(check, explained(FAULT, error, _REMEDIES.get(type(error), _REACH)))
    summary = f"The checks could not be run: {type(error).__name__}: {error}"
    remedy = "Check that the board's disk is not full, and reinstall packcall there."
    return _named(check, fault(summary, remedy))


def _named(check: str, finding: Finding) -> Finding:
    return msgspec.structs.replace(finding, check=check)


def _check_credentials(credentials: StrPath | None) -> Finding:
    path = _credentials.find(credentials)
    if path is None:
        return skipped("None given. A server needs them to listen beyond loopback.")
    try:
        _credentials.tls_context(path, server=False)
    except _errors.AuthenticationError as error:
        return explained(FAULT, error, "Make new ones with `packcall keygen`.")
    if os.stat(path).st_mode & stat.S_IWGRP:
        return warning(f"Everyone in its group can replace {path}.", f"Run `chmod g-w {path}`.")
    return ok(path)


def _examine(session: Session, target: str, model: bytes, is_private: bool) -> Iterator[Finding]:
    ours, theirs = versions()["packcall"], session._peer.control.welcome.capabilities.version
    try:
        examine = session.get_function(EXAMINE)
        if parse(target).kind == "gpu":
            session.get_function(f"packcall.{FIRST_FORMAT}.gpu")
    except ValueError:
        summary = f"The board answers, but its packcall ({theirs}) is too old to run the checks."
        yield _named("connection", fault(summary, _UPGRADE))
        return
    mixed = warning(f"The board has packcall {theirs}, and this machine {ours}.", _UPGRADE)
    # Deploy runs this on the board, so a private worker is not said to be on "this machine".
    started = ok("A worker started." if is_private else f"A worker started on {session.name}.")
    yield _named("connection", started if ours == theirs else mixed)
    yield from msgspec.convert(examine(target, model), list[Finding])
