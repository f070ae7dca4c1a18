"""Which of a model's classes each label of a data set stands for.

The user's map comes first, then names, then numbers. A reading that only the predictions could
confirm is checked against them afterwards, and a better one is then named in a refusal.
"""

from __future__ import annotations

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from packcall._arguments import AmbiguityError
from packcall._data._documents import parse_document
from packcall._data._labels import BACKGROUND, COCO_IDS, Naming
from packcall._data._samples import MASKS, OBJECTS, Dataset, Label
from packcall._files import read_text
from packcall._options import Scoring
from packcall.rpc._text import listed
from packcall.runtime._steps import NO_CLASS

_CITYSCAPES = 7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33
_IMAGENET_WITH_BACKGROUND = 1001
_PAIR = re.compile(r"(.+?)\s*(?:->|[=:,;\t])\s*(.+)|(\S+) +(.+)")
_HOW = "Map the labels with --label-map, as in --label-map 7=0,26=car,0=ignore"


class ClassMap:
    """Pairs a set's labels with a model's `count` classes.

    Attributes:
        names: The data's name for each of the model's classes.
        notes: What was assumed.
        is_told: Whether the user gave an offset or a map, so that no numbering is guessed.
    """

    def __init__(
        self, dataset: Dataset, count: int, naming: Naming | None, options: Scoring
    ) -> None:
        self._dataset, self._count = dataset, count
        self._model_names = {
            i: x for i, x in (naming.names if naming else {}).items() if x != str(i)
        }
        self._lookup = _Lookup(self._model_names, naming.ids if naming else {})
        self.is_told = options.label_offset is not None or options.label_map is not None
        self._offset = options.label_offset or 0
        self._indices: dict[Label, int] = {}
        self._ids_are_indices = False
        self.notes: list[str] = []

        called = {key: name or str(key) for key, name in dataset.classes.items()}
        named = {key: name for key, name in called.items() if not _is_id(name)}
        has_only_ids = all(map(_is_id, called))
        if options.label_map is not None:
            self._by_map(_read_map(options.label_map), called)
        elif has_only_ids and (options.label_offset is not None or not self._is_named(called)):
            self._by_number(named)
        elif self._model_names:
            self._by_name(called)
        else:
            self._alphabetically(list(called))
        if self._offset:
            self.notes.append(f"{self._offset:+d} was added to each label.")
        for label in dataset.uses:
            self.index(label)
        found = ((self._find(key), name) for key, name in named.items())
        self.names = {index: name for index, name in found if index is not None}

    def index(self, label: Label) -> int | None:
        """Return a label's class: NO_CLASS if it is to be ignored, or None if it matches none."""
        found = self._find(label)
        if found is None or 0 <= found < self._count or self._is_ignored(label):
            return found
        if self._dataset.task == MASKS and found < 0:
            return NO_CLASS  # An offset of -1 says that 0 is void.
        advice = "If it counts from 1, give --label-offset -1. " if found == self._count else ""
        raise AmbiguityError(
            f"the model has classes 0 to {self._count - 1}, and the data has the label {label}. "
            f"{advice}{_HOW}."
        )

    def has_rule_for(self, label: Label) -> bool:
        return label in self._indices

    def check_against(self, pairs: Counter[tuple[int, int]]) -> None:
        """Refuse if another numbering fits far better. `pairs` counts truths with what was said."""
        if self.is_told or not self._ids_are_indices or not (total := sum(pairs.values())):
            return
        right = sum(times for (truth, said), times in pairs.items() if truth == said) / total
        for advice, renumber in self._rivals():
            hits = {x: times for x, times in pairs.items() if renumber(x[0]) == x[1]}
            share, moved = sum(hits.values()) / total, sum(x[0] != x[1] for x in hits)
            # Two classes must bear it out, as a model that swaps two classes fits a shift by half.
            if moved > 1 and 1 - share < 0.7 * (1 - right) and share > 1.5 * right:
                raise AmbiguityError(
                    f"the labels are evidently numbered otherwise than the model's classes: "
                    f"{right:.0%} agree, and {share:.0%} would {advice}. To score them as they "
                    f"are, give --label-offset {self._offset}."
                )

    def _rivals(self) -> Iterator[tuple[str, Callable[[int], int | None]]]:
        for shift in 1, -1:
            yield f"with --label-offset {self._offset + shift}", shift.__add__
        if self._dataset.task == OBJECTS:
            advice = "in COCO's other numbering. Give the model's names with --labels"
            for first in 0, 1:
                spaced = {i: id_ - first for i, id_ in enumerate(COCO_IDS)}
                yield advice, spaced.get
                yield advice, {id_: i for i, id_ in spaced.items()}.get
        ordered = sorted(self._dataset.classes, key=str)
        advice = "in alphabetical order. Give that order in a file of --labels"
        yield advice, {self._find(label): i for i, label in enumerate(ordered)}.get

    def _find(self, label: Label) -> int | None:
        if (found := self._indices.get(label)) is None and _is_id(label):
            found = self._indices.get(int(label), int(label) if self._ids_are_indices else None)
        elif found is None and label not in self._dataset.classes:
            found = self._lookup.find(str(label))
        return found if found is None or self._is_ignored(label) else found + self._offset

    def _is_ignored(self, label: Label) -> bool:
        return self._indices.get(int(label) if _is_id(label) else label) == NO_CLASS

    def _is_named(self, called: Mapping[Label, str]) -> bool:
        """Return whether a set that has ids also has names that the model knows.

        Names that are numbers count only if all are known, as with folders for the digits.
        """
        known = [name for name in called.values() if self._lookup.matches(name)]
        return any(not _is_id(name) for name in known) or (
            bool(known) and len(known) == len(called)
        )

    def _by_name(self, called: Mapping[Label, str]) -> None:
        if not any(map(self._lookup.matches, called.values())):
            raise self._unknown_names(called, "Give names that do with --labels")
        # Lists in one order may spell a few names otherwise, as with aeroplane and airplane, or
        # repeat a name.
        found_at = {key: self._lookup.matches(name) for key, name in called.items() if _is_id(key)}
        agrees = [int(key) in indices for key, indices in found_at.items() if indices]
        is_most = len(called) == self._count <= 2 * len(agrees)
        is_same = all(agrees) and (len(agrees) == len(found_at) or is_most)
        if is_same and (others := [called[key] for key, each in found_at.items() if not each]):
            self.notes.append(f"Paired by number, as their names differ: {listed(others[:5])}.")
        for key, name in called.items():
            is_used = key in self._dataset.uses or not self._dataset.uses
            if is_same and _is_id(key):
                self._indices[key] = int(key)
            elif is_used and (found := self._lookup.find(name)) is not None:
                self._indices[key] = found
        owners: dict[int, Label] = {}
        for key, index in self._indices.items():
            if (other := owners.setdefault(index, key)) != key:
                raise AmbiguityError(
                    f"two classes of the data, {other!r} and {key!r}, both match the model's "
                    f"{self._model_names[index]!r}. {_HOW}."
                )

    def _by_number(self, named: Mapping[Label, str]) -> None:
        self._ids_are_indices = True
        if self.is_told:
            return
        if named and self._model_names:
            advice = "To pair them by number, give --label-offset 0"
            raise self._unknown_names(named, advice)
        dataset, count = self._dataset, self._count
        ids, used = (sorted(map(int, each)) for each in (dataset.classes, dataset.uses))
        has_background = count == _IMAGENET_WITH_BACKGROUND or BACKGROUND.fullmatch(
            self._model_names.get(0, "")
        )
        if dataset.task == MASKS or not used:
            return
        if dataset.task == OBJECTS and ids == list(range(80)) and count in (90, 91):
            self._indices = {i: id_ - 91 + count for i, id_ in enumerate(COCO_IDS)}
            note = f"The data's 80 classes are COCO's, of which the model counts {count}."
        elif dataset.task == OBJECTS and count == 80 < ids[-1] and {*ids} <= {*COCO_IDS}:
            self._indices = {id_: i for i, id_ in enumerate(COCO_IDS)}
            note = "The data has COCO's 91 ids, and the model the 80 that are in use."
        elif used[0] == 0 and has_background and 1 < ids[-1] < count - 1:
            self._offset, note = 1, "Only the model has a background class."
        elif dataset.task == OBJECTS and count == 90 and ids[0]:
            self._offset, note = -1, "The data has COCO's ids, which the model counts from 0."
        elif ids[-1] >= count and (ranked := self._one_for_each_class(ids, used)):
            self._indices = {id_: i for i, id_ in enumerate(ranked)}
            note = f"The data's ids, from {ranked[0]}, are the model's classes from 0."
        else:
            return
        self.notes.append(note)

    def _one_for_each_class(self, ids: list[int], used: list[int]) -> list[int]:
        """Return as many ids as the model has classes, if their order leaves no doubt.

        An exporter may declare a parent of all classes, which no object has.
        """
        for each in ids, ids[1:] if used[0] > ids[0] else [], used:
            is_text = any(isinstance(label, str) for label in self._dataset.classes)
            is_run = each and each[-1] - each[0] == len(each) - 1
            if len(each) == self._count and (
                is_run or not is_text or each == sorted(each, key=str)
            ):
                return each
        return []

    def _alphabetically(self, labels: list[Label]) -> None:
        """Keras and torchvision number the folders of a training set in alphabetical order."""
        if len(labels) + abs(self._offset) != self._count:
            some = listed(sorted(map(str, labels))[:5])
            raise AmbiguityError(
                f"the data has {len(labels)} classes, such as {some}, and the model {self._count} "
                "with no names. Give its names with --labels."
            )
        self._indices = {label: i for i, label in enumerate(sorted(labels, key=str))}
        self.notes.append("The model has no labels, so its classes are the data's, alphabetically.")

    def _by_map(self, pairs: Mapping[str, str], called: Mapping[Label, str]) -> None:
        """A label that the map lacks is matched by its name, or else is left out."""
        by_name = {_exact(name): key for key, name in called.items()}
        for source, target in pairs.items():
            index = int(target) if _is_id(target) else self._lookup.find(target)
            index = NO_CLASS if target.lower() == "ignore" and index is None else index
            if index is None or not NO_CLASS <= index < self._count:
                raise ValueError(f"--label-map: the model has no class {target!r}")
            self._indices[int(source) if _is_id(source) else source] = index
            if (key := by_name.get(_exact(source))) is not None:
                self._indices[key] = index
        for key, name in called.items():
            if self._find(key) is None and (index := self._lookup.find(name)) is not None:
                self._indices[key] = index

    def _unknown_names(self, called: Mapping[Label, str], advice: str) -> AmbiguityError:
        return AmbiguityError(
            f"the data's classes, such as {listed(sorted(called.values())[:5])}, match no label of "
            f"the model, such as {listed(list(self._model_names.values())[:5])}. {advice}, or map "
            "them with --label-map."
        )


