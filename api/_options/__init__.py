"""Every option of the verbs, declared once.

A field here gives the flag, its -b twin, the keyword, the key in a sweep file, the entry in a row's
`options`, and its part in a cell's identity. After a change, run `tools/keywords`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packcall import _files
from packcall._arguments import UsageError, usage
from packcall._options import _kinds as kinds
from packcall._options._declaring import option, options_of, twins_of
from packcall._options._kinds import SWITCH
from packcall.rpc._runner._batch import MAX_RETRIES
from packcall.runtime import _targets
from packcall.runtime._formats import ENGINES
from packcall.runtime._measure._sustained import MAX_SECS, MAX_STREAMS
from packcall.runtime._measure._timing import MAX_RUNS, Plan
from packcall.runtime._model import MAX_THREADS

_PLAN = Plan()
_MAX_CORE = 4095
_LOAD_SECS = 10.0  # Of a sustained load that is given only a rate, streams or other models.
_ON = kinds.unchecked("Board | Session | str", "BOARD")


@dataclass(frozen=True)
class Reach:
    """Which board to use, and how to wait for it. Each `Place` takes some of these."""

    on: Any = option(
        _ON,
        "Run on this board: ssh://[USER@]HOST[:PORT], a phone's adb://[SERIAL], a server's "
        "HOST:PORT, or the KEY to ask a tracker for. By default, the model runs on this "
        "machine.",
    )
    tracker: Any = option(
        kinds.unchecked("str | tuple[str, int]", "HOST:PORT"),
        "Ask this tracker for the key. The default is $PACKCALL_TRACKER, or $TVM_TRACKER_HOST and "
        "$TVM_TRACKER_PORT.",
    )
    board: str | None = option(
        kinds.text("NAME"), "Of the boards that have the key, take only this one."
    )
    priority: int | None = option(
        kinds.integer(), "In the tracker's queue, a higher number goes first. The default is 1."
    )
    max_wait: float | None = option(
        kinds.SECONDS, "Fail after waiting this long for a busy board. 0 takes only a free board."
    )
    wait_for_key: bool = option(SWITCH, "If no such board is registered, wait for one.", False)
    credentials: Path | None = option(
        kinds.path("FILE"),
        "Connect with this credentials file, from `packcall keygen`. The default is "
        "$PACKCALL_CREDENTIALS.",
    )


@dataclass(frozen=True)
class Load:
    """How a model is loaded."""

    target: str = option(
        kinds.TARGET,
        "Run on this processor. For an Edge TPU, DEVICE is usb, pci, usb:N, pci:N or N. Without "
        "DEVICE, any free TPU is used.",
        "cpu",
        replaces=("delegate", "delegate_option"),
    )
    delegate: str | None = option(
        kinds.LIBRARY,
        "Run on this external delegate or execution provider, which is a library on the board.",
        replaces=("target", "delegate_option"),
    )
    delegate_option: Mapping[str, Any] = option(
        kinds.SETTINGS, "Set an option of the delegate or the TPU, such as Performance=High.", {}
    )
    threads: int = option(
        kinds.integer(1, MAX_THREADS), "Run the model on this many CPU threads.", 1
    )
    engine: str = option(
        kinds.choice("auto", *ENGINES),
        "Run the model on this engine. For TFLite, auto uses native if it can, and otherwise "
        "interpreter.",
        "auto",
    )
    signature: str | None = option(
        kinds.text("KEY"), "Run this signature, if the model has several."
    )
    shape: Mapping[int | str, tuple[int, ...]] = option(
        kinds.SHAPES,
        "Set an input's shape, such as 1,224,224,3, or a named size of all inputs, such as "
        "sequence=128.",
        {},
    )
    xnnpack: bool = option(
        SWITCH, "Run a TFLite model on XNNPACK's kernels, or else on TFLite's built-in ones.", True
    )

    def __post_init__(self) -> None:
        with usage():
            self.processor.check_engine(self.engine)

    @property
    def processor(self) -> _targets.Target:
        return _targets.parse(self.target, self.delegate, self.delegate_option)


@dataclass(frozen=True)
class Preprocess:
    """How a sample becomes the model's input. What is not given is settled by `_recipe`."""

    preset: str | None = option(
        kinds.choice("imagenet", "signed", "unit", "raw", "caffe"),
        "Normalise pixels in a common way. imagenet uses ImageNet's mean and std, signed gives "
        "-1 to 1, unit gives 0 to 1, raw keeps 0 to 255, and caffe does as Caffe does.",
        replaces=("mean", "std"),
    )
    mean: tuple[float, ...] | None = option(
        kinds.per_channel("M[,M,M]"),
        "Subtract this from each pixel, which is from 0 to 255. The input gets (pixel - mean) / "
        "std, quantised if the input is quantised.",
    )
    std: tuple[float, ...] | None = option(
        kinds.per_channel("S[,S,S]", must_be_positive=True),
        "Divide each pixel by this, after subtracting --mean.",
    )
    resize: str | None = option(
        kinds.choice("stretch", "crop", "letterbox"),
        "Fit a picture to the input in this way.",
        replaces=("crop",),
    )
    crop: float | None = option(
        kinds.SHARE,
        "Crop the middle, and keep this share of the picture's shorter side, such as 0.875.",
        replaces=("resize",),
    )
    filter: str | None = option(
        kinds.choice("lanczos", "bicubic", "bilinear", "box", "nearest", "linear"),
        "Resize with this filter of Pillow's. linear is OpenCV's and TensorFlow's bilinear filter, "
        "which does not smooth.",
    )
    bgr: bool | None = option(SWITCH, "Order the channels as OpenCV does, with blue first.")
    head: str | None = option(
        kinds.name("NAME"),
        "Read the outputs in this layout, such as classes, yolov8, yolov5, yolox, detr or mask.",
    )
    recipe: Path | None = option(
        kinds.path("FILE"),
        "Read how to prepare pictures and read outputs from this file of `packcall recipe`, or "
        "from a result's JSON. The default is MODEL.packcall.toml, if it exists.",
    )
    like: Path | None = option(
        kinds.path("MODEL"),
        "Prepare pictures in the same way as for this other model, such as the quantised version "
        "of a float model.",
    )
    raw: kinds.RawType | None = option(
        kinds.RAW_TYPE,
        "Say what .bin and .raw files hold, such as int8,0.58,83. The default is the input's type.",
    )

    def __post_init__(self) -> None:
        if self.crop and self.resize not in (None, "crop"):
            raise UsageError(f"--crop does not go with --resize {self.resize}")


