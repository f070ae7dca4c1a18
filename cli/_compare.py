"""`packcall compare`."""

from __future__ import annotations

from typing import Any

import click

import packcall
from packcall._arguments import flag
from packcall._compare._cases import OF_EACH_SIDE
from packcall._compare._outputs import MAX_RANDOM_CASES, RANDOM_CASES
from packcall._compare._timings import are_results
from packcall.cli import _options
from packcall.cli._options import given, together
from packcall.cli._terminal import present

_LIMITS = {"fail_slower", "fail_memory", "fail_size", "fail_load"}
_FOR_TIMINGS = ["allow_unmatched", "max_secs", "cpus"]
_FOR_OUTPUTS = ["tolerance", "min_cosine", "min_top1", "random", "seed", "labels", "layers"]
_FOR_OUTPUTS += ["min_agreement", "disagreements", "task"]
_STATUS = {"passed": 0, "incomplete": 1, "failed": 3, "undecided": 4}
_SHARED = [*_options.BOARD, *_options.LOADING]


def _for_b(option: click.Parameter) -> _options.Decorator:
    name = f"{option.opts[0]}-b"
    if option.name == "bgr":
        return click.option(f"{name}/--no-bgr-b", default=None, help="B's own order of channels.")
    details = {key: getattr(option, key) for key in ("type", "metavar", "multiple")}
    return click.option(name, help=f"B's own {option.opts[0]}.", **details)


@click.command()
@click.argument("a")
@click.argument("b")
@click.argument("inputs", metavar="[INPUT]...", nargs=-1)
@click.option(
    "--timings",
    is_flag=True,
    help="Time two models in turns on one board, instead of comparing their outputs. Any --fail "
    "option implies this.",
)
@click.option(
    "--fail-slower",
    metavar="PERCENT",
    help="Timings: fail if B is slower by more than this, such as 5%, beyond the noise. A failed "
    "or unmatched cell fails too.",
)
@click.option("--fail-memory", metavar="PERCENT", help="Timings: the same, for peak memory.")
@click.option("--fail-size", metavar="PERCENT", help="Timings: the same, for the file's size.")
@click.option("--fail-load", metavar="PERCENT", help="Timings: the same, for the load time.")
@click.option(
    "--max-secs",
    type=_options.seconds,
    default=60,
    metavar="SECONDS",
    help="Timings: stop timing two models after this long, even if undecided. 0 is no limit.",
)
@click.option("--cpus", metavar="LIST", help="Timings: keep to these cores, such as 4-7.")
@click.option(
    "--allow-unmatched",
    is_flag=True,
    help="Timings: only warn of a cell that one file lacks, or that failed in A.",
)
@click.option(
    "--tolerance",
    metavar="NUMBER|PERCENT",
    help="Outputs: fail if a value differs by more than this, or than this share of A's largest. "
    "If no limit is given, 1%, or 5% for a quantised model.",
)
@click.option(
    "--min-cosine",
    type=float,
    metavar="NUMBER",
    help="Outputs: fail if the cosine similarity is lower for any input.",
)
@click.option(
    "--min-top1",
    metavar="PERCENT",
    help="Outputs: fail if the best class agrees for fewer of the inputs.",
)
@click.option(
    "--random",
    type=click.IntRange(1, MAX_RANDOM_CASES),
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
@click.option(
    "--layers",
    is_flag=True,
    help="Outputs: compare the inner tensors too, and name the layer where most error enters.",
)
@click.option(
    "--min-agreement",
    metavar="PERCENT",
    help="Outputs: fail if less of the boxes, masks or keypoints is found by both. If no limit is "
    "given, 90%.",
)
@click.option(
    "--disagreements",
    metavar="FILE.csv",
    help="Outputs: list every class, box, mask or keypoint that differs.",
)
@_options.task_option
@_options.labels_option
@click.option(
    "--detailed-status",
    is_flag=True,
    help="Exit with 3 for a limit that B failed, 4 if the noise hides the answer, and 1 only if "
    "something could not be measured.",
)
@click.option("--markdown", is_flag=True, help="Print the outcome as Markdown.")
@_options.json_option
@_options.report_option
@together(_SHARED)
@together([_for_b(each) for each in map(_options.declared, _SHARED) if each.name in OF_EACH_SIDE])
def compare(
    a: str,
    b: str,
    inputs: tuple[str, ...],
    timings: bool,
    markdown: bool,
    detailed_status: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Compare two models' outputs or timings, or the timings in two results files.

    A is the reference, and either side may be an .npz of stored outputs. Models get the same
    inputs: each INPUT is a file as for `packcall run`, or a folder of them. Without INPUT, the
    values are random. Options apply to both models, unless one that ends in -b gives B its own.
    Results files come from `packcall bench --json` or `packcall sweep`.

    \b
    Examples:
      packcall compare float.tflite int8.tflite photos/ --min-top1 98%
      packcall compare model.tflite model_edgetpu.tflite photos/ --target-b edge_tpu
      packcall compare model.tflite model.tflite --on-b 127.0.0.1:9090
      packcall compare old.tflite new.tflite --fail-slower 5% --markdown
      packcall compare before.jsonl after.jsonl --fail-slower 5% --report out.html
    """
    options = given(options)
    if markdown and as_json:
        raise click.UsageError("give --markdown or --json, and not both")
    verb: Any = packcall.compare_outputs
    if timings or options.keys() & _LIMITS or are_results(a, b):
        verb, others, purpose = packcall.compare_timings, _FOR_OUTPUTS, "comparing outputs"
    else:
        others, purpose = _FOR_TIMINGS, "comparing timings: give --timings"
    for name in filter(options.__contains__, others):
        raise click.UsageError(f"{flag(name)} applies only to {purpose}")
    form = {"as_json": as_json, "as_markdown": markdown}
    found = present(verb, a, b, *inputs, stage="Loading", **form, **options)
    outcome = getattr(found, "outcome", "passed" if found.passed else "failed")
    click.get_current_context().exit(_STATUS[outcome] if detailed_status else int(not found.passed))
