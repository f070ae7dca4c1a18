"""The options that choose a board, and the session that they lead to."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import click
from click.core import ParameterSource

from packcall.cli._parsing import parsed_by, with_options
from packcall.cli._terminal import queue_notice

if TYPE_CHECKING:
    from packcall._bench import OnProgress
    from packcall.rpc import Session
    from packcall.rpc._client._ssh import Destination

Address = tuple[str, int]


class Wish(NamedTuple):
    """What to ask of a tracker."""

    key: str
    tracker: Address
    board_name: str | None
    priority: int
    max_wait: float | None
    wait_for_key: bool


class Board(NamedTuple):
    """One of a tracker's, a machine over ssh, a server or, with none, a private worker here."""

    where: Wish | Destination | Address | None
    credentials: str | None

    def open(self, on_progress: OnProgress) -> Session:
        from packcall.rpc import NoBoardError, TrackerSession, connect, local_session
        from packcall.rpc._client._ssh import Destination
        from packcall.rpc._server._tunnel import ssh_session

        if self.where is None:
            return local_session()
        if isinstance(self.where, Destination):
            on_progress("", 0, None)  # ssh may want the terminal, to ask for a password.
            session = ssh_session(self.where)
            on_progress("Loading", 0, None)
            return session
        if not isinstance(wish := self.where, Wish):
            return connect(*wish, credentials=self.credentials)
        # Unlike `connect_tracker`, this leaves the first contact inside --max-wait.
        try:
            session = TrackerSession(*wish.tracker, credentials=self.credentials).request(
                wish.key,
                wish.priority,
                timeout=wish.max_wait,
                board=wish.board_name,
                wait_for_key=wish.wait_for_key,
                on_wait=queue_notice(on_progress),
            )
        except NoBoardError as error:
            if hint := _ssh_hint(wish.key):
                raise NoBoardError(f"{error}{hint}") from None
            raise
        on_progress("Loading", 0, None)
        return session


def _address(text: str) -> Address:
    from packcall.rpc._arguments import split_address

    return split_address(text)


def _place(text: str) -> Destination | Address | str:
    from packcall.rpc._arguments import check_key
    from packcall.rpc._client._ssh import Destination

    if text.startswith("ssh://"):
        return Destination.parse(text)
    if "@" in text and ":" in text:
        raise ValueError(f"{text!r} is not HOST:PORT.{_ssh_hint(text)}")
    return _address(text) if ":" in text else check_key(text)


def _ssh_hint(text: str) -> str:
    """A key may have an @ in it, but a login is likelier."""
    return f" To log in through ssh, give --on ssh://{text}" if "@" in text else ""


def _priority(text: str) -> int:
    from packcall.rpc._client._lab import check_priority

    return check_priority(click.INT(text))


def _max_wait(text: str) -> float | None:
    from packcall.rpc._client._lab import check_wait

    return check_wait(click.FLOAT(text), "it")


_OPTIONS = [
    click.option(
        "--on",
        type=parsed_by(_place),
        metavar="BOARD",
        help="A server's HOST:PORT, ssh://[USER@]HOST[:PORT] to start one for this command, or "
        "the KEY to ask a tracker for. By default, a private worker on this machine.",
    ),
    click.option(
        "--tracker",
        type=parsed_by(_address),
        metavar="HOST:PORT",
        help="The tracker to ask. By default, $PACKCALL_TRACKER, or $TVM_TRACKER_HOST and "
        "$TVM_TRACKER_PORT.",
    ),
    click.option("--board", "board_name", metavar="NAME", help="Take only the board of this name."),
    click.option(
        "--priority",
        type=parsed_by(_priority),
        default=1,
        metavar="N",
        help="In the tracker's queue, higher goes first.",
    ),
    click.option(
        "--max-wait",
        type=parsed_by(_max_wait),
        metavar="SECONDS",
        help="Fail after this long in the queue. 0 takes only a free board. By default, no limit.",
    ),
    click.option(
        "--wait-for-key", is_flag=True, help="If no such board is registered, wait for one."
    ),
    click.option(
        "--credentials",
        metavar="FILE",
        help="The file from `packcall keygen` that the server or the lab uses. By default, "
        "$PACKCALL_CREDENTIALS.",
    ),
]


def board_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add --on and the options that go with it, and pass the command a `board`."""

    @functools.wraps(command)
    def with_board(
        on: Destination | Address | str | None, credentials: str | None, **others: Any
    ) -> None:
        asked = {name: others.pop(name) for name in Wish._fields[1:]}
        if isinstance(on, str):
            asked["tracker"] = asked["tracker"] or usual_tracker(on)
            return command(board=Board(Wish(on, **asked), credentials), **others)
        context = click.get_current_context()
        for option in context.command.params:
            name = option.name or ""
            if name in asked and context.get_parameter_source(name) != ParameterSource.DEFAULT:
                raise click.UsageError(f"{option.opts[0]} applies only to a key: give --on KEY")
        if credentials is not None and type(on) is not tuple:
            raise click.UsageError("--credentials applies only to a server: give --on HOST:PORT")
        return command(board=Board(on, credentials), **others)

    return with_options(_OPTIONS, with_board)


def usual_tracker(key: str) -> Address:
    from packcall.rpc._arguments import tracker_in_environment

    if tracker := tracker_in_environment():
        return tracker
    raise click.UsageError(
        f"--on {key!r} is not HOST:PORT or ssh://HOST. If it is a key, give --tracker HOST:PORT or "
        f"set PACKCALL_TRACKER.{_ssh_hint(key)}"
    )
