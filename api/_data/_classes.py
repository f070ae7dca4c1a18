"""Which of a model's classes each label of a data set stands for."""

from __future__ import annotations

import re
from collections.abc import Mapping

from packcall._data._datasets import BOXES, CLASSES, Dataset
from packcall._data._labels import COCO_IDS
from packcall.rpc._text import listed


class ClassMap:
    """Names are matched wherever both sides have them. What else is assumed is in `notes`.

    `count` is the model's number of classes, `names` are its labels, and `offset` is the user's.
    """

    def __init__(self, dataset: Dataset, count: int, names: Mapping[int, str], offset: int) -> None:
        self._count, self._offset = count, offset
        self._by_name = _indices_by_name(names)
        self._indices: dict[int | str, int] = {}
        self.notes: list[str] = []
        self.warnings: list[str] = []
        called = {key: name or str(key) for key, name in dataset.classes.items()}
        matched = {
            x: self._by_name[_plain(y)] for x, y in called.items() if _plain(y) in self._by_name
        }
        ids = sorted({int(key) for key in called if _is_id(key)})
        has_only_ids = len(ids) == len(called)
        if matched and (not has_only_ids or 2 * len(matched) > len(called)):
            self._name(called, matched)
        elif has_only_ids:
            self._ids_serve = True
            self._number(dataset, ids)
            named = [key for key, name in called.items() if not _is_id(name)]
            if not offset and any(self.index(x) != matched[x] for x in named if x in matched):
                self._name(called, matched)
            elif names and named and not matched:
                self.warnings.append(
                    f"The data's classes, such as {called[named[0]]}, match no label of the model, "
                    "so they were paired by number."
                )
        else:
            self._ids_serve = False
            self._sort(list(called), names)
        if offset:
            self.notes.append(f"{offset:+d} was added to each label.")
        #: The data's names, by the model's index.
        self.names = {
            i: x
            for key, x in called.items()
            if (i := self.index(key)) is not None and not _is_id(x)
        }

    def index(self, label: int | str) -> int | None:
        """A label beyond the model's classes is kept, since it may show an offset."""
        found = self._indices.get(label)
        if found is None and _is_id(label):
            found = self._indices.get(int(label), int(label) if self._ids_serve else None)
        elif found is None:
            found = self._by_name.get(_plain(str(label)))
        return None if found is None else found + self._offset

    def _name(self, called: Mapping[int | str, str], matched: dict[int | str, int]) -> None:
        """Go by names alone, whatever was assumed of the ids."""
        self._indices, self._ids_serve = matched, False
        self.notes, self.warnings = [], []
        if unknown := [name for key, name in called.items() if key not in matched]:
            self.warnings.append(
                f"{len(unknown)} of the data's {len(called)} classes match no label of the "
                f"model, and are left out: {listed(unknown)}."
            )

    def _number(self, dataset: Dataset, ids: list[int]) -> None:
        count = self._count
        if dataset.task == BOXES and ids == list(range(80)) and count in (90, 91):
            self._indices = {i: id_ - (count == 90) for i, id_ in enumerate(COCO_IDS)}
            self.notes.append(
                f"The data's 80 classes are COCO's, of which the model counts {count}."
            )
        elif (
            dataset.task == BOXES
            and count == 80
            and ids
            and max(ids) > 80
            and set(ids) <= {*COCO_IDS}
        ):
            self._indices = {id_: i for i, id_ in enumerate(COCO_IDS)}
            self.notes.append("The data has COCO's 91 ids, and the model the 80 that are in use.")
        elif (
            dataset.task == BOXES
            and ids
            and not self._offset
            and (len(ids) == count or (count == 90 and ids[0]))
            and ids != list(range(count))
        ):
            self._indices = {id_: id_ - 1 if count == 90 else i for i, id_ in enumerate(ids)}
            self.notes.append(f"The data's ids, from {ids[0]}, are the model's classes from 0.")
        elif beyond := [str(each) for each in ids if not 0 <= each + self._offset < count]:
            self.warnings.append(
                f"The model has classes 0 to {count - 1}, and the data has {listed(beyond)}. If it "
                "counts from 1, give --label-offset -1."
            )
        if (
            dataset.task == CLASSES
            and len(ids) == count > 10
            and all(isinstance(x, str) for x in dataset.classes)
        ):
            self.notes.append(
                "Each label is a class's index, and not a name in alphabetical order."
            )

    def _sort(self, labels: list[int | str], names: Mapping[int, str]) -> None:
        """Keras and torchvision number the folders of a training set in alphabetical order."""
        shown = listed(sorted(map(str, labels))[:5])
        if names:
            raise ValueError(
                f"the data's classes, such as {shown}, match no label of the model, such as "
                f"{listed(list(names.values())[:5])}. Give names that do with --labels."
            )
        if len(labels) + abs(self._offset) != self._count:
            raise ValueError(
                f"the data has {len(labels)} classes, such as {shown}, and the model {self._count} "
                "with no names. Give its names with --labels."
            )
        self._indices = {label: i for i, label in enumerate(sorted(labels, key=str))}
        self.notes.append("The model has no labels, so its classes are the data's, alphabetically.")


def _is_id(label: object) -> bool:
    return isinstance(label, int) or bool(re.fullmatch(r"-?[0-9]{1,9}", str(label)))


def _plain(name: str) -> str:
    return " ".join(re.sub("[_-]", " ", name).casefold().split())


def _indices_by_name(names: Mapping[int, str]) -> dict[str, int]:
    """A label may list synonyms, after a WordNet id. A whole label comes before any synonym."""
    indices: dict[str, int] = {}
    for index, name in sorted(names.items(), reverse=True):
        parts = re.split(r",|(?<=^n[0-9]{8}) |[()]", name)
        indices.update({_plain(each): index for each in parts if each.strip()})
    return indices | {_plain(name): index for index, name in sorted(names.items(), reverse=True)}
