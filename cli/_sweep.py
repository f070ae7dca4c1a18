"""`packcall sweep`."""

from __future__ import annotations

from typing import Any

import click

import packcall
from packcall._sweep._sweep import REDO, RETRIES, settings
from packcall._text import count
from packcall.cli import _options
from packcall.cli._options import given, together
from packcall.cli._terminal import present
from packcall.rpc._runner._batch import MAX_RETRIES

_LIMITS = {"max_latency", "max_memory", "max_size", "min"}


@click.command()
@click.argument("models", nargs=-1, metavar="[SWEEP.toml] [MODEL]...")
@click.option(
    "--on",
    multiple=True,
    metavar="BOARD",
    help="A server's HOST:PORT, ssh://[USER@]HOST[:PORT], or a KEY, whose boards share its cells. "
    "May be repeated. By default, a private worker on this machine.",
)
@click.option("--each-board", is_flag=True, help="Run every cell on every board of a key.")
@click.option(
    "--board",
    multiple=True,
    metavar="NAME",
    help="Run every cell on the key's board of this name. May be repeated.",
)
@click.option(
    "--target",
    multiple=True,
    default=["cpu"],
    metavar="TARGET[,...]",
    help="The processors, each cpu, gpu[:N] or edge_tpu[:DEVICE].",
)
@click.option(
    "--threads", multiple=True, default=["1"], metavar="N[,...]", help="Such as 1,2,4 or 1-4."
)
@click.option(
    "--results",
    metavar="FILE",
    help="Add each result to this JSON Lines file, and skip the cells that it has.",
)
@click.option("--retry-failed", is_flag=True, help="Run the cells that failed before, too.")
@click.option(
    "--redo", type=click.Choice(REDO), help="Measure again all cells, or those with warnings."
)
@click.option(
    "--data", metavar="DATA", help="Add each row's accuracy, as `packcall eval` finds it."
)
@together(_options.SCORING)
@click.option(
    "--max-latency",
    metavar="[p99=]MS",
    help="Name the best candidate whose median, or other statistic, is within this.",
)
@click.option("--max-memory", metavar="MIB", help="The most peak memory of a candidate.")
@click.option("--max-size", metavar="MIB", help="The most size of a candidate's file.")
@click.option(
    "--min",
    multiple=True,
    metavar="METRIC=VALUE",
    help="The least accuracy of a candidate, as with top1=0.9. May be repeated.",
)
@click.option(
    "--baseline",
    metavar="MODEL[,...]",
    help="Give ratios to this row. After the model may come a target, board, thread count or tag.",
)
@click.option(
    "--for",
    "for_",
    multiple=True,
    metavar="MODEL:KEY=VALUE",
    help="Set an option for the models of this name or pattern only. May be repeated.",
)
@click.option("--csv", metavar="FILE", help="Also write the table, for a spreadsheet.")
@_options.json_option
@_options.report_option
@click.option(
    "--input",
    multiple=True,
    metavar="[NAME=]FILE",
    help="An input for every model. Repeat it for more inputs. By default, random values.",
)
@together(_options.TIMING)
@together(_options.LOADING, but=["--target", "--threads"])
@together(_options.BOARD, but=["--on", "--board"])
@click.option(
    "--retries",
    type=click.IntRange(0, MAX_RETRIES),
    default=RETRIES,
    metavar="N",
    help="How many times a cell is tried again after losing its board.",
)
@click.option(
    "--session-timeout",
    type=_options.seconds,
    metavar="SECONDS",
    help="Fail a cell that holds a board for longer. 0 is no limit. By default, 600 more than "
    "twice --max-secs.",
)
@click.option(
    "--scheduler",
    metavar="ADDRESS",
    help="Drive the boards from this Dask cluster's workers. Needs the dask extra.",
)
def sweep(models: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Time models on boards, targets and thread counts, on all free boards at once.

    Each combination is a cell, which is timed as by `packcall bench`. With --results, the same
    command resumes after Ctrl-C or a kill. A TOML file may give the models and any option, and
    flags override it. With no MODEL, this shows or exports the --results file.

    \b
    Examples:
      packcall sweep a.tflite b.tflite --threads 1,2 --results runs.jsonl
      packcall sweep *.tflite --on coral --each-board --tracker 127.0.0.1:9190
      packcall sweep a.tflite b.tflite --data val/ --max-latency 33 --min top1=0.9
      packcall sweep nightly.toml --csv table.csv --report sweep.html
      packcall sweep --results runs.jsonl --csv table.csv
    """
    options = given(options)
    _, asked = settings(models, options)
    as_json = as_json or "json" in asked
    rows = present(packcall.sweep, *models, as_json=as_json, stage="Sweeping", **options)
    if models and rows.failed:
        hint = " Add --retry-failed to run them again." if "results" in asked else ""
        raise click.ClickException(f"{rows.failed} of {count(len(rows), 'cell')} failed.{hint}")
    if rows.choice is not None and not rows.choice.passed and asked.keys() & _LIMITS:
        raise click.ClickException("no candidate meets the limits")
