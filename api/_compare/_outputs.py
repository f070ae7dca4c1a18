"""`compare_outputs`: running two models on the same inputs.

A runs every case before B starts, and its outputs wait in a temporary file. So only one board is
held at a time, and two sides that want the same board, or the last of a key, cannot deadlock.
"""

from __future__ import annotations

import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

import numpy as np
from msgspec.structs import replace

from packcall import _arguments, _board, _tasks, rpc
from packcall._arguments import Progress, StrPath, UsageError, integer, quiet, usage
from packcall._compare._cases import KEYWORDS, Feeder, pair_ports, two_sides
from packcall._compare._differences import Limits, Tally, TaskTally, failures
from packcall._compare._layers import MAX_CASES, LayerTally
from packcall._compare._sides import Running, Stored, is_stored
from packcall._data._folders import Case, Skipped, find_cases
from packcall._data._given import Inputs
from packcall._data._inputs import Input, frame_of
from packcall._data._labels import Labels, PackedLabels, read_labels
from packcall._files import csv_writer, distinct_names, writable_csv
from packcall._report import check_report, save_report
from packcall._tasks._classes import has_two_classes
from packcall._tasks._task import Evidence, naming_for
from packcall._workload import Workload
from packcall.results._comparison import Difference, OutputComparison, Side
from packcall.runtime import TensorInfo
from packcall.runtime._model._metadata import Metadata

RANDOM_CASES = 10
MAX_RANDOM_CASES = 1_000_000

_Pairs = Sequence[tuple[Input, Input]]