@dataclass(frozen=True)
class Meaning:
    """What a model's outputs stand for."""

    labels: Any = option(
        kinds.LABELS,
        "Read the names of the classes from this file, which has one on each line, or is JSON or "
        "YAML. The default is the model's own names.",
    )
    task: str | None = option(
        kinds.choice("classification", "detection", "segmentation", "keypoints", "none"),
        "Interpret the outputs as the results of this task. By default, packcall infers the task "
        "from the model's file and its outputs.",
    )


@dataclass(frozen=True)
class Timing:
    """How a model is timed: for some runs, or under a sustained load."""

    runs: int = option(kinds.integer(1, MAX_RUNS), "Time this many runs.", _PLAN.runs)
    warmup: int = option(
        kinds.integer(0),
        "After the first run, warm up with this many runs that are not timed.",
        _PLAN.warmup,
    )
    max_secs: float = option(
        kinds.SECONDS, "Start no more runs after this long. 0 is no limit.", _PLAN.max_secs
    )
    profile: bool = option(SWITCH, "Also time each operator, in separate runs.", False)
    duration: float | None = option(
        kinds.positive("SECONDS", MAX_SECS),
        "Sustain the load for this long, instead of --runs. With --rate, --streams or --beside, "
        f"the default is {_LOAD_SECS:g}.",
    )
    rate: float | None = option(
        kinds.RATE,
        "Sustain a load of this many frames a second, and time each frame from when it was due.",
    )
    streams: int | None = option(
        kinds.integer(1, MAX_STREAMS),
        "Sustain a load of this many streams at once, each at --rate.",
    )
    beside: tuple[tuple[Path | bytes, float | None], ...] = option(
        kinds.COMPANIONS,
        "During a sustained load, run this other model too, at FPS or else at --rate.",
        (),
    )
    cpus: tuple[int, ...] | None = option(
        kinds.ranges(0, _MAX_CORE, "LIST"), "Run only on these CPU cores, such as 4-7 or 0,2."
    )
    tag: str | None = option(
        kinds.name("TEXT"), "Store this tag in the result, such as a commit's name."
    )

    def __post_init__(self) -> None:
        with usage():
            self.plan()
        if self.load_secs and self.runs != _PLAN.runs:
            raise UsageError("a sustained load lasts for --duration, so --runs does not apply")
        if (self.streams or 1) + len(self.beside) > MAX_STREAMS:
            raise UsageError(f"a load has at most {MAX_STREAMS} streams, over all of its models")

    def plan(self) -> Plan:
        return Plan(self.runs, self.warmup, self.max_secs, self.profile)

    @property
    def load_secs(self) -> float:
        """How long the sustained load lasts, or 0 if there is none."""
        return self.duration or (_LOAD_SECS if self.rate or self.streams or self.beside else 0)


