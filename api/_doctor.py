"""`doctor`: a board's checks, and those that only its client can make: credentials, and reach."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from typing import TYPE_CHECKING

import msgspec

from packcall import _options, _self_test
from packcall._arguments import Progress, StrPath, UsageError, quiet
from packcall._files import saving
from packcall._model import ModelFile
from packcall._options._declaring import check_files, parse, takes
from packcall._places import Local, builds_of, place_of
from packcall.results._document import Builds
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
from packcall.runtime._targets import parse as parse_target

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from packcall._options.keywords import DoctorKeywords

_UPGRADE = "Install the same packcall on both, as `packcall deploy USER@HOST` does."
_REMEDIES: dict[type[Exception], str] = {  # For an error whose message has none.
    _errors.AuthenticationError: "Use a copy of the file that the server was started with.",
    _errors.BoardBusyError: "Try again when it is free.",
    _errors.NoBoardError: "See `packcall boards` for the keys, and who holds each board.",
    _errors.ProtocolError: _UPGRADE,
    _errors.WorkerCrashedError: "Run `packcall doctor` on the board, and read its server's log.",
}
_REACH = "Check that the board is on and can be reached, and run `packcall doctor` on it."


@takes(_options.DOCTOR)
def doctor(
    model: StrPath | bytes | None = None,
    *,
    progress: Progress | None = None,
    **keywords: Unpack[DoctorKeywords],
) -> Diagnosis:
    """Check this machine or a board, and say how to fix each fault. It repairs nothing.

    Args:
        model: Any model compiled for the Edge TPU. Only running one shows that libedgetpu and the
            TFLite runtime match.
    """
    options, place = parse(_options.Examining, keywords), place_of(keywords)
    target, progress = options.target, progress or quiet
    if options.report and not options.self_test:
        raise UsageError("--report applies only with --self-test")
    if options.self_test and model is not None and target == "cpu":
        target = "edge_tpu"
    if model is not None and parse_target(target).kind != "edge_tpu":
        raise UsageError("MODEL is for testing a TPU: give --target edge_tpu")
    file = None if model is None else ModelFile(model)
    if file:
        parse_target(target).check_model(file.source.name, file.info)
    credentials = _credentials.find(getattr(place, "credentials", None))
    check_files(options, lambda: [*(file.files() if file else ()), *filter(None, [credentials])])

    found = Diagnosis(board=None, target=target, healthy=False, findings=[])
    found.findings.append(_named("credentials", _check_credentials(credentials)))
    if hasattr(place, "credentials") and found.findings[0].status == FAULT:
        found.findings.append(_named("connection", skipped("Fix first: credentials.")))
    else:
        try:
            with place.session(progress) as session:
                content = file.source.content if file else b""
                _examine(
                    found, session, content, options.self_test, isinstance(place, Local), progress
                )
        except Exception as error:  # The board's own, such as a full disk, arrive as they are.
            failure = _failure(error)
            found.findings = [*(x for x in found.findings if x.check != failure.check), failure]
    found.healthy = all(each.status != FAULT for each in found.findings)
    if options.report and found.self_test:
        with saving(found, options.report), replacing(options.report) as draft:
            draft.write_text(found.report(), "utf-8")
        found.self_test.file = str(options.report)
    return found


def _examine(
    found: Diagnosis,
    session: Session,
    model: bytes,
    self_test: bool,
    is_local: bool,
    progress: Progress,
) -> None:
    """Add what the board says of itself to a diagnosis."""
    found.board, found.builds = session.name, builds_of(session)
    progress("Checking", 0, None)
    if self_test and found.target == "cpu":  # The checks then open a TPU, if there is one.
        kinds = {parse_target(each).kind for each in _self_test.targets(session)}
        found.target = "edge_tpu" if "edge_tpu" in kinds else "cpu"
    # Deploy runs this on the board, so a private worker is not said to be on "this machine".
    found.findings.append(
        _named("connection", _check_builds(found.builds, None if is_local else session.name))
    )
    examined = session.get_function(EXAMINE)(found.target, model)
    found.findings += msgspec.convert(examined, list[Finding])
    if self_test:
        found.self_test = _self_test.run(session, model, progress)
        found.findings += (_named("models", each) for each in _judge(found.self_test))


def _check_builds(builds: Builds, board: str | None) -> Finding:
    if builds.client != builds.board:
        both = f"The board has packcall {builds.board}, and this machine {builds.client}."
        return warning(both, _UPGRADE)
    where = f" on {board}" if board else ""
    return ok(f"A worker started{where}. Both ends have packcall {builds.board}.")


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


def _check_credentials(path: str | None) -> Finding:
    if path is None:
        return skipped("None given. A server needs them to admit other users and machines.")
    try:
        _credentials.tls_context(path, server=False)
    except _errors.AuthenticationError as error:
        return explained(FAULT, error, "Make new ones with `packcall keygen`.")
    if os.stat(path).st_mode & stat.S_IWGRP:
        return warning(f"Everyone in its group can replace {path}.", f"Run `chmod g-w {path}`.")
    return ok(path)
