"""`sweep`: timing every combination of models, boards, targets and thread counts."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

from packcall import _options, rpc
from packcall._arguments import (
    Notice,
    Progress,
    StrPath,
    UsageError,
    as_list,
    check_keywords,
    is_path,
    quiet,
)
from packcall._bench import BenchJob
from packcall._data._datasets import read_dataset
from packcall._data._inputs import PixelCache
from packcall._eval._gate import check_minimums
from packcall._files import RESULTS, Output, saving
from packcall._job import Job
from packcall._options import OF_A_MODEL, SWEEP, Boards, Cells, Limits, Proof, Reach, Sweeping
from packcall._options._declaring import (
    check_files,
    given_in,
    map_paths,
    options_of,
    overlay,
    parse,
    paths_in,
    takes,
)
from packcall._places import Key, OpenSession, Place, places_of, taken_by
from packcall._report import save_report
from packcall._sweep._choose import choose
from packcall._sweep._dask import dask_executor
from packcall._sweep._dispatch import Dispatch
from packcall._sweep._grid import Grid, Plan
from packcall._sweep._journal import Journal
from packcall._sweep._settings import read_overrides, read_settings
from packcall._tasks import metrics_of
from packcall._text import count
from packcall.results._benchmark import Benchmark
from packcall.results._file import read_results
from packcall.results._findings import METRIC_TITLES
from packcall.results._sweep import Sweep
from packcall.rpc._text import listed

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from packcall._options.keywords import SweepKeywords

_LOADING_SECS = 600
_EVALUATING_SECS = 24 * 3600
_FOR_SHOWING = {*options_of(Limits, Proof), "results", "csv", "report", "force", "json"}


@takes(_options.SWEEP)
def sweep(
    *models: StrPath | Iterable[StrPath],
    progress: Progress | None = None,
    **keywords: Unpack[SweepKeywords],
) -> Sweep:
    """Time each combination of model, board, target and thread count, on all free boards at once.

    Each combination is called a cell, and is timed as by `bench`. A cell that fails gives a
    `Failure` among the rows, and the other cells go on. With `data`, each row gains its `accuracy`,
    and the result's `choice` names the best.

    Args:
        models: Paths, or a list of them. One path may be a TOML file of models and keywords. The
            keywords given here override the file's. With no models, this returns or exports the
            `results` file.
    """
    paths, asked = settings(models, keywords)
    options, limits = parse(Sweeping, asked), parse(Limits, asked)
    check_minimums(limits.min, list(METRIC_TITLES))
    if paths:
        given = [os.fspath(path) for each in models for path in as_list(each)]
        rows = _run(paths, asked, given, progress or quiet)
    elif options.results and asked.keys() <= _FOR_SHOWING:
        check_files(options, lambda: [options.results])
        rows = Sweep(read_results(options.results))
    else:
        raise UsageError("give a MODEL or a SWEEP.toml, or else only --results FILE to show")
    rows.choice = choose(rows, limits, parse(Proof, asked), checks_files=not paths)
    if options.csv:
        with saving(rows, options.csv):
            rows.to_csv(options.csv, force=True)
    return save_report(rows, options)


def settings(
    models: Iterable[Any], keywords: Mapping[str, Any]
) -> tuple[list[str], dict[str, Any]]:
    """Return the models, and the keywords laid over those of any sweep file among them."""
    given, asked = [path for each in models for path in as_list(each)], given_in(keywords)
    if not all(map(is_path, given)):
        raise TypeError("a sweep's models are paths, as its results name their files")
    paths = list(map(os.fspath, given))
    files = [each for each in paths if each.lower().endswith(".toml")]
    if len(files) > 1:
        raise UsageError(f"give one sweep file, not {len(files)}")
    for file in files:
        paths.remove(file)
        stated = read_settings(file)
        listed_models = stated.pop("model", [])
        if not (paths := paths or listed_models):
            raise UsageError(f"{file} has no models. Add models = ['a.tflite'], or a MODEL.")
        if ons := parse(Boards, asked).on:  # They set aside what they have no use for.
            taken = taken_by(ons)
            useless = options_of(Reach).keys() - taken | (
                {"each_board"} if "board" not in taken else set()
            )
            stated = {name: value for name, value in stated.items() if name not in useless}
        asked = overlay(SWEEP, stated, asked)
    return paths, asked


def _run(paths: list[str], asked: dict[str, Any], given: list[str], progress: Progress) -> Sweep:
    options = parse(Sweeping, asked)
    if options.retry_failed and not options.results:
        raise UsageError("--retry-failed needs the --results file that has the failures")
    if options.redo and not options.results:
        raise UsageError("--redo needs a --results file")
    boards = parse(Boards, asked)
    places = _places(boards, asked)
    if options.scheduler and any(isinstance(each, OpenSession) for each in places):
        raise UsageError("an open session cannot be sent to a Dask cluster: give its Board")
    # Pictures are decoded once for all the models, which is no gain for one.
    cache = PixelCache() if len(paths) * len(places) > 1 else None
    plans = {
        Path(path).absolute(): _plan(path, overlay(OF_A_MODEL, asked, own), places[0], cache)
        for path, own in _by_model(options.for_, paths).items()
    }
    _check_limits(parse(Limits, asked), plans)
    grid = Grid(plans, places)
    results = [Output("--results", options.results, RESULTS)] if options.results else []
    check_files(options, lambda: [*given, *paths_in(tuple(places)), *grid.files()], results)
    grid.places = _by_name(places, boards)
    cells = ((task.cell, task.model.name, task.model.sha256) for task in grid.tasks())
    with contextlib.closing(Journal(options.results, cells)) as journal:
        return _measure(grid, journal, options, progress)


def _measure(grid: Grid, journal: Journal, options: Sweeping, progress: Progress) -> Sweep:
    def tell(text: str) -> None:
        progress(Notice(text), 0, len(grid))

    if grid.is_paired:
        tell("The models that are compiled for the Edge TPU run on it, and the others on the CPU.")
    if options.redo:
        journal.redo(everything=options.redo == "all")
    if outdated := sum(_drop_outdated(grid, journal, place, progress) for place in grid.places):
        tell(
            f"{count(outdated, 'result')} came from other software than the board has, "
            "and will be replaced."
        )
    dispatch = Dispatch(grid, journal, options.retry_failed)
    if resumed := len(grid) - dispatch.to_do:
        tell(f"{options.results} has {resumed} of {count(len(grid), 'cell')} already.")
    try:
        if dispatch.to_do:
            cluster = dask_executor(options.scheduler) if options.scheduler else None
            with cluster or contextlib.nullcontext() as executor:
                dispatch.run(options.retries, executor, progress)
    except KeyboardInterrupt:
        journal.restore()
        if not options.results:
            tell("Nothing was kept. With --results FILE, a sweep can resume.")
        elif journal.is_redo_unrecorded:
            tell(
                f"No cell was measured again, so {options.results} is as it was. Give --redo again."
            )
        else:
            again = "Without --redo, the" if options.redo else "The"
            tell(f"The finished cells are in {options.results}. {again} same command resumes.")
        raise
    journal.restore()
    return Sweep((journal.read(task.cell) for task in grid.tasks()), dispatch.to_do)


def _drop_outdated(grid: Grid, journal: Journal, place: Place, progress: Progress) -> int:
    """A stored result is reused only if its board still has the software that measured it."""

    @functools.cache
    def software() -> Any:
        try:
            return place.software(lambda stage, *_: progress(stage, 0, None))
        except rpc.RPCError:  # The cells then say why.
            return lambda name: None

    def is_current(row: Benchmark) -> bool:
        return bool(row.board.versions == software()(row.board.name))

    return journal.drop_outdated((task.cell for task in grid.tasks([place])), is_current)


def _by_model(value: Any, paths: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Return each model's own keywords. Of two patterns that match it, the later wins."""
    own: dict[str, dict[str, Any]] = {path: {} for path in paths}
    for pattern, keywords in read_overrides(value):
        check_keywords("for_", keywords, OF_A_MODEL)
        if not (matching := [each for each in paths if _is_called(each, pattern)]):
            raise UsageError(f"--for: no model is called {pattern!r}")
        for path in matching:
            own[path] = overlay(OF_A_MODEL, own[path], keywords)
    return own


