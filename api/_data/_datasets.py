"""Labelled sets as people keep them. A reader finds the samples, and opens none of them yet."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Optional, Union

import msgspec
import numpy as np

from packcall._arguments import integer
from packcall._data._archives import Archive
from packcall._data._folders import input_suffixes, walk
from packcall._data._images import open_image, upright
from packcall._data._labels import parse_yaml, read_labels
from packcall._data._preparation import Frame
from packcall._data._tables import read_table

if TYPE_CHECKING:
    from numpy.typing import NDArray

CLASSES, BOXES, MASKS = "classification", "detection", "segmentation"
IGNORED = 255  # A mask's mark for a pixel that has no class.

_ENOUGH_FILES = 20  # By which to find a listing's folder.
_SPLITS = "val", "valid", "validation", "test"


class Sample(NamedTuple):
    """A label is a class's name or id, a mask, or rows of a class, four corners and a crowd flag.

    One that must be read is a function, which takes the picture's `Frame`.
    """

    name: str
    value: Any
    label: Any


class Dataset(NamedTuple):
    name: str
    task: str | None  # None leaves it to the caller's metric.
    samples: Iterable[Sample]
    size: int | None
    classes: Mapping[int | str, str | None] = {}  # Each label that it knows of, and its name.
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()


def read_dataset(data: Any, label_column: str | int | None, limit: int | None) -> Dataset:
    dataset = _whole(data, label_column)
    return dataset if limit is None else _limited(dataset, integer("limit", limit, 1))


def digest_of(dataset: Dataset) -> str:
    """It covers what the samples and their labels hold, and not where they are."""
    digest = hashlib.sha256(repr(dataset.classes).encode())
    for _, value, label in dataset.samples:
        for part in value, label.args[0] if callable(label) else label:
            if isinstance(part, str) and part is not label:
                with contextlib.suppress(OSError):  # An evaluation names what it cannot read.
                    digest.update(Path(part).read_bytes())
            else:
                digest.update(part.tobytes() if hasattr(part, "tobytes") else repr(part).encode())
    return digest.hexdigest()


def _whole(data: Any, label_column: str | int | None) -> Dataset:
    if not isinstance(data, (str, os.PathLike)):
        return _from_pairs(data)
    path = Path(os.path.expanduser(data))
    path.stat()
    suffix = "" if path.is_dir() else path.suffix.lower()
    if suffix in (".csv", ".tsv", ".txt"):
        return _table(path, label_column)
    if label_column is not None:
        raise ValueError("--label-column applies only to a CSV file")
    readers = {"": _folder, ".npz": _archive, ".json": _coco, ".yaml": _yolo, ".yml": _yolo}
    if suffix not in readers or not (suffix or path.is_dir()):
        raise ValueError(
            f"{path} is not a data set. Give a folder of class folders, a CSV file, an .npz file, "
            "COCO's JSON, a YOLO set, or a folder with images/ and masks/."
        )
    return readers[suffix](path)


def _limited(dataset: Dataset, limit: int) -> Dataset:
    """Take samples evenly, since a set is often in the order of its classes."""
    if dataset.size is None:
        return dataset._replace(samples=itertools.islice(dataset.samples, limit))
    size, limit = dataset.size, min(limit, dataset.size)
    wanted = {position * size // limit for position in range(limit)}
    samples = (each for position, each in enumerate(dataset.samples) if position in wanted)
    return dataset._replace(samples=samples, size=limit)


def _from_pairs(pairs: Iterable[Any]) -> Dataset:
    def sample(position: int, pair: Any) -> Sample:
        if not (isinstance(pair, (tuple, list)) and len(pair) == 2):
            raise TypeError(f"a sample is a pair of an input and its label, not {pair!r:.80}")
        is_file = isinstance(pair[0], (str, os.PathLike))
        return Sample(os.fspath(pair[0]) if is_file else f"sample {position}", *pair)

    samples = itertools.starmap(sample, enumerate(pairs))
    if not (first := next(samples, None)):
        raise ValueError("the data set has no samples")
    shape = np.shape(first.label) if isinstance(first.label, np.ndarray) else None
    has_rows = isinstance(first.label, list) and not any(map(np.isscalar, first.label))
    task = BOXES if has_rows else MASKS if shape and len(shape) == 2 else CLASSES
    size = len(pairs) if isinstance(pairs, Sized) else None
    return Dataset("the given samples", task, itertools.chain([first], samples), size)


def _of_files(path: Path, task: str, samples: list[Sample], **more: Any) -> Dataset:
    if not samples:
        raise ValueError(f"{path} has no samples")
    if task == CLASSES:
        more["classes"] = dict.fromkeys(each.label for each in samples)
    return Dataset(str(path), task, samples, len(samples), **more)


def _files(folder: Path) -> list[str]:
    return [each for each in walk(str(folder)) if Path(each).suffix.lower() in input_suffixes()]


def _folder(path: Path) -> Dataset:
    inside = {each.name.lower(): each for each in path.iterdir()}
    if "images" in inside and "masks" in inside:
        return _with_masks(path, inside["images"], inside["masks"])
    if "data.yaml" in inside or ("images" in inside and "labels" in inside):
        return _yolo(inside.get("data.yaml", path))
    if "_annotations.coco.json" in inside:
        return _coco(inside["_annotations.coco.json"])
    found = [(each, Path(each).relative_to(path).parts) for each in walk(str(path))]
    usable = [x for x in found if len(x[1]) > 1 and Path(x[0]).suffix.lower() in input_suffixes()]
    if not usable:
        raise ValueError(f"{path} has no folder for each class, with its samples inside")
    if splits := sorted({x[0] for _, x in usable if len(x) > 2} & {"train", *_SPLITS}):
        raise ValueError(f"{path} holds several sets. Give one, such as {path / splits[-1]}.")
    others = sorted({each for each, _ in found} - {each for each, _ in usable})
    warnings = [f"{len(others)} files are no class's samples, such as {x}." for x in others[:1]]
    samples = [Sample(each, each, parts[0]) for each, parts in usable]
    return _of_files(path, CLASSES, samples, warnings=warnings)


def _table(path: Path, column: str | int | None) -> Dataset:
    table = read_table(path, column)
    folder = _folder_of(path, [file for _, file, _ in table.rows[:_ENOUGH_FILES]])
    samples = []
    for number, name, label in table.rows:
        missing = functools.partial(_refuse, f"line {number} of {path} gives it no label")
        samples.append(Sample(file := _located(folder, name), file, label or missing))
    dataset = _of_files(path, CLASSES, samples, notes=table.notes)
    return dataset._replace(classes={x: None for x in dataset.classes if not callable(x)})


def _refuse(why: str, frame: Frame | None) -> None:
    raise ValueError(why)


def _folder_of(listing: Path, files: Sequence[str]) -> Path:
    """Where the files that a listing names are: beside it, or in a usual folder near it."""
    here, split = listing.parent, listing.stem.rpartition("_")[2]
    near = (
        top / each for top in (here, here / "..") for each in ("images", split, f"images/{split}")
    )
    for folder in here, here / listing.stem, *near, here / "..", Path():
        if any(os.path.isfile(_located(folder, each)) for each in files):
            return folder
    raise ValueError(
        f"{listing} names files that are not beside it or in images/, such as {files[0]}"
    )


def _located(folder: Path, name: str) -> str:
    path = os.path.join(folder, name)
    return path if "\\" not in name or os.path.exists(path) else path.replace("\\", "/")


def _archive(path: Path) -> Dataset:
    archive = Archive(str(path))
    for keys in ("inputs", "labels"), ("x_test", "y_test"), ("x", "y"), ("images", "labels"):
        if set(keys) <= set(archive.arrays):
            break
    else:
        raise ValueError(
            f"{path} has the arrays {list(archive.arrays)}, and needs inputs and labels"
        )
    inputs, labels = (archive.arrays[key].shape for key in keys)
    if not inputs or inputs[:1] != labels[:1] or not inputs[0]:
        raise ValueError(f"{path} has inputs of shape {list(inputs)}, and labels of {list(labels)}")
    rows = enumerate(zip(*(archive.rows(key, inputs[0]) for key in keys)))
    if len(labels) > 2:
        samples = (Sample(f"{path}[{i}]", x, y.squeeze()) for i, (x, y) in rows)
        return Dataset(str(path), MASKS, samples, inputs[0])
    samples = (Sample(f"{path}[{i}]", x, y) for i, (x, y) in rows)
    classes = dict.fromkeys(map(class_of, archive.rows(keys[1], inputs[0])))
    return Dataset(str(path), CLASSES, samples, inputs[0], classes)


def class_of(label: Any) -> int | str:
    """A label may be a name, a whole number of any type, or a one-hot row."""
    if isinstance(label, (str, int)):
        return int(label) if isinstance(label, bool) else label
    array = np.asarray(label)
    if array.dtype.kind in "SU":
        return str(array.astype(str).item())
    value = array.argmax() if array.size > 1 else array.item()
    return int(value) if float(value).is_integer() else str(value)


class _Image(msgspec.Struct):
    id: Union[int, str]  # noqa: UP007  # msgspec evaluates these, on Python 3.9 too.
    file_name: str


class _Annotation(msgspec.Struct, gc=False):
    image_id: Union[int, str]  # noqa: UP007
    category_id: int
    bbox: tuple[float, float, float, float]
    iscrowd: int = 0


class _Category(msgspec.Struct):
    id: int
    name: Optional[str] = None  # noqa: UP045


class _Coco(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


def _coco(path: Path) -> Dataset:
    try:
        content = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
        coco = msgspec.json.decode(content, type=_Coco, strict=False)
    except msgspec.DecodeError as error:
        raise ValueError(f"{path} is not COCO's annotations of boxes: {error}") from None
    objects: dict[int | str, list[tuple[float, ...]]] = defaultdict(list)
    for each in coco.annotations:
        x, y, width, height = each.bbox
        objects[each.image_id].append((each.category_id, x, y, x + width, y + height, each.iscrowd))
    names = [each.file_name for each in coco.images]
    folder = _folder_of(path, names[:_ENOUGH_FILES]) if names else path
    files = (_located(folder, name) for name in names)
    samples = [Sample(file, file, objects[each.id]) for file, each in zip(files, coco.images)]
    classes = {each.id: each.name for each in coco.categories}
    return _of_files(path, BOXES, samples, classes=classes)


def _yolo(path: Path) -> Dataset:
    """The set's `val` part, or else its `test`, by its data.yaml or by its folders' names."""
    root, classes = (path, {}) if path.is_dir() else (path.parent, read_labels(path).by_own_index())
    places = [*(root / "images" / each for each in _SPLITS), root / "images"]
    if path.is_dir():
        listed = next(
            (x for x in (root / "classes.txt", root / "labels/classes.txt") if x.exists()), None
        )
        classes = read_labels(listed).by_own_index() if listed else {}
    else:
        settings = parse_yaml(path.read_text("utf-8-sig"))
        settings = settings if isinstance(settings, dict) else {}
        part = next((settings[each] for each in _SPLITS if settings.get(each)), None)
        if not isinstance(part, str):
            raise ValueError(f"{path} names no one folder or list of pictures as `val`")
        tops = root / str(settings.get("path") or ""), root
        # Roboflow writes ../valid/images for what is beside the file.
        places = [top / each for each in (part, part.removeprefix("../")) for top in tops]
    if not (place := next((each for each in places if each.exists()), None)):
        raise ValueError(f"{path} has its pictures in {places[0]}, which does not exist")
    if place.is_dir():
        files = _files(place)
    else:
        lines = filter(None, map(str.strip, place.read_text("utf-8-sig").splitlines()))
        files = [_located(place.parent, each) for each in lines]
    texts = list(map(_yolo_labels, files))
    if files and not (labelled := sum(map(os.path.exists, texts))):
        raise ValueError(f"no picture of {path} has its labels, such as {texts[0]}")
    samples = [Sample(x, x, functools.partial(_yolo_boxes, text)) for x, text in zip(files, texts)]
    notes = [f"The pictures are those of {place}."]
    if files and labelled < len(files):
        notes.append(f"{len(files) - labelled} pictures have no file of labels, and so no objects.")
    return _of_files(path, BOXES, samples, classes=classes, notes=notes)


def _yolo_labels(picture: str) -> str:
    """The last `images` among its folders becomes `labels`. Or else they are beside it."""
    folder, name = os.path.split(picture)
    beside = os.path.splitext(picture)[0] + ".txt"
    apart = os.path.join(
        "labels".join(folder.rsplit("images", 1)), os.path.splitext(name)[0] + ".txt"
    )
    return beside if os.path.exists(beside) and not os.path.exists(apart) else apart


def _yolo_boxes(path: str, frame: Frame) -> list[tuple[float, ...]]:
    """A line is a class and a box's centre and size, or a polygon, in fractions of the picture."""
    boxes = []
    for line in Path(path).read_text("utf-8-sig").splitlines() if os.path.exists(path) else ():
        if not line.strip():
            continue
        try:
            index, *numbers = map(float, line.split())
            points = np.reshape(numbers, (-1, 2))
            if len(points) < 2 or not np.abs(points).max() < 1.5:
                raise ValueError
        except ValueError:
            raise ValueError(
                f"{path} has {line[:60]!r}, not a class and a box in fractions"
            ) from None
        if len(points) == 2:
            points = np.array([points[0] - points[1] / 2, points[0] + points[1] / 2])
        points = points * (frame.width, frame.height)
        boxes.append((index, *points.min(axis=0), *points.max(axis=0), 0))
    return boxes


