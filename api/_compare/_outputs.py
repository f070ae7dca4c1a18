"""`compare_outputs`: running two models on the same inputs.

A runs every case before B starts, and its outputs wait in a temporary file. So only one board is
held at a time, and two sides that want the same board, or the last of a key, cannot deadlock.
"""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from packcall import _arguments, _board, rpc
from packcall._arguments import Progress, StrPath, UsageError, integer, quiet, usage
from packcall._compare._cases import KEYWORDS, Feeder, pair_ports, two_sides
from packcall._compare._differences import Limits, Tally, failures
from packcall._compare._layers import MAX_CASES, LayerTally
from packcall._data._folders import Case, find_cases
from packcall._data._inputs import Input, Inputs
from packcall._data._labels import Labels, read_labels
from packcall._files import distinct_names
from packcall._job import Loaded, Workload
from packcall._report import check_report, save_report
from packcall.results._comparison import Difference, OutputComparison, Side
from packcall.runtime import Outputs, TensorInfo

RANDOM_CASES = 10
MAX_RANDOM_CASES = 1_000_000

_SKIPPED_SHOWN = 5


def compare_outputs(
    a: StrPath | bytes,
    b: StrPath | bytes,
    *inputs: Inputs,
    tolerance: float | str | None = None,
    min_cosine: float | None = None,
    min_top1: float | str | None = None,
    labels: StrPath | Sequence[str] | None = None,
    layers: bool = False,
    random: int | None = None,
    seed: int | None = None,
    report: StrPath | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> OutputComparison:
    """Give two models the same inputs. The result is true if B is within the limits of A.

    Args:
        inputs: Files, folders, arrays or Pillow images, or a list of them. For a model of several
            inputs, each run is an .npz file, a tuple or a dict. Without any, values are random.
        tolerance: The most that a value may differ: a number, or "2%" of A's largest. With no
            limit given, it is 1%, or 5% for a quantised model.
        min_cosine: The least cosine similarity, for any input.
        min_top1: The least share of inputs with the same best class, as 0.98 or "98%".
        labels: Class names, as for `run`.
        layers: Compare the inner tensors too, and name the layer where most error enters.
        random, seed: How many random inputs to use (10), and the first one's seed (0).
        report: An HTML page to write as well.
        options: The keywords of `run` that choose a board, and load and feed a model. `on_b`,
            `board_b`, `target_b`, `delegate_b`, `delegate_option_b`, `threads_b` and `engine_b`
            give B its own.
    """
    _arguments.check_keywords("compare_outputs", options, KEYWORDS)
    limits = _limits(tolerance, min_cosine, min_top1)
    for name, value in ("--random", random), ("--seed", seed):
        if inputs and value is not None:
            raise UsageError(f"{name} applies only to random inputs, and so without INPUT")
    count = RANDOM_CASES if random is None else integer("random", random, 1, MAX_RANDOM_CASES)
    first = integer("seed", seed or 0, 0)
    report = check_report(report, [a, b, inputs, labels, options])
    places, workloads = two_sides(a, b, inputs, options)
    comparer = _Comparer(*workloads, None if labels is None else read_labels(labels))
    comparer.layers = LayerTally(*workloads) if layers else None
    if inputs:
        comparer.cases, comparer.warnings = find_cases(inputs, comparer.inputs.a)
    else:
        seeds = range(first, first + count)
        comparer.cases = [Case(f"random, seed {seed}", seed=seed) for seed in seeds]
    return save_report(comparer.run(places, limits, progress or quiet), report)


def _limits(
    tolerance: float | str | None, min_cosine: float | None, min_top1: float | str | None
) -> Limits:
    with usage("--tolerance"):
        most = None if tolerance is None else _arguments.tolerance(tolerance)
    with usage("--min-top1"):
        if (top1 := None if min_top1 is None else _arguments.share(min_top1)) and top1 > 1:
            raise ValueError(f"{min_top1!r} is more than 100%")
    if not (min_cosine is None or -1 <= min_cosine <= 1):
        raise UsageError(f"--min-cosine: {min_cosine} is not from -1 to 1")
    return Limits(most, min_cosine, top1)


class _Comparer:
    def __init__(self, a: Workload, b: Workload, labels: Labels | None) -> None:
        self._workloads, self._labels = (a, b), labels
        self.inputs, self._outputs = pair_ports(a, b)
        self.cases: list[Case] = []
        self.layers: LayerTally | None = None
        self.warnings: list[str] = []
        self._skipped: dict[int, str] = {}  # Why, by the case's position.
        self._tallies = [
            Tally(ours, theirs, a.file.is_binary_classifier(ours, labels))
            for ours, theirs in zip(self._outputs.a, self._outputs.b)
        ]

    def run(
        self, places: Sequence[_board.Place], limits: Limits, progress: Progress
    ) -> OutputComparison:
        feeder = None
        if not any(-1 in info.shape for info in self.inputs.a):
            feeder = self._feeder(self.inputs.a)
            next(self._fed(feeder, "Reading", quiet))  # If none can be read, no board is needed.
        with tempfile.TemporaryFile() as spool, contextlib.ExitStack() as held:
            session = held.enter_context(_board.session_on(places[0], progress))
            a, feeder = self._run_a(session, spool, feeder, progress)
            for _, array in self._inner_tensors(0, session, feeder, progress):
                np.save(spool, array, allow_pickle=False)
            if places[1] != places[0]:
                held.close()
                session = held.enter_context(_board.session_on(places[1], progress))
            spool.seek(0)
            b = self._run_b(session, spool, feeder, progress)
            for position, array in self._inner_tensors(1, session, feeder, progress):
                assert self.layers
                self.layers.add(position, np.load(spool), array)
        layers, worst_layer = self.layers.result() if self.layers else (None, None)
        if a.model.name == b.model.name and a.model.sha256 != b.model.sha256:
            paths = [each.file.source.name for each in self._workloads]
            for side, name in zip((a, b), distinct_names(paths)):
                side.model = replace(side.model, name=name)

        quantised = any(map(_is_quantised, self._workloads))
        found = [tally.result(limits, quantised) for tally in self._tallies]
        if limits.min_top1 is not None and all(each.top1_agreement is None for each in found):
            raise ValueError("--min-top1 needs an output that is one row of class scores")
        failed = [text for each in found for text in failures(each, limits)]
        skipped = list(self._skipped.values())
        warnings = [*self.warnings, self.inputs.warning, self._outputs.warning, *feeder.warnings]
        if skipped:
            more = " --json has them all." * (len(skipped) > _SKIPPED_SHOWN)
            shown = " ".join(f"{why.rstrip('.')}." for why in skipped[:_SKIPPED_SHOWN])
            total = len(self.cases)
            warnings.append(f"{len(skipped)} of {total} inputs could not be used. {shown}{more}")
        warnings += map(self._name_classes, self._outputs.a, self._tallies, found)
        warnings += (tally.warning(limits) for tally in self._tallies)
        return OutputComparison(
            passed=not failed,
            a=a,
            b=b,
            inputs=len(self.cases) - len(skipped),
            skipped=skipped,
            outputs=found,
            layers=layers,
            worst_layer=worst_layer,
            failures=failed,
            warnings=list(filter(None, warnings)),
        )

    def _feeder(self, infos: Sequence[TensorInfo]) -> Feeder:
        asked = self._workloads[0].job._normalization()
        return Feeder(*self._workloads, self.inputs, infos, asked)

    def _run_a(
        self, session: rpc.Session, spool: IO[bytes], feeder: Feeder | None, progress: Progress
    ) -> tuple[Side, Feeder]:
        runner = _Runner(self._workloads[0], session)
        feeder = feeder or self._feeder(runner.model.inputs)
        for _, pairs in self._fed(feeder, "Running A", progress):
            for array in runner.infer(self._inputs_of(0, pairs)):
                np.save(spool, array, allow_pickle=False)
        return runner.side(), feeder

    def _run_b(
        self, session: rpc.Session, spool: IO[bytes], feeder: Feeder, progress: Progress
    ) -> Side:
        runner, skipped = _Runner(self._workloads[1], session), len(self._skipped)
        for case, pairs in self._fed(feeder, "Running B", progress):
            if len(self._skipped) > skipped:  # A's outputs would now be those of other inputs.
                break
            arrays = runner.infer(self._inputs_of(1, pairs))
            for tally, position in zip(self._tallies, self._outputs.positions):
                tally.add(case.name, np.load(spool), arrays[position])
        if len(self._skipped) > skipped:
            raise ValueError(f"A could read this, and B cannot: {[*self._skipped.values()][-1]}")
        return runner.side()

    def _inputs_of(self, side: int, pairs: Sequence[tuple[Input, Input]]) -> list[Input]:
        placed = dict(zip(self.inputs.positions if side else range(len(pairs)), pairs))
        return [placed[position][side] for position in sorted(placed)]

    def _inner_tensors(
        self, side: int, session: rpc.Session, feeder: Feeder, progress: Progress
    ) -> Iterator[tuple[int, NDArray[Any]]]:
        """A model of its own gives these, since exposing a tensor can undo a fusion."""
        if not self.layers:
            return
        runner = _Runner(self._workloads[side], session, self.layers.names(side))
        usable = [case for i, case in enumerate(self.cases) if i not in self._skipped]
        chosen = usable[:: -(-len(usable) // MAX_CASES)]
        for done, case in enumerate(chosen):
            progress(f"Layers of {'AB'[side]}", done, len(chosen))
            arrays = runner.infer(self._inputs_of(side, feeder.inputs(case)))
            yield from enumerate(arrays[position] for position in self.layers.positions(side))

    def _fed(
        self, feeder: Feeder, stage: str, progress: Progress
    ) -> Iterator[tuple[Case, list[tuple[Input, Input]]]]:
        """Yield the cases that can be read. One that cannot is left out, unless all are."""
        for position, case in enumerate(self.cases):
            progress(stage, position, len(self.cases))
            if position in self._skipped:
                continue
            try:
                pairs = feeder.inputs(case)
            except (ValueError, OSError) as error:
                self._skipped[position] = str(error)
                if not case.given or len(self.cases) == 1:
                    raise
                if len(self._skipped) == len(self.cases):
                    raise ValueError(f"no input can be used. {self._skipped[0]}") from None
            else:
                yield case, pairs

    def _name_classes(self, info: TensorInfo, tally: Tally, found: Difference) -> str | None:
        """Label the worst inputs' classes, and return any doubt about the user's labels."""
        files = (
            [self._labels] if self._labels else self._workloads[0].file.labels.for_output(info.name)
        )
        for naming in (each.for_classes(tally.class_count) for each in files if tally.class_count):
            if self._labels or not naming.warning:
                for case in found.worst:
                    case.labels = [naming.names.get(index) for index in case.top1 or ()] or None
                return naming.warning
        return None


class _Runner:
    """One side's model on its board."""

    def __init__(self, workload: Workload, session: rpc.Session, inner: Sequence[str] = ()) -> None:
        self.model = workload.create(session.cpu(0), inner)
        self._workload, self._board = workload, session.board_name
        self._first: list[Input] = []

    def infer(self, inputs: list[Input]) -> Outputs:
        self._first = self._first or inputs
        if self._workload.file.info.stateful:
            self.model.reset_state()
        return self.model(*(each.array for each in inputs))

    def side(self) -> Side:
        job, file, model = self._workload.job, self._workload.file, self.model
        target = model.placement.target if model.placement else "cpu"
        fed = Loaded(job, file, model, self._first).input_facts()
        return Side(file.facts, self._board, target, model.engine, job.threads, fed)


def _is_quantised(workload: Workload) -> bool:
    info = workload.file.info
    inside = {"QUANTIZE", "DEQUANTIZE"} & info.operators.keys()
    return bool(inside) or any(port.scale for port in (*info.inputs, *info.outputs))