def _is_called(path: str, pattern: str) -> bool:
    whole = os.path.abspath(path)
    return whole.endswith(os.sep + os.path.normpath(pattern)) or PurePath(whole).match(
        pattern or "/"
    )


def _check_limits(limits: Limits, plans: Mapping[Path, Plan]) -> None:
    jobs = {path: plan.jobs[0].job for path, plan in plans.items() if limits.min}
    for path in (each for each, job in jobs.items() if not job.scoring.data):
        raise UsageError(f"--min needs --data, and {path.name} has none")
    sets = {(job.scoring.data, job.scoring.reading, job.meaning.task) for job in jobs.values()}
    check_minimums(limits.min, [*{x: 0 for each in sets for x in metrics_of(read_dataset(*each))}])
    for model in limits.baseline[:1]:
        if not any(path.name == os.path.basename(model) for path in plans):
            raise UsageError(f"--baseline begins with a model's name, and none is {model!r}")


def _places(boards: Boards, asked: Mapping[str, Any]) -> list[Place]:
    ons = boards.on or [None]
    if boards.board and boards.each_board:
        raise UsageError("give --each-board or --board, and not both")
    if (boards.board or boards.each_board) and "board" not in taken_by(ons):
        name = "--board" if boards.board else "--each-board"
        raise UsageError(f"{name} applies only to {Key.example}")
    return list(dict.fromkeys(places_of(ons, {**asked, "board": None})))


