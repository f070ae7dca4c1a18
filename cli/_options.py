"""Options that mean the same in every command that has them.

An option's name is its verb's keyword. The verb checks the value, and the default here is only
for --help.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from packcall._arguments import floats
from packcall._data._preparation import RESIZES
from packcall._tasks import NAMES
from packcall.runtime._formats import ENGINES
from packcall.runtime._measure._timing import MAX_RUNS, Plan
from packcall.runtime._model import MAX_THREADS

T = TypeVar("T")
Decorator = Callable[[Any], Any]


def given(options: dict[str, Any]) -> dict[str, Any]:
    """Those of a command's options that were on its command line."""
    source = click.get_current_context().get_parameter_source
    return {name: each for name, each in options.items() if source(name) != ParameterSource.DEFAULT}


def parsed_by(parse: Callable[[str], T]) -> Callable[[str], T]:
    """An option's type. Click 8.1, the last for Python 3.9, would drop a ValueError's message."""

    @functools.wraps(parse)
    def convert(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    return convert


def together(options: Sequence[Decorator], *, but: Sequence[str] = ()) -> Decorator:
    """One decorator for several options, which --help lists in this order."""

    def decorate(command: T) -> T:
        for option in reversed(options):
            if not set(declared(option).opts) & set(but):
                command = option(command)
        return command

    return decorate


def declared(option: Decorator) -> click.Parameter:
    return click.command()(option(lambda: None)).params[0]


@parsed_by
def seconds(text: str) -> float:
    """Click's own range would let NaN through."""
    if (value := click.FLOAT(text)) < 0 or math.isnan(value):
        raise ValueError(f"it is 0 or more seconds, not {text}")
    return float(value)


def _address(text: str) -> tuple[str, int]:
    from packcall.rpc._arguments import split_address

    return split_address(text)


def _target(text: str) -> str:
    from packcall.runtime._targets import parse

    try:
        parse(text)
    except ValueError as error:
        raise ValueError(str(error).replace("runtime_target", "it")) from None
    return text


def target_option(remark: str) -> Decorator:
    return click.option(
        "--target",
        type=parsed_by(_target),
        default="cpu",
        metavar="cpu|gpu[:N]|edge_tpu[:DEVICE]",
        help=f"The processor. {remark}",
    )


json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print one JSON document, alone, on standard output."
)
report_option = click.option(
    "--report",
    metavar="FILE.html",
    help="Also write a page of tables and plots, which works offline. Needs the report extra.",
)
task_option = click.option(
    "--task",
    type=click.Choice(NAMES),
    help="What the outputs are. By default, it is told from their shapes.",
)
labels_option = click.option(
    "--labels",
    metavar="FILE",
    help="Class names: one a line, or JSON or YAML. By default, those packed in the model.",
)

