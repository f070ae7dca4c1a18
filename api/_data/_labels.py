"""Class names, from a label file.

A label file is UTF-8 with a class on each line: `label`, or an index and a label with a space, a
colon, a comma or a semicolon between them, as in a CSV file or a printed dict. Several things in it
can be read either way: whether a blank line, a comment or a first "background" is a class, and
whether a leading number is an index or part of the name. The model's number of classes settles them
all. A CSV file may have more columns, in any order, if its heading names them.

Training tools write class names as JSON or YAML instead: a list, or a table between indices and
names, alone or under a key such as `names`.
"""

from __future__ import annotations

import contextlib
import csv
import io
import json
import os
import re
from collections.abc import Iterator, Mapping
from itertools import dropwhile, product
from typing import IO, Any, NamedTuple

from packcall._data._documents import parse_document
from packcall.runtime._model._metadata import MAX_TEXT_BYTES, Metadata

#: The ids of COCO's 80 classes, among the 91 that its annotations count to.
COCO_IDS = [i for i in range(1, 91) if i not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]

_INDEXED = re.compile(r'\{?"?([0-9]{1,9})(?:\.0)?"?(?: ?[:,;] ?| )(.*)')
_QUOTED = re.compile(r"""(["'])(.*)\1\}?""")
BACKGROUND = re.compile(r"\?+|_*(background|unlabell?ed)_*", re.IGNORECASE)
_INDEX_HEADINGS = "index", "id", "class_id"
_LABEL_HEADINGS = "display_name", "name", "class_name", "label"
_MAX_TITLE_LINES = 20
_NAMES_KEYS = (
    *("names", "id2label", "class_names", "classes", "labels", "categories", "label2id"),
    *("class_indices", "class_to_idx"),
)
_STRUCTURED = re.compile(rf"\A\s*[\[{{]|^(?:{'|'.join(_NAMES_KEYS)}) ?:", re.MULTILINE)
_LABEL_MAP_ITEM = re.compile(r"^\s*item\s*:?\s*\{([^{}]*)", re.MULTILINE)
_LABEL_MAP_FIELD = re.compile(r"""(\w+)\s*:\s*(?:"([^"]*)"|'([^']*)'|(\d+))""")


class Naming(NamedTuple):
    """Labels by class index, and where they came from."""

    names: dict[int, str]
    source: str
    ids: Mapping[int, str] = {}  # Another name of each class, such as its WordNet id.


class _Line(NamedTuple):
    number: int
    text: str
    position: int | None  # Its leading number, if that may be an index.
    label: str  # What follows that number.

    @classmethod
    def parse(cls, number: int, text: str) -> _Line:
        text = " ".join(text.split())
        match = _INDEXED.fullmatch(text)
        if not match:
            return cls(number, text, None, text)
        label = match[2].rstrip(",; ")
        if quoted := _QUOTED.fullmatch(label):
            label = quoted[2].replace(quoted[1] * 2, quoted[1])
        return cls(number, text, int(match[1]), label)

    @property
    def is_comment(self) -> bool:
        return self.text.startswith("#")


