"""Readers of sets whose labels are objects: COCO's JSON, YOLO's text, and Pascal VOC's XML."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Optional, TypedDict, Union
from xml.etree import ElementTree

import msgspec

from packcall._arguments import as_list
from packcall._data._documents import parse_document
from packcall._data._folders import is_picture, locate, samples_among, walk
from packcall._data._labels import read_labels
from packcall._data._objects import Annotation, Annotations
from packcall._data._samples import (
    OBJECTS,
    SPLITS,
    Dataset,
    Sample,
    faulty,
    listed_in,
    names_near,
    of_files,
    one_split,
)
from packcall._files import read_text

YAML_NAMES = "data.yaml", "dataset.yaml", "data.yml"
_NAME_FILES = *YAML_NAMES, "classes.txt", "labels/classes.txt", "*.names", "*.labels"
_PICTURE_FOLDERS = "images", "JPEGImages"
_YOLO_LINE = re.compile(r"\s*\d+(\.0*)?(\s+[-+.\deE]+){4,}\s*")
_FRACTIONS = 1.5  # A box may reach a little beyond its picture.
_OVERHANG = 0.02  # Few reach further than this.

_Id = Union[int, str]


def _of_objects(path: Path, samples: list[Sample], **more: Any) -> Dataset:
    """A set has corners, or masks, only if all its objects do. Some may lack keypoints."""
    objects = [x for each in samples if not callable(each.label) for x in each.label.objects]
    have = Counter(shape for each in objects for shape in each.shapes)
    for shape in "corners", "masks":
        if have[shape] < sum(not each.is_crowd for each in objects):
            del have[shape]
    uses = Counter(each.label for each in objects)
    more["classes"] = more.get("classes") or dict.fromkeys(uses)
    return of_files(path, OBJECTS, samples, uses=uses, shapes=frozenset(have), **more)


# msgspec evaluates these annotations, on Python 3.9 too.
class _CocoImage(msgspec.Struct):
    id: _Id
    file_name: str
    width: Optional[float] = None  # noqa: UP045
    height: Optional[float] = None  # noqa: UP045


class _Runs(TypedDict):
    size: tuple[int, int]
    counts: Union[str, list[int]]  # noqa: UP007


class _CocoAnnotation(msgspec.Struct, gc=False):
    image_id: _Id
    category_id: int
    bbox: tuple[float, float, float, float]
    iscrowd: Union[bool, int, None] = False  # noqa: UP007
    area: Optional[float] = None  # noqa: UP045
    segmentation: Union[list[list[float]], _Runs, None] = None  # noqa: UP007
    keypoints: Optional[list[float]] = None  # noqa: UP045


class _CocoCategory(msgspec.Struct):
    id: int
    name: Optional[str] = None  # noqa: UP045


class _Coco(msgspec.Struct):
    images: list[_CocoImage]
    annotations: list[_CocoAnnotation]
    categories: list[_CocoCategory]


def read_coco(path: Path) -> Dataset:
    try:  # Unlike msgspec's, Python's parser takes the NaN that Python writes.
        coco = msgspec.convert(json.loads(read_text(path)), _Coco, strict=False)
    except (msgspec.ValidationError, json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not COCO's annotations of objects: {error}") from None
    objects: dict[str, list[Annotation]] = defaultdict(list)
    for each in coco.annotations:
        (x, y, width, height), flat = each.bbox, each.keypoints or []
        points = list(zip(flat[::3], flat[1::3], flat[2::3]))
        box, is_crowd = (x, y, x + width, y + height), bool(each.iscrowd)
        found = Annotation(each.category_id, box, each.segmentation, points, each.area, is_crowd)
        objects[str(each.image_id)].append(found)
    if coco.annotations and all(max(each.bbox) <= 1 for each in coco.annotations):
        raise ValueError(f"{path} has its boxes in fractions, and COCO's are in pixels")
    ids = Counter(str(each.id) for each in coco.images)
    for repeated in (each for each in ids if ids[each] > 1):
        raise ValueError(f"{path} has two images with the id {repeated}")
    samples = []
    for file, image in zip(locate(path, [each.file_name for each in coco.images]), coco.images):
        size = (image.width, image.height) if image.width and image.height else None
        samples.append(Sample(file, file, Annotations(objects.pop(str(image.id), []), size)))
    return _of_objects(
        path,
        samples,
        classes={each.id: each.name for each in coco.categories},
        files=[str(path)],
        left_out=[
            f"{path} has objects in image {each}, which it does not list" for each in objects
        ],
    )


def read_yolo_yaml(path: Path) -> Dataset:
    """Read the `val` part of a set, or else its `test`. Each is a folder, a list, or several."""
    settings = parse_document(read_text(path), str(path))
    settings = settings if isinstance(settings, dict) else {}
    named = (as_list(settings[x]) for x in SPLITS if settings.get(x) not in (None, "", "null", []))
    parts = next(named, [])
    if not (parts and all(isinstance(each, str) for each in parts)):
        raise ValueError(f"{path} names no folder or list of pictures as `val`")
    places = [_yolo_place(path, str(settings.get("path") or ""), each) for each in parts]
    pictures, left_out, files = [], [], [str(path)]
    for place in places:
        if place.is_dir():
            found, unread = samples_among(list(walk(place)))
            pictures += found
            left_out += unread + _unpaired(found)
        else:
            pictures += locate(
                place, [*filter(None, map(str.strip, read_text(place).splitlines()))]
            )
            files.append(str(place))
    classes = read_labels(path).by_own_index() if "names" in settings else {}
    notes = [f"The pictures are those of {' and '.join(map(str, places))}."]
    keypoints = _keypoint_shape(path, settings)
    return _yolo(path, pictures, keypoints, classes, files, left_out, notes)


def _yolo_place(path: Path, top: str, part: str) -> Path:
    """Find a part of a set whose file may have been written elsewhere, by the end of its path."""
    top, part = (each.strip().replace("\\", "/") for each in (top, part))
    steps = Path(part).parts
    # Roboflow, for one, writes ../valid/images for what is beside the file.
    ends = (path.parent.joinpath(*steps[i:]) for i in range(len(steps)))
    for place in (first := path.parent / top / part), path.parent / part, *ends:
        is_vague = len(steps) > 1 and place == path.parent / steps[-1] and place.name == "images"
        if place.exists() and not is_vague:
            return place
    raise ValueError(f"{path} has its pictures in {first}, which does not exist")


def _keypoint_shape(path: Path, settings: Any) -> tuple[int, int] | None:
    if not (isinstance(settings, dict) and (written := settings.get("kpt_shape"))):
        return None
    with contextlib.suppress(ValueError, TypeError):
        count, values = map(int, written)
        if count > 0 and values in (2, 3):
            return count, values
    raise ValueError(f"{path}: kpt_shape must be a count of keypoints, and then 2 or 3")


def has_yolo_labels(pictures: Iterable[str]) -> bool:
    """Return whether the first picture whose text file has anything in it has an object there."""
    for each in filter(os.path.isfile, map(_yolo_labels, pictures)):
        with contextlib.suppress(ValueError):
            if text := read_text(each).strip():
                return bool(_YOLO_LINE.fullmatch(text.splitlines()[0]))
    return False


def read_yolo_folder(path: Path, found: Sequence[str]) -> Dataset:
    """Read a set that has images/ and labels/, or each picture beside its labels as Darknet's."""
    found, notes = one_split(path, found)
    pictures, left_out = samples_among(found)
    classes, files = names_near(path, _NAME_FILES)
    is_yaml = files and files[0].endswith(YAML_NAMES)
    settings = parse_document(read_text(files[0]), files[0]) if is_yaml else None
    keypoints = _keypoint_shape(path, settings)
    return _yolo(path, pictures, keypoints, classes, files, left_out + _unpaired(pictures), notes)


