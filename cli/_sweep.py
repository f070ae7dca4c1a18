"""`packcall sweep`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import click
from click.core import ParameterSource

from packcall._report import report_option, write_report
from packcall._results_file import Failure, Row, read_results
from packcall._sweep._dask import dask_executor
from packcall._sweep._dispatch import Dispatch, Watcher
from packcall._sweep._grid import Grid
from packcall._sweep._journal import open_journal
from packcall._sweep._places import Access, Where
from packcall.cli import _options, _sweep_output
from packcall.cli._board import usual_tracker
from packcall.cli._sweep_file import read_settings
from packcall.cli._sweep_options import PARAMS
from packcall.cli._terminal import progress_bar
from packcall.cli._text import count, printable
from packcall.rpc import ModelJob, TrackerSession

_WHICH_BOARDS = {"boards", "each_board"}
_FOR_KEYS = {"tracker", "priority", "wait_for_key", *_WHICH_BOARDS}
_FOR_SERVERS = {"credentials", "max_wait"}
_FOR_EXPORT = "results", "csv", "report", "as_json"
_LOADING_SECS = 600


@click.command(params=list(PARAMS))
@report_option
@click.pass_context
def sweep(context: click.Context, /, **flags: Any) -> None:
    """Time models on boards, targets and thread counts, on all free boards at once.

    Each combination is a cell, which is timed as by `packcall bench`. With --results, the same
    command resumes after Ctrl-C or a kill. A TOML file may give the models and any option, and
    flags override it. With no MODEL, this shows or exports the --results file.

    \b
    Examples:
      packcall sweep a.tflite b.tflite --threads 1,2 --results runs.jsonl
      packcall sweep *.tflite --on coral --each-board --tracker 127.0.0.1:9190
      packcall sweep nightly.toml --csv table.csv --report sweep.html
      packcall sweep --results runs.jsonl --csv table.csv
    """
    asked = _settings(context, flags)
    _check_outputs(asked)
    if not asked.models:
        return _export(asked)
    templates, access = _templates(asked), _access(context, asked)
    places = access.places(asked.on, asked.boards, asked.each_board)
    grid = Grid(asked.models, places, templates, asked.threads)
    if grid.is_paired:
        _say("The models that are compiled for the Edge TPU run on it, and the others on the CPU.")
    with open_journal(asked.results) as journal:
        dispatch = Dispatch(grid, journal, access, asked.retry_failed)
        resumed = len(grid) - dispatch.to_do
        if resumed:
            _say(f"{asked.results} has {resumed} of {count(len(grid), 'cell')} already.")
        if dispatch.to_do:
            _run(dispatch, asked, len(grid))
        failed = sum(journal.has_failed(task.cell) for task in grid.tasks())
        counts = {"cells": len(grid), "ran": dispatch.to_do, "resumed": resumed, "failed": failed}
        _present(asked, counts, lambda: (journal.read(task.cell) for task in grid.tasks()))
    if failed:
        hint = " Add --retry-failed to run them again." if asked.results else ""
        raise click.ClickException(f"{failed} of {count(len(grid), 'cell')} failed.{hint}")


def _settings(context: click.Context, flags: dict[str, Any]) -> SimpleNamespace:
    """The flags, over the file's settings. `given` names those that are not defaults."""
    given = {
        name for name in flags if context.get_parameter_source(name) != ParameterSource.DEFAULT
    }
    files = [each for each in flags["models"] if each.lower().endswith(".toml")]
    flags["models"] = [each for each in flags["models"] if each not in files]
    if not flags["models"]:
        given.discard("models")
    if len(files) > 1:
        raise click.UsageError(f"give one sweep file, not {len(files)}")
    for file in files:
        replaced = _replaced(given, flags["on"])
        stated = {key: value for key, value in read_settings(file, context) if key not in replaced}
        flags.update(stated)
        given.update(name for name, value in stated.items() if value is not False)
        if not flags["models"]:
            raise click.UsageError(f"{file} has no models. Add models = ['a.tflite'], or a MODEL.")
    return SimpleNamespace(**flags, given=given, files=files)


def _replaced(given: set[str], on: Sequence[Where]) -> set[str]:
    """The file's settings that yield to these flags. No flag could otherwise take them back."""
    names = given | (_WHICH_BOARDS if given & _WHICH_BOARDS else set())
    return names | _inapplicable(on) if "on" in given else names


def _inapplicable(on: Sequence[Where]) -> set[str]:
    """The settings that none of these places has a use for."""
    if any(isinstance(each, str) for each in on):
        return set()
    return _FOR_KEYS if any(type(each) is tuple for each in on) else _FOR_KEYS | _FOR_SERVERS