class Labels:
    """The lines of one label file."""

    def __init__(self, source: str, stream: IO[bytes]) -> None:
        self.source = source
        text = _decode(source, stream)
        named = _structured(source, text)
        texts = ['{} "{}"'.format(index, name.replace('"', '""')) for index, name, _ in named]
        texts = texts or _two_columns(text.rstrip().split("\n"))
        self._is_structured = bool(named)
        self._ids = {index: id_ for index, _, id_ in named if id_}
        self._lines = [_Line.parse(number, text) for number, text in enumerate(texts, 1)]
        self._filled = [line for line in self._lines if line.text]
        if not self._filled:
            raise ValueError(f"{source}: the file has no labels in it")
        self._indexed = self._by_index()

    def __len__(self) -> int:
        return len(self._indexed or self._filled)

    def by_own_index(self) -> dict[int, str]:
        """Return the labels where no model says how many classes there are."""
        return self._indexed or _in_order(self._filled)

    def first(self, count: int) -> list[str]:
        return (list(self._indexed.values()) or [line.text for line in self._filled])[:count]

    def for_classes(self, count: int) -> Naming | None:
        """Read the lines as labels for `count` classes, if any reading fits."""
        indexed = self._indexed
        # Indices may have gaps, as COCO's do. The numbers in "2 fingers, 3 fingers" are names.
        distinct = len(set(indexed.values()))
        are_indices = self._is_structured or 3 * distinct > 2 * len(indexed)
        plausible = 2 * len(indexed) >= count and are_indices
        if plausible and max(indexed) == count - 1:
            return Naming(indexed, self.source, self._ids)
        if plausible and max(indexed) == count and BACKGROUND.fullmatch(indexed.get(0, "?")):
            shifted = {position - 1: label for position, label in indexed.items() if position}
            return Naming(shifted, f"{self.source}, which counts from 1")
        for lines, remark in self._readings():
            if len(lines) == count:
                return Naming(_in_order(lines), self.source + remark)
        return None

    def misfit(self, count: int) -> str:
        """Say how the labels fail to fit `count` classes."""
        indexed = self._indexed
        has = f"{len(self)} labels" + (f", with indices up to {max(indexed)}," if indexed else "")
        text = f"{self.source} has {has} for {count} classes, so the names would be wrong."
        if not indexed and len(self) == count - 1:
            return f"{text} If class 0 is the background, add a first line for it."
        if indexed and max(indexed) == count - 2:
            return f"{text} If class 0 is the background, add one to each index."
        return f"{text} Give the labels that the model was trained with."

    def _readings(self) -> Iterator[tuple[list[_Line], str]]:
        """Yield each choice of lines that may be the classes in order, and what to say of it."""
        yield self._filled, ""
        yield [line for line in self._filled if not line.is_comment], ""
        yield self._lines, ""
        first, *rest = self._filled
        if BACKGROUND.fullmatch(first.text) or first.text.lower() in _LABEL_HEADINGS:
            yield rest, f", without its first line ({first.text})"

    def _by_index(self) -> dict[int, str]:
        """Return the labels by their indices, or nothing if the file is not of that kind."""
        rows = [line for line in self._filled if line.text.strip(",;{} ") and not line.is_comment]
        positions = [line.position for line in rows if line.position is not None]
        all_indexed = len(set(positions)) == len(rows)
        # It takes an index of 0 to show that a few odd lines are not simply labels.
        mostly_indexed = 0 in positions and 2 * len(positions) > len(rows)
        if not (all_indexed or mostly_indexed):
            return {}
        names: dict[int, str] = {}
        for line in dropwhile(lambda line: line.position is None, rows):  # Skip any heading.
            if line.position is None or line.position in names:
                problem = "has no index" if line.position is None else "repeats an index"
                raise ValueError(
                    f"{self.source}: line {line.number}, {line.text[:40]!r}, {problem}. "
                    "Correct or remove it."
                )
            names[line.position] = line.label
        return names


class PackedLabels:
    """The files in a model that can be read as labels, by name."""

    def __init__(self, metadata: Metadata) -> None:
        self._tied = metadata.label_files
        self.files: dict[str, Labels] = {}
        for name, content in metadata.texts.items():
            with contextlib.suppress(ValueError):
                self.files[name] = Labels(f"{name} in the model", io.BytesIO(content))
        self.warnings = [
            f"The model's metadata names the labels {name}, which are missing or unreadable. "
            "The file may be cut short."
            for name in dict.fromkeys(self._tied.values())
            if name not in self.files
        ]

    def for_output(self, output: str) -> list[Labels]:
        """Return the file that is tied to an output or, if none is tied to any, all of them."""
        wanted = [self._tied.get(output)] if self._tied else self.files
        return [labels for name, labels in self.files.items() if name in wanted]


