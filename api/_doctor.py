"""`doctor`: a board's checks, and those that only its client can make: credentials, and reach."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from typing import Any

import msgspec

from packcall import _board
from packcall._arguments import Progress, StrPath, UsageError, check_keywords, quiet, usage
from packcall._job import ModelFile
from packcall.results._setup import Diagnosis
from packcall.rpc import _credentials, _errors
from packcall.rpc._client._session import Session
from packcall.runtime._doctor import EXAMINE
from packcall.runtime._doctor._finding import FAULT, Finding, explained, fault, ok, skipped, warning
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
    progress: Progress | None = None,
    **options: Any,
) -> Diagnosis:
    """Check this machine or a board, and say how to fix each fault. It repairs nothing.

    Args:
        model: Any model compiled for the Edge TPU. Only running one shows that libedgetpu and the
            TFLite runtime match.
        target: With "edge_tpu", a missing TPU is a fault, and the TPU is opened as a test.
        options: `on`, and the other keywords of `Board`.
    """
    check_keywords("doctor", options, _board.KEYWORDS)
    where, progress = _board.place(options), progress or quiet
    with usage():
        parsed = parse(target)
    content = b""
    if model is not None:
        if parsed.on_cpu:
            raise UsageError("MODEL is for testing a TPU: give --target edge_tpu")
        file = ModelFile(model)
        parsed.check_model(file.source.name, file.info)
        content = file.source.content

    board = where if isinstance(where, _board.Board) else _board.Board()
    name, findings = None, [_named("credentials", _check_credentials(board.credentials))]
    if board._kind in ("server", "key") and findings[0].status == FAULT:
        findings.append(_named("connection", skipped("Fix first: credentials.")))
    else:
        try:
            with _board.session_on(where, progress) as session:
                name = session.name
                progress("Checking", 0, None)
                findings.extend(_examine(session, target, content))
        except Exception as error:  # The board's own, such as a full disk, arrive as they are.
            failure = _failure(error)
            findings = [*(each for each in findings if each.check != failure.check), failure]
    healthy = all(each.status != FAULT for each in findings)
    return Diagnosis(board=name, target=target, healthy=healthy, findings=findings)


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


def _examine(session: Session, target: str, model: bytes) -> Iterator[Finding]:
    ours, theirs = versions()["packcall"], session._peer.control.welcome.capabilities.version
    try:
        examine = session.get_function(EXAMINE)
    except ValueError:
        summary = f"The board answers, but its packcall ({theirs}) is too old to run the checks."
        yield _named("connection", fault(summary, _UPGRADE))
        return
    mixed = warning(f"The board has packcall {theirs}, and this machine {ours}.", _UPGRADE)
    yield _named(
        "connection", ok(f"A worker started on {session.name}.") if ours == theirs else mixed
    )
    yield from msgspec.convert(examine(target, model), list[Finding])