def _check_outputs(asked: SimpleNamespace) -> None:
    """Refuse now what would fail, or destroy a file, after hours of work."""
    inputs = (path for _, path in map(_split_input, asked.inputs))
    taken = [*asked.files, *asked.models, *inputs, *filter(None, [asked.credentials])]
    for name in "results", "csv", "report":
        if (path := getattr(asked, name)) is None:
            continue
        if any(_is_same(path, other) for other in taken):
            raise click.UsageError(f"--{name} would overwrite {path}, which this sweep also uses")
        taken.append(path)
        if name == "results" and not asked.models:
            continue
        folder = os.path.dirname(path) or os.curdir
        if not path or os.path.isdir(path) or not os.path.isdir(folder):
            raise click.UsageError(f"--{name} {path!r} is not a file in a folder that exists")
        if not os.access(path if os.path.exists(path) else folder, os.W_OK):
            raise click.UsageError(f"--{name}: no permission to write {path}")
    if asked.files:  # The option checked for its extra before the file was read.
        report_option(lambda report: None)(report=asked.report)
    if asked.csv and os.path.isfile(asked.csv):
        with open(asked.csv, "rb") as file:
            start = file.read(8)
        if start.startswith(b"{") or start.endswith(b"TFL3"):
            raise click.UsageError(f"--csv would overwrite {asked.csv}, which is not a CSV file")


def _is_same(path: str, other: str) -> bool:
    if os.path.exists(path) and os.path.exists(other):
        return os.path.samefile(path, other)
    return os.path.realpath(path) == os.path.realpath(other)


def _split_input(text: str) -> tuple[str | None, str]:
    name, equals, path = text.partition("=")
    return (name, os.path.expanduser(path)) if equals and not os.path.exists(text) else (None, text)


def _inputs(texts: Sequence[str]) -> list[str] | dict[str, str]:
    named = {name: path for name, path in map(_split_input, texts) if name is not None}
    if named and len(named) < len(texts):
        raise click.BadParameter("name every input once, or none", param_hint="--input")
    return named or list(texts)


def _templates(asked: SimpleNamespace) -> list[ModelJob]:
    """A job for each target. Beside a TPU, the CPU does without its library and options."""
    library, timeout = asked.delegate, asked.session_timeout
    if library and not asked.on:
        library = _options.library_from_here(library)
    if timeout is None:
        timeout = asked.max_secs and _LOADING_SECS + 2 * asked.max_secs
    same = "engine", "signature", "runs", "warmup", "max_secs", "profile"
    jobs = []
    for target in asked.target:
        plain = target == "cpu" and len(asked.target) > 1
        delegate, settings = (None, ()) if plain else (library, asked.settings)
        try:
            job = ModelJob(
                b"",
                _inputs(asked.inputs),
                shapes=_options.shapes_by_input(asked.shapes),
                session_timeout=timeout,
                target=target,
                delegate=delegate,
                delegate_options=_options.check_delegate_options(
                    target, delegate, settings, asked.engine
                ),
                **{name: getattr(asked, name) for name in same},
            )
        except ValueError as error:
            raise click.UsageError(str(error)) from None
        jobs.append(job)
    return jobs


def _access(context: click.Context, asked: SimpleNamespace) -> Access:
    keys = [each for each in asked.on if isinstance(each, str)]
    useless = asked.given & _inapplicable(asked.on)
    for param in context.command.params:
        if param.name in useless & _FOR_KEYS:
            raise click.UsageError(f"{param.opts[0]} applies only to a key: give --on KEY")
        if param.name in useless:
            raise click.UsageError(f"{param.opts[0]} applies only to --on KEY or --on HOST:PORT")
    if asked.each_board and asked.boards:
        raise click.UsageError("give --each-board or --board, and not both")
    if asked.retry_failed and not asked.results:
        raise click.UsageError("--retry-failed needs the --results file that has the failures")
    tracker = None
    if keys:
        address = asked.tracker or usual_tracker(keys[0])
        tracker = TrackerSession(*address, credentials=asked.credentials)
    return Access(tracker, asked.credentials, asked.priority, asked.max_wait, asked.wait_for_key)


def _run(dispatch: Dispatch, asked: SimpleNamespace, total: int) -> None:
    cluster = dask_executor(asked.scheduler) if asked.scheduler else contextlib.nullcontext()
    try:
        with cluster as executor, progress_bar("Sweeping") as draw:
            progress = _sweep_output.Progress(total - dispatch.to_do, total, draw)
            dispatch.run(asked.retries, executor, Watcher(progress.on_row, progress.on_idle))
    except KeyboardInterrupt:
        if asked.results:
            _say(f"The finished cells are in {asked.results}. The same command resumes.")
        else:
            _say("Nothing was kept. With --results FILE, a sweep can resume.")
        raise


def _export(asked: SimpleNamespace) -> None:
    if not asked.results or asked.given - set(_FOR_EXPORT):
        raise click.UsageError("give a MODEL or a SWEEP.toml, or else only --results FILE to show")
    failures = [isinstance(row, Failure) for row in read_results(asked.results)]
    counts = {"cells": len(failures), "ran": 0, "resumed": len(failures), "failed": sum(failures)}
    _present(asked, counts, lambda: read_results(asked.results))


def _present(
    asked: SimpleNamespace, counts: dict[str, int], rows: Callable[[], Iterator[Row]]
) -> None:
    try:
        if asked.as_json:
            _sweep_output.print_document(counts, rows())
        else:
            _sweep_output.show_table(rows())
    finally:  # A reader such as `head` may have left.
        if asked.csv:
            _sweep_output.write_csv(asked.csv, rows())
        if asked.report:
            write_report(asked.report, f"Sweep of {count(counts['cells'], 'cell')}", rows())


def _say(text: str) -> None:
    click.echo(printable(text), err=True)