def read_labels(source: Any, called: str = "the given names") -> Labels:
    """Read a file, or the names themselves: a sequence, or a mapping by index."""
    if isinstance(source, (str, os.PathLike)):
        with open(source, "rb") as stream:
            return Labels(os.fspath(source), stream)
    return Labels(called, io.BytesIO(json.dumps(source).encode()))


def _structured(source: str, text: str) -> list[tuple[int, str, str]]:
    """Return the classes of JSON, YAML or a TensorFlow label map, if the text is one of those.

    Each is an index, a name, and any id.
    """
    is_named_so = source.lower().endswith((".json", ".yaml", ".yml"))
    document: Any = None
    if items := _LABEL_MAP_ITEM.findall(text):
        fields = (_LABEL_MAP_FIELD.findall(item) for item in items)
        document = [{key: "".join(value) for key, *value in each} for each in fields]
    elif is_named_so:
        document = parse_document(text, source)
    elif _STRUCTURED.search(text):
        with contextlib.suppress(ValueError):  # It is a list whose first name has a bracket.
            document = parse_document(text, source)
    if isinstance(document, dict):
        document = next((document[key] for key in _NAMES_KEYS if key in document), document)
    names = _names_in(document)
    if not names and (is_named_so or isinstance(document, (dict, list))):
        raise ValueError(
            f"{source}: found no class names in it. They should be a list, or a table by index, "
            "alone or under `names`."
        )
    return names


def _names_in(document: Any) -> list[tuple[int, str, str]]:
    if isinstance(document, list):
        pairs = [_named_item(position, item) for position, item in enumerate(document)]
    elif isinstance(document, dict):
        by_index = all(str(key).isdecimal() for key in document)
        pairs = [(key, value) if by_index else (value, key) for key, value in document.items()]
    else:
        return []
    # ImageNet's index gives each class as its WordNet id and its name.
    found = [(key, x[-1], x[0]) if x and isinstance(x, list) else (key, x, "") for key, x in pairs]
    are_plain = all(isinstance(part, (str, int)) for each in found for part in each)
    if not (are_plain and all(str(key).isdecimal() for key, _, _ in found)):
        return []
    return sorted((int(key), str(name), str(id_)) for key, name, id_ in found)


def _named_item(position: int, item: Any) -> tuple[Any, Any]:
    if not isinstance(item, dict):
        return position, item
    index = next((item[key] for key in _INDEX_HEADINGS if key in item), position)
    return index, next((item[key] for key in _LABEL_HEADINGS if key in item), None)


def _two_columns(texts: list[str]) -> list[str]:
    """Keep only the index and the label of a table whose heading says which those are."""
    for (above, text), separator in product(enumerate(texts[:_MAX_TITLE_LINES]), ",;\t"):
        heading = [re.sub("[ -]", "_", name.strip(' "')) for name in text.lower().split(separator)]
        index = next((heading.index(name) for name in _INDEX_HEADINGS if name in heading), None)
        label = next((heading.index(name) for name in _LABEL_HEADINGS if name in heading), None)
        if index is None or label is None or (index, len(heading)) == (0, 2):
            continue
        lines = (line[: csv.field_size_limit()] for line in texts[above + 1 :])
        rows = (next(csv.reader([line], delimiter=separator), []) for line in lines)
        pairs = [" ".join(row[index : index + 1] + row[label : label + 1]) for row in rows]
        if any(map(_INDEXED.fullmatch, pairs)):
            return [""] * (above + 1) + pairs  # Messages count the lines of the file.
    return texts


def _in_order(lines: list[_Line]) -> dict[int, str]:
    return {position: line.text for position, line in enumerate(lines) if line.text}


def _decode(source: str, stream: IO[bytes]) -> str:
    data = stream.read(MAX_TEXT_BYTES + 1)
    if len(data) > MAX_TEXT_BYTES:
        raise ValueError(f"{source}: a label file may be at most {MAX_TEXT_BYTES >> 20} MiB")
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        raise ValueError(f"{source}: it is not UTF-8 text. Save the labels as UTF-8.") from None
