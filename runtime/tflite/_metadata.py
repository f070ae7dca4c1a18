"""Reading what a model's author packed beside its graph, and what makes its outputs.

The TFLITE_METADATA buffer follows tflite-support's `metadata_schema.fbs`, whose slots are used
here. The files that it names are in a zip archive at the end of the model.

Converters rename and reorder the four outputs of the detection operator, and two of them have the
same shape and type. So they are told apart by following the graph, never by names or values.
"""

from __future__ import annotations

import ast
import io
import json
import math
import zipfile
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from flatbuffers import flexbuffers

from packcall.ffi._mapped import MappedBytes
from packcall.runtime._model._metadata import (
    MAX_TEXT_BYTES,
    Detector,
    Metadata,
    Normalization,
    ScoreCalibration,
)
from packcall.runtime.tflite._flatbuffer import Table, root

_ABOUT = {"name": 0, "description": 1, "version": 2, "author": 4, "license": 5}
_NORMALIZATION, _SCORE_CALIBRATION = 1, 2  # These are members of the union ProcessUnitOptions.
_LABEL_FILES, _CALIBRATION_FILES = (2, 3), (4,)  # These are values of AssociatedFileType.
_TRANSFORMS = "identity", "log", "inverse_logistic"  # The order is ScoreTransformationType's.
_PROPERTY_FILES = "metadata.json", "temp_meta.txt", "meta.txt"  # The last is YOLOv5's.
_MAX_TABLE_BYTES = 1 << 20  # Properties or calibrations of this size cover 20,000 classes.
_TEXT_SUFFIXES = ".txt", ".json", ".yaml", ".yml"
_MAX_TEXT_FILES = 32
_MAX_ALL_TEXT_BYTES = 2 * MAX_TEXT_BYTES
_DETECTION = "TFLite_Detection_PostProcess"
_SIGMOID = 14  # LOGISTIC
_KEEP_VALUES = (6, 22, 53, 114)  # DEQUANTIZE, RESHAPE, CAST and QUANTIZE, in LiteRT's schema.
_UNREADABLE = Exception  # On damaged bytes, zipfile and flexbuffers raise errors of any kind.
_INPUTS, _OUTPUTS = 1, 2  # These are slots of a SubGraph. Each is one later in its metadata.


def read_metadata(content: bytes) -> Metadata:
    """Read each part that is whole, and leave out the rest."""
    metadata = Metadata()
    for read in _read_notes, _read_texts, _read_properties, _read_calibrations, _follow_outputs:
        with suppress(_UNREADABLE):
            read(content, metadata)
    return metadata


def _model_metadata(model: Table) -> Table | None:
    buffers = {entry.text(0): entry.number(1, "I") for entry in model.tables(6)}
    if "TFLITE_METADATA" not in buffers:
        return None
    (data,) = model.tables(4)[buffers["TFLITE_METADATA"]].numbers(0, "s")
    return root(data)


def _tensor_notes(content: bytes, side: int) -> Iterator[tuple[str, Table]]:
    """Yield the name and the TensorMetadata of each input, or of each output."""
    model = root(content)
    packed = _model_metadata(model)
    for graph, notes in zip(model.tables(2), packed.tables(3) if packed else ()):
        tensors = graph.tables(0)
        for tensor, note in zip(graph.numbers(side, "i"), notes.tables(side + 1)):
            yield tensors[tensor].text(3), note


def _read_notes(content: bytes, metadata: Metadata) -> None:
    if not (packed := _model_metadata(root(content))):
        return
    metadata.about = {key: text for key, slot in _ABOUT.items() if (text := packed.text(slot))}
    for name, note in _tensor_notes(content, _INPUTS):
        if options := _process_unit(note, _NORMALIZATION):
            with suppress(ValueError):
                mean, std = options.numbers(0, "f"), options.numbers(1, "f")
                metadata.normalizations[name] = Normalization(mean, std)
    for name, note in _tensor_notes(content, _OUTPUTS):
        if file := _associated_file(note, _LABEL_FILES):
            metadata.label_files[name] = file


def _process_unit(note: Table, kind: int) -> Table | None:
    return next((unit.table(1) for unit in note.tables(4) if unit.number(0, "B") == kind), None)


def _associated_file(note: Table, kinds: tuple[int, ...]) -> str | None:
    """Name the first file of those kinds. Any later file of labels is a translation."""
    return next((file.text(0) for file in note.tables(6) if file.number(2, "b") in kinds), None)


def _archive(content: bytes) -> zipfile.ZipFile:
    return zipfile.ZipFile(content if isinstance(content, MappedBytes) else io.BytesIO(content))


def _read_texts(content: bytes, metadata: Metadata) -> None:
    with _archive(content) as archive:
        names = list(metadata.label_files.values()) or sorted(
            (name for name in archive.namelist() if name.lower().endswith(_TEXT_SUFFIXES)),
            key=lambda name: "label" not in name.lower(),
        )
        room = _MAX_ALL_TEXT_BYTES
        for name in names[:_MAX_TEXT_FILES]:
            with suppress(_UNREADABLE):
                metadata.texts[name] = _member(archive, name, min(room, MAX_TEXT_BYTES))
                room -= len(metadata.texts[name])


def _member(archive: zipfile.ZipFile, name: str, most_bytes: int) -> bytes:
    """Read a file of the archive. zipfile can limit what it unpacks only for these two methods."""
    info = archive.getinfo(name)
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{name} is not stored or deflated")
    if info.file_size > most_bytes:
        raise ValueError(f"{name} is too large")
    with archive.open(info) as stream:
        return stream.read(info.file_size)


def _table_text(archive: zipfile.ZipFile, name: str) -> str:
    return _member(archive, name, _MAX_TABLE_BYTES).decode("utf-8-sig")


def _read_properties(content: bytes, metadata: Metadata) -> None:
    """Ultralytics packs a dictionary as JSON. Its older releases pack a printed one."""
    with _archive(content) as archive:
        if name := next((each for each in _PROPERTY_FILES if each in archive.namelist()), None):
            text = _table_text(archive, name)
            stated = json.loads(text) if name.endswith(".json") else ast.literal_eval(text)
            metadata.properties = {
                str(key): value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
                for key, value in stated.items()
            }


def _read_calibrations(content: bytes, metadata: Metadata) -> None:
    for name, note in _tensor_notes(content, _OUTPUTS):
        options = _process_unit(note, _SCORE_CALIBRATION)
        if options and (file := _associated_file(note, _CALIBRATION_FILES)):
            with _archive(content) as archive:
                lines = _table_text(archive, file).split("\n")
            metadata.score_calibrations[name] = ScoreCalibration(
                np.array([_sigmoid(line) for line in lines], np.float32),
                _TRANSFORMS[options.number(0, "B")],
                options.real(1),
            )


def _sigmoid(line: str) -> list[float]:
    """Read a class's scale, slope, offset and min_score. A blank line is a class with none."""
    if not line.strip():
        return [0, 0, 0, math.inf]
    values = [float(each) for each in line.split(",")]
    scale, slope, offset, min_score = [*values, -math.inf] if len(values) == 3 else values
    return [scale, slope, offset, min_score]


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
