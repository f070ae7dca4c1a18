"""Options that mean the same in every command that has them."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import click

from packcall._data._images import Normalization
from packcall._job import Job, ModelFile
from packcall.cli._parsing import parsed_by, with_options
from packcall.runtime import _targets
from packcall.runtime._formats import ENGINES
from packcall.runtime._model import MAX_THREADS

_SIZE = re.compile(r"0*[1-9][0-9]{0,8}")


class _Shape(NamedTuple):
    key: str | None  # An input's name or index.
    sizes: tuple[int, ...]


def split_list(text: str, separators: str = ",") -> list[str]:
    """Split a list as people type or paste it: `1,2`, `1 2`, `[1, 2]` or `(1, 2,)`."""
    return re.split(rf"\s*[{separators}]\s*|\s+", text.strip("[]() ").removesuffix(","))


def _numbers(text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, split_list(text)))
    except ValueError:
        raise ValueError(f"{text!r} is not a number, or numbers separated by commas") from None


def _shape(text: str) -> _Shape:
    key, equals, sizes = text.rpartition("=")
    items = split_list(sizes, ",xX\N{MULTIPLICATION SIGN}")
    if not all(map(_SIZE.fullmatch, items)):
        raise ValueError(
            f"{text!r} is not sizes above zero, such as 1,224,224,3 or image=1x64x64x3"
        )
    return _Shape(key.strip() if equals else None, tuple(map(int, items)))


def _target(text: str) -> str:
    try:
        _targets.parse(text)
    except ValueError as error:
        raise ValueError(str(error).replace("runtime_target", "it")) from None
    return text


def _setting(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise ValueError(f"{text!r} is not KEY=VALUE, such as Performance=High")
    return key, value


def target_option(remark: str) -> Callable[[Any], Any]:
    return click.option(
        "--target",
        type=parsed_by(_target),
        default="cpu",
        metavar="cpu|edge_tpu[:DEVICE]",
        help=f"The processor. {remark}",
    )


json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print one JSON document, alone, on standard output."
)
model_argument = click.argument("path", metavar="MODEL")

_JOB_OPTIONS = [
    target_option("DEVICE is usb, pci, usb:N, pci:N or N; without it, any free TPU."),
    click.option(
        "--delegate",
        metavar="LIB",
        help="Run on this external delegate: a library on the board, by name or path.",
    ),
    click.option(
        "--delegate-option",
        "settings",
        type=parsed_by(_setting),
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
        "shapes",
        type=parsed_by(_shape),
        multiple=True,
        metavar="[NAME=]SIZES",
        help="An input's shape, such as 1,224,224,3. Repeat it for more inputs.",
    ),
    click.option(
        "--mean",
        type=parsed_by(_numbers),
        metavar="M[,M,M]",
        help="An image's pixels, from 0 to 255, become (pixel - mean) / std, quantised if the "
        "input is. The one left out is 127.5. With neither, uint8 inputs take pixels unchanged, "
        "int8 inputs pixel - 128, and float inputs follow the model's metadata, or else run from "
        "-1 to 1.",
    ),
    click.option("--std", type=parsed_by(_numbers), metavar="S[,S,S]", help="See --mean."),
]


def job_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options for loading and feeding a model, and pass the command a `job`.

    The job is made from them, and from the command's arguments `path` and `files`.
    """

    @functools.wraps(command)
    def with_job(
        path: str,
        files: tuple[str, ...],
        target: str,
        delegate: str | None,
        settings: tuple[tuple[str, str], ...],
        threads: int,
        engine: str,
        signature: str | None,
        shapes: tuple[_Shape, ...],
        mean: tuple[float, ...] | None,
        std: tuple[float, ...] | None,
        **others: Any,
    ) -> None:
        normalization = _normalization(mean, std)
        if normalization and not files:
            raise click.UsageError("--mean and --std apply only to an image INPUT")
        by_input = shapes_by_input(shapes)
        if delegate and others["board"].where is None:
            delegate = library_from_here(delegate)
        placing = target, delegate, check_delegate_options(target, delegate, settings, engine)
        job = Job(
            ModelFile(path), files, normalization, threads, engine, signature, by_input, *placing
        )
        command(job=job, **others)

    return with_options(_JOB_OPTIONS, with_job)


def library_from_here(library: str) -> str:
    """The private worker has a folder of its own. A bare name may be one for the loader to find."""
    return os.path.abspath(library) if os.sep in library or os.path.isfile(library) else library


def check_delegate_options(
    target: str, delegate: str | None, settings: Sequence[tuple[str, str]], engine: str
) -> dict[str, str]:
    options: dict[str, str] = {}
    for key, value in settings:
        if key in options:
            raise click.BadParameter(f"{key!r} is given twice", param_hint="--delegate-option")
        options[key] = value
    try:
        _targets.parse(target, delegate, options).check_engine(engine)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    return options


def _normalization(
    mean: tuple[float, ...] | None, std: tuple[float, ...] | None
) -> Normalization | None:
    if mean is None and std is None:
        return None
    try:
        return Normalization(mean or Normalization.mean, std or Normalization.std)
    except ValueError as error:
        raise click.UsageError(str(error)) from None


def shapes_by_input(shapes: Sequence[_Shape]) -> dict[int | str, tuple[int, ...]]:
    """Key each shape by its input's name or index. Those without one are in the model's order."""
    if len({shape.key is None for shape in shapes}) > 1:
        raise click.BadParameter("name the input of every shape, or of none", param_hint="--shape")
    by_input: dict[int | str, tuple[int, ...]] = {}
    for position, (name, sizes) in enumerate(shapes):
        key = position if name is None else int(name) if name.isdecimal() else name
        if key in by_input:
            raise click.BadParameter(f"input {key!r} is given twice", param_hint="--shape")
        by_input[key] = sizes
    return by_input
