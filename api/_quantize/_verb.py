"""`quantize`: what it checks first, and the files that it writes."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from packcall import _options, rpc
from packcall._arguments import (
    Notice,
    Progress,
    StrPath,
    UsageError,
    check_installed,
    is_path,
    quiet,
)
from packcall._compare._outputs import is_quantised
from packcall._data._datasets import NoLabelsError
from packcall._files import RECIPE, RESULTS, Format, Output, saving, sha256_of
from packcall._job import Job, Workload
from packcall._options import OtherInputs, Proof, Quantizing
from packcall._options._declaring import check_files, parse, paths_in, takes
from packcall._places import place_of
from packcall._quantize._agreement import Unlabelled
from packcall._quantize._quantisers import QUANTISERS, Quantiser
from packcall._quantize._samples import Labelled, Samples
from packcall._quantize._search import Search
from packcall._quantize._verdict import judge
from packcall._recipe import _file
from packcall._report import save_report
from packcall.results._quantization import Quantization
from packcall.runtime._atomic import replacing

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from packcall._options.keywords import QuantizeKeywords

_JOURNAL_SUFFIX = ".packcall-search.jsonl"


@takes(_options.QUANTIZE)
def quantize(
    model: StrPath,
    data: StrPath,
    *,
    progress: Progress | None = None,
    **keywords: Unpack[QuantizeKeywords],
) -> Quantization:
    """Quantise a float model, and write to `output` the fastest candidate within `max_loss`.

    Its recipe and labels are written beside it. If the result is false, nothing was written.

    Args:
        model: The path of an ONNX or TFLite model.
        data: A set in any layout that `packcall eval` reads, or a folder of unlabelled samples.
    """
    options, proof = parse(Quantizing, keywords), parse(Proof, keywords)
    place, progress = place_of(keywords), progress or quiet
    if not (is_path(model) and is_path(data)):
        raise TypeError("the model and the data are paths, so that a search can resume")
    job = Job.of(Path(model), parse(OtherInputs, keywords).input, keywords, place)
    if not (output := options.output):
        raise UsageError("give --output FILE, for the quantised model")
    workload = Workload(job)
    quantiser = _quantiser_for(workload, output)
    samples = _read_samples(workload.checked(), Path(os.path.expanduser(data)))
    journal = options.results or output.with_name(output.name + _JOURNAL_SUFFIX)
    outputs = [
        Output("--output", output, Format("a model", _file.marks_as_ours)),
        Output("--output", _file.path_for(output), RECIPE),
        Output("--results", journal, RESULTS),
    ]
    check_files(options, lambda: [*workload.files(), *samples.files(), *paths_in(place)], outputs)
    for note in samples.notes():  # A user who meant to give labels should not wait to learn this.
        progress(Notice(note), 0, 1)

    with tempfile.TemporaryDirectory(prefix="packcall-") as folder:
        search = Search(workload, quantiser, samples, Path(folder), progress)
        with _resumable(journal, bool(options.results), progress):
            search.start(place, journal)
            is_hopeless = search.original.evaluation.skipped and not proof.allow_skipped
            best = None if is_hopeless else search.run(options.max_loss)
            result = judge(search, samples, best, options.max_loss, proof)
            if best and result.passed:
                with saving(result, output), replacing(output) as draft:
                    shutil.copyfile(best.path, draft)
                    recipe = search.recipe, search.labels, sha256_of(draft)
                    _file.write(_file.path_for(output), *recipe, wrote_model=True)
                result.file = str(output)
    return save_report(result, options)


def _quantiser_for(workload: Workload, output: Path) -> Quantiser:
    """Return the quantiser for a model, or say why there is none."""
    file, name = workload.file, workload.file.facts.name
    advice = "Give the float32 model that it came from."
    if file.info.edge_tpu or is_quantised(workload):
        raise ValueError(f"{name} is quantised already. {advice}")
    if not (quantiser := QUANTISERS.get(file.format.name)):
        raise ValueError(f"{name} is {file.format.title}, which has no quantiser")
    if output.suffix.lower()[1:] in QUANTISERS.keys() - {file.format.name}:
        raise UsageError(f"--output {output}: {name} is {file.format.title}, and will stay one")
    if len(file.info.signatures) > 1:
        raise ValueError(f"{name} has several signatures, and a data set can calibrate only one")
    if (kind := next(iter(workload.graph("quantize").weights), "float32")) != "float32":
        raise ValueError(f"{name} is quantised already: most of its weights are {kind}. {advice}")
    check_installed(quantiser.module, f"Quantising {name}", quantiser.extra)
    return quantiser


def _read_samples(workload: Workload, data: Path) -> Samples:
    with contextlib.suppress(NoLabelsError):
        return Labelled(workload, data)
    return Unlabelled(workload, data)


@contextlib.contextmanager
def _resumable(journal: Path, is_users: bool, progress: Progress) -> Iterator[None]:
    """Remove a journal that the user did not ask for, unless the search was cut short.

    A command that is refused removes only a journal that it began.
    """
    is_kept = is_users or journal.exists()
    try:
        yield
        is_kept = is_users
    except (KeyboardInterrupt, rpc.RPCError, OSError):
        is_kept = True
        if journal.exists():
            progress(
                Notice(f"The results so far are in {journal}. The same command resumes."), 0, 1
            )
        raise
    finally:
        if not is_kept:
            journal.unlink(missing_ok=True)
