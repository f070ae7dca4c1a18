"""What a model's author packed beside its graph: a description, how to prepare images, and labels.

The TFLITE_METADATA buffer follows tflite-support's `metadata_schema.fbs`, whose slots are used
here. The files that it names are in a zip archive at the end of the model. All of it is an extra:
where a part is missing or unreadable the model still runs, without that part.
"""

from __future__ import annotations

import io
import zipfile
import zlib
from contextlib import suppress

from packcall._data._images import Normalization
from packcall._data._labels import Labels
from packcall.runtime.tflite._flatbuffer import FormatError, Table, root

_ABOUT = {"name": 0, "description": 1, "version": 2, "author": 4, "license": 5}
_NORMALIZATION = 1  # Of the union ProcessUnitOptions.
_LABELS = (2, 3)  # Of AssociatedFileType: for an axis, and for values.
_MAX_TEXT_FILES = 32
_UNREADABLE = (
    FormatError,
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    RuntimeError,
    ValueError,
    LookupError,
)


class Metadata:
    """The extras in the bytes of one model, which `tflite.inspect` has accepted.

    Attributes:
        about: Those of name, description, version, author and license that are filled in.
        normalizations: By the name of an input.
        labels: The packed files that may be labels, by file name.
    """

    def __init__(self, content: bytes) -> None:
        self.about: dict[str, str] = {}
        self.normalizations: dict[str, Normalization] = {}
        self.labels: dict[str, Labels] = {}
        self._label_files: dict[str, str] = {}  # By the name of an output.
        with suppress(*_UNREADABLE):
            self._read_buffer(root(content))
        with suppress(*_UNREADABLE):
            self._read_archive(content)

    def labels_for(self, output: str) -> list[Labels]:
        """The file that the author tied to an output or, if none is tied to any, all of them."""
        if not self._label_files:
            return list(self.labels.values())
        wanted = self._label_files.get(output)
        return [labels for name, labels in self.labels.items() if name == wanted]

    def doubts(self) -> list[str]:
        return [
            f"The model's metadata names the labels {name}, which are missing or unreadable. "
            "The file may be cut short."
            for name in dict.fromkeys(self._label_files.values())
            if name not in self.labels
        ]

    def _read_buffer(self, model: Table) -> None:
        buffers = {entry.text(0): entry.number(1, "I") for entry in model.tables(6)}
        if "TFLITE_METADATA" not in buffers:
            return
        (data,) = model.tables(4)[buffers["TFLITE_METADATA"]].numbers(0, "s")
        metadata = root(data)
        self.about = {key: text for key, slot in _ABOUT.items() if (text := metadata.text(slot))}
        for graph, notes in zip(model.tables(2), metadata.tables(3)):
            names = [tensor.text(3) for tensor in graph.tables(0)]
            for tensor, note in zip(graph.numbers(1, "i"), notes.tables(2)):
                if normalization := _normalization(note):
                    self.normalizations[names[tensor]] = normalization
            for tensor, note in zip(graph.numbers(2, "i"), notes.tables(3)):
                if file := _label_file(note):
                    self._label_files[names[tensor]] = file

    def _read_archive(self, content: bytes) -> None:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            names = list(self._label_files.values()) or sorted(
                (name for name in archive.namelist() if name.lower().endswith(".txt")),
                key=lambda name: "label" not in name.lower(),
            )
            for name in names[:_MAX_TEXT_FILES]:
                with suppress(*_UNREADABLE), archive.open(name) as stream:
                    self.labels[name] = Labels(f"{name} in the model", stream)


def _normalization(note: Table) -> Normalization | None:
    for unit in note.tables(4):
        if unit.number(0, "B") == _NORMALIZATION and (options := unit.table(1)):
            with suppress(ValueError):
                return Normalization(options.numbers(0, "f"), options.numbers(1, "f"))
    return None


def _label_file(note: Table) -> str | None:
    """The first label file. Any others are translations."""
    return next((file.text(0) for file in note.tables(6) if file.number(2, "b") in _LABELS), None)
