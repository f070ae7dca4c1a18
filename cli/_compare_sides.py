"""The two sides of an output comparison: `packcall run`'s options, and B's own versions of some."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import click

from packcall.cli._board import Board, board_options
from packcall.cli._options import job_options

if TYPE_CHECKING:
    from packcall._bench import OnProgress
    from packcall._compare._outputs import Lender
    from packcall._job import Job
    from packcall.ffi import Device
    from packcall.rpc import Session

_OWN = "on", "board_name", "target", "delegate", "settings", "threads", "engine"


def _params(decorator: Callable[[Any], Any]) -> list[click.Parameter]:
    return click.command()(decorator(lambda: None)).params


def side_options(command: Callable[..., None]) -> Callable[..., None]:
    """Declare the options. They reach the command as they are, for `sides` to read."""
    shared = [*_params(board_options), *_params(job_options)]
    params = [*shared, *(_for_b(each) for each in shared if each.name in _OWN)]
    vars(command).setdefault("__click_params__", []).extend(reversed(params))
    return command


def _for_b(option: click.Parameter) -> click.Option:
    flag = option.opts[0]
    return click.Option(
        [f"{flag}-b", f"{option.name}_b"],
        type=copy.copy(option.type),
        metavar=option.metavar,
        multiple=option.multiple,
        help=f"B's own {flag}.",
    )


def sides(a: str, b: str, options: dict[str, Any]) -> tuple[tuple[Job, Job], list[Board]]:
    own = {name: value for name in _OWN if (value := options.pop(f"{name}_b")) not in (None, ())}
    if "on" in own and isinstance(options["on"], str):
        own.setdefault("board_name", None)  # --board names one of A's key.
    if "target" in own or "delegate" in own:
        own = {"target": "cpu", "delegate": None, "settings": (), **own}
    both = {**options, "path": a}, {**options, **own, "path": b}
    if own.get("board_name") and not isinstance(both[1]["on"], str):
        raise click.UsageError("--board-b applies only to a key: give --on-b KEY")

    # An option such as --tracker is in order if either side has a use for it.
    neediest = max(_needs(side["on"]) for side in both)
    names = [param.name or "" for param in _params(board_options)]
    jobs: list[Job] = []
    boards: list[Board] = []
    for side in both:
        asked = {name: side.pop(name) for name in names}
        if _needs(on := asked["on"]) == neediest:
            board_options(lambda board: boards.append(board))(**asked)
        else:
            boards.append(Board(on, asked["credentials"] if _needs(on) else None))
        job_options(lambda job, board: jobs.append(job))(board=boards[-1], **side)
    if jobs[1].file.info.edge_tpu and jobs[1].request.on_cpu:
        raise click.UsageError(f"{b} is compiled for the Edge TPU: give --target-b edge_tpu")
    return (jobs[0], jobs[1]), boards


def _needs(on: object) -> int:
    """A key takes every option, a server's address takes credentials, and the rest take none."""
    return 2 if isinstance(on, str) else int(type(on) is tuple)


@contextmanager
def lending(boards: Sequence[Board], on_progress: OnProgress) -> Iterator[Lender]:
    """Hold one session at a time. Sides that ask for the same thing share it, and so one board."""
    with ExitStack() as held:

        @functools.lru_cache(1)
        def open_(side: int) -> Session:
            held.close()
            return held.enter_context(boards[side].open(on_progress))

        def lend(side: int) -> tuple[Device, str]:
            session = open_(boards.index(boards[side]))
            return session.cpu(0), session.board_name

        yield lend
