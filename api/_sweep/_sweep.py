"""`sweep`: timing every combination of models, boards, targets and thread counts."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from packcall import _arguments, _board
from packcall._arguments import Notice, Progress, StrPath, UsageError, as_list, integer, take, usage
from packcall._bench import ModelJob
from packcall._data._datasets import read_dataset
from packcall._evaluate import minimums
from packcall._files import saving, writable, writable_csv
from packcall._job import LOADING, SCORING, TIMING, job_from
from packcall._report import check_report, save_report
from packcall._sweep import _criteria, _places
from packcall._sweep._dask import dask_executor
from packcall._sweep._dispatch import Dispatch
from packcall._sweep._grid import Grid
from packcall._sweep._journal import Journal
from packcall._sweep._settings import read_overrides, read_settings
from packcall._tasks import metrics_of
from packcall._text import count
from packcall.results._choice import Criteria
from packcall.results._file import read_results
from packcall.results._sweep import Sweep
from packcall.rpc._client._lab import check_wait
from packcall.rpc._runner._batch import MAX_RETRIES
from packcall.runtime._model import MAX_THREADS

RETRIES = 2
REDO = "all", "warnings"

_EXPORTS = "results", "csv", "report"
_BY_MODEL = *LOADING, *TIMING, *SCORING, "data", "input", "session_timeout"
_KEYWORDS = (
    *_board.KEYWORDS,
    *_BY_MODEL,
    *_EXPORTS,
    *_criteria.KEYWORDS,
    *("each_board", "retry_failed", "redo", "retries", "scheduler", "for_"),
)
_WHICH_BOARDS = {"board", "each_board"}
_FOR_KEYS = {"tracker", "priority", "wait_for_key", *_WHICH_BOARDS}
_FOR_SERVERS = {"credentials", "max_wait"}
_LOADING_SECS = 600
_EVALUATING_SECS = 24 * 3600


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
            - `data`: a labelled set, with the keywords of `evaluate`. Each row gains `accuracy`.
            - `for_`: keywords for some models only, as {"*float*": {"mean": 0, "std": 255}}.
            - `max_latency` (ms, or "p99=33"), `max_memory`, `max_size` (MiB), `min`: the limits
              within which the result's `choice` names the best. `baseline`: a model's name, and
              after commas any target, board, thread count or tag. Ratios are to that row.
            - `redo`: "all" or "warnings", to measure again cells that `results` has.
            - `each_board`: run every cell on every board of a key.
            - `results`: a JSON Lines file to add each row to. The cells that it has are not run.
            - `retry_failed`: run the cells that failed before, too.
            - `csv`, `report`: a table and an HTML page to write as well.
            - `retries`: how many times a cell is tried again after losing its board (2).
            - `session_timeout`: the most seconds that a cell may hold a board. 0 is no limit. By
              default, 600 more than twice `max_secs`, any `duration`, and a day for any `data`.
            - `scheduler`: the address of a Dask cluster whose workers are to drive the boards.
    """
    _arguments.check_keywords("sweep", options, _KEYWORDS)
    paths, asked = settings(models, options)
    asked.pop("json", None)
    results, csv, report = _outputs(asked, paths, models)
    criteria = _criteria.take_criteria(asked)
    if paths:
        rows = _run(paths, results, asked, criteria, progress or _arguments.quiet)
    elif results and not asked:
        rows = Sweep(read_results(results), 0, criteria)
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
        stated = read_settings(file, [*_KEYWORDS, "json"], _BY_MODEL)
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
    taken = [paths, models, *map(asked.get, ("input", "credentials", "data", "labels", "like"))]
    if results is not None:
        results = (
            writable("--results", results, taken, replaced=False) if paths else os.fspath(results)
        )
    if csv is not None:
        csv = writable_csv("--csv", csv, [taken, results])
    return [results, csv, check_report(report, [taken, results, csv])]


