"""A board's checks, with those that only its client can make: credentials, and getting there."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Iterator

import msgspec

from packcall._result import SCHEMA_VERSION
from packcall.rpc import _credentials, _errors
from packcall.rpc._client._session import Session
from packcall.runtime._doctor import EXAMINE
from packcall.runtime._doctor._finding import FAULT, Finding, explained, fault, ok, skipped, warning
from packcall.runtime._system import versions

_UPGRADE = "Install the same packcall on both, as `packcall deploy USER@HOST` does."
_REMEDIES: dict[type[Exception], str] = {  # For an error whose message has none.
    _errors.AuthenticationError: "Use a copy of the file that the server was started with.",
    _errors.BoardBusyError: "Try again when it is free.",
    _errors.NoBoardError: "See `packcall boards` for the keys, and who holds each board.",
    _errors.ProtocolError: _UPGRADE,
    _errors.WorkerCrashedError: "Run `packcall doctor` on the board, and read its server's log.",
}
_REACH = "Check that the board is on and can be reached, and run `packcall doctor` on it."


class Diagnosis(msgspec.Struct, kw_only=True):
    """The document of `packcall doctor --json`."""

    schema_version: int = SCHEMA_VERSION
    board: str | None  # None if it was not reached.
    target: str
    healthy: bool
    findings: list[Finding]


def diagnose(
    open_session: Callable[[], Session],
    target: str,
    model: bytes,
    credentials: str | None,
    needs_them: bool,
) -> Diagnosis:
    """`model` may be empty. `needs_them` says whether the session would use the credentials."""
    board, findings = None, [_named("credentials", _check_credentials(credentials))]
    if needs_them and findings[0].status == FAULT:
        findings.append(_named("connection", skipped("Fix first: credentials.")))
    else:
        try:
            with open_session() as session:
                board = session.name
                findings.extend(_examine(session, target, model))
        except Exception as error:  # The board's own, such as a full disk, arrive as they are.
            failure = _failure(error)
            findings = [*(each for each in findings if each.check != failure.check), failure]
    healthy = all(each.status != FAULT for each in findings)
    return Diagnosis(board=board, target=target, healthy=healthy, findings=findings)


def _failure(error: Exception) -> Finding:
    check = "credentials" if isinstance(error, _errors.AuthenticationError) else "connection"
    if isinstance(error, _errors.RPCError):
        return _named(check, explained(FAULT, error, _REMEDIES.get(type(error), _REACH)))
    summary = f"The checks could not be run: {type(error).__name__}: {error}"
    remedy = "Check that the board's disk is not full, and reinstall packcall there."
    return _named(check, fault(summary, remedy))


def _named(check: str, finding: Finding) -> Finding:
    return msgspec.structs.replace(finding, check=check)


def _check_credentials(credentials: str | None) -> Finding:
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
