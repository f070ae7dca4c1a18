"""The commands that each call one verb, print its result, and turn that into an exit status."""

from __future__ import annotations

import signal
from typing import Any

import click

import packcall
from packcall import _options
from packcall._arguments import flag
from packcall._options._declaring import options_of
from packcall._text import count
from packcall.cli._flags import flags_of, given, json_flag
from packcall.cli._terminal import present
from packcall.runtime._measure._sustained import INTERRUPTED

_SELF_TEST_REPORT = "packcall-self-test.md"
_DETAILED_STATUS = {"passed": 0, "incomplete": 1, "failed": 3, "undecided": 4}


def _exit(status: int) -> None:
    click.get_current_context().exit(status)


@click.command()
@click.argument("model")
@flags_of(_options.INSPECT)
@json_flag
def inspect(model: str, as_json: bool, **options: Any) -> None:
    """Show what is in a model: inputs, outputs, signatures, operators and labels.

    It only reads the file, so it works on models that this machine cannot run, such as those
    compiled for the Edge TPU.

    \b
    Example:
      packcall inspect model.tflite
    """
    present(packcall.inspect, model, as_json=as_json, **given(options))


@click.command()
@click.argument("model")
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@json_flag
@flags_of(_options.RUN)
def run(model: str, inputs: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Run a model, and show its classes, boxes, mask or keypoints, or a summary of each output.

    INPUT is an image, a .npy file or raw bytes. Give one for each of the model's inputs, in
    order or as NAME=FILE, or give one .npz with all of them. A folder runs each of its files.
    NAME=zeros fills an input with zeros. NAME=output:OTHER feeds it the output OTHER of the
    previous run.

    \b
    Examples:
      packcall run model.tflite cat.jpg --labels labels.txt
      packcall run model_edgetpu.tflite cat.jpg --target edge_tpu
      packcall run detector.tflite photos/ --resize letterbox --draw found/
      packcall run float.tflite cat.jpg --preset unit
      packcall run model.tflite a.npy b.npy --on 127.0.0.1:9090 --output out.npz
      packcall run model.tflite cat.jpg --on coral --tracker 127.0.0.1:9190
    """
    present(packcall.run, model, *inputs, as_json=as_json, stage="Loading", **given(options))


@click.command()
@click.argument("model")
@click.argument("inputs", metavar="[INPUT]...", nargs=-1)
@json_flag
@flags_of(_options.BENCH)
def bench(model: str, inputs: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Time a model: its load, its first run, and the latency of the runs after that.

    Runs are timed on the board, so the network is not in the figures. INPUT is as for
    `packcall run`. Without it, the inputs are random, and the same every time.

    \b
    Examples:
      packcall bench model.tflite
      packcall bench model.tflite --shape 1,320,320,3 --profile
      packcall bench model.tflite --rate 30 --streams 2 --duration 600
      packcall bench model.tflite --profile --report out.html
      packcall bench model.tflite --on 127.0.0.1:9090 --threads 4 --json
      packcall bench model.tflite --on coral --tracker 127.0.0.1:9190
    """
    result = present(
        packcall.bench, model, *inputs, as_json=as_json, stage="Loading", **given(options)
    )
    if (load := result.sustained) and load.cut_short:
        _exit(128 + signal.SIGINT if load.cut_short == INTERRUPTED else 1)


@click.command()
@click.argument("model")
@click.argument("data")
@json_flag
@flags_of(_options.EVALUATE)
def eval(model: str, data: str, as_json: bool, **options: Any) -> None:
    """Run a labelled set, and show how accurate the model is and where it goes wrong.

    DATA is a folder with a folder for each class; a CSV file whose rows have a file and its
    label; an .npz file with inputs and labels; COCO's annotations; a YOLO, Darknet or Pascal VOC
    set; or a folder with images/ and masks/.

    \b
    Examples:
      packcall eval model.tflite val/ --labels labels.txt --min top1=0.9
      packcall eval detector.tflite instances_val.json --on coral --report out.html
      packcall eval kws.tflite y_labels.csv --raw int8,0.58,83
    """
    found = present(
        packcall.evaluate, model, data, as_json=as_json, stage="Loading", **given(options)
    )
    _exit(0 if found.passed else 1)


@click.command()
@click.argument("model")
@json_flag
@flags_of(_options.RECIPE)
def recipe(model: str, as_json: bool, **options: Any) -> None:
    """Show how a model's pictures are prepared and its outputs are read, with each part's source.

    With --data, packcall finds any unknown part by trying each candidate on labelled samples. The
    answer is saved beside the model, where every later command finds it.

    \b
    Examples:
      packcall recipe model.tflite
      packcall recipe float.tflite --data val/ --labels labels.txt
    """
    present(packcall.recipe, model, as_json=as_json, stage="Loading", **given(options))


@click.command()
@click.argument("models", nargs=-1, metavar="[SWEEP.toml] [MODEL]...")
@json_flag
@flags_of(_options.SWEEP)
def sweep(models: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Time models on boards, targets and thread counts, on all free boards at once.

    Each combination is called a cell, and is timed as by `packcall bench`. With --data, each cell
    is also scored, and the best is named. With --results, running the same command again resumes a
    sweep that was interrupted. A TOML file may give the models and any option, and flags override
    it. With no MODEL, this shows or exports the --results file.

    \b
    Examples:
      packcall sweep a.tflite b.tflite --threads 1,2 --results runs.jsonl
      packcall sweep *.tflite --on coral --each-board --tracker 127.0.0.1:9190
      packcall sweep a.tflite b.tflite --data val/ --max-latency 33 --min top1=0.9
      packcall sweep nightly.toml --csv table.csv --report sweep.html
      packcall sweep --results runs.jsonl --csv table.csv
    """
    from packcall._sweep._sweep import settings

    options = given(options)
    _, asked = settings(models, options)
    as_json = as_json or bool(asked.get("json"))
    rows = present(packcall.sweep, *models, as_json=as_json, stage="Sweeping", **options)
    if models and rows.failed:
        hint = " Add --retry-failed to run them again." if "results" in asked else ""
        raise click.ClickException(f"{rows.failed} of {count(len(rows), 'cell')} failed.{hint}")
    is_gate = models or asked.keys() & options_of(_options.Limits, but=["baseline"])
    if is_gate and rows.choice is not None and not rows.choice.passed:
        lacking = [each.board for each in rows.choice.rankings if each.best is None]
        has_others = len(lacking) < len(rows.choice.rankings)
        hint = ". To pass if any board has one, give --allow-undecided." if has_others else ""
        raise click.ClickException(f"no candidate meets the limits on {', '.join(lacking)}{hint}")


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
    "--detailed-status",
    is_flag=True,
    help="Exit with 3 if B failed a limit, with 4 if the outcome is undecided, and with 1 only if "
    "something could not be measured.",
)
@click.option("--markdown", is_flag=True, help="Print the outcome as Markdown.")
@json_flag
@flags_of(
    {
        **options_of(_options.TimingLimits, _options.ComparingTimings),
        **_options.COMPARE_OUTPUTS,
        **_options.COMPARE_TIMINGS,
    }
)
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
    from packcall._compare._timings import are_results

    options = given(options)
    if markdown and as_json:
        raise click.UsageError("give --markdown or --json, and not both")
    verb: Any
    if timings or options.keys() & options_of(_options.TimingLimits) or are_results(a, b):
        verb, taken, other = packcall.compare_timings, _options.COMPARE_TIMINGS, "outputs"
    else:
        verb, taken = packcall.compare_outputs, _options.COMPARE_OUTPUTS
        other = "timings: give --timings"
    for name in sorted(options.keys() - taken):
        raise click.UsageError(f"{flag(name)} applies only to comparing {other}")
    found = present(
        verb, a, b, *inputs, stage="Loading", as_json=as_json, as_markdown=markdown, **options
    )
    _exit(0 if found.passed else _DETAILED_STATUS[found.outcome] if detailed_status else 1)


@click.command()
@click.argument("model")
@click.argument("data")
@json_flag
@flags_of(_options.QUANTIZE)
def quantize(model: str, data: str, as_json: bool, **options: Any) -> None:
    """Quantise a float ONNX or TFLite model, and write the fastest candidate within --max-loss.

    DATA is a labelled set as for `packcall eval`, or a folder of unlabelled pictures. Half of it is
    used to calibrate the candidates and choose one, and the rest to measure the loss. Each
    candidate is timed and scored on the board. If none is within the limit, the layers where most
    error enters are left in float. If that fails too, nothing is written and the status is 1. After
    Ctrl-C or a kill, the same command resumes.

    \b
    Examples:
      packcall quantize model.onnx val/ --max-loss 1% --on ssh://pi@board --output small.onnx
      packcall quantize float.tflite photos/ --preset signed --max-loss 5% --output int8.tflite
    """
    found = present(
        packcall.quantize, model, data, as_json=as_json, stage="Quantising", **given(options)
    )
    _exit(0 if found.passed else 1)


@click.command()
@click.argument("model", required=False)
@json_flag
@flags_of(_options.DOCTOR)
def doctor(model: str | None, as_json: bool, **options: Any) -> None:
    """Check this machine or a board, and say how to fix each fault.

    The exit status is 1 if there is a fault. Doctor repairs nothing. To check an Edge TPU fully,
    give as MODEL any model that is compiled for it. Only running such a model shows that libedgetpu
    and the TFLite runtime match.

    \b
    Examples:
      packcall doctor
      packcall doctor model_edgetpu.tflite --target edge_tpu
      packcall doctor --on ssh://pi@coral --json
      packcall doctor --on ssh://pi@coral --self-test
    """
    options = given(options)
    if options.get("self_test"):
        options.setdefault("report", _SELF_TEST_REPORT)
    found = present(packcall.doctor, model, as_json=as_json, stage="Connecting", **options)
    _exit(0 if found.healthy else 1)
