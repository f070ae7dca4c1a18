"""Telling which layout a labelled set has, and reading those whose labels are classes.

A reader finds the samples, and opens none of them. To add a layout, write its reader and give it a
line in `_whole` or `_folder`.
"""

from __future__ import annotations

import contextlib
import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from packcall._arguments import AmbiguityError, is_path
from packcall._data import _annotations
from packcall._data._archives import Archive
from packcall._data._folders import is_picture, samples_among, walk
from packcall._data._masks import MaskFile, read_masks
from packcall._data._samples import (
    CLASSES,
    MASKS,
    OBJECTS,
    SPLITS,
    Dataset,
    Sample,
    Stream,
    class_of,
    of_files,
)
from packcall._data._tables import names_samples, read_table
from packcall._options import Scoring

_LAYOUTS = (
    "packcall reads a folder for each class, a CSV file of files and classes, an .npz file, COCO's "
    "JSON, a YOLO or Darknet set, Pascal VOC's XML, and a folder with images/ and masks/."
)
_IMAGE_FOLDERS = "images", "jpegimages", "img", "imgs"
_MASK_FOLDERS = "masks", "segmentationclass", "annotations", "labels"
# No class is called so. These are the parts of some other layout.
_PARTS = {*_IMAGE_FOLDERS, *_MASK_FOLDERS[1:], *SPLITS, "train", "gtfine", "leftimg8bit"}
_PAIRS = ("inputs", "labels"), ("x_test", "y_test"), ("x", "y"), ("images", "labels")


class NoLabelsError(ValueError):
    """A folder is in none of the layouts of labelled sets."""


class _Samples:
    """Samples that are read anew each time, so that they need not fit in memory."""

    def __init__(self, read: Callable[[], Iterator[Sample]]) -> None:
        self._read = read

    def __iter__(self) -> Iterator[Sample]:
        return self._read()


def read_dataset(data: Any, options: Scoring, task: str | None = None) -> Dataset:
    """Read a path, or pairs of an input and a label. `task` chooses if a set serves several."""
    dataset = (
        _whole(Path(os.path.expanduser(data)), options, task) if is_path(data) else _pairs(data)
    )
    return dataset if options.limit is None else evenly(dataset, options.limit)


def evenly(dataset: Dataset, limit: int) -> Dataset:
    """Take one sample at random from each stretch of a set, and the same ones every time.

    A set is often in the order of its classes, or goes through them in turn.
    """
    samples, size = dataset.samples, dataset.size
    if size is None:
        assert isinstance(samples, Stream)
        rest, left_out = iter(samples.last_pass()), list(dataset.left_out)

        def first() -> Iterator[Sample]:
            yield from itertools.islice(rest, limit)
            if next(rest, None):
                left_out.append(f"all but the first {limit} samples, as the data has no length")

        return dataset._replace(samples=Stream(first()), is_subset=True, left_out=left_out)
    if limit >= size:
        return dataset
    edges = np.arange(limit + 1) * size // limit
    wanted = set(np.random.default_rng(0).integers(edges[:-1], edges[1:]).tolist())
    chosen = _Samples(lambda: (x for position, x in enumerate(samples) if position in wanted))
    return dataset._replace(samples=chosen, size=limit, is_subset=True)


def files_of(dataset: Dataset) -> list[str]:
    """Return every file that scoring on a set reads."""
    files = list(dataset.files)
    for _, value, label in dataset.samples if dataset.has_files else ():
        files += [os.fspath(value)] if is_path(value) else []
        files += [label.path] if isinstance(label, MaskFile) else []
    return files


def digest_of(dataset: Dataset) -> str:
    """Return a digest of what a set's files hold, and of its classes. Moving it changes nothing."""
    digest = xxhash.xxh3_128(ascii((dataset.classes, len(dataset.left_out))).encode())
    if dataset.task == CLASSES and dataset.has_files:
        labels = [None if callable(each.label) else each.label for each in dataset.samples]
        digest.update(ascii(labels).encode())
    for path in filter(os.path.isfile, files_of(dataset)):
        # An evaluation names what it cannot read.
        with contextlib.suppress(OSError), open(path, "rb") as file:
            while chunk := file.read(1 << 20):
                digest.update(chunk)
            digest.update(b"%d" % file.tell())
    return digest.hexdigest()