class _Lookup:
    """Finds a model's classes by name: exactly, in any case, or by a synonym or an id."""

    def __init__(self, names: Mapping[int, str], ids: Mapping[int, str]) -> None:
        self._tables: list[dict[str, list[int]]] = [defaultdict(list) for _ in range(4)]
        exact, loose, exact_synonyms, loose_synonyms = self._tables
        for index, name in names.items():
            exact[_exact(name)].append(index)
            loose[_loose(name)].append(index)
            # A label may list synonyms, after a WordNet id.
            parts = {*re.split(r",|(?<=^n[0-9]{8}) |[()]", name), ids.get(index, "")}
            for table, form in (exact_synonyms, _exact), (loose_synonyms, _loose):
                for synonym in filter(None, set(map(form, parts))):
                    table[synonym].append(index)

    def matches(self, name: str) -> list[int]:
        exact, loose, exact_synonyms, loose_synonyms = self._tables
        found = exact.get(_exact(name)) or exact_synonyms.get(_exact(name))
        return found or loose.get(_loose(name)) or loose_synonyms.get(_loose(name), [])

    def find(self, name: str) -> int | None:
        if len(found := self.matches(name)) > 1:
            raise AmbiguityError(
                f"the model has several classes called {name!r}: {', '.join(map(str, found))}. "
                f"Label the data by number, or say which with --label-map '{name}={found[0]}'."
            )
        return found[0] if found else None


def _read_map(given: Path | str | Mapping[str, str]) -> Mapping[str, str]:
    if isinstance(given, str):
        rest = dict.fromkeys(map(str, [*range(-1, 34), 255]), "ignore")
        return rest | {str(id_): str(i) for i, id_ in enumerate(_CITYSCAPES)}
    if not isinstance(given, Path):
        return given
    text = read_text(given)
    if given.suffix.lower() in (".json", ".yaml", ".yml"):
        if not isinstance(document := parse_document(text, str(given)), dict):
            raise ValueError(f"{given} is not a table from the data's labels to the model's")
        return {str(key): "ignore" if x is None else str(x) for key, x in document.items()}
    pairs = {}
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if line and not line.startswith("#"):
            if not (pair := _PAIR.fullmatch(line)):
                raise ValueError(f"{given}: line {number} is not a pair such as 7=0")
            pairs[pair[1] or pair[3]] = pair[2] or pair[4]
    return pairs


def _is_id(label: object) -> bool:
    return isinstance(label, int) or bool(re.fullmatch(r"-?[0-9]{1,9}", str(label)))


def _exact(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip())


def _loose(name: str) -> str:
    return " ".join(re.sub("[_-]", " ", unicodedata.normalize("NFKC", name)).casefold().split())