def _yolo(
    path: Path,
    pictures: Sequence[str],
    keypoints: tuple[int, int] | None,
    classes: Mapping[int, str],
    files: list[str],
    left_out: list[str],
    notes: list[str],
) -> Dataset:
    samples, repeats, texts = [], 0, list(map(_yolo_labels, pictures))
    for picture, file in zip(pictures, texts):
        try:
            text = read_text(file) if os.path.exists(file) else ""
            lines = [" ".join(each.split()) for each in text.splitlines() if each.strip()]
            objects = [_yolo_object(file, each, keypoints) for each in dict.fromkeys(lines)]
        except (ValueError, OSError) as error:
            samples.append(Sample(picture, picture, faulty(str(error))))
        else:
            samples.append(Sample(picture, picture, Annotations(objects, (1, 1))))
            repeats += len(lines) - len(objects)
    boxes = [x.box for each in samples if not callable(each.label) for x in each.label.objects]
    if 5 * sum(min(x) < -_OVERHANG or max(x) > 1 + _OVERHANG for x in boxes) > max(len(boxes), 5):
        raise ValueError(
            f"many boxes of {path} lie outside their pictures, so its lines are not a class, a "
            "centre and a size. Any confidence must come after those."
        )
    labelled = list(filter(os.path.exists, texts))
    if pictures and not labelled:
        raise ValueError(f"no picture of {path} has its labels, such as {texts[0]}")
    if unlabelled := len(pictures) - len(labelled):
        notes.append(f"{unlabelled} pictures have no file of labels, and so no objects.")
    if repeats:
        notes.append(f"{repeats} repeated lines of labels were dropped, as YOLO's own tools do.")
    files += labelled
    return _of_objects(path, samples, classes=classes, files=files, left_out=left_out, notes=notes)


