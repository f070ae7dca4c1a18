"""`packcall compare`."""

from __future__ import annotations

import os
from typing import Any

import click

import packcall
from packcall._arguments import flag
from packcall._compare._outputs import MAX_RANDOM_CASES, OF_EACH_SIDE, RANDOM_CASES
from packcall.cli import _options
from packcall.cli._options import given, together
from packcall.cli._terminal import present

_FOR_TIMINGS = {"fail_slower", "allow_unmatched"}
_SHARED = [*_options.BOARD, *_options.LOADING]


def _for_b(option: click.Parameter) -> _options.Decorator:
    return click.option(
        f"{option.opts[0]}-b",
        type=option.type,
        metavar=option.metavar,
        multiple=option.multiple,
        help=f"B's own {option.opts[0]}.",
    )


@click.command()
@click.argument("a")
@click.argument("b")
@click.argument("inputs", metavar="[INPUT]...", nargs=-1)
@click.option(
    "--fail-slower",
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
@_options.labels_option
@_options.json_option
@_options.report_option
@together(_SHARED)
@together([_for_b(each) for each in map(_options.declared, _SHARED) if each.name in OF_EACH_SIDE])
def compare(a: str, b: str, inputs: tuple[str, ...], as_json: bool, **options: Any) -> None:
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
    options = given(options)
    if _are_results(a, b):
        others = [flag(name) for name in options if name not in (*_FOR_TIMINGS, "report")]
        if unused := ["INPUT"] * bool(inputs) + others:
            raise click.UsageError(f"{unused[0]} applies only to two models")
        passed = present(packcall.compare_timings, a, b, as_json=as_json, **options).passed
    elif unused := sorted(options.keys() & _FOR_TIMINGS):
        raise click.UsageError(f"{flag(unused[0])} applies only to two results files")
    else:
        verb = packcall.compare_outputs
        passed = present(verb, a, b, *inputs, as_json=as_json, stage="Loading", **options).passed
    click.get_current_context().exit(0 if passed else 1)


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
    if b"\0" in start:  # Models are binary, whatever they are called.
        return False
    is_json = start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{")
    return is_json or path.lower().endswith((".json", ".jsonl"))