@dataclass(frozen=True)
class Scoring:
    """A labelled set, and how its labels are read."""

    data: Path | None = option(
        kinds.path("DATA"), "Use this labelled set, in any layout that `packcall eval` reads."
    )
    limit: int | None = option(
        kinds.integer(1), "Use only this many samples, spread evenly over the set."
    )
    label_column: str | None = option(
        kinds.COLUMN,
        "Read a CSV file's labels from this column. The default is the column headed `label` or "
        "`class`.",
    )
    label_offset: int | None = option(
        kinds.integer(),
        "Add this number to each of the data's labels. For example, give 1 if the model has a "
        "background class and the data does not.",
    )
    label_map: Path | str | Mapping[str, str] | None = option(
        kinds.LABEL_MAP,
        "Map the data's labels to the model's classes, as with 7=0,26=car,0=ignore. A file has one "
        "pair on each line. `cityscapes` maps that set's ids to its 19 classes.",
    )

    @property
    def reading(self) -> Scoring:
        """Those of these options that decide which samples and labels are read."""
        return Scoring(limit=self.limit, label_column=self.label_column)


@dataclass(frozen=True)
class Proof:
    """What a gate may pass without."""

    allow_skipped: bool = option(
        SWITCH, "Pass even if a sample, file or class was left out.", False
    )
    allow_undecided: bool = option(
        SWITCH, "Pass even if the measurements cannot tell whether a limit is met.", False
    )


@dataclass(frozen=True)
class Saving:
    force: bool = option(
        SWITCH, "Replace a file that packcall did not write. An input is never replaced.", False
    )


@dataclass(frozen=True)
class Reporting(Saving):
    report: Path | None = option(
        kinds.output("FILE.html", _files.PAGE),
        "Also write a page of tables and plots, which works offline. This needs the report extra.",
    )


@dataclass(frozen=True)
class Running(Saving):
    top: int | None = option(
        kinds.integer(1), "Show only the best N. The default is 5 classes, or every detection."
    )
    min_score: float | None = option(
        kinds.number("SCORE", "a finite number", math.isfinite),
        "Hide results that score less than this. The default is 0.4 for detections, and 0.3 for "
        "keypoints.",
    )
    output: Path | None = option(
        kinds.output("FILE.npz", _files.ARCHIVE),
        "Save the raw outputs in this file, without dequantising them.",
    )
    draw: Path | None = option(
        kinds.path("FILE|FOLDER"), "Draw the results on a copy of the picture, and save it here."
    )


@dataclass(frozen=True)
class OtherInputs:
    input: Any = option(
        kinds.INPUTS,
        "For a model with several inputs, fill one that the data does not, as NAME=FILE or "
        "NAME=zeros.",
        (),
    )


@dataclass(frozen=True)
class Evaluating(Reporting):
    min: Mapping[str, float] = option(
        kinds.MINIMUMS, "Fail if the metric is below this value, as with top1=0.9.", {}
    )
    save_predictions: Path | None = option(
        kinds.output("FILE.npz", _files.ARCHIVE), "Keep every output in this file."
    )


@dataclass(frozen=True)
class SavingRecipe(Saving):
    output: Path | None = option(
        kinds.output("FILE", _files.RECIPE),
        "Save the recipe in this file. With --data, the default is MODEL.packcall.toml.",
    )


@dataclass(frozen=True)
class OutputLimits:
    """With none of these, a default tolerance applies."""

    tolerance: kinds.Tolerance | None = option(
        kinds.TOLERANCE,
        "Fail if any output value differs by more than this. A percentage is of the largest "
        "magnitude in A's output. If you give no limit of any kind, this is 1%, or 5% for a "
        "quantised model.",
    )
    min_cosine: float | None = option(
        kinds.number("NUMBER", "from -1 to 1", lambda value: -1 <= value <= 1),
        "Fail if the outputs' cosine similarity is below this for any input.",
    )
    min_top1: float | None = option(
        kinds.AGREEMENT,
        "Fail unless both models choose the same class for at least this share of the inputs.",
    )
    min_agreement: float | None = option(
        kinds.AGREEMENT,
        "Fail unless the models agree on at least this share of the boxes, masks or keypoints. "
        "If you give no limit of any kind, this is 90%.",
    )