def _by_name(places: Sequence[Place], boards: Boards) -> list[Place]:
    """A key is one place, unless some or all of its boards are asked for by name."""
    keys, names = [each for each in places if isinstance(each, Key)], boards.board
    others = [each for each in places if not isinstance(each, Key)]
    if not (names or boards.each_board):
        return list(places)
    if names and len(keys) == 1:
        return [*(dataclasses.replace(keys[0], board=name) for name in names), *others]
    for key in keys:
        dataclasses.replace(key, wait_for_key=False).check()
    by_key = {key: key.boards() for key in keys}
    present = sorted(name for found in by_key.values() for name in found)
    if absent := [name for name in names if name not in present]:
        raise rpc.NoBoardError(
            f"those keys have no board named {listed(absent)}. They have {listed(present)}."
        )
    named: list[Place] = []
    for key, found in by_key.items():
        chosen = (name for name in found if not names or name in names)
        named += [dataclasses.replace(key, board=name) for name in chosen] or [key]
    return [*named, *others]


def _plan(model: str, asked: Mapping[str, Any], place: Place, cache: PixelCache | None) -> Plan:
    """Make a model's job for each target. With several targets, CPU cells ignore --delegate."""
    cells, jobs = parse(Cells, asked), []
    for target in cells.target:
        keywords = {**asked, "target": target, "threads": None}
        if target == "cpu" and len(cells.target) > 1:
            keywords |= {"delegate": None, "delegate_option": None}
        job = Job.of(Path(model), cells.input, keywords, place).check_for_timing()
        timing, timeout = job.timing, cells.session_timeout
        if timeout is None:
            timeout = (
                _LOADING_SECS + 2 * timing.max_secs + timing.load_secs if timing.max_secs else 0
            )
            timeout += _EVALUATING_SECS if timeout and job.scoring.data else 0
        jobs.append(BenchJob(map_paths(job, Path.absolute), timeout, cache=cache))
    return Plan(jobs, cells.threads)
