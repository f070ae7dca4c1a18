"""`packcall compare`: its options, and which of its two jobs the files ask for."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

import click
from click.core import ParameterSource

from packcall._compare._cells import gather
from packcall._compare._differences import Limits, Tolerance
from packcall._compare._outputs import RANDOM_CASES, Comparer, OutputComparison
from packcall._compare._timings import TimingComparison, compare_timings
from packcall._report import report_option, write_report
from packcall._results_file import Row, read_results
from packcall.cli import _compare_view as view
from packcall.cli import _options
from packcall.cli._compare_sides import lending, side_options, sides
from packcall.cli._parsing import parsed_by
from packcall.cli._terminal import Screen, progress_bar
from packcall.cli._text import print_json, print_warnings, printable

_FOR_TIMINGS = {"fail_slower", "allow_unmatched"}


def _tolerance(text: str) -> Tolerance:
    digits = text.strip().removesuffix("%")
    relative = digits != text.strip()
    try:
        amount = float(digits)
    except ValueError:
        amount = math.nan
    if not 0 <= amount < math.inf:
        raise ValueError(f"{text!r} is not a number or a percentage, from 0 up")
    # In floats, 99.9 / 100 is more than 999 / 1000, which would then miss a limit that it meets.
    return Tolerance(float(Decimal(str(amount)) / 100) if relative else amount, relative)


def _percentage(text: str) -> float:
    """A bare 5 or 0.05 could mean either, and the wrong guess would pass what should fail."""
    share, marked = _tolerance(text)
    if share and not marked:
        raise ValueError(f"{text!r} needs a percent sign, as in 5%")
    return share


def _agreement(text: str) -> float:
    if (share := _percentage(text)) > 1:
        raise ValueError(f"{text!r} is more than 100%")
    return share


def _cosine(text: str) -> float:
    if not -1 <= (value := click.FLOAT(text)) <= 1:
        raise ValueError(f"{text!r} is not from -1 to 1")
    return float(value)


@click.command()
@click.argument("a")
@click.argument("b")
@click.argument("files", metavar="[INPUT]...", nargs=-1)
@click.option(
    "--fail-slower",
    type=parsed_by(_percentage),
    metavar="PERCENT",
    help="Timings: fail if B is slower by more than this, such as 5%, beyond the noise. A failed "
    "or unmatched cell fails too.",
)
@click.option(
    "--allow-unmatched",
    is_flag=True,
    help="Timings: only warn of a cell that one file lacks, or that failed in A.",
)
@click.option(
    "--tolerance",
    type=parsed_by(_tolerance),
    metavar="NUMBER|PERCENT",
    help="Outputs: fail if a value differs by more than this, or than this share of A's largest. "
    "If no limit is given, 1%, or 5% for a quantised model.",
)
@click.option(
    "--min-cosine",
    type=parsed_by(_cosine),
    metavar="NUMBER",
    help="Outputs: fail if the cosine similarity is lower for any input.",
)
@click.option(
    "--min-top1",
    type=parsed_by(_agreement),
    metavar="PERCENT",
    help="Outputs: fail if the best class agrees for fewer of the inputs.",
)
@click.option(
    "--random",
    "how_many",
    type=click.IntRange(1, 1_000_000),
    default=RANDOM_CASES,
    metavar="N",
    help="Outputs: how many random inputs to use, without INPUT.",
)
@click.option(
    "--seed",
    type=click.IntRange(0),
    default=0,
    metavar="N",
    help="Outputs: the first random input's seed.",
)
@_options.json_option
@report_option
@side_options
def compare(
    a: str,
    b: str,
    as_json: bool,
    report: str | None,
    fail_slower: float | None,
    allow_unmatched: bool,
    **options: Any,
) -> None:
    """Compare the outputs of two models, or the timings in two results files.

    A is the reference. Models get the same inputs: each INPUT is a file as for `packcall run`, or
    a folder of them. Without INPUT, the values are random. Options apply to both models, unless
    one that ends in -b gives B its own. Results files come from `packcall bench --json` or
    `packcall sweep`.

    \b
    Examples:
      packcall compare float.tflite int8.tflite photos/ --min-top1 98%
      packcall compare model.tflite model_edgetpu.tflite photos/ --target-b edge_tpu
      packcall compare model.tflite model.tflite --on-b 127.0.0.1:9090
      packcall compare before.jsonl after.jsonl --fail-slower 5% --report out.html
    """
    result: OutputComparison | TimingComparison
    rows: list[Iterable[Row]] = []
    if _are_results(a, b):
        _refuse(set(options), "two models")
        if allow_unmatched and fail_slower is None:
            raise click.UsageError("--allow-unmatched applies only with --fail-slower")
        (before, rows_a), (after, rows_b) = _read_twice(a), _read_twice(b)
        result = compare_timings(gather(before, a), gather(after, b), fail_slower, allow_unmatched)
        rows = [rows_a, rows_b]
        tables = view.timing_tables(result, a, b)
    else:
        _refuse(_FOR_TIMINGS, "two results files")
        result = _compare_outputs(a, b, **options)
        tables = view.output_tables(result)

    try:
        if as_json:
            print_json(result)
        else:
            view.show(tables, view.verdict(result), Screen())
        print_warnings(result.warnings)
        for failure in result.failures:
            click.echo(f"{click.style('Failed:', fg='red')} {printable(failure)}", err=True)
    finally:  # A closed pipe does not lose the page.
        if report:
            tables.insert(0, view.verdict_table(result))
            # The page lists each result's own warnings itself.
            ours = [text for text in result.warnings if not text.startswith(("In A:", "In B:"))]
            write_report(report, f"{a} and {b}", view.labelled(rows), tables, ours)
    if not result.passed:
        click.get_current_context().exit(1)


def _compare_outputs(
    a: str,
    b: str,
    tolerance: Tolerance | None,
    min_cosine: float | None,
    min_top1: float | None,
    how_many: int,
    seed: int,
    **options: Any,
) -> OutputComparison:
    if options["files"]:
        _refuse({"how_many", "seed"}, "random inputs, and so without INPUT")
    jobs, boards = sides(a, b, options)
    comparer = Comparer(*jobs, Limits(tolerance, min_cosine, min_top1), how_many, seed)
    with progress_bar("Loading") as on_progress, lending(boards, on_progress) as lend:
        return comparer.run(lend, on_progress)


def _read_twice(path: str) -> tuple[Iterable[Row], Iterable[Row]]:
    """To compare, and for the report. A pipe can be read only once, so its rows are kept."""
    if os.path.isfile(path):
        return read_results(path), read_results(path)
    kept = list(read_results(path))
    return kept, kept


def _are_results(a: str, b: str) -> bool:
    kinds = {path: kind for path in (a, b) if (kind := _is_results(path)) is not None}
    if len(set(kinds.values())) > 1:
        results, other = (a, b) if kinds[a] else (b, a)
        raise click.UsageError(
            f"give two models or two results files: {results} holds results, and {other} does not"
        )
    return all(kinds.values())


def _is_results(path: str) -> bool | None:
    """None for a pipe, which a look would use up."""
    if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
        return None
    with open(path, "rb") as file:
        start = file.read(64)
    if start[4:8] == b"TFL3":
        return False
    is_json = start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{")
    return is_json or path.lower().endswith((".json", ".jsonl"))


def _refuse(names: set[str], purpose: str) -> None:
    context = click.get_current_context()
    for param in context.command.params:
        name = param.name or ""
        if name not in names or (not context.params[name] and isinstance(param, click.Argument)):
            continue
        if context.get_parameter_source(name) == ParameterSource.COMMANDLINE:
            shown = "INPUT" if isinstance(param, click.Argument) else param.opts[0]
            raise click.UsageError(f"{shown} applies only to {purpose}")