def _whole(path: Path, options: Scoring, task: str | None) -> Dataset:
    path.stat()
    if path.is_dir():
        return _folder(path, options, task)
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv", ".txt"):
        return read_table(path, options.label_column)
    _refuse_column(options)
    readers = {
        ".npz": _archive,
        ".json": _annotations.read_coco,
        **dict.fromkeys((".yaml", ".yml"), _annotations.read_yolo_yaml),
    }
    if suffix not in readers:
        raise ValueError(f"{path} is not a data set. {_LAYOUTS}")
    return readers[suffix](path)


def _refuse_column(options: Scoring) -> None:
    if options.label_column is not None:
        raise ValueError("--label-column applies only to a CSV file")


def _folder(path: Path, options: Scoring, task: str | None) -> Dataset:
    """Labels that are written down come before the names of folders, which any layout has."""
    inside = {each.name.lower(): each for each in path.iterdir()}
    for name in filter(inside.__contains__, (*_annotations.YAML_NAMES, "_classes.csv")):
        return _whole(inside[name], options, task)
    if (table := inside.get("labels.csv")) and options.label_column is not None:
        return read_table(table, options.label_column)
    _refuse_column(options)
    files = list(walk(path))
    pictures = list(filter(is_picture, files))
    described = {Path(each).stem for each in files if each.lower().endswith(".xml")}
    has_voc = bool(described) and any(Path(each).stem in described for each in pictures)
    images = next((inside[each] for each in _IMAGE_FOLDERS if each in inside), None)
    for masks in (inside[each] for each in _MASK_FOLDERS if images and each in inside):
        has_masks = any(Path(each).is_relative_to(masks) for each in samples_among(files)[0])
        if images and has_masks and (task == MASKS or not has_voc):
            return read_masks(path, images, masks)
    if _annotations.has_yolo_labels(pictures):
        return _annotations.read_yolo_folder(path, files)
    if has_voc:
        return _annotations.read_voc(path, files)
    listings = [x for x in files if len(_steps_from(path, x)) < 3 and _is_coco(x)]
    if len(listings) > 1:
        raise ValueError(f"{path} holds several sets. Give one, such as {listings[-1]}.")
    if listings:
        return _annotations.read_coco(Path(listings[0]))
    if table and names_samples(table, files):  # It might instead list only the classes.
        return read_table(table, None)
    return _class_folders(path, files)


def _steps_from(top: Path, file: str) -> list[str]:
    """Split the path to a file that `walk` found. A `Path` for each would take far longer."""
    return file.removeprefix(os.path.join(top, "")).split(os.sep)


def _is_coco(file: str) -> bool:
    is_json = file.lower().endswith(".json") and os.path.isfile(file)
    return is_json and b'"category_id"' in Path(file).read_bytes()


def _class_folders(path: Path, files: Sequence[str]) -> Dataset:
    parts = {each: _steps_from(path, each) for each in files}
    usable, left_out = samples_among([each for each in files if len(parts[each]) > 1])
    tops = {parts[each][0] for each in usable}
    nested = {parts[each][0] for each in usable if len(parts[each]) > 2}
    if splits := sorted(nested & {"train", *SPLITS}):
        raise ValueError(f"{path} holds several sets. Give one, such as {path / splits[-1]}.")
    if all(each.lower() in _PARTS for each in tops):
        kinds = Counter(Path(each).suffix.lower() or "other" for each in files).most_common(3)
        found = [f"{top}/" for top in sorted({x[0] for x in parts.values() if len(x) > 1})[:5]]
        found += (f"{count} {suffix} files" for suffix, count in kinds)
        raise NoLabelsError(
            f"{path} has {', '.join(found) or 'nothing'}, which is no layout with labels. "
            f"{_LAYOUTS}"
        )
    loose = samples_among([each for each in files if len(parts[each]) == 1])[0]
    left_out += (f"{each}: it is in no class's folder" for each in loose)
    samples = [Sample(each, each, parts[each][0]) for each in usable]
    return of_files(path, CLASSES, samples, left_out=left_out)


