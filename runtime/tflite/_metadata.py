"""Reading what a model's author packed beside its graph, and what makes its outputs.

The TFLITE_METADATA buffer follows tflite-support's `metadata_schema.fbs`, whose slots are used
here. The files that it names are in a zip archive at the end of the model.

Converters rename and reorder the four outputs of the detection operator, and two of them have the
same shape and type. So they are told apart by following the graph, never by names or values.
"""

from __future__ import annotations

import io
import zipfile
from contextlib import suppress

from flatbuffers import flexbuffers

from packcall.ffi._mapped import MappedBytes
from packcall.runtime._model._metadata import MAX_TEXT_BYTES, Detector, Metadata, Normalization
from packcall.runtime.tflite._flatbuffer import Table, root

_ABOUT = {"name": 0, "description": 1, "version": 2, "author": 4, "license": 5}
_NORMALIZATION = 1  # Of the union ProcessUnitOptions.
_LABELS = (2, 3)  # Of AssociatedFileType: for an axis, and for values.
_TEXT_SUFFIXES = ".txt", ".json", ".yaml", ".yml"
_MAX_TEXT_FILES = 32
_DETECTION = "TFLite_Detection_PostProcess"
_SIGMOID = 14  # LOGISTIC
_KEEP_VALUES = (6, 22, 53, 114)  # DEQUANTIZE, RESHAPE, CAST and QUANTIZE, in LiteRT's schema.
_UNREADABLE = Exception  # On damaged bytes, zipfile and flexbuffers raise errors of any kind.


def read_metadata(content: bytes) -> Metadata:
    metadata = Metadata()
    for read in _read_buffer, _read_archive, _follow_outputs:
        with suppress(_UNREADABLE):
            read(content, metadata)
    return metadata


def _read_buffer(content: bytes, metadata: Metadata) -> None:
    model = root(content)
    buffers = {entry.text(0): entry.number(1, "I") for entry in model.tables(6)}
    if "TFLITE_METADATA" not in buffers:
        return
    (data,) = model.tables(4)[buffers["TFLITE_METADATA"]].numbers(0, "s")
    packed = root(data)
    metadata.about = {key: text for key, slot in _ABOUT.items() if (text := packed.text(slot))}
    for graph, notes in zip(model.tables(2), packed.tables(3)):
        names = [tensor.text(3) for tensor in graph.tables(0)]
        for tensor, note in zip(graph.numbers(1, "i"), notes.tables(2)):
            if normalization := _normalization(note):
                metadata.normalizations[names[tensor]] = normalization
        for tensor, note in zip(graph.numbers(2, "i"), notes.tables(3)):
            if file := _label_file(note):
                metadata.label_files[names[tensor]] = file


def _read_archive(content: bytes, metadata: Metadata) -> None:
    file = content if isinstance(content, MappedBytes) else io.BytesIO(content)
    with zipfile.ZipFile(file) as archive:
        names = list(metadata.label_files.values()) or sorted(
            (name for name in archive.namelist() if name.lower().endswith(_TEXT_SUFFIXES)),
            key=lambda name: "label" not in name.lower(),
        )
        for name in names[:_MAX_TEXT_FILES]:
            with suppress(_UNREADABLE), archive.open(name) as stream:
                metadata.texts[name] = stream.read(MAX_TEXT_BYTES + 1)


def _normalization(note: Table) -> Normalization | None:
    for unit in note.tables(4):
        if unit.number(0, "B") == _NORMALIZATION and (options := unit.table(1)):
            with suppress(ValueError):
                return Normalization(options.numbers(0, "f"), options.numbers(1, "f"))
    return None


def _label_file(note: Table) -> str | None:
    """The first label file. Any others are translations."""
    return next((file.text(0) for file in note.tables(6) if file.number(2, "b") in _LABELS), None)


def _follow_outputs(content: bytes, metadata: Metadata) -> None:
    model = root(content)
    codes = [(_builtin(code), code.text(1)) for code in model.tables(1)]
    if not any(builtin == _SIGMOID or name == _DETECTION for builtin, name in codes):
        return
    for graph in model.tables(2):
        operators = [(*codes[each.number(0, "I")], each) for each in graph.tables(3)]
        names = _names_as_outputs(graph, operators)
        for builtin, custom, operator in operators:
            outputs = [names[tensor] for tensor in operator.numbers(2, "i") if tensor in names]
            if builtin == _SIGMOID:
                metadata.sigmoids.update(outputs)
            elif custom == _DETECTION and len(set(outputs)) == 4:
                options = flexbuffers.Loads(*operator.numbers(5, "s"))
                regular = options.get("use_regular_nms")  # It counts rows, and the other boxes.
                rows = 1 if regular else max(options.get("max_classes_per_detection", 1), 1)
                metadata.detectors.append(Detector._make([*outputs, options["num_classes"], rows]))


def _builtin(code: Table) -> int:
    return max(code.number(0, "b"), code.number(3, "i"))


def _names_as_outputs(graph: Table, operators: list[tuple[int, str, Table]]) -> dict[int, str]:
    """For each tensor whose values reach an output of the graph, that output's name."""
    tensors = graph.tables(0)
    names = {tensor: tensors[tensor].text(3) for tensor in graph.numbers(2, "i")}
    for builtin, _, operator in reversed(operators):
        if builtin in _KEEP_VALUES:
            source, result = operator.numbers(1, "i")[0], operator.numbers(2, "i")[0]
            if result in names:
                names.setdefault(source, names[result])
    return names