def compare_outputs(
    a: StrPath | bytes,
    b: StrPath | bytes,
    *inputs: Inputs,
    tolerance: float | str | None = None,
    min_cosine: float | None = None,
    min_top1: float | str | None = None,
    min_agreement: float | str | None = None,
    labels: StrPath | Sequence[str] | None = None,
    task: str | None = None,
    disagreements: StrPath | None = None,
    layers: bool = False,
    random: int | None = None,
    seed: int | None = None,
    report: StrPath | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> OutputComparison:
    """Give two models the same inputs. The result is true if B is within the limits of A.

    Args:
        a, b: Each is a model, or an .npz file of stored outputs with a row for each input.
        inputs: Files, folders, arrays or Pillow images, or a list of them. For a model of several
            inputs, each run is an .npz file, a tuple or a dict. Without any, values are random.
        tolerance: The most that a value may differ: a number, or "2%" of A's largest. With no
            limit given, it is 1%, or 5% for a quantised model.
        min_cosine: The least cosine similarity, for any input.
        min_top1: The least share of inputs with the same best class, as 0.98 or "98%".
        min_agreement: The least share of boxes, mask or keypoints that both find. With no limit
            given, it is 90%, in place of a tolerance.
        labels, task: As for `run`.
        disagreements: A CSV file in which to list every class, box, mask or keypoint that differs.
        layers: Compare the inner tensors too, and name the layer where most error enters.
        random, seed: How many random inputs to use (10), and the first one's seed (0).
        report: An HTML page to write as well.
        options: The keywords of `run` that choose a board, and load and feed a model. `on_b`,
            `board_b`, `target_b`, `delegate_b`, `delegate_option_b`, `threads_b`, `engine_b`,
            `mean_b`, `std_b`, `resize_b` and `bgr_b` give B its own.
    """
    _arguments.check_keywords("compare_outputs", options, KEYWORDS)
    limits = _limits(tolerance, min_cosine, min_top1, min_agreement)
    _tasks.check_task(task)
    for name, value in ("--random", random), ("--seed", seed):
        if inputs and value is not None:
            raise UsageError(f"{name} applies only to random inputs, and so without INPUT")
    count = RANDOM_CASES if random is None else integer("random", random, 1, MAX_RANDOM_CASES)
    first = integer("seed", seed or 0, 0)
    used = [a, b, inputs, labels, options]
    report = check_report(report, used)
    if disagreements is not None:
        disagreements = writable_csv("--disagreements", disagreements, [used, report])

    comparer = _Comparer(a, b, inputs, options, None if labels is None else read_labels(labels))
    comparer.prepare(inputs, range(first, first + count), task, layers)
    with contextlib.ExitStack() as stack:
        if disagreements:
            titles = "input", "differs", "a", "b"
            comparer.write = stack.enter_context(csv_writer(disagreements, titles))
        result = comparer.run(limits, progress or quiet)
    return save_report(result, report)


def _limits(
    tolerance: float | str | None, min_cosine: float | None, *shares: float | str | None
) -> Limits:
    with usage("--tolerance"):
        most = None if tolerance is None else _arguments.tolerance(tolerance)
    if not (min_cosine is None or -1 <= min_cosine <= 1):
        raise UsageError(f"--min-cosine: {min_cosine} is not from -1 to 1")
    least = []
    for name, value in zip(("--min-top1", "--min-agreement"), shares):
        with usage(name):
            least.append(share := None if value is None else _arguments.share(value))
            if share and share > 1:
                raise ValueError(f"{value!r} is more than 100%")
    return Limits(most, min_cosine, *least)


class _Comparer:
    """A stored side borrows the other's model, for its inputs and for what its outputs mean."""

    def __init__(
        self, a: Any, b: Any, inputs: Any, options: dict[str, Any], labels: Labels | None
    ) -> None:
        self.write: Callable[[Sequence[str]], None] = lambda row: None
        self._labels = labels
        self._stored = [Stored(each) if is_stored(each) else None for each in (a, b)]
        self._places: Sequence[_board.Place] = ()
        self._workloads: Sequence[Workload] = ()
        self._warnings: list[str | None] = []
        if all(self._stored):
            for name in ["INPUT"] * bool(inputs) + list(map(_arguments.flag, options)):
                raise UsageError(f"{name} applies only to a model, and both sides are stored")
        elif any(self._stored) and not inputs:
            raise UsageError("stored outputs need the INPUT that they were made from")
        else:
            for name in options if self._stored[1] else ():
                if name.endswith("_b") and options[name] is not None:
                    flag = _arguments.flag(name)
                    raise UsageError(f"{flag} applies only to a model, and B is stored outputs")
            models = (b if self._stored[0] else a), (a if self._stored[1] else b)
            self._places, self._workloads = two_sides(*models, inputs, options)

    def prepare(self, inputs: Any, seeds: range, task: str | None, layers: bool) -> None:
        """Do all that needs no board."""
        self._task, self._feeder, self._layers = task, None, None
        self._found: TaskTally | None = None
        ports: list[Sequence[TensorInfo] | None] = [None, None]
        if self._workloads:
            self._inputs, outputs = pair_ports(*self._workloads)
            ports = [each.ports().outputs for each in self._workloads]
            self._cases = [Case(f"random, seed {seed}", seed=seed) for seed in seeds]
            if inputs:
                self._cases, found = find_cases(inputs, self._inputs.a)
                self._warnings += found
            self._warnings += self._inputs.warning, outputs.warning
            self._positions = outputs.positions
        for side, stored in enumerate(self._stored):
            if stored:
                self._cases = self._cases if self._workloads or side else stored.cases()
                stored.match(self._cases, like := ports[1 - side])
                names = [each.name for each in like or stored.infos]
                ports[side] = [x._replace(name=name) for x, name in zip(stored.infos, names)]
                self._warnings += stored.warnings
                self._positions = list(range(len(names)))
        self._ports = [each or () for each in ports]
        self._skipped = Skipped(len(self._cases) if inputs else 0)
        evidence = self._evidence(0)
        self._tallies = [
            Tally(self._ports[0][ours], self._ports[1][theirs], has_two_classes(evidence, ours))
            for ours, theirs in enumerate(self._positions)
        ]
        if layers:
            if any(self._stored):
                raise UsageError("--layers needs two models, and not stored outputs")
            self._layers = LayerTally(*self._workloads)
        if self._workloads and not any(-1 in info.shape for info in self._inputs.a):
            self._feeder = Feeder(self._workloads, self._inputs, self._inputs.a)
            next(self._fed("Reading", quiet))  # If none can be read, no board is needed.

    def run(self, limits: Limits, progress: Progress) -> OutputComparison:
        with tempfile.TemporaryFile() as spool, contextlib.ExitStack() as held:

            @functools.lru_cache(1)
            def session_on(place: _board.Place) -> rpc.Session:
                held.close()
                return held.enter_context(_board.session_on(place, progress))

            sides = []
            for side, stored in enumerate(self._stored):
                source = stored or Running(self._workloads[side], session_on(self._places[side]))
                if not self._feeder and isinstance(source, Running):
                    self._feeder = Feeder(self._workloads, self._inputs, source.model.inputs)
                (self._run_b if side else self._run_a)(source, spool, progress)
                sides.append(source.side())
                del source  # The board need not hold two models.
                if self._layers:
                    self._run_layers(side, session_on(self._places[side]), spool, progress)
                spool.seek(0)
        return self._result(*sides, limits=limits)

    def _run_a(self, source: Running | Stored, spool: IO[bytes], progress: Progress) -> None:
        for position, pairs in self._fed("Running A", progress):
            np.save(spool, position)
            for array in source.outputs(position, self._inputs_of(0, pairs)):
                np.save(spool, array, allow_pickle=False)

    def _run_b(self, source: Running | Stored, spool: IO[bytes], progress: Progress) -> None:
        for done, (position, pairs) in enumerate(self._fed("Running B", progress)):
            while True:  # A may have had an input that can no longer be read.
                is_this, ours = np.load(spool) == position, [np.load(spool) for _ in self._tallies]
                if is_this:
                    break
            inputs, case = [self._inputs_of(side, pairs) for side in (0, 1)], self._cases[position]
            theirs = source.outputs(position, inputs[1])
            for tally, array, other in zip(self._tallies, ours, self._positions):
                tally.add(case.name, array, theirs[other])
            if not done:
                evidence = map(self._evidence, (0, 1), (ours, theirs), inputs)
                a, b = map(_tasks.recognise, evidence)
                # Models find little in random values, so those are compared as they are.
                if a and b and a.name == b.name and (case.given or not a.measure or self._task):
                    self._found = TaskTally(a, b, self.write)
            if self._found:
                self._found.add(case.name, (ours, theirs), list(map(frame_of, inputs)))

    def _run_layers(
        self, side: int, session: rpc.Session, spool: IO[bytes], progress: Progress
    ) -> None:
        """A model of its own gives the inner tensors, since exposing one can undo a fusion."""
        assert self._layers
        assert self._feeder
        source = Running(self._workloads[side], session, self._layers.names(side))
        usable = [i for i in range(len(self._cases)) if i not in self._skipped.by_position]
        chosen = usable[:: -(-len(usable) // MAX_CASES)]
        for done, position in enumerate(chosen):
            progress(f"Layers of {'AB'[side]}", done, len(chosen))
            inputs = self._inputs_of(side, self._feeder.inputs(self._cases[position]))
            arrays = source.outputs(position, inputs)
            for layer, output in enumerate(self._layers.positions(side)):
                if side:
                    self._layers.add(layer, np.load(spool), arrays[output])
                else:
                    np.save(spool, arrays[output])

    def _fed(self, stage: str, progress: Progress) -> Iterator[tuple[int, _Pairs]]:
        """Yield the position and the inputs of each case that can be read."""
        for position, case in enumerate(self._cases):
            progress(stage, position, len(self._cases))
            if position not in self._skipped.by_position:
                try:
                    pairs = self._feeder.inputs(case) if self._feeder else []
                except (ValueError, OSError) as error:
                    self._skipped.add(position, error)
                else:
                    yield position, pairs

    def _inputs_of(self, side: int, pairs: _Pairs) -> list[Input]:
        order = self._inputs.positions if side and pairs else range(len(pairs))
        return [pair[side] for _, pair in sorted(zip(order, pairs), key=lambda each: each[0])]

    def _evidence(
        self, side: int, arrays: Sequence[Any] = (), inputs: Sequence[Input] = ()
    ) -> Evidence:
        known = self._ports[side], arrays, inputs, self._labels, self._task
        if self._workloads:
            return self._workloads[side].file.evidence(*known)
        blank = Metadata()
        return Evidence(known[0], arrays, None, blank, PackedLabels(blank), *known[3:])

    def _result(self, *sides: Side, limits: Limits) -> OutputComparison:
        a, b = sides
        if a.model.name == b.model.name and self._workloads:
            paths = [each.file.source.name for each in self._workloads]
            for side, name in zip(sides, distinct_names(paths)):
                side.model = replace(side.model, name=name)
        quantised = any(map(_is_quantised, self._workloads))
        outputs = [tally.result(limits, quantised) for tally in self._tallies]
        if limits.min_top1 is not None and all(each.top1_agreement is None for each in outputs):
            raise ValueError("--min-top1 needs an output that is one row of class scores")
        found, warnings = None, [*self._warnings, *self._skipped.warnings()]
        failed: list[str] = []
        if self._found and self._found.task.measure:
            found, failed, more = self._found.result(limits)
            warnings += more
            for each in (outputs[i] for i in self._found.task.outputs if not limits.tolerance):
                each.tolerance, each.worst = None, [case for case in each.worst if case.fault]
        elif limits.min_agreement is not None:
            raise ValueError(
                "--min-agreement needs inputs in which to find boxes, masks or keypoints"
            )
        failed += (text for each in outputs for text in failures(each, limits))
        warnings += self._feeder.warnings if self._feeder else ()
        warnings += map(self._name_classes, range(len(outputs)), outputs)
        warnings += (tally.warning(limits) for tally in self._tallies)
        layers, worst_layer = self._layers.result() if self._layers else (None, None)
        return OutputComparison(
            passed=not failed,
            a=a,
            b=b,
            inputs=len(self._cases) - len(self._skipped.reasons),
            skipped=self._skipped.reasons,
            outputs=outputs,
            found=found,
            layers=layers,
            worst_layer=worst_layer,
            failures=failed,
            warnings=list(filter(None, warnings)),
        )

    def _name_classes(self, output: int, found: Difference) -> str | None:
        """Label the worst inputs' classes, and return any doubt about the user's labels."""
        count = self._tallies[output].class_count
        if not (naming := naming_for(self._evidence(0), output, count) if count else None):
            return None
        for case in found.worst:
            case.labels = [naming.names.get(index) for index in case.top1 or ()] or None
        return naming.warning


def _is_quantised(workload: Workload) -> bool:
    info = workload.file.info
    # Among these are DEQUANTIZE, QuantizeLinear and DynamicQuantizeLinear.
    inside = any("quantize" in name.lower() for name in info.operators)
    return inside or any(port.scale for port in (*info.inputs, *info.outputs))
