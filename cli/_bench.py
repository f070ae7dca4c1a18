"""`packcall bench`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import click
import numpy as np

from packcall._bench import benchmark
from packcall._job import Job
from packcall._report import report_option, write_report
from packcall._result import MAX_RUNS, Benchmark, Plan, Profile
from packcall.cli import _options
from packcall.cli._board import Board, Wish, board_options
from packcall.cli._facts import facts
from packcall.cli._parsing import parsed_by
from packcall.cli._terminal import Screen, progress_bar
from packcall.cli._text import count, milliseconds, print_json, print_warnings

_DEFAULT = Plan()
_BINS = 8
_SLOWEST = 10


def _seconds(text: str) -> float:
    return Plan(max_secs=click.FLOAT(text)).max_secs


@click.command()
@_options.model_argument
@click.argument("files", metavar="[INPUT]...", nargs=-1)
@board_options
@click.option(
    "--runs",
    type=click.IntRange(1, MAX_RUNS),
    default=_DEFAULT.runs,
    metavar="N",
    help="Runs to time.",
)
@click.option(
    "--warmup",
    type=click.IntRange(0),
    default=_DEFAULT.warmup,
    metavar="N",
    help="Runs to discard, after the first.",
)
@click.option(
    "--max-secs",
    type=parsed_by(_seconds),
    default=_DEFAULT.max_secs,
    metavar="SECONDS",
    help="Start no more runs after this long, and say so. 0 is no limit.",
)
@click.option("--profile", is_flag=True, help="Then time each operator, in further runs.")
@_options.json_option
@report_option
@_options.job_options
def bench(
    job: Job,
    board: Board,
    runs: int,
    warmup: int,
    max_secs: float,
    profile: bool,
    as_json: bool,
    report: str | None,
) -> None:
    """Time a model: its load, its first run, and the latency of the runs after that.

    Runs are timed on the board, so the network is not in the figures. INPUT is as for
    `packcall run`. Without it, the inputs are random, and the same every time.

    \b
    Examples:
      packcall bench model.tflite
      packcall bench model.tflite --shape 1,320,320,3 --profile
      packcall bench model.tflite --profile --report out.html
      packcall bench model.tflite --on 127.0.0.1:9090 --threads 4 --json
      packcall bench model.tflite --on coral --tracker 127.0.0.1:9190
    """
    job.check_files()
    plan = Plan(runs, warmup, max_secs, profile)
    if profile and job.engine == "interpreter":
        raise click.UsageError("--profile needs the native engine: leave out --engine interpreter")
    if profile and not job.request.on_cpu:
        raise click.UsageError("--profile cannot see inside an Edge TPU or another delegate")
    with progress_bar("Loading") as on_progress, board.open(on_progress) as session:
        result = benchmark(job.load(session.cpu(0)), plan, on_progress)
    if isinstance(board.where, Wish):  # The tracker chose, so say which, as --board takes it.
        result.board.name = session.board_name
    try:
        if as_json:
            print_json(result)
        else:
            _show(result, Screen())
        print_warnings(result.warnings)
    finally:  # A closed pipe, as after `| head`, does not cost the report.
        if report:
            write_report(report, f"{result.model.name} on {result.board.name}", [result])


def _show(result: Benchmark, screen: Screen) -> None:
    screen.line(
        f"{result.model.name}: ",
        (f"median {milliseconds(result.latency_ms.median)}", "bold"),
        f" over {count(len(result.samples_ms), 'run')}",
    )
    screen.line()
    screen.fields(list(facts(result)))
    if result.latency_ms.min < result.latency_ms.max:
        rows = list(histogram(result.samples_ms))
        tallest = max(runs for _, runs in rows)
        screen.line()
        screen.bars((heading, runs / tallest, str(runs)) for heading, runs in rows)
    if result.profile:
        _show_profile(result.profile, screen)


def _show_profile(profile: Profile, screen: Screen) -> None:
    screen.heading(
        f"By operator type: {milliseconds(profile.total_ms)} in all, "
        f"the mean of {count(profile.runs, 'profiled run')}"
    )
    rows = [(*_cost(t.mean_ms, t.share), str(t.count), t.type) for t in profile.types]
    screen.table((">ms", ">share", ">count", "type"), rows)
    if any(each.delegated for each in profile.operators):
        screen.line(
            ("  Names in mixed case are XNNPACK's, which fuses and rewrites operators:", "dim")
        )
        screen.line(("  a 1x1 CONV_2D, for one, may run as Fully Connected.", "dim"))

    slowest = sorted(profile.operators, key=lambda each: -each.mean_ms)[:_SLOWEST]
    hidden = len(slowest) < len(profile.operators)
    screen.heading(
        f"The slowest {len(slowest)} of {len(profile.operators)} operators (--json has all)"
        if hidden
        else "By operator"
    )
    screen.table(
        (">ms", ">share", ">index", "type", "kernel"),
        ((*_cost(op.mean_ms, op.share), str(op.index), op.type, op.kernel) for op in slowest),
    )


def _cost(mean_ms: float, share: float) -> tuple[str, str]:
    return f"{mean_ms:.4f}", f"{share:.1%}"


def histogram(samples_ms: Sequence[float]) -> Iterator[tuple[str, int]]:
    """Yield each bin's lower edge and count. Far outliers share a last row, to keep the scale."""
    samples = np.asarray(samples_ms)
    low_quartile, high_quartile = np.percentile(samples, [25, 75])
    fence = high_quartile + 3 * (high_quartile - low_quartile)
    usual = samples[samples <= fence]
    low, high = usual.min(), usual.max()
    bins = min(_BINS, len(np.unique(usual)))
    step = (high - low) / bins or high or 1
    decimals = max(0, -int(np.floor(np.log10(step / 2))))  # Enough to tell the edges apart.
    for position, runs in enumerate(np.histogram(usual, bins)[0].tolist()):
        yield f"{low + position * step:.{decimals}f} ms", runs
    if len(usual) < len(samples):
        yield f"> {high:.{decimals}f} ms", len(samples) - len(usual)