@dataclass(frozen=True)
class ComparingOutputs(Reporting):
    random: int | None = option(
        kinds.integer(1, 1_000_000),
        "Without INPUT, use this many random inputs. The default is 10.",
    )
    seed: int | None = option(
        kinds.integer(0), "Use this seed for the first random input. The default is 0."
    )
    layers: bool = option(
        SWITCH, "Compare the inner tensors too, and name the layer where most error enters.", False
    )
    disagreements: Path | None = option(
        kinds.output("FILE.csv", _files.TABLE),
        "List in this file every class, box, mask or keypoint that differs.",
    )


@dataclass(frozen=True)
class TimingLimits:
    fail_slower: float | None = option(
        kinds.PERCENTAGE,
        "Fail unless B is shown to be at most this much slower than A, such as 5%. The limit "
        "applies to the 10th percentile, the median and the mean.",
    )
    fail_memory: float | None = option(
        kinds.PERCENTAGE, "Fail unless B's peak memory is shown to be at most this much above A's."
    )
    fail_size: float | None = option(
        kinds.PERCENTAGE, "Fail if B's file is more than this much larger than A's."
    )
    fail_load: float | None = option(
        kinds.PERCENTAGE, "Fail unless B's load time is shown to be at most this much above A's."
    )


@dataclass(frozen=True)
class ComparingTimings(Reporting):
    max_secs: float = option(
        kinds.SECONDS, "Stop timing two models after this long. 0 is no limit.", _PLAN.max_secs
    )
    allow_unmatched: bool = option(
        SWITCH,
        "Warn instead of failing if a cell is in only one results file, or if it failed in A.",
        False,
    )


@dataclass(frozen=True)
class Limits:
    """What a sweep chooses within."""

    max_latency: kinds.LatencyLimit | None = option(
        kinds.LATENCY,
        "Choose only among candidates whose median latency is at most this. To limit another "
        "statistic, name it, as with p99=33.",
    )
    max_memory: float | None = option(
        kinds.amount("MiB"), "Choose only among candidates whose peak memory is at most this."
    )
    max_size: float | None = option(
        kinds.amount("MiB"), "Choose only among candidates whose file is at most this large."
    )
    min: Mapping[str, float] = option(
        kinds.MINIMUMS, "Choose only among candidates that are this accurate, as with top1=0.9.", {}
    )
    baseline: tuple[str, ...] = option(
        kinds.WORDS,
        "Show each latency as a ratio to this model's. If the model has several rows, add a "
        "target, board, thread count or tag, as with m.tflite,4.",
        (),
    )


@dataclass(frozen=True)
class Boards:
    """The places of a sweep."""

    on: tuple[Any, ...] = option(
        kinds.several(_ON, "BOARD"),
        "Run on these boards: ssh://[USER@]HOST[:PORT], a phone's adb://[SERIAL], a server's "
        "HOST:PORT, or a tracker's KEY. The cells are divided among a key's boards. By default, "
        "the models run on this machine.",
        (),
    )
    board: tuple[str, ...] = option(
        kinds.several(kinds.text(""), "NAME"),
        "Of the boards that have the key, run every cell on this one.",
        (),
        replaces=("each_board",),
    )
    each_board: bool = option(
        SWITCH, "Run every cell on every board of a key.", False, replaces=("board",)
    )


@dataclass(frozen=True)
class Cells:
    """The cells that a sweep makes of one model."""

    target: tuple[str, ...] = option(
        kinds.several(kinds.TARGET, "TARGET[,...]"),
        "Run on these processors, each cpu, gpu[:N] or edge_tpu[:DEVICE].",
        ("cpu",),
    )
    threads: tuple[int, ...] = option(
        kinds.ranges(1, MAX_THREADS, "N[,...]"), "Try these thread counts, as 1,2,4 or 1-4.", (1,)
    )
    input: Any = option(
        kinds.INPUTS, "Give every model this input. By default, the values are random.", ()
    )
    session_timeout: float | None = option(
        kinds.SECONDS,
        "Fail a cell that holds its board for longer than this. 0 is no limit. The default is "
        "600, plus twice --max-secs, plus any --duration, plus a day if there is --data.",
    )


