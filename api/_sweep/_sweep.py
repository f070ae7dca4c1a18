"""`sweep`: timing every combination of models, boards, targets and thread counts."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

from packcall import _arguments, _board
from packcall._arguments import Notice, Progress, StrPath, UsageError, as_list, integer, take, usage
from packcall._bench import ModelJob
from packcall._files import saving, start_of, writable
from packcall._job import LOADING, TIMING, job_from
from packcall._report import check_report, save_report
from packcall._sweep import _places
from packcall._sweep._dask import dask_executor
from packcall._sweep._dispatch import Dispatch
from packcall._sweep._grid import Grid
from packcall._sweep._journal import Journal
from packcall._sweep._settings import read_settings
from packcall._text import count
from packcall.results._sweep import Sweep, load_results
from packcall.rpc._client._lab import check_wait
from packcall.rpc._runner._batch import MAX_RETRIES
from packcall.runtime._model import MAX_THREADS

RETRIES = 2

_EXPORTS = "results", "csv", "report"
_KEYWORDS = (
    *_board.KEYWORDS,
    *LOADING,
    *TIMING,
    *_EXPORTS,
    *("each_board", "input", "retry_failed", "retries", "session_timeout", "scheduler"),
)
_WHICH_BOARDS = {"board", "each_board"}
_FOR_KEYS = {"tracker", "priority", "wait_for_key", *_WHICH_BOARDS}
_FOR_SERVERS = {"credentials", "max_wait"}
_LOADING_SECS = 600


def sweep(
    *models: StrPath | Iterable[StrPath], progress: Progress | None = None, **options: Any
) -> Sweep:
    """Time each combination as `bench` does, on all free boards at once. Each is a cell.

    A cell that fails is a `Failure` among the rows, and the others go on.

    Args:
        models: Paths, or a list of them. One may be a TOML file of models and keywords, which
            those given here override. With none, this returns or exports the `results` file.
        options: The keywords of `bench`, of which `on`, `board`, `target` and `threads` may be
            lists, and these:

            - `input`: a file for every model, or a list or dict of them. By default, random values.
            - `each_board`: run every cell on every board of a key.
            - `results`: a JSON Lines file to add each row to. The cells that it has are not run.
            - `retry_failed`: run the cells that failed before, too.
            - `csv`, `report`: a table and an HTML page to write as well.
            - `retries`: how many times a cell is tried again after losing its board (2).
            - `session_timeout`: the most seconds that a cell may hold a board. 0 is no limit. By
              default, 600 more than twice `max_secs`, and any `duration`.
            - `scheduler`: the address of a Dask cluster whose workers are to drive the boards.
    """
    _arguments.check_keywords("sweep", options, _KEYWORDS)
    paths, asked = settings(models, options)
    asked.pop("json", None)
    results, csv, report = _outputs(asked, paths, models)
    if paths:
        rows = _run(paths, results, asked, progress or _arguments.quiet)
    elif results and not asked:
        rows = load_results(results)
    else:
        raise UsageError("give a MODEL or a SWEEP.toml, or else only --results FILE to show")
    if csv:
        with saving(rows, csv):
            rows.to_csv(csv)
    return save_report(rows, report)


def settings(models: Iterable[Any], options: dict[str, Any]) -> tuple[list[str], dict[str, Any]]:
    """Return the models, and the keywords laid over those of any sweep file among them."""
    paths = [os.fspath(path) for each in models for path in as_list(each)]
    given = take(dict(options), options)
    files = [each for each in paths if each.lower().endswith(".toml")]
    if len(files) > 1:
        raise UsageError(f"give one sweep file, not {len(files)}")
    for file in files:
        paths.remove(file)
        stated = read_settings(file, [*_KEYWORDS, "json"])
        listed = stated.pop("model", [])
        if not (paths := paths or listed):
            raise UsageError(f"{file} has no models. Add models = ['a.tflite'], or a MODEL.")
        # No keyword could otherwise take back the file's choice of boards.
        take(stated, _WHICH_BOARDS if given.keys() & _WHICH_BOARDS else ())
        take(stated, _inapplicable(_ons(given["on"])) if "on" in given else ())
        given = {**stated, **given}
    return paths, {
        name: value for name, value in given.items() if value is not False or name == "xnnpack"
    }


def _outputs(asked: dict[str, Any], paths: list[str], models: object) -> list[str | None]:
    """Refuse now what would fail, or destroy a file, after hours of work."""
    results, csv, report = (asked.pop(name, None) for name in _EXPORTS)
    taken = [paths, models, asked.get("input"), asked.get("credentials")]
    if results is not None:
        results = (
            writable("--results", results, taken, replaced=False) if paths else os.fspath(results)
        )
    if csv is not None:
        csv = writable("--csv", csv, [taken, results])
        if (start := start_of(csv, 8)).startswith(b"{") or b"\0" in start:
            raise UsageError(f"--csv would overwrite {csv}, which is not a CSV file")
    return [results, csv, check_report(report, [taken, results, csv])]


def _run(paths: list[str], results: str | None, asked: dict[str, Any], progress: Progress) -> Sweep:
    retry_failed, scheduler = asked.pop("retry_failed", False), asked.pop("scheduler", None)
    if retry_failed and not results:
        raise UsageError("--retry-failed needs the --results file that has the failures")
    if scheduler is not None and not re.fullmatch(r"(\w+://)?\S+:\d+", scheduler.strip()):
        raise UsageError(f"--scheduler: {scheduler!r} is not an address such as tcp://lab:8786")
    retries = integer("retries", asked.pop("retries", RETRIES), 0, MAX_RETRIES)
    with usage():
        max_wait = check_wait(asked.get("max_wait"), "max_wait")
    with usage("--threads"):
        threads = _arguments.ranges("threads", asked.pop("threads", 1), 1, MAX_THREADS)
    names, each_board = as_list(asked.get("board")), "each_board" in asked
    places = _boards(asked)
    if scheduler and not all(isinstance(each, _board.Board) for each in places):
        raise UsageError("an open session cannot be sent to a Dask cluster: give its Board")
    templates = _templates(asked, places[0])
    grid = Grid(paths, _places.by_name(places, names, each_board), templates, threads)

    def tell(text: str) -> None:
        progress(Notice(text), 0, len(grid))

    if grid.is_paired:
        tell("The models that are compiled for the Edge TPU run on it, and the others on the CPU.")
    cells = ((task.cell, task.model.facts.name, task.model.facts.sha256) for task in grid.tasks())
    with contextlib.closing(Journal(results, cells)) as journal:
        dispatch = Dispatch(grid, journal, max_wait, retry_failed)
        if resumed := len(grid) - dispatch.to_do:
            tell(f"{results} has {resumed} of {count(len(grid), 'cell')} already.")
        try:
            if dispatch.to_do:
                cluster = dask_executor(scheduler.strip()) if scheduler else None
                with cluster or contextlib.nullcontext() as executor:
                    dispatch.run(retries, executor, progress)
        except KeyboardInterrupt:
            journal.restore()
            if results:
                tell(f"The finished cells are in {results}. The same command resumes.")
            else:
                tell("Nothing was kept. With --results FILE, a sweep can resume.")
            raise
        journal.restore()
        return Sweep((journal.read(task.cell) for task in grid.tasks()), dispatch.to_do)


def _ons(value: Any) -> list[_board.On]:
    """Each text may name several places, with commas between."""
    ons: list[_board.On] = []
    for each in as_list(value):
        with usage("--on"):
            texts = each.split(",") if isinstance(each, str) else []
            ons += [_board.spelled(text.strip()) for text in texts] or [each]
    return ons or [None]


def _inapplicable(ons: Sequence[_board.On]) -> set[str]:
    """The keywords that none of these places has a use for."""
    texts = (each.on if isinstance(each, _board.Board) else each for each in ons)
    kinds = {_board.kind_of(each) for each in texts if isinstance(each, str)}
    return set() if "key" in kinds else _FOR_KEYS if "server" in kinds else _FOR_KEYS | _FOR_SERVERS


def _boards(asked: dict[str, Any]) -> list[_board.Place]:
    """Take the keywords about boards out of `asked`."""
    ons = _ons(asked.pop("on", None))
    useless = _inapplicable(ons)
    for name in filter(useless.__contains__, asked):
        to = "a key: give --on KEY" if name in _FOR_KEYS else "--on KEY or --on HOST:PORT"
        raise UsageError(f"{_arguments.flag(name)} applies only to {to}")
    if len(take(asked, _WHICH_BOARDS)) > 1:
        raise UsageError("give --each-board or --board, and not both")
    options = take(asked, _board.KEYWORDS)
    if useless:
        options.pop("max_wait", None)  # The sweep itself waits for a busy server.
    return list(dict.fromkeys(_board.places(ons, options)))


def _templates(asked: dict[str, Any], where: _board.Place) -> list[ModelJob]:
    """A job for each target. Beside a TPU, the CPU does without its library and options."""
    texts = as_list(asked.pop("target", "cpu"))
    targets = dict.fromkeys(each for text in texts for each in _arguments.split_list(text))
    inputs = _inputs(asked.pop("input", None))
    max_secs = asked.get("max_secs", ModelJob.max_secs)
    needed = _LOADING_SECS + 2 * max_secs + asked.get("duration", 0)
    asked.setdefault("session_timeout", max_secs and needed)
    jobs = []
    for target in targets:
        options = {**asked, "target": target}
        if target == "cpu" and len(targets) > 1:
            take(options, ["delegate", "delegate_option"])
        jobs.append(ModelJob(**vars(job_from(b"", inputs, where, options))))
    return jobs


def _inputs(value: Any) -> Any:
    if isinstance(value, dict):
        return value
    files = as_list(value)
    pairs = [
        x.split("=", 1) for x in files if isinstance(x, str) and "=" in x and not os.path.exists(x)
    ]
    named = {name: os.path.expanduser(path) for name, path in pairs}
    if named and len(named) < len(files):
        raise UsageError("--input: name every input once, or none")
    return named or files