def _yolo_labels(picture: str) -> str:
    """The last folder that is called `images` becomes `labels`. Or else they are beside it."""
    beside = os.path.splitext(picture)[0] + ".txt"
    parts = os.path.abspath(beside).split(os.sep)
    last = max((i for i, each in enumerate(parts) if each in _PICTURE_FOLDERS), default=None)
    if last is None:
        return beside
    apart = os.sep.join([*parts[:last], "labels", *parts[last + 1 :]])
    apart = apart if os.path.isabs(picture) else os.path.relpath(apart)
    return beside if os.path.exists(beside) and not os.path.exists(apart) else apart


def _unpaired(pictures: Sequence[str]) -> list[str]:
    """Say which files of objects, in the folders of these pictures' labels, have no picture."""
    paired = set(map(_yolo_labels, pictures))
    folders = {Path(each).parent for each in paired}
    others = sorted({str(x) for folder in folders for x in folder.glob("[!.]*.txt")} - paired)
    return [f"{x}: its picture is missing" for x in others if has_yolo_labels([x])]


def _yolo_object(file: str, line: str, keypoints: tuple[int, int] | None) -> Annotation:
    """Read a class and then a box, a box and keypoints, or a polygon. A confidence may follow."""
    with contextlib.suppress(ValueError):
        label, *numbers = map(float, line.split())
        if not keypoints and len(numbers) % 3 == 1 and {0, 1, 2} >= {*numbers[6::3]} >= {2}:
            keypoints = len(numbers) // 3 - 1, 3  # No polygon has a 2 at every third place.
        length = 4 + keypoints[0] * keypoints[1] if keypoints else len(numbers) // 2 * 2
        is_tracked = length == 6 and not keypoints and line.split()[-1].isdigit()  # It has an id.
        if label.is_integer() and not is_tracked and 4 <= length <= len(numbers) <= length + 1:
            found = _yolo_shapes(int(label), numbers[:length], keypoints)
            if all(abs(each) < _FRACTIONS for each in found.box):
                return found
    raise ValueError(f"{file} has {line[:60]!r}, not a class and a box in fractions")


def _yolo_shapes(label: int, numbers: list[float], keypoints: tuple[int, int] | None) -> Annotation:
    if len(numbers) > 4 and not keypoints:
        xs, ys = numbers[::2], numbers[1::2]
        return Annotation(label, (min(xs), min(ys), max(xs), max(ys)), [numbers])
    x, y, width, height, *rest = numbers
    box = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    step = keypoints[1] if keypoints else 3
    visible = rest[2::3] if step == 3 else [min(each) >= 0 for each in zip(rest[::2], rest[1::2])]
    return Annotation(label, box, keypoints=list(zip(rest[::step], rest[1::step], visible)))


def read_voc(path: Path, found: Sequence[str]) -> Dataset:
    """Read a set with an XML file for each picture. A list in ImageSets/Main says which to use."""
    lists = [x for split in SPLITS if (x := path / "ImageSets/Main" / f"{split}.txt").exists()][:1]
    missing: list[str] = []
    if lists:
        found, missing = listed_in(lists[0], found)
        notes = [f"The pictures are those of {lists[0]}."]
    else:
        found, notes = one_split(path, found)
    pictures: dict[str, list[str]] = defaultdict(list)
    for each in found:
        if is_picture(each) and "Segmentation" not in os.path.relpath(each, path):
            pictures[Path(each).stem].append(each)
    files = [each for each in found if each.lower().endswith(".xml")]
    samples, left_out = [], samples_among(found)[1] + missing
    for file in files:
        alike = pictures[Path(file).stem]
        if len(alike) > 1:
            alike = [x for x in alike if Path(x).parent == Path(file).parent]
        if alike:
            samples.append(Sample(alike[0], alike[0], _voc_objects(file)))
        else:
            left_out.append(f"{file}: no one picture has its name")
    used = {each.name for each in samples}
    left_out += (
        f"{x}: it has no XML file" for each in pictures.values() for x in each if x not in used
    )
    files += map(str, lists)
    return _of_objects(path, samples, files=files, left_out=left_out, notes=notes)


def _voc_objects(file: str) -> Any:
    try:
        root = ElementTree.fromstring(read_text(file))
        objects = [
            Annotation(
                each.findtext("name", "").strip(),
                [float(each.findtext(f"bndbox/{x}", "")) for x in ("xmin", "ymin", "xmax", "ymax")],
                is_difficult=each.findtext("difficult", "").strip() == "1",
            )
            for each in root.findall("object")
        ]
        width, height = (float(root.findtext(f"size/{x}") or 0) for x in ("width", "height"))
        if root.tag != "annotation":
            raise ValueError(f"its root is <{root.tag}>")
    except (ElementTree.ParseError, ValueError, OSError) as error:
        return faulty(f"{file} is not Pascal VOC's XML: {error}")
    return Annotations(objects, (width, height) if width and height else None)