@dataclass(frozen=True)
class Sweeping(Reporting):
    results: Path | None = option(
        kinds.path("FILE"),
        "Add each result to this JSON Lines file, and skip the cells that are already in it.",
    )
    retry_failed: bool = option(SWITCH, "Also run the cells that failed in --results.", False)
    redo: str | None = option(
        kinds.choice("all", "warnings"),
        "Measure cells again although they are in --results: all of them, or those that have "
        "warnings.",
    )
    for_: Any = option(
        kinds.unchecked("Mapping[str, Any] | Iterable[str] | str", "MODEL:KEY=VALUE", repeats=True),
        "Set an option only for the models that match this name or pattern.",
    )
    csv: Path | None = option(
        kinds.output("FILE", _files.TABLE), "Also write the table to this CSV file."
    )
    retries: int = option(
        kinds.integer(0, MAX_RETRIES), "Retry a cell up to this many times if its board is lost.", 2
    )
    scheduler: str | None = option(
        kinds.SCHEDULER,
        "Drive the boards from this Dask cluster's workers. This needs the dask extra.",
    )


@dataclass(frozen=True)
class Quantizing(Reporting):
    output: Path | None = option(
        kinds.path("FILE"), "Write the quantised model here, with its recipe and labels beside it."
    )
    max_loss: float = option(
        kinds.LOSS,
        "Allow at most this loss of accuracy on DATA, where 1% is one percentage point. If DATA "
        "has no labels, this limits the disagreement with the original model.",
        0.01,
    )
    results: Path | None = option(
        kinds.path("FILE"),
        "Store each candidate's result in this JSON Lines file, and reuse the results that are "
        "already in it. Without this option, they are stored beside the output until the search "
        "ends.",
    )


@dataclass(frozen=True)
class Examining(Saving):
    target: str = option(
        kinds.TARGET,
        "Check this processor. With edge_tpu, doctor opens the TPU, and a missing TPU is a "
        "fault. With gpu, it checks that each runtime can reach the GPU.",
        "cpu",
    )
    self_test: bool = option(
        SWITCH, "Also run small built-in models on each target, and check their answers.", False
    )
    report: Path | None = option(
        kinds.output("FILE", _files.SELF_TEST),
        "Write the self-test's report, which has no personal details, to this file. The command's "
        "default is packcall-self-test.md.",
    )


@dataclass(frozen=True)
class Inspecting:
    layers: bool = option(
        SWITCH, "List each layer, with its shapes and its multiply-accumulates.", False
    )


_MODEL = options_of(Load, Preprocess)
_PLACE = {name: options_of(Reach)[name] for name in ("on", "board")}

#: The options of which each model of a comparison, or of a sweep, may have its own.
OF_A_SIDE = {**_PLACE, **_MODEL}
OF_A_MODEL = options_of(Scoring, Meaning, Timing, Load, Preprocess, Cells)

# Each verb's options, in the order of its help.
INSPECT = options_of(Inspecting)
DOCTOR = options_of(Examining, Reach)
RUN = options_of(Meaning, Running, Preprocess, Load, Reach)
BENCH = options_of(Timing, Reporting, Load, Preprocess, Reach)
EVALUATE = options_of(
    Evaluating, Proof, Meaning, Scoring, OtherInputs, Preprocess, Load, Reach, but=["data"]
)
RECIPE = options_of(Scoring, SavingRecipe, Meaning, OtherInputs, Preprocess, Load, Reach)
COMPARE_OUTPUTS = {
    **options_of(OutputLimits, Proof, ComparingOutputs, Meaning, Preprocess, Load, Reach),
    **twins_of(OF_A_SIDE),
}
COMPARE_TIMINGS = {
    **options_of(TimingLimits, Proof, ComparingTimings, but=["allow_skipped"]),
    "cpus": BENCH["cpus"],
    **options_of(Preprocess, Load, Reach),
    **twins_of(OF_A_SIDE),
}
SWEEP = {**options_of(Limits, Proof, Sweeping), **OF_A_MODEL, **options_of(Reach, Boards)}
QUANTIZE = {
    **options_of(Quantizing, Proof, Meaning, Scoring, OtherInputs, but=["data"]),
    **{name: BENCH[name] for name in ("runs", "warmup", "max_secs", "cpus")},
    **options_of(Preprocess, Load, Reach, but=["signature"]),
}
MODEL_JOB = options_of(Load, Preprocess, Meaning, Timing, Scoring)
