"""`packcall boards`."""

from __future__ import annotations

import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import NoReturn

import click
from msgspec import Struct
from msgspec.structs import replace

from packcall._render._blocks import Block, Line, Table
from packcall._render._terminal import Terminal
from packcall._text import count
from packcall.cli._flags import parsed_by
from packcall.cli._terminal import print_json, print_warnings
from packcall.results._document import SCHEMA_VERSION, plain
from packcall.rpc import ConnectionLostError, TrackerSession
from packcall.rpc._arguments import split_address
from packcall.rpc._client._waiter import describe_mismatches, duration
from packcall.rpc._text import join_address
from packcall.rpc._wire._lab_messages import NATIVE, BoardSummary, Facts, WaiterSummary

_WATCH_INTERVAL = 1.0


class _Key(Struct):
    key: str
    boards: int
    free: int
    waiting: int


class _Lab(Struct):
    """The JSON document."""

    schema_version: int
    tracker: str
    boards: list[BoardSummary]
    waiters: list[WaiterSummary]
    keys: list[_Key]
    refused: str  # Any hosts that the tracker has lately refused for their version.


@click.command()
@click.option(
    "--tracker",
    type=parsed_by(split_address),
    metavar="HOST:PORT",
    help="The tracker to ask. By default, $PACKCALL_TRACKER, or $TVM_TRACKER_HOST and "
    "$TVM_TRACKER_PORT, or 127.0.0.1:9190.",
)
@click.option("--host", metavar="HOST", help="The tracker's host, instead of --tracker.")
@click.option(
    "--port",
    type=click.IntRange(1, 65535),
    metavar="PORT",
    help="The tracker's port, instead of --tracker.",
)
@click.option(
    "--credentials",
    metavar="FILE",
    help="Connect with this credentials file, from `packcall keygen`. The default is "
    "$PACKCALL_CREDENTIALS.",
)
@click.option("--watch", is_flag=True, help="Go on showing changes, until Ctrl-C.")
@click.option(
    "--json",
    "as_json",
    is_flag=True,
    help="Print only a JSON document on standard output. With --watch, print one for each change.",
)
def boards(
    tracker: tuple[str, int] | None,
    host: str | None,
    port: int | None,
    credentials: str | None,
    watch: bool,
    as_json: bool,
) -> None:
    """Show a tracker's boards, who holds them, and who is waiting.

    \b
    Example:
      packcall boards --tracker lab:9190 --watch
    """
    if tracker:
        if host is not None or port is not None:
            raise click.UsageError("give either --tracker, or --host and --port")
        host, port = tracker
    session = TrackerSession(host, port, credentials=credentials)
    lab = _ask(session)
    if watch:
        with suppress(KeyboardInterrupt):
            _watch(session, lab, as_json)
    else:
        (_print_json if as_json else _show)(lab)


def _print_json(lab: _Lab) -> None:
    print_json(plain(lab))


def _ask(session: TrackerSession) -> _Lab:
    summary = session.summary()
    total = Counter(board.key for board in summary.boards)
    free = Counter(board.key for board in summary.boards if board.state == "free")
    waiting = Counter(waiter.key for waiter in summary.waiters)
    keys = [_Key(key, total[key], free[key], waiting[key]) for key in sorted(total + waiting)]
    address = join_address(session.host, session.port)
    return _Lab(
        SCHEMA_VERSION,
        address,
        summary.boards,
        summary.waiters,
        keys,
        describe_mismatches(summary.mismatches).strip(),
    )


def _watch(session: TrackerSession, lab: _Lab | None, as_json: bool) -> NoReturn:
    """Redraw a terminal. Anywhere else, add to what is there only when there is news."""
    redraw = sys.stdout.isatty() and not as_json
    shown = None
    while True:
        news = lab and _without_clocks(lab)
        if lab and redraw:
            click.clear()
            _show(lab)
        elif lab and news != shown:
            if as_json:
                _print_json(lab)
            else:
                _show(lab)
                click.echo()
        shown = news
        time.sleep(_WATCH_INTERVAL)
        try:
            lab = _ask(session)
        except ConnectionLostError as error:
            if lab:
                if redraw:
                    click.clear()
                print_warnings([f"{error} Still watching."])
            lab = None


def _without_clocks(lab: _Lab) -> object:
    return (
        [replace(board, held_secs=0) for board in lab.boards],
        [replace(waiter, waited_secs=0) for waiter in lab.waiters],
        lab.refused,
    )


def _show(lab: _Lab) -> None:
    Terminal().write(_view(lab))
    print_warnings(filter(None, [lab.refused]))


def _view(lab: _Lab) -> Iterator[Block]:
    free = sum(key.free for key in lab.keys)
    counts = f": {count(len(lab.boards), 'board')}, {free} free, {len(lab.waiters)} waiting"
    yield Line((f"Tracker {lab.tracker}", "bold"), counts)
    if lab.boards:
        titles = "name", "key", "state", "holder", ">for", "address", "hardware", "clients"
        is_mixed = any(board.facts.protocols != [NATIVE] for board in lab.boards)
        yield Table(titles, [_board_row(each, is_mixed) for each in lab.boards], "Boards")
    else:
        yield Line(f"Add one with `packcall server --tracker {lab.tracker} --key KEY`.")
    if lab.keys:
        rows = [[key.key, *map(str, (key.boards, key.free, key.waiting))] for key in lab.keys]
        yield Table(("key", ">boards", ">free", ">waiting"), rows, "Keys")
    if lab.waiters:
        columns = "key", ">place", "who", ">priority", "wants", ">waited"
        yield Table(columns, _waiter_rows(lab.waiters), "Queue")


def _board_row(board: BoardSummary, is_mixed: bool) -> list[str]:
    held = "" if board.state == "free" else duration(board.held_secs)
    address = join_address(board.host, board.port)
    row = [board.name, board.key, board.state, board.holder, held, address, _hardware(board.facts)]
    return [*row, "+".join(board.facts.protocols) if is_mixed else ""]


def _hardware(facts: Facts) -> str:
    cores = count(facts.cores, "core") if facts.cores else ""
    tpus = count(len(facts.tpus), "Edge TPU") if facts.tpus else ""
    return ", ".join(filter(None, (facts.machine, cores, tpus, "+".join(facts.engines))))


def _waiter_rows(waiters: list[WaiterSummary]) -> list[list[str]]:
    places: Counter[str] = Counter()
    rows = []
    for each in waiters:
        places[each.key] += 1
        place, priority, waited = places[each.key], each.priority, duration(each.waited_secs)
        rows.append([each.key, str(place), each.holder, str(priority), each.board or "", waited])
    return rows