def _with_masks(path: Path, images: Path, masks: Path) -> Dataset:
    def stem(file: str, folder: Path) -> str:
        return os.path.splitext(os.path.relpath(file, folder))[0].removesuffix("_mask")

    by_stem = {stem(each, masks): each for each in _files(masks)}
    samples = []
    for each in _files(images):
        label: Callable[[Frame], Any] = functools.partial(_refuse, f"it has no mask in {masks}")
        if mask := by_stem.get(stem(each, images)):
            label = functools.partial(_mask, mask)
        samples.append(Sample(each, each, label))
    listed = next((x for x in (path / "classes.txt", path / "labels.txt") if x.exists()), None)
    classes = read_labels(listed).by_own_index() if listed else {}
    return _of_files(path, MASKS, samples, classes=classes)


def _mask(path: str, frame: Frame) -> NDArray[Any]:
    """A palette's indices, or grey levels, are the classes."""
    if path.lower().endswith(".npy"):
        return np.load(path).squeeze()  # type: ignore[no-any-return]
    with open_image(path) as image:
        mask = np.asarray(upright(image))
    if mask.ndim == 3 and (mask[..., :3] != mask[..., :1]).any() and mask.shape[2] > 2:
        raise ValueError(f"its mask {path} has colours, and not a class's index at each pixel")
    return mask[..., 0] if mask.ndim == 3 else mask