BOARD = [
    click.option(
        "--on",
        metavar="BOARD",
        help="A server's HOST:PORT, ssh://[USER@]HOST[:PORT] to start one for this command, or "
        "the KEY to ask a tracker for. By default, a private worker on this machine.",
    ),
    click.option(
        "--tracker",
        type=parsed_by(_address),
        metavar="HOST:PORT",
        help="The tracker to ask. By default, $PACKCALL_TRACKER, or $TVM_TRACKER_HOST and "
        "$TVM_TRACKER_PORT.",
    ),
    click.option("--board", metavar="NAME", help="Take only the board of this name."),
    click.option(
        "--priority",
        type=int,
        default=1,
        metavar="N",
        help="In the tracker's queue, higher goes first.",
    ),
    click.option(
        "--max-wait",
        type=seconds,
        metavar="SECONDS",
        help="Fail after this long in the queue. 0 takes only a free board. By default, no limit.",
    ),
    click.option(
        "--wait-for-key", is_flag=True, help="If no such board is registered, wait for one."
    ),
    click.option(
        "--credentials",
        metavar="FILE",
        help="The file from `packcall keygen` that the server or the lab uses. By default, "
        "$PACKCALL_CREDENTIALS.",
    ),
]
LOADING = [
    target_option("DEVICE is usb, pci, usb:N, pci:N or N; without it, any free TPU."),
    click.option(
        "--delegate",
        metavar="LIB",
        help="Run on this external delegate or execution provider: a library on the board, by name "
        "or path.",
    ),
    click.option(
        "--delegate-option",
        multiple=True,
        metavar="KEY=VALUE",
        help="An option for the delegate, or for the TPU, such as Performance=High. May be "
        "repeated.",
    ),
    click.option(
        "--threads",
        type=click.IntRange(1, MAX_THREADS),
        default=1,
        metavar="N",
        help="CPU threads for the model.",
    ),
    click.option(
        "--engine",
        type=click.Choice(["auto", *ENGINES]),
        default="auto",
        help="What runs the model. auto prefers native.",
    ),
    click.option("--signature", metavar="KEY", help="Which signature to run, if it has several."),
    click.option(
        "--shape",
        multiple=True,
        metavar="[NAME=]SIZES",
        help="An input's shape, such as 1,224,224,3. Repeat it for more inputs.",
    ),
    click.option(
        "--mean",
        type=parsed_by(floats),
        metavar="M[,M,M]",
        help="An image's pixels, from 0 to 255, become (pixel - mean) / std, quantised if the "
        "input is. The one left out is 127.5. With neither, inputs follow the model's metadata. "
        "Without that, uint8 takes pixels unchanged, int8 pixel - 128, and floats run from "
        "-1 to 1.",
    ),
    click.option("--std", type=parsed_by(floats), metavar="S[,S,S]", help="See --mean."),
    click.option(
        "--resize",
        type=click.Choice(RESIZES),
        help="How an image is fitted to the input. By default, as the model states, or stretch.",
    ),
    click.option("--bgr", is_flag=True, help="Give the channels as OpenCV does, blue first."),
    click.option(
        "--like",
        metavar="MODEL",
        help="Prepare images as for this model, such as a float model's quantised twin.",
    ),
    click.option(
        "--raw",
        metavar="TYPE[,SCALE[,ZERO]]",
        help="What .bin and .raw files hold, such as int8,0.58,83. By default, the input's type.",
    ),
    click.option(
        "--xnnpack/--no-xnnpack",
        default=True,
        help="Without XNNPACK, a TFLite model runs on the built-in kernels.",
    ),
]
TIMING = [
    click.option(
        "--runs",
        type=click.IntRange(1, MAX_RUNS),
        default=Plan().runs,
        metavar="N",
        help="Runs to time.",
    ),
    click.option(
        "--warmup",
        type=click.IntRange(0),
        default=Plan().warmup,
        metavar="N",
        help="Runs to discard, after the first.",
    ),
    click.option(
        "--max-secs",
        type=seconds,
        default=Plan().max_secs,
        metavar="SECONDS",
        help="Start no more runs after this long, and say so. 0 is no limit.",
    ),
    click.option("--profile", is_flag=True, help="Then time each operator, in further runs."),
    click.option(
        "--duration",
        type=seconds,
        metavar="SECONDS",
        help="Sustain the load for this long, instead of --runs. With --rate, --streams or "
        "--beside, it is 10 by default.",
    ),
    click.option(
        "--rate",
        type=float,
        metavar="FPS",
        help="Offer frames on a schedule, not flat out, and time each from when it was due.",
    ),
    click.option("--streams", type=int, metavar="N", help="Run so many at once, each at --rate."),
    click.option(
        "--beside",
        multiple=True,
        metavar="MODEL[@FPS]",
        help="Run this model too, at its own rate or at --rate. May be repeated.",
    ),
    click.option("--cpus", metavar="LIST", help="Keep to these cores, such as 4-7 or 0,2."),
    click.option("--tag", metavar="TEXT", help="Mark the result, as with the name of a commit."),
]
SCORING = [
    labels_option,
    click.option(
        "--limit", type=click.IntRange(1), metavar="N", help="Take so many samples, evenly."
    ),
    click.option(
        "--label-column",
        metavar="NAME|N",
        help="The column of labels in a CSV file. By default, `label` or `class`, or the last.",
    ),
    click.option(
        "--label-offset",
        type=int,
        metavar="N",
        help="Add this to each label, such as 1 if only the model has a background class.",
    ),
]