def _run(
    paths: list[str],
    results: str | None,
    asked: dict[str, Any],
    criteria: Criteria | None,
    progress: Progress,
) -> Sweep:
    retry_failed, scheduler = asked.pop("retry_failed", False), asked.pop("scheduler", None)
    if retry_failed and not results:
        raise UsageError("--retry-failed needs the --results file that has the failures")
    if (redo := asked.pop("redo", None)) not in (None, *REDO) or (redo and not results):
        raise UsageError(f"--redo takes {' or '.join(REDO)}, and needs a --results file")
    if scheduler is not None and not re.fullmatch(r"(\w+://)?\S+:\d+", scheduler.strip()):
        raise UsageError(f"--scheduler: {scheduler!r} is not an address such as tcp://lab:8786")
    retries = integer("retries", asked.pop("retries", RETRIES), 0, MAX_RETRIES)
    with usage():
        max_wait = check_wait(asked.get("max_wait"), "max_wait")
    names, each_board = as_list(asked.get("board")), "each_board" in asked
    places = _boards(asked)
    if scheduler and not all(isinstance(each, _board.Board) for each in places):
        raise UsageError("an open session cannot be sent to a Dask cluster: give its Board")
    own = _by_model(asked.pop("for_", None), paths)
    plans = {path: _plan({**asked, **own[path]}, places[0]) for path in paths}
    if criteria:
        _check(criteria, plans)
    grid = Grid(plans, _places.by_name(places, names, each_board))

    def tell(text: str) -> None:
        progress(Notice(text), 0, len(grid))

    if grid.is_paired:
        tell("The models that are compiled for the Edge TPU run on it, and the others on the CPU.")
    cells = ((task.cell, task.model.facts.name, task.model.facts.sha256) for task in grid.tasks())
    with contextlib.closing(Journal(results, cells)) as journal:
        if redo:
            journal.set_aside(redo == "all")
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
                again = "Without --redo, the" if redo else "The"
                tell(f"The finished cells are in {results}. {again} same command resumes.")
            else:
                tell("Nothing was kept. With --results FILE, a sweep can resume.")
            raise
        journal.restore()
        return Sweep((journal.read(task.cell) for task in grid.tasks()), dispatch.to_do, criteria)


def _by_model(value: Any, paths: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Each model's own keywords. Of two patterns that match it, the later wins."""
    own: dict[str, dict[str, Any]] = {path: {} for path in paths}
    for pattern, options in read_overrides(value, _BY_MODEL):
        _arguments.check_keywords("for_", options, _BY_MODEL)
        if not (matching := [each for each in paths if _is_called(each, pattern)]):
            raise UsageError(f"--for: no model is called {pattern!r}")
        for path in matching:
            own[path].update(options)
    return own


def _is_called(path: str, pattern: str) -> bool:
    whole = os.path.abspath(path)
    return whole.endswith(os.sep + os.path.normpath(pattern)) or PurePath(whole).match(
        pattern or "/"
    )


def _check(criteria: Criteria, plans: Mapping[str, tuple[Any, Sequence[ModelJob]]]) -> None:
    if criteria.least:
        sets = set()
        for path, (_, (job, *_)) in plans.items():
            if not job.data:
                raise UsageError(f"--min needs --data, and {path} has none")
            sets.add((job.data, job.label_column, job.limit))
        minimums(criteria.least, metrics_of(*(read_dataset(*each).task for each in sets)))
    for model in criteria.baseline[:1]:
        if not any(os.path.basename(path) == os.path.basename(model) for path in plans):
            raise UsageError(f"--baseline begins with a model's name, and none is {model!r}")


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


def _plan(asked: dict[str, Any], where: _board.Place) -> tuple[list[int], list[ModelJob]]:
    """A model's thread counts, and its job for each target.

    Beside a TPU, the CPU does without its library and options.
    """
    with usage("--threads"):
        threads = _arguments.ranges("threads", asked.pop("threads", 1), 1, MAX_THREADS)
    if not (asked.get("data") is None or isinstance(asked["data"], (str, os.PathLike))):
        raise UsageError("a sweep's `data` is a path, since its content names its cells")
    texts = as_list(asked.pop("target", "cpu"))
    targets = dict.fromkeys(each for text in texts for each in _arguments.split_list(text))
    inputs = _inputs(asked.pop("input", None))
    max_secs = asked.get("max_secs", ModelJob.max_secs)
    needed = _LOADING_SECS + 2 * max_secs + asked.get("duration", 0)
    needed += _EVALUATING_SECS * ("data" in asked)
    asked.setdefault("session_timeout", max_secs and needed)
    jobs = []
    for target in targets:
        options = {**asked, "target": target}
        if target == "cpu" and len(targets) > 1:
            take(options, ["delegate", "delegate_option"])
        jobs.append(ModelJob(**vars(job_from(b"", inputs, where, options))))
    return threads, jobs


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
