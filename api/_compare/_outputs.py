"""`compare_outputs`: running two models on the same inputs.

A runs every case before B starts, and its outputs wait in a temporary file. So only one board is
held at a time, and two sides that want the same board, or the last of a key, cannot deadlock.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from packcall import _heads, _options, rpc
from packcall._arguments import Progress, StrPath, UsageError, flag, is_path, quiet
from packcall._compare._differences import Tally, TaskTally, failures
from packcall._compare._feeding import PairFeeder, share_recipes
from packcall._compare._layers import MAX_CASES, LayerTally
from packcall._compare._sides import Stored, is_stored, own_keywords, pair_ports, two_sides
from packcall._data._folders import Case, find_cases, in_windows
from packcall._data._given import Inputs, files_of
from packcall._data._inputs import Input
from packcall._data._labels import read_labels
from packcall._data._samples import CLASSES
from packcall._files import Spool, csv_writer, distinct_names
from packcall._heads._classes import Classes, Logit
from packcall._heads._head import Evidence, Head
from packcall._inference import Inference, Prepared, Skipped, infer, prepare
from packcall._job import Workload, input_facts
from packcall._options import (
    ComparingOutputs,
    Load,
    Meaning,
    OutputLimits,
    Preprocess,
    Proof,
    Reach,
)
from packcall._options._declaring import (
    TWIN,
    check_files,
    given_in,
    options_of,
    parse,
    paths_in,
    takes,
)
from packcall._places import Place, builds_of
from packcall._report import save_report
from packcall._tasks import task_of
from packcall.results._comparison import Difference, OutputComparison, Side
from packcall.runtime import TensorInfo

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from packcall._options.keywords import CompareOutputsKeywords

_RANDOM_CASES = 10


@takes(_options.COMPARE_OUTPUTS)
def compare_outputs(
    a: StrPath | bytes,
    b: StrPath | bytes,
    *inputs: Inputs,
    progress: Progress | None = None,
    **keywords: Unpack[CompareOutputsKeywords],
) -> OutputComparison:
    """Give two models the same inputs. The result is true if B is shown to be within the limits.

    Args:
        a, b: Each is a model, or an .npz file of stored outputs with a row for each input.
        inputs: Files, folders, arrays or Pillow images, or a list of them. For a model of several
            inputs, each run is an .npz file, a tuple or a dict. Without any, values are random.
    """
    options = parse(ComparingOutputs, keywords)
    comparer = _Comparer([a, b], inputs, keywords)
    check_files(options, comparer.files)
    with contextlib.ExitStack() as stack:
        if options.disagreements:
            titles = "input", "differs", "a", "b"
            comparer.write = stack.enter_context(csv_writer(options.disagreements, titles))
        result = comparer.run(progress or quiet)
    return save_report(result, options)


class _Comparer:
    """Making one does all that needs no board.

    A stored side borrows the other's model, for its inputs and for what its outputs mean.
    """

    def __init__(self, sides: Sequence[Any], inputs: Any, keywords: Mapping[str, Any]) -> None:
        self.write: Callable[[Sequence[str]], None] = lambda row: None
        self._options, self._limits = (
            parse(ComparingOutputs, keywords),
            parse(OutputLimits, keywords),
        )
        self._proof, self._meaning = parse(Proof, keywords), parse(Meaning, keywords)
        self._sides, self._stored = sides, [Stored(x) if is_stored(x) else None for x in sides]
        self._refuse_unused(inputs, keywords)
        self._places: Sequence[Place] = ()
        self._workloads: Sequence[Workload] = ()
        self._warnings: list[str | None] = []
        self._cases: list[Case] = []
        self._feeder: PairFeeder | None = None
        self._found: TaskTally | None = None
        self._heads: list[Head | None] = [None, None]
        self._skipped = Skipped()
        # A pipe may be named, but is not read if it is found in a folder.
        has_folder = any(is_path(each) and os.path.isdir(each) for each in inputs)
        self._pipes: dict[str, bytes] | None = None if has_folder else {}
        ports: list[Sequence[TensorInfo] | None] = [None, None]
        if not all(self._stored):
            models = [sides[1 - i] if stored else sides[i] for i, stored in enumerate(self._stored)]
            self._places, self._workloads = two_sides(models, inputs, keywords)
            ports = self._pair_models(inputs)
        self._ports = self._match_stored(ports)
        self._evidence = self._evidence_of(0)
        self._tallies = [
            Tally(self._ports[0][ours], self._ports[1][theirs], self._has_two_classes(ours))
            for ours, theirs in enumerate(self._positions)
        ]
        self._layers = LayerTally(*self._workloads) if self._options.layers else None
        if self._workloads and not any(-1 in info.shape for info in self._inputs.a):
            self._make_feeder(self._inputs.a)
            next(self._prepared(0, ahead=False))  # If none can be read, no board is needed.

    def _refuse_unused(self, inputs: Any, keywords: Mapping[str, Any]) -> None:
        for name in ("random", "seed") if inputs else ():
            if getattr(self._options, name) is not None:
                raise UsageError(
                    f"{flag(name)} applies only to random inputs, and so without INPUT"
                )
        own = [flag(name + TWIN) for name in own_keywords(keywords)]
        if all(self._stored):
            shared = map(flag, given_in(keywords).keys() & options_of(Load, Preprocess, Reach))
            for name in *(["INPUT"] if inputs else []), *shared, *own:
                raise UsageError(f"{name} applies only to a model, and both sides are stored")
        elif any(self._stored) and not inputs:
            raise UsageError("stored outputs need the INPUT that they were made from")
        if own and self._stored[1]:
            raise UsageError(f"{own[0]} applies only to a model, and B is stored outputs")
        if self._options.layers and any(self._stored):
            raise UsageError("--layers needs two models, and not stored outputs")

    def _pair_models(self, inputs: Any) -> list[Sequence[TensorInfo] | None]:
        """Pair the models' ports, find the cases, and return each side's outputs."""
        self._inputs, outputs = pair_ports(*self._workloads)
        self._warnings += self._inputs.warning, outputs.warning
        self._positions = outputs.positions
        if not any(self._stored):  # Stored outputs were made by one recipe, and no other will do.
            share_recipes(self._workloads[0], self._workloads[1], self._inputs)
        if inputs:
            cases, left_out = find_cases(inputs, self._inputs.a)
            self._cases = list(in_windows(cases, self._inputs.a))
            self._skipped = Skipped(left_out, is_alone=len(self._cases) == 1)
        else:
            first = self._options.seed or 0
            seeds = range(first, first + (self._options.random or _RANDOM_CASES))
            self._cases = [Case(f"random, seed {seed}", seed=seed) for seed in seeds]
            self._skipped = Skipped(is_alone=True)
        return [each.ports.outputs for each in self._workloads]

    def _match_stored(self, ports: list[Sequence[TensorInfo] | None]) -> list[Sequence[TensorInfo]]:
        for side, stored in enumerate(self._stored):
            if stored:
                self._cases = self._cases or stored.cases()
                stored.match(self._cases, like := ports[1 - side])
                names = [each.name for each in like or stored.infos]
                ports[side] = [x._replace(name=name) for x, name in zip(stored.infos, names)]
                self._warnings += stored.warnings
                self._positions = list(range(len(names)))
        return [each or () for each in ports]

    def files(self) -> list[Any]:
        """Return every file that the comparison reads."""
        stored = [side for side, is_so in zip(self._sides, self._stored) if is_so]
        models = [file for each in self._workloads for file in each.files()]
        inputs = [
            x for case in self._cases if case.given for x in files_of(case.given, self._inputs.a)
        ]
        return [*stored, *models, *inputs, *paths_in(self._meaning)]

    def run(self, progress: Progress) -> OutputComparison:
        self._spool, sides = Spool(), []
        self._kept: dict[int, tuple[list[slice], list[Input]]] = {}
        with contextlib.ExitStack() as held:

            @functools.lru_cache(1)
            def session_on(place: Place) -> rpc.Session:
                held.close()
                return held.enter_context(place.session(progress))

            for side, stored in enumerate(self._stored):
                if stored:
                    self._take(side, stored.infer(self._prepared(side)), progress)
                    sides.append(stored.side())
                    continue
                sides.append(self._run_model(side, session_on(self._places[side]), progress))
                if self._layers:
                    self._run_layers(side, self._layers, session_on(self._places[side]), progress)
        return self._result(*sides)

    def _make_feeder(self, loaded: Sequence[TensorInfo]) -> None:
        self._feeder = PairFeeder(self._workloads, self._inputs, loaded, self._pipes)

    def _prepared(
        self, side: int, cases: Sequence[Case] = (), ahead: bool = True
    ) -> Iterator[Prepared]:
        def load(case: Case) -> list[Input]:
            return self._feeder.inputs(side, case) if self._feeder else []

        return prepare(cases or self._cases, load, Skipped() if cases else self._skipped, ahead)

    def _run_model(self, side: int, session: rpc.Session, progress: Progress) -> Side:
        workload = self._workloads[side]
        model = workload.create(session.cpu(0))
        if not self._feeder:
            self._make_feeder(model.inputs)
        first = self._take(side, infer(model, self._prepared(side)), progress)
        return Side(
            workload.file.facts,
            session.board_name,
            model.placement.target if model.placement else "cpu",
            model.engine,
            workload.job.load.threads,
            input_facts(model.inputs, first.inputs),
            workload.recipe_of(first.inputs, self._heads[side]),
            builds_of(session),
        )

    def _take(self, side: int, runs: Iterator[Inference], progress: Progress) -> Inference:
        """Keep A's outputs, or hold B's against them. Return the first run."""
        first = None
        for each in runs:
            progress(f"Running {'AB'[side]}", each.position, len(self._cases))
            if not first:
                first = each
                self._recognise(side, each)
            if not side:
                frames = [
                    Input(x.values[:0].copy(), "", frame=x.frame) for x in each.inputs if x.frame
                ]
                self._kept[each.position] = list(map(self._spool.put_array, each.outputs)), frames
                continue
            spans, frames = self._kept.pop(each.position)
            ours = each._replace(inputs=frames, outputs=list(map(self._spool.get_array, spans)))
            for tally, array, other in zip(self._tallies, ours.outputs, self._positions):
                tally.add(each.case.name, array, each.outputs[other])
            if self._found:
                self._found.add(ours, each)
        assert first
        return first

    def _recognise(self, side: int, run: Inference) -> None:
        """Find a side's head. If it is in doubt, or the two sides differ, values are compared."""
        evidence = self._evidence_of(side, run.outputs, run.inputs)
        heads = _heads.fitting(evidence)
        if not heads and (self._limits.min_top1 or self._options.disagreements):
            heads = list(filter(None, [Classes.fit(evidence._replace(task=CLASSES))]))
        like_a = [x for x in heads if self._heads[0] and x.name == self._heads[0].name]
        self._heads[side] = heads[0] if len(heads) == 1 else next(iter(like_a), None)
        if not side:
            if isinstance(head := self._heads[0], Classes):
                self._tallies[head.outputs[0]].cuts = [0.0 if isinstance(head, Logit) else 0.5]
            elif any(isinstance(each, Logit) for each in heads):
                self._tallies[heads[0].outputs[0]].cuts = [0.5, 0.0]
            return
        a, b = (task_of(each) if each else None for each in self._heads)
        # Models find little in random values, so those are compared as they are.
        if a and b and type(a) is type(b) and (run.case.given or not a.measure or evidence.task):
            self._found = TaskTally(a, b, self.write)
        may_take_pictures = evidence.picture or not self._workloads  # Stored outputs do not say.
        for tally in self._tallies:
            tally.may_hold_boxes = bool(may_take_pictures and not self._found)

    def _run_layers(
        self, side: int, layers: LayerTally, session: rpc.Session, progress: Progress
    ) -> None:
        """A model of its own gives the inner tensors, since exposing one can undo a fusion."""
        model = self._workloads[side].create(session.cpu(0), layers.names(side))
        if not side:
            usable = [x for i, x in enumerate(self._cases) if i not in self._skipped.by_position]
            self._layer_cases = usable[:: -(-len(usable) // MAX_CASES)]
            self._layer_spans: dict[int, list[slice]] = {}
        positions = layers.positions(side)
        for each in infer(model, self._prepared(side, self._layer_cases)):
            progress(f"Layers of {'AB'[side]}", each.position, len(self._layer_cases))
            arrays = [each.outputs[position] for position in positions]
            if not side:
                self._layer_spans[each.position] = list(map(self._spool.put_array, arrays))
                continue
            for layer, span in enumerate(self._layer_spans.get(each.position, ())):
                layers.add(layer, self._spool.get_array(span), arrays[layer])

    def _evidence_of(
        self, side: int, arrays: Sequence[Any] = (), inputs: Sequence[Input] = ()
    ) -> Evidence:
        if self._workloads:
            return self._workloads[side].evidence(self._ports[side], arrays, inputs)
        labels = None if self._meaning.labels is None else read_labels(self._meaning.labels)
        return Evidence(self._ports[side], arrays, labels=labels, task=self._meaning.task)

    def _has_two_classes(self, output: int) -> bool:
        """Return whether an output of one number would be the probability of the second class."""
        evidence = self._evidence
        is_sigmoid = evidence.infos[output].name in evidence.metadata.sigmoids
        return bool(is_sigmoid or evidence.naming(output, 2) or evidence.task == CLASSES)

    def _result(self, a: Side, b: Side) -> OutputComparison:
        if a.model.name == b.model.name and self._workloads:
            paths = [each.file.source.name for each in self._workloads]
            for side, name in zip((a, b), distinct_names(paths)):
                side.model = replace(side.model, name=name)
        limits, quantised = self._limits, any(map(is_quantised, self._workloads))
        outputs = [tally.result(limits, quantised) for tally in self._tallies]
        if limits.min_top1 is not None and all(each.top1_agreement is None for each in outputs):
            raise ValueError("--min-top1 needs an output that is one row of class scores")
        found, failure, found_nothing = None, None, False
        if self._found and self._found.task.measure:
            found, failure, found_nothing = self._found.result(limits)
            for each in (outputs[i] for i in self._found.task.head.outputs if not limits.tolerance):
                each.tolerance, each.worst = None, [case for case in each.worst if case.fault]
        elif limits.min_agreement is not None:
            raise ValueError(
                "--min-agreement needs inputs in which to find boxes, masks or keypoints"
            )
        for position, each in enumerate(outputs):
            self._name_classes(position, each)
        failed = [failure, *(text for each in outputs for text in failures(each, limits))]
        failed += (each.failure_among_scores(limits, quantised) for each in self._tallies)
        warnings = [*self._warnings, *(self._feeder.warnings if self._feeder else ())]
        warnings += (tally.warning(limits) for tally in self._tallies)
        layers, worst_layer = self._layers.result() if self._layers else (None, None)
        result = OutputComparison(
            outcome="failed" if any(failed) else "passed",
            passed=not any(failed),
            a=a,
            b=b,
            inputs=len(self._cases) - len(self._skipped.by_position),
            skipped=self._skipped.reasons,
            outputs=outputs,
            found=found,
            layers=layers,
            worst_layer=worst_layer,
            failures=list(filter(None, failed)),
            warnings=list(filter(None, warnings)),
        )
        if result.skipped:
            text = self._skipped.summary(result.inputs)
            advice = "To pass without them, give --allow-skipped."
            _fall_short(result, "incomplete", text, advice, self._proof.allow_skipped)
        if found_nothing:
            text = (
                "Neither model found anything. For a decision, give pictures that have "
                "objects, or a --tolerance."
            )
            advice = "To pass without one, give --allow-undecided."
            _fall_short(result, "undecided", text, advice, self._proof.allow_undecided)
        return result

    def _name_classes(self, output: int, found: Difference) -> None:
        count = self._tallies[output].class_count
        naming = self._evidence.naming(output, count) if count else None
        if naming:
            for case in found.worst:
                case.labels = [naming.names.get(index) for index in case.top1 or ()] or None


def _fall_short(
    result: OutputComparison, outcome: str, text: str, advice: str, is_allowed: bool
) -> None:
    """Note that a comparison proved less than was asked. That fails it, unless it is allowed."""
    if is_allowed:
        result.warnings.append(text)
    else:
        result.failures.append(f"{text} {advice}")
    if result.outcome == "passed" and not (is_allowed and outcome == "incomplete"):
        result.outcome = outcome
    result.passed = not result.failures


def is_quantised(workload: Workload) -> bool:
    info = workload.file.info
    # Among these are DEQUANTIZE, QuantizeLinear and DynamicQuantizeLinear.
    inside = any("quantize" in name.lower() for name in info.operators)
    return inside or any(port.scale for port in (*info.inputs, *info.outputs))
