"""Models with TFLITE_METADATA."""

import io
import zipfile

import flatbuffers
import numpy as np

from modelgen._schema import schema


def with_file(content, name, text, method=zipfile.ZIP_DEFLATED):
    """Pack a file into a model."""
    stream = io.BytesIO(content)
    with zipfile.ZipFile(stream, "a", method) as archive:
        archive.writestr(zipfile.ZipInfo(name), text, method)
    return stream.getvalue()


def with_metadata(content, mean=0.0, std=1.0, label_files=(), calibration=None):
    """Add TFLITE_METADATA that normalises the first input, and names a file for each output.

    `calibration` is the file, transform and default score of the only output.
    """
    builder = flatbuffers.Builder()

    def table(offsets, kinds=(), floats=()):
        builder.StartObject(8)
        for slot, offset in offsets.items():
            builder.PrependUOffsetTRelativeSlot(slot, offset, 0)
        for slot, kind in kinds:
            builder.PrependUint8Slot(slot, kind, 0)
        for slot, value in floats:
            builder.PrependFloat32Slot(slot, value, 0)
        return builder.EndObject()

    def vector(*tables):
        builder.StartVector(4, len(tables), 4)
        for each in reversed(tables):
            builder.PrependUOffsetTRelative(each)
        return builder.EndVector()

    numbers = (builder.CreateNumpyVector(np.float32([each])) for each in (mean, std))
    image = table({4: vector(table({1: table(dict(enumerate(numbers)))}, [(0, 1)]))})
    files = [table({0: builder.CreateString(name)}, [(2, 2)]) for name in label_files]
    outputs = [table({6: vector(file)}) for file in files]
    if calibration:
        name, transform, default = calibration
        unit = table({1: table({}, [(0, transform)], [(1, default)])}, [(0, 2)])
        files.append(table({0: builder.CreateString(name)}, [(2, 4)]))
        outputs = [table({4: vector(unit), 6: vector(*files)})]
    builder.Finish(table({3: vector(table({2: vector(image), 3: vector(*outputs)}))}))

    model = schema.ModelT.InitFromObj(schema.Model.GetRootAs(content, 0))
    entry, buffer = schema.MetadataT(), schema.BufferT()
    entry.name, entry.buffer = "TFLITE_METADATA", len(model.buffers)
    buffer.data = list(builder.Output())
    model.metadata, model.buffers = [entry], [*model.buffers, buffer]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())
