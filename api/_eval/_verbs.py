"""`evaluate` and `recipe`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from packcall import _heads, _options
from packcall._arguments import Progress, StrPath, UsageError, flag, quiet
from packcall._data._archives import OutputWriter
from packcall._data._folders import Case
from packcall._eval._evaluator import Evaluator
from packcall._eval._gate import check_minimums, judge
from packcall._eval._tallies import Hooks
from packcall._files import saving
from packcall._heads._head import Head
from packcall._inference import Prepared, infer
from packcall._job import Job, Workload
from packcall._options import Evaluating, OtherInputs, Proof, SavingRecipe
from packcall._options._declaring import changed, check_files, parse, takes
from packcall._places import builds_of, place_of
from packcall._recipe import _file
from packcall._report import save_report
from packcall._tasks import metrics_of
from packcall.results._document import Recipe
from packcall.results._findings import Evaluation, SavedRecipe
from packcall.runtime import Model, Outputs

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from packcall._options.keywords import EvaluateKeywords, RecipeKeywords


@takes(_options.EVALUATE)
def evaluate(
    model: StrPath | bytes,
    data: StrPath | Iterable[tuple[Any, Any]],
    *,
    preprocess: Callable[[Any], Any] | None = None,
    decode: Callable[[Outputs], Any] | None = None,
    metric: Callable[[list[Any], list[Any]], float | Mapping[str, float]] | None = None,
    progress: Progress | None = None,
    **keywords: Unpack[EvaluateKeywords],
) -> Evaluation:
    """Run a labelled set, and return each metric with its interval, and where the model errs.

    Args:
        data: A set in any layout that `packcall eval` reads. Or any iterable of pairs of an input
            and its label, which is a class, a mask, or a list of (class, left, top, right, bottom)
            in pixels.
        preprocess: A function that turns a sample's file or value into what `run` takes.
        decode: A function that turns a run's outputs into a prediction. For a classifier, that is
            its scores or its class. For a segmenter, it is a grid of classes or scores that covers
            the input. For a detector, it is rows of (class, left, top, right, bottom, score), or a
            dict of `boxes`, `classes`, `scores` and any of `masks`, `keypoints` and `corners`.
            Coordinates are in the input's pixels, or in fractions of its size.
        metric: A function of all the predictions and labels, which returns a number or a dict of
            numbers. Without `decode`, a prediction is the output, dequantised and without its batch
            axis.
    """
    options, proof = parse(Evaluating, keywords), parse(Proof, keywords)
    place, progress = place_of(keywords), progress or quiet
    workload = Workload(Job.of(model, parse(OtherInputs, keywords).input, keywords, place))
    evaluator = Evaluator(workload, data, Hooks(preprocess, decode, metric))
    check_minimums(options.min, None if metric else metrics_of(evaluator.dataset))
    check_files(options, evaluator.files)
    with place.session(progress) as session:
        loaded = workload.create(session.cpu(0))
        writer = OutputWriter(loaded.outputs) if options.save_predictions else None
        result = evaluator.run(session, loaded, progress, writer)
    check_minimums(options.min, list(result.metrics))
    judge(result, options.min, proof)
    if writer and options.save_predictions:
        with saving(result, options.save_predictions):
            writer.save(options.save_predictions, stacked=True)
    return save_report(result, options)


@takes(_options.RECIPE)
def recipe(
    model: StrPath | bytes,
    *,
    progress: Progress | None = None,
    **keywords: Unpack[RecipeKeywords],
) -> SavedRecipe:
    """Find out how a model's pictures are prepared and its outputs are read.

    With `data`, any unknown part is found by trial. The recipe is saved beside the model, where
    every later command finds it.
    """
    options, place, progress = parse(SavingRecipe, keywords), place_of(keywords), progress or quiet
    workload = Workload(
        Job.of(model, parse(OtherInputs, keywords).input, keywords, place)
    ).checked()
    if not workload.recipes:
        raise ValueError(f"{workload.file.facts.name} takes no picture, so it has no recipe")
    data, path = workload.job.scoring.data, workload.file.path
    for name in () if data else changed(workload.job.scoring):
        raise UsageError(f"{flag(name)} applies only with --data")
    evaluator = Evaluator(workload, data) if data else None
    if data and path and not options.output:
        options = dataclasses.replace(options, output=_file.path_for(path))
    own = _file.beside(path)  # What that file states is kept in the new one.
    check_files(options, lambda: (x for x in (evaluator or workload).files() if x not in own))
    with place.session(progress) as session:
        loaded = workload.create(session.cpu(0))
        if evaluator:
            evaluator.settle(loaded, progress)
        found, head = (evaluator.recipe, evaluator.head) if evaluator else _stated(workload, loaded)
        builds = builds_of(session)
    if not found:
        raise ValueError(f"the samples of {data} are not pictures, so they show no recipe")
    result = SavedRecipe(
        model=workload.file.facts,
        builds=builds,
        recipe=found,
        labels=_file.labels_of(head),
        trial=evaluator.attempts if evaluator else [],
        file=None,
        warnings=workload.statements.warnings,
    )
    if options.output:
        with saving(result, options.output):
            _file.write(options.output, found, result.labels, result.model.sha256)
        result.file = str(options.output)
    return result


def _stated(workload: Workload, model: Model) -> tuple[Recipe | None, Head | None]:
    """Settle a recipe without data. A run on a picture of noise shows the outputs."""
    from PIL import Image

    picture = Image.effect_noise((64, 64), 64)
    given = [picture if each.name in workload.recipes else "zeros" for each in model.inputs]
    (run,) = infer(model, [Prepared(0, Case(""), workload.feeder(model.inputs).load(given))])
    head = _heads.only(workload.evidence(model.outputs, run.outputs, run.inputs))
    return workload.recipe_of(run.inputs, head), head