def _archive(path: Path) -> Dataset:
    """Read an array of inputs and one of labels. Each of several inputs has its own array."""
    archive = Archive(str(path))
    arrays = archive.arrays
    pair = next((each for each in _PAIRS if {*each} <= arrays.keys()), None)
    key = pair[1] if pair else next((x for x in ("labels", "label", "y") if x in arrays), "")
    if not key or len(arrays) < 2:
        raise ValueError(f"{path} has the arrays {list(arrays)}, and needs inputs and labels")
    shape = arrays[key].shape
    inputs = [x for x in arrays if x != key and arrays[x].shape[:1] == shape[:1]]
    if not (shape and shape[0] and inputs and (not pair or pair[0] in inputs)):
        other = arrays[pair[0] if pair else next(x for x in arrays if x != key)].shape
        raise ValueError(f"{path} has inputs of shape {list(other)}, and labels of {list(shape)}")

    def read() -> Iterator[Sample]:
        for i, (label, *rows) in enumerate(
            zip(*(archive.rows(x, shape[0]) for x in (key, *inputs)))
        ):
            value = Arrays(zip(inputs, rows)) if len(rows) > 1 else rows[0]
            yield Sample(f"{path}[{i}]", value, label.squeeze() if len(shape) > 2 else label)

    dataset = Dataset(str(path), MASKS, _Samples(read), shape[0], files=[str(path)])
    if len(shape) > 2:
        return dataset
    uses = _count_classes(archive.rows(key, shape[0]))
    return dataset._replace(task=CLASSES, classes=dict.fromkeys(uses), uses=uses)


class Arrays(dict[str, Any]):
    """One row of each array of an archive. The model takes those that are named as its inputs."""

    def only(self) -> Any:
        """Return the array for a model of one input, whose name is none of these."""
        for name in (first for first, _ in _PAIRS if first in self):
            return self[name]
        raise AmbiguityError(f"the data has the arrays {list(self)}. Call one of them `inputs`.")


def _count_classes(labels: Iterable[Any]) -> Counter[Any]:
    uses: Counter[Any] = Counter()
    for each in labels:
        with contextlib.suppress(ValueError, TypeError):  # Scoring names it, or a metric takes it.
            uses[class_of(each)] += 1
    return uses


def _pairs(pairs: Iterable[Any]) -> Dataset:
    def read() -> Iterator[Sample]:
        for position, pair in enumerate(pairs):
            if not (isinstance(pair, (tuple, list)) and len(pair) == 2):
                raise TypeError(f"a sample is a pair of an input and its label, not {pair!r:.80}")
            yield Sample(os.fspath(pair[0]) if is_path(pair[0]) else f"sample {position}", *pair)

    samples = read()
    if not (first := next(samples, None)):
        raise ValueError("the data set has no samples")
    has_rows = isinstance(first.label, list) and not any(map(np.isscalar, first.label))
    is_mask = isinstance(first.label, np.ndarray) and first.label.ndim == 2
    task = OBJECTS if has_rows else MASKS if is_mask else CLASSES
    if not isinstance(pairs, Sized):
        return Dataset("the given samples", task, Stream(itertools.chain([first], samples)), None)
    dataset = Dataset("the given samples", task, _Samples(read), len(pairs))
    if not isinstance(pairs, (list, tuple)):
        return dataset  # Going through it might load every sample.
    uses = _count_classes(each.label for each in read() if task == CLASSES)
    return dataset._replace(classes=dict.fromkeys(uses), uses=uses, has_files=True)
